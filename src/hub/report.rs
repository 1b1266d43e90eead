//! Where the time went, as a summary and as a timeline for Perfetto.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::Hub;
use crate::job::NodeId;
use crate::message::Timeline;
use crate::settings::Path;
use crate::util::time::Time;

const FENCES_LISTED: usize = 10;
const SLOWEST_LISTED: usize = 3;

fn milliseconds(time: Time) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

/// The latest few of some named times, as `n3 at 5.0 ms, n1 at 4.2 ms`.
fn latest<T>(times: impl Iterator<Item = (Time, T)>, name: impl Fn(T) -> String) -> String {
    let mut times: Vec<_> = times.collect();
    times.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    let named = times
        .into_iter()
        .take(SLOWEST_LISTED)
        .map(|(time, who)| format!("{} at {}", name(who), milliseconds(time)));
    Some(named.collect::<Vec<_>>().join(", "))
        .filter(|list| !list.is_empty())
        .unwrap_or_else(|| "none".into())
}

impl Hub {
    fn timelines(&self) -> impl Iterator<Item = (NodeId, &Timeline)> {
        (0..)
            .map(NodeId)
            .zip(&self.members)
            .filter_map(|(node, member)| Some((node, member.timeline.as_ref()?)))
    }

    pub(super) fn report(&self) -> String {
        let ranks: u64 = self
            .world
            .iter()
            .map(|namespace| u64::from(namespace.layout.size()))
            .sum();
        let mut text = format!(
            "rollcall: report for {ranks} ranks on {} nodes, timed from the launch\n",
            self.members.len()
        );
        let mut line = |line: String| _ = writeln!(text, "{line}");

        let registered = (0..)
            .map(NodeId)
            .zip(&self.members)
            .filter_map(|(node, member)| Some((member.registered_at?, node)));
        line(format!(
            "launch: last nodes to call in: {}",
            latest(registered, |node| self.world.host(node))
        ));
        let joined = self.timelines().filter_map(|(node, timeline)| {
            let (rank, time) = timeline.last_join?;
            Some((time, self.world.served_by(node)?.process(rank)))
        });
        line(format!(
            "connect: last ranks to join: {}",
            latest(joined, |rank| self.world.describe(rank))
        ));

        for index in 0..FENCES_LISTED {
            let spans = || {
                self.timelines()
                    .filter_map(|(node, timeline)| Some((*timeline.fences.get(index)?, node)))
            };
            let (Some(((first, _), _)), Some(((last, _), slowest))) =
                (spans().min(), spans().max())
            else {
                break;
            };
            let end = spans().map(|((_, end), _)| end).max().unwrap_or(last);
            let [first, last, end] = [first, last, end].map(milliseconds);
            line(format!(
                "fence {}: from {first} to {end}; {} came last, at {last}",
                index + 1,
                self.world.host(slowest)
            ));
        }

        // Both ends may report a link. If they differ, one of them fell back.
        let mut links = BTreeMap::new();
        for (node, (peer, path, reconnects)) in self
            .timelines()
            .flat_map(|(node, timeline)| timeline.links.iter().map(move |link| (node, *link)))
        {
            let link = links
                .entry((node.min(peer), node.max(peer)))
                .or_insert((path, reconnects));
            *link = (link.0.min(path), link.1.max(reconnects));
        }
        let count = |wanted| links.values().filter(|(path, _)| *path == wanted).count();
        line(format!(
            "links: ucx={} tcp={} relay={}",
            count(Path::Ucx),
            count(Path::Tcp),
            count(Path::Relay)
        ));
        line(format!(
            "reconnects: {}",
            links
                .values()
                .map(|(_, reconnects)| u64::from(*reconnects))
                .sum::<u64>()
        ));
        for (time, _, warning) in self.warnings.iter().take(SLOWEST_LISTED) {
            line(format!("fallback at {}: {warning}", milliseconds(*time)));
        }
        match self.members.len() - self.timelines().count() {
            0 => {}
            silent => line(format!("not counted: {silent} nodes that did not finish")),
        }
        text
    }

    /// The timeline in Chrome's trace event format, with a row for each node.
    pub fn trace(&self) -> String {
        let mut events = Vec::new();
        for (node, member) in (0..).zip(&self.members) {
            events.push(json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": node + 1, "args": {"name": self.world.host(NodeId(node))}}));
            let mut span = |name: &str, start: Time, end: Time, details: Value| {
                let (start, length) = (
                    start.as_secs_f64() * 1e6,
                    end.saturating_sub(start).as_secs_f64() * 1e6,
                );
                events.push(json!({"ph": "X", "name": name, "pid": 1, "tid": node + 1, "ts": start, "dur": length, "args": details}));
            };
            let Some(registered) = member.registered_at else {
                continue;
            };
            let Timeline {
                last_join,
                fences,
                links,
            } = member.timeline.clone().unwrap_or_default();
            let links = links.iter().map(|(peer, path, reconnects)| json!({"to": self.world.host(*peer), "path": path.to_string(), "reconnects": reconnects}));
            span(
                "launch",
                Time::ZERO,
                registered,
                json!({"links": links.collect::<Vec<_>>()}),
            );
            // Spans of one row must not overlap, and the first fence may begin before the last join.
            let mut free = registered;
            if let Some((rank, joined)) = last_join {
                span("connect", registered, joined, json!({"last rank": rank}));
                free = free.max(joined);
            }
            for (number, (start, end)) in (1..).zip(fences) {
                span(&format!("fence {number}"), start.max(free), end, json!({}));
                free = free.max(end);
            }
        }
        for (time, node, warning) in &self.warnings {
            events.push(json!({"ph": "i", "s": "t", "name": warning, "pid": 1, "tid": node.0 + 1, "ts": time.as_secs_f64() * 1e6}));
        }
        json!({"traceEvents": events, "displayTimeUnit": "ms"}).to_string()
    }
}
