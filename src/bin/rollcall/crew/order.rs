//! What a crew is told, and what it reports.

use std::ffi::OsString;

use rollcall::Exit;
use serde::{Deserialize, Serialize};

use super::binding::Binding;

/// Environment variables. A later one replaces an earlier one.
pub type Variables = Vec<(OsString, OsString)>;

/// All that one node needs in order to start its ranks. It holds the job's secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub contact: String,
    /// The node's number in its namespace.
    pub index: u32,
    /// The ranks of each program that has any here.
    pub tasks: Vec<(Task, Vec<u32>)>,
    /// How many of the job's ranks are on this machine already, on other simulated nodes or from earlier spawns.
    pub ranks_before: usize,
    /// How many the machine has once this namespace has started.
    pub ranks_on_machine: usize,
    /// The launcher's environment, where it does not arrive by itself.
    pub inherited: Variables,
    pub input: Input,
    pub style: Style,
}

/// A program, and the surroundings that it runs in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub command: Vec<OsString>,
    pub variables: Variables,
    pub directory: OsString,
}

/// What is the same for every node of a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Style {
    /// The library's settings, by name.
    pub settings: Vec<(String, String)>,
    /// Variables to set unless the user has.
    pub defaults: Variables,
    /// Whether other nodes of the job are on the same machine.
    pub simulated: bool,
    pub binding: Binding,
    pub tags: Tags,
    /// Whether the launcher's standard output is a terminal.
    pub terminal: bool,
    /// Whether an unfinished line, such as a prompt, is passed on once its rank falls silent.
    pub prompts: bool,
    /// The number of the namespace, from 1.
    pub namespace: u32,
}

/// What leads each line of output.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Tags {
    None,
    /// `[1,2]<stdout>:`
    OpenMpi,
    /// `[2] `
    Hydra,
}

/// What the node's first rank reads. All others read nothing.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Nothing,
    /// Our own standard input.
    Shared,
    /// What `Command::Input` brings.
    Forwarded,
}

/// From the launcher.
#[derive(Clone, Serialize, Deserialize)]
pub enum Command {
    /// Send this signal to every rank.
    Signal(i32),
    /// End the ranks: politely, then by force.
    Stop,
    /// For the first rank to read. Empty at the end.
    Input(Vec<u8>),
}

/// To the launcher.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The ranks are running, or never will be.
    Started,
    /// One `Command::Input` was delivered.
    InputTaken,
    /// A rank failed of its own accord.
    Failed { rank: u32, exit: Exit },
    /// The job cannot go on.
    Trouble { status: i32, message: String },
    /// The last report: ranks, output and files are all gone.
    Done,
}
