//! Everything that nodes and the hub say to each other over links.
//!
//! A message is one of these in postcard's encoding, and then a payload that is never decoded on
//! its way: blocks of keys, a letter, a relayed frame. Any change here is a new `WIRE_VERSION`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::client::call::{Notification, Print, Question, Reply, RequestId};
use crate::error::Result;
use crate::fence::{FenceName, Step, Waiting};
use crate::job::participants::Participants;
use crate::job::{Exit, NodeId, Rank};
use crate::limits;
use crate::link::Endpoints;
use crate::settings::{OnFailure, Path};
use crate::store::Fetch;
use crate::util::chunks::Chunks;
use crate::util::time::Time;

/// From one node to another.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToPeer {
    /// With blocks.
    Fence(FenceName, Step),
    /// Asks for a rank's keys.
    Fetch(Fetch),
    /// With a block, unless the asker is up to date.
    Fetched(u64),
    /// With the letter's data.
    Message {
        /// The sender's.
        rank: Rank,
        /// Means nothing to us.
        tag: u32,
    },
    /// The program has taken letters of this weight, so as much may be sent again.
    Credit(usize),
}

/// From a node to the hub.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHub {
    /// The first message. The hub only uses this endpoints to see whether the node still lives.
    Register(Endpoints),
    /// A rank has joined, so other nodes may have this endpoints.
    Open(Endpoints),
    /// Asks for a node's endpoints.
    Locate(NodeId),
    /// Asks that node to dial us, by sending it our endpoints.
    Invite(NodeId),
    /// With a frame for that node.
    Relay(NodeId),
    /// For a rank of a node that has left, or for any rank.
    Fetch(Fetch),
    /// A call of this rank.
    Ask(RequestId, Rank, Question),
    /// For the nodes of its audience.
    Notify(Notification),
    /// For the user.
    Print(Print),
    /// A rank ends the job with this status and message.
    Abort(Rank, i32, String),
    /// For the user, unless another warning had the same topic.
    Warn(String, String),
    /// The same, about this path to that node, unless that node has left, which explains it.
    Fallback(NodeId, Path, String),
    /// The node cannot go on.
    Fail(String),
    /// Ranks that are gone or, with `None`, back; and the next generation of fences that moved on.
    Terminations(Vec<(Rank, Option<Termination>)>, Vec<FenceName>),
    /// Ranks have been waiting for a while.
    Waiting(Waiting),
    /// They no longer are.
    Resumed(FenceName),
    /// Answers [`ToNode::Rescue`].
    Ready(FenceName),
    /// Answers [`ToNode::Survey`] with the ranks that have joined.
    Joined(Participants),
    /// The last message, with a block of the keys that others may still want.
    Leave {
        /// Nodes whose fetches went unanswered.
        askers: Vec<NodeId>,
        /// Only if the hub is observing.
        timeline: Option<Timeline>,
    },
}

/// From the hub to a node.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToNode {
    /// With the node's namespace.
    Welcome {
        /// The job's policy.
        on_failure: OnFailure,
        /// The hub's time, if it wants a timeline.
        observing: Option<Time>,
    },
    /// Answers [`ToHub::Locate`].
    Located(NodeId, Endpoints),
    /// That node has finished or died. The hub has what keys it left.
    Departed(NodeId),
    /// With a frame from that node.
    Relay(NodeId),
    /// That node wants a key of any rank.
    Seek(NodeId, Fetch),
    /// Answers [`ToHub::Fetch`].
    Fetched(u64),
    /// Answers [`ToHub::Ask`].
    Answer(RequestId, Reply),
    /// For the ranks that subscribed.
    Notify(Notification),
    /// Asks which ranks have joined.
    Survey,
    /// A rank of this fence is dead. Asks to hear when the living are in.
    Rescue(FenceName, Participants),
    /// They all are.
    Resolve(FenceName),
    /// The job is over, with this status and message.
    End(i32, String),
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
    payload.insert(
        0,
        postcard::to_stdvec(message)
            .expect("messages can be encoded")
            .into(),
    );
    payload
}

/// The reverse. The payload shares the buffer.
pub fn decode<T: for<'a> Deserialize<'a>>(bytes: &Bytes) -> Result<(T, Bytes)> {
    // Decoded lists are larger than their encoding, so only the payload may be of any size.
    let head = &bytes[..bytes.len().min(limits::HEAD)];
    let (message, rest) = postcard::take_from_bytes(head)?;
    Ok((message, bytes.slice(head.len() - rest.len()..)))
}
