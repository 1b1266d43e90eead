//! Everything that nodes and the hub say to each other over links.
//!
//! A message is one of these in postcard's encoding, and then a payload that is never decoded on
//! its way: blocks of keys, a program's message, a relayed frame. Any change here is a new `WIRE_VERSION`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::client::call::{Notification, Print, Question, Reply, RequestId};
use crate::error::Result;
use crate::fence::{FenceMessage, FenceName, Waiting};
use crate::job::participants::Participants;
use crate::job::{Exit, NodeId, Process, Rank};
use crate::limits;
use crate::link::Endpoints;
use crate::settings::{OnFailure, Path};
use crate::store::Fetch;
use crate::util::chunks::Chunks;
use crate::util::time::Time;

/// From one node to another.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToPeer {
    /// A message of a fence. The payload is blocks of keys.
    Fence(FenceName, FenceMessage),
    /// Asks for a rank's keys.
    Fetch(Fetch),
    /// Answers the fetch with this id. The payload is a block, unless the asker is up to date.
    Fetched(u64),
    /// Belongs to the messages that programs send each other through a `Peer`.
    Messaging(Packet),
}

/// A program's message, or the flow control for such messages. Sizes include a fixed overhead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packet {
    /// The payload is the message's data.
    Data {
        /// Its sender.
        from: Rank,
        /// Means nothing to us.
        tag: u32,
        /// Whether it uses the space of a [`Self::Grant`].
        is_granted: bool,
    },
    /// The receiving program has taken messages of this size, so as much may be sent again.
    Credit(usize),
    /// The next message has this size, and does not fit in the sender's window.
    Request(usize),
    /// Space has been set aside for the message of a [`Self::Request`].
    Grant,
}

/// From a node to the hub.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHub {
    /// The first message.
    Register {
        /// The hub dials these only to see whether the node still lives.
        endpoints: Endpoints,
        /// Under a scheduler, the names and values of the job-wide settings that the node was given.
        settings: Vec<(String, String)>,
    },
    /// A rank has joined, so other nodes may have these endpoints.
    Open(Endpoints),
    /// This node's ranks of a spawn are as ready as its welcome asked.
    Started,
    /// Asks for a node's endpoints.
    Locate(NodeId),
    /// Asks the named node to dial us, by sending it our endpoints.
    Invite(NodeId),
    /// The payload is a frame for the named node.
    Relay(NodeId),
    /// A fetch for a rank whose node has left, or one that names no rank.
    Fetch(Fetch),
    /// A call of this rank.
    Ask(RequestId, Rank, Question),
    /// An event to pass on to the nodes of its audience.
    Notify(Notification),
    /// A rank's text, to be shown to the user.
    Print(Print),
    /// A rank has called `MPI_Abort`.
    Abort(Rank, Abort),
    /// A line for the user, unless one with the same topic was printed.
    Warn {
        /// Names the kind of trouble.
        topic: String,
        /// The line.
        text: String,
    },
    /// A line for the user about a failed path to the named node. The hub drops it if that node has left.
    Fallback(NodeId, Path, String),
    /// The node cannot go on, for this reason.
    Fail(String),
    /// Ranks that are gone or, with `None`, back; and the next generation of fences that moved on.
    Terminations(Vec<(Rank, Option<Termination>)>, Vec<FenceName>),
    /// Ranks have been waiting in a fence for a while.
    SlowFence {
        /// Who waits for whom.
        waiting: Waiting,
        /// Whether it is their first fence since they joined.
        is_start_up: bool,
    },
    /// This node's ranks no longer wait in a fence that it reported with [`Self::SlowFence`].
    Resumed(FenceName),
    /// These ranks have been waiting a while for a rank's first keys. None are, if the set is empty.
    SlowGet(Process, Participants),
    /// Answers [`ToNode::Rescue`].
    Ready(FenceName),
    /// Answers [`ToNode::Survey`] with the ranks that have joined.
    Joined(Participants),
    /// The last message. The payload is a block of the keys that others may still want.
    Leave {
        /// Nodes that still expect something of this one.
        askers: Vec<NodeId>,
        /// Only if the hub is observing.
        timeline: Option<Timeline>,
    },
}

/// From the hub to a node.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToNode {
    /// Answers [`ToHub::Register`]. The payload is the node's namespace.
    Welcome(Welcome),
    /// Answers [`ToHub::Locate`].
    Located(NodeId, Endpoints),
    /// The named node has finished or died. The hub has what keys it left.
    Departed(NodeId),
    /// The payload is a frame from the named node.
    Relay(NodeId),
    /// A fetch that names no rank, passed on for the named node.
    Seek(NodeId, Fetch),
    /// Answers [`ToHub::Fetch`], as [`ToPeer::Fetched`] does.
    Fetched(u64),
    /// Answers [`ToHub::Ask`].
    Answer(RequestId, Reply),
    /// An event for the ranks that subscribed.
    Notify(Notification),
    /// A rank of the namespace with this name has died, and the job continues.
    Died(String, Process),
    /// Asks which ranks have joined.
    Survey,
    /// A rank of this fence is dead. Asks for [`ToHub::Ready`] once the living are in.
    Rescue(FenceName, Participants),
    /// All living ranks are in the fence of a [`Self::Rescue`], so it completes without the dead.
    Resolve(FenceName),
    /// The node's ranks are to be killed, with this status and message.
    End(i32, String),
}

/// What a node learns when it registers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The job's policy.
    pub on_failure: OnFailure,
    /// The hub's time, if it wants a timeline.
    pub observing: Option<Time>,
    /// For a node of a spawn, when to send [`ToHub::Started`].
    pub readiness: Option<Readiness>,
}

/// What spawned ranks must do before their parent's call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    /// Join, as MPI's children do.
    Joined,
    /// Join, exit, or run for a moment: they may be any program.
    Running,
}

/// A rank's wish to end the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abort {
    /// The job's exit status.
    pub status: i32,
    /// The rank's own words.
    pub message: String,
    /// See [`Termination::is_detached`].
    pub is_detached: bool,
}

/// How far a rank has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has never joined.
    #[default]
    Expected,
    /// Others count on it.
    Joined,
    /// It has said goodbye.
    Finalized,
}

/// How a rank came to be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Termination {
    /// How far it had come.
    pub stage: Stage,
    /// `None` if only its connection is known to have ended.
    pub exit: Option<Exit>,
    /// Whether it was spawned, and has since disconnected from its parents or finalized.
    pub is_detached: bool,
}

/// What happened on one node, in the hub's time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    /// The rank that joined last, and when.
    pub last_join: Option<(Rank, Time)>,
    /// When the first rank entered each of the first fences, and when they left it.
    pub fences: Vec<(Time, Time)>,
    /// For each peer that it sent to: the last path, and how often one failed.
    pub links: Vec<(NodeId, Path, u32)>,
}

/// A message and its payload, ready for a link.
pub fn encode(message: &impl Serialize, mut payload: Chunks) -> Chunks {
    let head = postcard::to_stdvec(message).expect("messages can be encoded");
    payload.insert(0, head.into());
    payload
}

/// Splits what a link delivered into a message and its payload, which shares the buffer.
pub fn decode<T: for<'a> Deserialize<'a>>(bytes: &Bytes) -> Result<(T, Bytes)> {
    // Decoded lists are larger than their encoding, so only the payload may be of any size.
    let head = &bytes[..bytes.len().min(limits::HEAD)];
    let (message, rest) = postcard::take_from_bytes(head)?;
    Ok((message, bytes.slice(head.len() - rest.len()..)))
}
