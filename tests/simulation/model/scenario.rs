//! What is to be simulated: a job, its network, and what goes wrong.

use std::time::Duration;

use rollcall::{HostList, Layout, Path, Settings};

use super::network::Model;
use super::script::Step;
use rollcall::internals::{NodeId, Process, TREE_BYTES};

#[derive(Clone)]
pub struct Scenario {
    pub seed: u64,
    pub layout: Layout,
    pub settings: Settings,
    pub model: Model,
    /// What every launched rank does, between its join and its finalize.
    pub script: Vec<Step>,
    /// Each strikes before the event with this number.
    pub faults: Vec<(u64, Fault)>,
    pub tree_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Some of this machine's connections are reset, and lose what is in flight.
    Reset(NodeId),
    /// Some of this machine's connections are reset, but the other ends only find out through their keep-alive.
    HalfOpen(NodeId),
    /// Some of its connections deliver nothing for this long.
    Delay(NodeId, Duration),
    /// It can reach nobody for this long.
    Partition(NodeId, Duration),
    /// Other nodes' dials over this path no longer reach it, and its connections on it go silent.
    Firewall(NodeId, Path),
    KillNode(NodeId),
    KillRank(Process),
}

impl Scenario {
    /// A job with the default settings, whose ranks are placed in blocks.
    pub fn new(nodes: u32, ranks: u32, script: Vec<Step>) -> Self {
        Self {
            seed: 0,
            layout: Layout::blocks(hosts(nodes), ranks).unwrap(),
            settings: Settings::default(),
            model: Model::default(),
            script,
            faults: Vec::new(),
            tree_bytes: TREE_BYTES,
        }
    }
}

/// `n0`, `n1` and so on.
pub fn hosts(count: u32) -> HostList {
    HostList::parse(&format!("n[0-{}]", count - 1)).unwrap()
}
