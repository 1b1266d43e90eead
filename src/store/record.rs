//! One rank's keys, each with the version at which it last changed.

use std::collections::BTreeMap;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::client::call::KeyValue;

/// Roughly what an entry costs beyond its key and value.
const OVERHEAD: usize = 160;

#[derive(Debug)]
struct Stored {
    entry: KeyValue,
    /// The version at which this record first had the key.
    created: u64,
    /// The version at which it last got a different value, or zero.
    overwritten: u64,
}

/// Keys are overwritten but never removed, so changes since a version can be merged into a copy.
#[derive(Debug, Default)]
pub struct Record {
    /// All changes up to this version are here. Zero until the first commit.
    pub version: u64,
    /// Roughly the memory that it holds.
    pub bytes: usize,
    last_overwrite: u64,
    by_key: FxHashMap<Bytes, u64>,
    by_version: BTreeMap<u64, Stored>,
}

impl Record {
    /// The entry for a key.
    pub fn get(&self, key: &[u8]) -> Option<&KeyValue> {
        Some(&self.by_version.get(self.by_key.get(key)?)?.entry)
    }

    /// Adds or overwrites an entry.
    pub fn set(&mut self, version: u64, entry: KeyValue) {
        let size = |entry: &KeyValue| entry.key.len() + entry.value.len() + OVERHEAD;
        let mut stored = Stored {
            entry,
            created: version,
            overwritten: 0,
        };
        // Removed, not overwritten: the old key would keep its whole message alive.
        if let Some(old) = self
            .by_key
            .remove(&stored.entry.key)
            .and_then(|version| self.by_version.remove(&version))
        {
            self.bytes -= size(&old.entry);
            stored.created = old.created;
            stored.overwritten = old.overwritten;
            if old.entry.value != stored.entry.value {
                stored.overwritten = version;
                self.last_overwrite = version;
            }
        }
        self.bytes += size(&stored.entry);
        self.by_key.insert(stored.entry.key.clone(), version);
        self.by_version.insert(version, stored);
    }

    /// The entries that changed after a version, oldest first.
    pub fn since(&self, version: u64) -> impl Iterator<Item = (u64, &KeyValue)> {
        self.by_version
            .range(version.saturating_add(1)..)
            .map(|(version, stored)| (*version, &stored.entry))
    }

    /// A key that existed at `version` and has had another value since.
    pub fn overwritten_since(&self, version: u64) -> Option<&Bytes> {
        if self.last_overwrite <= version {
            return None;
        }
        self.by_version
            .range(version + 1..)
            .find(|(_, stored)| stored.created <= version && version < stored.overwritten)
            .map(|(_, stored)| &stored.entry.key)
    }
}
