//! The mock network: ordered byte streams, with latency, a cost per message and a rate per machine.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rollcall::Path;

use rollcall::internals::{
    Action, Address, Cause, Chunks, ConnectionId, Links, NodeId, total_length,
};

/// How long the kernel takes to give up on a silent connection.
const KEEP_ALIVE: Duration = Duration::from_secs(12);
/// With jitter, each piece of a write arrives in two, of which the first is shorter than this.
const LONGEST_CUT: usize = 200;
/// The sides of a wire.
const DIALER: usize = 0;
const LISTENER: usize = 1;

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

/// A connection.
struct Wire {
    machines: [NodeId; 2],
    ids: [Option<ConnectionId>; 2],
    path: Path,
    /// Nothing reaches a side before this, which keeps order.
    clear_at: [Duration; 2],
    /// Whether what is sent on it is lost.
    is_dead: bool,
}

/// One side of a wire.
#[derive(Clone, Copy)]
struct End {
    wire: usize,
    side: usize,
}

pub struct Packet {
    to: End,
    /// The length of the chain of messages that led to it.
    depth: u32,
    content: Content,
}

enum Content {
    Dial,
    Connected,
    Data(Chunks),
    Hangup(Cause),
    /// Comes from the machine's own kernel, so a dead wire does not stop it.
    Failure(Cause),
}

#[derive(Default)]
struct Machine {
    /// When it is next free to send, and to receive.
    sends_at: Duration,
    receives_at: Duration,
    cut_off_until: Duration,
    /// The longest chain of messages that has reached it.
    depth: u32,
}

pub struct Network {
    model: Model,
    random: fastrand::Rng,
    wires: Vec<Wire>,
    ends: BTreeMap<(NodeId, ConnectionId), End>,
    machines: BTreeMap<NodeId, Machine>,
    /// Nodes that other nodes' dials do not reach, over these paths.
    firewalls: BTreeSet<(NodeId, Path)>,
    /// Each with the time of its arrival.
    packets: VecDeque<(Duration, Packet)>,
    messages: u64,
    bytes: u64,
}

/// A machine's address, or with `None` the one that every machine has, as docker0's is.
pub fn address(machine: Option<NodeId>) -> SocketAddr {
    let number = machine.map_or(u32::MAX - 1, |machine| machine.0);
    SocketAddr::new(Ipv4Addr::from_bits(number).into(), 1)
}

pub fn ucx_address(node: NodeId) -> bytes::Bytes {
    node.0.to_le_bytes().to_vec().into()
}

impl End {
    fn other(self) -> Self {
        let side = 1 - self.side;
        Self { side, ..self }
    }
}

impl Network {
    pub fn new(model: Model, random: fastrand::Rng) -> Self {
        Self {
            model,
            random,
            wires: Vec::new(),
            ends: BTreeMap::new(),
            machines: BTreeMap::new(),
            firewalls: BTreeSet::new(),
            packets: VecDeque::new(),
            messages: 0,
            bytes: 0,
        }
    }

    /// How many messages and bytes have been sent.
    pub fn traffic(&self) -> (u64, u64) {
        (self.messages, self.bytes)
    }

    /// The longest chain of messages since the last call.
    pub fn take_rounds(&mut self) -> u32 {
        let mut rounds = 0;
        for machine in self.machines.values_mut() {
            rounds = rounds.max(machine.depth);
            machine.depth = 0;
        }
        rounds
    }

    /// A delay by chance, which is mostly short.
    pub fn jitter(&mut self) -> Duration {
        self.model.jitter.mul_f64(self.random.f64().powi(4))
    }

    /// A packet that has been sent, and when to give it to [`Self::deliver`].
    pub fn poll_packet(&mut self) -> Option<(Duration, Packet)> {
        self.packets.pop_front()
    }

    pub fn handle_action(&mut self, from: NodeId, action: Action, now: Duration) {
        match action {
            Action::Dial(id, target) => self.dial(from, id, target, now),
            Action::Write(id, bytes) => {
                if let Some(end) = self.ends.get(&(from, id)) {
                    self.send(end.other(), Content::Data(bytes), now);
                }
            }
            Action::Close(id) => self.close(from, id, false, now),
            Action::Reset(id) => self.close(from, id, true, now),
        }
    }

    /// A machine's process is gone, and the kernel closes its connections.
    pub fn handle_exit(&mut self, machine: NodeId, now: Duration) {
        let own = (machine, ConnectionId(0))..=(machine, ConnectionId(u64::MAX));
        while let Some((&(_, id), _)) = self.ends.range(own.clone()).next() {
            self.close(machine, id, false, now);
        }
    }

    /// The machine that a packet reaches, unless it is lost.
    pub fn destination(&self, packet: &Packet) -> Option<NodeId> {
        let wire = &self.wires[packet.to.wire];
        let is_lost = wire.is_dead && !matches!(packet.content, Content::Failure(_));
        (!is_lost).then_some(wire.machines[packet.to.side])
    }

    /// Gives a packet to the links of its destination, or to the kernel if no process runs there.
    pub fn deliver(&mut self, packet: Packet, links: Option<&mut Links>, now: Duration) {
        let Packet { to, depth, content } = packet;
        let wire = &mut self.wires[to.wire];
        let machine = wire.machines[to.side];
        let known = &mut self.machines.entry(machine).or_default().depth;
        *known = depth.max(*known);
        match (content, links, wire.ids[to.side]) {
            (Content::Dial, Some(links), _) => {
                let source = address(Some(wire.machines[DIALER])).ip();
                let id = links.handle_accepted(wire.path, Some(source), now);
                wire.ids[LISTENER] = Some(id);
                self.ends.insert((machine, id), to);
                self.send(to.other(), Content::Connected, now);
            }
            (Content::Dial, None, _) => {
                self.fail(to.other(), Cause::Refused, now + self.model.latency);
            }
            (Content::Connected, Some(links), Some(id)) => links.handle_connected(id, now),
            (Content::Data(pieces), Some(links), Some(id)) => {
                let mut cut = 0;
                if !self.model.jitter.is_zero() {
                    cut = self.random.usize(..LONGEST_CUT);
                }
                for piece in pieces {
                    let (first, rest) = piece.split_at(cut.min(piece.len()));
                    links.handle_bytes(id, first, now);
                    links.handle_bytes(id, rest, now);
                }
            }
            (Content::Hangup(cause) | Content::Failure(cause), Some(links), Some(id)) => {
                wire.ids[to.side] = None;
                self.ends.remove(&(machine, id));
                links.handle_closed(id, cause, now);
            }
            // That side has closed the connection.
            (_, None, _) | (_, _, None) => {}
        }
    }

    /// Resets most of a machine's connections. If `is_silent`, only their keep-alive tells the other ends.
    pub fn reset(&mut self, machine: NodeId, is_silent: bool, now: Duration) {
        for end in self.living_ends(machine, 0.7) {
            let here = self.jitter();
            let there = if is_silent { KEEP_ALIVE } else { self.jitter() };
            self.sever(end, now + here, now + there);
        }
    }

    /// Lets half of a machine's connections deliver nothing to it for a while.
    pub fn delay(&mut self, machine: NodeId, until: Duration) {
        for end in self.living_ends(machine, 0.5) {
            let clear_at = &mut self.wires[end.wire].clear_at[end.side];
            *clear_at = until.max(*clear_at);
        }
    }

    pub fn cut_off(&mut self, machine: NodeId, until: Duration, now: Duration) {
        let cut_off_until = &mut self.machines.entry(machine).or_default().cut_off_until;
        *cut_off_until = until.max(*cut_off_until);
        for end in self.living_ends(machine, 1.0) {
            self.sever(end, now + KEEP_ALIVE, now + KEEP_ALIVE);
        }
    }

    pub fn add_firewall(&mut self, node: NodeId, path: Path) {
        self.firewalls.insert((node, path));
        for end in self.living_ends(node, 1.0) {
            let wire = &mut self.wires[end.wire];
            wire.is_dead |= wire.path == path && !wire.machines.contains(&NodeId::HUB);
        }
    }

    fn dial(&mut self, from: NodeId, id: ConnectionId, target: Address, now: Duration) {
        if self.ends.contains_key(&(from, id)) {
            return;
        }
        let (to, path) = match target {
            Address::Tcp(target) if target == address(None) => (from, Path::Tcp),
            Address::Tcp(SocketAddr::V4(target)) => (NodeId(target.ip().to_bits()), Path::Tcp),
            Address::Tcp(SocketAddr::V6(_)) => unreachable!("the model has no IPv6"),
            Address::Ucx(worker) => {
                let number = u32::from_le_bytes(worker[..].try_into().unwrap());
                (NodeId(number), Path::Ucx)
            }
        };
        assert!(path != Path::Ucx || from > to, "the lower node dialed UCX");
        let is_cut_off = |machine| {
            let machine = self.machines.get(&machine);
            machine.is_some_and(|machine| now < machine.cut_off_until)
        };
        let is_filtered = from != NodeId::HUB && self.firewalls.contains(&(to, path));
        let wire = self.wires.len();
        self.wires.push(Wire {
            machines: [from, to],
            ids: [Some(id), None],
            path,
            clear_at: [now; 2],
            is_dead: is_cut_off(from) || is_cut_off(to) || is_filtered,
        });
        let end = End { wire, side: DIALER };
        self.ends.insert((from, id), end);
        self.send(end.other(), Content::Dial, now);
        // Data follows once the dial has been answered.
        self.wires[wire].clear_at[LISTENER] += self.model.latency * 2;
    }

    fn close(&mut self, machine: NodeId, id: ConnectionId, is_reset: bool, now: Duration) {
        let Some(end) = self.ends.remove(&(machine, id)) else {
            return;
        };
        let wire = &mut self.wires[end.wire];
        wire.ids[end.side] = None;
        let cause = if is_reset && wire.path == Path::Tcp {
            connection_reset()
        } else {
            Cause::Closed
        };
        self.send(end.other(), Content::Hangup(cause), now);
    }

    fn send(&mut self, to: End, content: Content, now: Duration) {
        let machines = self.wires[to.wire].machines;
        let (sender, receiver) = (machines[to.other().side], machines[to.side]);
        let arrival = match &content {
            Content::Data(bytes) => self.transmit(sender, receiver, total_length(bytes), now),
            _ => now + self.model.latency,
        };
        let arrival = arrival + self.jitter();
        let clear_at = &mut self.wires[to.wire].clear_at[to.side];
        *clear_at = arrival.max(*clear_at);
        let depth = self.machines.entry(sender).or_default().depth + 1;
        let packet = Packet { to, depth, content };
        self.packets.push_back((*clear_at, packet));
    }

    /// Keeps both machines busy with a message, and returns when it has arrived.
    fn transmit(&mut self, from: NodeId, to: NodeId, bytes: usize, now: Duration) -> Duration {
        self.messages += 1;
        self.bytes += bytes as u64;
        let model = self.model;
        let cost = model.overhead + Duration::from_secs_f64(bytes as f64 / model.bytes_per_second);
        let sender = self.machines.entry(from).or_default();
        let start = now.max(sender.sends_at);
        sender.sends_at = start + cost;
        let receiver = self.machines.entry(to).or_default();
        let first_byte = start + model.overhead + model.latency;
        receiver.receives_at = first_byte.max(receiver.receives_at) + cost;
        receiver.receives_at
    }

    /// Kills a wire. This end notices at `here`, and the other at `there`.
    fn sever(&mut self, end: End, here: Duration, there: Duration) {
        self.wires[end.wire].is_dead = true;
        self.fail(end, connection_reset(), here);
        self.fail(end.other(), connection_reset(), there);
    }

    fn fail(&mut self, to: End, cause: Cause, time: Duration) {
        let packet = Packet {
            to,
            depth: 0,
            content: Content::Failure(cause),
        };
        self.packets.push_back((time, packet));
    }

    /// A machine's ends of a random share of its living wires.
    fn living_ends(&mut self, machine: NodeId, share: f64) -> Vec<End> {
        let mut ends = Vec::new();
        for (index, wire) in self.wires.iter().enumerate() {
            if let Some(side) = wire.machines.iter().position(|each| *each == machine)
                && !wire.is_dead
                && self.random.f64() < share
            {
                ends.push(End { wire: index, side });
            }
        }
        ends
    }
}

fn connection_reset() -> Cause {
    Cause::Failed("connection reset".into())
}
