//! The namespaces of a job: the launch itself, and each spawn.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};
use crate::job::layout::Layout;
use crate::job::{NamespaceId, NodeId, Process, Rank};
use crate::limits;

/// A set of ranks that were started together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespace {
    /// Its number within the job.
    pub id: NamespaceId,
    /// The name that its ranks know it by.
    pub name: String,
    /// Its nodes are numbered consecutively from here.
    pub first_node: NodeId,
    /// Where its ranks run.
    pub layout: Layout,
    /// How many ranks the job has room for, spawned ones included.
    pub universe: u32,
    /// The namespace name and rank that spawned it.
    pub parent: Option<(String, Rank)>,
    /// For each of its nodes, the job's number for that host. Empty if those are 0, 1, 2 and so on.
    pub host_ids: Vec<u32>,
    /// Keys that a PMI parent left for it.
    pub preset: Vec<(Bytes, Bytes)>,
}

impl Namespace {
    /// Stands in, with no ranks, until the hub has answered.
    pub(crate) fn unknown() -> Self {
        let (id, first_node, layout) = (NamespaceId(u32::MAX), NodeId(0), Layout::empty());
        Self {
            id,
            name: String::new(),
            first_node,
            layout,
            universe: 0,
            parent: None,
            host_ids: Vec::new(),
            preset: Vec::new(),
        }
    }

    /// One of its ranks.
    pub fn process(&self, rank: Rank) -> Process {
        Process {
            namespace: self.id,
            rank,
        }
    }

    /// The numbers of its nodes.
    pub fn nodes(&self) -> Range<u32> {
        self.first_node.0..self.first_node.0 + self.layout.hosts().len()
    }

    /// The node of one of its ranks.
    pub fn node_of(&self, rank: Rank) -> Option<NodeId> {
        self.layout
            .node_of(rank.0)
            .map(|index| NodeId(self.first_node.0 + index))
    }

    /// The ranks that a node serves.
    pub fn ranks_on(&self, node: NodeId) -> impl Iterator<Item = Rank> + '_ {
        self.layout
            .ranks_on(node.0.wrapping_sub(self.first_node.0))
            .map(Rank)
    }

    /// The name of one of its nodes.
    pub fn host(&self, node: NodeId) -> Option<String> {
        self.layout
            .hosts()
            .get(node.0.checked_sub(self.first_node.0)?)
    }

    /// The number by which every namespace of the job knows the host at this place in the layout.
    pub fn host_id(&self, index: u32) -> u32 {
        self.host_ids.get(index as usize).copied().unwrap_or(index)
    }

    /// Checks a namespace that arrived from another process.
    pub fn check(&self) -> Result<()> {
        self.layout.check()?;
        let nodes = self.first_node.0 as usize + self.layout.hosts().len() as usize;
        limits::check("nodes", nodes, limits::NODES as usize)?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
        if !(1..=200).contains(&self.name.len()) || !self.name.chars().all(allowed) {
            return Err(invalid(format!(
                "a job's name is 1 to 200 letters, digits and -_.@, not {:?}",
                self.name
            )));
        }
        Ok(())
    }
}

/// The namespaces that a node or the hub knows of.
#[derive(Debug, Default)]
pub struct World {
    by_id: BTreeMap<NamespaceId, Arc<Namespace>>,
    by_name: BTreeMap<String, Arc<Namespace>>,
    by_node: BTreeMap<NodeId, Arc<Namespace>>,
}

impl World {
    /// Adds a namespace, unless it is known.
    pub fn insert(&mut self, namespace: Arc<Namespace>) -> Result<()> {
        namespace.check()?;
        limits::check("namespaces", self.by_id.len(), limits::PENDING)?;
        if !self.by_id.contains_key(&namespace.id) {
            self.by_name
                .insert(namespace.name.clone(), namespace.clone());
            self.by_node.insert(namespace.first_node, namespace.clone());
            self.by_id.insert(namespace.id, namespace);
        }
        Ok(())
    }

    /// The namespace with this number.
    pub fn get(&self, id: NamespaceId) -> Option<&Arc<Namespace>> {
        self.by_id.get(&id)
    }

    /// The namespace with this name.
    pub fn named(&self, name: &str) -> Option<&Arc<Namespace>> {
        self.by_name.get(name)
    }

    /// The namespace that a node serves.
    pub fn served_by(&self, node: NodeId) -> Option<&Arc<Namespace>> {
        let (_, namespace) = self.by_node.range(..=node).next_back()?;
        namespace.nodes().contains(&node.0).then_some(namespace)
    }

    /// All of them, oldest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Namespace>> {
        self.by_id.values()
    }

    /// One more than the highest number of a node.
    pub fn node_count(&self) -> u32 {
        let last = self.by_node.values().next_back();
        last.map_or(0, |namespace| namespace.nodes().end)
    }

    /// The node of a process, if there is such a process.
    pub fn node_of(&self, process: Process) -> Option<NodeId> {
        self.get(process.namespace)?.node_of(process.rank)
    }

    /// A node's name, for messages.
    pub fn host(&self, node: NodeId) -> String {
        if node == NodeId::HUB {
            return "the launcher".into();
        }
        let name = self
            .served_by(node)
            .and_then(|namespace| namespace.host(node));
        name.unwrap_or_else(|| format!("node {}", node.0))
    }

    /// `rank 5 on n3`, for messages.
    pub fn describe(&self, process: Process) -> String {
        let host = self
            .node_of(process)
            .map_or_else(|| "no node".into(), |node| self.host(node));
        match process.namespace.0 {
            0 => format!("rank {} on {host}", process.rank),
            spawn => format!("rank {} of spawn {spawn} on {host}", process.rank),
        }
    }
}
