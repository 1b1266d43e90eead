//! Decides when the hub learns that gets wait for a rank's first commit, and that they no longer do.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::job::Process;
use crate::util::time::{Time, Timers};

/// A get or fence that waits this long is reported to the hub, which knows who is gone.
pub const SLOW: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct SlowGets {
    slow_at: Timers<Process>,
    /// The ranks for which the hub believes that gets are waiting.
    reported: BTreeSet<Process>,
}

impl SlowGets {
    /// A get has begun to wait for this rank.
    pub fn watch(&mut self, owner: Process, now: Time) {
        self.slow_at.set(now + SLOW, owner);
    }

    pub fn is_reported(&self, owner: Process) -> bool {
        self.reported.contains(&owner)
    }

    /// Notes whether gets wait for a rank. Returns whether that is news to the hub.
    pub fn set_reported(&mut self, owner: Process, are_waiting: bool) -> bool {
        if are_waiting {
            self.reported.insert(owner)
        } else {
            self.reported.remove(&owner)
        }
    }

    /// A rank for which a get is now slow, unless it has been answered.
    pub fn poll_due(&mut self, now: Time) -> Option<Process> {
        self.slow_at.due(now)
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.slow_at.next()
    }
}
