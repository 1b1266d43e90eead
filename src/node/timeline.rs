//! Records when things happened on this node, if the hub wants that for a report or a trace.

use crate::job::{NodeId, Rank};
use crate::message::Timeline;
use crate::settings::Path;
use crate::util::time::Time;

/// How many fences a timeline shows. Start-up is over long before.
const MOST_FENCES: usize = 64;

#[derive(Debug, Default)]
pub struct Recorder {
    /// The hub's clock less ours. `None` unless the hub is observing.
    offset: Option<Time>,
    /// In our own time until it is taken.
    timeline: Timeline,
}

impl Recorder {
    pub fn start(&mut self, hub_time: Time, now: Time) {
        self.offset = Some(hub_time.saturating_sub(now));
    }

    pub fn record_join(&mut self, rank: Rank, now: Time) {
        if self.timeline.fences.is_empty() {
            self.timeline.last_join = Some((rank, now));
        }
    }

    pub fn record_fence(&mut self, since: Time, now: Time) {
        if self.offset.is_some() && self.timeline.fences.len() < MOST_FENCES {
            self.timeline.fences.push((since, now));
        }
    }

    /// The whole timeline, in the hub's time.
    pub fn take(&mut self, links: impl Iterator<Item = (NodeId, Path, u32)>) -> Option<Timeline> {
        let offset = self.offset.take()?;
        let mut timeline = std::mem::take(&mut self.timeline);
        if let Some((_, time)) = &mut timeline.last_join {
            *time = time.saturating_add(offset);
        }
        for (start, end) in &mut timeline.fences {
            *start = start.saturating_add(offset);
            *end = end.saturating_add(offset);
        }
        timeline.links = links.collect();
        Some(timeline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seconds;

    #[test]
    fn times_are_the_hubs_and_a_join_after_the_first_fence_is_no_start_up() {
        let mut recorder = Recorder::default();
        recorder.record_join(Rank(3), seconds(1));
        recorder.start(seconds(12), seconds(2));
        recorder.record_fence(seconds(3), seconds(4));
        recorder.record_join(Rank(4), seconds(5));
        let timeline = recorder.take(std::iter::empty()).unwrap();
        assert_eq!(timeline.last_join, Some((Rank(3), seconds(11))));
        assert_eq!(timeline.fences, [(seconds(13), seconds(14))]);
    }
}
