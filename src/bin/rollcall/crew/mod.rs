//! The ranks of one node: started, served, watched and ended.
//!
//! One thread takes all decisions. Whatever can block (the node, the output, each rank's exit) has a thread of
//! its own that only sends it events.

mod binding;
mod order;
mod output;
mod process;
mod program;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rollcall::{Config, Exit, Node, NodeEvent};

pub use self::binding::{Binding, cpus};
pub use self::order::{Command, Input, Order, Report, Style, Tags, Task, Variables};
use self::output::{Sink, Source};
pub use self::process::make_room_for_ranks;
use self::process::{Image, Tether};
pub use self::program::Program;
use self::program::Unrunnable;
use crate::background;
use crate::console::Stream;

/// How long ranks have between SIGTERM and SIGKILL, and how long their children may outlive them.
const GRACE: Duration = Duration::from_secs(1);

/// A handle on a running crew.
#[derive(Clone)]
pub struct Crew(Sender<Event>);

/// A rank that has started, or why it has not.
type Birth = (u32, Result<(Pid, Tether)>);

enum Event {
    Command(Command),
    Registered(Box<rollcall::Result<Node>>),
    Node(rollcall::Result<NodeEvent>),
    Exited(u32, Exit),
    InputTaken,
    OutputEnded(io::Result<()>),
}

impl Crew {
    /// Carries out an order in the background. `report` must not block.
    pub fn start(
        order: Order,
        sink: Sink,
        report: impl Fn(Report) + Send + 'static,
    ) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let crew = Self(sender.clone());
        background(move || {
            let mut foreman = Foreman {
                report: &report,
                sender,
                events,
                running: BTreeMap::new(),
                tethers: Vec::new(),
                input: None,
                output: None,
                forwarding: false,
                stopping: false,
                deadline: None,
            };
            if let Err(error) = foreman.work(&order, sink) {
                foreman.trouble(&error);
            }
            report(Report::Done);
        })?;
        Ok(crew)
    }

    /// A crew that is done ignores it.
    pub fn command(&self, command: Command) {
        let _ = self.0.send(Event::Command(command));
    }
}

struct Foreman<'a> {
    report: &'a dyn Fn(Report),
    sender: Sender<Event>,
    events: Receiver<Event>,
    running: BTreeMap<u32, Pid>,
    tethers: Vec<Tether>,
    input: Option<Sender<Vec<u8>>>,
    /// Closing it tells the output's thread to wait for no more.
    output: Option<PipeWriter>,
    forwarding: bool,
    stopping: bool,
    /// When all that is left gets killed.
    deadline: Option<Instant>,
}

impl Foreman<'_> {
    fn work(&mut self, order: &Order, sink: Sink) -> Result<()> {
        let mut defaults = order.style.defaults.clone();
        if order.ranks_on_machine > cpus() {
            // A rank that spins would hold the core that the rank it waits for needs.
            defaults.push(("OMPI_MCA_mpi_yield_when_idle".into(), "1".into()));
        }
        let programs = order
            .tasks
            .iter()
            .map(|(task, _)| Program::prepare(task, &order.inherited, &defaults).map(Arc::new));
        let programs = programs.collect::<Result<Vec<_>>>()?;
        let mut config = Config::new();
        order
            .style
            .settings
            .iter()
            .try_for_each(|(name, value)| config.set(name, value))?;
        if order.style.binding != Binding::None {
            config.await_starts();
        }
        let Some(node) = self.register(config, order)? else {
            return Ok(());
        };
        let finished = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let (node, finished, sender) = (&node, &finished, self.sender.clone());
            std::thread::Builder::new()
                .spawn_scoped(scope, move || serve(node, finished, &sender))?;
            let outcome = self.oversee(node, order, &programs, sink);
            finished.store(true, Ordering::SeqCst);
            node.wake();
            outcome
        })
        .inspect_err(|_| self.kill())?;
        self.deadline.get_or_insert(Instant::now() + GRACE);
        // Ranks' files go before a slow reader is waited for, but not before their children are done with them.
        while self.forwarding && self.deadline.is_some() {
            self.step(&node);
        }
        self.kill();
        let left = node.finish();
        while self.forwarding {
            self.step(&node);
        }
        Ok(if self.stopping { Ok(()) } else { left }?)
    }

    /// Makes the node, unless we are stopped while the hub is still out of reach.
    fn register(&self, config: Config, order: &Order) -> Result<Option<Node>> {
        let (sender, contact, index) = (self.sender.clone(), order.contact.clone(), order.index);
        background(move || {
            _ = sender.send(Event::Registered(Box::new(Node::new(
                &config, &contact, index,
            ))))
        })?;
        let (mut early, mut patience) = (Vec::new(), Duration::MAX);
        while let Ok(event) = self.events.recv_timeout(patience) {
            match event {
                // Dropping a node removes its files.
                Event::Registered(_) if patience == GRACE => break,
                Event::Registered(node) => {
                    early
                        .into_iter()
                        .for_each(|event| _ = self.sender.send(event));
                    return Ok(Some((*node)?));
                }
                Event::Command(Command::Stop) => patience = GRACE,
                other => early.push(other),
            }
        }
        Ok(None)
    }

    /// Returns when the last rank has exited.
    fn oversee(
        &mut self,
        node: &Node,
        order: &Order,
        programs: &[Arc<Program>],
        sink: Sink,
    ) -> Result<()> {
        let (mut sources, (birth, births)) = (Vec::new(), mpsc::channel());
        let mut outcome = self.start_ranks(node, order, programs, &mut sources, birth);
        for (rank, started) in births {
            outcome = outcome.and(started.and_then(|(pid, tether)| {
                self.running.insert(rank, pid);
                self.tethers.push(tether);
                Ok(node.rank_started(rank, Some(pid.as_raw()), None)?)
            }));
        }
        if let Err(error) = outcome {
            self.trouble(&error);
        }
        (self.report)(Report::Started);
        let (leave, output) = io::pipe()?;
        let (sender, prompts) = (self.sender.clone(), order.style.prompts);
        background(move || {
            _ = sender.send(Event::OutputEnded(output::forward(
                sources,
                leave.into(),
                prompts,
                sink,
            )))
        })?;
        (self.output, self.forwarding) = (Some(output), true);
        while !self.running.is_empty() {
            self.step(node);
        }
        Ok(())
    }

    /// Gives each rank a thread, so that they start side by side.
    fn start_ranks(
        &mut self,
        node: &Node,
        order: &Order,
        programs: &[Arc<Program>],
        sources: &mut Vec<Source>,
        birth: Sender<Birth>,
    ) -> Result<()> {
        let places = order.style.binding.places()?;
        let mut places = places.into_iter().cycle().skip(order.ranks_before);
        let nothing = Arc::new(OwnedFd::from(File::open("/dev/null")?));
        let mut input = self.open_input(order.input)?.map(Arc::new);
        let ranks = programs
            .iter()
            .zip(&order.tasks)
            .flat_map(|(program, (_, ranks))| ranks.iter().map(move |rank| (program, *rank)));
        for (program, rank) in ranks {
            let [output, errors] = [Stream::Output, Stream::Error].map(|stream| {
                Source::open(rank, stream, &order.style).map_err(|error| explain(error, rank))
            });
            let ((output, stdout), (errors, stderr)) = (output?, errors?);
            sources.extend([output, errors]);
            let mut own = node.environment(rank)?.clone();
            if order.style.simulated {
                program::separate_shared_memory(&mut own);
            }
            let stdin = input.take().unwrap_or_else(|| nothing.clone());
            let image = Image {
                program: program.clone(),
                own,
                stdin,
                stdout,
                stderr,
                cpus: places.next(),
            };
            let (birth, sender) = (birth.clone(), self.sender.clone());
            background(move || accompany(rank, image, birth, &sender))?;
        }
        Ok(())
    }

    fn open_input(&mut self, input: Input) -> Result<Option<OwnedFd>> {
        Ok(match input {
            Input::Nothing => None,
            Input::Shared => Some(io::stdin().as_fd().try_clone_to_owned()?),
            Input::Forwarded => {
                let (reader, mut writer) =
                    io::pipe().context("cannot open a pipe for standard input")?;
                let (input, pieces) = mpsc::channel::<Vec<u8>>();
                let sender = self.sender.clone();
                background(move || {
                    let taken = pieces
                        .iter()
                        .take_while(|piece| !piece.is_empty() && writer.write_all(piece).is_ok());
                    taken.for_each(|_| _ = sender.send(Event::InputTaken));
                })?;
                self.input = Some(input);
                Some(reader.into())
            }
        })
    }

    /// Handles one event, or the deadline.
    fn step(&mut self, node: &Node) {
        let patience = self.deadline.map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(Instant::now())
        });
        match self.events.recv_timeout(patience) {
            Err(_) => self.kill(),
            Ok(Event::Command(Command::Signal(number))) => Signal::try_from(number)
                .into_iter()
                .for_each(|signal| self.signal(signal)),
            Ok(Event::Command(Command::Stop)) => self.stop(),
            Ok(Event::Command(Command::Input(piece))) => self
                .input
                .iter()
                .for_each(|input| _ = input.send(piece.clone())),
            Ok(Event::InputTaken) => (self.report)(Report::InputTaken),
            Ok(Event::Exited(rank, exit)) => {
                self.running.remove(&rank);
                if exit.failure().is_some() && !self.stopping {
                    (self.report)(Report::Failed { rank, exit });
                }
                // A node that cannot take this has failed, and says so itself.
                let _ = node.rank_exited(rank, exit);
            }
            Ok(Event::Node(Ok(NodeEvent::End {
                status,
                message,
                hub_knows,
            }))) => match hub_knows {
                true => self.stop(),
                false => self.give_up(status, message),
            },
            Ok(Event::Registered(_) | Event::Node(Ok(NodeEvent::Finished))) => {}
            Ok(Event::Node(Err(error))) => self.trouble(&error.into()),
            Ok(Event::OutputEnded(outcome)) => {
                self.forwarding = false;
                if let Err(error) = outcome {
                    let (status, message) = crate::console::explain(&error);
                    self.give_up(status, message);
                }
            }
        }
    }

    fn trouble(&mut self, error: &anyhow::Error) {
        let status = error
            .downcast_ref::<Unrunnable>()
            .map_or(1, |program| program.status);
        self.give_up(status, format!("{error:#}"));
    }

    fn give_up(&mut self, status: i32, message: String) {
        if !self.stopping {
            (self.report)(Report::Trouble { status, message });
        }
        self.stop();
    }

    fn signal(&self, signal: Signal) {
        self.running
            .values()
            .for_each(|pid| _ = killpg(*pid, signal));
    }

    fn stop(&mut self) {
        if !std::mem::replace(&mut self.stopping, true) {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
            self.deadline = Some(Instant::now() + GRACE);
        }
    }

    fn kill(&mut self) {
        // A rank may have moved to another group.
        self.running
            .values()
            .for_each(|pid| _ = nix::sys::signal::kill(*pid, Signal::SIGKILL));
        self.tethers.clear();
        (self.output, self.deadline) = (None, None);
    }
}

/// Starts a rank, and waits for its end.
fn accompany(rank: u32, image: Image, birth: Sender<Birth>, events: &Sender<Event>) {
    let name = image.program.arguments[0].clone();
    let started = image.start().and_then(|pid| Ok((pid, Tether::new(pid)?)));
    let pid = started.as_ref().ok().map(|(pid, _)| *pid);
    let _ = birth.send((
        rank,
        started.map_err(|error| explain(error, rank).context(format!("cannot run {name:?}"))),
    ));
    drop(birth);
    pid.into_iter()
        .for_each(|pid| _ = events.send(Event::Exited(rank, process::wait(pid))));
}

/// Drives the node, so that ranks are answered from the moment that they start.
fn serve(node: &Node, finished: &AtomicBool, sender: &Sender<Event>) {
    while !finished.load(Ordering::SeqCst) {
        let Some(event) = node.next_event(None).transpose() else {
            continue;
        };
        let failed = event.is_err();
        if sender.send(Event::Node(event)).is_err() || failed {
            return;
        }
    }
}

fn explain(error: Errno, rank: u32) -> anyhow::Error {
    let advice = match error {
        Errno::EMFILE => {
            "; raise the hard limit on open files (ulimit -Hn), or run fewer ranks on a node"
        }
        Errno::EAGAIN => "; raise the limit on processes (ulimit -u), or run fewer ranks on a node",
        Errno::ENOENT => "; its interpreter is missing, or its #! line ends in a carriage return",
        _ => "",
    };
    anyhow::anyhow!("rank {rank}: {}{advice}", error.desc())
}
