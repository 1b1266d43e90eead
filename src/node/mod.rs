//! The node: serves the ranks of one namespace on one machine, and talks to its peers and the hub.
//!
//! Feed it with the `handle_*` methods, call [`Node::advance`], then drain the `poll_*` methods.
//!
//! [`Node`] only passes things between its components. `calls` does so for what clients ask, `messages`
//! for what arrives over links, and `lifecycle` for ranks that come and go. Every other file here is one
//! component with private state.

mod calls;
mod lifecycle;
mod messages;

mod cleanups;
mod clients;
mod isolation;
mod joins;
mod messaging;
mod notifications;
mod ranks;
mod timeline;
mod uplink;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use self::cleanups::Cleanups;
use self::clients::Clients;
use self::joins::Joins;
pub use self::joins::{Inquiry, Newcomer};
pub use self::messaging::Message;
use self::messaging::Messaging;
use self::notifications::Notifications;
use self::ranks::Ranks;
use self::timeline::Recorder;
use self::uplink::Uplink;
use self::waits::PendingCalls;
use crate::client::call::{Cleanup, Reply, RequestId};
use crate::client::session::{Machine, NodeInfo};
use crate::error::{Error, Result};
use crate::fence::{self, Fences};
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{CommandLine, NodeId};
use crate::link::{Action, Cause, ConnectionId, Endpoints, Identity, Links};
use crate::message::{ToHub, ToPeer, encode};
use crate::settings::Settings;
use crate::store::{self, Store};
use crate::topology::Topology;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, earliest};

/// News for a node's launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeEvent {
    /// The job is over: kill this node's ranks.
    End {
        /// The job's exit status.
        status: i32,
        /// Why the job ends.
        message: String,
        /// Whether the hub knows why the job ends. If it does not, the host must print the message.
        hub_knows: bool,
    },
    /// All ranks have exited, and the hub knows.
    Finished,
}

/// How far the node has come, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The hub has not answered yet.
    Registering,
    /// No rank has joined, and perhaps none will.
    Idle,
    /// Waits for [`Node::ucx_started`].
    StartingUcx,
    /// Other nodes may have our endpoints.
    Open,
    /// Waits for the hub to hang up.
    Leaving,
    /// Nothing more happens.
    Finished,
}

/// What a node is made with.
#[derive(Debug)]
pub struct Setup {
    /// Who it is.
    pub identity: Identity,
    /// Where the hub listens. `None` if the launcher could not make one.
    pub hub: Option<Endpoints>,
    /// Where the node listens.
    pub endpoints: Endpoints,
    /// The values of the settings.
    pub settings: Settings,
    /// The node's namespace, if its ranks are to start before the hub has answered.
    pub namespace: Option<Arc<Namespace>>,
    /// Whether a scheduler ends jobs whose launcher is gone, so that the node need not.
    pub relies_on_scheduler: bool,
    /// Job-wide settings for the hub to adopt, by name.
    pub job_settings: Vec<(String, String)>,
    /// Whether the runtime answers [`Node::poll_inquiry`].
    pub answers_inquiries: bool,
}

#[cfg(feature = "internals")]
impl Setup {
    /// A node that learns its namespace from the hub, and has no scheduler behind it.
    pub fn new(
        identity: Identity,
        hub: Endpoints,
        endpoints: Endpoints,
        settings: Settings,
    ) -> Self {
        Self {
            identity,
            hub: Some(hub),
            endpoints,
            settings,
            namespace: None,
            relies_on_scheduler: false,
            job_settings: Vec::new(),
            answers_inquiries: false,
        }
    }
}

/// One node's state machine.
#[derive(Debug)]
pub struct Node {
    links: Links,
    /// What its clients may know.
    here: NodeInfo,
    settings: Settings,
    endpoints: Endpoints,
    phase: Phase,
    /// Why the job is over for us, once it is.
    ended: Option<Error>,
    uplink: Uplink,
    fences: Fences,
    store: Store,
    ranks: Ranks,
    joins: Joins,
    clients: Clients,
    waits: PendingCalls,
    notifications: Notifications,
    messaging: Messaging,
    cleanups: Cleanups,
    recorder: Recorder,
    /// Aborts are answered when the job ends, so that the hub learns of them before any exit.
    aborts: Vec<RequestId>,
    replies: VecDeque<(RequestId, Reply)>,
    events: VecDeque<NodeEvent>,
}

impl Node {
    /// Begins to register with the hub.
    pub fn new(setup: Setup, now: Time) -> Result<Self> {
        let id = setup.identity.node;
        let settings = setup.settings;
        let mut node = Self {
            links: Links::new(setup.identity),
            here: NodeInfo::new(id),
            endpoints: setup.endpoints,
            phase: Phase::Registering,
            ended: None,
            uplink: Uplink::new(setup.relies_on_scheduler, settings.timeout),
            fences: Fences::new(id, fence::TREE_BYTES, settings.collect_budget),
            store: Store::new(id, settings.memory_limit),
            ranks: Ranks::default(),
            joins: Joins::new(setup.answers_inquiries),
            clients: Clients::new(&settings),
            waits: PendingCalls::new(settings.stall_notice),
            notifications: Notifications::default(),
            messaging: Messaging::new(id, 1, settings.memory_limit),
            cleanups: Cleanups::default(),
            recorder: Recorder::default(),
            aborts: Vec::new(),
            replies: VecDeque::new(),
            events: VecDeque::new(),
            settings,
        };
        if let Some(namespace) = setup.namespace {
            node.serve_namespace(namespace)?;
        }
        let Some(hub) = setup.hub else {
            node.links.forget(NodeId::HUB);
            node.uplink.set_absent();
            return Ok(node);
        };
        node.links.set_endpoints(NodeId::HUB, hub, now);
        let register = ToHub::Register {
            endpoints: node.endpoints.clone(),
            settings: setup.job_settings,
        };
        node.send_to_hub(&register, now);
        Ok(node)
    }

    /// Moves the crossover between the tree and the exchange, in order to compare them.
    #[cfg(feature = "internals")]
    pub fn set_tree_bytes(&mut self, bytes: u64) {
        self.fences = Fences::new(self.here.node, bytes, self.settings.collect_budget);
    }

    /// Says what the ranks run on and what they were started with.
    pub fn set_machine(&mut self, machine: Machine, command_lines: BTreeMap<u32, CommandLine>) {
        self.here.machine = machine;
        self.here.command_lines = command_lines;
    }

    /// Adds the machine's topology, and a file that holds it, once a client has turned up.
    pub fn set_topology(&mut self, topology: Option<Topology>, file: Option<String>) {
        self.here.machine.topology = topology;
        self.here.machine.topology_file = file;
    }

    /// Its links to the hub and to other nodes.
    pub fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    /// What it knows of its job and its machine.
    pub fn info(&self) -> &NodeInfo {
        &self.here
    }

    /// Whether a connection is a client's, or else a link's.
    pub fn is_client(id: ConnectionId) -> bool {
        Clients::owns(id)
    }

    /// How far it has come.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Why the job is over, if it is.
    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    /// Has the hub print a line, unless it has printed one on the same topic.
    pub fn warn(&mut self, topic: &str, text: String, now: Time) {
        let topic = topic.into();
        self.send_to_hub(&ToHub::Warn { topic, text }, now);
    }

    /// Like [`Self::warn`], but not before a rank has joined: a step that uses no MPI has no reason to care.
    pub fn warn_if_used(&mut self, topic: &'static str, text: String, now: Time) {
        if self.phase > Phase::Idle {
            self.warn(topic, text, now);
        } else {
            self.uplink.defer_warning(topic, text);
        }
    }

    /// Takes bytes from any connection.
    pub fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        if Clients::owns(id) {
            self.client_received(id, bytes, now);
        } else {
            self.links.handle_bytes(id, bytes, now);
        }
    }

    /// Takes the end of any connection.
    pub fn handle_closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        if Clients::owns(id) {
            self.client_closed(id, now);
        } else {
            self.links.handle_closed(id, cause, now);
        }
    }

    /// Does all that is possible and all that is due.
    pub fn advance(&mut self, now: Time) {
        loop {
            match self.step(now) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => self.fail(&error, now),
            }
        }
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        if self.phase == Phase::Finished {
            return None;
        }
        earliest([
            self.links.poll_timeout(),
            self.fences.poll_timeout(),
            self.store.poll_timeout(),
            self.ranks.poll_timeout(),
            self.joins.poll_timeout(),
            self.waits.poll_timeout(),
            self.hub_deadline(),
        ])
    }

    /// The next piece of work for a transport.
    pub fn poll_action(&mut self) -> Option<Action> {
        // Other nodes first: they have further to go.
        self.links
            .poll_action()
            .or_else(|| self.clients.poll_action())
    }

    /// The next piece of news for the launcher.
    pub fn poll_event(&mut self) -> Option<NodeEvent> {
        self.events.pop_front()
    }

    /// Whether there is an event, or a reply or message for a program in this process.
    pub fn has_output(&self) -> bool {
        !self.events.is_empty() || self.clients.has_direct_replies() || self.messaging.has_output()
    }

    /// What the ranks asked to have removed.
    pub fn take_cleanups(&mut self) -> BTreeSet<Cleanup> {
        self.cleanups.take()
    }

    /// Takes one step. Returns whether there may be another.
    fn step(&mut self, now: Time) -> Result<bool> {
        let is_due = |time: Option<Time>| time.is_some_and(|time| time <= now);
        if let Some(event) = self.links.poll_event() {
            self.handle_link_event(event, now)?;
        } else if let Some(output) = self.fences.poll_output() {
            self.handle_fence_output(output, now);
        } else if let Some(output) = self.store.poll_output() {
            self.handle_store_output(output, now);
        } else if let Some((node, packet, data)) = self.messaging.poll_packet() {
            self.send_to_peer(node, &ToPeer::Messaging(packet), data, now);
        } else if let Some((request, reply)) = self.replies.pop_front() {
            self.deliver(request, reply, now);
        } else if is_due(self.fences.poll_timeout()) {
            self.fences.handle_timeout(self.store.table_mut(), now)?;
        } else if is_due(self.store.poll_timeout()) {
            self.store.handle_timeout(now);
        } else if is_due(self.waits.poll_timeout()) {
            self.report_long_waits(now);
        } else if !self.advance_ranks(now) {
            self.links.advance(now);
            return Ok(self.links.has_events() || self.advance_phase(now));
        }
        Ok(true)
    }

    fn handle_fence_output(&mut self, output: fence::Output, now: Time) {
        match output {
            fence::Output::Send(node, name, message, data) => {
                self.send_to_peer(node, &ToPeer::Fence(name, message), data, now);
            }
            fence::Output::Open(node) => self.links.open(node, now),
            fence::Output::Answer(request, reply) => self.replies.push_back((request, reply)),
            fence::Output::Waiting(waiting) => {
                let is_start_up = waiting.is_plain && self.ranks.is_starting_up(&waiting.entered);
                let slow = ToHub::SlowFence {
                    waiting,
                    is_start_up,
                };
                self.send_to_hub(&slow, now);
            }
            fence::Output::Resumed(name) => self.send_to_hub(&ToHub::Resumed(name), now),
            fence::Output::Ready(name) => self.send_to_hub(&ToHub::Ready(name), now),
            fence::Output::Finished(since) => self.recorder.record_fence(since, now),
        }
    }

    fn handle_store_output(&mut self, output: store::Output, now: Time) {
        match output {
            store::Output::Answer(request, reply) => self.replies.push_back((request, reply)),
            store::Output::Fetch(NodeId::HUB, fetch) => self.send_to_hub(&ToHub::Fetch(fetch), now),
            store::Output::Fetch(node, fetch) => {
                self.send_to_peer(node, &ToPeer::Fetch(fetch), Vec::new(), now);
            }
            store::Output::Fetched(node, id, block) => {
                self.send_to_peer(node, &ToPeer::Fetched(id), block, now);
            }
            store::Output::Waiting(owner, requests) => {
                let mut callers = Vec::new();
                for request in requests {
                    self.waits.leave_to_hub(request);
                    callers.extend(self.caller(request.client));
                }
                self.send_to_hub(&ToHub::SlowGet(owner, Participants::of(callers)), now);
            }
        }
    }

    fn send_to_peer(&mut self, node: NodeId, message: &ToPeer, payload: Chunks, now: Time) {
        self.links.send(node, encode(message, payload), now);
    }

    fn send_to_hub(&mut self, message: &ToHub, now: Time) {
        let message = encode(message, Vec::new());
        self.links.send(NodeId::HUB, message, now);
    }
}
