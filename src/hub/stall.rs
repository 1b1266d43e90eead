//! One message when start-up stalls: who is missing, where, and what we know of each.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Hub;
use crate::fence::FenceName;
use crate::job::participants::Participants;
use crate::job::{NodeId, Rank};
use crate::message::ToNode;
use crate::store::SLOW;
use crate::util::text::ranges;
use crate::util::time::{Time, Timers};

/// How long nodes get to say which of their ranks have joined.
const SURVEY: Duration = Duration::from_millis(500);
const MOST_LISTED: usize = 16;

#[derive(Debug, Default)]
pub struct Stall {
    timers: Timers<FenceName>,
    /// The wait that is being looked into, and until when.
    surveying: Option<(FenceName, Time)>,
    joined: BTreeMap<NodeId, Participants>,
    reported: bool,
}

impl Stall {
    /// Only a first fence can be part of start-up.
    pub fn watch(&mut self, name: FenceName, limit: Duration, now: Time) {
        if name.generation == 0 && !self.reported {
            self.timers.set(now + limit.saturating_sub(SLOW), name);
        }
    }

    pub fn record_survey(&mut self, node: NodeId, joined: Participants) {
        self.joined.insert(node, joined);
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.surveying
            .map(|(_, until)| until)
            .or(self.timers.next())
    }
}

impl Hub {
    pub(super) fn tend_stall(&mut self, now: Time) {
        if let Some((name, _)) = self.stall.surveying.take_if(|(_, until)| *until <= now)
            && let Some(message) = self.describe_stall(name)
        {
            self.say("stall", &message);
            self.stall = Stall {
                reported: true,
                ..Stall::default()
            };
        }
        while self.stall.surveying.is_none()
            && let Some(name) = self.stall.timers.due(now)
        {
            if let Some(Ok(nodes)) = self
                .verdicts
                .waits
                .get(&name)
                .map(|wait| wait.participants.nodes(&self.world))
            {
                self.stall.joined.clear();
                self.stall.surveying = Some((name, now + SURVEY));
                self.broadcast(&ToNode::Survey, nodes.into_iter().flatten(), now);
            }
        }
    }

    fn describe_stall(&self, name: FenceName) -> Option<String> {
        let wait = self.verdicts.waits.get(&name)?;
        let entered = Participants::new(
            wait.entered
                .values()
                .flat_map(|ranks| ranks.ranges().iter().cloned()),
        );
        let mut missing: BTreeMap<(NodeId, &str), Vec<Rank>> = BTreeMap::new();
        let mut is_start_up = wait.is_start_up;
        for rank in wait
            .participants
            .iter()
            .filter(|rank| !entered.contains(*rank))
        {
            let node = self.world.node_of(rank)?;
            let joined = self
                .stall
                .joined
                .get(&node)
                .map(|joined| joined.contains(rank));
            is_start_up |= joined != Some(true);
            let state = match joined {
                _ if self.verdicts.gone.contains_key(&rank) => "gone",
                _ if self.members[node.0 as usize].registered_at.is_none() => {
                    "the node has not called in"
                }
                None => "the node does not answer",
                Some(false) => "running, but not yet in MPI_Init",
                Some(true) => "joined, but not yet as far as the others",
            };
            missing.entry((node, state)).or_default().push(rank.rank);
        }
        let group = |((node, state), ranks): (&(NodeId, &str), &Vec<Rank>)| {
            let plural = if ranks.len() == 1 { "" } else { "s" };
            format!(
                "rank{plural} {} on {} ({state})",
                ranges(ranks.iter().map(|rank| rank.0)),
                self.world.host(*node)
            )
        };
        let mut list: Vec<_> = missing.iter().take(MOST_LISTED).map(group).collect();
        let more: usize = missing.values().skip(MOST_LISTED).map(Vec::len).sum();
        list.extend((more > 0).then(|| format!("{more} more ranks")));
        let list = if list.is_empty() {
            "the network, since every rank has arrived".into()
        } else {
            list.join(", ")
        };
        let (seconds, waiting) = (
            self.settings.stall_notice.as_secs_f64(),
            entered.iter().count(),
        );
        let subject = if waiting == 1 {
            "1 rank is".into()
        } else {
            format!("{waiting} ranks are")
        };
        is_start_up.then(|| {
            format!("start-up has stalled for {seconds} s; {subject} still waiting for {list}")
        })
    }
}
