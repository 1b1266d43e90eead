//! The node's state machine with what only the runtime has: its clients' sockets, its ranks'
//! processes, the machine's topology and UCX.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::engine::{Role, RoleReceiver};
use super::ports::{Arrival, Ports, Service};
use super::rank_processes::RankProcesses;
use super::{Config, machine, process};
use crate::client::environment::PmiAccess;
use crate::error::{Error, Result};
use crate::job::{Exit, Rank};
use crate::limits;
use crate::link::{Action, Cause, ConnectionId, Links};
use crate::node::{Inquiry, Node, Phase};
use crate::settings::{PmiChannel, Settings};
use crate::transport::{Network, system};
use crate::util::time::{Time, earliest};

/// How long a PMI connection that no known process holds waits for the launcher to name the others.
const UNCLAIMED_LIMIT: Duration = Duration::from_secs(5);

pub struct Server {
    pub node: Node,
    settings: Settings,
    ports: Ports,
    /// Each rank's PMI connection, and for `PMI_FD` its own end of that until it has started.
    pmi: BTreeMap<Rank, (ConnectionId, Option<Socket>)>,
    processes: RankProcesses,
    /// Ranks whose process the launcher has promised to name, and has not yet.
    unstarted: BTreeSet<Rank>,
    /// PMI connections whose rank is not known yet, and until when they wait for that.
    unclaimed: Vec<(Arrival, Time)>,
    has_topology: bool,
}

impl Server {
    pub fn new(node: Node, config: &Config) -> Self {
        let own_user = || nix::unistd::geteuid().as_raw();
        Self {
            node,
            settings: config.settings().clone(),
            ports: Ports::new(config.user.unwrap_or_else(own_user)),
            pmi: BTreeMap::new(),
            processes: RankProcesses::default(),
            unstarted: BTreeSet::new(),
            unclaimed: Vec::new(),
            has_topology: false,
        }
    }

    /// Takes the launcher's promise to call [`Self::rank_started`] for every rank.
    pub fn await_starts(&mut self) {
        self.node.await_starts();
        let here = self.node.info();
        self.unstarted = here.namespace.ranks_on(here.node).collect();
    }

    /// Opens the port that PMIx clients connect to. They only speak TCP.
    pub fn open_pmix(&mut self, network: &Network) -> Result<u16> {
        self.ports.open(Service::Pmix, network.sockets.registry())
    }

    /// Makes a rank's way to PMI-1 and PMI-2.
    pub fn open_pmi(&mut self, rank: Rank, network: &mut Network) -> Result<PmiAccess> {
        if self.settings.pmi == PmiChannel::Port {
            let registry = network.sockets.registry();
            let port = self.ports.open(Service::Pmi(rank), registry)?;
            return Ok(PmiAccess::Port(port));
        }
        let failed =
            |error| system::error(&format!("cannot make the PMI socket of rank {rank}"), error);
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).map_err(failed)?;
        ours.set_nonblocking(true).map_err(failed)?;
        let (id, descriptor) = (self.node.pmi_client(rank), theirs.as_raw_fd());
        network.sockets.add_client(id, ours, false);
        self.pmi.insert(rank, (id, Some(theirs)));
        Ok(PmiAccess::Descriptor(descriptor))
    }

    pub fn rank_started(
        &mut self,
        rank: Rank,
        pid: Option<i32>,
        network: &mut Network,
        now: Time,
    ) -> Result<()> {
        let cpus = pid.and_then(process::affinity);
        self.node.rank_started(rank, cpus, now)?;
        if let Some((_, theirs)) = self.pmi.get_mut(&rank) {
            *theirs = None;
        }
        if let Some(pid) = pid {
            self.processes.handle_start(rank, pid);
        }
        self.stop_awaiting(rank, network, now);
        Ok(())
    }

    pub fn rank_exited(
        &mut self,
        rank: Rank,
        exit: Exit,
        network: &mut Network,
        now: Time,
    ) -> Result<()> {
        // MPICH sends its abort and exits without waiting, so its last words are read first.
        if let Some((connection, _)) = self.pmi.remove(&rank) {
            network
                .sockets
                .read(connection, &mut RoleReceiver::new(self, now));
        }
        self.processes.handle_exit(rank);
        self.stop_awaiting(rank, network, now);
        self.node.rank_exited(rank, exit, now)
    }

    /// Closes the descriptors that are not connections.
    pub fn shut_down(&mut self) {
        self.ports.close_all();
        self.pmi.clear();
        self.unclaimed.clear();
    }

    fn accept_clients(&mut self, token: usize, network: &mut Network, now: Time) -> Result<()> {
        while let Some(arrival) = self.ports.accept(token)? {
            self.add_client(arrival, now + UNCLAIMED_LIMIT, network, now);
        }
        Ok(())
    }

    fn add_client(&mut self, arrival: Arrival, deadline: Time, network: &mut Network, now: Time) {
        let id = match arrival.service {
            Service::Pmix => self.node.pmix_client(now),
            Service::Pmi(claimed) => {
                let may_wait = now < deadline
                    && !self.unstarted.is_empty()
                    && self.unclaimed.len() < self.unstarted.len() + limits::STRANGERS;
                // pyxis gives all of a node's tasks the first one's PMI variables, so the port is only a hint.
                // It is usually right, though, and waiting for that rank saves a search of all the others.
                let rank = if may_wait && self.unstarted.contains(&claimed) {
                    None
                } else {
                    self.processes.rank_of_socket(arrival.inode, claimed)
                };
                if rank.is_none() && may_wait {
                    return self.unclaimed.push((arrival, deadline));
                }
                let rank = rank.unwrap_or(claimed);
                let id = self.node.pmi_port_client(rank, now);
                self.pmi.insert(rank, (id, None));
                id
            }
        };
        self.processes.add_client(id, arrival.inode);
        network.sockets.add_client(id, arrival.socket, true);
    }

    /// A rank has started or exited. Only the connections that this can settle are tried again.
    fn stop_awaiting(&mut self, rank: Rank, network: &mut Network, now: Time) {
        if !self.unstarted.remove(&rank) || self.unclaimed.is_empty() {
            return;
        }
        self.processes.search(rank);
        for (arrival, deadline) in std::mem::take(&mut self.unclaimed) {
            let is_named = matches!(arrival.service, Service::Pmi(claimed) if claimed == rank);
            if is_named || self.unstarted.is_empty() || self.processes.has_found(arrival.inode) {
                self.add_client(arrival, deadline, network, now);
            } else {
                self.unclaimed.push((arrival, deadline));
            }
        }
    }

    fn retry_unclaimed(&mut self, network: &mut Network, now: Time) {
        for (arrival, deadline) in std::mem::take(&mut self.unclaimed) {
            self.add_client(arrival, deadline, network, now);
        }
    }

    fn unclaimed_deadline(&self) -> Option<Time> {
        self.unclaimed.first().map(|(_, deadline)| *deadline)
    }

    fn answer_inquiry(&mut self, inquiry: Inquiry, now: Time) {
        match inquiry {
            Inquiry::Container(rank) => {
                let is_contained = self.processes.inspect(rank);
                self.node.set_contained(rank, is_contained);
            }
            Inquiry::SecondJoin {
                rank,
                first,
                second,
            } => {
                let newcomer = self.processes.identify(rank, first, second);
                self.node.handle_newcomer(second.0, newcomer, now);
            }
        }
    }
}

impl Role for Server {
    fn links(&mut self) -> &mut Links {
        self.node.links()
    }

    fn advance(&mut self, network: &mut Network, now: Time) {
        if self.unclaimed_deadline().is_some_and(|time| time <= now) {
            self.retry_unclaimed(network, now);
        }
        loop {
            self.node.advance(now);
            if self.node.phase() == Phase::StartingUcx {
                // Only now, so that a step without MPI never pays for UCX, and no rank inherits its descriptors.
                let address = network.start_ucx(&self.settings);
                self.node.ucx_started(address, now);
            } else if let Some(inquiry) = self.node.poll_inquiry() {
                self.answer_inquiry(inquiry, now);
            } else {
                return;
            }
        }
    }

    fn poll_action(&mut self) -> Option<Action> {
        let action = self.node.poll_action()?;
        if let Action::Close(id) = action {
            self.processes.remove_client(id);
        }
        Some(action)
    }

    fn poll_timeout(&self) -> Option<Time> {
        earliest([self.node.poll_timeout(), self.unclaimed_deadline()])
    }

    fn has_output(&self) -> bool {
        self.node.has_output()
    }

    fn fail(&mut self, error: &Error, now: Time) {
        self.node.fail(error, now);
    }

    fn handle_accept_error(&mut self, error: &Error, now: Time) {
        let host = self.node.info().host_name();
        let text =
            format!("{host} takes no connections, so it dials out or the launcher relays: {error}");
        self.node.warn_if_used("tcp", text, now);
    }

    fn handle_ready(&mut self, token: usize, network: &mut Network, now: Time) {
        if let Err(error) = self.accept_clients(token, network, now) {
            self.fail(&error, now);
        }
    }

    fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        // Only now, so that a step without MPI never pays for a scan of the hardware.
        if !self.has_topology && Node::is_client(id) {
            self.has_topology = true;
            let (topology, file) = machine::topology_and_file();
            self.node.set_topology(topology, file);
        }
        self.node.handle_bytes(id, bytes, now);
    }

    fn handle_closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        self.processes.remove_client(id);
        self.node.handle_closed(id, cause, now);
    }
}
