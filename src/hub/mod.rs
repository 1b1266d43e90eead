//! The hub: the launcher's end of a job. It introduces nodes to each other, keeps published names,
//! relays when it must, and gives every verdict, so that each is given once.
//!
//! It never sends a node anything per node of the job, so its work is linear in their number.

mod directory;
mod names;
mod report;
mod spawns;
mod stall;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use self::directory::Member;
use self::names::Names;
use self::spawns::Spawns;
use self::stall::Stall;
use self::verdicts::Verdicts;
use crate::client::call::{Answer, Notification, Question, Reply, RequestId, Spawn};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::layout::Layout;
use crate::job::world::{Namespace, World};
use crate::job::{NamespaceId, NodeId, Process};
use crate::link::{Event, Identity, Links};
use crate::message::{ToHub, ToNode, decode, encode};
use crate::settings::Settings;
use crate::store::table::KeyTable;
use crate::util::chunks::Chunks;
use crate::util::text::one_line;
use crate::util::time::{Time, earliest};

/// What a launcher starts.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The first namespace's name: letters, digits and `-_.`.
    pub name: String,
    /// Where its ranks run.
    pub layout: Layout,
    /// How many ranks there is room for, spawned ones included; 0 if only these.
    pub universe: u32,
}

/// What the hub tells its launcher.
#[derive(Clone, Debug, PartialEq)]
pub enum HubEvent {
    /// One line for standard error, after `rollcall: `.
    Message(String),
    /// Text to print as it is.
    Output {
        /// Standard output, or else standard error.
        to_stdout: bool,
        /// Any bytes.
        text: Bytes,
    },
    /// Kill every rank. This comes at most once.
    End {
        /// The job's exit status. It is 0 after `MPI_Abort(0)`.
        status: i32,
        /// One line that says why, or nothing.
        message: String,
    },
    /// Start more ranks, and say so with `spawned` or `spawn_failed`.
    Spawn {
        /// Names the request.
        id: u64,
        /// What to start.
        request: Spawn,
    },
    /// The ranks of one spawn are being killed by their nodes, and the job goes on: they could not all
    /// start, or one failed after it had disconnected. A [`Self::Message`] has said why.
    SpawnEnded {
        /// That of its [`Self::Spawn`].
        id: u64,
        /// Counts towards the job's status in place of those ranks' own. 0 if the parent was given an error.
        status: i32,
    },
    /// Every node has finished or is lost. This comes last.
    Finished,
}

/// The hub's state machine.
#[derive(Debug)]
pub struct Hub {
    /// Takes the events of connections, and has the work for transports.
    pub links: Links,
    settings: Settings,
    world: World,
    /// Each namespace as its nodes are sent it, encoded once.
    encoded: BTreeMap<NamespaceId, Chunks>,
    members: Vec<Member>,
    registered: u32,
    departed: usize,
    /// The keys of nodes that have left.
    table: KeyTable,
    names: Names,
    spawns: Spawns,
    verdicts: Verdicts,
    stall: Stall,
    /// The topics that have had their one message.
    said: BTreeSet<Bytes>,
    /// Warnings, and when they came.
    warnings: Vec<(Time, NodeId, String)>,
    ended: Option<(i32, String)>,
    finished: bool,
    events: VecDeque<HubEvent>,
}

impl Hub {
    /// A hub that waits for the nodes of one namespace.
    pub fn new(identity: Identity, launch: Launch, settings: Settings) -> Result<Self> {
        let mut hub = Self {
            links: Links::new(identity),
            world: World::default(),
            encoded: BTreeMap::new(),
            members: Vec::new(),
            registered: 0,
            departed: 0,
            table: KeyTable::new(usize::MAX),
            names: Names::new(settings.memory_limit),
            spawns: Spawns::default(),
            verdicts: Verdicts::default(),
            stall: Stall::default(),
            said: BTreeSet::new(),
            warnings: Vec::new(),
            ended: None,
            finished: false,
            events: VecDeque::new(),
            settings,
        };
        let Launch {
            name,
            layout,
            universe,
        } = launch;
        let universe = universe.max(layout.size());
        hub.admit(Namespace {
            id: NamespaceId(0),
            name,
            first_node: NodeId(0),
            layout,
            universe,
            parent: None,
            host_ids: Vec::new(),
            preset: Vec::new(),
        })?;
        Ok(hub)
    }

    /// How many nodes have called in.
    pub fn registered(&self) -> u32 {
        self.registered
    }

    /// Ends the job, unless it has ended.
    pub fn end(&mut self, status: i32, message: &str, now: Time) {
        if self.ended.is_none() && !self.finished {
            let message = one_line(message);
            self.broadcast(
                &ToNode::End(status, message.clone()),
                0..self.members.len() as u32,
                now,
            );
            self.events.push_back(HubEvent::End {
                status,
                message: message.clone(),
            });
            self.ended = Some((status, message));
        }
    }

    /// Stops waiting for the nodes that are left.
    pub fn finish(&mut self) {
        if !std::mem::replace(&mut self.finished, true) {
            if self.settings.report {
                self.events.push_back(HubEvent::Output {
                    to_stdout: false,
                    text: self.report().into(),
                });
            }
            self.events.push_back(HubEvent::Finished);
        }
    }

    /// Whether [`HubEvent::Finished`] has come.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Whether every node has left, and no more will come.
    pub fn is_deserted(&self) -> bool {
        self.departed == self.members.len() && self.spawns.is_idle()
    }

    /// Prints a line, unless one with the same topic was printed.
    pub fn say(&mut self, topic: &str, text: &str) {
        if self.ended.is_none() && self.said.insert(topic.to_owned().into()) {
            self.events.push_back(HubEvent::Message(one_line(text)));
        }
    }

    /// Does all that is possible and all that is due.
    pub fn advance(&mut self, now: Time) {
        loop {
            while let Some(event) = self.links.poll_event() {
                self.link_event(event, now);
            }
            self.names.advance(now);
            while let Some((node, request, reply)) = self.names.poll_reply() {
                self.answer(node, request, reply, now);
            }
            self.judge(now);
            self.tend_stall(now);
            self.links.advance(now);
            if !self.links.has_events() {
                break;
            }
        }
        if self.is_deserted() {
            self.finish();
        }
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([
            self.links.poll_timeout(),
            self.names.poll_timeout(),
            self.verdicts.poll_timeout(),
            self.stall.poll_timeout(),
        ])
    }

    /// The next piece of news for the launcher.
    pub fn poll_event(&mut self) -> Option<HubEvent> {
        self.events.pop_front()
    }

    /// Whether there is any.
    pub fn has_news(&self) -> bool {
        !self.events.is_empty()
    }

    fn admit(&mut self, namespace: Namespace) -> Result<Arc<Namespace>> {
        let namespace = Arc::new(namespace);
        self.world.insert(namespace.clone())?;
        self.encoded
            .insert(namespace.id, encode(&namespace, Vec::new()));
        self.members
            .resize_with(namespace.nodes().end as usize, Member::default);
        self.links.admit(namespace.nodes().end);
        Ok(namespace)
    }

    fn link_event(&mut self, event: Event, now: Time) {
        let (node, error) = match event {
            Event::Message(node, bytes) => {
                match decode(&bytes)
                    .and_then(|(message, payload)| self.hear(node, message, payload, now))
                {
                    Ok(()) => return,
                    Err(error) => (node, error),
                }
            }
            Event::Broken(node, error) => {
                self.depart(node, now);
                (node, error)
            }
            Event::Lost(node, _) => return self.lose(node, "lost its daemon".into(), now),
            Event::Unreachable(node, outage) if outage.is_refused => {
                return self.lose(node, "lost its daemon".into(), now);
            }
            Event::Unreachable(node, _) => {
                let seconds = self.settings.timeout.as_secs_f64();
                return self.lose(
                    node,
                    format!("was unreachable for {seconds} s (ROLLCALL_TIMEOUT)"),
                    now,
                );
            }
            Event::NeedEndpoints(_) | Event::Invite(_) | Event::Relay(..) | Event::Fallback(..) => {
                return;
            }
        };
        self.end(
            1,
            &format!("the link to {} broke: {error}", self.world.host(node)),
            now,
        );
    }

    fn hear(&mut self, node: NodeId, message: ToHub, payload: Bytes, now: Time) -> Result<()> {
        let namespace = self
            .world
            .served_by(node)
            .ok_or_else(|| invalid("no such node"))?
            .clone();
        match message {
            ToHub::Register(endpoints) => self.register(node, namespace.id, endpoints, now),
            ToHub::Open(endpoints) => self.open(node, endpoints, now),
            ToHub::Locate(other) => self.locate(node, other, now)?,
            ToHub::Invite(other) => self.locate(other, node, now)?,
            ToHub::Relay(other) => self.relay(node, other, payload, now)?,
            ToHub::Fetch(fetch) => self.fetch(node, fetch, now)?,
            ToHub::Ask(request, rank, question) => self.ask(
                node,
                request,
                &namespace,
                namespace.process(rank),
                question,
                now,
            ),
            ToHub::Notify(notification) => self.notify(notification, now)?,
            ToHub::Print(print) => {
                if print.topic.is_none_or(|topic| self.said.insert(topic)) {
                    self.events.push_back(HubEvent::Output {
                        to_stdout: print.to_stdout,
                        text: print.text,
                    });
                }
            }
            ToHub::Abort(rank, status, message) => {
                self.abort(namespace.process(rank), status, &message, now)
            }
            ToHub::Warn(topic, text) => self.warn(node, &topic, &text, now),
            ToHub::Fallback(peer, _, _) if self.links.seems_gone(peer) => {}
            ToHub::Fallback(_, path, text) => self.warn(node, &path.to_string(), &text, now),
            ToHub::Fail(message) => self.end(1, &message, now),
            ToHub::Terminations(terminations, progress) => {
                self.record_fates(node, &namespace, terminations, progress, now)?
            }
            ToHub::Waiting(waiting) => self.record_waiting(node, waiting, now)?,
            ToHub::Resumed(name) => self.verdicts.resumed(node, name),
            ToHub::Ready(name) => self.record_ready(node, name, now),
            ToHub::Joined(ranks) => self.stall.record_survey(node, ranks),
            ToHub::Leave { askers, timeline } => {
                self.table.receive(NodeId::HUB, payload)?;
                self.members[node.0 as usize].timeline = timeline;
                self.depart(node, now);
                self.broadcast(
                    &ToNode::Departed(node),
                    askers.into_iter().map(|asker| asker.0),
                    now,
                );
            }
        }
        Ok(())
    }

    fn ask(
        &mut self,
        node: NodeId,
        request: RequestId,
        namespace: &Namespace,
        caller: Process,
        question: Question,
        now: Time,
    ) {
        let caller = (namespace.name.clone(), caller.rank);
        let reply = match question {
            Question::Publish { entries, once, .. } => self.names.publish(&caller, entries, once),
            Question::Unpublish(keys) => self.names.unpublish(&caller, &keys),
            Question::Lookup(keys, wait) => {
                return self.names.look_up(node, request, keys, wait, now);
            }
            Question::Spawn(spawn) => {
                return self.request_spawn(node, request, caller, spawn, now);
            }
            Question::Namespace(name) => {
                let found = self.world.named(&name).cloned().map(Answer::Namespace);
                found.ok_or_else(|| ErrorKind::NotFound.because("no such namespace in this job"))
            }
        };
        self.answer(node, request, reply, now);
    }

    fn warn(&mut self, node: NodeId, topic: &str, text: &str, now: Time) {
        self.say(topic, text);
        if self.is_observing() && self.warnings.len() < self.members.len() * 4 {
            self.warnings.push((now, node, one_line(text)));
        }
    }

    fn notify(&mut self, notification: Notification, now: Time) -> Result<()> {
        let nodes = match &notification.audience {
            Some(audience) => audience.nodes(&self.world)?,
            None => self
                .world
                .iter()
                .map(|namespace| namespace.nodes())
                .collect(),
        };
        let message = encode(&ToNode::Notify(notification), Vec::new());
        nodes
            .into_iter()
            .flatten()
            .for_each(|node| self.send(NodeId(node), message.clone(), now));
        Ok(())
    }

    fn answer(&mut self, node: NodeId, request: RequestId, reply: Reply, now: Time) {
        self.tell(node, &ToNode::Answer(request, reply), now);
    }

    fn tell(&mut self, node: NodeId, message: &ToNode, now: Time) {
        self.send(node, encode(message, Vec::new()), now);
    }

    fn broadcast(&mut self, message: &ToNode, nodes: impl IntoIterator<Item = u32>, now: Time) {
        let message = encode(message, Vec::new());
        nodes
            .into_iter()
            .for_each(|node| self.send(NodeId(node), message.clone(), now));
    }

    fn is_observing(&self) -> bool {
        self.settings.report || self.settings.trace.is_some()
    }
}
