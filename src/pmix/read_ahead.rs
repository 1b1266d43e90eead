//! Other ranks' keys in the reply to a get, so that a client which reads every rank need not ask for each.
//!
//! libpmix keeps all that it is sent, so a rank is sent unasked only if none of its keys will change.
//! It is sent whole or not at all, because an optional get looks only in the client's cache.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::cache::ClientCache;
use super::codec::{Encoding, Writer};
use super::commands::get::write_blob;
use super::hello::Client;
use super::write_once::is_written_once;
use crate::client::call::KeyValue;
use crate::client::session::{CurrentKeys, NodeInfo};
use crate::job::world::Namespace;
use crate::job::{Process, Rank};
use crate::settings::ReadAhead;

/// The most that is added to one reply.
const MOST_ADDED: usize = 4 << 20;
/// The most that a node keeps of encoded ranks.
const MOST_KEPT: usize = 8 << 20;
/// What an encoded rank costs beyond its bytes.
const BLOB_OVERHEAD: usize = 128;
/// A client pays about 2 kB for each rank that it is told of. So with each further remote rank that it
/// asks for, it is sent only this many more of those on either side.
const RADIUS_STEP: u32 = 4;
const LARGEST_RADIUS: u32 = 1024;

/// The changes of one rank between two versions, as a reply holds them.
#[derive(Debug)]
struct Blob {
    versions: (u64, u64),
    /// `None` if they may not be sent unasked.
    bytes: Option<Bytes>,
}

/// Ranks that are encoded once for all of a node's clients.
#[derive(Debug)]
pub struct Blobs {
    policy: ReadAhead,
    encoded: FxHashMap<(Process, Encoding), Blob>,
    bytes: usize,
}

impl Blobs {
    /// Nothing is encoded until a client asks.
    pub fn new(policy: ReadAhead) -> Self {
        Self {
            policy,
            encoded: FxHashMap::default(),
            bytes: 0,
        }
    }

    fn allows(&self, entries: &[KeyValue]) -> bool {
        match self.policy {
            ReadAhead::No => false,
            ReadAhead::Known => is_written_once(entries),
            ReadAhead::All => true,
        }
    }

    /// A rank's changes between two versions, if they may be sent unasked.
    fn get(
        &mut self,
        namespace: &Namespace,
        rank: Rank,
        versions: (u64, u64),
        client: Client,
        keys: &dyn CurrentKeys,
    ) -> Option<&Bytes> {
        let owner = namespace.process(rank);
        let name = (owner, client.encoding);
        let is_current = |blob: &Blob| blob.versions == versions;
        if !self.encoded.get(&name).is_some_and(is_current) {
            let entries = keys.changes(owner, versions.0);
            let size = |entry: &KeyValue| entry.key.len() + entry.value.len();
            let is_small = entries.iter().map(size).sum::<usize>() <= MOST_ADDED;
            let mut bytes = None;
            if !entries.is_empty() && is_small && self.allows(&entries) {
                let mut writer = client.writer();
                write_blob(&mut writer, &namespace.name, rank, entries);
                // A copy, since a slice would keep the message that brought the value alive.
                bytes = Some(Bytes::from(writer.finish().concat()));
            }
            self.keep(name, Blob { versions, bytes });
        }
        self.encoded.get(&name)?.bytes.as_ref()
    }

    fn keep(&mut self, name: (Process, Encoding), blob: Blob) {
        let size = |blob: &Blob| BLOB_OVERHEAD + blob.bytes.as_ref().map_or(0, Bytes::len);
        if self.bytes + size(&blob) > MOST_KEPT {
            self.encoded.clear();
            self.bytes = 0;
        }
        self.bytes += size(&blob);
        if let Some(replaced) = self.encoded.insert(name, blob) {
            self.bytes -= size(&replaced);
        }
    }
}

/// What one client is sent unasked.
#[derive(Debug)]
pub struct Prefetcher {
    blobs: Arc<Mutex<Blobs>>,
    /// How many remote ranks on either side come with the next that it asks for.
    radius: u32,
}

/// The get that has just been answered.
pub struct Miss<'a> {
    pub client: Client,
    pub owner: Process,
    /// What its reply holds so far.
    pub entries: &'a [KeyValue],
}

impl Prefetcher {
    pub fn new(blobs: Arc<Mutex<Blobs>>) -> Self {
        Self { blobs, radius: 0 }
    }

    /// Encodes the ranks that the client is likely to read next, and notes them in its `cache`.
    pub fn read_ahead(
        &mut self,
        miss: &Miss<'_>,
        keys: &mut dyn CurrentKeys,
        cache: &mut ClientCache,
        here: &NodeInfo,
    ) -> Option<Writer> {
        let Miss { client, owner, .. } = *miss;
        let reader = here.namespace.process(client.rank);
        let namespace = here.world.get(owner.namespace)?;
        let mut blobs = self.blobs.lock().unwrap_or_else(PoisonError::into_inner);
        if !blobs.allows(miss.entries) || keys.version(owner).is_none() {
            return None;
        }

        let candidates: Vec<Rank> = if namespace.node_of(owner.rank) == Some(here.node) {
            namespace.ranks_on(here.node).collect()
        } else {
            if cache.version(owner, None) == 0 {
                self.radius = LARGEST_RADIUS.min(self.radius + RADIUS_STEP);
            }
            around(owner.rank, self.radius, namespace.layout.size())
        };
        let (mut writer, mut added) = (client.writer(), 0);
        for rank in candidates {
            let other = namespace.process(rank);
            if other == owner || other == reader {
                continue;
            }
            let have = cache.version(other, None);
            let Some(version) = keys.version(other).filter(|version| *version > have) else {
                continue;
            };
            let Some(blob) = blobs.get(namespace, rank, (have, version), client, keys) else {
                continue;
            };
            added += blob.len();
            if added > MOST_ADDED {
                break;
            }
            writer.raw(blob);
            cache.record_rank(other, None, version);
        }
        Some(writer)
    }
}

/// The ranks within `radius` of one, nearest first. Collectives count round the ends, and so does this.
fn around(centre: Rank, radius: u32, size: u32) -> Vec<Rank> {
    let mut ranks = Vec::new();
    for distance in 1..=radius.min(size / 2) {
        ranks.push(Rank((centre.0 + distance) % size));
        ranks.push(Rank((centre.0 + size - distance) % size));
    }
    ranks
}

#[cfg(test)]
mod tests;
