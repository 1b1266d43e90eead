//! Wait for the living, never for the dead.
//!
//! Nodes report the ranks that are gone, and the fences and gets that are slow. A rank that is gone
//! ends the job if it had joined and not finalized, or if one of those waits needs it. With
//! `on_failure=continue`, the survivors are told instead, and the hub completes their fences.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::Hub;
use crate::error::{Result, invalid};
use crate::fence::{FenceId, FenceName, Waiting};
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{Exit, NodeId, Process, Rank};
use crate::message::{Stage, Termination, ToNode};
use crate::pmix::death_notice;
use crate::settings::OnFailure;
use crate::util::time::Time;

/// Between a suspicion and the verdict: time for the exit status to arrive, for the others to say
/// that they wait, and for a job whose ranks all exit to do so in peace.
const GRACE: Duration = Duration::from_millis(400);

/// A slow fence or get.
#[derive(Debug)]
pub struct Wait {
    pub participants: Participants,
    pub entered: BTreeMap<NodeId, Participants>,
    pub is_start_up: bool,
    is_get: bool,
}

#[derive(Debug, Default)]
pub struct Verdicts {
    pub gone: BTreeMap<Process, Termination>,
    /// What became of the nodes that were lost.
    lost: BTreeMap<NodeId, String>,
    /// The next generation of each series of fences, on the nodes that have ranks gone.
    progress: BTreeMap<(NodeId, FenceId), u64>,
    pub waits: BTreeMap<FenceName, Wait>,
    waits_of: BTreeSet<(NodeId, FenceName)>,
    /// Earliest first, since the first to go is the likeliest cause.
    suspects: VecDeque<(Time, Process)>,
    /// Fences that we are completing: their nodes, and those of them that are not ready.
    rescues: BTreeMap<FenceName, (Vec<u32>, BTreeSet<NodeId>)>,
}

impl Verdicts {
    pub fn poll_timeout(&self) -> Option<Time> {
        self.suspects.front().map(|(time, _)| *time)
    }

    pub fn resumed(&mut self, node: NodeId, name: FenceName) {
        self.waits_of.remove(&(node, name));
        if self
            .waits
            .get_mut(&name)
            .is_some_and(|wait| wait.entered.remove(&node).is_some() && wait.entered.is_empty())
        {
            self.waits.remove(&name);
        }
    }

    /// Drops a departed node's waits. Returns the rescues that may still count on it.
    pub fn forget(&mut self, node: NodeId) -> Vec<FenceName> {
        let own = self
            .waits_of
            .range((node, FenceName::FIRST)..)
            .take_while(|(other, _)| *other == node);
        for (_, name) in own.copied().collect::<Vec<_>>() {
            self.resumed(node, name);
        }
        self.rescues.keys().copied().collect()
    }
}

impl Hub {
    pub(super) fn record_fates(
        &mut self,
        node: NodeId,
        namespace: &Namespace,
        terminations: Vec<(Rank, Option<Termination>)>,
        progress: Vec<FenceName>,
        now: Time,
    ) -> Result<()> {
        self.verdicts.progress.extend(
            progress
                .into_iter()
                .map(|name| ((node, name.id), name.generation)),
        );
        for (rank, termination) in terminations {
            match termination {
                _ if namespace.node_of(rank) != Some(node) => {
                    return Err(invalid(format!("rank {rank} is not its own")));
                }
                Some(termination) => self.record_gone(namespace, rank, termination, now)?,
                None => drop(self.verdicts.gone.remove(&namespace.process(rank))),
            }
        }
        Ok(())
    }

    /// A node is gone without a word, and its ranks with it.
    pub(super) fn lose(&mut self, node: NodeId, how: String, now: Time) {
        let Some(namespace) = self.world.served_by(node).cloned() else {
            return;
        };
        self.verdicts.lost.insert(node, how);
        self.depart(node, now);
        let stage = if self.members[node.0 as usize].endpoints.is_some() {
            Stage::Joined
        } else {
            Stage::Expected
        };
        for rank in namespace.ranks_on(node) {
            let termination = self
                .verdicts
                .gone
                .get(&namespace.process(rank))
                .copied()
                .unwrap_or(Termination { stage, exit: None });
            if let Err(error) = self.record_gone(&namespace, rank, termination, now) {
                self.end(1, &error.message, now);
            }
        }
    }

    pub(super) fn record_waiting(
        &mut self,
        node: NodeId,
        waiting: Waiting,
        now: Time,
    ) -> Result<()> {
        let Waiting {
            name,
            participants,
            entered,
            is_start_up,
            is_get,
            ..
        } = waiting;
        self.verdicts.waits_of.insert((node, name));
        if let Some(wait) = self.verdicts.waits.get_mut(&name) {
            wait.entered.insert(node, entered);
            return Ok(());
        }
        participants.nodes(&self.world)?;
        let wait = Wait {
            participants,
            entered: BTreeMap::from([(node, entered)]),
            is_start_up,
            is_get,
        };
        let ranges = wait
            .participants
            .ranges()
            .iter()
            .filter(|(_, ranks)| !ranks.is_empty());
        let bound = |namespace, rank| Process {
            namespace,
            rank: Rank(rank),
        };
        let mut gone = ranges.flat_map(|(id, ranks)| {
            self.verdicts
                .gone
                .range(bound(*id, ranks.start)..bound(*id, ranks.end))
        });
        let missing = gone
            .find(|(rank, _)| self.lacks(name, &wait, **rank))
            .map(|(rank, _)| *rank);
        self.verdicts.waits.insert(name, wait);
        self.stall.watch(name, self.settings.stall_notice, now);
        missing.map_or(Ok(()), |rank| self.react(name, rank, now))
    }

    pub(super) fn record_ready(&mut self, node: NodeId, name: FenceName, now: Time) {
        let Some((_, unready)) = self.verdicts.rescues.get_mut(&name) else {
            return;
        };
        unready.remove(&node);
        if unready.is_empty() {
            let nodes = self.verdicts.rescues.remove(&name).map(|(nodes, _)| nodes);
            self.broadcast(&ToNode::Resolve(name), nodes.unwrap_or_default(), now);
        }
    }

    /// A rank that aborts because another died is not the cause.
    pub(super) fn abort(&mut self, rank: Process, status: i32, words: &str, now: Time) {
        let mut suspects = self
            .verdicts
            .suspects
            .iter()
            .map(|(_, suspect)| *suspect)
            .filter(|suspect| *suspect != rank);
        let (status, message) = suspects
            .find_map(|suspect| self.verdict(suspect))
            .unwrap_or_else(|| {
                let words = if words.is_empty() || words == "N/A" {
                    String::new()
                } else {
                    format!(": {words}")
                };
                (
                    status,
                    format!(
                        "{} aborted the job with status {status}{words}",
                        self.world.describe(rank)
                    ),
                )
            });
        self.end(status, &message, now);
    }

    /// Whether a wait for this rank's keys is bound to end in a verdict.
    pub(super) fn dooms_those_who_wait(&self, rank: Process) -> bool {
        self.settings.on_failure == OnFailure::Abort
            && self
                .verdicts
                .gone
                .get(&rank)
                .is_some_and(|termination| termination.stage != Stage::Finalized)
    }

    /// Gives the verdicts that are due.
    pub(super) fn judge(&mut self, now: Time) {
        while let Some((_, suspect)) = self
            .verdicts
            .suspects
            .pop_front_if(|(time, _)| *time <= now)
        {
            let ranks: usize = self
                .world
                .iter()
                .map(|namespace| namespace.layout.size() as usize)
                .sum();
            let is_lost = self
                .world
                .node_of(suspect)
                .is_some_and(|node| self.verdicts.lost.contains_key(&node));
            if let Some((status, message)) = self
                .verdict(suspect)
                .filter(|_| is_lost || self.verdicts.gone.len() < ranks)
            {
                self.end(status, &message, now);
                self.verdicts.suspects.clear();
            }
        }
    }

    fn record_gone(
        &mut self,
        namespace: &Namespace,
        rank: Rank,
        termination: Termination,
        now: Time,
    ) -> Result<()> {
        let process = namespace.process(rank);
        let is_news = self.verdicts.gone.insert(process, termination).is_none();
        if self.settings.on_failure == OnFailure::Continue {
            if is_news && termination.stage == Stage::Joined {
                self.say(
                    "death",
                    &format!(
                        "{}; the job continues",
                        self.describe_fate(process, termination)
                    ),
                );
                self.notify(death_notice(&namespace.name, rank), now)?;
            }
        } else if self.is_fatal(process, termination) {
            self.suspect(process, now);
        }
        let lacking = self
            .verdicts
            .waits
            .iter()
            .filter(|(name, wait)| self.lacks(**name, wait, process));
        lacking
            .map(|(name, _)| *name)
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|name| self.react(name, process, now))
    }

    fn suspect(&mut self, rank: Process, now: Time) {
        // A lost node has had its grace already.
        match self
            .world
            .node_of(rank)
            .is_some_and(|node| self.verdicts.lost.contains_key(&node))
        {
            true => self.verdicts.suspects.push_front((now, rank)),
            false => self.verdicts.suspects.push_back((now + GRACE, rank)),
        }
    }

    /// Whether this termination ends the job even if we see nobody waiting.
    fn is_fatal(&self, rank: Process, termination: Termination) -> bool {
        let failed = termination.exit.and_then(Exit::failure).is_some();
        match termination.stage {
            Stage::Joined => true,
            Stage::Expected if self.spawns.awaited.contains(&rank.namespace) => true,
            _ => failed && self.settings.kill_on_bad_exit,
        }
    }

    /// Whether a wait needs a rank that is gone. One that has been through the fence is not needed,
    /// although the release may still be on its way to others.
    fn lacks(&self, name: FenceName, wait: &Wait, rank: Process) -> bool {
        let next = self
            .world
            .node_of(rank)
            .and_then(|node| self.verdicts.progress.get(&(node, name.id)));
        let is_lost = self
            .world
            .node_of(rank)
            .is_some_and(|node| self.verdicts.lost.contains_key(&node));
        let is_through = !is_lost && next.is_some_and(|next| *next > name.generation);
        wait.participants.contains(rank)
            && if wait.is_get {
                self.dooms_those_who_wait(rank)
            } else {
                !is_through
            }
    }

    fn react(&mut self, name: FenceName, rank: Process, now: Time) -> Result<()> {
        if self.settings.on_failure == OnFailure::Abort {
            self.suspect(rank, now);
            return Ok(());
        }
        let Some(wait) = self
            .verdicts
            .waits
            .get(&name)
            .filter(|_| !self.verdicts.rescues.contains_key(&name))
        else {
            return Ok(());
        };
        let nodes = wait.participants.nodes(&self.world)?.into_iter().flatten();
        let nodes: Vec<_> = nodes
            .filter(|node| !self.members[*node as usize].has_departed)
            .collect();
        self.broadcast(
            &ToNode::Rescue(name, wait.participants.clone()),
            nodes.clone(),
            now,
        );
        self.verdicts.rescues.insert(
            name,
            (nodes.clone(), nodes.into_iter().map(NodeId).collect()),
        );
        Ok(())
    }

    /// The status and message with which a suspect ends the job, if it still does.
    fn verdict(&self, suspect: Process) -> Option<(i32, String)> {
        let termination = *self.verdicts.gone.get(&suspect)?;
        let waits = self
            .verdicts
            .waits
            .iter()
            .filter(|(name, wait)| self.lacks(**name, wait, suspect));
        let entered = waits
            .flat_map(|(_, wait)| wait.entered.values())
            .flat_map(|ranks| ranks.ranges().iter().cloned());
        let waiting = Participants::new(entered)
            .iter()
            .filter(|rank| !self.verdicts.gone.contains_key(rank))
            .count();
        let consequence = match waiting {
            0 if !self.is_fatal(suspect, termination) => return None,
            0 => String::new(),
            1 => "; 1 rank was waiting for it".into(),
            _ => format!("; {waiting} ranks were waiting for it"),
        };
        let code = match termination.exit {
            Some(Exit::Code(code @ 1..)) if termination.stage != Stage::Finalized => {
                format!(" (its exit status was {code})")
            }
            _ => String::new(),
        };
        let status = termination.exit.and_then(Exit::failure).unwrap_or(1);
        Some((
            status,
            format!(
                "{}{consequence}{code}",
                self.describe_fate(suspect, termination)
            ),
        ))
    }

    fn describe_fate(&self, rank: Process, termination: Termination) -> String {
        let lost = self
            .world
            .node_of(rank)
            .and_then(|node| Some((node, self.verdicts.lost.get(&node)?)));
        if let Some((node, how)) = lost.filter(|_| termination.exit.is_none()) {
            return format!("node {} {how}", self.world.host(node));
        }
        let how = match (termination.exit, termination.stage) {
            (None, _) => "closed its connection".into(),
            (Some(Exit::Signal(signal)), _) => format!("was killed by signal {signal}"),
            (Some(Exit::Code(code @ 1..)), Stage::Finalized) => {
                format!("exited with status {code}")
            }
            (Some(_), _) => "exited".to_string(),
        };
        let when = match termination.stage {
            Stage::Expected => "before it joined",
            Stage::Joined => "before it finalized",
            Stage::Finalized => "after it finalized",
        };
        format!("{} {how} {when}", self.world.describe(rank))
    }
}
