//! The ranks of one node on this machine: started, served, watched and ended.
//!
//! One thread, in `runner`, takes all decisions. Whatever can block (the library's node, the output, the start of a
//! process, the wait for its exit) happens on other threads, which only send it events.

mod binding;
mod executable;
mod groups;
mod kill_switch;
mod output;
mod process;
mod ranks;
mod runner;
mod start;
mod variables;

use std::io;
use std::sync::mpsc::{self, Sender};

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rollcall::launch::agent::{NodeCommand, NodeReport, NodeSpec};
use rollcall::{Exit, Node, NodeEvent, Rank};

pub use self::binding::cpus;
use self::groups::ProcessGroup;
use self::kill_switch::KillSwitch;
use self::output::{Ending, Sink};
use self::runner::Runner;
pub use self::variables::{forget_outer_defaults, is_slurm_variable};
use crate::threads::{self, background};
use crate::{children, signals};

/// Readies this process for running ranks, and returns the signals that are to be forwarded to them.
/// Call it once, before any thread starts.
pub fn prepare_process() -> Result<SigSet> {
    threads::share_one_heap();
    process::raise_file_limit();
    let signals = signals::block()?;
    children::watch()?;
    Ok(signals)
}

enum Event {
    Command(NodeCommand),
    /// The hub has answered, or will not.
    Registered(Box<rollcall::Result<Node>>),
    Node(rollcall::Result<NodeEvent>),
    Started(Pid, ProcessGroup, KillSwitch),
    NotStarted(anyhow::Error),
    Exited(Rank, Exit),
    InputTaken,
    OutputEnded(io::Result<Ending>),
}

/// A handle on a node that runs in this process.
#[derive(Clone)]
pub struct LocalNode(Sender<Event>);

impl LocalNode {
    /// Runs a node in the background. Its ranks' output goes to `sink`. `report` must not block.
    pub fn start(
        spec: NodeSpec,
        sink: Sink,
        report: impl Fn(NodeReport) + Send + 'static,
    ) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let handle = Self(sender.clone());
        background(move || {
            Runner::new(sender, events, &report).run(&spec, sink);
            report(NodeReport::Done);
        })?;
        Ok(handle)
    }

    /// A node that is done ignores it.
    pub fn command(&self, command: NodeCommand) {
        let _ = self.0.send(Event::Command(command));
    }
}
