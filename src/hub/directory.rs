//! The nodes of a job: where each is, who wants to know, and the messages on their way to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use crate::error::{Result, invalid};
use crate::job::world::Namespace;
use crate::job::{NamespaceId, NodeId};
use crate::link::Endpoints;
use crate::message::{ToNode, Welcome, encode};
use crate::util::chunks::Chunks;

#[derive(Debug, Default)]
struct Member {
    is_registered: bool,
    /// Known once a rank of it has joined.
    endpoints: Option<Endpoints>,
    has_departed: bool,
    /// Nodes that asked for its endpoints too early.
    askers: BTreeSet<NodeId>,
    /// Nodes that we have relayed for. They have no connection whose end would tell them of its departure.
    relay_senders: BTreeSet<NodeId>,
    /// Messages from before it registered.
    early: Vec<Chunks>,
}

#[derive(Debug, Default)]
pub struct Directory {
    members: Vec<Member>,
    /// Each namespace as its nodes are sent it, encoded once.
    namespaces: BTreeMap<NamespaceId, Chunks>,
    registered: u32,
    departed: usize,
    is_any_open: bool,
    transmits: VecDeque<(NodeId, Chunks)>,
}

impl Directory {
    pub fn admit(&mut self, namespace: &Namespace) {
        let count = namespace.nodes().end as usize;
        self.members.resize_with(count, Member::default);
        let encoded = encode(namespace, Vec::new());
        self.namespaces.insert(namespace.id, encoded);
    }

    /// Every node that was ever admitted.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.members.len() as u32).map(NodeId)
    }

    pub fn registered(&self) -> u32 {
        self.registered
    }

    pub fn is_registered(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|member| member.is_registered)
    }

    /// Whether a rank of it has ever joined.
    pub fn is_open(&self, node: NodeId) -> bool {
        self.get(node)
            .is_some_and(|member| member.endpoints.is_some())
    }

    pub fn is_any_open(&self) -> bool {
        self.is_any_open
    }

    pub fn has_departed(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|member| member.has_departed)
    }

    pub fn is_deserted(&self) -> bool {
        self.departed == self.members.len()
    }

    /// Sends a node its welcome, and then whatever was waiting for it.
    pub fn register(&mut self, node: NodeId, namespace: NamespaceId, welcome: Welcome) {
        let Ok(member) = self.member(node) else {
            return;
        };
        let early = std::mem::take(&mut member.early);
        if !member.is_registered {
            member.is_registered = true;
            self.registered += 1;
        }
        let namespace = self.namespaces.get(&namespace).cloned();
        let welcome = encode(&ToNode::Welcome(welcome), namespace.unwrap_or_default());
        self.send_encoded(node, welcome);
        for message in early {
            self.send_encoded(node, message);
        }
    }

    pub fn open(&mut self, node: NodeId, endpoints: Endpoints) -> Result<()> {
        let member = self.member(node)?;
        member.endpoints = Some(endpoints.clone());
        let askers = std::mem::take(&mut member.askers);
        self.is_any_open = true;
        self.broadcast(askers, &ToNode::Located(node, endpoints));
        Ok(())
    }

    /// Tells `asker` where `node` is, now or once that is known.
    pub fn locate(&mut self, asker: NodeId, node: NodeId) -> Result<()> {
        self.member(asker)?;
        let member = self.member(node)?;
        if member.has_departed {
            self.send(asker, &ToNode::Departed(node));
        } else if let Some(endpoints) = member.endpoints.clone() {
            self.send(asker, &ToNode::Located(node, endpoints));
        } else {
            member.askers.insert(asker);
        }
        Ok(())
    }

    pub fn relay(&mut self, from: NodeId, to: NodeId, frame: Bytes) -> Result<()> {
        let member = self.member(to)?;
        if member.has_departed {
            self.send(from, &ToNode::Departed(to));
        } else {
            member.relay_senders.insert(from);
            self.send_encoded(to, encode(&ToNode::Relay(from), vec![frame]));
        }
        Ok(())
    }

    /// Tells those who would otherwise wait for it.
    pub fn depart(&mut self, node: NodeId) {
        let Ok(member) = self.member(node) else {
            return;
        };
        if member.has_departed {
            return;
        }
        member.has_departed = true;
        member.early.clear();
        let mut waiting = std::mem::take(&mut member.askers);
        waiting.append(&mut member.relay_senders);
        self.departed += 1;
        self.broadcast(waiting, &ToNode::Departed(node));
    }

    pub fn send(&mut self, node: NodeId, message: &ToNode) {
        self.send_encoded(node, encode(message, Vec::new()));
    }

    pub fn broadcast(&mut self, nodes: impl IntoIterator<Item = NodeId>, message: &ToNode) {
        let message = encode(message, Vec::new());
        for node in nodes {
            self.send_encoded(node, message.clone());
        }
    }

    /// A message for a node that has left is dropped.
    pub fn send_encoded(&mut self, node: NodeId, message: Chunks) {
        match self.members.get_mut(node.0 as usize) {
            Some(member) if member.has_departed => {}
            Some(member) if !member.is_registered => member.early.push(message),
            Some(_) => self.transmits.push_back((node, message)),
            None => {}
        }
    }

    /// The next message for a link.
    pub fn poll_transmit(&mut self) -> Option<(NodeId, Chunks)> {
        self.transmits.pop_front()
    }

    fn get(&self, node: NodeId) -> Option<&Member> {
        self.members.get(node.0 as usize)
    }

    fn member(&mut self, node: NodeId) -> Result<&mut Member> {
        let member = self.members.get_mut(node.0 as usize);
        member.ok_or_else(|| invalid("no such node"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::decode;
    use crate::settings::OnFailure;
    use crate::testing::node_info;

    fn sent(directory: &mut Directory) -> Vec<(NodeId, ToNode)> {
        let read = |chunks: Chunks| decode(&chunks.concat().into()).unwrap().0;
        let all = std::iter::from_fn(|| directory.poll_transmit());
        all.map(|(node, chunks)| (node, read(chunks))).collect()
    }

    #[test]
    fn an_early_asker_is_welcomed_first_and_learns_of_a_departure() {
        let mut directory = Directory::default();
        directory.admit(&node_info(2, 2).namespace);
        directory.locate(NodeId(0), NodeId(1)).unwrap();
        directory.depart(NodeId(1));
        assert!(sent(&mut directory).is_empty());
        let welcome = Welcome {
            on_failure: OnFailure::Abort,
            observing: None,
            readiness: None,
        };
        directory.register(NodeId(0), NamespaceId(0), welcome);
        assert!(matches!(
            sent(&mut directory)[..],
            [
                (NodeId(0), ToNode::Welcome(_)),
                (NodeId(0), ToNode::Departed(NodeId(1)))
            ]
        ));
    }
}
