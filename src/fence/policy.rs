//! How a fence's data travels, given how much there is and who wants it.

use super::message::{Delivery, Summary};
use crate::client::call::Collect;

/// Up to this many bytes in all travel on the tree. `cargo bench --bench scale` shows the crossover.
pub const TREE_BYTES: u64 = 32 << 10;
/// In the first fence of a series, as much again travels on the tree for every so many nodes. An
/// exchange would first have to open its links, and every node would ask the hub for addresses.
const NODES_PER_EXTRA_SHARE: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    tree_bytes: u64,
    /// The most data to collect, unless a rank asks for [`Collect::Always`].
    budget: u64,
}

impl Policy {
    pub fn new(tree_bytes: u64, budget: u64) -> Self {
        Self {
            tree_bytes: tree_bytes.min(budget),
            budget,
        }
    }

    /// Sums up a subtree, from the `bytes` and `collect` of our own ranks and our children's summaries.
    pub fn summarize(
        &self,
        bytes: u64,
        collect: Collect,
        children: &[Summary],
        nodes: u64,
        is_first: bool,
    ) -> Summary {
        // Data that nobody asked for comes too if it is likely to fit, which saves fetching it later.
        let attached = collect > Collect::No || bytes.saturating_mul(nodes) <= self.tree_bytes;
        let mut summary = Summary {
            bytes,
            collect,
            attached,
        };
        for child in children {
            summary.bytes = summary.bytes.saturating_add(child.bytes);
            summary.collect = summary.collect.max(child.collect);
            summary.attached &= child.attached;
        }
        let shares = if is_first {
            nodes.div_ceil(NODES_PER_EXTRA_SHARE)
        } else {
            1
        };
        summary.attached &=
            summary.bytes <= self.tree_bytes.saturating_mul(shares).min(self.budget);
        summary
    }

    /// The root's decision, from the summary of the whole tree.
    pub fn decide(&self, summary: Summary) -> Delivery {
        if summary.attached {
            return Delivery::Attached;
        }
        match summary.collect {
            Collect::Always => Delivery::Exchange,
            Collect::Yes if summary.bytes <= self.budget => Delivery::Exchange,
            Collect::Yes | Collect::No => Delivery::Left,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_of_the_data_and_who_wants_it_choose_its_path() {
        let policy = Policy::new(100, 1000);
        for (bytes, collect, is_first, delivery) in [
            (3, Collect::No, false, Delivery::Attached),
            (4, Collect::No, false, Delivery::Left),
            (100, Collect::Yes, false, Delivery::Attached),
            (101, Collect::Yes, false, Delivery::Exchange),
            (200, Collect::Yes, true, Delivery::Attached),
            (1001, Collect::Yes, false, Delivery::Left),
            (1001, Collect::Always, false, Delivery::Exchange),
        ] {
            let summary = policy.summarize(bytes, collect, &[], 32, is_first);
            assert_eq!(policy.decide(summary), delivery, "{bytes} {collect:?}");
        }
    }
}
