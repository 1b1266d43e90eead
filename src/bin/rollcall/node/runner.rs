//! The thread that sees one node's ranks through, from the call to the hub to the removal of their files.

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use rollcall::launch::agent::{Binding, Input, NodeCommand, NodeReport, NodeSpec};
use rollcall::launch::supervisor::ENDING_SIGNALS;
use rollcall::support::one_line;
use rollcall::{Config, Node, NodeEvent};

use super::Event;
use super::executable::Unrunnable;
use super::output::{self, Ending, RankOutput, Sink};
use super::process::STARTER_THREADS;
use super::ranks::{GRACE, RunningRanks, WRITER_LIMIT};
use super::start::PendingRanks;
use crate::console;
use crate::threads::{background, background_io};

pub struct Runner<'a> {
    sender: Sender<Event>,
    events: Receiver<Event>,
    report: &'a dyn Fn(NodeReport),
    ranks: RunningRanks,
    /// Ranks that have been handed to a starter thread, which has not answered yet.
    starting: usize,
    /// Takes what the first rank is to read.
    input: Option<Sender<Vec<u8>>>,
    is_forwarding: bool,
    /// Whether the launcher has been sent an error, or knows of one. What fails after that follows from it.
    has_failed: bool,
    /// Whether the ranks are to be stopped. That waits until none is starting.
    must_stop: bool,
}

impl<'a> Runner<'a> {
    pub fn new(
        sender: Sender<Event>,
        events: Receiver<Event>,
        report: &'a dyn Fn(NodeReport),
    ) -> Self {
        Self {
            sender,
            events,
            report,
            ranks: RunningRanks::default(),
            starting: 0,
            input: None,
            is_forwarding: false,
            has_failed: false,
            must_stop: false,
        }
    }

    /// Returns when the ranks, their output and their files are all gone.
    pub fn run(mut self, spec: &NodeSpec, sink: Sink) {
        if let Err(error) = self.try_run(spec, sink) {
            self.fail(&error);
        }
    }

    fn try_run(&mut self, spec: &NodeSpec, sink: Sink) -> Result<()> {
        let config = configure(spec)?;
        self.ranks.set_stall_notice(config.settings().stall_notice);
        let mut pending = PendingRanks::new(spec, self.open_input(spec.input)?)?;
        let Some(node) = self.register(config, spec)? else {
            return Ok(());
        };
        let event_thread = EventThread::start(node, self.sender.clone())?;
        let node = &*event_thread.node;

        self.start_ranks(node, spec, &mut pending);
        (self.report)(NodeReport::Started);
        let finish_output = self.forward_output(pending.into_sources(), spec, sink)?;
        // After a failed start the launcher fails the spawn or the job, and only then may the hub see this node leave.
        while !self.ranks.are_gone() || (self.has_failed && !self.must_stop) {
            self.handle_next(node, None);
        }
        self.await_output(node);
        self.ranks.kill();
        drop(finish_output);
        // The ranks' files go before a slow reader is waited for.
        event_thread.stop();
        let finished = node.finish();
        while self.is_forwarding {
            self.handle_next(node, None);
        }
        Ok(finished?)
    }

    fn open_input(&mut self, input: Input) -> Result<Option<OwnedFd>> {
        match input {
            Input::Nothing => Ok(None),
            Input::Shared => Ok(Some(io::stdin().as_fd().try_clone_to_owned()?)),
            Input::Forwarded => {
                let (reader, writer) =
                    io::pipe().context("cannot open a pipe for standard input")?;
                let (input, pieces) = mpsc::channel();
                let events = self.sender.clone();
                background_io(move || write_input(&pieces, writer, &events))?;
                self.input = Some(input);
                Ok(Some(reader.into()))
            }
        }
    }

    /// Makes the library's node. `None` if we are stopped while the hub is still out of reach.
    fn register(&mut self, config: Config, spec: &NodeSpec) -> Result<Option<Node>> {
        let (events, contact, index) = (self.sender.clone(), spec.contact.clone(), spec.index);
        background(move || {
            let node = Node::new(&config, &contact, index);
            let _ = events.send(Event::Registered(Box::new(node)));
        })?;
        let mut postponed = Vec::new();
        let mut timeout = Duration::MAX;
        while let Ok(event) = self.events.recv_timeout(timeout) {
            match event {
                // Dropping a node removes its files.
                Event::Registered(_) if self.must_stop => break,
                Event::Registered(node) => {
                    for event in postponed {
                        let _ = self.sender.send(event);
                    }
                    return Ok(Some((*node)?));
                }
                Event::Command(NodeCommand::Stop) => {
                    self.must_stop = true;
                    timeout = GRACE;
                }
                other => postponed.push(other),
            }
        }
        Ok(None)
    }

    /// Only a few start at once, since each holds further descriptors until it has.
    fn start_ranks(&mut self, node: &Node, spec: &NodeSpec, pending: &mut PendingRanks) {
        loop {
            let may_start = !pending.is_empty() && !self.has_failed && !self.must_stop;
            if may_start && self.starting < 2 * STARTER_THREADS {
                match pending.start_next(node, spec, &self.sender) {
                    Ok(()) => self.starting += 1,
                    Err(error) => self.fail(&error),
                }
            } else if self.starting > 0 {
                self.handle_next(node, None);
            } else {
                return self.ranks.handle_all_started();
            }
        }
    }

    /// Once the result is closed, the output's thread waits for no more.
    fn forward_output(
        &mut self,
        sources: Vec<RankOutput>,
        spec: &NodeSpec,
        sink: Sink,
    ) -> Result<PipeWriter> {
        let (finish, closer) = io::pipe().context("cannot open a pipe")?;
        let (events, prompts) = (self.sender.clone(), spec.options.prompts);
        background_io(move || {
            let outcome = output::forward(sources, finish.into(), prompts, sink);
            let _ = events.send(Event::OutputEnded(outcome));
        })?;
        self.is_forwarding = true;
        Ok(closer)
    }

    /// Waits a while for the end of the output, which a process that has left its rank's group may still hold.
    fn await_output(&mut self, node: &Node) {
        let since = Instant::now();
        while self.is_forwarding {
            let deadline = since + if self.must_stop { GRACE } else { WRITER_LIMIT };
            if Instant::now() >= deadline {
                return;
            }
            self.handle_next(node, Some(deadline));
        }
    }

    /// Handles one event, or the passing of a deadline.
    fn handle_next(&mut self, node: &Node, deadline: Option<Instant>) {
        let now = Instant::now();
        let due = self.ranks.poll_timeout(now).filter(|_| self.starting == 0);
        let timeout = match due.into_iter().chain(deadline).min() {
            Some(due) => due.saturating_duration_since(now),
            None => Duration::MAX,
        };
        match self.events.recv_timeout(timeout) {
            Ok(event) => self.handle_event(event, node),
            Err(_) => self.ranks.handle_timeout(Instant::now()),
        }
        if self.must_stop && self.starting == 0 {
            self.ranks.stop(Instant::now());
        }
        for report in self.ranks.poll_reports() {
            (self.report)(report);
        }
    }

    fn handle_event(&mut self, event: Event, node: &Node) {
        match event {
            Event::Command(NodeCommand::Signal(number)) => self.handle_signal(number),
            Event::Command(NodeCommand::Stop) => self.must_stop = true,
            Event::Command(NodeCommand::Input(piece)) => {
                if let Some(input) = &self.input {
                    let _ = input.send(piece);
                }
            }
            Event::InputTaken => (self.report)(NodeReport::InputTaken),
            Event::Started(pid, group, switch) => {
                self.starting -= 1;
                self.ranks.handle_start(pid, group, switch);
                if let Err(error) = node.rank_started(group.rank.0, Some(pid.as_raw())) {
                    self.fail(&error.into());
                }
            }
            Event::NotStarted(error) => {
                self.starting -= 1;
                self.fail(&error);
            }
            Event::Exited(rank, exit) => {
                self.ranks.handle_exit(rank);
                if exit.failure().is_some() && !self.must_stop {
                    (self.report)(NodeReport::RankFailed { rank, exit });
                }
                // A node that cannot take this has failed, and says so itself.
                let _ = node.rank_exited(rank.0, exit);
            }
            Event::Node(Ok(NodeEvent::End {
                status,
                message,
                hub_knows,
            })) => {
                if !hub_knows {
                    self.report_error(status, &message);
                }
                self.must_stop = true;
            }
            Event::Registered(_) | Event::Node(Ok(NodeEvent::Finished)) => {}
            Event::Node(Err(error)) => {
                self.fail(&error.into());
                self.must_stop = true;
            }
            Event::OutputEnded(outcome) => self.handle_output_end(outcome),
        }
    }

    fn handle_output_end(&mut self, outcome: io::Result<Ending>) {
        self.is_forwarding = false;
        match outcome {
            Ok(Ending::CutOff) if !self.must_stop => (self.report)(NodeReport::Warning(format!(
                "a process still held a rank's output {} s after the rank had ended; what it writes from now on is lost",
                WRITER_LIMIT.as_secs()
            ))),
            Ok(_) => {}
            Err(error) => {
                let (status, message) = console::explain(&error);
                self.report_error(status, &message);
                self.must_stop = true;
            }
        }
    }

    fn handle_signal(&mut self, number: i32) {
        if self.ranks.are_running() {
            if let Ok(signal) = Signal::try_from(number) {
                self.ranks.signal(signal);
            }
        } else if ENDING_SIGNALS.contains(&number) && !self.ranks.are_gone() {
            (self.report)(NodeReport::Interrupted(number));
            self.ranks.kill();
        }
    }

    fn fail(&mut self, error: &anyhow::Error) {
        let status = match error.downcast_ref::<Unrunnable>() {
            Some(program) => program.status,
            None => 1,
        };
        self.report_error(status, &format!("{error:#}"));
    }

    fn report_error(&mut self, status: i32, message: &str) {
        if !self.has_failed && !self.must_stop {
            let message = one_line(message);
            (self.report)(NodeReport::Error { status, message });
        }
        self.has_failed = true;
    }
}

fn configure(spec: &NodeSpec) -> Result<Config> {
    let mut config = Config::new();
    for (name, value) in &spec.options.settings {
        config.set(name, value)?;
    }
    for (number, program) in (0..).zip(&spec.programs) {
        config.set_command_line(number, program.command_line.clone());
    }
    if spec.options.binding != Binding::None {
        config.await_starts();
    }
    Ok(config)
}

fn write_input(pieces: &Receiver<Vec<u8>>, mut pipe: PipeWriter, events: &Sender<Event>) {
    for piece in pieces {
        if piece.is_empty() || pipe.write_all(&piece).is_err() {
            return;
        }
        let _ = events.send(Event::InputTaken);
    }
}

/// A thread that drives the library's node, so that ranks are answered from the moment that they start.
struct EventThread {
    node: Arc<Node>,
    is_stopped: Arc<AtomicBool>,
}

impl EventThread {
    fn start(node: Node, events: Sender<Event>) -> Result<Self> {
        let event_thread = Self {
            node: Arc::new(node),
            is_stopped: Arc::default(),
        };
        let (node, is_stopped) = (event_thread.node.clone(), event_thread.is_stopped.clone());
        background(move || {
            loop {
                let event = node.next_event(None).transpose();
                if is_stopped.load(Ordering::SeqCst) {
                    return;
                }
                let Some(event) = event else {
                    continue;
                };
                let has_failed = event.is_err();
                if events.send(Event::Node(event)).is_err() || has_failed {
                    return;
                }
            }
        })?;
        Ok(event_thread)
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        self.node.wake();
    }
}

impl Drop for EventThread {
    /// The process may exit before the thread has dropped the node, so its files are removed here.
    fn drop(&mut self) {
        self.stop();
        let _ = self.node.finish();
    }
}
