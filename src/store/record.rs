//! One rank's keys, each with the version at which it last changed.

use std::collections::BTreeMap;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::buffers::{self, BufferId};
use super::quota::Quota;
use crate::client::call::KeyValue;
use crate::error::Result;

/// Keys are overwritten but never removed, so the changes since a version can be merged into a copy.
#[derive(Debug, Default)]
pub struct Record {
    version: u64,
    /// The latest version at which any key got a different value.
    last_overwrite: u64,
    by_key: FxHashMap<Bytes, u64>,
    /// Boxed, because a tree's first node has eleven slots and most ranks have few keys.
    by_version: BTreeMap<u64, Box<Stored>>,
}

#[derive(Debug)]
struct Stored {
    entry: KeyValue,
    /// The message that the entry is a slice of, unless it has a buffer to itself.
    buffer: Option<BufferId>,
    /// The version at which this record first had the key.
    created: u64,
    /// The version at which it last got a different value, or zero.
    overwritten: u64,
}

impl Record {
    /// All changes up to this version are here.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The entry for a key.
    pub fn get(&self, key: &[u8]) -> Option<&KeyValue> {
        let stored = self.by_version.get(self.by_key.get(key)?)?;
        Some(&stored.entry)
    }

    /// The entries that changed after a version, oldest first.
    pub fn since(&self, version: u64) -> impl Iterator<Item = (u64, &KeyValue)> {
        self.by_version
            .range(version.saturating_add(1)..)
            .map(|(version, stored)| (*version, &stored.entry))
    }

    /// A key that existed at `version` and has had another value since. With `only`, no other key counts.
    pub fn overwritten_since(&self, version: u64, only: Option<&Bytes>) -> Option<&Bytes> {
        if self.last_overwrite <= version {
            return None;
        }
        self.by_version
            .range(version + 1..)
            .filter(|(_, stored)| stored.created <= version && version < stored.overwritten)
            .map(|(_, stored)| &stored.entry.key)
            .find(|key| only.is_none_or(|only| only == *key))
    }

    /// Notes that nothing else changed up to `version`.
    pub(super) fn advance_to(&mut self, version: u64) {
        self.version = self.version.max(version);
    }

    /// Adds or overwrites an entry, at a version above all others. Returns whether the key is new.
    pub(super) fn set(&mut self, version: u64, entry: KeyValue, buffer: Option<BufferId>) -> bool {
        let mut stored = Box::new(Stored {
            entry,
            buffer,
            created: version,
            overwritten: 0,
        });
        let old = self.remove(&stored.entry.key);
        if let Some(old) = &old {
            stored.created = old.created;
            stored.overwritten = old.overwritten;
            if old.entry.value != stored.entry.value {
                stored.overwritten = version;
                self.last_overwrite = version;
            }
        }
        self.by_key.insert(stored.entry.key.clone(), version);
        self.by_version.insert(version, stored);
        self.advance_to(version);
        old.is_none()
    }

    /// For each entry that is a slice of a message: its version, the message, and its length.
    pub(super) fn slices(&self) -> impl Iterator<Item = (u64, BufferId, usize)> {
        self.by_version.iter().filter_map(|(version, stored)| {
            let length = stored.entry.key.len() + stored.entry.value.len();
            Some((*version, stored.buffer?, length))
        })
    }

    /// Gives an entry a buffer to itself, so that it no longer keeps its message alive.
    pub(super) fn detach(&mut self, version: u64, quota: &Quota) -> Result<()> {
        if let Some(stored) = self.by_version.get_mut(&version) {
            stored.entry = copy_entry(&stored.entry, quota)?;
            stored.buffer = None;
            self.by_key.remove(&stored.entry.key);
            self.by_key.insert(stored.entry.key.clone(), version);
        }
        Ok(())
    }

    /// Inserting over a key would leave the old key in the map, and with it the buffer that it is in.
    fn remove(&mut self, key: &[u8]) -> Option<Box<Stored>> {
        let version = self.by_key.remove(key)?;
        self.by_version.remove(&version)
    }
}

/// A copy of an entry, in one buffer that counts against the quota.
pub fn copy_entry(entry: &KeyValue, quota: &Quota) -> Result<KeyValue> {
    let mut value = buffers::copy(&[&entry.key, &entry.value], quota)?;
    let key = value.split_to(entry.key.len());
    Ok(KeyValue { key, value })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::entry;

    #[test]
    fn only_a_key_that_a_reader_could_have_seen_counts_as_overwritten() {
        let mut record = Record::default();
        let puts = [("a", "1"), ("b", "1"), ("b", "2"), ("a", "1"), ("a", "2")];
        let mut put = |version: u64| {
            let (key, value) = puts[version as usize - 1];
            record.set(version, entry(key, value), None);
            [1, 2, 3].map(|seen| record.overwritten_since(seen, None).cloned())
        };
        let (a, b) = (Some(Bytes::from("a")), Some(Bytes::from("b")));
        put(1);
        assert_eq!(put(2), [None, None, None]);
        assert_eq!(put(3), [None, b.clone(), None]);
        assert_eq!(put(4), [None, b.clone(), None]);
        assert_eq!(put(5), [a.clone(), b, a.clone()]);
        assert_eq!(record.overwritten_since(2, a.as_ref()), a.as_ref());
    }
}
