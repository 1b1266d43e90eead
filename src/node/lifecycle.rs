//! What a node does as its ranks start, join, finalize and exit, and how it leaves after them.

use std::sync::Arc;

use bytes::Bytes;

use super::clients::Protocol;
use super::messaging::Messaging;
use super::ranks::Ranks;
use super::uplink::{Refusal, UNANSWERED_LIMIT};
use super::{Inquiry, Newcomer, Node, NodeEvent, Phase, isolation};
use crate::client::call::{Answer, RequestId};
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::fence::FencePlan;
use crate::job::world::Namespace;
use crate::job::{Exit, NodeId, Process, Rank};
use crate::message::{Stage, ToHub, encode};
use crate::settings::{OnFailure, Path};
use crate::util::time::{Time, earliest};

impl Node {
    /// Holds joins back, briefly, until every rank has started or exited.
    pub fn await_starts(&mut self) {
        self.joins.await_starts();
    }

    /// A rank's program has begun, on these CPUs if they are known.
    pub fn rank_started(&mut self, rank: Rank, cpus: Option<Vec<u32>>, now: Time) -> Result<()> {
        self.ranks.check(rank)?;
        self.joins.handle_start(rank, now);
        if let Some(cpus) = cpus {
            self.here.bindings.insert(rank, cpus);
        }
        Ok(())
    }

    /// A rank's process has ended. Only the first report counts.
    pub fn rank_exited(&mut self, rank: Rank, exit: Exit, now: Time) -> Result<()> {
        let Some(stage) = self.ranks.exit(rank, exit, now)? else {
            return Ok(());
        };
        let process = self.here.namespace.process(rank);
        // The node may leave before it sees this rank's connection close.
        if let Some(client) = self.clients.joined_as(rank, Protocol::Pmix) {
            self.warn_of_stale_value(client, process, now)?;
        }
        self.joins.handle_exit(rank);
        self.fences.set_dead(process, true);
        if self.ranks.running() == 1 {
            self.store.end_neighbour_waits(now);
        }
        // Whoever waits for a rank that failed keeps waiting, so that the hub can say why.
        let continues = self.settings.on_failure == OnFailure::Continue;
        let ends_waits = stage == Stage::Finalized || continues;
        self.store.set_ended(process, ends_waits, now);
        Ok(())
    }

    /// Takes every rank that is still running to have exited.
    pub fn finish(&mut self, now: Time) {
        for rank in self.ranks.all().collect::<Vec<_>>() {
            if let Err(error) = self.rank_exited(rank, Exit::Unknown, now) {
                self.fail(&error, now);
            }
        }
    }

    /// Ends the job, because this node cannot go on.
    pub fn fail(&mut self, error: &Error, now: Time) {
        let message = format!("{}: {error}", self.here.host_name());
        self.end_job(error.kind.because(message), now);
    }

    /// Ends the job with this error, but only if a rank joins.
    pub fn refuse_ranks(&mut self, error: Error) {
        self.uplink.refuse(Refusal::Unfit(error));
    }

    /// The outcome of starting UCX: our worker's address, or why there is none.
    pub fn ucx_started(&mut self, address: Result<Bytes>, now: Time) {
        match address {
            Ok(address) => {
                self.endpoints.ucx = Some(address.clone());
                self.links.use_ucx(address);
            }
            Err(error) => {
                let host = self.here.host_name();
                let text = format!("UCX did not start on {host}, so TCP is used: {error}");
                self.warn("ucx", text, now);
            }
        }
        self.open(now);
    }

    /// The next question for the runtime.
    pub fn poll_inquiry(&mut self) -> Option<Inquiry> {
        self.joins.poll_inquiry()
    }

    /// Answers [`Inquiry::Container`].
    pub fn set_contained(&mut self, rank: Rank, is_contained: bool) {
        if is_contained {
            self.here.contained.insert(rank);
        } else {
            self.here.contained.remove(&rank);
        }
    }

    /// Answers [`Inquiry::SecondJoin`] for that client.
    pub fn handle_newcomer(&mut self, client: u64, newcomer: Newcomer, now: Time) {
        let Some((request, rank)) = self.joins.take_disputed(client) else {
            return;
        };
        let result = match newcomer {
            Newcomer::Rank => self.admit(request, rank, now),
            Newcomer::PoolWorker => self.admit_worker(request, rank),
            Newcomer::Program(name) => return self.refuse_program(request, rank, &name, now),
        };
        if let Err(error) = result {
            self.replies.push_back((request, Err(error)));
        }
    }

    pub(super) fn serve_namespace(&mut self, namespace: Arc<Namespace>) -> Result<()> {
        self.learn_namespace(&namespace)?;
        let us = self.here.node;
        self.ranks = Ranks::new(namespace.ranks_on(us), namespace.parent.is_some())?;
        self.joins.expect(self.ranks.all());
        self.messaging = Messaging::new(us, namespace.nodes().len(), self.settings.memory_limit);
        self.here.namespace = namespace;
        Ok(())
    }

    pub(super) fn handle_join(&mut self, request: RequestId, rank: Rank, now: Time) -> Result<()> {
        self.check_refusal(now)?;
        // A second program would take the rank's place in its fences, and hang the job.
        let protocol = self.clients.protocol(request.client);
        let protocol = protocol.filter(|protocol| *protocol != Protocol::Direct);
        let first = protocol.and_then(|protocol| self.clients.joined_as(rank, protocol));
        let has_others = self.here.namespace.layout.size() > 1;
        match first {
            Some(first) if has_others && self.joins.can_inquire() => {
                if !self.joins.dispute(request, rank, first) {
                    return Err(invalid("the client is joining already"));
                }
                Ok(())
            }
            _ => self.admit(request, rank, now),
        }
    }

    /// A client has finalized or, if not, lost its connection.
    pub(super) fn detach_client(
        &mut self,
        client: u64,
        has_finalized: bool,
        now: Time,
    ) -> Result<()> {
        self.notifications.forget(client);
        let Some(process) = self.caller(client) else {
            return Ok(());
        };
        if self.clients.is_isolated(client) {
            return Ok(());
        }
        self.warn_of_stale_value(client, process, now)?;
        self.clients.set_rank(client, None);
        if has_finalized {
            self.store.mark_committed(process, now)?;
        }
        if self.clients.protocol(client) == Some(Protocol::Pmix) {
            self.store.mark_program_ended(process)?;
        }
        if self.ranks.remove_client(process.rank, has_finalized, now)? {
            self.fences.set_dead(process, true);
        }
        Ok(())
    }

    /// Answers held joins and reports on the ranks, when it is time. Returns whether it did.
    pub(super) fn advance_ranks(&mut self, now: Time) -> bool {
        if let Some(requests) = self.joins.poll_released(now) {
            self.release_joins(requests);
        } else if self.ranks.poll_timeout().is_some_and(|time| time <= now) {
            self.report_terminations(now);
        } else if self.joins.poll_started(now) {
            // A rank that has exited instead of joining must fail the spawn before it can succeed.
            self.report_terminations(now);
            self.send_to_hub(&ToHub::Started, now);
        } else {
            return false;
        }
        true
    }

    /// Gives up a silent hub, and leaves after the last rank. Returns whether it moved on.
    pub(super) fn advance_phase(&mut self, now: Time) -> bool {
        let is_hub_overdue = self.hub_deadline().is_some_and(|time| time <= now);
        let knows_ranks = self.ranks.count() > 0;
        match self.phase {
            Phase::Finished => return false,
            Phase::Leaving if is_hub_overdue || self.links.seems_gone(NodeId::HUB) => self.close(),
            Phase::Leaving => return false,
            _ if is_hub_overdue => self.abandon_hub(),
            _ if !knows_ranks && self.links.has_forgotten(NodeId::HUB) => self.close(),
            _ if knows_ranks && self.can_leave() => self.leave(now),
            _ => return false,
        }
        true
    }

    /// When to stop waiting for a hub that does not answer.
    pub(super) fn hub_deadline(&self) -> Option<Time> {
        if self.phase == Phase::Leaving && !self.uplink.is_welcomed() {
            return Some(UNANSWERED_LIMIT);
        }
        let outage = self.links.outage(NodeId::HUB)?;
        if self.phase == Phase::Leaving || self.ranks.count() == 0 {
            return Some(Time::ZERO);
        }
        let death = match self.settings.on_failure {
            OnFailure::Abort => self.ranks.first_death(),
            OnFailure::Continue => None,
        };
        let needed_since = earliest([self.waits.oldest(), death]);
        self.uplink.deadline(outage, needed_since)
    }

    /// Without a hub the job cannot go on, but a step that never uses us is left alone.
    pub(super) fn lose_hub(&mut self, reason: String) {
        let error = ErrorKind::Unreachable.because(reason);
        let is_unused = self.ranks.count() > 0 && !self.joins.is_holding();
        match self.phase {
            Phase::Leaving | Phase::Finished => {}
            Phase::Registering | Phase::Idle if is_unused => {
                self.uplink.refuse(Refusal::HubLost(error));
            }
            _ => self.end(1, error, false),
        }
    }

    pub(super) fn end(&mut self, status: i32, error: Error, hub_knows: bool) {
        if self.ended.is_some() {
            return;
        }
        self.events.push_back(NodeEvent::End {
            status,
            message: error.message.clone(),
            hub_knows,
        });
        for request in self.aborts.drain(..) {
            self.replies.push_back((request, Ok(Answer::Done)));
        }
        self.ended = Some(error);
    }

    /// The first rank has joined, and the hub has answered.
    pub(super) fn begin_use(&mut self, now: Time) {
        for (topic, text) in self.uplink.take_warnings() {
            self.warn(topic, text, now);
        }
        let namespace = &self.here.namespace;
        let is_alone = namespace.nodes().len() == 1 && namespace.parent.is_none();
        if self.settings.transport == Path::Ucx && !is_alone {
            self.phase = Phase::StartingUcx;
        } else {
            self.open(now);
        }
    }

    fn end_job(&mut self, error: Error, now: Time) {
        if self.ended.is_none() {
            self.send_to_hub(&ToHub::Fail(error.message.clone()), now);
            let hub_knows = self.links.route(NodeId::HUB).path.is_some();
            self.end(1, error, hub_knows);
        }
    }

    fn open(&mut self, now: Time) {
        self.phase = self.phase.max(Phase::Open);
        self.send_to_hub(&ToHub::Open(self.endpoints.clone()), now);
        // The first fence will need this link, and the ranks are still busy starting.
        let plan = FencePlan::new(vec![self.here.namespace.nodes()], self.here.node);
        if let Some(parent) = plan.and_then(|plan| plan.parent()) {
            self.links.open(parent, now);
        }
    }

    fn check_refusal(&mut self, now: Time) -> Result<()> {
        let Some(refusal) = self.uplink.refusal().cloned() else {
            return Ok(());
        };
        match refusal {
            Refusal::NoHub(error) => {
                self.end(1, error.clone(), true);
                Err(error)
            }
            Refusal::HubLost(error) => {
                self.end(1, error.clone(), false);
                Err(error)
            }
            Refusal::Unfit(error) => {
                self.fail(&error, now);
                Err(error)
            }
        }
    }

    fn admit(&mut self, request: RequestId, rank: Rank, now: Time) -> Result<()> {
        // On a PMI descriptor, the next program may begin although the last did not finalize.
        if self.clients.rank(request.client).is_none() {
            if self.ranks.join(rank, now)? {
                let process = self.here.namespace.process(rank);
                self.fences.set_dead(process, false);
            }
            self.clients.set_rank(request.client, Some(rank));
        }
        self.recorder.record_join(rank, now);
        self.joins.hold(request, rank, now);
        if self.phase == Phase::Idle {
            self.begin_use(now);
        }
        Ok(())
    }

    fn admit_worker(&mut self, request: RequestId, rank: Rank) -> Result<()> {
        let view = isolation::view(&self.here, rank)?;
        self.clients.isolate(request.client, rank, view);
        self.replies.push_back((request, Ok(Answer::Done)));
        Ok(())
    }

    /// A program that a rank has started wants to join as that rank.
    fn refuse_program(&mut self, request: RequestId, rank: Rank, name: &str, now: Time) {
        let who = self.here.world.describe(self.here.namespace.process(rank));
        let text = format!(
            "{who} ran another MPI program, {name:?}, which was refused because it would join as \
             the same rank; start it with MPI_Comm_spawn, or with `rollcall run -n 1`"
        );
        let client = request.client;
        if self.clients.rank(client).is_some() {
            // It speaks on the rank's own PMI descriptor, where its calls cannot be told from the rank's.
            return self.end_job(ErrorKind::Exists.because(text), now);
        }
        self.warn("inner program", text, now);
        // MPICH 4.0 ignores an error in the reply, and would go on to hang.
        self.disconnect(client, now);
    }

    fn release_joins(&mut self, requests: Vec<RequestId>) {
        for request in requests {
            if self.clients.protocol(request.client) == Some(Protocol::Pmi)
                && let Some(rank) = self.clients.rank(request.client)
            {
                self.joins.inquire_about_container(rank);
            }
            self.replies.push_back((request, Ok(Answer::Done)));
        }
    }

    /// libpmix answers a get from its own cache, which no server can correct.
    fn warn_of_stale_value(&mut self, client: u64, reader: Process, now: Time) -> Result<()> {
        let program = self.ranks.programs(reader.rank);
        for copy in self.clients.cached_copies(client) {
            let owner = copy.owner;
            let is_local = self.here.world.node_of(owner) == Some(self.here.node);
            // A neighbour that has begun its next program puts the same keys again.
            if owner == reader || (is_local && self.ranks.programs(owner.rank) > program) {
                continue;
            }
            let world = &self.here.world;
            let (version, only) = (copy.version, copy.only_key.as_ref());
            let Some(key) = self.store.overwritten_key(owner, version, only, world) else {
                continue;
            };
            let text = format!(
                "{} ended with an old value of the key {:?} of {}, because its libpmix keeps what it \
                 has read; get a key that changes with PMIX_GET_REFRESH_CACHE",
                world.describe(reader),
                String::from_utf8_lossy(&key),
                world.describe(owner)
            );
            self.warn("stale value", text, now);
            break;
        }
        Ok(())
    }

    fn report_terminations(&mut self, now: Time) {
        let terminations = self.ranks.take_report();
        if !terminations.is_empty() {
            let progress = self.fences.take_progress();
            self.send_to_hub(&ToHub::Terminations(terminations, progress), now);
        }
    }

    fn abandon_hub(&mut self) {
        let Some(outage) = self.links.outage(NodeId::HUB).cloned() else {
            return;
        };
        self.links.forget(NodeId::HUB);
        if outage.is_refused {
            return self.handle_hub_closed(&outage.attempts);
        }
        self.lose_hub(format!(
            "{} could not reach its launcher for {} s ({}); check the firewall, \
             ROLLCALL_INTERFACES and ROLLCALL_PORTS, or raise ROLLCALL_TIMEOUT",
            self.here.host_name(),
            self.settings.timeout.as_secs_f64(),
            outage.attempts
        ));
    }

    fn can_leave(&self) -> bool {
        let has_sent_all = || !self.messaging.is_holding() && self.links.can_close_peer_links();
        self.ranks.running() == 0 && (self.ended.is_some() || has_sent_all())
    }

    /// Hands the hub what others may still need, and waits for no other node.
    fn leave(&mut self, now: Time) {
        let timeline = self.recorder.take(self.links.usage());
        self.links.close_peer_links();
        while let Some(event) = self.links.poll_event() {
            // The ranks are done, so a link that fails now is no reason to end the job.
            if let Err(error) = self.handle_link_event(event, now) {
                tracing::debug!(%error, "a link failed as the node left");
            }
        }
        // Even keys that every node has are kept, since a rank may yet spawn children that read them.
        let namespace = &self.here.namespace;
        let has_others = namespace.nodes().len() > 1
            || namespace.parent.is_some()
            || self.here.world.iter().len() > 1;
        let mut keys = None;
        if has_others && self.ended.is_none() {
            let ranks = self.ranks.all().map(|rank| namespace.process(rank));
            keys = self.store.table().changes(self.here.node, ranks, 0);
        }
        let mut askers = self.store.take_askers();
        askers.extend(self.messaging.senders());
        let message = encode(&ToHub::Leave { askers, timeline }, keys.unwrap_or_default());
        self.links.send(NodeId::HUB, message, now);
        self.phase = Phase::Leaving;
    }

    fn close(&mut self) {
        self.links.forget(NodeId::HUB);
        self.phase = Phase::Finished;
        self.events.push_back(NodeEvent::Finished);
    }
}
