//! A node's place among the nodes of a fence: in the tree, and in Bruck's exchange.

use std::ops::Range;

use crate::job::NodeId;

/// The children of a node in the tree. Wide, since a message costs less than a round.
const RADIX: u64 = 16;

/// The nodes of a fence in ascending order, and our position among them.
#[derive(Clone, Debug)]
pub struct FencePlan {
    nodes: Vec<Range<u32>>,
    position: u64,
    count: u64,
}

impl FencePlan {
    /// `None` if we are not among the nodes.
    pub fn new(nodes: Vec<Range<u32>>, us: NodeId) -> Option<Self> {
        let mut position = None;
        let mut count = 0;
        for range in &nodes {
            if range.contains(&us.0) {
                position = Some(count + u64::from(us.0 - range.start));
            }
            count += range.len() as u64;
        }
        Some(Self {
            position: position?,
            count,
            nodes,
        })
    }

    /// The number of nodes.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// `None` at the root.
    pub fn parent(&self) -> Option<NodeId> {
        self.position
            .checked_sub(1)
            .map(|position| self.node(position / RADIX))
    }

    /// Those that report to us.
    pub fn children(&self) -> impl Iterator<Item = NodeId> + '_ {
        let first = self.position * RADIX + 1;
        (first..self.count.min(first + RADIX)).map(|position| self.node(position))
    }

    /// In round `round` of the exchange: whom we send to, and how many nodes' blocks. `None` when
    /// there are no more rounds.
    pub fn exchange(&self, round: u32) -> Option<(NodeId, u64)> {
        let distance = 1u64
            .checked_shl(round)
            .filter(|distance| *distance < self.count)?;
        let partner = self.node((self.position + self.count - distance) % self.count);
        Some((partner, distance.min(self.count - distance)))
    }

    fn node(&self, position: u64) -> NodeId {
        let mut nodes = self.nodes.iter().cloned().flatten();
        NodeId(
            nodes
                .nth(position as usize)
                .expect("positions are below the count"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_and_children_agree_across_gaps() {
        let nodes = vec![3..40, 100..400];
        let plan = |node| FencePlan::new(nodes.clone(), node).unwrap();
        let mut reached = 1;
        for node in nodes.iter().cloned().flatten().map(NodeId) {
            assert!(
                plan(node)
                    .children()
                    .all(|child| plan(child).parent() == Some(node))
            );
            reached += plan(node).children().count();
        }
        assert_eq!((reached, plan(NodeId(3)).parent()), (337, None));
        assert!(FencePlan::new(nodes, NodeId(50)).is_none());
    }
}
