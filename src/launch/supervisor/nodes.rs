//! The nodes of a job, from their place in the queue until they are done.

use std::collections::{BTreeMap, VecDeque};

use crate::job::Rank;
use crate::job::layout::Layout;
use crate::launch::placement::Load;
use crate::launch::pool::{HostPool, LocalHost};

/// Nodes that are being started at once.
const STARTING_AT_ONCE: usize = 64;

/// A node to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStart {
    /// The supervisor's name for it. Nodes are numbered from 0, across all namespaces.
    pub number: usize,
    /// The spawn that it belongs to, if any.
    pub spawn: Option<u64>,
    /// The number of its namespace, from 1.
    pub namespace: u32,
    /// Its place in the namespace's layout.
    pub index: u32,
    /// Where it runs.
    pub host: String,
    /// Whether that is the launcher's own machine.
    pub is_local: bool,
    /// Its ranks, ascending.
    pub ranks: Vec<Rank>,
    /// How many of the job's ranks are on its machine already.
    pub ranks_before: usize,
    /// How many the machine has once the namespace has started.
    pub ranks_on_machine: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    /// Its launch agent has not answered.
    Connecting,
    /// It is reaching the hub, or starting its ranks.
    Starting,
    Running,
}

/// A node that has left the queue.
pub struct ActiveNode {
    pub host: String,
    pub spawn: Option<u64>,
    pub is_local: bool,
    pub state: NodeState,
    ranks: u32,
}

#[derive(Default)]
pub struct Nodes {
    queue: VecDeque<NodeStart>,
    active: BTreeMap<usize, ActiveNode>,
    /// How many of the active ones are not yet running.
    starting: usize,
    /// How many were ever queued.
    count: usize,
    namespaces: u32,
}

impl Nodes {
    /// Queues the nodes of a namespace, whose ranks `load` already counts.
    pub fn enqueue(&mut self, spawn: Option<u64>, layout: &Layout, load: &Load, local: &LocalHost) {
        self.namespaces += 1;
        let total = load.total() as usize;
        let mut placed = total - layout.size() as usize;
        for (index, (host, ranks)) in layout
            .hosts()
            .iter()
            .zip(layout.ranks_by_node())
            .enumerate()
        {
            let on_host = load.on(&host) as usize;
            let (ranks_before, ranks_on_machine) = if *local == LocalHost::All {
                (placed, total)
            } else {
                (on_host - ranks.len(), on_host)
            };
            placed += ranks.len();
            self.queue.push_back(NodeStart {
                number: self.count,
                spawn,
                namespace: self.namespaces,
                index: index as u32,
                is_local: local.includes(&host),
                host,
                ranks: ranks.into_iter().map(Rank).collect(),
                ranks_before,
                ranks_on_machine,
            });
            self.count += 1;
        }
    }

    /// Takes the next node from the queue, unless too many are starting.
    pub fn start_next(&mut self) -> Option<NodeStart> {
        if self.starting >= STARTING_AT_ONCE {
            return None;
        }
        let start = self.queue.pop_front()?;
        let state = if start.is_local {
            NodeState::Starting
        } else {
            NodeState::Connecting
        };
        let node = ActiveNode {
            host: start.host.clone(),
            spawn: start.spawn,
            is_local: start.is_local,
            state,
            ranks: start.ranks.len() as u32,
        };
        self.active.insert(start.number, node);
        self.starting += 1;
        Some(start)
    }

    /// Drops the queued nodes of the namespaces that `is_chosen` accepts, and frees their slots.
    pub fn dequeue(&mut self, is_chosen: impl Fn(Option<u64>) -> bool, pool: &mut HostPool) {
        for start in std::mem::take(&mut self.queue) {
            if is_chosen(start.spawn) {
                release(pool, start.spawn, &start.host, start.ranks.len() as u32);
            } else {
                self.queue.push_back(start);
            }
        }
    }

    /// A node that is running stays so.
    pub fn set_state(&mut self, number: usize, state: NodeState) {
        if let Some(node) = self.active.get_mut(&number)
            && node.state != NodeState::Running
        {
            node.state = state;
            if state == NodeState::Running {
                self.starting -= 1;
            }
        }
    }

    /// Forgets a node that is done, and frees its slots.
    pub fn remove(&mut self, number: usize, pool: &mut HostPool) {
        self.set_state(number, NodeState::Running);
        if let Some(node) = self.active.remove(&number) {
            release(pool, node.spawn, &node.host, node.ranks);
        }
    }

    pub fn get(&self, number: usize) -> Option<&ActiveNode> {
        self.active.get(&number)
    }

    /// The nodes that have left the queue and are not done, with their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &ActiveNode)> {
        self.active.iter().map(|(number, node)| (*number, node))
    }

    /// The numbers of those whose launch agent has not answered.
    pub fn silent(&self) -> Vec<usize> {
        self.iter()
            .filter(|(_, node)| node.state == NodeState::Connecting)
            .map(|(number, _)| number)
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty() && self.queue.is_empty()
    }

    pub fn are_starting(&self) -> bool {
        self.starting > 0 || !self.queue.is_empty()
    }

    fn not_running(&self) -> impl Iterator<Item = &ActiveNode> {
        self.active
            .values()
            .filter(|node| node.state != NodeState::Running)
    }

    /// Says which other hosts have not started, and why.
    pub fn describe_stall(&self) -> Option<String> {
        let mut slow = self.not_running().filter(|node| !node.is_local);
        let first = slow.next()?;
        let cause = if first.state == NodeState::Connecting {
            "its launch agent has not answered"
        } else {
            "it has not connected back to this machine; check the firewall, --interfaces and --ports"
        };
        let others = match slow.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        Some(format!("still waiting for {}{others}: {cause}", first.host))
    }

    /// Says how far the start has come, unless it is over.
    pub fn describe_progress(&self) -> Option<String> {
        let slowest = self.not_running().next()?;
        let started = self.count - self.queue.len() - self.starting;
        Some(format!(
            "rollcall: {started} of {} hosts have started; waiting for {}",
            self.count, slowest.host
        ))
    }
}

fn release(pool: &mut HostPool, spawn: Option<u64>, host: &str, ranks: u32) {
    match spawn {
        Some(_) => pool.release_spawned(host, ranks),
        None => pool.release_launched(host, ranks),
    }
}
