//! All the keys that a node holds: its own ranks', and copies of others', with which of those are
//! current.

use std::collections::BTreeMap;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::block::{self, Update};
use super::record::Record;
use crate::client::call::{KeyValue, Scope};
use crate::error::{ErrorKind, Result};
use crate::job::participants::Participants;
use crate::job::{NamespaceId, NodeId, Process};
use crate::limits;
use crate::util::chunks::Chunks;

/// Blocks that nobody reads are opened after this many, so that overwritten values are let go.
const MOST_UNOPENED: usize = 8;
/// How many sets of participants are remembered as current. Forgetting one only costs a fetch.
const MOST_CURRENT: usize = 32;

/// Which of a rank's keys: those for its own node, or those for all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum View {
    /// Only our own ranks have this.
    Local,
    /// This is what travels.
    Remote,
}

/// The keys of a node, or those that finished nodes left with the hub.
#[derive(Debug)]
pub struct KeyTable {
    records: FxHashMap<(Process, View), Record>,
    /// Blocks as they arrived, each with its place in time.
    unopened: BTreeMap<NodeId, Vec<(u64, Bytes)>>,
    /// Who last put each key, for gets that name no rank.
    owners: FxHashMap<(NamespaceId, Bytes), (u64, Process)>,
    /// Counts our ranks' changes, and arrivals.
    clock: u64,
    /// Counts the fences after which copies may be old.
    epoch: u64,
    /// Copies that are current: as a set, through a fence, or singly, through a fetch.
    collected: Vec<Participants>,
    fetched: rustc_hash::FxHashSet<Process>,
    bytes: usize,
    limit: usize,
    has_overwrites: bool,
}

impl KeyTable {
    /// An empty table that holds at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            records: FxHashMap::default(),
            unopened: BTreeMap::new(),
            owners: FxHashMap::default(),
            clock: 0,
            epoch: 0,
            collected: Vec::new(),
            fetched: Default::default(),
            bytes: 0,
            limit,
            has_overwrites: false,
        }
    }

    /// The version of the latest change.
    pub fn version(&self) -> u64 {
        self.clock
    }

    /// Refuses to hold `bytes` more if that would pass the job's limit.
    pub fn check_room(&self, bytes: usize) -> Result<()> {
        if self.bytes.saturating_add(bytes) <= self.limit {
            return Ok(());
        }
        Err(ErrorKind::Exhausted.because(format!(
            "the job's keys and values need more than {} MiB on one node; raise the memory_limit setting",
            self.limit >> 20
        )))
    }

    /// Counts something else that the job makes us hold for good.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.check_room(bytes).map(|()| self.bytes += bytes)
    }

    /// The reverse of [`Self::charge`].
    pub fn release(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Whether one of our own ranks has ever changed the value of a key.
    pub fn has_overwrites(&self) -> bool {
        self.has_overwrites
    }

    /// Stores a commit of one of our ranks. libpmix sends every key each time, so only those that
    /// differ count as changes.
    pub fn commit(&mut self, owner: Process, entries: Vec<(Scope, KeyValue)>) -> Result<()> {
        let mut stored: FxHashMap<Bytes, KeyValue> = FxHashMap::default();
        for (scope, entry) in entries {
            limits::check("bytes in a key", entry.key.len(), 4 * limits::KEY)?;
            limits::check("bytes in a value", entry.value.len(), limits::VALUE + 64)?;
            for view in [View::Local, View::Remote] {
                let hidden = scope
                    == if view == View::Local {
                        Scope::Remote
                    } else {
                        Scope::Local
                    };
                if hidden
                    || self
                        .record(owner, view)
                        .and_then(|record| record.get(&entry.key))
                        == Some(&entry)
                {
                    continue;
                }
                self.has_overwrites |= self
                    .record(owner, view)
                    .is_some_and(|record| record.get(&entry.key).is_some());
                // Both views share one copy, which does not keep the whole request alive.
                let copy = match stored.remove(&entry.key).filter(|copy| *copy == entry) {
                    Some(copy) => copy,
                    None => self.copy(&entry)?,
                };
                stored.insert(copy.key.clone(), copy.clone());
                self.clock += 1;
                self.set(owner, view, self.clock, self.clock, copy).version = self.clock;
            }
        }
        for view in [View::Local, View::Remote] {
            let record = self.records.entry((owner, view)).or_default();
            if record.version == 0 {
                self.clock += 1;
                record.version = self.clock;
            }
        }
        Ok(())
    }

    /// A rank's keys, as far as they are here and opened.
    pub fn record(&self, owner: Process, view: View) -> Option<&Record> {
        self.records.get(&(owner, view))
    }

    /// A block of what these ranks changed after a version. `None` if they changed nothing.
    pub fn changes(
        &self,
        node: NodeId,
        owners: impl Iterator<Item = Process>,
        since: u64,
    ) -> Option<Chunks> {
        let update = |owner| {
            let record = self
                .record(owner, View::Remote)
                .filter(|record| record.version > since)?;
            let changes = record
                .since(since)
                .map(|(version, entry)| (version, entry.clone()))
                .collect();
            Some(Update {
                owner,
                version: record.version,
                changes,
            })
        };
        let updates: Vec<_> = owners.filter_map(update).collect();
        (!updates.is_empty()).then(|| block::encode(node, &updates))
    }

    /// Takes other nodes' blocks, without opening them yet.
    pub fn receive(&mut self, us: NodeId, mut blocks: Bytes) -> Result<()> {
        self.check_room(blocks.len())?;
        self.clock += 1;
        while !blocks.is_empty() {
            let (node, body) = block::split(&mut blocks)?;
            if node != us {
                self.bytes += body.len() + size_of::<Bytes>();
                let unopened = self.unopened.entry(node).or_default();
                unopened.push((self.clock, body));
                if unopened.len() > MOST_UNOPENED {
                    self.open(node)?;
                }
            }
        }
        Ok(())
    }

    /// Takes all that these ranks changed before they entered a fence.
    pub fn collected(
        &mut self,
        us: NodeId,
        participants: &Participants,
        data: Chunks,
    ) -> Result<()> {
        data.into_iter()
            .try_for_each(|blocks| self.receive(us, blocks))?;
        if !self.collected.contains(participants) {
            if self.collected.len() == MOST_CURRENT {
                self.collected.remove(0);
            }
            self.collected.push(participants.clone());
        }
        // A fetch that was sent before this fence must not vouch for anything after it.
        self.epoch += 1;
        Ok(())
    }

    /// A fence has passed without its data, so any copy may be old.
    pub fn expire(&mut self) {
        self.epoch += 1;
        self.collected.clear();
        self.fetched.clear();
    }

    /// Changes with each fence.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Notes that a fetch, sent in `epoch`, has brought a copy up to date.
    pub fn fetched(&mut self, owner: Process, epoch: u64) {
        if epoch == self.epoch {
            self.fetched.insert(owner);
        }
    }

    /// Whether our copy has all that a rank committed before our last fence with it.
    pub fn is_current(&self, owner: Process) -> bool {
        self.fetched.contains(&owner)
            || self
                .collected
                .iter()
                .any(|participants| participants.contains(owner))
    }

    /// Merges a node's blocks into our copies.
    pub fn open(&mut self, node: NodeId) -> Result<()> {
        for (arrival, body) in self.unopened.remove(&node).unwrap_or_default() {
            self.bytes -= body.len() + size_of::<Bytes>();
            for Update {
                owner,
                version,
                changes,
            } in block::decode(&body)?
            {
                let known = self
                    .record(owner, View::Remote)
                    .map_or(0, |record| record.version);
                for (changed, entry) in changes.into_iter().filter(|(changed, _)| *changed > known)
                {
                    self.set(owner, View::Remote, changed, arrival, entry);
                }
                self.records
                    .entry((owner, View::Remote))
                    .or_default()
                    .version = version.max(known);
            }
        }
        self.check_room(self.records.len() * size_of::<Record>())
    }

    /// The rank that last put a key, as far as we know.
    pub fn owner_of(&mut self, namespace: NamespaceId, key: &Bytes) -> Result<Option<Process>> {
        while let Some(node) = self.unopened.keys().next().copied() {
            self.open(node)?;
        }
        Ok(self
            .owners
            .get(&(namespace, key.clone()))
            .map(|(_, owner)| *owner))
    }

    fn copy(&self, entry: &KeyValue) -> Result<KeyValue> {
        self.check_room(entry.key.len() + entry.value.len())?;
        let mut value = Vec::new();
        limits::reserve(&mut value, entry.value.len())?;
        value.extend_from_slice(&entry.value);
        Ok(KeyValue {
            key: Bytes::copy_from_slice(&entry.key),
            value: value.into(),
        })
    }

    fn set(
        &mut self,
        owner: Process,
        view: View,
        version: u64,
        time: u64,
        entry: KeyValue,
    ) -> &mut Record {
        match self.owners.get_mut(&(owner.namespace, entry.key.clone())) {
            Some(latest) => *latest = (time, owner).max(*latest),
            None => drop(self.owners.insert(
                (owner.namespace, Bytes::copy_from_slice(&entry.key)),
                (time, owner),
            )),
        }
        let record = self.records.entry((owner, view)).or_default();
        self.bytes -= record.bytes;
        record.set(version, entry);
        self.bytes += record.bytes;
        record
    }
}
