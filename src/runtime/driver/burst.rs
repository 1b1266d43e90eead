//! When a program sends one rank many small messages in a row, a system call for each is most of their
//! cost. So after the first few they are held for a moment, and leave together.

use std::time::{Duration, Instant};

/// The first so many leave one by one, so that a request and its reply are never delayed.
const SENT_SINGLY: u32 = 8;
/// A longer pause between two sends ends a burst.
const MAX_PAUSE: Duration = Duration::from_micros(50);
const MAX_HELD_BYTES: usize = 256 << 10;
/// The next send lets go of what has been held this long. If none comes, the background thread does
/// so after twice that.
pub const HOLD: Duration = Duration::from_micros(100);

/// What becomes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It leaves, with any that were held.
    Send,
    /// It is the first to be held.
    StartHolding,
    /// It joins those that are held.
    KeepHolding,
}

/// The sends to one rank since the program last did anything else.
#[derive(Debug)]
pub struct Burst {
    rank: u32,
    count: u32,
    last_send: Instant,
    /// `None` while nothing is held.
    held_since: Option<Instant>,
    held_bytes: usize,
}

impl Burst {
    /// The burst that a send to `rank` belongs to: `previous` if it continues that, or else a new one.
    pub fn for_send(previous: Option<Self>, rank: u32, now: Instant) -> Self {
        match previous {
            Some(burst) if burst.rank == rank && now - burst.last_send <= MAX_PAUSE => burst,
            _ => Self {
                rank,
                count: 0,
                last_send: now,
                held_since: None,
                held_bytes: 0,
            },
        }
    }

    /// Counts a send.
    pub fn add(&mut self, bytes: usize, now: Instant) -> Decision {
        self.count = self.count.saturating_add(1);
        self.last_send = now;
        self.held_bytes = self.held_bytes.saturating_add(bytes);
        let is_overdue = self.held_since.is_some_and(|since| now - since >= HOLD);
        if self.count <= SENT_SINGLY || is_overdue || self.held_bytes >= MAX_HELD_BYTES {
            self.held_since = None;
            self.held_bytes = 0;
            Decision::Send
        } else if self.held_since.is_none() {
            self.held_since = Some(now);
            Decision::StartHolding
        } else {
            Decision::KeepHolding
        }
    }

    /// The time that a send spent in the kernel is no pause of the program's.
    pub fn mark_sent(&mut self, now: Instant) {
        self.last_send = now;
    }

    /// Whether any of its messages have yet to leave.
    pub fn is_holding(&self) -> bool {
        self.held_since.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::*;
    use super::*;

    /// What becomes of these sends once a burst has begun. Each is a rank, a size, and the
    /// microseconds since the one before.
    fn decisions(sends: &[(u32, usize, u64)]) -> Vec<Decision> {
        let (mut previous, mut now) = (None, Instant::now());
        let mut send = |(rank, bytes, pause)| {
            now += Duration::from_micros(pause);
            let burst = Burst::for_send(previous.take(), rank, now);
            previous.insert(burst).add(bytes, now)
        };
        for _ in 0..SENT_SINGLY {
            assert_eq!(send((0, 8, 1)), Send);
        }
        sends.iter().copied().map(send).collect()
    }

    #[test]
    fn messages_are_held_only_briefly_and_only_up_to_a_size() {
        assert_eq!(
            decisions(&[(0, 8, 40); 5]),
            [StartHolding, KeepHolding, KeepHolding, Send, StartHolding]
        );
        assert_eq!(
            decisions(&[(0, MAX_HELD_BYTES / 2, 1); 3]),
            [StartHolding, Send, StartHolding]
        );
        assert_eq!(decisions(&[(0, MAX_HELD_BYTES, 1)]), [Send]);
    }

    #[test]
    fn a_pause_or_another_rank_ends_a_burst() {
        assert_eq!(
            decisions(&[(0, 8, 1), (0, 8, 51), (0, 8, 1)]),
            [StartHolding, Send, Send]
        );
        assert_eq!(
            decisions(&[(0, 8, 1), (1, 8, 1), (0, 8, 1)]),
            [StartHolding, Send, Send]
        );
    }
}
