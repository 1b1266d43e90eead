//! The lives of a node's ranks: whether each has joined, finalized or exited, and which of those
//! changes the hub has yet to learn.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::client::call::Operation;
use crate::error::{Result, invalid};
use crate::job::participants::Participants;
use crate::job::{Exit, Rank};
use crate::limits;
use crate::message::{Stage, Termination};
use crate::util::time::{Time, earliest};

/// Ordinary exits are reported together, and usually only as the node leaves.
const BATCH: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
struct Life {
    stage: Stage,
    /// Its clients that have joined and not finalized. It may speak several protocols at once.
    clients: u32,
    /// How many programs have joined as this rank, one after the other.
    programs: u32,
    /// How many fences of each kind its current program has entered.
    plain_fences: u32,
    connects: u32,
    disconnects: u32,
    /// Since when it has been gone. Its process may still run, if that is a wrapper script.
    gone_since: Option<Time>,
    exit: Option<Exit>,
}

#[derive(Debug, Default)]
pub struct Ranks {
    lives: BTreeMap<Rank, Life>,
    is_spawned: bool,
    running: usize,
    unreported: BTreeSet<Rank>,
    report_at: Option<Time>,
}

impl Ranks {
    pub fn new(ranks: impl Iterator<Item = Rank>, is_spawned: bool) -> Result<Self> {
        let ranks = ranks.take(limits::LOCAL_RANKS + 1);
        let lives: BTreeMap<_, _> = ranks.map(|rank| (rank, Life::default())).collect();
        limits::check("ranks on one node", lives.len(), limits::LOCAL_RANKS)?;
        if lives.is_empty() {
            return Err(invalid("the layout gives this node no rank"));
        }
        Ok(Self {
            running: lives.len(),
            lives,
            is_spawned,
            ..Self::default()
        })
    }

    pub fn all(&self) -> impl Iterator<Item = Rank> + '_ {
        self.lives.keys().copied()
    }

    pub fn count(&self) -> usize {
        self.lives.len()
    }

    /// How many have not exited.
    pub fn running(&self) -> usize {
        self.running
    }

    pub fn check(&mut self, rank: Rank) -> Result<()> {
        self.life(rank)?;
        Ok(())
    }

    /// Those that have ever joined.
    pub fn joined(&self) -> impl Iterator<Item = Rank> + '_ {
        self.all().filter(|rank| self.programs(*rank) > 0)
    }

    /// How many programs have joined as this rank. 0 for a rank of another node.
    pub fn programs(&self, rank: Rank) -> u32 {
        self.lives.get(&rank).map_or(0, |life| life.programs)
    }

    /// Whether any of these ranks is in the first plain fence of its program.
    pub fn is_starting_up(&self, ranks: &Participants) -> bool {
        let mut lives = ranks.iter().filter_map(|rank| self.lives.get(&rank.rank));
        lives.any(|life| life.plain_fences <= 1)
    }

    /// See [`Termination::is_detached`]. A spawn begins connected to its parents.
    pub fn is_detached(&self, rank: Rank) -> bool {
        let is_alone = |life: &Life| {
            life.stage == Stage::Finalized || life.disconnects >= life.connects.max(1)
        };
        self.is_spawned && self.lives.get(&rank).is_some_and(is_alone)
    }

    /// When the first rank died that had joined and not finalized.
    pub fn first_death(&self) -> Option<Time> {
        let joined = self
            .lives
            .values()
            .filter(|life| life.stage == Stage::Joined);
        earliest(joined.map(|life| life.gone_since))
    }

    /// A client joins as this rank. Returns whether the rank had counted as gone.
    pub fn join(&mut self, rank: Rank, now: Time) -> Result<bool> {
        let life = self.life(rank)?;
        if life.exit.is_some() {
            return Err(invalid(format!("rank {rank} has exited")));
        }
        let was_gone = life.gone_since.is_some();
        if life.clients == 0 {
            *life = Life {
                stage: Stage::Joined,
                programs: life.programs.saturating_add(1),
                ..Life::default()
            };
        }
        life.clients += 1;
        if was_gone {
            self.report(rank, now);
        }
        Ok(was_gone)
    }

    pub fn record_fence(&mut self, rank: Rank, operation: &Operation) {
        let Some(life) = self.lives.get_mut(&rank) else {
            return;
        };
        let count = match operation {
            Operation::Plain => &mut life.plain_fences,
            Operation::Connect => &mut life.connects,
            Operation::Disconnect => &mut life.disconnects,
            Operation::Named(..) => return,
        };
        *count = count.saturating_add(1);
    }

    /// A client of this rank has finalized or, if not, lost its connection. Returns whether that
    /// makes the rank count as gone.
    pub fn remove_client(&mut self, rank: Rank, has_finalized: bool, now: Time) -> Result<bool> {
        let life = self.life(rank)?;
        life.clients = life.clients.saturating_sub(1);
        if life.clients > 0 || life.exit.is_some() {
            return Ok(false);
        }
        if has_finalized {
            life.stage = Stage::Finalized;
            return Ok(false);
        }
        life.gone_since = Some(now);
        self.report(rank, now);
        Ok(true)
    }

    /// A rank's process has ended. Returns how far it had come, unless its exit was known.
    pub fn exit(&mut self, rank: Rank, exit: Exit, now: Time) -> Result<Option<Stage>> {
        let life = self.life(rank)?;
        if life.exit.is_some() {
            return Ok(None);
        }
        life.exit = Some(exit);
        life.gone_since.get_or_insert(now);
        let stage = life.stage;
        self.running -= 1;
        let is_urgent = stage == Stage::Joined || exit.failure().is_some() || self.running == 0;
        self.report(rank, if is_urgent { now } else { now + BATCH });
        Ok(Some(stage))
    }

    /// When [`Self::take_report`] is due.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.report_at
    }

    /// The ranks that have gone since the last report or, with `None`, come back.
    pub fn take_report(&mut self) -> Vec<(Rank, Option<Termination>)> {
        self.report_at = None;
        let ranks = std::mem::take(&mut self.unreported).into_iter();
        ranks.map(|rank| (rank, self.termination(rank))).collect()
    }

    fn termination(&self, rank: Rank) -> Option<Termination> {
        let life = self.lives.get(&rank)?;
        life.gone_since?;
        Some(Termination {
            stage: life.stage,
            exit: life.exit,
            is_detached: self.is_detached(rank),
        })
    }

    fn report(&mut self, rank: Rank, time: Time) {
        self.unreported.insert(rank);
        self.report_at = earliest([self.report_at, Some(time)]);
    }

    fn life(&mut self, rank: Rank) -> Result<&mut Life> {
        self.lives
            .get_mut(&rank)
            .ok_or_else(|| invalid(format!("rank {rank} does not run on this node")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seconds;

    const NOW: Time = Time::ZERO;

    fn two_ranks(is_spawned: bool) -> Ranks {
        let mut ranks = Ranks::new([Rank(0), Rank(1)].into_iter(), is_spawned).unwrap();
        ranks.join(Rank(0), NOW).unwrap();
        ranks
    }

    #[test]
    fn a_lost_connection_is_reported_at_once_and_taken_back_by_the_next_program() {
        let mut ranks = two_ranks(false);
        assert_eq!(ranks.remove_client(Rank(0), false, seconds(1)), Ok(true));
        assert_eq!(ranks.poll_timeout(), Some(seconds(1)));
        assert_eq!(ranks.first_death(), Some(seconds(1)));
        assert_eq!(ranks.take_report()[0].1.unwrap().exit, None);
        assert_eq!(ranks.join(Rank(0), seconds(2)), Ok(true));
        assert_eq!(ranks.take_report(), [(Rank(0), None)]);
        assert_eq!(ranks.first_death(), None);
    }

    #[test]
    fn an_ordinary_exit_waits_for_others_unless_it_is_the_last() {
        let mut ranks = two_ranks(false);
        ranks.remove_client(Rank(0), true, NOW).unwrap();
        ranks.exit(Rank(0), Exit::Code(0), NOW).unwrap();
        assert_eq!(ranks.poll_timeout(), Some(BATCH));
        ranks.exit(Rank(1), Exit::Code(0), NOW).unwrap();
        assert_eq!(ranks.poll_timeout(), Some(NOW));
    }

    #[test]
    fn only_a_spawned_rank_that_has_undone_every_connect_is_detached() {
        for is_spawned in [false, true] {
            let mut ranks = two_ranks(is_spawned);
            let mut after = |operation| {
                ranks.record_fence(Rank(0), &operation);
                ranks.is_detached(Rank(0))
            };
            assert!(!after(Operation::Connect) && !after(Operation::Connect));
            assert!(!after(Operation::Disconnect));
            assert_eq!(after(Operation::Disconnect), is_spawned);
        }
    }
}
