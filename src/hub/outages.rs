//! Nodes that the hub cannot reach while a scheduler watches over them.
//!
//! Their ranks may be computing in good health, so such a node is given up only once ranks elsewhere
//! have waited for it for the whole timeout.

use std::collections::BTreeMap;
use std::time::Duration;

use super::waits::SlowWaits;
use crate::job::NodeId;
use crate::link::Outage;
use crate::settings::{OnFailure, Settings};
use crate::util::time::{Time, earliest};

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Outages {
    /// When each outage was announced.
    since: BTreeMap<NodeId, Time>,
    review_at: Option<Time>,
}

impl Outages {
    pub fn begin(&mut self, node: NodeId, now: Time) {
        self.since.insert(node, now);
        self.review_at = Some(now);
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.review_at
    }

    /// The nodes to give up now, each with whether its port refuses calls. `outage` gives the state
    /// of a node's link.
    pub fn review<'a>(
        &mut self,
        outage: impl Fn(NodeId) -> Option<&'a Outage>,
        waits: &SlowWaits,
        settings: &Settings,
        now: Time,
    ) -> Vec<(NodeId, bool)> {
        let mut overdue = Vec::new();
        if self.review_at.is_none_or(|time| now < time) {
            return overdue;
        }
        self.since.retain(|node, _| outage(*node).is_some());
        // What a node reported before it fell silent may be long over.
        let is_reachable = |node: &NodeId| !self.since.contains_key(node);
        let waits = waits.iter().map(|(_, wait)| wait);
        let waits: Vec<_> = waits
            .filter(|wait| wait.entered.keys().any(is_reachable))
            .collect();
        for (&node, &since) in &self.since {
            let Some(outage) = outage(node) else {
                continue;
            };
            let needing = waits
                .iter()
                .filter(|wait| wait.nodes.binary_search(&node).is_ok());
            let needed_since = earliest(needing.map(|wait| Some(wait.since)));
            // Survivors wait inside MPI to be told of a death, where we cannot see it.
            let expects_news = settings.on_failure == OnFailure::Continue;
            let needed_since = earliest([needed_since, expects_news.then_some(since)]);
            if needed_since.is_some_and(|time| time + outage.patience(settings.timeout) <= now) {
                overdue.push((node, outage.is_refused));
            }
        }
        self.review_at = (!self.since.is_empty()).then_some(now + REVIEW_INTERVAL);
        overdue
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::waits::WaitId;
    use crate::job::participants::Participants;
    use crate::testing::{process, seconds};

    #[test]
    fn a_silent_node_is_given_up_only_after_a_rank_has_waited_for_it() {
        let silence = Outage {
            is_refused: false,
            attempts: String::new(),
        };
        let (mut outages, mut waits) = (Outages::default(), SlowWaits::default());
        outages.begin(NodeId(1), seconds(0));
        let mut review = |waits: &SlowWaits, time| {
            let settings = Settings::default();
            outages.review(|_| Some(&silence), waits, &settings, seconds(time))
        };
        assert_eq!(review(&waits, 1000), []);
        let (id, only) = (WaitId::Get(process(1)), |rank| {
            Participants::of([process(rank)])
        });
        waits.begin(id, only(1), vec![NodeId(1)], seconds(1000));
        waits.enter(id, NodeId(0), only(0));
        assert_eq!(review(&waits, 1299), []);
        assert_eq!(review(&waits, 1300), [(NodeId(1), false)]);
    }
}
