//! One rank's keys, each with the version at which it last changed.

use std::collections::BTreeMap;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::client::call::KeyValue;

/// Roughly what an entry costs beyond its key and value.
const OVERHEAD: usize = 160;

/// Keys are overwritten but never removed, so changes since a version can be merged into a copy.
#[derive(Debug, Default)]
pub struct Record {
    /// All changes up to this version are here. Zero until the first commit.
    pub version: u64,
    /// Roughly the memory that it holds.
    pub bytes: usize,
    by_key: FxHashMap<Bytes, u64>,
    by_version: BTreeMap<u64, KeyValue>,
}

impl Record {
    /// The entry for a key.
    pub fn get(&self, key: &[u8]) -> Option<&KeyValue> {
        self.by_version.get(self.by_key.get(key)?)
    }

    /// Adds or overwrites an entry.
    pub fn set(&mut self, version: u64, entry: KeyValue) {
        let size = |entry: &KeyValue| entry.key.len() + entry.value.len() + OVERHEAD;
        // Removed, not overwritten: the old key would keep its whole message alive.
        if let Some(old) = self
            .by_key
            .remove(&entry.key)
            .and_then(|version| self.by_version.remove(&version))
        {
            self.bytes -= size(&old);
        }
        self.bytes += size(&entry);
        self.by_key.insert(entry.key.clone(), version);
        self.by_version.insert(version, entry);
    }

    /// The entries that changed after a version, oldest first.
    pub fn since(&self, version: u64) -> impl Iterator<Item = (u64, &KeyValue)> {
        self.by_version
            .range(version.saturating_add(1)..)
            .map(|(version, entry)| (*version, entry))
    }
}
