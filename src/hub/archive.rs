//! The keys of nodes that have finished, for the ranks that still run.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::error::{Error, ErrorKind, Result};
use crate::job::{NodeId, Process};
use crate::store::table::KeyTable;
use crate::store::{Fetch, Source};
use crate::util::chunks::Chunks;

/// A search can only miss a node that is just leaving, so only the latest ones are repeated.
const MOST_SEARCHES: usize = 1024;

#[derive(Debug)]
pub struct Archive {
    table: KeyTable,
    /// Nodes whose keys did not fit. Most jobs never ask for them, and so go on.
    dropped: BTreeMap<NodeId, Error>,
    /// Fetches that name no rank and found nothing here, with their askers.
    searches: VecDeque<(NodeId, Fetch)>,
}

impl Archive {
    pub fn new(memory_limit: usize) -> Self {
        Self {
            table: KeyTable::new(memory_limit),
            dropped: BTreeMap::new(),
            searches: VecDeque::new(),
        }
    }

    pub fn add(&mut self, node: NodeId, blocks: Bytes) -> Result<()> {
        match self.table.receive(NodeId::HUB, blocks) {
            Err(error) if error.kind == ErrorKind::Exhausted => {
                self.dropped.insert(node, error);
                Ok(())
            }
            result => result,
        }
    }

    /// A block of what a rank of `node` changed after a version. Empty if it changed nothing.
    pub fn read(&mut self, node: NodeId, owner: Process, since: u64) -> Result<Chunks> {
        if let Some(error) = self.dropped.get(&node) {
            return Err(error.clone());
        }
        self.table.open(node)?;
        let block = self.table.changes(node, [owner].into_iter(), since);
        Ok(block.unwrap_or_default())
    }

    /// The rank that has the key of a fetch that names no rank. If there is none, the search is
    /// kept for [`Self::repeat_searches`].
    pub fn search(&mut self, asker: NodeId, fetch: &Fetch) -> Option<Process> {
        let (Source::Any(namespace), Some(key)) = (fetch.source, &fetch.key) else {
            return None;
        };
        // A table that is too full to open has nothing to offer.
        let owner = self.table.owner_of(namespace, key).unwrap_or(None);
        if owner.is_none() {
            if self.searches.len() == MOST_SEARCHES {
                self.searches.pop_front();
            }
            self.searches.push_back((asker, fetch.clone()));
        }
        owner
    }

    /// The earlier searches that now find their key, with its owner.
    pub fn repeat_searches(&mut self) -> Vec<(NodeId, Fetch, Process)> {
        let mut found = Vec::new();
        for (asker, fetch) in std::mem::take(&mut self.searches) {
            if let Some(owner) = self.search(asker, &fetch) {
                found.push((asker, fetch, owner));
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::call::{KeyValue, Scope, Wait};
    use crate::job::NamespaceId;
    use crate::testing::process;

    /// What node `index` leaves if its only rank has put `size` bytes under `key`.
    fn keys_of(index: u32, size: usize) -> Bytes {
        let mut table = KeyTable::new(usize::MAX);
        let entry = KeyValue {
            key: "key".into(),
            value: vec![7; size].into(),
        };
        let owner = process(index);
        table.commit(owner, vec![(Scope::Global, entry)]).unwrap();
        let block = table.changes(NodeId(index), [owner].into_iter(), 0);
        block.unwrap().concat().into()
    }

    #[test]
    fn keys_past_the_limit_are_dropped_and_reading_them_says_so() {
        let mut archive = Archive::new(1 << 20);
        archive.add(NodeId(0), keys_of(0, 100)).unwrap();
        archive.add(NodeId(1), keys_of(1, 2 << 20)).unwrap();
        assert!(!archive.read(NodeId(0), process(0), 0).unwrap().is_empty());
        let error = archive.read(NodeId(1), process(1), 0).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Exhausted);
    }

    #[test]
    fn a_search_that_crossed_a_leaving_node_is_answered_once() {
        let mut archive = Archive::new(1 << 20);
        let fetch = Fetch {
            id: 1,
            source: Source::Any(NamespaceId(0)),
            key: Some("key".into()),
            have: 0,
            wait: Wait::Forever,
        };
        assert_eq!(archive.search(NodeId(0), &fetch), None);
        archive.add(NodeId(1), keys_of(1, 8)).unwrap();
        assert_eq!(archive.repeat_searches(), [(NodeId(0), fetch, process(1))]);
        assert_eq!(archive.repeat_searches(), []);
    }
}
