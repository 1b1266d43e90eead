//! Where the time went, as a summary and as a timeline for Perfetto.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::job::NodeId;
use crate::job::world::World;
use crate::message::Timeline;
use crate::settings::Path;
use crate::util::text::one_line;
use crate::util::time::Time;

const FENCES_LISTED: usize = 10;
const SLOWEST_LISTED: usize = 3;
const WARNINGS_PER_NODE: usize = 4;

#[derive(Debug, Default)]
pub struct Report {
    registrations: BTreeMap<NodeId, Time>,
    timelines: BTreeMap<NodeId, Timeline>,
    warnings: Vec<(Time, NodeId, String)>,
}

impl Report {
    pub fn record_registration(&mut self, node: NodeId, now: Time) {
        self.registrations.insert(node, now);
    }

    pub fn record_timeline(&mut self, node: NodeId, timeline: Timeline) {
        self.timelines.insert(node, timeline);
    }

    pub fn record_warning(&mut self, node: NodeId, text: &str, now: Time) {
        if self.warnings.len() < self.registrations.len() * WARNINGS_PER_NODE {
            self.warnings.push((now, node, one_line(text)));
        }
    }

    /// What `report=yes` prints.
    pub fn summary(&self, world: &World) -> String {
        let sizes = world.iter().map(|namespace| namespace.layout.size());
        let ranks: u64 = sizes.map(u64::from).sum();
        let nodes = world.node_count() as usize;
        let mut lines = vec![
            format!("rollcall: report for {ranks} ranks on {nodes} nodes, timed from the launch"),
            self.launch_line(world),
            self.connect_line(world),
        ];
        lines.extend((0..FENCES_LISTED).map_while(|index| self.fence_line(index, world)));
        lines.extend(self.link_lines());
        for (time, _, warning) in self.warnings.iter().take(SLOWEST_LISTED) {
            lines.push(format!("fallback at {}: {warning}", milliseconds(*time)));
        }
        let silent = nodes - self.timelines.len();
        if silent > 0 {
            lines.push(format!("not counted: {silent} nodes that did not finish"));
        }
        lines.join("\n") + "\n"
    }

    /// The timeline in Chrome's trace event format, with a row for each node.
    pub fn trace(&self, world: &World) -> String {
        let mut events = Vec::new();
        for node in (0..world.node_count()).map(NodeId) {
            let name = json!({"name": world.host(node)});
            events.push(
                json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": row(node), "args": name}),
            );
            events.extend(self.spans(node, world));
        }
        for (time, node, warning) in &self.warnings {
            let (row, time) = (row(*node), microseconds(*time));
            events.push(
                json!({"ph": "i", "s": "t", "name": warning, "pid": 1, "tid": row, "ts": time}),
            );
        }
        json!({"traceEvents": events, "displayTimeUnit": "ms"}).to_string()
    }

    fn launch_line(&self, world: &World) -> String {
        let times = self.registrations.iter();
        let times = times.map(|(node, time)| (*time, *node)).collect();
        let last = latest(times, |node| world.host(node));
        format!("launch: last nodes to call in: {last}")
    }

    fn connect_line(&self, world: &World) -> String {
        let mut times = Vec::new();
        for (node, timeline) in &self.timelines {
            if let Some((rank, time)) = timeline.last_join
                && let Some(namespace) = world.served_by(*node)
            {
                times.push((time, namespace.process(rank)));
            }
        }
        let last = latest(times, |rank| world.describe(rank));
        format!("connect: last ranks to join: {last}")
    }

    /// `None` if no node had so many fences.
    fn fence_line(&self, index: usize, world: &World) -> Option<String> {
        let (mut entries, mut end) = (Vec::new(), Time::ZERO);
        for (node, timeline) in &self.timelines {
            if let Some(&(entered, left)) = timeline.fences.get(index) {
                entries.push((entered, *node));
                end = end.max(left);
            }
        }
        let (first, _) = *entries.iter().min()?;
        let (last, slowest) = *entries.iter().max()?;
        Some(format!(
            "fence {}: from {} to {}; {} came last, at {}",
            index + 1,
            milliseconds(first),
            milliseconds(end),
            world.host(slowest),
            milliseconds(last)
        ))
    }

    fn link_lines(&self) -> [String; 2] {
        // Both ends may report a link. If they differ, one of them fell back.
        let mut links = BTreeMap::new();
        for (&node, timeline) in &self.timelines {
            for &(peer, path, reconnects) in &timeline.links {
                let ends = (node.min(peer), node.max(peer));
                let (worst, most) = links.entry(ends).or_insert((path, reconnects));
                *worst = path.min(*worst);
                *most = reconnects.max(*most);
            }
        }
        let count = |wanted| links.values().filter(|(path, _)| *path == wanted).count();
        let [ucx, tcp, relay] = [Path::Ucx, Path::Tcp, Path::Relay].map(count);
        let reconnects: u64 = links.values().map(|(_, count)| u64::from(*count)).sum();
        [
            format!("links: ucx={ucx} tcp={tcp} relay={relay}"),
            format!("reconnects: {reconnects}"),
        ]
    }

    fn spans(&self, node: NodeId, world: &World) -> Vec<Value> {
        let Some(&registered) = self.registrations.get(&node) else {
            return Vec::new();
        };
        let span = |name: &str, start: Time, end: Time, details: Value| {
            let length = microseconds(end.saturating_sub(start));
            let (row, start) = (row(node), microseconds(start));
            json!({
                "ph": "X", "name": name, "pid": 1, "tid": row, "ts": start, "dur": length,
                "args": details,
            })
        };
        let timeline = self.timelines.get(&node).cloned().unwrap_or_default();
        let mut links = Vec::new();
        for (peer, path, reconnects) in timeline.links {
            let (to, path) = (world.host(peer), path.to_string());
            links.push(json!({"to": to, "path": path, "reconnects": reconnects}));
        }
        let mut spans = vec![span(
            "launch",
            Time::ZERO,
            registered,
            json!({"links": links}),
        )];
        // Spans of one row must not overlap, and the first fence may begin before the last join.
        let mut free = registered;
        if let Some((rank, joined)) = timeline.last_join {
            spans.push(span("connect", free, joined, json!({"last rank": rank})));
            free = free.max(joined);
        }
        for (number, (start, end)) in (1..).zip(timeline.fences) {
            let name = format!("fence {number}");
            spans.push(span(&name, start.max(free), end, json!({})));
            free = free.max(end);
        }
        spans
    }
}

/// Perfetto hides a thread numbered 0.
fn row(node: NodeId) -> u32 {
    node.0 + 1
}

fn microseconds(time: Time) -> f64 {
    time.as_secs_f64() * 1e6
}

fn milliseconds(time: Time) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

/// The latest few of some named times, as `n3 at 5.0 ms, n1 at 4.2 ms`.
fn latest<T>(mut times: Vec<(Time, T)>, name: impl Fn(T) -> String) -> String {
    if times.is_empty() {
        return "none".into();
    }
    times.sort_by_key(|(time, _)| Reverse(*time));
    let mut items = Vec::new();
    for (time, who) in times.into_iter().take(SLOWEST_LISTED) {
        items.push(format!("{} at {}", name(who), milliseconds(time)));
    }
    items.join(", ")
}
