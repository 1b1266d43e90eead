//! What a supervisor is made with, and what it asks of its driver.

use std::time::Duration;

use bytes::Bytes;

use super::nodes::NodeStart;
use crate::job::layout::Layout;
use crate::launch::agent::{NodeCommand, Stream};
use crate::launch::pool::LocalHost;

/// What is fixed when the job starts.
#[derive(Clone, Debug)]
pub struct SupervisorConfig {
    /// Which hosts are the launcher's own machine.
    pub local_host: LocalHost,
    /// When the job is ended.
    pub time_limit: Option<Duration>,
    /// When a host that is slow to start is named.
    pub stall_notice: Duration,
    /// When a launch agent that has not answered is given up.
    pub connect_limit: Duration,
    /// Whether a terminal can show how far the start has come.
    pub shows_progress: bool,
    /// Whether a launch agent that has not answered is killed as soon as it is not needed. ssh may wait long for a
    /// dead host, while srun is prompt, and would leave its step behind.
    pub kills_silent_agents: bool,
}

/// What the driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Start a node's ranks. Whatever becomes of them, `NodeReport::Done` must follow.
    StartNode(NodeStart),
    /// Pass a command to the node with this number.
    Command(usize, NodeCommand),
    /// Kill the launch agent of the node with this number.
    Disconnect(usize),
    /// Have the hub admit a spawn. If it does not, call [`super::Supervisor::handle_spawn_error`].
    AdmitSpawn {
        /// The hub's name for the request.
        id: u64,
        /// Where its ranks will run.
        layout: Layout,
    },
    /// Have the hub fail the parent's call.
    FailSpawn {
        /// The hub's name for the request.
        id: u64,
        /// Why.
        reason: String,
    },
    /// Have the hub end the job.
    EndHub {
        /// The job's status.
        status: i32,
        /// Why.
        message: String,
    },
    /// Have the hub finish, after waiting this long at most for its nodes.
    FinishHub(Duration),
    /// Read one more piece of standard input, if it is forwarded.
    ReadInput,
    /// Print these bytes, without waiting for the reader.
    Print(Stream, Bytes),
    /// Show this line on the terminal, or erase it.
    Progress(Option<String>),
    /// Stop the launcher until it gets SIGCONT.
    Suspend,
    /// Call [`super::Supervisor::handle_flushed`] once everything has been printed.
    Flush,
    /// Exit with this status.
    Exit(i32),
}

/// A message as the user sees it, with `rollcall: ` at the start of every line.
pub fn prefixed(message: &str) -> String {
    let lines = message.lines().map(|line| format!("rollcall: {line}\n"));
    lines.collect()
}
