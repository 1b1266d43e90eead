//! The lives of a node's ranks, from before they join until the node leaves after them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Node, NodeEvent, Phase};
use crate::client::call::{Answer, Operation, RequestId};
use crate::error::{Error, Result, invalid};
use crate::fence::FenceId;
use crate::job::participants::Participants;
use crate::job::{Exit, NodeId, Rank};
use crate::limits;
use crate::message::{Stage, Termination, ToHub, encode};
use crate::util::time::{Time, earliest};

/// Ordinary exits are reported together, and usually only as the node leaves.
const BATCH: Duration = Duration::from_millis(100);
/// How long a rank that joins waits to hear where its neighbours run.
const STARTS_LIMIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
struct Life {
    stage: Stage,
    /// Its clients that have joined and not finalized. It may speak several protocols at once.
    clients: u32,
    is_gone: bool,
    exit: Option<Exit>,
}

#[derive(Debug, Default)]
pub struct Ranks {
    lives: BTreeMap<Rank, Life>,
    running: usize,
    /// Those whose binding is still to be heard of, and the joins that wait for that.
    unstarted: BTreeSet<Rank>,
    held: Vec<RequestId>,
    hold_until: Option<Time>,
    unreported: BTreeSet<Rank>,
    report_at: Option<Time>,
    /// Why no rank can join any more.
    pub refusal: Option<Error>,
}

impl Ranks {
    pub fn expect(&mut self, ranks: impl Iterator<Item = Rank>) -> Result<()> {
        self.lives = ranks
            .take(limits::LOCAL_RANKS + 1)
            .map(|rank| (rank, Life::default()))
            .collect();
        self.running = self.lives.len();
        limits::check("ranks on one node", self.running, limits::LOCAL_RANKS)?;
        if self.lives.is_empty() {
            Err(invalid("the layout gives this node no rank"))
        } else {
            Ok(())
        }
    }

    pub fn count(&self) -> usize {
        self.lives.len()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([self.hold_until, self.report_at])
    }

    fn life(&mut self, rank: Rank) -> Result<&mut Life> {
        self.lives
            .get_mut(&rank)
            .ok_or_else(|| invalid(format!("rank {rank} does not run on this node")))
    }
}

impl Node {
    /// Holds joins back, briefly, until every rank has started or exited.
    pub fn await_starts(&mut self) {
        self.ranks.unstarted = self.ranks.lives.keys().copied().collect();
    }

    /// A rank's program has begun, on these CPUs if they are known.
    pub fn rank_started(&mut self, rank: Rank, cpus: Option<Vec<u32>>) -> Result<()> {
        self.ranks.life(rank)?;
        self.ranks.unstarted.remove(&rank);
        self.here.bindings.extend(cpus.map(|cpus| (rank, cpus)));
        Ok(())
    }

    /// A rank's process has ended. Only the first report counts.
    pub fn rank_exited(&mut self, rank: Rank, exit: Exit, now: Time) -> Result<()> {
        let life = self.ranks.life(rank)?;
        if life.exit.is_some() {
            return Ok(());
        }
        life.exit = Some(exit);
        let stage = life.stage;
        self.ranks.running -= 1;
        self.ranks.unstarted.remove(&rank);
        self.set_gone(
            rank,
            true,
            stage == Stage::Joined || exit.failure().is_some(),
            now,
        )?;
        // Whoever waits for a rank that never joined keeps waiting, so that the hub can say why.
        self.store.set_ended(
            self.process(rank),
            stage == Stage::Finalized || self.continues(),
            now,
        )
    }

    /// Takes every rank that is still running to have exited.
    pub fn finish(&mut self, now: Time) {
        for rank in self.ranks.lives.keys().copied().collect::<Vec<_>>() {
            if let Err(error) = self.rank_exited(rank, Exit::Unknown, now) {
                self.fail(&error, now);
            }
        }
    }

    pub(super) fn join(&mut self, rank: Rank, request: RequestId, now: Time) -> Result<()> {
        if let Some(error) = self.ranks.refusal.clone() {
            self.end(1, error.clone(), false);
            return Err(error);
        }
        let life = self.ranks.life(rank)?;
        if life.exit.is_some() {
            return Err(invalid(format!("rank {rank} has exited")));
        }
        (life.stage, life.clients) = (Stage::Joined, life.clients + 1);
        if life.is_gone {
            self.set_gone(rank, false, true, now)?;
        }
        if let Some((offset, timeline)) = self
            .timeline
            .as_mut()
            .filter(|(_, timeline)| timeline.fences.is_empty())
        {
            timeline.last_join = Some((rank, offset.saturating_add(now)));
        }
        self.wake(now);
        self.ranks.held.push(request);
        self.ranks.hold_until.get_or_insert(now + STARTS_LIMIT);
        Ok(())
    }

    /// A client that had joined has finalized or, if not, lost its connection.
    pub(super) fn part(&mut self, rank: Rank, finalized: bool, now: Time) -> Result<()> {
        let life = self.ranks.life(rank)?;
        life.clients = life.clients.saturating_sub(1);
        match (life.clients, life.exit) {
            (0, None) if finalized => life.stage = Stage::Finalized,
            (0, None) => self.set_gone(rank, true, true, now)?,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn joined(&self) -> Participants {
        let joined = self
            .ranks
            .lives
            .iter()
            .filter(|(_, life)| life.stage != Stage::Expected);
        Participants::of(joined.map(|(rank, _)| self.process(*rank)))
    }

    /// Lets held joins go, and reports terminations, when it is time. Returns whether it did.
    pub(super) fn tend_ranks(&mut self, now: Time) -> bool {
        let all_started = self.ranks.unstarted.is_empty();
        if self
            .ranks
            .hold_until
            .take_if(|limit| all_started || *limit <= now)
            .is_some()
        {
            self.ranks.unstarted.clear();
            self.answers.extend(
                self.ranks
                    .held
                    .drain(..)
                    .map(|request| (request, Ok(Answer::Done))),
            );
            return true;
        }
        let all_exited = self.ranks.running == 0;
        if self
            .ranks
            .report_at
            .take_if(|time| all_exited || *time <= now)
            .is_none()
        {
            return false;
        }
        let termination = |life: &Life| {
            life.is_gone.then_some(Termination {
                stage: life.stage,
                exit: life.exit,
            })
        };
        let ranks = std::mem::take(&mut self.ranks.unreported).into_iter();
        let terminations = ranks
            .map(|rank| (rank, self.ranks.lives.get(&rank).and_then(termination)))
            .collect();
        let progress = self.fences.take_progress();
        self.tell_hub(&ToHub::Terminations(terminations, progress), now);
        true
    }

    /// Leaves once the last rank has, without waiting for any other node. Returns whether it moved on.
    pub(super) fn tend_leave(&mut self, now: Time) -> bool {
        match self.phase {
            Phase::Finished => false,
            Phase::Registering | Phase::Leaving if self.links.has_forgotten(NodeId::HUB) => {
                self.done()
            }
            Phase::Leaving => self.links.seems_gone(NodeId::HUB) && self.done(),
            Phase::Registering => false,
            _ if self.ranks.running == 0
                && (self.ended.is_some() || self.links.can_close_peer_links()) =>
            {
                self.leave(now)
            }
            _ => false,
        }
    }

    fn leave(&mut self, now: Time) -> bool {
        let mut timeline = self.timeline.take().map(|(_, timeline)| timeline);
        timeline
            .iter_mut()
            .for_each(|timeline| timeline.links = self.links.usage().collect());
        self.links.close_peer_links();
        while let Some(event) = self.links.poll_event() {
            let _ = self.link_event(event, now);
        }
        // What a fence of the whole job has spread needs no keeping.
        let namespace = &self.here.namespace;
        let whole = FenceId::new(&Operation::Plain, &Participants::all(namespace));
        let is_only_namespace = self.here.world.iter().len() == 1 && namespace.parent.is_none();
        let since = if is_only_namespace {
            self.fences.shared(whole)
        } else {
            0
        };
        let is_wanted = self.ended.is_none() && (namespace.nodes().len() > 1 || !is_only_namespace);
        let ranks = self
            .ranks
            .lives
            .keys()
            .filter(|_| is_wanted)
            .map(|rank| namespace.process(*rank));
        let keys = self
            .store
            .table
            .changes(self.here.node, ranks, since)
            .unwrap_or_default();
        let message = ToHub::Leave {
            askers: self.store.take_askers(),
            timeline,
        };
        self.links.send(NodeId::HUB, encode(&message, keys), now);
        self.phase = Phase::Leaving;
        true
    }

    fn done(&mut self) -> bool {
        self.links.forget(NodeId::HUB);
        self.phase = Phase::Finished;
        self.events.push_back(NodeEvent::Finished);
        true
    }

    fn set_gone(&mut self, rank: Rank, is_gone: bool, urgent: bool, now: Time) -> Result<()> {
        self.ranks.life(rank)?.is_gone = is_gone;
        self.fences.set_dead(self.process(rank), is_gone);
        self.ranks.unreported.insert(rank);
        self.ranks.report_at = earliest([
            self.ranks.report_at,
            Some(if urgent { now } else { now + BATCH }),
        ]);
        Ok(())
    }
}
