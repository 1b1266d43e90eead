//! Spawns: a rank asks, the launcher starts the ranks, and the hub admits their namespace.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::{Hub, HubEvent};
use crate::client::call::{Answer, RequestId, Spawn};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::layout::Layout;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, NodeId, Rank};
use crate::limits;
use crate::util::text::one_line;
use crate::util::time::Time;

#[derive(Debug)]
struct Request {
    node: NodeId,
    request_id: RequestId,
    parent: (String, Rank),
    sizes: Vec<u32>,
    preset: Vec<(Bytes, Bytes)>,
    by_mpi: bool,
}

#[derive(Debug, Default)]
pub struct Spawns {
    requests: BTreeMap<u64, Request>,
    last: u64,
    /// Namespaces whose parents wait for them inside MPI, where we cannot see it.
    pub awaited: BTreeSet<NamespaceId>,
}

impl Spawns {
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Hub {
    /// The launcher is starting a spawn's ranks like this. Returns the number of their first node.
    pub fn spawned(&mut self, id: u64, layout: Layout, now: Time) -> Result<NodeId> {
        let request = self
            .spawns
            .requests
            .get(&id)
            .ok_or_else(|| invalid(format!("no spawn {id} is pending")))?;
        let first = self
            .world
            .get(NamespaceId(0))
            .ok_or_else(|| invalid("the job has no namespace"))?;
        let number = self.world.iter().len() as u32;
        let namespace = Namespace {
            id: NamespaceId(number),
            name: format!("{}@{number}", first.name),
            first_node: NodeId(self.members.len() as u32),
            universe: first.universe.max(layout.size()),
            layout: layout.with_programs(&request.sizes)?,
            parent: Some(request.parent.clone()),
            host_ids: Vec::new(),
            preset: request.preset.clone(),
        };
        let namespace = self.admit(namespace)?;
        if let Some(request) = self.spawns.requests.remove(&id) {
            self.spawns
                .awaited
                .extend(request.by_mpi.then_some(namespace.id));
            self.answer(
                request.node,
                request.request_id,
                Ok(Answer::Namespace(namespace.clone())),
                now,
            );
        }
        Ok(namespace.first_node)
    }

    /// The launcher cannot start them.
    pub fn spawn_failed(&mut self, id: u64, reason: &str, now: Time) {
        let Some(Request {
            node,
            request_id,
            parent,
            ..
        }) = self.spawns.requests.remove(&id)
        else {
            return;
        };
        let message = one_line(&format!(
            "rank {} on {} could not spawn: {reason}",
            parent.1,
            self.world.host(node)
        ));
        self.events.push_back(HubEvent::Message(message.clone()));
        self.answer(
            node,
            request_id,
            Err(ErrorKind::System.because(message)),
            now,
        );
    }

    pub(super) fn request_spawn(
        &mut self,
        node: NodeId,
        request_id: RequestId,
        parent: (String, Rank),
        request: Spawn,
        now: Time,
    ) {
        let sizes: Vec<_> = request
            .programs
            .iter()
            .map(|program| program.ranks)
            .collect();
        let total: u64 = sizes.iter().copied().map(u64::from).sum();
        let is_sound = (1..=limits::RANKS.into()).contains(&total)
            && request.programs.iter().all(|program| {
                program.ranks > 0 && program.command.first().is_some_and(|name| !name.is_empty())
            });
        let mut variables = request
            .programs
            .iter()
            .flat_map(|program| &program.environment);
        let by_mpi =
            !request.preset.is_empty() || variables.any(|(name, _)| name == "OMPI_PARENT_PORT");
        self.spawns.last += 1;
        let id = self.spawns.last;
        self.spawns.requests.insert(
            id,
            Request {
                node,
                request_id,
                parent,
                sizes,
                preset: request.preset.clone(),
                by_mpi,
            },
        );
        match is_sound {
            true => self.events.push_back(HubEvent::Spawn { id, request }),
            false => self.spawn_failed(
                id,
                &format!(
                    "every program needs a name, and a spawn 1 to {} ranks",
                    limits::RANKS
                ),
                now,
            ),
        }
    }
}
