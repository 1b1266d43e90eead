//! Which peers have links, which may never have one, and which links have work to do.

use std::collections::{BTreeMap, VecDeque};

use super::handshake::Greeting;
use super::peer_link::Link;
use super::types::Identity;
use crate::error::{Result, invalid};
use crate::job::NodeId;
use crate::limits;
use crate::settings::Path;
use crate::util::time::{Time, Timers};

#[derive(Debug)]
pub struct LinkTable {
    own: NodeId,
    /// Nodes from this number up are refused.
    admitted: u32,
    slots: BTreeMap<NodeId, Slot>,
    /// Nodes that have left, and how their links were used. These never open again.
    forgotten: BTreeMap<NodeId, Option<(Path, u32)>>,
    /// The links that are to be advanced.
    ready: VecDeque<NodeId>,
    timers: Timers<NodeId>,
}

#[derive(Debug)]
struct Slot {
    link: Link,
    /// Whether it is in `ready`.
    is_ready: bool,
    /// Its earliest timer.
    wakes_at: Option<Time>,
}

impl LinkTable {
    pub fn new(own: NodeId) -> Self {
        Self {
            own,
            admitted: limits::NODES,
            slots: BTreeMap::new(),
            forgotten: BTreeMap::new(),
            ready: VecDeque::new(),
            timers: Timers::default(),
        }
    }

    /// Lets nodes numbered below `nodes` in.
    pub fn admit(&mut self, nodes: u32) {
        self.admitted = nodes;
    }

    /// How many of the admitted nodes have no link.
    pub fn absent(&self) -> usize {
        (self.admitted as usize).saturating_sub(self.slots.len())
    }

    /// Checks that a greeting is meant for us, and comes from a node that may join.
    pub fn check(&self, greeting: &Greeting) -> Result<()> {
        let (from, to) = (greeting.from, greeting.to);
        if to != self.own || !self.is_admitted(from) {
            return Err(invalid(format!("node {} called node {}", from.0, to.0)));
        }
        let known = self.get(from).and_then(Link::instance);
        if known.is_some_and(|known| known != greeting.instance) {
            return Err(invalid(format!("another process is node {}", from.0)));
        }
        Ok(())
    }

    pub fn get(&self, peer: NodeId) -> Option<&Link> {
        self.slots.get(&peer).map(|slot| &slot.link)
    }

    /// A link, without making it ready.
    pub fn get_mut(&mut self, peer: NodeId) -> Option<&mut Link> {
        self.slots.get_mut(&peer).map(|slot| &mut slot.link)
    }

    /// A link that is about to change, made if need be. It will come out of [`Self::poll_ready`].
    pub fn edit(&mut self, peer: NodeId, identity: &Identity) -> Option<&mut Link> {
        if !self.is_admitted(peer) {
            return None;
        }
        let slot = self.slots.entry(peer).or_insert_with(|| Slot {
            link: Link::new(peer, identity),
            is_ready: false,
            wakes_at: None,
        });
        if !slot.is_ready {
            slot.is_ready = true;
            self.ready.push_back(peer);
        }
        Some(&mut slot.link)
    }

    /// The links to other nodes, which is all but the one to the hub.
    pub fn node_links(&self) -> impl Iterator<Item = (NodeId, &Link)> {
        let links = self.slots.iter().map(|(peer, slot)| (*peer, &slot.link));
        links.filter(|(peer, _)| *peer != NodeId::HUB)
    }

    /// Refuses a peer from now on, and returns its link.
    pub fn forget(&mut self, peer: NodeId) -> Option<Link> {
        let usage = self.forgotten.entry(peer).or_default();
        let link = self.slots.remove(&peer)?.link;
        *usage = link.usage();
        Some(link)
    }

    pub fn has_forgotten(&self, peer: NodeId) -> bool {
        self.forgotten.contains_key(&peer)
    }

    /// For each link to another node that we ever sent on: the last path, and how often one failed.
    pub fn usage(&self) -> impl Iterator<Item = (NodeId, Path, u32)> {
        let open = self.node_links().map(|(peer, link)| (peer, link.usage()));
        let forgotten = self.forgotten.iter().map(|(peer, usage)| (*peer, *usage));
        open.chain(forgotten).filter_map(|(peer, usage)| {
            let (path, reconnects) = usage?;
            (peer != NodeId::HUB).then_some((peer, path, reconnects))
        })
    }

    /// The next link that has changed, or whose time has come.
    pub fn poll_ready(&mut self, now: Time) -> Option<(NodeId, &mut Link)> {
        loop {
            let peer = self.ready.pop_front().or_else(|| self.timers.due(now))?;
            if self.slots.contains_key(&peer) {
                let slot = self.slots.get_mut(&peer)?;
                slot.is_ready = false;
                slot.wakes_at.take_if(|time| *time <= now);
                return Some((peer, &mut slot.link));
            }
        }
    }

    /// Has a link come out of [`Self::poll_ready`] no later than `time`.
    pub fn wake_at(&mut self, peer: NodeId, time: Time) {
        if let Some(slot) = self.slots.get_mut(&peer)
            && slot.wakes_at.is_none_or(|earlier| time < earlier)
        {
            slot.wakes_at = Some(time);
            self.timers.set(time, peer);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    fn is_admitted(&self, peer: NodeId) -> bool {
        let is_of_job = peer == NodeId::HUB || peer.0 < self.admitted;
        is_of_job && peer != self.own && !self.has_forgotten(peer)
    }
}
