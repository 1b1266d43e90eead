//! The core reads no clock: each call is given the time, and it says when the next call is due.

use std::collections::BTreeSet;
use std::time::Duration;

/// Time since the state machine was made.
pub type Time = Duration;

/// Wake-ups, each with a key that says what it is for.
///
/// A timer takes memory until it is due. Cancel those whose time a job can choose.
#[derive(Debug)]
pub struct Timers<K>(BTreeSet<(Time, K)>);

impl<K: Ord> Default for Timers<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord> Timers<K> {
    /// Asks for `key` to come due at `time`. Asking twice for the same is like asking once.
    pub fn set(&mut self, time: Time, key: K) {
        self.0.insert((time, key));
    }

    /// Takes back a [`Self::set`] with the same arguments, unless it has come due.
    pub fn cancel(&mut self, time: Time, key: K) {
        self.0.remove(&(time, key));
    }

    /// The earliest wake-up.
    pub fn next(&self) -> Option<Time> {
        self.0.first().map(|(time, _)| *time)
    }

    /// Takes one key whose time has come.
    pub fn due(&mut self, now: Time) -> Option<K> {
        if self.next()? > now {
            return None;
        }
        self.0.pop_first().map(|(_, key)| key)
    }
}

/// The earliest of some optional times.
pub fn earliest(times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
    times.into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_come_due_in_order_unless_cancelled() {
        let mut timers = Timers::default();
        for (seconds, key) in [(3, 'c'), (1, 'a'), (2, 'b'), (9, 'd')] {
            timers.set(Time::from_secs(seconds), key);
        }
        timers.cancel(Time::from_secs(2), 'b');
        let due: String = std::iter::from_fn(|| timers.due(Time::from_secs(3))).collect();
        assert_eq!(due, "ac");
        assert_eq!(timers.next(), Some(Time::from_secs(9)));
    }
}
