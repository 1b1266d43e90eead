//! What follows from the ranks that are gone and the ranks that wait, and how to say it.

use super::spawns::Spawns;
use super::terminations::Terminations;
use super::waits::{SlowWait, SlowWaits, WaitId};
use crate::job::participants::Participants;
use crate::job::world::World;
use crate::job::{Exit, NamespaceId, Process};
use crate::message::{Stage, Termination};
use crate::settings::{OnFailure, Settings};

/// A view of the hub's state.
pub struct Evidence<'a> {
    pub settings: &'a Settings,
    pub world: &'a World,
    pub terminations: &'a Terminations,
    pub waits: &'a SlowWaits,
    pub spawns: &'a Spawns,
}

impl Evidence<'_> {
    /// Whether a termination has consequences even if we see nobody waiting.
    pub fn is_fatal(&self, rank: Process, termination: Termination) -> bool {
        if self.spawns.is_dismissed(rank.namespace) {
            return false;
        }
        let has_failed = termination.exit.and_then(Exit::failure).is_some();
        let is_spawned = rank.namespace != NamespaceId(0);
        match termination.stage {
            Stage::Joined => true,
            Stage::Finalized if is_spawned => false,
            Stage::Expected | Stage::Finalized => has_failed && self.settings.kill_on_bad_exit,
        }
    }

    /// Whether a wait for this rank's keys is bound to end in a verdict.
    pub fn dooms_readers(&self, rank: Process) -> bool {
        let termination = self.terminations.get(rank);
        self.settings.on_failure == OnFailure::Abort
            && termination.is_some_and(|termination| termination.stage != Stage::Finalized)
    }

    /// The first rank that a wait needs and that is gone.
    pub fn first_missing(&self, id: WaitId) -> Option<Process> {
        let wait = self.waits.get(id)?;
        let mut gone = self.terminations.among(&wait.awaited);
        gone.find(|rank| self.lacks(id, wait, *rank))
    }

    /// The waits that need a rank which is gone.
    pub fn waits_that_lack(&self, rank: Process) -> Vec<WaitId> {
        let waits = self.waits.iter();
        let lacking = waits.filter(|(id, wait)| self.lacks(*id, wait, rank));
        lacking.map(|(id, _)| id).collect()
    }

    /// The living ranks that wait for one which is gone.
    pub fn waiting_for(&self, rank: Process) -> Vec<Process> {
        let mut ranges = Vec::new();
        for (id, wait) in self.waits.iter() {
            if self.lacks(id, wait, rank) {
                ranges.extend_from_slice(wait.waiting().ranges());
            }
        }
        let is_living = |rank: &Process| {
            self.terminations.get(*rank).is_none() && !self.spawns.is_dismissed(rank.namespace)
        };
        Participants::new(ranges).iter().filter(is_living).collect()
    }

    /// Whether no rank is left that a verdict could save from waiting.
    pub fn is_everyone_gone(&self) -> bool {
        self.world.iter().all(|namespace| {
            self.terminations.is_all_gone(namespace) || self.spawns.is_dismissed(namespace.id)
        })
    }

    /// `rank 5 on n3 was killed by signal 11 before it finalized`.
    pub fn describe(&self, rank: Process, termination: Termination) -> String {
        if termination.exit.is_none()
            && let Some((node, how)) = self.terminations.loss_of(rank, self.world)
        {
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

    /// Says how a rank ended, and adds its exit status if that is an error and is not named already.
    pub fn describe_with_status(&self, rank: Process, termination: Termination) -> String {
        self.describe(rank, termination) + &status_note(termination)
    }

    fn lacks(&self, id: WaitId, wait: &SlowWait, rank: Process) -> bool {
        if !wait.awaited.contains(rank) {
            return false;
        }
        match id {
            WaitId::Get(_) => self.dooms_readers(rank),
            WaitId::Fence(name) => !self.terminations.has_passed(rank, name, self.world),
        }
    }
}

/// What [`Evidence::describe`] leaves for the end of a line.
pub fn status_note(termination: Termination) -> String {
    match termination.exit {
        Some(Exit::Code(code @ 1..)) if termination.stage != Stage::Finalized => {
            format!(" (its exit status was {code})")
        }
        _ => String::new(),
    }
}
