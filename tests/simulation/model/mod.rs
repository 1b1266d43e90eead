//! Whole jobs on the real core, with a mock network, mock ranks and a mock launcher. All chance
//! comes from one seed, so a run replays exactly.

mod faults;
mod network;
mod ranks;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rollcall::hub::Hub;
use rollcall::job::NodeId;
use rollcall::job::contact::Secret;
use rollcall::link::{Endpoints, Identity, Links};
use rollcall::node::{Node, Phase};
use rollcall::{HostList, HubEvent, Launch, Layout, NodeEvent, Settings};

pub use self::faults::Fault;
pub use self::network::Model;
use self::network::{Network, Packet, address};
use self::ranks::Ranks;
pub use self::ranks::Step;

enum Event {
    Start(u32),
    Wake(NodeId),
    Packet(Packet),
    Resume(u32),
}

/// What is to be simulated.
#[derive(Clone)]
pub struct Scenario {
    pub seed: u64,
    pub layout: Layout,
    pub settings: Settings,
    pub model: Model,
    /// What every rank does, between its join and its finalize.
    pub script: Vec<Step>,
    /// Each strikes before the event with this number.
    pub faults: Vec<(u64, Fault)>,
    pub tree_bytes: u64,
}

impl Scenario {
    pub fn new(nodes: u32, ranks: u32, script: Vec<Step>) -> Self {
        let layout = Layout::blocks(
            HostList::parse(&format!("n[0-{}]", nodes - 1)).unwrap(),
            ranks,
        )
        .unwrap();
        let (settings, model, tree_bytes) = (
            Settings::default(),
            Model::default(),
            rollcall::fence::TREE_BYTES,
        );
        Self {
            seed: 0,
            layout,
            settings,
            model,
            script,
            faults: Vec::new(),
            tree_bytes,
        }
    }
}

pub struct Simulation {
    pub scenario: Scenario,
    pub now: Duration,
    pub hub: Hub,
    /// `None` before it starts and after it is gone.
    pub nodes: Vec<Option<Node>>,
    pub network: Network,
    pub ranks: Ranks,
    /// What the launcher was told, and when.
    pub told: Vec<(Duration, HubEvent)>,
    /// When each fault struck.
    pub struck: Vec<Duration>,
    pub events: u64,
    /// Real time spent in each state machine.
    pub effort: BTreeMap<NodeId, Duration>,
    random: fastrand::Rng,
    queue: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    wakes: BTreeMap<NodeId, Duration>,
}

fn identity(node: NodeId, settings: &Settings) -> Identity {
    let (timeout, memory_limit) = (settings.timeout, settings.memory_limit);
    Identity {
        node,
        secret: Secret([7; 32]),
        instance: node.0.into(),
        prefer: settings.transport,
        timeout,
        memory_limit,
    }
}

impl Simulation {
    pub fn new(scenario: Scenario) -> Self {
        let launch = Launch {
            name: "simulated".into(),
            layout: scenario.layout.clone(),
            universe: 0,
        };
        let hub = Hub::new(
            identity(NodeId::HUB, &scenario.settings),
            launch,
            scenario.settings.clone(),
        )
        .unwrap();
        let mut this = Self {
            now: Duration::ZERO,
            hub,
            nodes: scenario.layout.hosts().iter().map(|_| None).collect(),
            network: Network::default(),
            ranks: Ranks::new(scenario.layout.size()),
            told: Vec::new(),
            struck: Vec::new(),
            events: 0,
            effort: BTreeMap::new(),
            random: fastrand::Rng::with_seed(scenario.seed),
            queue: BTreeMap::new(),
            scheduled: 0,
            wakes: BTreeMap::new(),
            scenario,
        };
        for node in 0..this.nodes.len() as u32 {
            let delay = this.jitter() * 4;
            this.schedule(delay, Event::Start(node));
        }
        this
    }

    /// Runs until `done`, or until nothing is left to happen. A job that goes on for hours has hung.
    pub fn run_until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        while !done(self) {
            let due: Vec<_> = self
                .scenario
                .faults
                .extract_if(.., |(event, _)| *event <= self.events)
                .collect();
            due.into_iter().for_each(|(_, fault)| self.strike(fault));
            let Some(((time, _), event)) = self.queue.pop_first() else {
                return;
            };
            assert!(
                time < Duration::from_secs(20_000),
                "the job hangs: {}",
                self.describe()
            );
            (self.now, self.events) = (time, self.events + 1);
            match event {
                Event::Start(node) => self.start(node),
                Event::Wake(machine) if self.wakes.get(&machine) == Some(&time) => {
                    self.wakes.remove(&machine);
                    self.settle(machine);
                }
                Event::Wake(_) => {}
                Event::Packet(packet) => self.deliver(packet),
                Event::Resume(rank) => {
                    self.resume(rank);
                    self.settle(self.node_of(rank));
                }
            }
        }
    }

    /// When the next thing happens.
    pub fn next_time(&self) -> Duration {
        self.queue
            .first_key_value()
            .map_or(Duration::MAX, |((time, _), _)| *time)
    }

    /// Runs the whole job.
    pub fn run(scenario: Scenario) -> Self {
        let mut this = Self::new(scenario);
        this.run_until(|this| this.hub.is_finished());
        this
    }

    /// The status and message with which the hub ended the job, and when.
    pub fn verdict(&self) -> Option<(Duration, i32, &str)> {
        self.told.iter().find_map(|(time, event)| match event {
            HubEvent::End { status, message } => Some((*time, *status, message.as_str())),
            _ => None,
        })
    }

    /// The lines that the hub had printed.
    pub fn messages(&self) -> Vec<String> {
        let text = |(_, event): &(_, HubEvent)| match event {
            HubEvent::Message(message) => Some(message.clone()),
            HubEvent::Output { text, .. } => Some(String::from_utf8_lossy(text).into_owned()),
            _ => None,
        };
        self.told.iter().filter_map(text).collect()
    }

    fn describe(&self) -> String {
        let Scenario {
            script,
            settings,
            layout,
            ..
        } = &self.scenario;
        let phases: Vec<_> = self
            .nodes
            .iter()
            .map(|node| node.as_ref().map(Node::phase))
            .collect();
        let stuck: Vec<_> = self
            .ranks
            .unfinished()
            .map(|(rank, step)| (rank, layout.node_of(rank), step))
            .collect();
        format!(
            "{} {script:?}\nnodes {phases:?}\nrank, node, step {stuck:?}\n{:?}",
            settings.transport, self.told
        )
    }

    fn start(&mut self, index: u32) {
        let (id, settings) = (NodeId(index), self.scenario.settings.clone());
        // Its first address is one that every machine has, as docker0's is.
        let endpoints = Endpoints {
            addresses: vec![address(None), address(Some(id))],
            ucx: None,
        };
        let hub = Endpoints {
            addresses: vec![address(Some(NodeId::HUB))],
            ucx: None,
        };
        let mut node = Node::new(
            rollcall::node::Setup::new(identity(id, &settings), hub, endpoints, settings),
            self.now,
        )
        .unwrap();
        node.set_tree_bytes(self.scenario.tree_bytes);
        self.nodes[index as usize] = Some(node);
        self.settle(id);
    }

    /// Lets a machine act, as the runtime would after any input.
    fn settle(&mut self, machine: NodeId) {
        let deadline = if machine == NodeId::HUB {
            self.settle_hub()
        } else {
            self.settle_node(machine)
        };
        if let Some(deadline) =
            deadline.filter(|deadline| self.wakes.get(&machine).is_none_or(|wake| deadline < wake))
        {
            assert!(
                deadline > self.now,
                "{machine:?} asks to be woken for what it could do now"
            );
            self.wakes.insert(machine, deadline);
            self.schedule(deadline - self.now, Event::Wake(machine));
        }
    }

    fn settle_hub(&mut self) -> Option<Duration> {
        self.timed(NodeId::HUB, |this| this.hub.advance(this.now));
        while let Some(action) = self.hub.links().poll_action() {
            self.perform(NodeId::HUB, action);
        }
        while let Some(event) = self.hub.poll_event() {
            self.told.push((self.now, event));
        }
        self.hub.poll_timeout()
    }

    fn settle_node(&mut self, id: NodeId) -> Option<Duration> {
        loop {
            self.timed(id, |this| {
                this.nodes[id.0 as usize]
                    .as_mut()
                    .map(|node| node.advance(this.now))
            })?;
            let (now, node) = (self.now, self.nodes[id.0 as usize].as_mut()?);
            if node.phase() == Phase::StartingUcx {
                node.ucx_started(Ok(id.0.to_le_bytes().to_vec().into()), now);
            } else if let Some(event) = node.poll_event() {
                if let NodeEvent::End { .. } = event {
                    self.kill_ranks(id);
                }
            } else if !self.serve_ranks(id) {
                break;
            }
        }
        while let Some(action) = self.node(id)?.poll_action() {
            self.perform(id, action);
        }
        if self.node(id)?.phase() == Phase::Finished {
            self.remove(id);
        }
        self.node(id)?.poll_timeout()
    }

    fn timed<T>(&mut self, machine: NodeId, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        *self.effort.entry(machine).or_default() += began.elapsed();
        result
    }

    fn node(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.get_mut(id.0 as usize)?.as_mut()
    }

    fn links(&mut self, machine: NodeId) -> Option<&mut Links> {
        if machine == NodeId::HUB {
            Some(self.hub.links())
        } else {
            self.node(machine).map(|node| node.links())
        }
    }

    fn node_of(&self, rank: u32) -> NodeId {
        NodeId(self.scenario.layout.node_of(rank).unwrap())
    }

    fn jitter(&mut self) -> Duration {
        self.scenario
            .model
            .jitter
            .mul_f64(self.random.f64().powi(4))
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }
}
