//! The loop that feeds the supervisor its events and carries out its actions.
//!
//! This thread only waits for events. Others do the writing, so a reader that has stopped cannot keep it from a signal.

use std::collections::BTreeMap;
use std::io::{ErrorKind, IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use nix::sys::signal::{Signal, raise};
use rollcall::launch::agent::{Input, NodeReport, ProgramSpec};
use rollcall::launch::pool::{LocalHost, SpawnDemand};
use rollcall::launch::supervisor::{Action, NodeStart, Supervisor, SupervisorConfig};
use rollcall::{Hub, HubEvent, Launch, Layout, Spawn};

use super::hosts::JobHosts;
use super::plan::{NamespaceSpec, Plan};
use super::remote::{LaunchAgent, RemoteNode};
use crate::console::{self, Stream};
use crate::node::{self, LocalNode};
use crate::signals;
use crate::threads::{background, background_io};

enum Event {
    Hub(rollcall::Result<HubEvent>),
    /// The host files of the spawn with this id have been read.
    SpawnRead(u64, rollcall::Result<SpawnDemand>),
    Report(usize, NodeReport),
    Signal(Signal),
    Input(Vec<u8>),
    Flushed,
}

enum Printing {
    Text(Stream, Bytes),
    Flush,
}

enum StartedNode {
    Local(LocalNode),
    Remote(RemoteNode),
}

struct Launcher {
    supervisor: Supervisor,
    plan: Plan,
    local_host: LocalHost,
    hub: Arc<Hub>,
    sender: Sender<Event>,
    printer: Sender<Printing>,
    /// Each message lets the thread that reads standard input read one piece.
    input_credits: Option<Sender<()>>,
    /// By the supervisor's numbers.
    nodes: BTreeMap<usize, StartedNode>,
    /// The spawns that have been neither admitted nor failed.
    requests: BTreeMap<u64, Spawn>,
    /// By their spawn, with how many of their nodes are yet to be started.
    namespaces: BTreeMap<Option<u64>, (NamespaceSpec, u32)>,
}

/// Runs the job to its end, and returns its exit status.
pub fn run(plan: Plan, hosts: JobHosts, programs: Vec<ProgramSpec>) -> Result<i32> {
    let (sender, events) = mpsc::channel();
    let signalled = sender.clone();
    signals::forward(node::prepare_process()?, move |signal| {
        let _ = signalled.send(Event::Signal(signal));
    })?;
    let launch = Launch {
        name: format!("rollcall-{}-{:08x}", std::process::id(), getrandom::u32()?),
        layout: hosts.layout.clone(),
        universe: hosts.pool.slots().max(hosts.layout.size()),
    };
    let hub = Arc::new(Hub::new(&plan.hub_config()?, launch)?);
    let (served, hub_events) = (hub.clone(), sender.clone());
    background(move || serve_hub(&served, &hub_events))?;
    let (printer, texts) = mpsc::channel();
    let flushed = sender.clone();
    background_io(move || print(&texts, &flushed))?;

    let config = SupervisorConfig {
        local_host: hosts.local_host.clone(),
        time_limit: plan.time_limit,
        stall_notice: plan.config.settings().stall_notice,
        connect_limit: plan.config.settings().timeout,
        shows_progress: std::io::stderr().is_terminal(),
        kills_silent_agents: matches!(plan.launch_agent, LaunchAgent::Shell(_)),
    };
    let contact = hub.contact().into();
    let mut launcher = Launcher {
        supervisor: Supervisor::new(config, hosts.pool, &hosts.layout, Instant::now()),
        plan,
        local_host: hosts.local_host,
        hub,
        sender,
        printer,
        input_credits: None,
        nodes: BTreeMap::new(),
        requests: BTreeMap::new(),
        namespaces: BTreeMap::new(),
    };
    launcher.add_namespace(None, contact, hosts.layout, programs);
    loop {
        while let Some(action) = launcher.supervisor.poll_action(Instant::now()) {
            if let Some(status) = launcher.perform(action) {
                return Ok(status);
            }
        }
        launcher.await_event(&events);
    }
}

impl Launcher {
    fn await_event(&mut self, events: &Receiver<Event>) {
        let now = Instant::now();
        let timeout = match self.supervisor.poll_timeout() {
            Some(due) if due <= now => {
                return self.supervisor.handle_timeout(console::is_active(), now);
            }
            Some(due) => due - now,
            None => Duration::MAX,
        };
        let Ok(event) = events.recv_timeout(timeout) else {
            return;
        };
        let now = Instant::now();
        match event {
            Event::Hub(Ok(HubEvent::Spawn { id, request })) => {
                if let Err(error) = read_spawn(id, &request, &self.plan.directory, &self.sender) {
                    return self
                        .supervisor
                        .handle_spawn_error(id, &error.to_string(), now);
                }
                self.requests.insert(id, request);
            }
            Event::Hub(event) => self.supervisor.handle_hub_event(event, now),
            Event::SpawnRead(id, Ok(demand)) => self.supervisor.handle_spawn(id, demand, now),
            Event::SpawnRead(id, Err(error)) => {
                self.supervisor.handle_spawn_error(id, &error.message, now);
            }
            Event::Report(number, report) => self.handle_report(number, report),
            Event::Signal(signal) => self.supervisor.handle_signal(signal as i32, now),
            Event::Input(piece) => self.supervisor.handle_input(piece),
            Event::Flushed => self.supervisor.handle_flushed(),
        }
    }

    fn handle_report(&mut self, number: usize, report: NodeReport) {
        if report == NodeReport::Done {
            self.nodes.remove(&number);
        }
        self.supervisor
            .handle_report(number, report, Instant::now());
    }

    /// Returns the exit status, once it is time to exit.
    fn perform(&mut self, action: Action) -> Option<i32> {
        match action {
            Action::StartNode(start) => {
                if let Err(error) = self.start_node(&start) {
                    let message = format!("{error:#}");
                    self.handle_report(start.number, NodeReport::Error { status: 1, message });
                    self.handle_report(start.number, NodeReport::Done);
                }
            }
            Action::Command(number, command) => match self.nodes.get(&number) {
                Some(StartedNode::Local(node)) => node.command(command),
                Some(StartedNode::Remote(node)) => node.command(command),
                None => {}
            },
            Action::Disconnect(number) => {
                if let Some(StartedNode::Remote(node)) = self.nodes.get(&number) {
                    node.disconnect();
                }
            }
            Action::AdmitSpawn { id, layout } => {
                if let Err(error) = self.admit_spawn(id, layout) {
                    let reason = format!("{error:#}");
                    self.supervisor
                        .handle_spawn_error(id, &reason, Instant::now());
                }
            }
            Action::FailSpawn { id, reason } => {
                self.requests.remove(&id);
                self.namespaces.remove(&Some(id));
                self.hub.spawn_failed(id, &reason);
            }
            Action::EndHub { status, message } => self.hub.end(status, &message),
            Action::FinishHub(limit) => self.hub.finish(limit),
            Action::ReadInput => {
                if let Some(credits) = &self.input_credits {
                    let _ = credits.send(());
                }
            }
            Action::Print(stream, text) => {
                let _ = self.printer.send(Printing::Text(stream, text));
            }
            Action::Progress(Some(line)) => console::show_progress(&line),
            Action::Progress(None) => console::erase_progress(),
            Action::Suspend => {
                let _ = raise(Signal::SIGSTOP);
            }
            Action::Flush => {
                let _ = self.printer.send(Printing::Flush);
            }
            Action::Exit(status) => return Some(status),
        }
        None
    }

    fn admit_spawn(&mut self, id: u64, layout: Layout) -> Result<()> {
        let request = self.requests.remove(&id).context("the request is gone")?;
        let leaves_machine = layout
            .hosts()
            .iter()
            .any(|host| !self.local_host.includes(&host));
        ensure!(
            !(self.plan.is_loopback_only && leaves_machine),
            "the job started on one machine, and listens only on loopback; start it with --interfaces"
        );
        let contact = self.hub.spawned(id, layout.clone())?;
        self.add_namespace(
            Some(id),
            contact,
            layout,
            self.plan.spawned_programs(&request),
        );
        Ok(())
    }

    fn add_namespace(
        &mut self,
        spawn: Option<u64>,
        contact: String,
        layout: Layout,
        programs: Vec<ProgramSpec>,
    ) {
        let nodes = layout.hosts().len();
        let namespace = NamespaceSpec {
            contact,
            layout,
            programs,
        };
        self.namespaces.insert(spawn, (namespace, nodes));
    }

    fn start_node(&mut self, start: &NodeStart) -> Result<()> {
        let (namespace, unstarted) = self
            .namespaces
            .get_mut(&start.spawn)
            .context("its spawn has failed")?;
        let spec = self.plan.node_spec(start, namespace);
        *unstarted -= 1;
        if *unstarted == 0 {
            self.namespaces.remove(&start.spawn);
        }
        if spec.input == Input::Forwarded {
            let (credit_sender, credits) = mpsc::channel();
            let events = self.sender.clone();
            background_io(move || read_input(&credits, &events))?;
            self.input_credits = Some(credit_sender);
        }
        let (number, events) = (start.number, self.sender.clone());
        let report = move |report| {
            let _ = events.send(Event::Report(number, report));
        };
        let handle = if start.is_local {
            StartedNode::Local(LocalNode::start(spec, console::write, report)?)
        } else {
            let launch_agent = &self.plan.launch_agent;
            StartedNode::Remote(RemoteNode::start(launch_agent, &start.host, &spec, report)?)
        };
        self.nodes.insert(number, handle);
        Ok(())
    }
}

/// On a thread of its own, since a host file may be slow to read.
fn read_spawn(id: u64, request: &Spawn, directory: &Path, events: &Sender<Event>) -> Result<()> {
    let (request, directory, events) = (request.clone(), directory.to_owned(), events.clone());
    background(move || {
        let _ = events.send(Event::SpawnRead(
            id,
            SpawnDemand::read(&request, &directory),
        ));
    })
}

fn serve_hub(hub: &Hub, events: &Sender<Event>) {
    loop {
        let Some(event) = hub.next_event(None).transpose() else {
            continue;
        };
        let is_last = matches!(event, Ok(HubEvent::Finished) | Err(_));
        if events.send(Event::Hub(event)).is_err() || is_last {
            return;
        }
    }
}

fn print(queue: &Receiver<Printing>, events: &Sender<Event>) {
    while let Ok(Printing::Text(stream, text)) = queue.recv() {
        let _ = console::write(stream, &[&text]);
    }
    console::erase_progress();
    let _ = events.send(Event::Flushed);
}

/// Reads a piece of standard input for each credit, so that a rank which does not read costs no memory.
fn read_input(credits: &Receiver<()>, events: &Sender<Event>) {
    let mut buffer = vec![0; 64 << 10];
    while credits.recv().is_ok() {
        let length = loop {
            match std::io::stdin().read(&mut buffer) {
                Ok(length) => break length,
                // A terminal refuses while we are in the background, and nothing says when that ends.
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock || std::io::stdin().is_terminal() =>
                {
                    std::thread::sleep(Duration::from_millis(100));
                }
                Err(_) => break 0,
            }
        };
        if events.send(Event::Input(buffer[..length].into())).is_err() || length == 0 {
            return;
        }
    }
}
