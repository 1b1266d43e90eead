//! What can go wrong.

use std::time::Duration;

use rollcall::job::NodeId;
use rollcall::link::Cause;
use rollcall::{Exit, Path};

use super::Simulation;

/// How long the kernel takes to give up on a silent connection.
const KEEP_ALIVE: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Some of this machine's connections are reset, and lose what is in flight.
    Reset(NodeId),
    /// The same, but the other ends only find out through their keep-alive.
    HalfOpen(NodeId),
    /// Some of its connections deliver nothing for this long.
    Delay(NodeId, Duration),
    /// It can reach nobody for this long.
    Partition(NodeId, Duration),
    /// Other nodes' dials over this path no longer reach it, and its connections on it go silent.
    Firewall(NodeId, Path),
    KillNode(NodeId),
    KillRank(u32),
}

impl Simulation {
    pub fn strike(&mut self, fault: Fault) {
        self.struck.push(self.now);
        match fault {
            Fault::Reset(machine) | Fault::HalfOpen(machine) => {
                for (wire, side) in self.wires_of(machine, 0.7) {
                    let mut delays = [self.jitter(), self.jitter()];
                    if let Fault::HalfOpen(_) = fault {
                        delays[1 - side] = KEEP_ALIVE;
                    }
                    self.sever(wire, delays);
                }
            }
            Fault::Delay(machine, delay) => {
                for (wire, side) in self.wires_of(machine, 0.5) {
                    let clear_at = &mut self.network.wires[wire].clear_at[side];
                    *clear_at = (self.now + delay).max(*clear_at);
                }
            }
            Fault::Partition(machine, length) => {
                let until = self.network.cut_until.entry(machine).or_default();
                *until = (self.now + length).max(*until);
                self.wires_of(machine, 1.0)
                    .into_iter()
                    .for_each(|(wire, _)| self.sever(wire, [KEEP_ALIVE; 2]));
            }
            Fault::Firewall(node, path) => {
                self.network.walled.insert((node, path));
                for (wire, _) in self.wires_of(node, 1.0) {
                    let wire = &mut self.network.wires[wire];
                    wire.is_dead |= wire.path == path && !wire.machines.contains(&NodeId::HUB);
                }
            }
            Fault::KillNode(node) => self.remove(node),
            Fault::KillRank(rank) => {
                self.exit(rank, Exit::Signal(9));
                self.settle(self.node_of(rank));
            }
        }
    }

    /// A share of a machine's living wires, each with its side.
    fn wires_of(&mut self, machine: NodeId, share: f64) -> Vec<(usize, usize)> {
        let living = self
            .network
            .wires
            .iter()
            .enumerate()
            .filter(|(_, wire)| !wire.is_dead);
        let own = living.filter_map(|(index, wire)| {
            Some((index, wire.machines.iter().position(|end| *end == machine)?))
        });
        own.filter(|_| self.random.f64() < share).collect()
    }

    fn sever(&mut self, wire: usize, noticed_after: [Duration; 2]) {
        self.network.wires[wire].is_dead = true;
        for (side, delay) in noticed_after.into_iter().enumerate() {
            self.fail(wire, side, Cause::Failed("connection reset".into()), delay);
        }
    }
}
