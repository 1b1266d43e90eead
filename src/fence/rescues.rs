//! Fences that lack a dead rank. With `on_failure=continue` the hub completes them: it asks each node
//! to say when its living participants have entered, and then ends the fence for all.

use std::collections::{BTreeMap, BTreeSet};

use super::message::FenceName;
use crate::error::Result;
use crate::job::Process;
use crate::limits;

/// The most ranks in all rescues together, a rank counting once for each.
const MOST_RANKS: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Rescues {
    /// Each with the participants that run on our node.
    open: BTreeMap<FenceName, Vec<Process>>,
    /// Our ranks that will enter no more fences.
    dead: BTreeSet<Process>,
}

impl Rescues {
    pub fn insert(&mut self, name: FenceName, ranks: Vec<Process>) -> Result<()> {
        limits::check("open fences", self.open.len(), limits::PENDING)?;
        let held: usize = self.open.values().map(Vec::len).sum();
        limits::check(
            "ranks in fences that lack a rank",
            held + ranks.len(),
            MOST_RANKS,
        )?;
        self.open.insert(name, ranks);
        Ok(())
    }

    pub fn set_dead(&mut self, rank: Process, is_dead: bool) {
        if is_dead {
            self.dead.insert(rank);
        } else {
            self.dead.remove(&rank);
        }
    }

    /// Each open rescue, with our living participants.
    pub fn iter(&self) -> impl Iterator<Item = (FenceName, impl Iterator<Item = Process>)> {
        self.open.iter().map(|(name, ranks)| {
            let living = ranks
                .iter()
                .copied()
                .filter(|rank| !self.dead.contains(rank));
            (*name, living)
        })
    }

    pub fn remove(&mut self, name: FenceName) {
        self.open.remove(&name);
    }
}
