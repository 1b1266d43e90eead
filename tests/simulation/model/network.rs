//! The mock network: ordered byte streams, with latency, a cost per message and a rate per machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rollcall::Path;
use rollcall::job::NodeId;
use rollcall::link::{Action, Address, Cause, ConnectionId};
use rollcall::util::chunks::{Chunks, total_length};

use super::{Event, Simulation};

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub latency: Duration,
    /// What a message costs its sender, and again its receiver. A machine handles one at a time.
    pub overhead: Duration,
    /// Out of a machine, and into it.
    pub bytes_per_second: f64,
    /// The most that anything is delayed by chance. With any, streams are also cut at random.
    pub jitter: Duration,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            latency: Duration::from_micros(20),
            overhead: Duration::from_micros(3),
            bytes_per_second: 1.25e9,
            jitter: Duration::ZERO,
        }
    }
}

/// A connection. Side 0 dialed it.
pub struct Wire {
    pub machines: [NodeId; 2],
    ends: [Option<ConnectionId>; 2],
    pub path: Path,
    /// Nothing reaches a side before this, which keeps order.
    pub clear_at: [Duration; 2],
    /// Whether what is sent on it is lost.
    pub is_dead: bool,
}

pub struct Packet {
    wire: usize,
    side: usize,
    /// The length of the chain of messages that led to it.
    depth: u32,
    content: Content,
}

enum Content {
    Dial,
    Connected,
    Data(Chunks),
    Hangup(Cause),
    /// The kernel's own news, which a dead wire does not stop.
    Failure(Cause),
}

#[derive(Default)]
pub struct Network {
    pub wires: Vec<Wire>,
    ends: BTreeMap<(NodeId, ConnectionId), (usize, usize)>,
    /// When each machine is next free to send, and to receive.
    free_at: BTreeMap<NodeId, [Duration; 2]>,
    /// Until when each machine is cut off.
    pub cut_until: BTreeMap<NodeId, Duration>,
    /// Nodes that other nodes' dials do not reach, over these paths.
    pub walled: BTreeSet<(NodeId, Path)>,
    pub depth: BTreeMap<NodeId, u32>,
    pub messages: u64,
    pub bytes: u64,
}

/// A machine's address, or with `None` the one that every machine has.
pub fn address(machine: Option<NodeId>) -> SocketAddr {
    SocketAddr::new(
        Ipv4Addr::from_bits(machine.map_or(u32::MAX - 1, |machine| machine.0)).into(),
        1,
    )
}

impl Simulation {
    pub(super) fn perform(&mut self, from: NodeId, action: Action) {
        match action {
            Action::Dial(id, _) if self.network.ends.contains_key(&(from, id)) => {}
            Action::Dial(id, target) => {
                let (to, path) = match target {
                    Address::Tcp(target) if target == address(None) => (from, Path::Tcp),
                    Address::Tcp(SocketAddr::V4(target)) => {
                        (NodeId(target.ip().to_bits()), Path::Tcp)
                    }
                    Address::Tcp(SocketAddr::V6(_)) => unreachable!("the model has no IPv6"),
                    Address::Ucx(worker) => (
                        NodeId(u32::from_le_bytes(worker[..].try_into().unwrap())),
                        Path::Ucx,
                    ),
                };
                assert!(path != Path::Ucx || from > to, "the lower node dialed UCX");
                let is_cut = |machine| {
                    self.network
                        .cut_until
                        .get(&machine)
                        .is_some_and(|until| self.now < *until)
                };
                let is_dead = is_cut(from)
                    || is_cut(to)
                    || (from != NodeId::HUB && self.network.walled.contains(&(to, path)));
                self.network
                    .ends
                    .insert((from, id), (self.network.wires.len(), 0));
                self.network.wires.push(Wire {
                    machines: [from, to],
                    ends: [Some(id), None],
                    path,
                    clear_at: [self.now; 2],
                    is_dead,
                });
                let wire = self.network.wires.len() - 1;
                self.send(wire, 1, Content::Dial);
                // Data follows once the dialer has heard back.
                self.network.wires[wire].clear_at[1] += self.scenario.model.latency * 2;
            }
            Action::Write(id, bytes) => {
                if let Some((wire, side)) = self.network.ends.get(&(from, id)).copied() {
                    self.send(wire, 1 - side, Content::Data(bytes));
                }
            }
            Action::Close(id) | Action::Reset(id) => {
                if let Some((wire, side)) = self.network.ends.remove(&(from, id)) {
                    self.network.wires[wire].ends[side] = None;
                    let is_reset = matches!(action, Action::Reset(_))
                        && self.network.wires[wire].path == Path::Tcp;
                    let cause = if is_reset {
                        Cause::Failed("connection reset".into())
                    } else {
                        Cause::Closed
                    };
                    self.send(wire, 1 - side, Content::Hangup(cause));
                }
            }
        }
    }

    pub(super) fn deliver(&mut self, packet: Packet) {
        let Packet {
            wire: index,
            side,
            depth,
            content,
        } = packet;
        let (now, wire) = (self.now, &self.network.wires[index]);
        let (machine, other, end, path) = (
            wire.machines[side],
            wire.machines[1 - side],
            wire.ends[side],
            wire.path,
        );
        if wire.is_dead && !matches!(content, Content::Failure(_)) {
            return;
        }
        let known = self.network.depth.entry(machine).or_default();
        *known = depth.max(*known);
        let cut = if self.scenario.model.jitter.is_zero() {
            0
        } else {
            self.random.usize(..200)
        };
        match (content, end) {
            (Content::Dial, _) => {
                let source: IpAddr = address(Some(other)).ip();
                match self.timed(machine, |this| {
                    this.links(machine)
                        .map(|links| links.handle_accepted(path, Some(source), now))
                }) {
                    Some(id) => {
                        self.network.wires[index].ends[1] = Some(id);
                        self.network.ends.insert((machine, id), (index, 1));
                        self.send(index, 0, Content::Connected);
                    }
                    None => self.fail(index, 0, Cause::Refused, self.scenario.model.latency),
                }
            }
            (Content::Connected, Some(id)) => self
                .links(machine)
                .into_iter()
                .for_each(|links| links.handle_connected(id, now)),
            (Content::Data(bytes), Some(id)) => self.timed(machine, |this| {
                for piece in bytes
                    .iter()
                    .map(|piece| piece.split_at(cut.min(piece.len())))
                    .flat_map(<[_; 2]>::from)
                {
                    this.links(machine)
                        .into_iter()
                        .for_each(|links| links.handle_bytes(id, piece, now));
                }
            }),
            (Content::Hangup(cause) | Content::Failure(cause), Some(id)) => {
                self.end(index, side, id, cause)
            }
            (_, None) => {}
        }
        self.settle(machine);
    }

    /// Tells one side, after a delay, that its connection has failed.
    pub(super) fn fail(&mut self, wire: usize, side: usize, cause: Cause, delay: Duration) {
        self.schedule(
            delay,
            Event::Packet(Packet {
                wire,
                side,
                depth: 0,
                content: Content::Failure(cause),
            }),
        );
    }

    /// A node's process is gone, and the kernel closes its connections.
    pub(super) fn remove(&mut self, node: NodeId) {
        self.nodes[node.0 as usize] = None;
        let ends = self
            .network
            .ends
            .range((node, ConnectionId(0))..=(node, ConnectionId(u64::MAX)));
        for id in ends.map(|((_, id), _)| *id).collect::<Vec<_>>() {
            self.perform(node, Action::Close(id));
        }
    }

    fn end(&mut self, wire: usize, side: usize, id: ConnectionId, cause: Cause) {
        let (now, machine) = (self.now, self.network.wires[wire].machines[side]);
        self.network.wires[wire].ends[side] = None;
        self.network.ends.remove(&(machine, id));
        self.links(machine)
            .into_iter()
            .for_each(|links| links.handle_closed(id, cause.clone(), now));
    }

    fn send(&mut self, index: usize, side: usize, content: Content) {
        let (model, jitter) = (self.scenario.model, self.jitter());
        let (network, now) = (&mut self.network, self.now);
        let wire = &mut network.wires[index];
        let (from, to) = (wire.machines[1 - side], wire.machines[side]);
        let mut arrival = now + model.latency;
        if let Content::Data(bytes) = &content {
            (network.messages, network.bytes) = (
                network.messages + 1,
                network.bytes + total_length(bytes) as u64,
            );
            let cost = model.overhead
                + Duration::from_secs_f64(total_length(bytes) as f64 / model.bytes_per_second);
            let sender = &mut network.free_at.entry(from).or_default()[0];
            let start = now.max(*sender);
            *sender = start + cost;
            let receiver = &mut network.free_at.entry(to).or_default()[1];
            *receiver = (start + model.overhead + model.latency).max(*receiver) + cost;
            arrival = *receiver;
        }
        wire.clear_at[side] = wire.clear_at[side].max(arrival + jitter);
        let (delay, depth) = (
            wire.clear_at[side] - now,
            network.depth.get(&from).copied().unwrap_or(0) + 1,
        );
        self.schedule(
            delay,
            Event::Packet(Packet {
                wire: index,
                side,
                depth,
                content,
            }),
        );
    }
}
