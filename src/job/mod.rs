//! What a job is made of: ranks, nodes, namespaces and their layouts.

pub mod contact;
pub mod hostlist;
pub mod layout;
pub mod participants;
pub mod world;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

/// A process's number within its namespace.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Rank(pub u32);

impl std::fmt::Display for Rank {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

/// What the ranks of one program were started with. MPI shows it in `MPI_INFO_ENV`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandLine {
    /// The executable, then its arguments.
    pub words: Vec<OsString>,
    /// The working directory.
    pub directory: OsString,
}

/// A node, numbered across all namespaces of a job. A node serves one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The hub is the far end of a link like any node.
    pub const HUB: Self = Self(u32::MAX);
}

/// A namespace, numbered in the order in which the hub admitted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NamespaceId(pub u32);

/// A process anywhere in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Process {
    /// The launch or spawn that started it.
    pub namespace: NamespaceId,
    /// Its number there.
    pub rank: Rank,
}

/// How a rank's process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal killed it.
    Signal(i32),
    /// It is gone, and another process took its status.
    Unknown,
}

impl Exit {
    /// Reads the status that `waitpid` gives. `None` if the process has only stopped or gone on.
    pub fn from_wait_status(status: i32) -> Option<Self> {
        let status = ExitStatus::from_raw(status);
        status
            .code()
            .map(Self::Code)
            .or(status.signal().map(Self::Signal))
    }

    /// The status that a shell would report, if the rank is known to have failed.
    pub fn failure(self) -> Option<i32> {
        match self {
            Self::Code(0) | Self::Unknown => None,
            Self::Code(code) => Some(code),
            Self::Signal(signal) => Some(signal.saturating_add(128)),
        }
    }
}
