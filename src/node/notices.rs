//! Events: who has subscribed to what, and the latest ones, for ranks that subscribe late.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Node;
use crate::job::call::Notice;
use crate::job::error::Result;
use crate::job::{Process, limits};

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
pub struct Notices {
    subscribers: BTreeMap<u64, Subscriber>,
    /// Each with the ranks that have had it.
    kept: VecDeque<(Notice, BTreeSet<Process>)>,
}

impl Subscriber {
    fn wants(&self, notice: &Notice) -> bool {
        let subscribed = self.codes.contains(&Some(notice.code)) || (notice.by_default && self.codes.contains(&None));
        subscribed && notice.audience.as_ref().is_none_or(|audience| audience.contains(self.rank))
    }
}

impl Notices {
    pub fn subscribe(&mut self, client: u64, rank: Process, codes: Vec<i32>) -> Result<()> {
        let subscriber = self.subscribers.entry(client).or_insert(Subscriber { rank, codes: BTreeSet::new() });
        limits::check("event codes", subscriber.codes.len() + codes.len(), limits::PENDING)?;
        subscriber.codes.extend(codes.is_empty().then_some(None).into_iter().chain(codes.into_iter().map(Some)));
        Ok(())
    }

    pub fn unsubscribe(&mut self, client: u64, codes: &[Option<i32>]) {
        if let Some(subscriber) = self.subscribers.get_mut(&client) {
            codes.iter().for_each(|code| _ = subscriber.codes.remove(code));
        }
    }

    pub fn forget(&mut self, client: u64) {
        self.subscribers.remove(&client);
    }
}

impl Node {
    pub(super) fn notify(&mut self, notice: Notice) {
        // The library of the rank that raised it has called that rank's handlers itself.
        let (namespace, source) = &notice.source;
        let mut heard = BTreeSet::from_iter((*namespace == self.here.namespace.name).then(|| self.process(*source)));
        for (client, subscriber) in &self.notices.subscribers {
            if subscriber.wants(&notice) && heard.insert(subscriber.rank) {
                self.clients.send_notice(*client, &notice);
            }
        }
        let size: usize = notice.details.iter().map(|entry| 64 + entry.key.len() + entry.value.len()).sum();
        if size <= LARGEST_KEPT && !notice.details.iter().any(|entry| entry.key == "pmix.evnocache") {
            if self.notices.kept.len() == MOST_KEPT {
                self.notices.kept.pop_front();
            }
            self.notices.kept.push_back((notice, heard));
        }
    }

    pub(super) fn catch_up(&mut self, client: u64) {
        let Some(subscriber) = self.notices.subscribers.get(&client) else { return };
        for (notice, heard) in &mut self.notices.kept {
            if subscriber.wants(notice) && heard.insert(subscriber.rank) {
                self.clients.send_notice(client, notice);
            }
        }
    }
}
