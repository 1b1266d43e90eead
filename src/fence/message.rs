//! How fences are named, and what nodes and the hub say about them.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::client::call::{Collect, Operation};
use crate::job::participants::Participants;

/// Names a series: all the fences with one operation and one set of participants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FenceId([u8; 16]);

impl FenceId {
    /// Derives the id, so that every node of the fence arrives at the same one.
    pub fn new(operation: &Operation, participants: &Participants) -> Self {
        let name = postcard::to_stdvec(&(operation, participants)).expect("names can be encoded");
        let digest = Sha256::digest(name);
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// Names one fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FenceName {
    /// Its series.
    pub id: FenceId,
    /// How many of the series came before it.
    pub generation: u64,
}

#[cfg(test)]
impl FenceName {
    /// The first fence of some series.
    pub const FIRST: Self = Self {
        id: FenceId([0; 16]),
        generation: 0,
    };
}

/// A message between the nodes of a fence. Blocks of data travel beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FenceMessage {
    /// Up the tree: all ranks of my subtree are in.
    Arrive(Summary),
    /// Down the tree: all ranks are in. The number is the fence's serial, which is unique in the job.
    Release(Delivery, u64),
    /// One round of the exchange.
    Exchange(u32),
    /// Up the tree: a rank's timeout has passed, so take my arrival back unless it is too late.
    Withdraw,
    /// Down the tree: it was not too late.
    Withdrawn,
}

/// The data of a subtree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// How much changed since the last fence of the series that collected.
    pub(super) bytes: u64,
    /// The most that any of its ranks asked for.
    pub(super) collect: Collect,
    /// Whether all of it travels with this message.
    pub(super) attached: bool,
}

/// The root's decision about the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// It travels with the release.
    Attached,
    /// An exchange follows.
    Exchange,
    /// It stays where it is.
    Left,
}

/// Reports to the hub who has long waited for whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    /// What they wait in.
    pub name: FenceName,
    /// Whom they wait for.
    pub participants: Participants,
    /// The ranks of this node that wait.
    pub entered: Participants,
    /// Whether the operation is [`Operation::Plain`].
    pub is_plain: bool,
}
