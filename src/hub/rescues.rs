//! Fences that lack a dead rank in a job that continues. The hub completes each once all of its nodes
//! have said that their living ranks are in.

use std::collections::{BTreeMap, BTreeSet};

use crate::fence::FenceName;
use crate::job::NodeId;

#[derive(Debug)]
struct Rescue {
    nodes: Vec<NodeId>,
    unready: BTreeSet<NodeId>,
}

#[derive(Debug, Default)]
pub struct Rescues(BTreeMap<FenceName, Rescue>);

impl Rescues {
    pub fn contains(&self, name: FenceName) -> bool {
        self.0.contains_key(&name)
    }

    pub fn names(&self) -> Vec<FenceName> {
        self.0.keys().copied().collect()
    }

    pub fn begin(&mut self, name: FenceName, nodes: Vec<NodeId>) {
        let unready = nodes.iter().copied().collect();
        self.0.insert(name, Rescue { nodes, unready });
    }

    /// Returns the fence's nodes if this was the last of them.
    pub fn handle_ready(&mut self, name: FenceName, node: NodeId) -> Option<Vec<NodeId>> {
        let unready = &mut self.0.get_mut(&name)?.unready;
        unready.remove(&node);
        if !unready.is_empty() {
            return None;
        }
        Some(self.0.remove(&name)?.nodes)
    }
}
