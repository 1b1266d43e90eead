//! Which of our own ranks can still commit, and so how long a get of their keys waits.

use std::collections::BTreeSet;
use std::time::Duration;

use super::fetches::Source;
use super::table::{KeyTable, View};
use super::waiters::Asker;
use crate::client::call::{Owner, Wait};
use crate::job::Process;

/// How long [`Wait::Briefly`] waits for a key of a rank that has committed others.
pub const BRIEF: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct OwnRanks {
    /// Those that will commit no more.
    ended: BTreeSet<Process>,
    /// Whether no rank is left that could put a key for [`Owner::Neighbour`].
    lacks_neighbours: bool,
}

impl OwnRanks {
    pub fn set_ended(&mut self, rank: Process, has_ended: bool) {
        if has_ended {
            self.ended.insert(rank);
        } else {
            self.ended.remove(&rank);
        }
    }

    pub fn end_neighbours(&mut self) {
        self.lacks_neighbours = true;
    }

    /// Zero if the answer is known, and `None` for no limit.
    pub fn time_to_wait(
        &self,
        table: &KeyTable,
        source: Source,
        asker: &Asker,
    ) -> Option<Duration> {
        let owner = owner(table, source, asker);
        if let Some(owner) = owner
            && (table.has_key(owner, asker.view(), asker.key()) || self.ended.contains(&owner))
        {
            return Some(Duration::ZERO);
        }
        let wait = match asker {
            Asker::Client(_, get) if get.owner == Owner::Neighbour && self.lacks_neighbours => {
                Wait::No
            }
            Asker::Client(_, get) => get.wait,
            Asker::Node(_, fetch) | Asker::Ourselves(fetch) => fetch.wait,
        };
        let awaits_first_commit =
            owner.is_some_and(|owner| table.record(owner, View::Local).is_none());
        match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Briefly if awaits_first_commit => None,
            Wait::Briefly => Some(BRIEF),
            Wait::For(limit) => Some(limit),
            Wait::Forever => None,
        }
    }
}

/// The rank of ours that a source stands for. Another node's never does, since our copy could be old.
pub fn owner(table: &KeyTable, source: Source, asker: &Asker) -> Option<Process> {
    match source {
        Source::Process(owner) => Some(owner),
        Source::Any(namespace) => table.own_owner_of(namespace, asker.key()?),
    }
}
