//! The node: serves the ranks of one namespace on one machine, and talks to its peers and the hub.
//!
//! Feed it client bytes, link events (through [`Node::links`]) and news of its ranks, call
//! [`Node::advance`], then drain its events and actions.

mod calls;
mod clients;

mod messages;
mod messaging;
mod notifications;
mod ranks;

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use self::clients::Clients;

use self::messaging::Mail;
pub use self::messaging::Message;
use self::notifications::Notifications;
use self::ranks::Ranks;
use crate::client::call::{Cleanup, Operation, Reply, RequestId};
use crate::client::session::NodeInfo;
use crate::error::{Error, ErrorKind, Result};
use crate::fence::{self, FenceId, FenceName, Fences, Waiting};
use crate::job::participants::Participants;

use crate::job::{NodeId, Process};
use crate::link::{Action, Endpoints, Identity, Links};
use crate::message::{Timeline, ToHub, ToPeer, encode};
use crate::settings::{OnFailure, Path, Settings};
use crate::store::{self, Store};
use crate::util::chunks::Chunks;
use crate::util::time::{Time, earliest};

/// How many fences a timeline shows. Start-up is over long before.
const MOST_SPANS: usize = 64;

/// What a node tells its launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeEvent {
    /// The job is over: kill this node's ranks.
    End {
        /// The job's exit status.
        status: i32,
        /// Why.
        message: String,
        /// If not, nobody else will print the message.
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

/// One node's state machine.
#[derive(Debug)]
pub struct Node {
    /// Takes the events of link connections.
    pub links: Links,
    /// What its clients may know.
    pub here: NodeInfo,
    settings: Settings,
    endpoints: Endpoints,
    phase: Phase,
    /// Why the job is over for us, once it is.
    ended: Option<Error>,
    fences: Fences,
    store: Store,
    ranks: Ranks,
    clients: Clients,
    notifications: Notifications,
    mail: Mail,
    cleanups: BTreeSet<Cleanup>,
    /// The hub's clock less ours, and what it will be told.
    timeline: Option<(Time, Timeline)>,
    answers: VecDeque<(RequestId, Reply)>,
    events: VecDeque<NodeEvent>,
}

impl Node {
    /// Begins to register with the hub. `endpoints` is where we listen.
    pub fn new(
        identity: Identity,
        hub: Endpoints,
        endpoints: Endpoints,
        settings: Settings,
        now: Time,
    ) -> Self {
        let node = identity.node;

        let mut this = Self {
            links: Links::new(identity),
            here: NodeInfo::new(node),
            phase: Phase::Registering,
            ended: None,
            fences: Fences::new(node, fence::TREE_BYTES, settings.collect_budget),
            store: Store::new(node, settings.memory_limit),
            ranks: Ranks::default(),
            clients: Clients::new(settings.layout_ranks),
            notifications: Notifications::default(),
            mail: Mail::default(),
            cleanups: BTreeSet::new(),
            timeline: None,
            answers: VecDeque::new(),
            events: VecDeque::new(),
            endpoints,
            settings,
        };
        this.links.set_endpoints(NodeId::HUB, hub, now);
        this.tell_hub(&ToHub::Register(this.endpoints.clone()), now);
        this
    }

    /// Moves the crossover between the tree and the exchange, in order to compare them.
    pub fn set_tree_bytes(&mut self, bytes: u64) {
        self.fences = Fences::new(self.here.node, bytes, self.settings.collect_budget);
    }

    /// How far it has come.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Why the job is over, if it is.
    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    /// The outcome of starting UCX: our worker's address, or why there is none.
    pub fn ucx_started(&mut self, address: Result<Bytes>, now: Time) {
        match address {
            Ok(address) => {
                self.endpoints.ucx = Some(address.clone());
                self.links.use_ucx(address);
            }
            Err(error) => self.warn(
                "ucx",
                format!(
                    "UCX did not start on {}, so TCP is used: {error}",
                    self.name()
                ),
                now,
            ),
        }
        self.open(now);
    }

    /// Has the hub print a line, unless it has printed one on the same topic.
    pub fn warn(&mut self, topic: &str, text: String, now: Time) {
        self.tell_hub(&ToHub::Warn(topic.into(), text), now);
    }

    /// Ends the job, because this node cannot go on.
    pub fn fail(&mut self, error: &Error, now: Time) {
        if self.ended.is_none() {
            let message = format!("{}: {error}", self.name());
            self.tell_hub(&ToHub::Fail(message.clone()), now);
            self.end(
                1,
                error.kind.because(message),
                self.links.route(NodeId::HUB).path.is_some(),
            );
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
        let times = [
            self.links.poll_timeout(),
            self.fences.poll_timeout(),
            self.store.poll_timeout(),
            self.ranks.poll_timeout(),
        ];
        earliest(times).filter(|_| self.phase != Phase::Finished)
    }

    /// The next piece of work for a transport.
    pub fn poll_action(&mut self) -> Option<Action> {
        // Other nodes first: they have further to go.
        self.links
            .poll_action()
            .or_else(|| self.clients.actions.pop_front())
    }

    /// The next piece of news for the launcher.
    pub fn poll_event(&mut self) -> Option<NodeEvent> {
        self.events.pop_front()
    }

    /// Whether there is an event, or an answer or letter for a program in this process.
    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || !self.clients.direct_answers.is_empty() || self.mail.has_news()
    }

    /// What the ranks asked to have removed.
    pub fn take_cleanups(&mut self) -> BTreeSet<Cleanup> {
        std::mem::take(&mut self.cleanups)
    }

    /// Takes one step. Returns whether there may be another.
    fn step(&mut self, now: Time) -> Result<bool> {
        if let Some(event) = self.links.poll_event() {
            self.link_event(event, now)?;
        } else if let Some(output) = self.fences.poll_output() {
            self.fence_output(output, now);
        } else if let Some(output) = self.store.poll_output() {
            self.store_output(output, now);
        } else if let Some((request, reply)) = self.answers.pop_front() {
            self.deliver(request, reply, now);
        } else if self.fences.poll_timeout().is_some_and(|time| time <= now) {
            self.fences.advance(&mut self.store.table, now)?;
        } else if self.store.poll_timeout().is_some_and(|time| time <= now) {
            self.store.advance(now)?;
        } else if !self.tend_ranks(now) {
            self.links.advance(now);
            return Ok(self.links.has_events() || self.tend_leave(now));
        }
        Ok(true)
    }

    fn fence_output(&mut self, output: fence::Output, now: Time) {
        match output {
            fence::Output::Send(node, name, step, data) => {
                self.tell(node, &ToPeer::Fence(name, step), data, now)
            }
            fence::Output::Open(node) => self.links.open(node, now),
            fence::Output::Answer(request, reply) => self.answers.push_back((request, reply)),
            fence::Output::Waiting(waiting) => self.tell_hub(&ToHub::Waiting(waiting), now),
            fence::Output::Resumed(name) => self.tell_hub(&ToHub::Resumed(name), now),
            fence::Output::Ready(name) => self.tell_hub(&ToHub::Ready(name), now),
            fence::Output::Finished(since) => {
                if let Some((offset, timeline)) = self
                    .timeline
                    .as_mut()
                    .filter(|(_, timeline)| timeline.fences.len() < MOST_SPANS)
                {
                    timeline
                        .fences
                        .push((offset.saturating_add(since), offset.saturating_add(now)));
                }
            }
        }
    }

    fn store_output(&mut self, output: store::Output, now: Time) {
        match output {
            store::Output::Answer(request, reply) => self.answers.push_back((request, reply)),
            store::Output::Fetch(NodeId::HUB, fetch) => self.tell_hub(&ToHub::Fetch(fetch), now),
            store::Output::Fetch(node, fetch) => {
                self.tell(node, &ToPeer::Fetch(fetch), Vec::new(), now)
            }
            store::Output::Fetched(node, id, block) => {
                self.tell(node, &ToPeer::Fetched(id), block, now)
            }
            store::Output::Waiting(owner, requests) => {
                // To the hub, this is a fence that only the owner has to enter.
                let participants = Participants::of([owner]);
                let name = FenceName {
                    id: FenceId::new(&Operation::Named("get", Bytes::new()), &participants),
                    generation: 0,
                };
                let entered =
                    Participants::of(requests.iter().filter_map(|request| self.caller(*request)));
                let message = match requests.is_empty() {
                    true => ToHub::Resumed(name),
                    false => ToHub::Waiting(Waiting {
                        name,
                        participants,
                        entered,
                        is_plain: false,
                        is_start_up: true,
                        is_get: true,
                    }),
                };
                self.tell_hub(&message, now);
            }
        }
    }

    /// The first rank has joined, so this is a job that uses us.
    fn wake(&mut self, now: Time) {
        let is_alone =
            self.here.namespace.nodes().len() == 1 && self.here.namespace.parent.is_none();
        match self.phase {
            Phase::Idle if self.settings.transport == Path::Ucx && !is_alone => {
                self.phase = Phase::StartingUcx
            }
            Phase::Idle => self.open(now),
            _ => {}
        }
    }

    fn open(&mut self, now: Time) {
        self.phase = self.phase.max(Phase::Open);
        self.tell_hub(&ToHub::Open(self.endpoints.clone()), now);
        // The first fence will need this link, and the ranks are still busy starting.
        let plan = fence::Plan::new(vec![self.here.namespace.nodes()], self.here.node);
        if let Some(parent) = plan.and_then(|plan| plan.parent()) {
            self.links.open(parent, now);
        }
    }

    fn end(&mut self, status: i32, error: Error, hub_knows: bool) {
        if self.ended.is_none() {
            self.events.push_back(NodeEvent::End {
                status,
                message: error.message.clone(),
                hub_knows,
            });
            self.answers.extend(
                self.clients
                    .aborting
                    .drain(..)
                    .map(|request| (request, Ok(crate::client::call::Answer::Done))),
            );
            self.ended = Some(error);
        }
    }

    /// Without a hub the job cannot go on, but a step that never uses us is left alone.
    fn lose_hub(&mut self, reason: String) {
        let error = ErrorKind::Unreachable.because(reason);
        match self.phase {
            Phase::Idle => self.ranks.refusal = Some(error),
            Phase::Leaving | Phase::Finished => {}
            _ => self.end(1, error, false),
        }
    }

    fn tell(&mut self, node: NodeId, message: &ToPeer, payload: Chunks, now: Time) {
        self.links.send(node, encode(message, payload), now);
    }

    fn tell_hub(&mut self, message: &ToHub, now: Time) {
        self.links
            .send(NodeId::HUB, encode(message, Vec::new()), now);
    }

    fn name(&self) -> String {
        self.here.world.host(self.here.node)
    }

    fn process(&self, rank: crate::job::Rank) -> Process {
        self.here.namespace.process(rank)
    }

    fn continues(&self) -> bool {
        self.settings.on_failure == OnFailure::Continue
    }
}
