//! Handing a node's ranks, one by one, to the threads that start them.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::sched::CpuSet;
use nix::sys::signal::{Signal, killpg};
use rollcall::launch::agent::NodeSpec;
use rollcall::{Node, Rank};

use super::executable::Executable;
use super::groups::{FileId, ProcessGroup};
use super::kill_switch::KillSwitch;
use super::output::RankOutput;
use super::process::{self, RankCommand};
use super::{Event, binding, variables};
use crate::children;
use crate::console::Stream;

/// The ranks of a node that have yet to start.
pub struct PendingRanks {
    queue: VecDeque<(Rank, Arc<Executable>, Option<CpuSet>)>,
    /// For the first rank.
    input: Option<OwnedFd>,
    /// For the others.
    no_input: Arc<OwnedFd>,
    /// The outputs of those that have left the queue.
    sources: Vec<RankOutput>,
}

impl PendingRanks {
    /// Finds every program, so that a missing one starts no rank.
    pub fn new(spec: &NodeSpec, input: Option<OwnedFd>) -> Result<Self> {
        let inherited = variables::inherited(spec);
        let places = binding::places(spec.options.binding)?;
        let mut places = places.into_iter().cycle().skip(spec.ranks_before);
        let mut queue = VecDeque::new();
        for program in spec
            .programs
            .iter()
            .filter(|program| !program.ranks.is_empty())
        {
            let executable = Arc::new(Executable::prepare(program, &inherited)?);
            for rank in &program.ranks {
                queue.push_back((*rank, executable.clone(), places.next()));
            }
        }
        Ok(Self {
            queue,
            input,
            no_input: Arc::new(File::open("/dev/null")?.into()),
            sources: Vec::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Has the next rank started. Unless this fails, `Event::Started` or `Event::NotStarted` follows.
    pub fn start_next(
        &mut self,
        node: &Node,
        spec: &NodeSpec,
        events: &Sender<Event>,
    ) -> Result<()> {
        let (rank, executable, cpus) = self
            .queue
            .pop_front()
            .ok_or_else(|| anyhow!("every rank has started"))?;
        let mut open = |stream| match RankOutput::open(rank, stream, spec) {
            Ok((source, writer)) => {
                self.sources.push(source);
                Ok(writer)
            }
            Err(error) => Err(explain(error, rank)),
        };
        let stdout = open(Stream::Output)?;
        let stderr = open(Stream::Error)?;
        let stdin = match self.input.take() {
            Some(input) => Arc::new(input),
            None => self.no_input.clone(),
        };
        let mut own = node.environment(rank.0)?.clone();
        variables::add_defaults(&mut own, spec)?;
        if let Some(cpus) = &cpus {
            own.set_binding(&rollcall::process::cpu_numbers(cpus));
        }
        let process = RankCommand {
            environment: executable.environment(&own)?,
            executable,
            stdin,
            stdout,
            stderr,
            pmi: own.descriptor,
            cpus,
        };
        let events = events.clone();
        process::on_starter_thread(move || start(rank, process, &events))
    }

    pub fn into_sources(self) -> Vec<RankOutput> {
        self.sources
    }
}

fn start(rank: Rank, process: RankCommand, events: &Sender<Event>) {
    let executable = process.executable.clone();
    let group = ProcessGroup {
        rank,
        has_exited: false,
        input: FileId::of(process.stdin.as_fd()),
        outputs: [&process.stdout, &process.stderr].map(|output| FileId::of(output.as_fd())),
    };
    let create = || {
        let pid = process.start()?;
        let switch = KillSwitch::new(pid).inspect_err(|_| {
            let _ = killpg(pid, Signal::SIGKILL);
        })?;
        // From in here, so that it comes before the exit.
        let _ = events.send(Event::Started(pid, group, switch));
        Ok((pid, ()))
    };
    let exits = events.clone();
    let on_exit = move |exit| {
        let _ = exits.send(Event::Exited(rank, exit));
    };
    if let Err(error) = children::start(create, on_exit) {
        let name = &executable.arguments[0];
        let error = explain(error, rank).context(format!("cannot run {name:?}"));
        let _ = events.send(Event::NotStarted(error));
    }
}

fn explain(error: Errno, rank: Rank) -> anyhow::Error {
    let advice = match error {
        Errno::EMFILE => {
            "; raise the hard limit on open files (ulimit -Hn), or run fewer ranks on a node"
        }
        Errno::EAGAIN => "; raise the limit on processes (ulimit -u), or run fewer ranks on a node",
        Errno::ENOENT => "; its interpreter is missing, or its #! line ends in a carriage return",
        _ => "",
    };
    anyhow!("rank {rank}: {}{advice}", error.desc())
}
