//! The core, as far as the simulation, the fuzzer, the benchmark and the tests need it. It may change
//! at any time.

pub use crate::client::call::{
    Answer, Call, Collect, Fence, Get, KeyValue, Name, Operation, Owner, Question, Reply,
    RequestId, Scope, Wait,
};
pub use crate::fence::TREE_BYTES;
pub use crate::hub::Hub;
pub use crate::job::contact::{Contact, Secret};
pub use crate::job::participants::Participants;
pub use crate::job::{NamespaceId, NodeId, Process};
pub use crate::link::{Action, Address, Cause, ConnectionId, Endpoints, Identity, Links};
pub use crate::node::{Node, Phase, Setup};
pub use crate::util::chunks::{Chunks, total_length};
