//! The fences and gets that nodes have reported as slow.

use std::collections::{BTreeMap, BTreeSet};

use crate::fence::FenceName;
use crate::job::participants::Participants;
use crate::job::{NodeId, Process};
use crate::util::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitId {
    Fence(FenceName),
    /// All gets of this rank's first keys.
    Get(Process),
}

#[derive(Debug)]
pub struct SlowWait {
    /// The ranks that it needs.
    pub awaited: Participants,
    /// Their nodes, ascending.
    pub nodes: Vec<NodeId>,
    /// The ranks that wait, by node.
    pub entered: BTreeMap<NodeId, Participants>,
    /// Whether it is the first fence of some rank's program.
    pub is_start_up: bool,
    /// When it was first reported.
    pub since: Time,
}

impl SlowWait {
    /// The ranks that wait.
    pub fn waiting(&self) -> Participants {
        let ranges = self.entered.values().flat_map(Participants::ranges);
        Participants::new(ranges.cloned())
    }
}

#[derive(Debug, Default)]
pub struct SlowWaits {
    all: BTreeMap<WaitId, SlowWait>,
    by_node: BTreeMap<NodeId, BTreeSet<WaitId>>,
}

impl SlowWaits {
    pub fn get(&self, id: WaitId) -> Option<&SlowWait> {
        self.all.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (WaitId, &SlowWait)> {
        self.all.iter().map(|(id, wait)| (*id, wait))
    }

    pub fn begin(&mut self, id: WaitId, awaited: Participants, nodes: Vec<NodeId>, now: Time) {
        let wait = SlowWait {
            awaited,
            nodes,
            entered: BTreeMap::new(),
            is_start_up: false,
            since: now,
        };
        self.all.insert(id, wait);
    }

    /// Says which ranks of a node now wait.
    pub fn enter(&mut self, id: WaitId, node: NodeId, ranks: Participants) {
        if let Some(wait) = self.all.get_mut(&id) {
            wait.entered.insert(node, ranks);
            self.by_node.entry(node).or_default().insert(id);
        }
    }

    pub fn mark_start_up(&mut self, id: WaitId) {
        if let Some(wait) = self.all.get_mut(&id) {
            wait.is_start_up = true;
        }
    }

    /// A node's ranks no longer wait. The wait is over when no node's do.
    pub fn resume(&mut self, node: NodeId, id: WaitId) {
        if let Some(ids) = self.by_node.get_mut(&node) {
            ids.remove(&id);
        }
        let Some(wait) = self.all.get_mut(&id) else {
            return;
        };
        wait.entered.remove(&node);
        if wait.entered.is_empty() {
            self.all.remove(&id);
        }
    }

    /// Drops the waits of a node that has left.
    pub fn forget(&mut self, node: NodeId) {
        for id in self.by_node.remove(&node).unwrap_or_default() {
            self.resume(node, id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::process;

    #[test]
    fn a_wait_lasts_until_its_last_node_resumes_or_leaves() {
        let (mut waits, id) = (SlowWaits::default(), WaitId::Get(process(2)));
        let only = |rank| Participants::of([process(rank)]);
        waits.begin(id, only(2), vec![NodeId(2)], Time::ZERO);
        waits.enter(id, NodeId(0), only(0));
        waits.enter(id, NodeId(1), only(1));
        waits.resume(NodeId(0), id);
        assert_eq!(waits.get(id).unwrap().waiting(), only(1));
        waits.forget(NodeId(1));
        assert!(waits.get(id).is_none());
    }
}
