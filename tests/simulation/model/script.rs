//! What mock ranks do. All ranks of a namespace follow one script, and a rank skips the steps that
//! leave it out. Namespaces are numbered as they start, and the launch is 0.

use std::time::Duration;

use bytes::Bytes;
use rollcall::{Layout, Rank};

use rollcall::internals::{Collect, NamespaceId, Process, Wait};

/// The name under which ranks queue with [`Step::Offer`].
pub const QUEUE: &str = "queue";

#[derive(Clone, Debug)]
pub enum Step {
    /// Added at the start of every script, as step 0.
    Join,
    /// Overwrites one of the rank's keys with about this many bytes, which say which step put them.
    Put(Key, usize),
    /// After a timeout, a rank enters again.
    Fence {
        without: Option<Subset>,
        collect: Collect,
        timeout: Option<Duration>,
    },
    /// A get of [`Key::Unique`] names no rank.
    Get(Target, Key, Wait),
    /// Publishes the rank's own name.
    Publish,
    /// Waits for another rank's name.
    Lookup(Target),
    /// Publishes a value under [`QUEUE`], to be read once.
    Offer,
    /// Waits for any rank's offer.
    Take,
    /// Rank `parent` starts a namespace. The launcher refuses if there is no layout.
    Spawn {
        parent: u32,
        layout: Option<Layout>,
        script: Vec<Step>,
    },
    /// Asks for another namespace's layout, which a rank needs before it can name those ranks.
    Discover(u32),
    /// A fence of the rank's own namespace and this one. A script has at most one.
    Connect(u32, Collect),
    /// Sends a message of this size to the first rank of the next node, which checks their order.
    Send(usize),
    /// This rank is slow.
    Sleep(u32, Duration),
    /// Every rank waits for the next multiple of this time.
    Pause(Duration),
    /// Added at the end of every script.
    Finalize,
}

/// One of a rank's keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    /// Every rank's has the same name.
    Common,
    /// Its name is that of its owner.
    Unique,
    /// No script puts it.
    Absent,
}

/// The ranks that leave this remainder.
#[derive(Clone, Copy, Debug)]
pub struct Subset {
    pub modulus: u32,
    pub remainder: u32,
}

/// The rank of a namespace whose number is `distance` above the caller's, counting round.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub namespace: u32,
    pub distance: u32,
}

impl Step {
    pub fn put(size: usize) -> Self {
        Self::Put(Key::Common, size)
    }

    /// A fence of the whole namespace.
    pub fn fence(collect: Collect) -> Self {
        Self::Fence {
            without: None,
            collect,
            timeout: None,
        }
    }

    /// Reads the common key of a launched rank.
    pub fn get(distance: u32) -> Self {
        let target = Target {
            namespace: 0,
            distance,
        };
        Self::Get(target, Key::Common, Wait::Briefly)
    }

    pub fn includes(&self, rank: Rank) -> bool {
        match self {
            Self::Fence {
                without: Some(subset),
                ..
            } => rank.0 % subset.modulus != subset.remainder,
            Self::Spawn { parent: only, .. } | Self::Sleep(only, _) => rank.0 == *only,
            _ => true,
        }
    }
}

impl Key {
    pub fn name(self, owner: Process) -> Bytes {
        match self {
            Self::Common => "key".into(),
            Self::Unique => format!("{}.{}", owner.namespace.0, owner.rank).into(),
            Self::Absent => "absent".into(),
        }
    }
}

pub fn process(namespace: u32, rank: u32) -> Process {
    Process {
        namespace: NamespaceId(namespace),
        rank: Rank(rank),
    }
}

/// A number in four bytes, and then `size` bytes that depend on the rank.
pub fn value(owner: Process, number: usize, size: usize) -> Bytes {
    let pattern = (owner.namespace.0 << 24 | owner.rank.0).to_le_bytes();
    let mut value = (number as u32).to_le_bytes().to_vec();
    value.extend(pattern.into_iter().cycle().take(size));
    value.into()
}

/// The number that a [`value`] begins with.
pub fn number_in(value: &[u8]) -> usize {
    u32::from_le_bytes(value[..4].try_into().unwrap()) as usize
}
