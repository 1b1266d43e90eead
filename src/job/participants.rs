//! Sets of processes in one canonical form, so that every way to spell a set names the same fence.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};
use crate::job::world::{Namespace, World};
use crate::job::{NamespaceId, Process, Rank};

/// Sorted ranges of ranks that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Participants(Vec<(NamespaceId, Range<u32>)>);

impl Participants {
    /// The union of these ranges.
    pub fn new(ranges: impl IntoIterator<Item = (NamespaceId, Range<u32>)>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.retain(|(_, ranks)| !ranks.is_empty());
        ranges.sort_by_key(|(namespace, ranks)| (*namespace, ranks.start));
        let mut merged: Vec<(NamespaceId, Range<u32>)> = Vec::new();
        for (namespace, ranks) in ranges {
            if let Some((last_namespace, last)) = merged.last_mut()
                && *last_namespace == namespace
                && ranks.start <= last.end
            {
                last.end = last.end.max(ranks.end);
            } else {
                merged.push((namespace, ranks));
            }
        }
        Self(merged)
    }

    /// Every rank of a namespace.
    pub fn all(namespace: &Namespace) -> Self {
        Self(vec![(namespace.id, 0..namespace.layout.size())])
    }

    /// These processes.
    pub fn of(processes: impl IntoIterator<Item = Process>) -> Self {
        Self::new(
            processes
                .into_iter()
                .map(|p| (p.namespace, p.rank.0..p.rank.0.saturating_add(1))),
        )
    }

    /// The ranges, in order.
    pub fn ranges(&self) -> &[(NamespaceId, Range<u32>)] {
        &self.0
    }

    /// Every process, in order.
    pub fn iter(&self) -> impl Iterator<Item = Process> + '_ {
        self.0.iter().flat_map(|(namespace, ranks)| {
            ranks.clone().map(|rank| Process {
                namespace: *namespace,
                rank: Rank(rank),
            })
        })
    }

    /// Whether a process is in the set.
    pub fn contains(&self, process: Process) -> bool {
        let index = self
            .0
            .partition_point(|(id, ranks)| (*id, ranks.end) <= (process.namespace, process.rank.0));
        self.0
            .get(index)
            .is_some_and(|(id, ranks)| *id == process.namespace && ranks.contains(&process.rank.0))
    }

    /// The nodes that serve the set, as ascending ranges. A whole namespace takes constant time.
    pub fn nodes(&self, world: &World) -> Result<Vec<Range<u32>>> {
        let mut nodes = Vec::new();
        for (id, ranks) in &self.0 {
            let namespace = world.get(*id).ok_or_else(|| invalid("unknown namespace"))?;
            let size = namespace.layout.size();
            if ranks.end > size {
                return Err(invalid(format!(
                    "there is no rank {} among {size}",
                    ranks.end - 1
                )));
            } else if *ranks == (0..size) {
                nodes.push(namespace.nodes());
            } else {
                let each = ranks
                    .clone()
                    .filter_map(|rank| namespace.node_of(Rank(rank)));
                nodes.extend(each.map(|node| node.0..node.0 + 1));
            }
        }
        let merged = Self::new(nodes.into_iter().map(|range| (NamespaceId(0), range)));
        Ok(merged.0.into_iter().map(|(_, range)| range).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn spelling_does_not_matter(pairs in proptest::collection::vec((0..2u32, 0..12u32), 0..30)) {
            let process = |(namespace, rank)| Process { namespace: NamespaceId(namespace), rank: Rank(rank) };
            let set = Participants::of(pairs.iter().copied().map(process));
            assert_eq!(set, Participants::of(pairs.iter().rev().chain(&pairs).copied().map(process)));
            for pair in (0..2).flat_map(|namespace| (0..13).map(move |rank| (namespace, rank))) {
                assert_eq!(set.contains(process(pair)), pairs.contains(&pair));
            }
        }
    }
}
