//! A spawn from start to end: a rank asks, the launcher places the new ranks, the hub admits their
//! namespace, and the rank is answered once they have all started. If they cannot, it gets an error.

use std::sync::Arc;

use super::{Caller, Hub, HubEvent};
use crate::client::call::{Answer, Spawn};
use crate::error::{ErrorKind, Result};
use crate::job::layout::Layout;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, NodeId};
use crate::message::ToNode;
use crate::util::text::one_line;

impl Hub {
    /// The launcher is starting a spawn's ranks like this. Returns the number of their first node.
    pub fn spawned(&mut self, id: u64, layout: Layout) -> Result<NodeId> {
        let namespace = self.spawns.make_namespace(id, layout, &self.world)?;
        let namespace = self.admit(namespace)?;
        self.spawns.begin_start(id, &namespace);
        Ok(namespace.first_node)
    }

    /// The launcher cannot start them, whether or not it has called [`Self::spawned`].
    pub fn spawn_failed(&mut self, id: u64, reason: &str) {
        if let Some(caller) = self.spawns.take_request(id) {
            self.refuse_spawn(caller, reason);
        } else if let Some(namespace) = self.spawns.namespace_of(id) {
            self.cancel_spawn(namespace, reason);
        }
    }

    pub(super) fn handle_spawn(&mut self, caller: Caller, request: Spawn) {
        match self.spawns.request(caller, &request) {
            Ok(id) => self.events.push(HubEvent::Spawn { id, request }),
            Err(error) => {
                self.refuse_spawn(caller, &error.message);
            }
        }
    }

    pub(super) fn handle_started(&mut self, node: NodeId, namespace: &Arc<Namespace>) {
        if let Some(caller) = self.spawns.handle_started(namespace.id, node) {
            self.answer(caller, Ok(Answer::Namespace(namespace.clone())));
        }
    }

    /// Gives the parent an error, and kills the ranks that did start, unless all have started.
    pub(super) fn cancel_spawn(&mut self, namespace: NamespaceId, reason: &str) {
        if let Some(caller) = self.spawns.take_starting(namespace) {
            let message = self.refuse_spawn(caller, reason);
            self.dismiss_spawn(namespace, 0, message);
        }
    }

    /// Kills the ranks of one spawn, and lets the rest of the job go on.
    pub(super) fn dismiss_spawn(&mut self, namespace: NamespaceId, status: i32, message: String) {
        let Some(id) = self.spawns.dismiss(namespace) else {
            return;
        };
        let nodes = self.world.get(namespace).map(|namespace| namespace.nodes());
        let end = ToNode::End(status, message);
        for node in nodes.unwrap_or_default().map(NodeId) {
            if self.directory.is_registered(node) {
                self.directory.send(node, &end);
            } else {
                // The launcher may never start it now.
                self.depart(node);
            }
        }
        self.events.push(HubEvent::SpawnEnded { id, status });
    }

    /// Returns the line that the user is shown.
    fn refuse_spawn(&mut self, caller: Caller, reason: &str) -> String {
        let parent = self.world.describe(caller.process);
        let message = one_line(&format!("{parent} could not spawn: {reason}"));
        self.events.message(&message);
        self.answer(caller, Err(ErrorKind::System.because(&message)));
        message
    }
}
