//! What a client's libpmix has cached.
//!
//! libpmix keeps every value that it is sent, and reads it again without asking us. It stores what
//! comes in the reply to a get, a refresh, a connect or a spawn, and no message that we could send
//! unasked changes or removes a value. So we keep track of its copies, to send it only what it
//! lacks, and to let the node report a rank that was left with an old value.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::codec::ProcessName;
use crate::client::session::CachedCopy;
use crate::job::{NamespaceId, Process};
use crate::limits;

/// Our record of one client's cache.
#[derive(Debug, Default)]
pub struct ClientCache {
    /// The version up to which it has all of a rank's keys.
    ranks: FxHashMap<Process, u64>,
    /// That version for ranks that it read as members of a group, which libpmix 4 files apart.
    aliases: BTreeMap<ProcessName, (Process, u64)>,
    /// The single keys that it read without naming a rank, and their owner's version then.
    keys: BTreeMap<Process, BTreeMap<Bytes, u64>>,
    /// The memory that `aliases` and `keys` hold, roughly.
    bytes: usize,
    /// The other namespaces whose job data it has.
    namespaces: BTreeSet<NamespaceId>,
}

/// What a record costs beyond its name.
const OVERHEAD: usize = 64;

impl ClientCache {
    /// The version of its copy of a rank's keys, or of the copy under `alias`. Zero if it has none.
    pub fn version(&self, owner: Process, alias: Option<&ProcessName>) -> u64 {
        let Some(alias) = alias else {
            return self.ranks.get(&owner).copied().unwrap_or(0);
        };
        // A later group may have the same name and other members.
        match self.aliases.get(alias) {
            Some((member, version)) if *member == owner => *version,
            _ => 0,
        }
    }

    /// It was sent all of a rank's keys up to `version`.
    pub fn record_rank(&mut self, owner: Process, alias: Option<&ProcessName>, version: u64) {
        let Some(alias) = alias else {
            self.ranks.insert(owner, version);
            self.forget_keys(owner);
            return;
        };
        if self
            .aliases
            .insert(alias.clone(), (owner, version))
            .is_none()
        {
            self.bytes += alias.0.len() + OVERHEAD;
        }
    }

    /// It was sent one key of a rank that was at `version`.
    pub fn record_key(&mut self, owner: Process, key: &[u8], version: u64) {
        // The record only serves a warning, so a rank that reads very many keys goes without.
        if self.bytes > limits::HEAD {
            return;
        }
        let keys = self.keys.entry(owner).or_default();
        if keys.insert(Bytes::copy_from_slice(key), version).is_none() {
            self.bytes += key.len() + OVERHEAD;
        }
    }

    /// It is about to be sent a namespace's job data. Returns whether it lacked that.
    pub fn record_namespace(&mut self, namespace: NamespaceId) -> bool {
        self.namespaces.insert(namespace)
    }

    /// It has dropped all that it knew of a namespace, as `PMIx_Disconnect` does.
    pub fn forget_namespace(&mut self, namespace: NamespaceId) {
        self.namespaces.remove(&namespace);
        self.ranks.retain(|owner, _| owner.namespace != namespace);
        let owners: Vec<Process> = self.keys.keys().copied().collect();
        for owner in owners {
            if owner.namespace == namespace {
                self.forget_keys(owner);
            }
        }
    }

    /// It can no longer read what it cached under a group's name.
    pub fn forget_group(&mut self, group: &str) {
        let before = self.aliases.len();
        self.aliases.retain(|(name, _), _| name != group);
        self.bytes -= (before - self.aliases.len()) * (group.len() + OVERHEAD);
    }

    /// All that it holds.
    pub fn copies(&self) -> Vec<CachedCopy> {
        let mut copies = Vec::new();
        let ranks = self.ranks.iter().map(|(owner, version)| (*owner, *version));
        for (owner, version) in ranks.chain(self.aliases.values().copied()) {
            copies.push(CachedCopy {
                owner,
                version,
                only_key: None,
            });
        }
        for (&owner, keys) in &self.keys {
            for (key, &version) in keys {
                copies.push(CachedCopy {
                    owner,
                    version,
                    only_key: Some(key.clone()),
                });
            }
        }
        copies
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes
    }

    fn forget_keys(&mut self, owner: Process) {
        for key in self.keys.remove(&owner).unwrap_or_default().keys() {
            self.bytes -= key.len() + OVERHEAD;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Rank;

    const OWNER: Process = Process {
        namespace: NamespaceId(1),
        rank: Rank(3),
    };

    fn copy(version: u64, only_key: Option<Bytes>) -> CachedCopy {
        CachedCopy {
            owner: OWNER,
            version,
            only_key,
        }
    }

    #[test]
    fn a_copy_under_a_group_is_apart_from_the_ranks_own() {
        let alias = ("group".to_owned(), Rank(0));
        let mut cache = ClientCache::default();
        cache.record_rank(OWNER, Some(&alias), 2);
        assert_eq!(cache.version(OWNER, None), 0);
        cache.record_rank(OWNER, None, 5);
        assert_eq!(cache.copies(), [copy(5, None), copy(2, None)]);
        cache.forget_group("group");
        assert_eq!(cache.copies(), [copy(5, None)]);
        assert_eq!(cache.held_bytes(), 0);
    }

    #[test]
    fn a_whole_copy_replaces_single_keys() {
        let mut cache = ClientCache::default();
        cache.record_key(OWNER, b"key", 1);
        assert_eq!(cache.copies(), [copy(1, Some("key".into()))]);
        cache.record_rank(OWNER, None, 2);
        assert_eq!(cache.copies(), [copy(2, None)]);
        assert_eq!(cache.held_bytes(), 0);
    }

    #[test]
    fn a_disconnected_namespace_is_sent_anew() {
        let mut cache = ClientCache::default();
        cache.record_namespace(OWNER.namespace);
        cache.record_rank(OWNER, None, 2);
        assert!(!cache.record_namespace(OWNER.namespace));
        cache.forget_namespace(OWNER.namespace);
        assert_eq!(cache.version(OWNER, None), 0);
        assert!(cache.record_namespace(OWNER.namespace));
    }
}
