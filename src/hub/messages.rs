//! What the hub does with each message of a node.

use bytes::Bytes;

use super::archive::Archive;
use super::names::{Names, Publication};
use super::waits::WaitId;
use super::{Caller, Hub};
use crate::client::call::{Answer, Notification, Question, Wait};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{NodeId, Process};
use crate::link::{Endpoints, Event};
use crate::message::{Timeline, ToHub, ToNode, Welcome, decode, encode};
use crate::settings::Setting;
use crate::store::{Fetch, Source};
use crate::util::time::Time;

impl Hub {
    pub(super) fn handle_link_event(&mut self, event: Event, now: Time) {
        let result = match event {
            Event::Message(node, bytes) => self
                .handle_message(node, &bytes, now)
                .map_err(|error| (node, error)),
            // Another version of rollcall is no reason to end a step that uses no MPI.
            Event::Broken(node, error) if error.kind == ErrorKind::Unsupported => {
                self.depart(node);
                let host = self.world.host(node);
                return self.fail_if_used(format!("the link to {host} broke: {error}"));
            }
            Event::Broken(node, error) => {
                self.depart(node);
                Err((node, error))
            }
            Event::Lost(node, _) => return self.lose_daemon(node, now),
            Event::Unreachable(node, outage) => return self.handle_outage(node, &outage, now),
            // These concern links between nodes.
            Event::NeedEndpoints(_) | Event::Invite(_) | Event::Relay(..) | Event::Fallback(..) => {
                Ok(())
            }
        };
        if let Err((node, error)) = result {
            let host = self.world.host(node);
            self.end(1, &format!("the link to {host} broke: {error}"));
        }
    }

    fn handle_message(&mut self, node: NodeId, bytes: &Bytes, now: Time) -> Result<()> {
        let (message, payload) = decode(bytes)?;
        let Some(namespace) = self.world.served_by(node).cloned() else {
            return Err(invalid("no such node"));
        };
        match message {
            ToHub::Register {
                endpoints,
                settings,
            } => {
                self.adopt_settings(&settings)?;
                self.handle_register(node, &namespace, endpoints, now);
            }
            ToHub::Open(endpoints) => self.handle_open(node, endpoints)?,
            ToHub::Started => self.handle_started(node, &namespace),
            ToHub::Locate(other) => self.directory.locate(node, other)?,
            ToHub::Invite(other) => self.directory.locate(other, node)?,
            ToHub::Relay(other) => self.directory.relay(node, other, payload)?,
            ToHub::Fetch(fetch) => self.handle_fetch(node, fetch)?,
            ToHub::Ask(request, rank, question) => {
                let caller = Caller {
                    node,
                    request,
                    process: namespace.process(rank),
                };
                self.handle_question(caller, &namespace, question, now);
            }
            ToHub::Notify(notification) => self.handle_notify(notification)?,
            ToHub::Print(print) => self.events.print(print),
            ToHub::Abort(rank, abort) => self.handle_abort(namespace.process(rank), abort, now),
            ToHub::Warn { topic, text } => self.handle_warning(node, &topic, &text, now),
            ToHub::Fallback(peer, _, _) if self.links.seems_gone(peer) => {}
            ToHub::Fallback(_, path, text) => {
                self.handle_warning(node, &path.to_string(), &text, now);
            }
            ToHub::Fail(message) => self.handle_node_failure(&namespace, &message),
            ToHub::Terminations(terminations, progress) => {
                self.terminations.record_progress(node, progress);
                self.handle_terminations(node, &namespace, terminations, now)?;
            }
            ToHub::SlowFence {
                waiting,
                is_start_up,
            } => {
                let id = WaitId::Fence(waiting.name);
                let (awaited, entered) = (waiting.participants, waiting.entered);
                self.handle_wait(node, id, awaited, entered, now)?;
                if is_start_up {
                    self.waits.mark_start_up(id);
                }
                self.stall.watch(id, &self.waits, &self.settings);
            }
            ToHub::Resumed(name) => self.waits.resume(node, WaitId::Fence(name)),
            ToHub::SlowGet(owner, entered) if entered.ranges().is_empty() => {
                self.waits.resume(node, WaitId::Get(owner));
            }
            ToHub::SlowGet(owner, entered) => {
                let id = WaitId::Get(owner);
                self.handle_wait(node, id, Participants::of([owner]), entered, now)?;
                self.stall.watch(id, &self.waits, &self.settings);
            }
            ToHub::Ready(name) => self.handle_ready(node, name),
            ToHub::Joined(ranks) => self.stall.handle_survey(node, ranks),
            ToHub::Leave { askers, timeline } => {
                self.handle_leave(node, askers, timeline, payload)?;
            }
        }
        Ok(())
    }

    fn adopt_settings(&mut self, values: &[(String, String)]) -> Result<()> {
        let adoptable = std::mem::take(&mut self.adoptable);
        let own_limit = self.settings.memory_limit;
        for (name, value) in values {
            let is_named = |setting: &&&Setting| setting.name == name;
            if let Some(setting) = adoptable.iter().find(is_named) {
                setting.apply(&mut self.settings, value)?;
            }
        }
        // The job's user can speak for a node, and so must not be able to raise the site's limit.
        self.settings.memory_limit = self.settings.memory_limit.min(own_limit);
        if self.settings.memory_limit < own_limit {
            self.archive = Archive::new(self.settings.memory_limit);
            self.names = Names::new(self.settings.memory_limit);
        }
        self.links.set_timeout(self.settings.timeout);
        Ok(())
    }

    fn handle_register(
        &mut self,
        node: NodeId,
        namespace: &Namespace,
        mut endpoints: Endpoints,
        now: Time,
    ) {
        self.put_source_first(node, &mut endpoints);
        // Only the address that it called from can say whether it still lives.
        endpoints.addresses.truncate(1);
        self.links.set_endpoints(node, endpoints, now);
        self.report.record_registration(node, now);
        let welcome = Welcome {
            on_failure: self.settings.on_failure,
            observing: self.is_observing().then_some(now),
            readiness: self.spawns.readiness(namespace.id),
        };
        self.directory.register(node, namespace.id, welcome);
    }

    fn handle_open(&mut self, node: NodeId, mut endpoints: Endpoints) -> Result<()> {
        self.put_source_first(node, &mut endpoints);
        self.directory.open(node, endpoints)?;
        if let Some(message) = self.deferred_failure.take() {
            self.end(1, &message);
        }
        Ok(())
    }

    /// The address that a node called us from is the likeliest to work for others too.
    fn put_source_first(&self, node: NodeId, endpoints: &mut Endpoints) {
        let source = self.links.source(node);
        let addresses = &mut endpoints.addresses;
        addresses.sort_by_key(|address| Some(address.ip()) != source);
    }

    /// Answers from what finished nodes left, or passes a search for any rank's key to the others.
    fn handle_fetch(&mut self, asker: NodeId, fetch: Fetch) -> Result<()> {
        let namespace = match fetch.source {
            Source::Process(owner) => return self.answer_fetch(asker, &fetch, owner),
            Source::Any(namespace) => namespace,
        };
        if let Some(owner) = self.archive.search(asker, &fetch) {
            return self.answer_fetch(asker, &fetch, owner);
        }
        let Some(namespace) = self.world.get(namespace) else {
            return Err(invalid("no such namespace"));
        };
        let nodes = namespace.nodes().map(NodeId);
        self.directory.broadcast(nodes, &ToNode::Seek(asker, fetch));
        Ok(())
    }

    fn answer_fetch(&mut self, asker: NodeId, fetch: &Fetch, owner: Process) -> Result<()> {
        // Left waiting, the asker reports it, and the verdict then names the cause.
        if fetch.wait != Wait::No && self.evidence().dooms_readers(owner) {
            return Ok(());
        }
        let Some(node) = self.world.node_of(owner) else {
            return Err(invalid("no such rank"));
        };
        let block = match self.archive.read(node, owner, fetch.have) {
            Ok(block) => block,
            Err(error) => {
                let who = self.world.describe(owner);
                let text = format!("the keys of {who} were not kept after it finished: {error}");
                self.events.warn("archive", &text);
                Vec::new()
            }
        };
        let message = encode(&ToNode::Fetched(fetch.id), block);
        self.directory.send_encoded(asker, message);
        Ok(())
    }

    fn handle_question(
        &mut self,
        caller: Caller,
        namespace: &Namespace,
        question: Question,
        now: Time,
    ) {
        let publisher = (namespace.name.clone(), caller.process.rank);
        match question {
            Question::Publish {
                entries,
                once,
                exchange,
            } => {
                let publication = Publication {
                    caller,
                    publisher,
                    entries,
                    is_once: once,
                };
                if exchange {
                    self.names.publish_in_turn(publication);
                } else {
                    self.names.publish(publication);
                }
            }
            Question::Unpublish(keys) => self.names.unpublish(caller, &publisher, &keys),
            Question::Lookup(keys, wait) => self.names.look_up(caller, keys, wait, now),
            Question::Spawn(spawn) => self.handle_spawn(caller, spawn),
            Question::Namespace(name) => {
                let reply = match self.world.named(&name) {
                    Some(namespace) => Ok(Answer::Namespace(namespace.clone())),
                    None => Err(ErrorKind::NotFound.because("no such namespace in this job")),
                };
                self.answer(caller, reply);
            }
        }
    }

    fn handle_notify(&mut self, notification: Notification) -> Result<()> {
        let nodes: Vec<_> = match &notification.audience {
            Some(audience) => self.nodes_of(audience)?,
            None => self.directory.nodes().collect(),
        };
        self.directory
            .broadcast(nodes, &ToNode::Notify(notification));
        Ok(())
    }

    fn handle_warning(&mut self, node: NodeId, topic: &str, text: &str, now: Time) {
        self.events.warn(topic, text);
        if self.is_observing() {
            self.report.record_warning(node, text, now);
        }
    }

    fn handle_leave(
        &mut self,
        node: NodeId,
        askers: Vec<NodeId>,
        timeline: Option<Timeline>,
        keys: Bytes,
    ) -> Result<()> {
        self.archive.add(node, keys)?;
        if let Some(timeline) = timeline {
            self.report.record_timeline(node, timeline);
        }
        self.depart(node);
        self.directory.broadcast(askers, &ToNode::Departed(node));
        // A search may have reached this node only after it left.
        for (asker, fetch, owner) in self.archive.repeat_searches() {
            self.answer_fetch(asker, &fetch, owner)?;
        }
        Ok(())
    }

    pub(super) fn nodes_of(&self, ranks: &Participants) -> Result<Vec<NodeId>> {
        let ranges = ranks.nodes(&self.world)?;
        Ok(ranges.into_iter().flatten().map(NodeId).collect())
    }
}
