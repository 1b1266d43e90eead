//! Links: exactly-once, in-order messages between two nodes, over whichever path works.
//!
//! A link opens on first use. Reconnecting, and falling back from UCX to TCP to the hub's relay,
//! are one mechanism: pick the best path there is, and send again what is not acknowledged.
//!
//! Feed [`Links`] with connection events and the time, call [`Links::advance`], then drain its
//! events and actions.

mod buffer_pool;
mod connection;
mod frame;
mod handshake;
mod route;
mod search;
mod stream;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::buffer_pool::BufferPool;
use self::connection::Connection;
use self::route::Link;
pub use self::search::Route;
use crate::error::Error;
use crate::job::NodeId;
use crate::job::contact::Secret;
use crate::limits;
use crate::settings::Path;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, Timers, earliest};

/// A byte stream of any transport. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// Somewhere to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// A TCP listener.
    Tcp(SocketAddr),
    /// A UCX worker.
    Ucx(Bytes),
}

/// How a node can be reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoints {
    /// Likeliest first.
    pub addresses: Vec<SocketAddr>,
    /// Its worker, if it runs UCX.
    pub ucx: Option<Bytes>,
}

/// Why a connection is over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The other end closed it.
    Closed,
    /// Nothing listens there.
    Refused,
    /// Anything else.
    Failed(String),
}

impl std::fmt::Display for Cause {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Closed => "it closed the connection",
            Self::Refused => "connection refused",
            Self::Failed(reason) => reason,
        })
    }
}

/// Work for a transport.
#[derive(Debug)]
pub enum Action {
    /// Opens a connection; or, for one that arrived over UCX, the way back.
    Dial(ConnectionId, Address),
    /// Queues bytes, also before the connection is open.
    Write(ConnectionId, Chunks),
    /// Closes a connection. Nothing more is reported of it.
    Close(ConnectionId),
    /// The same, but the other end sees a reset, and so does not take us for dead.
    Reset(ConnectionId),
}

/// News for the node or hub that owns the links.
#[derive(Debug)]
pub enum Event {
    /// The next message of a peer.
    Message(NodeId, Bytes),
    /// Asks for [`Links::set_endpoints`].
    NeedEndpoints(NodeId),
    /// Asks that peer, through the hub, to dial us.
    Invite(NodeId),
    /// A frame for the hub to pass to that peer's [`Links::handle_relayed`].
    Relay(NodeId, Chunks),
    /// This path to the peer does not work, for this reason.
    Fallback(NodeId, Path, String),
    /// Hub links only: the other process has closed its end and not called again. The link is dropped.
    Lost(NodeId, String),
    /// Hub links only: an outage has begun. The link goes on dialing unless its owner forgets the peer.
    Unreachable(NodeId, Outage),
    /// The peer proved its identity and then broke the protocol or a limit. Its link is dropped.
    Broken(NodeId, Error),
}

/// Why the other end of a hub link is out of reach. It may be dead, or only cut off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    /// Its port refuses calls. Otherwise there has been no sign of it for the whole timeout.
    pub is_refused: bool,
    /// What became of each address that was dialed.
    pub attempts: String,
}

impl Outage {
    /// How long a rank may wait for the other end before that is given up.
    pub fn patience(&self, timeout: Duration) -> Duration {
        /// A port that refuses calls will hardly come back.
        const REFUSED_LIMIT: Duration = Duration::from_secs(2);
        if self.is_refused {
            REFUSED_LIMIT.min(timeout)
        } else {
            timeout
        }
    }
}

/// What does not change over the life of [`Links`].
#[derive(Clone, Debug)]
pub struct Identity {
    /// Who we are.
    pub node: NodeId,
    /// The job's secret.
    pub secret: Secret,
    /// A random number.
    pub instance: u64,
    /// The path to try first.
    pub prefer: Path,
    /// See [`Event::Unreachable`].
    pub timeout: Duration,
    /// The most bytes that a link may queue, and that all together may hold half received.
    pub memory_limit: usize,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Link(NodeId),
    Handshake(ConnectionId),
}

/// All the links of one node, or of the hub.
#[derive(Debug)]
pub struct Links {
    /// Where the buffers of large messages come from.
    pub pool: BufferPool,
    identity: Identity,
    ucx_address: Option<Bytes>,
    /// Nodes from this number up are refused.
    admitted: u32,
    links: BTreeMap<NodeId, Link>,
    /// Nodes that have left, and how their links were used. These never open again.
    forgotten: BTreeMap<NodeId, Option<(Path, u32)>>,
    connections: BTreeMap<ConnectionId, Connection>,
    /// Accepted connections that have proved nothing yet, oldest first.
    strangers: BTreeSet<ConnectionId>,
    last_connection: u64,
    /// Links that are on the relay for want of anything better.
    relaying: usize,
    half_received: usize,
    changed: VecDeque<NodeId>,
    timers: Timers<Timer>,
    events: VecDeque<Event>,
    actions: VecDeque<Action>,
}

impl Links {
    /// No link is open yet.
    pub fn new(identity: Identity) -> Self {
        Self {
            pool: BufferPool::default(),
            identity,
            ucx_address: None,
            admitted: limits::NODES,
            links: BTreeMap::new(),
            forgotten: Default::default(),
            connections: BTreeMap::new(),
            strangers: Default::default(),
            last_connection: 0,
            relaying: 0,
            half_received: 0,
            changed: VecDeque::new(),
            timers: Timers::default(),
            events: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    /// Lets nodes numbered below `nodes` in.
    pub fn admit(&mut self, nodes: u32) {
        self.admitted = nodes;
    }

    /// Changes how long a silent hub link is waited for.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.identity.timeout = timeout;
    }

    /// The outage that [`Event::Unreachable`] announced, for as long as it lasts.
    pub fn outage(&self, peer: NodeId) -> Option<&Outage> {
        self.links.get(&peer)?.outage.as_ref()
    }

    /// From now on, links try UCX first.
    pub fn use_ucx(&mut self, own_address: Bytes) {
        self.ucx_address = Some(own_address);
    }

    /// Starts to look for a path, ahead of the first message.
    pub fn open(&mut self, peer: NodeId, now: Time) {
        if let Some(link) = self.touch(peer) {
            link.search.want(now);
        }
    }

    /// Queues a message. It is dropped if the peer has left.
    pub fn send(&mut self, peer: NodeId, message: Chunks, now: Time) {
        let limit = self.identity.memory_limit.saturating_mul(2);
        let Some(link) = self.touch(peer) else { return };
        let room = limits::check(
            "bytes in a message",
            crate::util::chunks::total_length(&message),
            limits::MESSAGE,
        )
        .and(limits::check(
            "bytes waiting to be sent",
            link.outgoing.backlog() as usize,
            limit,
        ));
        match room {
            Ok(()) => link.push(message, now),
            Err(error) => self.break_link(peer, error),
        }
    }

    /// Says where a peer is.
    pub fn set_endpoints(&mut self, peer: NodeId, mut endpoints: Endpoints, now: Time) {
        let vital = self.is_vital(peer);
        if !vital && self.identity.prefer == Path::Relay {
            endpoints = Endpoints::default();
        } else if !vital && self.ucx_address.is_some() && endpoints.ucx.is_none() {
            self.events.push_back(Event::Fallback(
                peer,
                Path::Ucx,
                "that node does not run UCX".into(),
            ));
        }
        endpoints.ucx = endpoints
            .ucx
            .filter(|_| !vital && self.ucx_address.is_some());
        // Only the higher node dials UCX. When both do at once and a connection then fails, an
        // assertion in UCX 1.13 aborts the process.
        let invites = endpoints
            .ucx
            .take_if(|_| self.identity.node < peer)
            .is_some();
        let hurry = self.relaying > 0;
        if let Some(link) = self.touch(peer).filter(|link| !link.search.has_endpoints()) {
            link.search.set_endpoints(endpoints, invites, hurry, now);
            self.events.extend(invites.then_some(Event::Invite(peer)));
        }
    }

    /// Drops the link to a peer that has left, with all that it had yet to deliver.
    pub fn forget(&mut self, peer: NodeId) {
        let usage = self.forgotten.entry(peer).or_default();
        let Some(link) = self.links.remove(&peer) else {
            return;
        };
        *usage = link.usage();
        self.relaying -= usize::from(link.is_relaying());
        self.half_received -= link.incoming.held();
        for connection in link
            .search
            .dials()
            .chain(link.direct.map(|direct| direct.connection))
        {
            self.close(connection);
        }
    }

    /// Whether [`Self::forget`] was called for a peer.
    pub fn has_forgotten(&self, peer: NodeId) -> bool {
        self.forgotten.contains_key(&peer)
    }

    /// Dials all of a peer's addresses again, only to see which of them answer.
    pub fn probe(&mut self, peer: NodeId, now: Time) {
        if let Some(link) = self.touch(peer) {
            link.search.probe(now);
        }
    }

    /// How a peer is reached, and what was tried.
    pub fn route(&self, peer: NodeId) -> Route {
        self.links.get(&peer).map(Link::route).unwrap_or_default()
    }

    /// For each link to another node that we sent on: the last path used, and how often one failed.
    pub fn usage(&self) -> impl Iterator<Item = (NodeId, Path, u32)> {
        let open = self.links.iter().map(|(peer, link)| (*peer, link.usage()));
        let all = open.chain(self.forgotten.iter().map(|(peer, usage)| (*peer, *usage)));
        all.filter(|(peer, _)| *peer != NodeId::HUB)
            .filter_map(|(peer, usage)| Some((peer, usage?.0, usage?.1)))
    }

    /// Does all that is due, and turns queued messages into frames.
    pub fn advance(&mut self, now: Time) {
        while let Some(timer) = self.timers.due(now) {
            match timer {
                Timer::Handshake(connection) => self.expire_handshake(connection, now),
                Timer::Link(peer) if self.links.contains_key(&peer) => drop(self.touch(peer)),
                Timer::Link(_) => {}
            }
        }
        while let Some(peer) = self.changed.pop_front() {
            self.serve(peer, now);
        }
        self.pool.advance(now);
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([self.timers.next(), self.pool.poll_timeout()])
    }

    /// Whether [`Self::poll_event`] has anything.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// The next piece of news.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The next piece of work for a transport.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// A link that is about to change, made if need be.
    fn touch(&mut self, peer: NodeId) -> Option<&mut Link> {
        if self.forgotten.contains_key(&peer)
            || peer == self.identity.node
            || (peer != NodeId::HUB && peer.0 >= self.admitted)
        {
            return None;
        }
        let link = self.links.entry(peer).or_default();
        if !std::mem::replace(&mut link.changed, true) {
            self.changed.push_back(peer);
        }
        Some(link)
    }

    /// Links with the hub have no relay to fall back on, and are kept up even when idle.
    fn is_vital(&self, peer: NodeId) -> bool {
        peer == NodeId::HUB || self.identity.node == NodeId::HUB
    }

    fn break_link(&mut self, peer: NodeId, error: Error) {
        self.forget(peer);
        self.events.push_back(Event::Broken(peer, error));
    }
}
