//! Joins that cannot be answered at once, and the moment when a spawn's ranks count as started.
//!
//! A join waits for the hub's welcome, and briefly for the launcher to say where the other ranks are
//! bound. One that claims a rank which has joined already waits for the runtime to say whose it is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::client::call::RequestId;
use crate::job::Rank;
use crate::link::ConnectionId;
use crate::message::Readiness;
use crate::util::time::{Time, earliest};

/// How long a join waits to learn where the rank's neighbours run.
const STARTS_LIMIT: Duration = Duration::from_secs(1);
/// A spawned program that neither joins nor exits for this long has started.
const RUNNING_LIMIT: Duration = Duration::from_millis(500);

/// A question about a rank's processes, which only the runtime can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inquiry {
    /// A PMI client has joined as this rank. Does it run in a container?
    Container(Rank),
    /// Who is the [`Newcomer`] that wants to join as a rank which has joined already?
    SecondJoin {
        /// The rank.
        rank: Rank,
        /// The client that has joined.
        first: ConnectionId,
        /// The newcomer. On a PMI descriptor it is the same client.
        second: ConnectionId,
    },
}

/// Answers [`Inquiry::SecondJoin`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Newcomer {
    /// The process that joined first, or its successor, as far as anybody can see.
    Rank,
    /// A worker of a Python process pool.
    PoolWorker,
    /// Another program, with this name.
    Program(String),
}

#[derive(Debug, Default)]
pub struct Joins {
    is_welcomed: bool,
    /// Ranks whose start the launcher has promised to announce, and has not yet.
    unstarted: BTreeSet<Rank>,
    /// Ranks that have neither joined nor exited.
    absent: BTreeSet<Rank>,
    held: Vec<RequestId>,
    release_at: Option<Time>,
    /// What the hub wants to know of a spawn, until it has been told.
    readiness: Option<Readiness>,
    last_start: Time,
    can_inquire: bool,
    inquiries: VecDeque<Inquiry>,
    disputed: BTreeMap<u64, (RequestId, Rank)>,
}

impl Joins {
    pub fn new(can_inquire: bool) -> Self {
        Self {
            can_inquire,
            ..Self::default()
        }
    }

    pub fn expect(&mut self, ranks: impl Iterator<Item = Rank>) {
        self.absent = ranks.collect();
    }

    pub fn await_starts(&mut self) {
        self.unstarted = self.absent.clone();
    }

    pub fn handle_welcome(&mut self, readiness: Option<Readiness>, now: Time) {
        self.is_welcomed = true;
        self.readiness = readiness;
        self.last_start = now;
    }

    pub fn handle_start(&mut self, rank: Rank, now: Time) {
        self.unstarted.remove(&rank);
        self.last_start = now;
    }

    pub fn handle_exit(&mut self, rank: Rank) {
        self.unstarted.remove(&rank);
        self.absent.remove(&rank);
    }

    pub fn hold(&mut self, request: RequestId, rank: Rank, now: Time) {
        self.absent.remove(&rank);
        self.held.push(request);
        self.release_at.get_or_insert(now + STARTS_LIMIT);
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The joins that may be answered now.
    pub fn poll_released(&mut self, now: Time) -> Option<Vec<RequestId>> {
        let release_at = self.release_at.filter(|_| self.is_welcomed)?;
        if !self.unstarted.is_empty() && now < release_at {
            return None;
        }
        self.unstarted.clear();
        Some(self.take_held())
    }

    pub fn take_held(&mut self) -> Vec<RequestId> {
        self.release_at = None;
        std::mem::take(&mut self.held)
    }

    /// True once, when the hub should learn that a spawn's ranks have started.
    pub fn poll_started(&mut self, now: Time) -> bool {
        let has_run = self.running_at().is_some_and(|time| time <= now);
        let is_ready = self.absent.is_empty() || has_run;
        self.readiness.take_if(|_| is_ready).is_some()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let release_at = self.release_at.filter(|_| self.is_welcomed);
        earliest([release_at, self.running_at()])
    }

    pub fn can_inquire(&self) -> bool {
        self.can_inquire
    }

    pub fn inquire_about_container(&mut self, rank: Rank) {
        if self.can_inquire {
            self.inquiries.push_back(Inquiry::Container(rank));
        }
    }

    /// Sets a join aside until the runtime has said whose it is. Returns false if that client has
    /// one set aside already.
    pub fn dispute(&mut self, request: RequestId, rank: Rank, first: u64) -> bool {
        if self.disputed.contains_key(&request.client) {
            return false;
        }
        self.disputed.insert(request.client, (request, rank));
        self.inquiries.push_back(Inquiry::SecondJoin {
            rank,
            first: ConnectionId(first),
            second: ConnectionId(request.client),
        });
        true
    }

    pub fn take_disputed(&mut self, client: u64) -> Option<(RequestId, Rank)> {
        self.disputed.remove(&client)
    }

    pub fn poll_inquiry(&mut self) -> Option<Inquiry> {
        self.inquiries.pop_front()
    }

    fn running_at(&self) -> Option<Time> {
        let counts = self.readiness == Some(Readiness::Running) && self.unstarted.is_empty();
        counts.then_some(self.last_start + RUNNING_LIMIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{request, seconds};

    fn two_ranks() -> Joins {
        let mut joins = Joins::new(false);
        joins.expect([Rank(0), Rank(1)].into_iter());
        joins.await_starts();
        joins.handle_start(Rank(0), seconds(0));
        joins.hold(request(1, 0), Rank(0), seconds(0));
        joins
    }

    #[test]
    fn a_join_waits_for_the_hub_without_limit_but_for_its_neighbours_only_briefly() {
        let mut joins = two_ranks();
        assert_eq!(joins.poll_released(seconds(100)), None);
        let mut joins = two_ranks();
        joins.handle_welcome(None, seconds(0));
        assert_eq!(joins.poll_released(seconds(0)), None);
        assert_eq!(joins.poll_released(STARTS_LIMIT), Some(vec![request(1, 0)]));
    }

    #[test]
    fn only_children_that_need_not_join_start_by_running() {
        for (readiness, expected) in [(Readiness::Running, true), (Readiness::Joined, false)] {
            let mut joins = two_ranks();
            joins.handle_welcome(Some(readiness), seconds(0));
            assert!(!joins.poll_started(seconds(5)));
            joins.handle_start(Rank(1), seconds(5));
            assert!(!joins.poll_started(seconds(5)));
            assert_eq!(joins.poll_started(seconds(6)), expected);
            joins.handle_exit(Rank(1));
            assert_eq!(joins.poll_started(seconds(7)), !expected);
        }
    }
}
