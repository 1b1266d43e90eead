//! All that the simulation and the scale benchmark use of rollcall beyond its public API.

pub use rollcall::client::call::{
    Answer, Call, Collect, Fence, Get, KeyValue, Name, Operation, Owner, Question, Reply,
    RequestId, Scope, Wait,
};
pub use rollcall::fence::TREE_BYTES;
pub use rollcall::hub::Hub;
pub use rollcall::job::contact::Secret;
pub use rollcall::job::participants::Participants;
pub use rollcall::job::{NamespaceId, NodeId, Process};
pub use rollcall::link::{Action, Address, Cause, ConnectionId, Endpoints, Identity, Links};
pub use rollcall::node::{Node, Phase, Setup};
pub use rollcall::util::chunks::{Chunks, total_length};
