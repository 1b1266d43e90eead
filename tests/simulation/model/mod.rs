//! Whole jobs on the real core, with a mock network, mock ranks and a mock launcher. All chance
//! comes from one seed, so a run replays exactly.
//!
//! [`Simulation`] plays the runtime and the launcher: it keeps the clock, and passes things between
//! the core's state machines, the [`Network`] and the [`Ranks`]. [`Checks`] judges what ranks get.

mod checks;
mod network;
mod ranks;
mod scenario;
mod script;
mod steps;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rollcall::{Exit, HubEvent, Launch, NodeEvent, Settings, Spawn};

use self::checks::Checks;
use self::network::{Network, Packet, address, ucx_address};
use self::ranks::{JOB_NAME, Ranks};
pub use self::scenario::{Fault, Scenario, hosts};
pub use self::script::{Key, Step, Subset, Target, process};
use self::steps::Client;
use rollcall::internals::{Endpoints, Hub, Identity, Node, NodeId, Phase, Process, Secret, Setup};

/// A job that goes on for this long has hung.
const LONGEST_JOB: Duration = Duration::from_secs(20_000);
const KILLED: Exit = Exit::Signal(9);

enum Event {
    StartNode(NodeId),
    Timeout(NodeId),
    Packet(Packet),
    BeginStep(Process),
}

/// A machine other than the hub's.
#[derive(Default)]
struct Host {
    /// `None` before it starts and after it is gone.
    node: Option<Node>,
    /// The rank behind each of the node's clients. Empty until the ranks are launched.
    clients: BTreeMap<u64, Process>,
}

pub struct Simulation {
    pub scenario: Scenario,
    pub now: Duration,
    pub hub: Hub,
    pub network: Network,
    pub ranks: Ranks,
    pub checks: Checks,
    /// What the hub gave the launcher, and when.
    pub hub_events: Vec<(Duration, HubEvent)>,
    /// How many events there have been.
    pub events: u64,
    /// How often a rank's fence has timed out.
    pub timeouts: u32,
    /// Real time spent in each state machine.
    pub cpu_time: BTreeMap<NodeId, Duration>,
    hosts: Vec<Host>,
    clients: BTreeMap<Process, Client>,
    has_faults: bool,
    /// By time, and then in the order in which they were scheduled.
    queue: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    /// Each machine's earliest [`Event::Timeout`].
    deadlines: BTreeMap<NodeId, Duration>,
}

impl Simulation {
    pub fn new(scenario: Scenario) -> Self {
        let launch = Launch {
            name: JOB_NAME.into(),
            layout: scenario.layout.clone(),
            universe: 0,
        };
        let settings = &scenario.settings;
        let mut ranks = Ranks::default();
        ranks.add(scenario.layout.clone(), NodeId(0), &scenario.script, None);
        let mut this = Self {
            now: Duration::ZERO,
            hub: Hub::new(identity(NodeId::HUB, settings), launch, settings.clone()).unwrap(),
            network: Network::new(scenario.model, fastrand::Rng::with_seed(scenario.seed)),
            ranks,
            checks: Checks::default(),
            hub_events: Vec::new(),
            events: 0,
            timeouts: 0,
            cpu_time: BTreeMap::new(),
            hosts: Vec::new(),
            clients: BTreeMap::new(),
            has_faults: false,
            queue: BTreeMap::new(),
            scheduled: 0,
            deadlines: BTreeMap::new(),
            scenario,
        };
        this.add_hosts(this.scenario.layout.hosts().len());
        this
    }

    /// Runs the whole job.
    pub fn run(scenario: Scenario) -> Self {
        let mut this = Self::new(scenario);
        this.run_until(|this| this.hub.is_finished());
        this
    }

    /// Runs until `is_done`, or until nothing is left to happen.
    pub fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        while !is_done(self) {
            let is_due = |(event, _): &mut (u64, Fault)| *event <= self.events;
            let due: Vec<_> = self.scenario.faults.extract_if(.., is_due).collect();
            for (_, fault) in due {
                self.strike(fault);
            }
            let Some(((time, _), event)) = self.queue.pop_first() else {
                return;
            };
            assert!(time < LONGEST_JOB, "the job hangs: {}", self.describe());
            self.now = time;
            self.events += 1;
            self.handle_event(event);
        }
    }

    pub fn strike(&mut self, fault: Fault) {
        self.has_faults = true;
        let now = self.now;
        match fault {
            Fault::Reset(machine) => self.network.reset(machine, false, now),
            Fault::HalfOpen(machine) => self.network.reset(machine, true, now),
            Fault::Delay(machine, length) => self.network.delay(machine, now + length),
            Fault::Partition(machine, length) => self.network.cut_off(machine, now + length, now),
            Fault::Firewall(node, path) => self.network.add_firewall(node, path),
            Fault::KillNode(node) => self.remove_node(node),
            Fault::KillRank(rank) => {
                self.end_rank(rank, KILLED);
                self.drive(self.ranks.node_of(rank));
            }
        }
        self.schedule_packets();
    }

    /// When the next thing happens.
    pub fn next_time(&self) -> Duration {
        let next = self.queue.first_key_value();
        next.map_or(Duration::MAX, |((time, _), _)| *time)
    }

    /// The most links that any running node has used.
    pub fn most_links(&mut self) -> usize {
        let nodes = self.hosts.iter_mut().filter_map(|host| host.node.as_mut());
        let counts = nodes.map(|node| node.links().usage().count());
        counts.max().unwrap_or(0)
    }

    /// Ends the simulation, for a look at the state machines alone.
    #[allow(dead_code, reason = "only the benchmark weighs them")]
    pub fn into_machines(self) -> (Hub, Vec<Node>) {
        let nodes = self.hosts.into_iter().filter_map(|host| host.node);
        (self.hub, nodes.collect())
    }

    /// When the hub ended the job, with which status and message.
    pub fn verdict(&self) -> Option<(Duration, i32, &str)> {
        self.hub_events
            .iter()
            .find_map(|(time, event)| match event {
                HubEvent::End { status, message } => Some((*time, *status, message.as_str())),
                _ => None,
            })
    }

    /// What the hub had printed.
    pub fn messages(&self) -> Vec<String> {
        let text = |(_, event): &(_, HubEvent)| match event {
            HubEvent::Message(message) => Some(message.clone()),
            HubEvent::Output { text, .. } => Some(String::from_utf8_lossy(text).into_owned()),
            _ => None,
        };
        self.hub_events.iter().filter_map(text).collect()
    }

    /// Who is still waiting for what.
    pub fn describe(&self) -> String {
        let scenario = &self.scenario;
        let mut text = format!("{} {:?}\n", scenario.settings.transport, scenario.script);
        for rank in self.ranks.all() {
            if self.ranks.exit(rank).is_none() {
                let (node, step) = (self.ranks.node_of(rank), self.ranks.position(rank));
                text += &format!("{rank:?} on {node:?} is in step {step}\n");
            }
        }
        let nodes = self.hosts.iter().filter_map(|host| host.node.as_ref());
        let phases: Vec<_> = nodes.map(Node::phase).collect();
        format!("{text}nodes {phases:?}\n{:?}", self.hub_events)
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::StartNode(id) => self.start_node(id),
            Event::Timeout(machine) => {
                if self.deadlines.get(&machine) == Some(&self.now) {
                    self.deadlines.remove(&machine);
                    self.drive(machine);
                }
            }
            Event::Packet(packet) => self.deliver(packet),
            Event::BeginStep(rank) => {
                self.begin_step(rank);
                self.drive(self.ranks.node_of(rank));
            }
        }
        self.schedule_packets();
    }

    fn deliver(&mut self, packet: Packet) {
        let Some(machine) = self.network.destination(&packet) else {
            return;
        };
        self.timed(machine, |this| {
            let links = if machine == NodeId::HUB {
                Some(this.hub.links())
            } else {
                let node = this.hosts[machine.0 as usize].node.as_mut();
                node.map(Node::links)
            };
            this.network.deliver(packet, links, this.now);
        });
        self.drive(machine);
    }

    /// Lets a machine do all that it can, as the runtime does after any input.
    fn drive(&mut self, machine: NodeId) {
        let deadline = if machine == NodeId::HUB {
            self.drive_hub()
        } else {
            self.drive_node(machine)
        };
        let earlier = self.deadlines.get(&machine);
        if let Some(deadline) = deadline
            && earlier.is_none_or(|earlier| deadline < *earlier)
        {
            assert!(
                deadline > self.now,
                "{machine:?} asks to be woken for what it could do now"
            );
            self.deadlines.insert(machine, deadline);
            self.schedule(deadline, Event::Timeout(machine));
        }
    }

    fn drive_hub(&mut self) -> Option<Duration> {
        loop {
            self.timed(NodeId::HUB, |this| this.hub.advance(this.now));
            let Some(event) = self.hub.poll_event() else {
                break;
            };
            if let HubEvent::Spawn { id, request } = &event {
                self.spawn(*id, request);
            }
            self.hub_events.push((self.now, event));
        }
        while let Some(action) = self.hub.links().poll_action() {
            self.network.handle_action(NodeId::HUB, action, self.now);
        }
        self.hub.poll_timeout()
    }

    fn drive_node(&mut self, id: NodeId) -> Option<Duration> {
        let now = self.now;
        loop {
            self.timed(id, |this| this.node(id).map(|node| node.advance(now)))?;
            let node = self.node(id)?;
            if node.phase() == Phase::StartingUcx {
                node.ucx_started(Ok(ucx_address(id)), now);
            } else if let Some(event) = node.poll_event() {
                if let NodeEvent::End { .. } = event {
                    for rank in self.ranks.on(id) {
                        self.end_rank(rank, KILLED);
                    }
                }
            } else if node.phase() == Phase::Registering || !self.serve_ranks(id) {
                break;
            }
        }
        while let Some(action) = self.node(id)?.poll_action() {
            self.network.handle_action(id, action, now);
        }
        if self.node(id)?.phase() == Phase::Finished {
            self.remove_node(id);
        }
        self.node(id)?.poll_timeout()
    }

    fn spawn(&mut self, id: u64, request: &Spawn) {
        let parent = ranks::parent_of(request);
        let Step::Spawn { layout, script, .. } = self.ranks.step(parent).clone() else {
            panic!("{parent:?} asked for no spawn");
        };
        let Some(layout) = layout else {
            self.hub.spawn_failed(id, "no slot is free");
            return;
        };
        let first_node = self.hub.spawned(id, layout.clone()).unwrap();
        assert_eq!(first_node.0 as usize, self.hosts.len());
        self.add_hosts(layout.hosts().len());
        let origin = (parent, self.ranks.position(parent));
        self.ranks.add(layout, first_node, &script, Some(origin));
    }

    fn add_hosts(&mut self, count: u32) {
        for _ in 0..count {
            let id = NodeId(self.hosts.len() as u32);
            self.hosts.push(Host::default());
            let delay = self.network.jitter() * 4;
            self.schedule(self.now + delay, Event::StartNode(id));
        }
    }

    fn start_node(&mut self, id: NodeId) {
        let settings = self.scenario.settings.clone();
        let own = Endpoints {
            addresses: vec![address(None), address(Some(id))],
            ucx: None,
        };
        let hub = Endpoints {
            addresses: vec![address(Some(NodeId::HUB))],
            ucx: None,
        };
        let setup = Setup::new(identity(id, &settings), hub, own, settings);
        let mut node = Node::new(setup, self.now).unwrap();
        node.set_tree_bytes(self.scenario.tree_bytes);
        self.hosts[id.0 as usize].node = Some(node);
        self.drive(id);
    }

    fn remove_node(&mut self, id: NodeId) {
        self.hosts[id.0 as usize].node = None;
        self.network.handle_exit(id, self.now);
    }

    fn node(&mut self, id: NodeId) -> Option<&mut Node> {
        self.hosts[id.0 as usize].node.as_mut()
    }

    fn timed<T>(&mut self, machine: NodeId, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        *self.cpu_time.entry(machine).or_default() += began.elapsed();
        result
    }

    fn schedule_packets(&mut self) {
        while let Some((time, packet)) = self.network.poll_packet() {
            self.schedule(time, Event::Packet(packet));
        }
    }

    fn schedule(&mut self, time: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((time, self.scheduled), event);
    }
}

fn identity(node: NodeId, settings: &Settings) -> Identity {
    Identity {
        node,
        secret: Secret([7; 32]),
        instance: node.0.into(),
        prefer: settings.transport,
        timeout: settings.timeout,
        memory_limit: settings.memory_limit,
    }
}
