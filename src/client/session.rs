//! What a protocol engine sees of its node, and what it gives back.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::client::call::Call;
use crate::job::world::{Namespace, World};
use crate::job::{NodeId, Rank};
use crate::topology::Topology;
use crate::util::chunks::Chunks;

/// What a node knows about where it is.
#[derive(Debug)]
pub struct NodeInfo {
    /// The node.
    pub node: NodeId,
    /// The namespace that it serves.
    pub namespace: Arc<Namespace>,
    /// That namespace, and any other that its ranks have named.
    pub world: World,
    /// The machine.
    pub machine: Machine,
    /// The CPUs that each of its ranks was started on, where the launcher has said.
    pub bindings: BTreeMap<Rank, Vec<u32>>,
}

/// Facts about a machine that only the runtime can find out.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The hardware, if hwloc is there.
    pub topology: Option<Topology>,
    /// A file that holds the same.
    pub topology_file: Option<String>,
    /// The job's temporary directory.
    pub directory: Option<String>,
    /// The CPUs of the launcher, which its ranks inherit unless they are bound.
    pub cpus: Vec<u32>,
}

/// What a protocol engine wants done.
#[derive(Debug)]
pub enum Effect {
    /// The node answers it under this tag.
    Call(u32, Call),
    /// Bytes for the client.
    Write(Chunks),
}
