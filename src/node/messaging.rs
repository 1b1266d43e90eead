//! Letters between programs that link the library. They are ordered per pair, and a sender may be
//! only so far ahead of what the receiving program has taken.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::Node;
use crate::error::{ErrorKind, Result, invalid};
use crate::job::{NodeId, Rank};
use crate::limits;
use crate::message::ToPeer;
use crate::util::time::Time;

/// A sender stops once this much is untaken, so one letter of any size always fits.
const ALLOWANCE: usize = 16 << 20;
/// What a letter weighs beyond its data.
const ENVELOPE: usize = 128;

/// A message from another rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its sender.
    pub from: u32,
    /// The sender's label for it.
    pub tag: u32,
    /// Its content.
    pub data: Bytes,
}

#[derive(Debug, Default)]
pub struct Mail {
    inbox: VecDeque<(NodeId, Message)>,
    inbox_weight: usize,
    /// What each node has yet to take from us, and what we took but have not yet credited.
    untaken: BTreeMap<NodeId, usize>,
    uncredited: BTreeMap<NodeId, usize>,
    /// The node that a send last found no room for.
    blocked: Option<NodeId>,
}

impl Mail {
    pub fn arrive(&mut self, node: NodeId, letter: Message, limit: usize) -> Result<()> {
        self.inbox_weight += letter.data.len() + ENVELOPE;
        limits::check(
            "bytes of letters that were not received",
            self.inbox_weight,
            limit,
        )?;
        self.inbox.push_back((node, letter));
        Ok(())
    }

    pub fn credit(&mut self, node: NodeId, weight: usize) {
        self.untaken
            .entry(node)
            .and_modify(|untaken| *untaken = untaken.saturating_sub(weight));
    }

    pub fn has_news(&self) -> bool {
        !self.inbox.is_empty() || self.blocked.is_some_and(|node| self.has_room(node))
    }

    fn has_room(&self, node: NodeId) -> bool {
        self.untaken
            .get(&node)
            .is_none_or(|untaken| *untaken <= ALLOWANCE + ENVELOPE)
    }
}

impl Node {
    /// Sends a letter if there is room for it, and returns whether there was.
    pub fn send_message(
        &mut self,
        from: Rank,
        to: Rank,
        tag: u32,
        data: &[u8],
        now: Time,
    ) -> Result<bool> {
        let namespace = &self.here.namespace;
        let node = namespace.node_of(to).ok_or_else(|| {
            invalid(format!(
                "there is no rank {to} among {}",
                namespace.layout.size()
            ))
        })?;
        limits::check("bytes in a message", data.len(), limits::VALUE)?;
        if self.links.has_forgotten(node) {
            return Err(ErrorKind::Gone.because(format!(
                "{} has left",
                self.here.world.describe(namespace.process(to))
            )));
        }
        self.mail.blocked = (!self.mail.has_room(node)).then_some(node);
        if self.mail.blocked.is_some() {
            return Ok(false);
        }
        let mut copy = self.links.pool.take(data.len())?;
        copy.extend_from_slice(data);
        let copy = self.links.pool.lend(copy);
        *self.mail.untaken.entry(node).or_default() += data.len() + ENVELOPE;
        match node == self.here.node {
            true => self.mail.arrive(
                node,
                Message {
                    from: from.0,
                    tag,
                    data: copy,
                },
                self.settings.memory_limit,
            )?,
            false => self.tell(node, &ToPeer::Message { rank: from, tag }, vec![copy], now),
        }
        Ok(true)
    }

    /// Takes the oldest letter.
    pub fn poll_message(&mut self, now: Time) -> Option<Message> {
        let (node, letter) = self.mail.inbox.pop_front()?;
        let weight = letter.data.len() + ENVELOPE;
        self.mail.inbox_weight -= weight;
        let uncredited = self.mail.uncredited.entry(node).or_default();
        *uncredited += weight;
        if *uncredited >= ALLOWANCE / 8 {
            match std::mem::take(uncredited) {
                weight if node == self.here.node => self.mail.credit(node, weight),
                weight => self.tell(node, &ToPeer::Credit(weight), Vec::new(), now),
            }
        }
        Some(letter)
    }
}
