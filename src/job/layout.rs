//! Which rank runs on which node, and which program it belongs to.
//!
//! A layout is arithmetic on plain numbers; a [`Namespace`](super::world::Namespace) speaks of ranks and nodes.
//! Block, cyclic and plane placements take constant space, however many ranks they hold.

use std::fmt::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};
use crate::job::hostlist::HostList;
use crate::limits;

/// The placement of one namespace. Nodes are numbered from 0, in the order of the host list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    hosts: HostList,
    runs: Vec<Run>,
    /// The first rank of each program.
    programs: Vec<u32>,
}

/// Deals `width` ranks to each of `nodes` consecutive nodes, round after round, up to rank `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    start: u32,
    end: u32,
    first_node: u32,
    nodes: u32,
    width: u32,
}

impl Run {
    fn node_of(&self, rank: u32) -> u32 {
        self.first_node + (rank - self.start) / self.width % self.nodes
    }

    /// Whether it begins at rank `start`, is not empty, and stays within so many nodes.
    fn fits(&self, start: u32, nodes: u32) -> bool {
        let round = u64::from(self.nodes) * u64::from(self.width);
        self.start == start
            && self.start < self.end
            && (1..=2 * u64::from(limits::RANKS)).contains(&round)
            && self.first_node.saturating_add(self.nodes) <= nodes
    }

    /// The longest run that matches the placement from rank `start` on.
    fn matching(placement: &[u32], start: u32) -> Self {
        let rest = &placement[start as usize..];
        let first_node = rest[0];
        let width = rest.iter().take_while(|node| **node == first_node).count();
        let dealt = rest
            .iter()
            .enumerate()
            .take_while(|(i, node)| **node == first_node + (i / width) as u32);
        let nodes = dealt.count().div_ceil(width) as u32;
        let run = Self {
            start,
            end: start,
            first_node,
            nodes,
            width: width as u32,
        };
        let length = rest
            .iter()
            .zip(start..)
            .take_while(|(node, rank)| run.node_of(*rank) == **node);
        Self {
            end: start + length.count() as u32,
            ..run
        }
    }
}

impl Layout {
    /// Places rank `r` on node `placement[r]`. Every node needs at least one rank.
    pub fn new(hosts: HostList, placement: &[u32]) -> Result<Self> {
        limits::check("ranks", placement.len(), limits::RANKS as usize)?;
        let mut counts = vec![0; hosts.len() as usize];
        for (rank, node) in placement.iter().enumerate() {
            let Some(count) = counts.get_mut(*node as usize) else {
                return Err(invalid(format!(
                    "rank {rank} is placed on node {node}, but there are {} nodes",
                    hosts.len()
                )));
            };
            *count += 1;
        }
        for (host, count) in hosts.iter().zip(counts) {
            limits::check("ranks on one node", count, limits::LOCAL_RANKS)?;
            if count == 0 {
                return Err(invalid(format!("node {host} has no rank")));
            }
        }
        let mut layout = Self {
            hosts,
            ..Self::empty()
        };
        while (layout.size() as usize) < placement.len() {
            layout.runs.push(Run::matching(placement, layout.size()));
        }
        layout.check()?;
        Ok(layout)
    }

    pub(super) fn empty() -> Self {
        Self {
            hosts: HostList::default(),
            runs: Vec::new(),
            programs: vec![0],
        }
    }

    /// Spreads `size` ranks over the hosts in blocks that differ by at most one rank.
    pub fn blocks(hosts: HostList, size: u32) -> Result<Self> {
        limits::check("ranks", size as usize, limits::RANKS as usize)?;
        let nodes = hosts.len();
        let share = |node| (size / nodes + u32::from(node < size % nodes)) as usize;
        let placement: Vec<_> = (0..nodes)
            .flat_map(|node| std::iter::repeat_n(node, share(node)))
            .collect();
        Self::new(hosts, &placement)
    }

    /// Divides the ranks, in order, among several programs of these sizes.
    pub fn with_programs(mut self, sizes: &[u32]) -> Result<Self> {
        let total: u64 = sizes.iter().copied().map(u64::from).sum();
        if total != u64::from(self.size()) {
            return Err(invalid(format!(
                "the programs have {total} ranks, the layout {}",
                self.size()
            )));
        }
        self.programs.clear();
        let mut first_rank = 0;
        for size in sizes {
            self.programs.push(first_rank);
            first_rank += size;
        }
        self.check()?;
        Ok(self)
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.runs.last().map_or(0, |run| run.end)
    }

    /// The nodes' names.
    pub fn hosts(&self) -> &HostList {
        &self.hosts
    }

    /// The node of a rank, if there is such a rank.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        let run = self
            .runs
            .get(self.runs.partition_point(|run| run.end <= rank))?;
        Some(run.node_of(rank))
    }

    /// The ranks of a node, ascending.
    pub fn ranks_on(&self, node: u32) -> impl Iterator<Item = u32> + '_ {
        let runs = self
            .runs
            .iter()
            .filter(move |run| node.wrapping_sub(run.first_node) < run.nodes);
        runs.flat_map(move |run| {
            let (width, end) = (u64::from(run.width), u64::from(run.end));
            let first = u64::from(run.start) + u64::from(node - run.first_node) * width;
            let turns = (first..end).step_by(run.nodes as usize * run.width as usize);
            turns.flat_map(move |turn| turn as u32..(turn + width).min(end) as u32)
        })
    }

    /// The ranks of every node, in one pass.
    pub fn ranks_by_node(&self) -> Vec<Vec<u32>> {
        let mut nodes = vec![Vec::new(); self.hosts.len() as usize];
        for run in &self.runs {
            for rank in run.start..run.end {
                nodes[run.node_of(rank) as usize].push(rank);
            }
        }
        nodes
    }

    /// The ranks of each program.
    pub fn programs(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        let ends = self.programs.iter().skip(1).copied().chain([self.size()]);
        self.programs
            .iter()
            .zip(ends)
            .map(|(start, end)| *start..end)
    }

    /// The number of the program that a rank runs, and that program's first rank.
    pub fn program_of(&self, rank: u32) -> (u32, u32) {
        let program = self.programs.partition_point(|start| *start <= rank) - 1;
        (program as u32, self.programs[program])
    }

    /// The placement as PMI's `(vector,(first node,nodes,ranks on each),...)`.
    pub fn process_mapping(&self) -> String {
        let mut text = String::from("(vector");
        for run in &self.runs {
            // Readers repeat the whole vector until it covers every rank.
            let mut left = if self.runs.len() == 1 {
                run.nodes * run.width
            } else {
                run.end - run.start
            };
            while left > 0 {
                let whole = (left / run.width).min(run.nodes);
                let part = if whole < run.nodes {
                    left % run.width
                } else {
                    0
                };
                if whole > 0 {
                    let _ = write!(text, ",({},{whole},{})", run.first_node, run.width);
                }
                if part > 0 {
                    let _ = write!(text, ",({},1,{part})", run.first_node + whole);
                }
                left -= whole * run.width + part;
            }
        }
        text + ")"
    }

    /// Checks a layout that arrived from another process, in time that follows its encoded size.
    pub fn check(&self) -> Result<()> {
        self.hosts.check()?;
        limits::check("ranks", self.size() as usize, limits::RANKS as usize)?;
        if self.runs.is_empty() {
            return Err(invalid("a layout needs at least one rank and one host"));
        }
        let mut start = 0;
        for run in &self.runs {
            if !run.fits(start, self.hosts.len()) {
                return Err(invalid("the placement does not fit the host list"));
            }
            start = run.end;
        }
        if self.programs.first() != Some(&0) || self.programs().any(|ranks| ranks.is_empty()) {
            return Err(invalid("every program needs at least one rank"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(placement: &[u32]) -> Layout {
        let nodes = placement.iter().max().unwrap();
        Layout::new(
            HostList::parse(&format!("n[0-{nodes}]")).unwrap(),
            placement,
        )
        .unwrap()
    }

    /// Reads a mapping as MPICH does.
    fn expand(mapping: &str, size: usize) -> Vec<u32> {
        let numbers: Vec<u32> = mapping
            .split(['(', ')', ','])
            .filter_map(|n| n.parse().ok())
            .collect();
        let blocks = numbers
            .chunks(3)
            .flat_map(|b| (b[0]..b[0] + b[1]).flat_map(|n| vec![n; b[2] as usize]));
        blocks.cycle().take(size).collect()
    }

    #[test]
    fn usual_placements_are_one_run() {
        assert_eq!(
            layout(&[0, 0, 1, 1, 2]).process_mapping(),
            "(vector,(0,3,2))"
        );
        assert_eq!(
            layout(&[0, 1, 2, 0, 1, 2, 0]).process_mapping(),
            "(vector,(0,3,1))"
        );
        assert_eq!(
            layout(&[0, 0, 1, 1, 0, 0, 1]).process_mapping(),
            "(vector,(0,2,2))"
        );
    }

    #[test]
    fn programs_divide_the_ranks() {
        let layout = layout(&[0, 0, 1, 1, 1]).with_programs(&[2, 3]).unwrap();
        assert_eq!(
            [1, 2, 4].map(|rank| layout.program_of(rank)),
            [(0, 0), (1, 2), (1, 2)]
        );
        assert!(layout.clone().with_programs(&[2, 2]).is_err());
        assert!(layout.with_programs(&[5, 0]).is_err());
    }

    #[test]
    fn an_idle_or_missing_node_is_named() {
        let hosts = || HostList::parse("a,b").unwrap();
        assert_eq!(
            Layout::new(hosts(), &[0]).unwrap_err().message,
            "node b has no rank"
        );
        assert!(
            Layout::new(hosts(), &[0, 1, 2])
                .unwrap_err()
                .message
                .starts_with("rank 2")
        );
        assert!(Layout::blocks(HostList::default(), 4).is_err());
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn every_view_agrees_with_the_placement(mut placement in proptest::collection::vec(0..4u32, 0..40)) {
            placement.extend(0..4);
            let layout = layout(&placement);
            assert_eq!(expand(&layout.process_mapping(), placement.len()), placement);
            for (node, ranks) in (0..).zip(layout.ranks_by_node()) {
                let expected: Vec<_> = (0..layout.size()).filter(|rank| placement[*rank as usize] == node).collect();
                assert_eq!(ranks, expected);
                assert_eq!(layout.ranks_on(node).collect::<Vec<_>>(), expected);
                assert!(expected.iter().all(|rank| layout.node_of(*rank) == Some(node)));
            }
        }
    }
}
