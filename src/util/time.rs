//! The core reads no clock: it is told the time, and says when it next needs to be.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// Time since the state machine was made.
pub type Time = Duration;

/// Wake-ups that cannot be cancelled: whoever is woken checks whether anything is due.
#[derive(Debug)]
pub struct Timers<K>(BinaryHeap<Reverse<(Time, K)>>);

impl<K: Ord> Default for Timers<K> {
    fn default() -> Self {
        Self(BinaryHeap::new())
    }
}

impl<K: Ord> Timers<K> {
    /// Asks for `key` to come due at `time`.
    pub fn set(&mut self, time: Time, key: K) {
        self.0.push(Reverse((time, key)));
    }

    /// The earliest wake-up.
    pub fn next(&self) -> Option<Time> {
        self.0.peek().map(|Reverse((time, _))| *time)
    }

    /// Takes one key whose time has come.
    pub fn due(&mut self, now: Time) -> Option<K> {
        if self.next()? > now {
            return None;
        }
        self.0.pop().map(|Reverse((_, key))| key)
    }
}

/// The earliest of some optional times.
pub fn earliest(times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
    times.into_iter().flatten().min()
}
