//! The ranks and nodes that are gone.

use std::collections::{BTreeMap, BTreeSet};

use crate::fence::{FenceId, FenceName};
use crate::job::participants::Participants;
use crate::job::world::{Namespace, World};
use crate::job::{NamespaceId, NodeId, Process, Rank};
use crate::message::Termination;

#[derive(Debug, Default)]
pub struct Terminations {
    gone: BTreeMap<Process, Termination>,
    counts: BTreeMap<NamespaceId, u32>,
    /// Ranks whose program has died while their process, usually a wrapper script, still runs.
    lingering: BTreeSet<Process>,
    /// What became of the nodes that were lost, as the end of a sentence.
    lost: BTreeMap<NodeId, String>,
    /// The next generation of each series of fences, on the nodes that have ranks gone.
    progress: BTreeMap<(NodeId, FenceId), u64>,
}

impl Terminations {
    /// Returns whether the rank was not known to be gone.
    pub fn insert(&mut self, rank: Process, termination: Termination, world: &World) -> bool {
        let is_lost = self.loss_of(rank, world).is_some();
        if termination.exit.is_none() && !termination.is_detached && !is_lost {
            self.lingering.insert(rank);
        } else {
            self.lingering.remove(&rank);
        }
        let is_news = self.gone.insert(rank, termination).is_none();
        if is_news {
            *self.counts.entry(rank.namespace).or_default() += 1;
        }
        is_news
    }

    /// A further program has joined as this rank.
    pub fn remove(&mut self, rank: Process) {
        self.lingering.remove(&rank);
        if self.gone.remove(&rank).is_some() {
            *self.counts.entry(rank.namespace).or_default() -= 1;
        }
    }

    pub fn lose(&mut self, node: NodeId, how: String) {
        self.lost.insert(node, how);
    }

    pub fn record_progress(&mut self, node: NodeId, next: Vec<FenceName>) {
        for name in next {
            self.progress.insert((node, name.id), name.generation);
        }
    }

    pub fn get(&self, rank: Process) -> Option<Termination> {
        self.gone.get(&rank).copied()
    }

    /// Those of these ranks that are gone.
    pub fn among<'a>(&'a self, ranks: &'a Participants) -> impl Iterator<Item = Process> + 'a {
        let ranges = ranks.ranges().iter().filter(|(_, ranks)| !ranks.is_empty());
        ranges.flat_map(|(namespace, ranks)| {
            let bound = |rank| Process {
                namespace: *namespace,
                rank: Rank(rank),
            };
            let gone = self.gone.range(bound(ranks.start)..bound(ranks.end));
            gone.map(|(rank, _)| *rank)
        })
    }

    pub fn is_all_gone(&self, namespace: &Namespace) -> bool {
        self.counts.get(&namespace.id) == Some(&namespace.layout.size())
    }

    pub fn first_lingering(&self) -> Option<Process> {
        self.lingering.first().copied()
    }

    /// A rank's node and what became of it, if that was lost.
    pub fn loss_of(&self, rank: Process, world: &World) -> Option<(NodeId, &str)> {
        let node = world.node_of(rank)?;
        Some((node, self.lost.get(&node)?))
    }

    /// Whether a rank had been through a fence before it went, although the release may still be on
    /// its way to others.
    pub fn has_passed(&self, rank: Process, fence: FenceName, world: &World) -> bool {
        let Some(node) = world.node_of(rank) else {
            return false;
        };
        let next = self.progress.get(&(node, fence.id));
        !self.lost.contains_key(&node) && next.is_some_and(|next| *next > fence.generation)
    }
}
