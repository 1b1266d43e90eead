//! Job data: what a client is told about its job when it starts, and about another when it connects.
//!
//! libpmix answers questions about a rank's host, node id and program from this alone, so every
//! rank has those three. Its other keys are sent for local ranks, and else when asked for.
//!
//! No smaller form gives the same answers. Only OpenPMIx's server expands node and process maps, and
//! from 4.2 on a client spends 1.7 kB on a rank's first key, and 80 bytes on each further one.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::codec::{Encoding, Integer, Writer};
use super::constants::data_type::{BOOL, BYTE_OBJECT, PROC_RANK, UINT16, UINT32};
use super::hello::{Client, Version};
use super::keys;
use super::node_ids::{NodeIds, encoded_rank};
use super::value::{Info, Value};
use crate::client::call::KeyValue;
use crate::client::info_env;
use crate::client::session::NodeInfo;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, Process, Rank};
use crate::util::text::{commas, ranges};

/// From this release on, libpmix asks us for another node's ranks, and need not be told in advance.
const ASKS_FOR_PEERS: Version = [5, 0, 7];

/// Job data, encoded once and shared by a node's clients.
#[derive(Debug)]
pub struct JobData {
    /// Above this many ranks, only local ones are described.
    layout_ranks: usize,
    encoded: BTreeMap<(NamespaceId, Encoding, Extent), Bytes>,
    /// By the length of a client's encoded rank.
    node_ids: BTreeMap<(Encoding, usize), NodeIds>,
}

/// How much of a namespace's layout is described, beyond this node and its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    ThisHost,
    AllNodes,
    AllRanks,
}

impl JobData {
    /// Nothing is encoded until a client asks.
    pub fn new(layout_ranks: usize) -> Self {
        Self {
            layout_ranks,
            encoded: BTreeMap::new(),
            node_ids: BTreeMap::new(),
        }
    }

    fn describes_all_ranks(&self, namespace: &Namespace) -> bool {
        namespace.layout.size() as usize <= self.layout_ranks
    }

    fn extent(&self, namespace: &Namespace, client: Client) -> Extent {
        if self.describes_all_ranks(namespace) {
            Extent::AllRanks
        } else if client.version < ASKS_FOR_PEERS {
            Extent::AllNodes
        } else {
            Extent::ThisHost
        }
    }
}

/// A session's handle on its node's [`JobData`].
#[derive(Debug)]
pub struct SharedJobData(pub Arc<Mutex<JobData>>);

impl SharedJobData {
    /// One with the same settings that shares nothing with this.
    pub fn fresh(&self) -> Self {
        Self(Arc::new(Mutex::new(JobData::new(self.lock().layout_ranks))))
    }

    /// A namespace's name and keys, as this client needs them.
    pub fn encoded(&self, namespace: &Namespace, client: Client, here: &NodeInfo) -> Bytes {
        let mut job_data = self.lock();
        let extent = job_data.extent(namespace, client);
        job_data
            .encoded
            .entry((namespace.id, client.encoding, extent))
            .or_insert_with(|| encode(namespace, client.writer(), extent, here))
            .clone()
    }

    /// Writes the job data of the client's own namespace.
    pub fn write_own(&self, writer: &mut Writer, client: Client, here: &NodeInfo) {
        writer.raw(&self.encoded(&here.namespace, client, here));
        let mut job_data = self.lock();
        if matches!(client.version, [4, 2, _]) && job_data.describes_all_ranks(&here.namespace) {
            let rank = encoded_rank(client);
            job_data
                .node_ids
                .entry((client.encoding, rank.len()))
                .or_insert_with(|| NodeIds::new(client, here))
                .write(writer, &rank);
        }
    }

    /// The host, node id and program of a process, if job data leaves them out. They go with its other
    /// keys, because the client will not ask for them.
    pub fn omitted_keys(&self, process: Process, here: &NodeInfo) -> Vec<KeyValue> {
        let Some(namespace) = here.world.get(process.namespace) else {
            return Vec::new();
        };
        if self.lock().describes_all_ranks(namespace) {
            return Vec::new();
        }
        let Some(index) = namespace.layout.node_of(process.rank.0) else {
            return Vec::new();
        };
        if namespace.first_node.0 + index == here.node.0 {
            return Vec::new();
        }
        let host = namespace.layout.hosts().get(index).unwrap_or_default();
        let infos = placement_keys(namespace, process.rank, namespace.host_id(index), &host);
        infos.into_iter().map(Info::into_key_value).collect()
    }

    fn lock(&self) -> MutexGuard<'_, JobData> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One node of a layout.
struct LayoutNode {
    /// The job's number for its host.
    id: u32,
    host: String,
    ranks: Vec<Rank>,
    /// Whether it is the node that runs this code.
    is_ours: bool,
}

impl LayoutNode {
    fn new(
        namespace: &Namespace,
        index: u32,
        host: String,
        ranks: impl IntoIterator<Item = u32>,
        here: &NodeInfo,
    ) -> Self {
        Self {
            id: namespace.host_id(index),
            host,
            ranks: ranks.into_iter().map(Rank).collect(),
            is_ours: namespace.first_node.0 + index == here.node.0,
        }
    }
}

fn encode(namespace: &Namespace, mut writer: Writer, extent: Extent, here: &NodeInfo) -> Bytes {
    writer.item().string(&namespace.name);
    for info in job_keys(namespace, here) {
        writer.key_value(info.key, &info.value);
    }
    let our_host = here.host_name();
    let layout = &namespace.layout;
    for (index, (host, ranks)) in (0..).zip(layout.hosts().iter().zip(layout.ranks_by_node())) {
        if extent == Extent::ThisHost && host != our_host {
            continue;
        }
        let node = LayoutNode::new(namespace, index, host, ranks, here);
        let mut infos = node_keys(&node, here);
        // A process takes 260 bytes in a client, so those of other hosts are not listed.
        if node.host == our_host {
            infos.push(local_procs_key(namespace, &node));
        }
        writer.key_value(keys::NODE_INFO_ARRAY, &Value::infos(&infos));

        if extent != Extent::AllRanks && !node.is_ours {
            continue;
        }
        for (local_rank, rank) in (0..).zip(&node.ranks) {
            let mut infos = placement_keys(namespace, *rank, node.id, &node.host);
            if node.is_ours {
                infos.extend(numbering_keys(namespace, *rank, local_rank));
                infos.extend(binding_keys(*rank, here));
            }
            write_rank(&mut writer, *rank, &infos);
        }
    }
    writer.into_bytes()
}

fn write_rank(writer: &mut Writer, rank: Rank, infos: &[Info]) {
    writer.item().string(keys::PROC_BLOB);
    writer.integer(Integer::U16, BYTE_OBJECT.into());
    writer.nested(|blob| {
        blob.item().rank(rank);
        for info in infos {
            blob.key_value(&info.key, &info.value);
        }
    });
}

/// The keys of a namespace as a whole, and of its programs.
pub fn job_keys(namespace: &Namespace, here: &NodeInfo) -> Vec<Info> {
    let layout = &namespace.layout;
    let mut infos = vec![
        number(keys::JOB_SIZE, UINT32, layout.size()),
        number(keys::MAX_PROCS, UINT32, namespace.universe),
        number(keys::JOB_NUM_APPS, UINT32, layout.programs().count() as u32),
        number(keys::NUM_NODES, UINT32, layout.hosts().len()),
        number(keys::NPROC_OFFSET, PROC_RANK, 0),
        number(keys::SPAWNED, BOOL, namespace.parent.is_some().into()),
        string(keys::JOBID, &namespace.name),
        string(keys::NODE_LIST, commas(layout.hosts().iter())),
        string(keys::ANL_MAP, layout.process_mapping()),
    ];
    infos.extend(parent_key(namespace));
    infos.extend(program_arrays(namespace, here));
    // These would overwrite the client's own if they came with another namespace.
    if namespace.id == here.namespace.id {
        infos.extend(session_keys(here));
    }
    infos
}

fn program_arrays(namespace: &Namespace, here: &NodeInfo) -> Vec<Info> {
    let layout = &namespace.layout;
    // A rank reads only its own command line, so those of other nodes' programs are left out.
    let local_programs: BTreeSet<u32> = namespace
        .ranks_on(here.node)
        .map(|rank| layout.program_of(rank.0).0)
        .collect();
    let mut arrays = Vec::new();
    for (program, ranks) in (0..).zip(layout.programs()) {
        let mut infos = vec![
            number(keys::APPNUM, UINT32, program),
            number(keys::APP_SIZE, UINT32, ranks.len() as u32),
            number(keys::APPLDR, PROC_RANK, ranks.start),
        ];
        if local_programs.contains(&program)
            && let Some(command_line) = here.command_lines.get(&program)
        {
            if let Some(words) = info_env::joined(&command_line.words) {
                infos.push(string(keys::APP_ARGV, words));
            }
            if !command_line.directory.is_empty() {
                infos.push(string(keys::WDIR, command_line.directory.as_bytes()));
            }
        }
        arrays.push(Info::new(keys::APP_INFO_ARRAY, Value::infos(&infos)));
    }
    arrays
}

/// The keys that a client is told only about its own namespace.
fn session_keys(here: &NodeInfo) -> Vec<Info> {
    let layout = &here.namespace.layout;
    let mut infos = vec![number(keys::UNIV_SIZE, UINT32, here.namespace.universe)];
    if let Some(directory) = &here.machine.directory {
        infos.push(string(keys::TMPDIR, directory));
        infos.push(string(keys::NSDIR, directory));
        infos.push(number(keys::TDIR_RMCLEAN, BOOL, 1));
    }
    if let Some(topology) = &here.machine.topology {
        infos.push(string(keys::HWLOC_XML_V2, topology.xml()));
    }
    if layout.programs().count() > 1
        && let Some(programs) = info_env::ProgramLists::of(layout)
    {
        infos.push(string(keys::OMPI_APP_SIZES, programs.sizes));
        infos.push(string(keys::OMPI_FIRST_RANKS, programs.first_ranks));
    }
    infos
}

/// The keys of a namespace's node on this host. There are none if it has no ranks here.
pub fn local_node_keys(namespace: &Namespace, here: &NodeInfo) -> Vec<Info> {
    let host = here.host_name();
    let index = if namespace.id == here.namespace.id {
        Some(here.node.0 - namespace.first_node.0)
    } else {
        namespace.layout.hosts().positions(&host).next()
    };
    let Some(index) = index else {
        return Vec::new();
    };
    let node = LayoutNode::new(
        namespace,
        index,
        host,
        namespace.layout.ranks_on(index),
        here,
    );
    let mut infos = node_keys(&node, here);
    infos.push(local_procs_key(namespace, &node));
    infos
}

/// The keys of a namespace's node on the host with this name. There are none if it has no ranks there.
pub fn named_node_keys(namespace: &Namespace, host: &str, here: &NodeInfo) -> Vec<Info> {
    let layout = &namespace.layout;
    let Some(index) = layout.hosts().positions(host).next() else {
        return Vec::new();
    };
    let node = LayoutNode::new(namespace, index, host.into(), layout.ranks_on(index), here);
    node_keys(&node, here)
}

fn node_keys(node: &LayoutNode, here: &NodeInfo) -> Vec<Info> {
    let leader = node.ranks.first().copied().unwrap_or_default();
    let size = node.ranks.len() as u32;
    let mut infos = vec![
        string(keys::HOSTNAME, &node.host),
        number(keys::NODEID, UINT32, node.id),
        string(keys::LOCAL_PEERS, commas(&node.ranks)),
        number(keys::LOCALLDR, PROC_RANK, leader.0),
        number(keys::LOCAL_SIZE, UINT32, size),
        number(keys::NODE_SIZE, UINT32, size),
    ];
    // Open MPI 5 takes the key's presence for yes, and then yields the CPU while it waits.
    if node.is_ours && is_oversubscribed(&node.ranks, here) {
        infos.push(number(keys::NODE_OVERSUBSCRIBED, BOOL, 1));
    }
    infos
}

fn local_procs_key(namespace: &Namespace, node: &LayoutNode) -> Info {
    Info::new(
        keys::LOCAL_PROCS,
        Value::processes(&namespace.name, &node.ranks),
    )
}

fn is_oversubscribed(ranks: &[Rank], here: &NodeInfo) -> bool {
    let cpus: BTreeSet<_> = ranks.iter().flat_map(|rank| cpus_of(*rank, here)).collect();
    !cpus.is_empty() && cpus.len() < ranks.len()
}

/// The keys of a rank that follow from the layout. There are none if there is no such rank.
pub fn rank_keys(namespace: &Namespace, rank: Rank) -> Vec<Info> {
    let layout = &namespace.layout;
    let Some(index) = layout.node_of(rank.0) else {
        return Vec::new();
    };
    let host = layout.hosts().get(index).unwrap_or_default();
    let local_rank = layout
        .ranks_on(index)
        .take_while(|other| *other < rank.0)
        .count();
    let mut infos = placement_keys(namespace, rank, namespace.host_id(index), &host);
    infos.extend(numbering_keys(namespace, rank, local_rank as u32));
    infos
}

/// For every rank, those of [`rank_keys`] that job data holds only for local ranks.
pub fn keys_of_each_rank(namespace: &Namespace) -> impl Iterator<Item = (Rank, Vec<Info>)> {
    let nodes = namespace.layout.ranks_by_node().into_iter();
    nodes
        .flat_map(|ranks| (0..).zip(ranks))
        .map(|(local_rank, rank)| {
            (
                Rank(rank),
                numbering_keys(namespace, Rank(rank), local_rank),
            )
        })
}

fn placement_keys(namespace: &Namespace, rank: Rank, node_id: u32, host: &str) -> Vec<Info> {
    let (program, _) = namespace.layout.program_of(rank.0);
    vec![
        string(keys::HOSTNAME, host),
        number(keys::NODEID, UINT32, node_id),
        number(keys::APPNUM, UINT32, program),
    ]
}

fn numbering_keys(namespace: &Namespace, rank: Rank, local_rank: u32) -> Vec<Info> {
    let (_, first_of_program) = namespace.layout.program_of(rank.0);
    let mut infos = vec![
        number(keys::RANK, PROC_RANK, rank.0),
        number(keys::GLOBAL_RANK, PROC_RANK, rank.0),
        number(keys::APP_RANK, PROC_RANK, rank.0 - first_of_program),
        number(keys::LOCAL_RANK, UINT16, local_rank),
        number(keys::NODE_RANK, UINT16, local_rank),
    ];
    infos.extend(parent_key(namespace));
    infos
}

fn binding_keys(rank: Rank, here: &NodeInfo) -> Vec<Info> {
    let cpus = cpus_of(rank, here);
    let Some(topology) = &here.machine.topology else {
        return Vec::new();
    };
    if cpus.is_empty() {
        return Vec::new();
    }
    let mut infos = vec![string(keys::LOCALITY_STRING, topology.locality(cpus))];
    // Open MPI takes a rank that has a cpuset to be bound. It reads a bare list, as its own mpirun
    // writes it, and not the standard's form with `hwloc:` in front.
    if cpus.len() < topology.objects("PU").len() {
        infos.push(string(keys::CPUSET, ranges(cpus.iter().copied())));
    }
    infos
}

fn parent_key(namespace: &Namespace) -> Option<Info> {
    let (name, rank) = namespace.parent.as_ref()?;
    Some(Info::new(keys::PARENT_ID, Value::process(name, *rank)))
}

fn cpus_of(rank: Rank, here: &NodeInfo) -> &[u32] {
    here.bindings.get(&rank).unwrap_or(&here.machine.cpus)
}

fn number(key: &'static str, data_type: u16, number: u32) -> Info {
    Info::new(key, Value::number(data_type, number))
}

fn string(key: &'static str, text: impl AsRef<[u8]>) -> Info {
    Info::new(key, Value::string(text))
}
