//! The keys that can be read: a [`Record`] for each rank, and an index from keys to their owners.

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::block::{Contents, Reader};
use super::buffers::{BufferId, Census};
use super::quota::{Charge, Quota};
use super::record::Record;
use crate::client::call::KeyValue;
use crate::error::Result;
use crate::job::{NamespaceId, Process};

/// Roughly what a record costs when it is empty.
const RECORD_OVERHEAD: usize = 576;
/// Roughly what an entry costs in its record, beyond its key and value.
const ENTRY_OVERHEAD: usize = 256;
/// Roughly what a key costs in the index of owners, beyond its bytes.
const OWNER_OVERHEAD: usize = 192;

/// Which of a rank's keys: those for its own node, or those for all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum View {
    /// Only our own ranks have this.
    Local,
    /// This is what travels.
    Remote,
}

/// Who has put one key, for gets that name no rank.
#[derive(Debug)]
struct Owners {
    /// The last to put it as far as we know, after the table's clock at that moment.
    latest: (u64, Process),
    /// The last of our own ranks to put it.
    own: Option<Process>,
}

#[derive(Debug)]
pub struct Records {
    records: FxHashMap<(Process, View), Record>,
    owners: FxHashMap<(NamespaceId, Bytes), Owners>,
    /// For the maps. Keys and values are counted with the buffers that they are in.
    overhead: Charge,
}

impl Records {
    pub fn new(quota: &Quota) -> Self {
        Self {
            records: FxHashMap::default(),
            owners: FxHashMap::default(),
            overhead: quota.charge(0),
        }
    }

    /// The most that storing so much can add to the overhead.
    pub fn overhead_of(contents: Contents) -> usize {
        let records = contents.ranks.saturating_mul(RECORD_OVERHEAD);
        let entries = contents
            .keys
            .saturating_mul(ENTRY_OVERHEAD + OWNER_OVERHEAD);
        records
            .saturating_add(entries)
            .saturating_add(contents.key_bytes)
    }

    pub fn get(&self, owner: Process, view: View) -> Option<&Record> {
        self.records.get(&(owner, view))
    }

    pub fn get_or_insert(&mut self, owner: Process, view: View) -> &mut Record {
        self.records.entry((owner, view)).or_insert_with(|| {
            self.overhead.grow(RECORD_OVERHEAD);
            Record::default()
        })
    }

    /// The rank that last put a key.
    pub fn latest_owner(&self, namespace: NamespaceId, key: &Bytes) -> Option<Process> {
        let (_, owner) = self.owners.get(&(namespace, key.clone()))?.latest;
        Some(owner)
    }

    /// The last of our own ranks to put a key.
    pub fn own_owner(&self, namespace: NamespaceId, key: &Bytes) -> Option<Process> {
        self.owners.get(&(namespace, key.clone()))?.own
    }

    /// Stores an entry of one of our own ranks, whose versions are readings of the table's clock.
    pub fn set_own(&mut self, owner: Process, view: View, version: u64, entry: KeyValue) {
        self.index(owner, &entry.key, version, true);
        if self.get_or_insert(owner, view).set(version, entry, None) {
            self.overhead.grow(ENTRY_OVERHEAD);
        }
    }

    /// Merges a block's body into our copies, and skips the changes that they already have.
    pub fn merge(&mut self, body: Bytes, buffer: Option<BufferId>, arrival: u64) -> Result<()> {
        let mut reader = Reader::new(body)?;
        while let Some(update) = reader.next_update()? {
            let mut known = self.get_or_insert(update.owner, View::Remote).version();
            for _ in 0..update.changes {
                let (version, entry) = reader.next_change()?;
                if version <= known {
                    continue;
                }
                known = version;
                self.index(update.owner, &entry.key, arrival, false);
                if self
                    .get_or_insert(update.owner, View::Remote)
                    .set(version, entry, buffer)
                {
                    self.overhead.grow(ENTRY_OVERHEAD);
                }
            }
            self.get_or_insert(update.owner, View::Remote)
                .advance_to(update.version);
        }
        Ok(())
    }

    /// Adds every entry that is a slice of a message to the census.
    pub fn count_slices(&self, census: &mut Census) {
        for (_, buffer, length) in self.records.values().flat_map(Record::slices) {
            census.count(buffer, length);
        }
    }

    /// Copies the entries that are in wasteful buffers.
    pub fn detach_from_wasteful(&mut self, census: &Census, quota: &Quota) -> Result<()> {
        let mut slices = Vec::new();
        for ((owner, _), record) in &self.records {
            for (version, buffer, _) in record.slices() {
                if census.is_wasteful(buffer) {
                    slices.push((buffer, *owner, version));
                }
            }
        }
        // In this order each buffer is freed before the next is copied from.
        slices.sort_unstable();
        for (_, owner, version) in slices {
            self.get_or_insert(owner, View::Remote)
                .detach(version, quota)?;
        }
        Ok(())
    }

    fn index(&mut self, owner: Process, key: &Bytes, clock: u64, is_own: bool) {
        let own = is_own.then_some(owner);
        if let Some(owners) = self.owners.get_mut(&(owner.namespace, key.clone())) {
            owners.latest = owners.latest.max((clock, owner));
            owners.own = own.or(owners.own);
            return;
        }
        self.overhead.grow(OWNER_OVERHEAD + key.len());
        // A copy, because this key outlives the value that it came with.
        let key = Bytes::copy_from_slice(key);
        self.owners.insert(
            (owner.namespace, key),
            Owners {
                latest: (clock, owner),
                own,
            },
        );
    }
}
