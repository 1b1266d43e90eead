//! All the keys that a node holds: its own ranks', and copies of other nodes'.
//!
//! Other nodes' keys arrive in [blocks](super::block), which stay unopened until a rank reads from
//! them. Everything counts against the job's `memory_limit`.

use std::collections::BTreeMap;

use bytes::Bytes;
use rustc_hash::FxHashSet;

use super::block::{self, Contents, Update};
use super::buffers::{self, BUFFER_OVERHEAD, BufferId, Census};
use super::freshness::Freshness;
use super::quota::{Charge, Quota};
use super::record::{Record, copy_entry};
use super::records::Records;
pub use super::records::View;
use crate::client::call::{KeyValue, Scope};
use crate::error::Result;
use crate::job::participants::Participants;
use crate::job::{NamespaceId, NodeId, Process};
use crate::limits;
use crate::util::chunks::Chunks;

/// A node's blocks are opened unread once there are more than this many, or several with more than
/// this many bytes. That lets go of the values that the later ones overwrite.
const MOST_UNOPENED: usize = 8;
const MOST_UNOPENED_BYTES: usize = 256 << 10;
/// Roughly what an unopened block costs beyond its bytes.
const BLOCK_OVERHEAD: usize = 384;
/// Up to this much of what opening a block costs is reserved as it arrives, so that a full table can
/// still let go of overwritten values. Reserving it all would count blocks that nobody ever reads.
const MOST_RESERVED: usize = 4 << 10;
/// The table is compacted whenever it has doubled, and grown by this much on top.
const COMPACTION_SLACK: usize = 1 << 20;
/// A stored key may have qualifiers after it, and a stored value has its type before it.
const LONGEST_KEY: usize = 4 * limits::KEY;
const LONGEST_VALUE: usize = limits::VALUE + 64;

/// The keys of a node, or those that finished nodes left with the hub.
#[derive(Debug)]
pub struct KeyTable {
    records: Records,
    /// Each node's, oldest first.
    unopened: BTreeMap<NodeId, Vec<UnopenedBlock>>,
    /// The nodes of which a block has been opened.
    opened: FxHashSet<NodeId>,
    freshness: Freshness,
    /// Ticks for each change of our own ranks, which gives it its version, and for each arrival.
    clock: u64,
    has_overwrites: bool,
    quota: Quota,
    /// What [`Self::charge`] has counted.
    charged: Charge,
    compact_at: usize,
}

#[derive(Debug)]
struct UnopenedBlock {
    body: Bytes,
    /// The message that the body is a slice of, unless it has a buffer to itself.
    buffer: Option<BufferId>,
    arrival: u64,
    /// The part of the cost of opening it that is not reserved.
    unreserved: usize,
    _reserved: Charge,
}

impl KeyTable {
    /// An empty table that holds at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let quota = Quota::new(limit);
        Self {
            records: Records::new(&quota),
            unopened: BTreeMap::new(),
            opened: FxHashSet::default(),
            freshness: Freshness::default(),
            clock: 0,
            has_overwrites: false,
            charged: quota.charge(0),
            quota,
            compact_at: COMPACTION_SLACK,
        }
    }

    /// The version of the latest change.
    pub fn version(&self) -> u64 {
        self.clock
    }

    /// Whether one of our own ranks has ever changed the value of a key.
    pub fn has_overwrites(&self) -> bool {
        self.has_overwrites
    }

    /// How many bytes count against the limit.
    pub fn used(&self) -> usize {
        self.quota.used()
    }

    /// Counts something else that the job makes us hold, until the result is dropped.
    pub fn reserve(&mut self, bytes: usize) -> Result<Charge> {
        self.make_space(bytes)?;
        Ok(self.quota.charge(bytes))
    }

    /// Counts something else that the job makes us hold for good.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.make_space(bytes)?;
        self.charged.grow(bytes);
        Ok(())
    }

    /// Stores a commit of one of our ranks.
    pub fn commit(&mut self, owner: Process, entries: Vec<(Scope, KeyValue)>) -> Result<()> {
        for (scope, entry) in entries {
            limits::check("bytes in a key", entry.key.len(), LONGEST_KEY)?;
            limits::check("bytes in a value", entry.value.len(), LONGEST_VALUE)?;
            if scope != Scope::Remote {
                self.put(owner, View::Local, &entry)?;
            }
            if scope != Scope::Local {
                self.put(owner, View::Remote, &entry)?;
            }
        }
        // Even an empty record shows that its rank has committed.
        for view in [View::Local, View::Remote] {
            let record = self.records.get_or_insert(owner, view);
            if record.version() == 0 {
                self.clock += 1;
                record.advance_to(self.clock);
            }
        }
        Ok(())
    }

    /// A rank's keys, if it has committed. For another node's rank, [`Self::open`] comes first.
    pub fn record(&self, owner: Process, view: View) -> Option<&Record> {
        self.records.get(owner, view)
    }

    /// Whether a rank has committed a key or, with `None`, has committed at all.
    pub fn has_key(&self, owner: Process, view: View, key: Option<&Bytes>) -> bool {
        let Some(record) = self.record(owner, view) else {
            return false;
        };
        key.is_none_or(|key| record.get(key).is_some())
    }

    /// The rank that last put a key, as far as we know. This opens every block.
    pub fn owner_of(&mut self, namespace: NamespaceId, key: &Bytes) -> Result<Option<Process>> {
        while let Some(node) = self.unopened.keys().next().copied() {
            self.open(node)?;
        }
        Ok(self.records.latest_owner(namespace, key))
    }

    /// The last of our own ranks to put a key.
    pub fn own_owner_of(&self, namespace: NamespaceId, key: &Bytes) -> Option<Process> {
        self.records.own_owner(namespace, key)
    }

    /// A block of what these ranks of a node changed after a version. `None` if they changed nothing.
    pub fn changes(
        &self,
        node: NodeId,
        owners: impl Iterator<Item = Process>,
        since: u64,
    ) -> Option<Chunks> {
        let mut updates = Vec::new();
        for owner in owners {
            if let Some(record) = self.record(owner, View::Remote)
                && record.version() > since
            {
                updates.push(Update {
                    owner,
                    version: record.version(),
                    changes: record.since(since).collect(),
                });
            }
        }
        (!updates.is_empty()).then(|| block::encode(node, &updates))
    }

    /// Takes a message of blocks, other than our own. If it does not fit, it takes none of them.
    pub fn receive(&mut self, us: NodeId, blocks: Bytes) -> Result<()> {
        if blocks.is_empty() {
            return Ok(());
        }
        let buffer_bytes = blocks.len() + BUFFER_OVERHEAD;
        let mut needed = buffer_bytes;
        let mut rest = blocks.clone();
        while !rest.is_empty() {
            let (node, body) = block::split(&mut rest)?;
            if node != us {
                needed += cost_to_open(&body)?.min(MOST_RESERVED);
            }
        }
        self.make_space(needed)?;

        self.clock += 1;
        let buffer = BufferId {
            arrival: self.clock,
            length: blocks.len(),
        };
        let mut rest = self.quota.charge(buffer_bytes).attach(blocks);
        while !rest.is_empty() {
            let (node, body) = block::split(&mut rest)?;
            if node != us {
                self.add_block(node, body, buffer)?;
            }
        }
        if self.used() > self.compact_at {
            self.compact()?;
        }
        Ok(())
    }

    /// Merges a node's blocks into our copies. If that would pass the limit, they stay as they are.
    pub fn open(&mut self, node: NodeId) -> Result<()> {
        if let Some(blocks) = self.unopened.get(&node) {
            self.make_space(unreserved(blocks))?;
            self.merge(node)?;
        }
        Ok(())
    }

    /// Takes all that these ranks changed before they entered a fence.
    pub fn receive_collected(
        &mut self,
        us: NodeId,
        participants: &Participants,
        messages: Chunks,
    ) -> Result<()> {
        for blocks in messages {
            self.receive(us, blocks)?;
        }
        self.freshness.mark_collected(participants, &self.quota);
        Ok(())
    }

    /// A fence has passed without its data, so any copy may be old.
    pub fn expire(&mut self) {
        self.freshness.expire();
    }

    /// Changes with each fence.
    pub fn epoch(&self) -> u64 {
        self.freshness.epoch()
    }

    /// Notes that a fetch, sent in `epoch`, has brought a copy up to date.
    pub fn mark_fetched(&mut self, owner: Process, epoch: u64) {
        self.freshness.mark_fetched(owner, epoch);
    }

    /// Whether our copy has all that a rank committed before our last fence with it.
    pub fn is_current(&self, owner: Process) -> bool {
        self.freshness.is_current(owner)
    }

    /// libpmix sends every key with each commit, so only one that differs counts as a change.
    fn put(&mut self, owner: Process, view: View, entry: &KeyValue) -> Result<()> {
        let stored = |view| self.records.get(owner, view)?.get(&entry.key);
        let old = stored(view);
        if old == Some(entry) {
            return Ok(());
        }
        let is_overwrite = old.is_some();
        let other_view = match view {
            View::Local => View::Remote,
            View::Remote => View::Local,
        };
        let shared = stored(other_view).filter(|other| *other == entry).cloned();

        let overhead = Records::overhead_of(Contents {
            ranks: 1,
            keys: 1,
            key_bytes: entry.key.len(),
        });
        // Both views share one copy. The entry itself would keep the whole request alive.
        let copy = if let Some(shared) = shared {
            self.make_space(overhead)?;
            shared
        } else {
            self.make_space(overhead + entry.key.len() + entry.value.len() + BUFFER_OVERHEAD)?;
            copy_entry(entry, &self.quota)?
        };
        self.has_overwrites |= is_overwrite;
        self.clock += 1;
        self.records.set_own(owner, view, self.clock, copy);
        Ok(())
    }

    fn add_block(&mut self, node: NodeId, body: Bytes, buffer: BufferId) -> Result<()> {
        let cost = cost_to_open(&body)?;
        let blocks = self.unopened.entry(node).or_default();
        blocks.push(UnopenedBlock {
            unreserved: cost.saturating_sub(MOST_RESERVED),
            _reserved: self.quota.charge(cost.min(MOST_RESERVED)),
            body,
            buffer: Some(buffer),
            arrival: buffer.arrival,
        });
        let bytes: usize = blocks.iter().map(|block| block.body.len()).sum();
        if blocks.len() > MOST_UNOPENED || (blocks.len() > 1 && bytes > MOST_UNOPENED_BYTES) {
            self.open_if_it_fits(node)?;
        }
        Ok(())
    }

    fn open_if_it_fits(&mut self, node: NodeId) -> Result<()> {
        if let Some(blocks) = self.unopened.get(&node)
            && self.quota.check(unreserved(blocks)).is_ok()
        {
            self.merge(node)?;
        }
        Ok(())
    }

    fn merge(&mut self, node: NodeId) -> Result<()> {
        self.opened.insert(node);
        for block in self.unopened.remove(&node).unwrap_or_default() {
            self.records
                .merge(block.body, block.buffer, block.arrival)?;
        }
        Ok(())
    }

    /// Fails only if `bytes` more do not fit even after overwritten values have been let go.
    fn make_space(&mut self, bytes: usize) -> Result<()> {
        if self.quota.check(bytes).is_ok() {
            return Ok(());
        }
        // A node's first block overwrites nothing, so opening it would only take more memory.
        let mut nodes = Vec::new();
        for (node, blocks) in &self.unopened {
            if blocks.len() > 1 || self.opened.contains(node) {
                nodes.push(*node);
            }
        }
        for node in nodes {
            self.open_if_it_fits(node)?;
        }
        self.compact()?;
        self.quota.check(bytes)
    }

    /// Frees the messages that are mostly waste, by copying what is still in use out of them.
    fn compact(&mut self) -> Result<()> {
        let mut census = Census::default();
        self.records.count_slices(&mut census);
        for block in self.unopened.values().flatten() {
            if let Some(buffer) = block.buffer {
                census.count(buffer, block.body.len());
            }
        }

        for block in self.unopened.values_mut().flatten() {
            if block
                .buffer
                .is_some_and(|buffer| census.is_wasteful(buffer))
            {
                block.body = buffers::copy(&[&block.body], &self.quota)?;
                block.buffer = None;
            }
        }
        self.records.detach_from_wasteful(&census, &self.quota)?;
        self.compact_at = self
            .used()
            .saturating_mul(2)
            .saturating_add(COMPACTION_SLACK);
        Ok(())
    }
}

fn unreserved(blocks: &[UnopenedBlock]) -> usize {
    let costs = blocks.iter().map(|block| block.unreserved);
    costs.fold(0, usize::saturating_add)
}

/// The most that a block can take beyond its own bytes.
fn cost_to_open(body: &[u8]) -> Result<usize> {
    Ok(Records::overhead_of(block::contents(body)?).saturating_add(BLOCK_OVERHEAD))
}

#[cfg(test)]
mod tests;
