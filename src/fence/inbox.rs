//! The messages of one series that cannot be used yet.
//!
//! A neighbour can be one generation ahead of us, so each is kept under its generation.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::message::Summary;
use crate::error::Result;
use crate::job::NodeId;
use crate::store::Charge;
use crate::store::table::KeyTable;

/// Roughly what a message costs here beyond its data.
const MESSAGE_OVERHEAD: usize = 256;

#[derive(Debug, Default)]
pub struct Inbox {
    arrivals: BTreeMap<(u64, NodeId), (Summary, Bytes, Charge)>,
    rounds: BTreeMap<(u64, u32), (Bytes, Charge)>,
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty() && self.rounds.is_empty()
    }

    pub fn add_arrival(
        &mut self,
        generation: u64,
        child: NodeId,
        summary: Summary,
        data: Bytes,
        table: &mut KeyTable,
    ) -> Result<()> {
        let charge = table.reserve(data.len() + MESSAGE_OVERHEAD)?;
        self.arrivals
            .insert((generation, child), (summary, data, charge));
        Ok(())
    }

    /// An arrival stays until its fence is over, since ours may be withdrawn and sent again.
    pub fn arrival(&self, generation: u64, child: NodeId) -> Option<(Summary, &Bytes)> {
        let (summary, data, _) = self.arrivals.get(&(generation, child))?;
        Some((*summary, data))
    }

    pub fn remove_arrival(&mut self, generation: u64, child: NodeId) {
        self.arrivals.remove(&(generation, child));
    }

    pub fn add_round(
        &mut self,
        generation: u64,
        round: u32,
        data: Bytes,
        table: &mut KeyTable,
    ) -> Result<()> {
        let charge = table.reserve(data.len() + MESSAGE_OVERHEAD)?;
        self.rounds.insert((generation, round), (data, charge));
        Ok(())
    }

    /// A round stays, and so counts against the limit, until its fence is over.
    pub fn round(&self, generation: u64, round: u32) -> Option<&Bytes> {
        let (data, _) = self.rounds.get(&(generation, round))?;
        Some(data)
    }

    /// Drops the messages of earlier generations.
    pub fn advance_to(&mut self, generation: u64) {
        self.arrivals = self.arrivals.split_off(&(generation, NodeId(0)));
        self.rounds = self.rounds.split_off(&(generation, 0));
    }
}
