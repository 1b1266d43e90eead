//! Which copies of other nodes' keys are current.
//!
//! A copy is current if it has all that its owner committed before our last fence with that rank.
//! Forgetting that a copy is current is always safe: it only costs a fetch.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::quota::{Charge, Quota};
use crate::job::Process;
use crate::job::participants::Participants;

/// How many sets of participants are remembered.
const MOST_SETS: usize = 32;

#[derive(Debug, Default)]
pub struct Freshness {
    /// Counts fences. A fetch that was sent before a fence proves nothing about the time after it.
    epoch: u64,
    /// The participants of fences that collected, oldest first.
    collected: VecDeque<(Participants, Charge)>,
    fetched: FxHashSet<Process>,
}

impl Freshness {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn is_current(&self, owner: Process) -> bool {
        self.fetched.contains(&owner) || self.collected.iter().any(|(set, _)| set.contains(owner))
    }

    /// A fence has brought all that these ranks changed.
    pub fn mark_collected(&mut self, participants: &Participants, quota: &Quota) {
        self.epoch += 1;
        let bytes = size_of_val(participants.ranges());
        if self.collected.iter().any(|(set, _)| set == participants) {
            return;
        }
        if quota.check(bytes).is_err() {
            // These ranks' copies are fetched again when they are read, unless already current.
            return;
        }
        if self.collected.len() == MOST_SETS {
            self.collected.pop_front();
        }
        self.collected
            .push_back((participants.clone(), quota.charge(bytes)));
    }

    /// A fetch that was sent in `epoch` has been answered.
    pub fn mark_fetched(&mut self, owner: Process, epoch: u64) {
        if epoch == self.epoch {
            self.fetched.insert(owner);
        }
    }

    /// A fence has passed without its data, so any copy may be old.
    pub fn expire(&mut self) {
        self.epoch += 1;
        self.collected.clear();
        self.fetched.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::process;

    #[test]
    fn a_fetch_that_a_fence_overtook_makes_nothing_current() {
        let mut freshness = Freshness::default();
        let before = freshness.epoch();
        freshness.mark_collected(&Participants::of([process(1)]), &Quota::new(100));
        freshness.mark_fetched(process(2), before);
        freshness.mark_fetched(process(3), freshness.epoch());
        let current =
            |freshness: &Freshness| [1, 2, 3].map(|rank| freshness.is_current(process(rank)));
        assert_eq!(current(&freshness), [true, false, true]);
        freshness.expire();
        assert_eq!(current(&freshness), [false; 3]);
    }
}
