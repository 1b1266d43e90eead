//! The state of each spawn: requested, starting, running or dismissed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::Caller;
use crate::client::call::{Program, Spawn};
use crate::error::{Result, invalid};
use crate::job::layout::Layout;
use crate::job::world::{Namespace, World};
use crate::job::{Exit, NamespaceId, NodeId};
use crate::limits;
use crate::message::{Readiness, Stage, Termination};

/// A spawn that the launcher has yet to place.
#[derive(Debug)]
struct UnplacedSpawn {
    caller: Caller,
    sizes: Vec<u32>,
    preset: Vec<(Bytes, Bytes)>,
    readiness: Readiness,
}

/// A spawn whose parent waits for its ranks to start.
#[derive(Debug)]
struct Starting {
    caller: Caller,
    readiness: Readiness,
    unready: BTreeSet<NodeId>,
}

#[derive(Debug, Default)]
pub struct Spawns {
    last_id: u64,
    requests: BTreeMap<u64, UnplacedSpawn>,
    starting: BTreeMap<NamespaceId, Starting>,
    /// The launcher's name for each spawn that was placed and has not been dismissed.
    ids: BTreeMap<NamespaceId, u64>,
    dismissed: BTreeSet<NamespaceId>,
    /// The number by which every namespace knows a host. Filled at the first spawn.
    host_ids: BTreeMap<String, u32>,
    next_host_id: u32,
}

impl Spawns {
    /// Whether the launcher owes no answer.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Checks a rank's request, and returns the id under which the launcher is to get it.
    pub fn request(&mut self, caller: Caller, spawn: &Spawn) -> Result<u64> {
        if let Some(refusal) = &spawn.refusal {
            return Err(invalid(refusal));
        }
        let sizes: Vec<_> = spawn.programs.iter().map(|program| program.ranks).collect();
        let total: u64 = sizes.iter().copied().map(u64::from).sum();
        let is_sound = |program: &Program| {
            program.ranks > 0 && program.command.first().is_some_and(|name| !name.is_empty())
        };
        if total == 0 || total > limits::RANKS.into() || !spawn.programs.iter().all(is_sound) {
            return Err(invalid(format!(
                "every program needs a name, and a spawn 1 to {} ranks",
                limits::RANKS
            )));
        }
        limits::check("pending spawns", self.requests.len(), limits::PENDING)?;
        let readiness = if spawn.awaits_children {
            Readiness::Joined
        } else {
            Readiness::Running
        };
        let request = UnplacedSpawn {
            caller,
            sizes,
            preset: spawn.preset.clone(),
            readiness,
        };
        self.last_id += 1;
        self.requests.insert(self.last_id, request);
        Ok(self.last_id)
    }

    /// Drops a request that was not placed, and returns who made it.
    pub fn take_request(&mut self, id: u64) -> Option<Caller> {
        Some(self.requests.remove(&id)?.caller)
    }

    /// The namespace of a request that the launcher has placed like this.
    pub fn make_namespace(&mut self, id: u64, layout: Layout, world: &World) -> Result<Namespace> {
        let not_pending = || invalid(format!("no spawn {id} is pending"));
        let request = self.requests.get(&id).ok_or_else(not_pending)?;
        let parent = request.caller.process;
        let parent_name = &world.get(parent.namespace).ok_or_else(not_pending)?.name;
        let first = world.get(NamespaceId(0)).ok_or_else(not_pending)?;
        let number = world.iter().len() as u32;
        let mut namespace = Namespace {
            id: NamespaceId(number),
            name: format!("{}@{number}", first.name),
            first_node: NodeId(world.node_count()),
            universe: first.universe.max(layout.size()),
            layout: layout.with_programs(&request.sizes)?,
            parent: Some((parent_name.clone(), parent.rank)),
            host_ids: Vec::new(),
            preset: request.preset.clone(),
        };
        if self.host_ids.is_empty() {
            self.number_hosts(first);
        }
        namespace.host_ids = self.number_hosts(&namespace);
        Ok(namespace)
    }

    /// The hub has admitted the namespace of a request.
    pub fn begin_start(&mut self, id: u64, namespace: &Namespace) {
        let Some(request) = self.requests.remove(&id) else {
            return;
        };
        let starting = Starting {
            caller: request.caller,
            readiness: request.readiness,
            unready: namespace.nodes().map(NodeId).collect(),
        };
        self.starting.insert(namespace.id, starting);
        self.ids.insert(namespace.id, id);
    }

    pub fn is_starting(&self, namespace: NamespaceId) -> bool {
        self.starting.contains_key(&namespace)
    }

    /// The namespace of a spawn that is starting.
    pub fn namespace_of(&self, id: u64) -> Option<NamespaceId> {
        let mut starting = self.starting.keys().copied();
        starting.find(|namespace| self.ids.get(namespace) == Some(&id))
    }

    pub fn readiness(&self, namespace: NamespaceId) -> Option<Readiness> {
        Some(self.starting.get(&namespace)?.readiness)
    }

    /// Returns the parent if this was the last node that it waited for.
    pub fn handle_started(&mut self, namespace: NamespaceId, node: NodeId) -> Option<Caller> {
        let unready = &mut self.starting.get_mut(&namespace)?.unready;
        unready.remove(&node);
        if !unready.is_empty() {
            return None;
        }
        self.take_starting(namespace)
    }

    /// Whether a rank that is gone like this keeps its spawn from starting.
    pub fn fails_start(
        &self,
        namespace: NamespaceId,
        termination: Termination,
        is_lost: bool,
    ) -> bool {
        let Some(starting) = self.starting.get(&namespace) else {
            return false;
        };
        let has_failed = termination.exit.and_then(Exit::failure).is_some();
        let had_to_join = starting.readiness == Readiness::Joined;
        is_lost || (termination.stage == Stage::Expected && (has_failed || had_to_join))
    }

    /// Stops waiting for a spawn to start, and returns its parent.
    pub fn take_starting(&mut self, namespace: NamespaceId) -> Option<Caller> {
        Some(self.starting.remove(&namespace)?.caller)
    }

    /// From now on, what becomes of its ranks does not concern the job. Returns the launcher's id for
    /// it, the first time.
    pub fn dismiss(&mut self, namespace: NamespaceId) -> Option<u64> {
        let id = self.ids.remove(&namespace)?;
        self.dismissed.insert(namespace);
        Some(id)
    }

    pub fn is_dismissed(&self, namespace: NamespaceId) -> bool {
        self.dismissed.contains(&namespace)
    }

    fn number_hosts(&mut self, namespace: &Namespace) -> Vec<u32> {
        let (mut ids, mut used) = (Vec::new(), BTreeSet::new());
        for node in namespace.nodes() {
            let host = namespace.host(NodeId(node)).unwrap_or_default();
            let mut id = *self.host_ids.entry(host).or_insert(self.next_host_id);
            // Within a namespace, two nodes differ even if they have one name.
            if used.contains(&id) {
                id = self.next_host_id;
            }
            self.next_host_id = self.next_host_id.max(id + 1);
            used.insert(id);
            ids.push(id);
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::hostlist::HostList;
    use crate::testing::{process, request, world};

    const PARENT: Caller = Caller {
        node: NodeId(0),
        request: request(1, 0),
        process: process(0),
    };

    /// A job on n1 to n3 that has spawned a rank each on n3 and n9.
    fn starting(awaits_children: bool) -> (Spawns, Namespace) {
        let program = Program {
            command: vec!["child".into()],
            ranks: 2,
            ..Program::default()
        };
        let spawn = Spawn {
            programs: vec![program],
            awaits_children,
            ..Spawn::default()
        };
        let mut spawns = Spawns::default();
        let id = spawns.request(PARENT, &spawn).unwrap();
        let layout = Layout::blocks(HostList::parse("n3,n9").unwrap(), 2).unwrap();
        let namespace = spawns.make_namespace(id, layout, &world(3, 3)).unwrap();
        spawns.begin_start(id, &namespace);
        (spawns, namespace)
    }

    #[test]
    fn a_host_keeps_its_number_in_every_namespace() {
        assert_eq!(starting(true).1.host_ids, [2, 3]);
    }

    #[test]
    fn the_parent_is_answered_when_the_last_node_has_started() {
        let (mut spawns, namespace) = starting(true);
        assert_eq!(spawns.handle_started(namespace.id, NodeId(3)), None);
        assert_eq!(spawns.handle_started(namespace.id, NodeId(4)), Some(PARENT));
        assert!(!spawns.is_starting(namespace.id));
    }

    #[test]
    fn only_the_children_of_mpi_must_join() {
        let exited = |code| Termination {
            stage: Stage::Expected,
            exit: Some(Exit::Code(code)),
            is_detached: false,
        };
        for awaits_children in [false, true] {
            let (spawns, namespace) = starting(awaits_children);
            let fails = |code| spawns.fails_start(namespace.id, exited(code), false);
            assert_eq!((fails(0), fails(127)), (awaits_children, true));
        }
    }
}
