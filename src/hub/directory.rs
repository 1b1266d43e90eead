//! The nodes of a job: where each is, what waits for it, and what it left behind.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::Hub;
use crate::client::call::Wait;
use crate::error::{Result, invalid};
use crate::job::{NamespaceId, NodeId};
use crate::link::Endpoints;
use crate::message::{Timeline, ToNode, encode};
use crate::store::{Fetch, Source};
use crate::util::chunks::Chunks;
use crate::util::time::Time;

#[derive(Debug, Default)]
pub struct Member {
    pub registered_at: Option<Time>,
    /// Known once a rank of it has joined.
    pub endpoints: Option<Endpoints>,
    pub has_departed: bool,
    pub timeline: Option<Timeline>,
    /// Nodes that asked for its endpoints too early.
    askers: Vec<NodeId>,
    /// Nodes that we have relayed for. They have no connection whose end would tell them of its departure.
    correspondents: BTreeSet<NodeId>,
    /// Messages from before it called in.
    early: Vec<Chunks>,
}

impl Hub {
    pub(super) fn send(&mut self, node: NodeId, message: Chunks, now: Time) {
        match self
            .members
            .get_mut(node.0 as usize)
            .filter(|member| !member.has_departed)
        {
            Some(Member {
                registered_at: None,
                early,
                ..
            }) => early.push(message),
            Some(_) => self.links.send(node, message, now),
            None => {}
        }
    }

    pub(super) fn register(
        &mut self,
        node: NodeId,
        namespace: NamespaceId,
        endpoints: Endpoints,
        now: Time,
    ) {
        let mut endpoints = self.reorder(node, endpoints);
        // Only the address that it called from can say whether it still lives.
        endpoints.addresses.truncate(1);
        self.links.set_endpoints(node, endpoints, now);
        let member = &mut self.members[node.0 as usize];
        self.registered += u32::from(member.registered_at.replace(now).is_none());
        let early = std::mem::take(&mut member.early);
        let welcome = ToNode::Welcome {
            on_failure: self.settings.on_failure,
            observing: self.is_observing().then_some(now),
        };
        self.send(
            node,
            encode(&welcome, self.encoded[&namespace].clone()),
            now,
        );
        early
            .into_iter()
            .for_each(|message| self.send(node, message, now));
    }

    pub(super) fn open(&mut self, node: NodeId, endpoints: Endpoints, now: Time) {
        let endpoints = self.reorder(node, endpoints);
        let member = &mut self.members[node.0 as usize];
        member.endpoints = Some(endpoints.clone());
        let askers = std::mem::take(&mut member.askers);
        self.broadcast(
            &ToNode::Located(node, endpoints),
            askers.into_iter().map(|asker| asker.0),
            now,
        );
    }

    pub(super) fn locate(&mut self, asker: NodeId, node: NodeId, now: Time) -> Result<()> {
        let member = self.member(node)?;
        match member.endpoints.clone() {
            _ if member.has_departed => self.tell(asker, &ToNode::Departed(node), now),
            Some(endpoints) => self.tell(asker, &ToNode::Located(node, endpoints), now),
            None => member.askers.push(asker),
        }
        Ok(())
    }

    pub(super) fn relay(
        &mut self,
        from: NodeId,
        to: NodeId,
        frame: Bytes,
        now: Time,
    ) -> Result<()> {
        let member = self.member(to)?;
        member.correspondents.insert(from);
        match member.has_departed {
            true => self.tell(from, &ToNode::Departed(to), now),
            false => self.send(to, encode(&ToNode::Relay(from), vec![frame]), now),
        }
        Ok(())
    }

    /// Answers from what finished nodes left, or passes a search for any rank's key to the others.
    pub(super) fn fetch(&mut self, asker: NodeId, fetch: Fetch, now: Time) -> Result<()> {
        let owner = match fetch.from {
            Source::Process(owner) => owner,
            Source::Any(namespace) => match self
                .table
                .owner_of(namespace, &fetch.key.clone().unwrap_or_default())?
            {
                Some(owner) => owner,
                None => {
                    let nodes = self
                        .world
                        .get(namespace)
                        .ok_or_else(|| invalid("no such namespace"))?
                        .nodes();
                    self.broadcast(&ToNode::Seek(asker, fetch), nodes, now);
                    return Ok(());
                }
            },
        };
        // Left waiting, the asker reports it, and the verdict then names the cause.
        if fetch.wait != Wait::No && self.dooms_those_who_wait(owner) {
            return Ok(());
        }
        let node = self
            .world
            .node_of(owner)
            .ok_or_else(|| invalid("no such rank"))?;
        self.table.open(node)?;
        let block = self
            .table
            .changes(node, [owner].into_iter(), fetch.have)
            .unwrap_or_default();
        self.send(asker, encode(&ToNode::Fetched(fetch.id), block), now);
        Ok(())
    }

    /// A node has left or is lost. Hanging up tells it that it may go.
    pub(super) fn depart(&mut self, node: NodeId, now: Time) {
        let Ok(member) = self.member(node) else {
            return;
        };
        let askers = std::mem::take(&mut member.askers)
            .into_iter()
            .chain(std::mem::take(&mut member.correspondents));
        self.departed += usize::from(!std::mem::replace(&mut member.has_departed, true));
        self.links.forget(node);
        self.broadcast(&ToNode::Departed(node), askers.map(|asker| asker.0), now);
        for name in self.verdicts.forget(node) {
            self.record_ready(node, name, now);
        }
    }

    fn member(&mut self, node: NodeId) -> Result<&mut Member> {
        self.members
            .get_mut(node.0 as usize)
            .ok_or_else(|| invalid("no such node"))
    }

    /// The address that a node called us from is the likeliest to work for others too.
    fn reorder(&self, node: NodeId, mut endpoints: Endpoints) -> Endpoints {
        let source = self.links.source(node);
        endpoints
            .addresses
            .sort_by_key(|address| Some(address.ip()) != source);
        endpoints
    }
}
