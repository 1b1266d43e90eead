//! What links take from their owner and their transport, and what they give back.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::job::NodeId;
use crate::job::contact::Secret;
use crate::settings::Path;
use crate::util::chunks::Chunks;

/// The reason that is given for an attempt that has neither worked nor failed.
pub const NO_ANSWER: &str = "no answer";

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
    /// Closes a connection so that the other end sees a reset, and so does not take us for dead.
    Reset(ConnectionId),
}

/// What happened, for the node or hub that owns the links.
#[derive(Debug)]
pub enum Event {
    /// The next message of a peer.
    Message(NodeId, Bytes),
    /// Asks for [`super::Links::set_endpoints`].
    NeedEndpoints(NodeId),
    /// Asks that peer, through the hub, to dial us.
    Invite(NodeId),
    /// A frame for the hub to pass to that peer's [`super::Links::handle_relayed`].
    Relay(NodeId, Chunks),
    /// This path to the peer does not work, for this reason.
    Fallback(NodeId, Path, String),
    /// Hub links only: the other process has closed its end and not called again. The link is dropped.
    Lost(NodeId, String),
    /// Hub links only: an outage has begun. The link goes on dialing unless its owner forgets the peer.
    Unreachable(NodeId, Outage),
    /// The peer proved its identity and then broke the protocol or a limit, or has another wire
    /// version. Its link is dropped.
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

/// What does not change over the life of [`super::Links`].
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

/// How a peer is reached.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The path that carries data now.
    pub path: Option<Path>,
    /// Whether we opened that path, or the peer did.
    pub dialed_by_us: bool,
    /// How often a path broke.
    pub reconnects: u32,
    /// Why, the last time.
    pub last_break: Option<String>,
    /// Each address that we dialed, or `ucx`, and why it did not work.
    pub attempts: Vec<(String, Option<String>)>,
}

impl Address {
    /// The kind of path that dialing it gives.
    pub(super) fn path(&self) -> Path {
        match self {
            Self::Tcp(_) => Path::Tcp,
            Self::Ucx(_) => Path::Ucx,
        }
    }
}

impl Identity {
    /// Links with the hub have no relay to fall back on, and are kept up even when idle.
    pub(super) fn is_hub_link(&self, peer: NodeId) -> bool {
        peer == NodeId::HUB || self.node == NodeId::HUB
    }
}
