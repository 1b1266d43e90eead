//! `PMIx_Fence`, `PMIx_Connect` and `PMIx_Disconnect`. To the node, all three are fences.
//!
//! The reply to a fence carries no data, even if it collects. Data reaches a client through gets.

use std::collections::BTreeSet;

use super::group::Groups;
use crate::client::call::{Call, Collect, Fence, Operation};
use crate::client::session::NodeInfo;
use crate::error::Result;
use crate::job::NamespaceId;
use crate::job::participants::Participants;
use crate::limits;
use crate::pmix::cache::ClientCache;
use crate::pmix::codec::{ProcessName, Reader, Writer};
use crate::pmix::constants::rank;
use crate::pmix::hello::Client;
use crate::pmix::job_data::SharedJobData;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Pending, Request, timeout};
use crate::pmix::value::{Info, is_set};

/// `PMIx_Fence`: the participants, then directives.
pub fn handle_fence(
    request: &mut Request<'_>,
    groups: &Groups,
    connections: &mut ConnectedSets,
) -> Handled {
    let fence = read_fence(request, Operation::Plain, groups)?;
    if connections.is_open_mpi && connections.remove(&fence.participants) {
        return Ok(Outcome::Call(Call::Fence(fence), Pending::Disconnect));
    }
    Ok(Outcome::call(Call::Fence(fence)))
}

/// `PMIx_Connect`: the same items as a fence.
pub fn handle_connect(request: &mut Request<'_>, groups: &Groups) -> Handled {
    let fence = read_fence(request, Operation::Connect, groups)?;
    let pending = PendingConnect(fence.participants.clone());
    Ok(Outcome::Call(Call::Fence(fence), Pending::Connect(pending)))
}

/// A connect among these participants that is not over yet.
#[derive(Debug)]
pub struct PendingConnect(Participants);

/// The reply to a connect: the job data of each namespace that is new to the client.
pub fn encode_connected(
    client: Client,
    pending: &PendingConnect,
    job_data: &SharedJobData,
    cache: &mut ClientCache,
    here: &NodeInfo,
) -> Writer {
    let mut reply = client.success();
    for id in other_namespaces(&pending.0, here) {
        if let Some(namespace) = here.world.get(id)
            && cache.record_namespace(id)
        {
            let encoded = job_data.encoded(namespace, client, here);
            reply.item().size(encoded.len()).raw(&encoded);
        }
    }
    reply
}

/// `PMIx_Disconnect`: the same items as a fence.
pub fn handle_disconnect(
    request: &mut Request<'_>,
    groups: &Groups,
    connections: &mut ConnectedSets,
    cache: &mut ClientCache,
) -> Handled {
    let fence = read_fence(request, Operation::Disconnect, groups)?;
    connections.remove(&fence.participants);
    for namespace in other_namespaces(&fence.participants, request.here) {
        cache.forget_namespace(namespace);
    }
    Ok(Outcome::call(Call::Fence(fence)))
}

fn read_fence(request: &mut Request<'_>, operation: Operation, groups: &Groups) -> Handled<Fence> {
    let processes = request.reader.list(Reader::process)?;
    let directives = request.directives(&[keys::COLLECT_DATA, keys::TIMEOUT])?;
    let participants = if processes.is_empty() {
        Participants::all(&request.here.namespace)
    } else {
        participants(request, &processes, groups)?
    };
    Ok(new_fence(operation, participants, &directives))
}

/// A fence that collects and times out as the directives say.
pub fn new_fence(operation: Operation, participants: Participants, directives: &[Info]) -> Fence {
    let collect = if is_set(directives, keys::COLLECT_DATA) {
        Collect::Yes
    } else {
        Collect::No
    };
    Fence {
        operation,
        participants,
        collect,
        timeout: timeout(directives),
    }
}

/// The set that a list of processes stands for. The list may hold groups and special ranks.
pub fn participants(
    request: &Request<'_>,
    processes: &[ProcessName],
    groups: &Groups,
) -> Handled<Participants> {
    let mut ranges = Vec::new();
    for (name, rank) in processes.iter().flat_map(|process| groups.expand(process)) {
        let namespace = request.namespace(name)?;
        match *rank {
            rank::WILDCARD | rank::UNDEF => ranges.push((namespace.id, 0..namespace.layout.size())),
            rank::LOCAL_NODE => {
                for rank in namespace.ranks_on(request.here.node) {
                    ranges.push((namespace.id, rank.0..rank.0 + 1));
                }
            }
            rank => ranges.push((namespace.id, rank.0..rank.0 + 1)),
        }
        limits::check("ranks in a list", ranges.len(), limits::RANKS as usize)?;
    }
    Ok(Participants::new(ranges))
}

fn namespaces(participants: &Participants) -> BTreeSet<NamespaceId> {
    participants.ranges().iter().map(|(id, _)| *id).collect()
}

fn other_namespaces(participants: &Participants, here: &NodeInfo) -> BTreeSet<NamespaceId> {
    let mut namespaces = namespaces(participants);
    namespaces.remove(&here.namespace.id);
    namespaces
}

/// A client's connects across namespaces that have not been undone.
///
/// Open MPI never calls `PMIx_Disconnect`: its `MPI_Comm_disconnect` is a plain fence among the
/// ranks that connected (`ompi_dpm_disconnect` in `ompi/dpm/dpm.c`). When such a fence is over, we
/// report to the node that the rank has disconnected.
#[derive(Debug, Default)]
pub struct ConnectedSets {
    is_open_mpi: bool,
    open: Vec<Participants>,
    bytes: usize,
}

impl ConnectedSets {
    /// Every rank of Open MPI commits its addresses, under keys such as `btl.tcp.5.0`.
    pub fn handle_committed_key(&mut self, key: &[u8]) {
        const FRAMEWORKS: [&[u8]; 3] = [b"btl.", b"pml.", b"mtl."];
        if FRAMEWORKS.iter().any(|prefix| key.starts_with(prefix)) {
            self.is_open_mpi = true;
        }
    }

    /// Notes a connect that has succeeded.
    pub fn add(&mut self, PendingConnect(participants): PendingConnect) -> Result<()> {
        if namespaces(&participants).len() > 1 {
            limits::check("connections", self.open.len(), limits::PENDING)?;
            self.bytes += size_of_val(participants.ranges());
            self.open.push(participants);
        }
        Ok(())
    }

    /// Undoes one connect among exactly these participants. Returns whether there was one.
    fn remove(&mut self, participants: &Participants) -> bool {
        let Some(index) = self.open.iter().rposition(|open| open == participants) else {
            return false;
        };
        self.bytes -= size_of_val(participants.ranges());
        self.open.swap_remove(index);
        true
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes
    }
}
