//! One node's side of an all-gather by Bruck's algorithm.
//!
//! In round `r` a node sends the blocks that it holds to the node `2^r` places before it, and gets as
//! many from the node `2^r` places after it. So what it holds doubles, until the last round tops it
//! up to one block for each node.

use bytes::Bytes;

use super::plan::FencePlan;
use crate::error::Result;
use crate::job::NodeId;
use crate::store::block;
use crate::util::chunks::Chunks;

#[derive(Debug)]
pub struct Exchange {
    own_block: Chunks,
    /// What each round brought. That of round `r` has `2^r` blocks, unless it was the last.
    received: Vec<Bytes>,
}

impl Exchange {
    pub fn new(own_block: Chunks) -> Self {
        Self {
            own_block,
            received: Vec::new(),
        }
    }

    /// The round whose blocks we wait for.
    pub fn round(&self) -> u32 {
        self.received.len() as u32
    }

    /// Whom to send what in the current round. `None` once we have every node's block.
    pub fn outgoing(&self, plan: &FencePlan) -> Result<Option<(NodeId, Chunks)>> {
        let Some((partner, blocks)) = plan.exchange(self.round()) else {
            return Ok(None);
        };
        let mut data = self.own_block.clone();
        let mut wanted = blocks - 1;
        for (round, received) in self.received.iter().enumerate() {
            let held = 1 << round;
            if wanted >= held {
                data.push(received.clone());
            } else if wanted > 0 {
                data.push(block::first(received, wanted)?);
            }
            wanted = wanted.saturating_sub(held);
        }
        Ok(Some((partner, data)))
    }

    /// Ends the current round.
    pub fn handle_round(&mut self, blocks: Bytes) {
        self.received.push(blocks);
    }

    /// Takes the other nodes' blocks.
    pub fn take_received(&mut self) -> Chunks {
        std::mem::take(&mut self.received)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_gets_every_other_block_once() {
        for count in 1..20 {
            let plan =
                |node| FencePlan::new(std::iter::once(0..count).collect(), NodeId(node)).unwrap();
            let mut exchanges: Vec<_> = (0..count)
                .map(|node| Exchange::new(block::empty(NodeId(node))))
                .collect();
            loop {
                let messages: Vec<_> = (0..count)
                    .filter_map(|node| exchanges[node as usize].outgoing(&plan(node)).unwrap())
                    .collect();
                if messages.is_empty() {
                    break;
                }
                for (partner, data) in messages {
                    exchanges[partner.0 as usize].handle_round(data.concat().into());
                }
            }
            for (node, exchange) in (0..).zip(&mut exchanges) {
                let mut blocks = Bytes::from(exchange.take_received().concat());
                for distance in 1..count {
                    assert_eq!(
                        block::split(&mut blocks).unwrap().0.0,
                        (node + distance) % count
                    );
                }
                assert!(blocks.is_empty());
            }
        }
    }
}
