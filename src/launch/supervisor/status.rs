//! The failures that give a job its exit status when nothing ends it early.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::job::{Exit, Rank};

#[derive(Clone, Debug)]
pub struct FailedExit {
    /// `None` for the ranks that the job started with.
    spawn: Option<u64>,
    pub status: i32,
    /// Empty if the user knows already.
    pub message: String,
}

#[derive(Default)]
pub struct Failures {
    /// The first failure of each namespace, oldest first.
    failures: Vec<FailedExit>,
    /// The spawns whose ranks' own statuses do not count.
    replaced: BTreeSet<u64>,
}

impl Failures {
    pub fn first(&self) -> Option<&FailedExit> {
        self.failures.first()
    }

    pub fn is_replaced(&self, spawn: Option<u64>) -> bool {
        spawn.is_some_and(|id| self.replaced.contains(&id))
    }

    pub fn add_rank(&mut self, spawn: Option<u64>, rank: Rank, host: &str, exit: Exit) {
        let Some(status) = exit.failure() else {
            return;
        };
        let how = match exit {
            Exit::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            _ => format!("exited with status {status}"),
        };
        self.add(spawn, status, format!("rank {rank} on {host} {how}"));
    }

    /// A signal from the user cut some work short.
    pub fn add_signal(&mut self, spawn: Option<u64>, signal: i32) {
        self.add(spawn, signal.saturating_add(128), String::new());
    }

    /// Counts `status` in place of the statuses of a spawn's ranks, whenever those arrive.
    pub fn replace_spawn(&mut self, id: u64, status: i32) {
        self.replaced.insert(id);
        let failure = FailedExit {
            spawn: Some(id),
            status,
            message: String::new(),
        };
        match self.failures.iter_mut().find(|old| old.spawn == Some(id)) {
            Some(old) => *old = failure,
            None => self.failures.push(failure),
        }
        self.failures.retain(|failure| failure.status != 0);
    }

    fn add(&mut self, spawn: Option<u64>, status: i32, message: String) {
        let is_first = self.failures.iter().all(|old| old.spawn != spawn);
        if is_first && !self.is_replaced(spawn) {
            self.failures.push(FailedExit {
                spawn,
                status,
                message,
            });
        }
    }
}

/// Only the low byte of a status survives `exit`, and `MPI_Abort(256)` must not look like success.
pub fn for_exit(status: i32) -> i32 {
    if status != 0 && status & 0xff == 0 {
        1
    } else {
        status
    }
}
