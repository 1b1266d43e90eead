//! When a program sends one rank many small messages in a row, a system call for each is most of their
//! cost. So after the first few they are held for a moment, and leave together.

use std::time::{Duration, Instant};

/// So many leave one by one, which keeps requests and replies prompt.
const PROMPT: u32 = 8;
/// A longer pause between two sends ends a burst.
const PAUSE: Duration = Duration::from_micros(50);
const MOST_BYTES: usize = 256 << 10;
/// The next send lets go of what has been held this long. If none comes, our thread does so after twice that.
pub const HOLD: Duration = Duration::from_micros(100);

/// What becomes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It leaves, with any that were held.
    Now,
    /// It is the first to be held.
    First,
    /// It joins those that are.
    Later,
}

/// The sends to one rank since the program last did anything else.
#[derive(Debug)]
pub struct Burst {
    rank: u32,
    count: u32,
    /// When the last send returned.
    pub last: Instant,
    /// Since when some are held, and their bytes.
    held: Option<(Instant, usize)>,
}

impl Burst {
    /// Counts a send, which continues `previous` or begins afresh.
    pub fn after(
        previous: Option<Self>,
        rank: u32,
        bytes: usize,
        now: Instant,
    ) -> (Self, Departure) {
        let previous = previous.filter(|burst| burst.rank == rank && now - burst.last <= PAUSE);
        let (count, before) = previous.map_or((1, None), |burst| {
            (burst.count.saturating_add(1), burst.held)
        });
        let held = Some(before.map_or((now, bytes), |(since, held)| {
            (since, held.saturating_add(bytes))
        }));
        let held = held
            .filter(|(since, bytes)| count > PROMPT && now - *since < HOLD && *bytes < MOST_BYTES);
        let departure = match (before, held) {
            (_, None) => Departure::Now,
            (None, _) => Departure::First,
            _ => Departure::Later,
        };
        (
            Self {
                rank,
                count,
                last: now,
                held,
            },
            departure,
        )
    }

    /// Whether any of its messages have yet to leave.
    pub fn is_holding(&self) -> bool {
        self.held.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::Departure::*;
    use super::*;

    /// What becomes of these sends, each a rank, bytes and microseconds since the last, after a prompt start.
    fn departures(sends: &[(u32, usize, u64)]) -> Vec<Departure> {
        let (mut burst, mut now) = (None, Instant::now());
        let all = [(0, 8, 1); PROMPT as usize]
            .iter()
            .chain(sends)
            .map(|(rank, bytes, pause)| {
                now += Duration::from_micros(*pause);
                let (next, departure) = Burst::after(burst.take(), *rank, *bytes, now);
                burst = Some(next);
                departure
            });
        let mut all: Vec<_> = all.collect();
        assert!(
            all.drain(..PROMPT as usize)
                .all(|departure| departure == Now)
        );
        all
    }

    #[test]
    fn messages_are_held_only_briefly_and_only_up_to_a_size() {
        assert_eq!(
            departures(&[(0, 8, 40); 5]),
            [First, Later, Later, Now, First]
        );
        assert_eq!(
            departures(&[(0, MOST_BYTES / 2, 1); 3]),
            [First, Now, First]
        );
        assert_eq!(departures(&[(0, MOST_BYTES, 1)]), [Now]);
    }

    #[test]
    fn a_pause_or_another_rank_ends_a_burst() {
        assert_eq!(
            departures(&[(0, 8, 1), (0, 8, 51), (0, 8, 1)]),
            [First, Now, Now]
        );
        assert_eq!(
            departures(&[(0, 8, 1), (1, 8, 1), (0, 8, 1)]),
            [First, Now, Now]
        );
    }
}
