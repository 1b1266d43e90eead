//! The node's state machine with its descriptors: the PMIx port, PMI's sockets, and the ranks' pidfds.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use mio::Token;
use socket2::{Domain, Socket, Type};

use super::driver::Driver;
use super::engine::{At, FIRST_ROLE_TOKEN, Role, watch};
use super::{Config, hub, machine, process, socket_owner};
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::job::contact::Contact;
use crate::job::{Exit, NodeId, Rank};
use crate::limits;
use crate::link::{Action, Cause, ConnectionId, Endpoints, Links};
use crate::node::{Node, Phase};
use crate::settings::Settings;
use crate::transport::{Network, listen, system};
use crate::util::time::Time;

const PMIX: usize = FIRST_ROLE_TOKEN;
/// A pidfd's token is this plus its rank.
const FIRST_RANK: usize = PMIX + 1;

pub struct Server {
    pub node: Node,
    settings: Settings,
    user: u32,
    pmix: Option<(Socket, SocketAddr)>,
    /// Each rank's PMI connection, and its own end of that until it has started.
    pmi: BTreeMap<Rank, (ConnectionId, Option<Socket>)>,
    pidfds: BTreeMap<Rank, OwnedFd>,
    has_topology: bool,
}

/// Makes a node, and waits until the hub has answered it.
pub fn register(config: &Config, contact: &str, index: u32) -> Result<Driver<Server>> {
    let Contact {
        secret,
        first_node,
        mut addresses,
    } = Contact::parse(contact)?;
    let id = first_node
        .0
        .checked_add(index)
        .filter(|id| *id < limits::NODES);
    let id = NodeId(id.ok_or_else(|| invalid(format!("there is no node {index}")))?);
    let settings = config.settings();
    let loopback_only = addresses.iter().all(|address| address.ip().is_loopback());
    if let (Some(preferred), Some(first)) = (config.hub_address, addresses.first().copied()) {
        addresses.sort_by_key(|address| address.ip() != preferred);
        // Behind NAT, the hub does not know the address that works.
        if addresses[0].ip() != preferred && settings.interfaces.is_any() {
            addresses.insert(0, SocketAddr::new(preferred, first.port()));
        }
    }
    // Without a port we can still dial others, or use the relay.
    let (listeners, portless) = match listen::listen(settings, loopback_only) {
        Err(error) if error.kind == ErrorKind::Exhausted => {
            (listen::Listeners::default(), Some(error))
        }
        listeners => (listeners?, None),
    };
    let [hub, endpoints] = [addresses, listeners.addresses].map(|addresses| Endpoints {
        addresses,
        ucx: None,
    });
    let node = Node::new(
        hub::identity(id, secret, config)?,
        hub,
        endpoints,
        settings.clone(),
        Time::ZERO,
    );
    let user = config
        .user
        .unwrap_or_else(|| nix::unistd::geteuid().as_raw());
    let server = Server {
        node,
        settings: settings.clone(),
        user,
        pmix: None,
        pmi: BTreeMap::new(),
        pidfds: BTreeMap::new(),
        has_topology: false,
    };
    let driver = Driver::new(server, listeners.sockets, config)?;
    driver.wait_out(None, |server, now| match server.node.ended() {
        Some(error) => Err(error.clone()),
        None if server.node.phase() == Phase::Registering => Ok(None),
        None => {
            portless
                .iter()
                .for_each(|error| server.cannot_accept(error, now));
            Ok(Some(()))
        }
    })?;
    Ok(driver)
}

impl Server {
    /// Opens the port that PMIx clients connect to. They only speak TCP.
    pub fn open_pmix(&mut self, network: &Network) -> Result<u16> {
        let (listener, address) = listen::bind(Ipv4Addr::LOCALHOST.into(), None)?;
        watch(
            network.sockets.registry(),
            listener.as_raw_fd(),
            Token(PMIX),
        )?;
        Ok(self.pmix.insert((listener, address)).1.port())
    }

    /// Makes a rank's PMI connection, and returns the descriptor that the rank is to inherit.
    pub fn open_pmi(&mut self, rank: Rank, network: &mut Network) -> Result<i32> {
        let pair = Socket::pair(Domain::UNIX, Type::STREAM, None)
            .and_then(|(ours, theirs)| ours.set_nonblocking(true).map(|()| (ours, theirs)));
        let (ours, theirs) = pair.map_err(|error| {
            system::error(&format!("cannot make the PMI socket of rank {rank}"), error)
        })?;
        let (id, descriptor) = (self.node.pmi_client(rank), theirs.as_raw_fd());
        network.sockets.add_client(id, ours, false);
        self.pmi.insert(rank, (id, Some(theirs)));
        Ok(descriptor)
    }

    pub fn rank_started(
        &mut self,
        rank: Rank,
        pid: Option<i32>,
        pidfd: Option<OwnedFd>,
        network: &Network,
    ) -> Result<()> {
        self.node
            .rank_started(rank, pid.and_then(process::affinity))?;
        self.pmi
            .entry(rank)
            .and_modify(|(_, theirs)| *theirs = None);
        if let Some(pidfd) = pidfd {
            watch(
                network.sockets.registry(),
                pidfd.as_raw_fd(),
                Token(FIRST_RANK + rank.0 as usize),
            )?;
            self.pidfds.insert(rank, pidfd);
        }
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
            network.sockets.read(connection, &mut At(self, now));
        }
        self.node.rank_exited(rank, exit, now)
    }

    /// Closes the descriptors that are not connections.
    pub fn shut_down(&mut self) {
        (self.pmix, self.pmi, self.pidfds) = Default::default();
    }

    fn accept_clients(&mut self, network: &mut Network, now: Time) -> Result<()> {
        while let Some((listener, address)) = &self.pmix {
            let Some((socket, from)) = listen::accept(listener)? else {
                break;
            };
            match socket_owner::of(from, *address)? {
                Some(user) if user == self.user => {
                    network
                        .sockets
                        .add_client(self.node.pmix_client(now), socket, true)
                }
                user => tracing::debug!(
                    ?user,
                    "refused a PMIx connection that is not the job user's"
                ),
            }
        }
        Ok(())
    }
}

impl Role for Server {
    fn links(&mut self) -> &mut Links {
        &mut self.node.links
    }

    fn advance(&mut self, network: &mut Network, now: Time) {
        // Only now, so that a step without MPI never pays for UCX, and no rank inherits its descriptors.
        if self.node.phase() == Phase::StartingUcx {
            self.node
                .ucx_started(network.start_ucx(&self.settings), now);
        }
        self.node.advance(now);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.node.poll_action()
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.node.poll_timeout()
    }

    fn has_news(&self) -> bool {
        self.node.has_news()
    }

    fn fail(&mut self, error: &Error, now: Time) {
        self.node.fail(error, now);
    }

    fn cannot_accept(&mut self, error: &Error, now: Time) {
        let host = self.node.here.world.host(self.node.here.node);
        self.node.warn(
            "tcp",
            format!("{host} takes no connections, so it dials out or the launcher relays: {error}"),
            now,
        );
    }

    fn ready(&mut self, token: usize, network: &mut Network, now: Time) {
        let result = match token.checked_sub(FIRST_RANK).map(|rank| Rank(rank as u32)) {
            None => self.accept_clients(network, now),
            Some(rank) => self.pidfds.remove(&rank).map_or(Ok(()), |pidfd| {
                self.rank_exited(rank, process::exit_of(&pidfd), network, now)
            }),
        };
        if let Err(error) = result {
            self.fail(&error, now);
        }
    }

    fn received(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        if !id.is_client() {
            return self.node.links.handle_bytes(id, bytes, now);
        }
        if !std::mem::replace(&mut self.has_topology, true) {
            (
                self.node.here.machine.topology,
                self.node.here.machine.topology_file,
            ) = machine::topology_and_file();
        }
        self.node.client_received(id, bytes, now);
    }

    fn closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        if id.is_client() {
            self.node.client_closed(id, now)
        } else {
            self.node.links.handle_closed(id, cause, now)
        }
    }
}
