//! Messages between programs that link the library, in order for each pair, with flow control.
//!
//! A program may be only so far ahead of what each receiver has taken. Of those messages, as many as
//! fit in the sender's window travel at once; all windows together take a quarter of the receiver's
//! memory limit. Any other message stays with its sender until the receiver grants it space. So any
//! number of senders can only block on a slow receiver, and never exhaust it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use crate::error::Result;
use crate::job::{NodeId, Rank};
use crate::limits;
use crate::message::Packet;
use crate::util::chunks::Chunks;

/// A program's sends block once this much is untaken, so one message of any size always fits.
const ALLOWANCE: usize = 16 << 20;
/// What a message counts for beyond its data.
const OVERHEAD: usize = 128;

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

impl Message {
    fn size(&self) -> usize {
        self.data.len() + OVERHEAD
    }
}

/// Our messages to one node.
#[derive(Debug, Default)]
struct Outgoing {
    /// The size of those that have left and are not yet credited.
    in_flight: usize,
    /// Those that wait for a grant, which the first has asked for, and their size.
    held: VecDeque<Message>,
    held_size: usize,
}

/// One node's messages to us.
#[derive(Debug, Default)]
struct Incoming {
    /// The size of those that our program has taken since the last credit.
    uncredited: usize,
    /// The space that is set aside for its next message.
    granted: usize,
}

#[derive(Debug)]
struct Received {
    node: NodeId,
    message: Message,
    /// The granted space that it uses.
    granted: usize,
}

#[derive(Debug)]
pub struct Messaging {
    us: NodeId,
    memory_limit: usize,
    window: usize,
    outgoing: BTreeMap<NodeId, Outgoing>,
    /// Nodes that a send found no space for, and those of them that now have space.
    blocked: BTreeSet<NodeId>,
    unblocked: BTreeSet<NodeId>,
    incoming: BTreeMap<NodeId, Incoming>,
    inbox: VecDeque<Received>,
    inbox_size: usize,
    /// Requests that wait for a grant, and the space of the grants that are in use.
    requests: VecDeque<(NodeId, usize)>,
    granted: usize,
    packets: VecDeque<(NodeId, Packet, Chunks)>,
}

impl Messaging {
    /// For a namespace of so many nodes.
    pub fn new(us: NodeId, nodes: usize, memory_limit: usize) -> Self {
        Self {
            us,
            memory_limit,
            window: (memory_limit / 4 / nodes.max(1)).min(2 * ALLOWANCE),
            outgoing: BTreeMap::new(),
            blocked: BTreeSet::new(),
            unblocked: BTreeSet::new(),
            incoming: BTreeMap::new(),
            inbox: VecDeque::new(),
            inbox_size: 0,
            requests: VecDeque::new(),
            granted: 0,
            packets: VecDeque::new(),
        }
    }

    /// Whether a message may be sent to a node. If not, that there is space again will be news.
    pub fn check_space(&mut self, node: NodeId) -> bool {
        self.unblocked.remove(&node);
        let has_space = self.has_space(node);
        if !has_space {
            self.blocked.insert(node);
        }
        has_space
    }

    pub fn send(&mut self, node: NodeId, message: Message) -> Result<()> {
        let outgoing = self.outgoing.entry(node).or_default();
        if node == self.us {
            outgoing.in_flight += message.size();
            return self.receive(node, message, false);
        }
        outgoing.held_size += message.size();
        outgoing.held.push_back(message);
        if outgoing.held.len() == 1 {
            self.transmit(node, false);
        }
        Ok(())
    }

    pub fn handle_packet(&mut self, node: NodeId, packet: Packet, data: Bytes) -> Result<()> {
        match packet {
            Packet::Data {
                from,
                tag,
                is_granted,
            } => {
                let from = from.0;
                self.receive(node, Message { from, tag, data }, is_granted)?;
            }
            Packet::Credit(size) => self.credit(node, size),
            Packet::Request(size) => {
                limits::check("bytes in a message", size, limits::VALUE + OVERHEAD)?;
                let waiting = self.requests.len();
                limits::check("waiting senders", waiting, limits::NODES as usize)?;
                self.incoming.entry(node).or_default();
                self.requests.push_back((node, size));
                self.grant();
            }
            Packet::Grant => self.transmit(node, true),
        }
        Ok(())
    }

    /// Drops all that we have for a node that is gone, and all that was set aside for it.
    pub fn forget(&mut self, node: NodeId) {
        self.outgoing.remove(&node);
        if self.blocked.remove(&node) {
            self.unblocked.insert(node);
        }
        if let Some(incoming) = self.incoming.remove(&node) {
            self.granted -= incoming.granted;
            self.requests.retain(|(sender, _)| *sender != node);
            self.grant();
        }
    }

    /// Takes the oldest message.
    pub fn poll_message(&mut self) -> Option<Message> {
        let received = self.inbox.pop_front()?;
        let (node, size) = (received.node, received.message.size());
        self.inbox_size -= size;
        self.granted -= received.granted;
        let incoming = self.incoming.entry(node).or_default();
        incoming.uncredited += size;
        if incoming.uncredited >= self.window / 16 {
            let credit = std::mem::take(&mut incoming.uncredited);
            if node == self.us {
                self.credit(node, credit);
            } else {
                self.queue(node, Packet::Credit(credit));
            }
        }
        self.grant();
        Some(received.message)
    }

    /// The next packet for another node, with its payload.
    pub fn poll_packet(&mut self) -> Option<(NodeId, Packet, Chunks)> {
        self.packets.pop_front()
    }

    /// Whether a receive, or a send that found no space, would now succeed.
    pub fn has_output(&self) -> bool {
        !self.inbox.is_empty() || !self.unblocked.is_empty()
    }

    /// Whether any message has yet to leave.
    pub fn is_holding(&self) -> bool {
        let mut all = self.outgoing.values();
        all.any(|outgoing| !outgoing.held.is_empty())
    }

    /// The nodes that may be waiting for our program to take their messages.
    pub fn senders(&self) -> BTreeSet<NodeId> {
        let untaken = self.inbox.iter().map(|received| received.node);
        let requesting = self.requests.iter().map(|(node, _)| *node);
        let granted = self.incoming.iter().filter(|(_, from)| from.granted > 0);
        let senders = untaken.chain(requesting);
        senders.chain(granted.map(|(node, _)| *node)).collect()
    }

    fn has_space(&self, node: NodeId) -> bool {
        let outgoing = self.outgoing.get(&node);
        outgoing.is_none_or(|to| to.in_flight + to.held_size <= ALLOWANCE + OVERHEAD)
    }

    /// Sends the held messages that may go, and asks for a grant for the first that may not.
    fn transmit(&mut self, node: NodeId, mut is_granted: bool) {
        let Some(outgoing) = self.outgoing.get_mut(&node) else {
            return;
        };
        while let Some(message) = outgoing.held.pop_front() {
            let size = message.size();
            if !is_granted && outgoing.in_flight + size > self.window {
                outgoing.held.push_front(message);
                return self.queue(node, Packet::Request(size));
            }
            outgoing.held_size -= size;
            outgoing.in_flight += size;
            let packet = Packet::Data {
                from: Rank(message.from),
                tag: message.tag,
                is_granted,
            };
            self.packets.push_back((node, packet, vec![message.data]));
            is_granted = false;
        }
    }

    fn receive(&mut self, node: NodeId, message: Message, is_granted: bool) -> Result<()> {
        let size = self.inbox_size + message.size();
        let what = "bytes of messages that were not received";
        limits::check(what, size, self.memory_limit)?;
        self.inbox_size = size;
        let mut granted = 0;
        if is_granted && let Some(incoming) = self.incoming.get_mut(&node) {
            granted = std::mem::take(&mut incoming.granted);
        }
        self.inbox.push_back(Received {
            node,
            message,
            granted,
        });
        Ok(())
    }

    fn credit(&mut self, node: NodeId, size: usize) {
        if let Some(outgoing) = self.outgoing.get_mut(&node) {
            outgoing.in_flight = outgoing.in_flight.saturating_sub(size);
        }
        if self.has_space(node) && self.blocked.remove(&node) {
            self.unblocked.insert(node);
        }
    }

    /// Grants requests in order, up to half the memory limit. A larger message gets its turn alone.
    fn grant(&mut self) {
        while let Some(&(node, size)) = self.requests.front() {
            if self.granted > 0 && self.granted + size > self.memory_limit / 2 {
                return;
            }
            self.requests.pop_front();
            self.granted += size;
            self.incoming.entry(node).or_default().granted += size;
            self.queue(node, Packet::Grant);
        }
    }

    fn queue(&mut self, node: NodeId, packet: Packet) {
        self.packets.push_back((node, packet, Vec::new()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEGABYTE: usize = 1 << 20;

    fn nodes(count: u32, memory_limit: usize) -> Vec<Messaging> {
        let node = |id| Messaging::new(NodeId(id), count as usize, memory_limit);
        (0..count).map(node).collect()
    }

    /// Sends until a send would block. Returns how many messages that was.
    fn fill(nodes: &mut [Messaging], from: u32, to: u32) -> u32 {
        let data = Bytes::from(vec![0; MEGABYTE]);
        let (sender, mut tag) = (&mut nodes[from as usize], 0);
        while sender.check_space(NodeId(to)) {
            let data = data.clone();
            sender
                .send(NodeId(to), Message { from, tag, data })
                .unwrap();
            tag += 1;
        }
        tag
    }

    fn deliver_packets(nodes: &mut [Messaging]) {
        while let Some(from) = nodes.iter().position(|node| !node.packets.is_empty()) {
            let (to, packet, mut payload) = nodes[from].poll_packet().unwrap();
            let data = payload.pop().unwrap_or_default();
            let receiver = &mut nodes[to.0 as usize];
            receiver
                .handle_packet(NodeId(from as u32), packet, data)
                .unwrap();
        }
    }

    #[test]
    fn many_senders_block_on_a_slow_receiver_and_lose_nothing() {
        let mut nodes = nodes(20, 16 * MEGABYTE);
        let sent: Vec<u32> = (1..20).map(|from| fill(&mut nodes, from, 0)).collect();
        let mut received = vec![0; 19];
        deliver_packets(&mut nodes);
        while let Some(message) = nodes[0].poll_message() {
            let count = &mut received[message.from as usize - 1];
            assert_eq!(message.tag, *count);
            *count += 1;
            deliver_packets(&mut nodes);
        }
        assert_eq!(received, sent);
        assert!(nodes.iter().all(|node| !node.is_holding()));
    }

    #[test]
    fn space_at_one_receiver_is_news_while_another_is_still_full() {
        let mut nodes = nodes(3, 1 << 30);
        fill(&mut nodes, 1, 0);
        fill(&mut nodes, 1, 2);
        deliver_packets(&mut nodes);
        assert!(!nodes[1].has_output());
        while nodes[0].poll_message().is_some() {}
        deliver_packets(&mut nodes);
        assert!(nodes[1].has_output());
        assert!(nodes[1].check_space(NodeId(0)));
        assert!(!nodes[1].has_output());
    }

    #[test]
    fn a_sender_that_dies_gives_its_grant_back() {
        let mut nodes = nodes(3, 2 * MEGABYTE);
        let request = Packet::Request(MEGABYTE);
        nodes[0]
            .handle_packet(NodeId(1), request, Bytes::new())
            .unwrap();
        fill(&mut nodes, 2, 0);
        deliver_packets(&mut nodes);
        assert!(!nodes[0].has_output());
        nodes[0].forget(NodeId(1));
        deliver_packets(&mut nodes);
        assert_eq!(nodes[0].poll_message().unwrap().from, 2);
    }
}
