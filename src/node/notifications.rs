//! Events: who has subscribed to what, and the latest ones, for ranks that subscribe late.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Node;
use crate::client::call::Notification;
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
    /// Each with the ranks that have had it.
    kept: VecDeque<(Notification, BTreeSet<Process>)>,
}

impl Subscriber {
    fn wants(&self, notification: &Notification) -> bool {
        let subscribed = self.codes.contains(&Some(notification.code))
            || (notification.by_default && self.codes.contains(&None));
        subscribed
            && notification
                .audience
                .as_ref()
                .is_none_or(|audience| audience.contains(self.rank))
    }
}

impl Notifications {
    pub fn subscribe(&mut self, client: u64, rank: Process, codes: Vec<i32>) -> Result<()> {
        let subscriber = self.subscribers.entry(client).or_insert(Subscriber {
            rank,
            codes: BTreeSet::new(),
        });
        limits::check(
            "event codes",
            subscriber.codes.len() + codes.len(),
            limits::PENDING,
        )?;
        subscriber.codes.extend(
            codes
                .is_empty()
                .then_some(None)
                .into_iter()
                .chain(codes.into_iter().map(Some)),
        );
        Ok(())
    }

    pub fn unsubscribe(&mut self, client: u64, codes: &[Option<i32>]) {
        if let Some(subscriber) = self.subscribers.get_mut(&client) {
            codes
                .iter()
                .for_each(|code| _ = subscriber.codes.remove(code));
        }
    }

    pub fn forget(&mut self, client: u64) {
        self.subscribers.remove(&client);
    }
}

impl Node {
    pub(super) fn notify(&mut self, notification: Notification) {
        // The library of the rank that raised it has called that rank's handlers itself.
        let (namespace, source) = &notification.source;
        let mut heard = BTreeSet::from_iter(
            (*namespace == self.here.namespace.name).then(|| self.process(*source)),
        );
        for (client, subscriber) in &self.notifications.subscribers {
            if subscriber.wants(&notification) && heard.insert(subscriber.rank) {
                self.clients.send_notice(*client, &notification);
            }
        }
        let size: usize = notification
            .details
            .iter()
            .map(|entry| 64 + entry.key.len() + entry.value.len())
            .sum();
        if size <= LARGEST_KEPT
            && !notification
                .details
                .iter()
                .any(|entry| entry.key == "pmix.evnocache")
        {
            if self.notifications.kept.len() == MOST_KEPT {
                self.notifications.kept.pop_front();
            }
            self.notifications.kept.push_back((notification, heard));
        }
    }

    pub(super) fn catch_up(&mut self, client: u64) {
        let Some(subscriber) = self.notifications.subscribers.get(&client) else {
            return;
        };
        for (notification, heard) in &mut self.notifications.kept {
            if subscriber.wants(notification) && heard.insert(subscriber.rank) {
                self.clients.send_notice(client, notification);
            }
        }
    }
}
