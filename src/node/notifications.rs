//! PMIx events: who has subscribed to what, and the latest ones, for ranks that subscribe late.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::client::call::{KeyValue, Notification, RequestId};
use crate::error::Result;
use crate::job::Process;
use crate::limits;

const MOST_KEPT: usize = 64;
/// A larger event reaches only those who have already subscribed.
const LARGEST_KEPT: usize = 64 << 10;

#[derive(Debug)]
struct Subscriber {
    rank: Process,
    /// `None` stands for any code.
    codes: BTreeSet<Option<i32>>,
}

#[derive(Debug, Default)]
pub struct Notifications {
    subscribers: BTreeMap<u64, Subscriber>,
    /// Subscriptions whose replies have not reached their clients yet.
    unanswered: BTreeSet<RequestId>,
    /// Each with the ranks that have had it.
    kept: VecDeque<(Notification, BTreeSet<Process>)>,
}

impl Subscriber {
    fn wants(&self, notification: &Notification) -> bool {
        let by_code = self.codes.contains(&Some(notification.code));
        let by_default = notification.by_default && self.codes.contains(&None);
        let audience = notification.audience.as_ref();
        (by_code || by_default) && audience.is_none_or(|audience| audience.contains(self.rank))
    }
}

impl Notifications {
    /// No codes stand for any code.
    pub fn subscribe(&mut self, request: RequestId, rank: Process, codes: Vec<i32>) -> Result<()> {
        let subscriber = self
            .subscribers
            .entry(request.client)
            .or_insert(Subscriber {
                rank,
                codes: BTreeSet::new(),
            });
        let count = subscriber.codes.len() + codes.len();
        limits::check("event codes", count, limits::PENDING)?;
        if codes.is_empty() {
            subscriber.codes.insert(None);
        }
        subscriber.codes.extend(codes.into_iter().map(Some));
        self.unanswered.insert(request);
        Ok(())
    }

    pub fn unsubscribe(&mut self, client: u64, codes: &[Option<i32>]) {
        if let Some(subscriber) = self.subscribers.get_mut(&client) {
            for code in codes {
                subscriber.codes.remove(code);
            }
        }
    }

    pub fn forget(&mut self, client: u64) {
        self.subscribers.remove(&client);
    }

    /// Returns the clients that are to have an event now, one for each rank. `source` is left out,
    /// since its own library has called its handlers.
    pub fn publish(
        &mut self,
        notification: &Notification,
        source: Option<Process>,
        may_keep: bool,
    ) -> Vec<u64> {
        let mut notified = BTreeSet::from_iter(source);
        let mut clients = Vec::new();
        for (client, subscriber) in &self.subscribers {
            if subscriber.wants(notification) && notified.insert(subscriber.rank) {
                clients.push(*client);
            }
        }
        let weight = |entry: &KeyValue| size_of::<KeyValue>() + entry.key.len() + entry.value.len();
        let size: usize = notification.details.iter().map(weight).sum();
        if may_keep && size <= LARGEST_KEPT {
            if self.kept.len() == MOST_KEPT {
                self.kept.pop_front();
            }
            self.kept.push_back((notification.clone(), notified));
        }
        clients
    }

    /// If this request was a subscription, the kept events that its rank has not had yet.
    pub fn take_missed(&mut self, request: RequestId) -> Vec<Notification> {
        let mut missed = Vec::new();
        if self.unanswered.remove(&request)
            && let Some(subscriber) = self.subscribers.get(&request.client)
        {
            for (notification, notified) in &mut self.kept {
                if subscriber.wants(notification) && notified.insert(subscriber.rank) {
                    missed.push(notification.clone());
                }
            }
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Rank;
    use crate::testing::{process, request};

    fn event(code: i32) -> Notification {
        Notification {
            code,
            source: ("job".into(), Rank(0)),
            audience: None,
            by_default: false,
            details: Vec::new(),
        }
    }

    #[test]
    fn an_event_reaches_each_subscribed_rank_once_but_not_its_source() {
        let mut all = Notifications::default();
        for (client, rank, code) in [(1, 0, 7), (2, 1, 7), (3, 1, 7), (4, 2, 8)] {
            all.subscribe(request(client, 0), process(rank), vec![code])
                .unwrap();
        }
        assert_eq!(all.publish(&event(7), Some(process(0)), true), [2]);
    }

    #[test]
    fn a_late_subscriber_gets_only_the_kept_events_and_only_once() {
        let mut all = Notifications::default();
        all.publish(&event(7), None, true);
        all.publish(&event(8), None, false);
        for (tag, expected) in [(0, vec![event(7)]), (1, vec![])] {
            all.subscribe(request(1, tag), process(1), vec![7, 8])
                .unwrap();
            assert_eq!(all.take_missed(request(1, tag)), expected);
        }
    }
}
