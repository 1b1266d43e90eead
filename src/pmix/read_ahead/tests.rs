use super::*;
use crate::pmix::value::Value;
use crate::testing::{node_info, process};

/// Every rank has one key of this name, but for one that has a program's own key too.
struct Keys {
    name: &'static str,
    odd_rank: Option<u32>,
}

impl CurrentKeys for Keys {
    fn version(&mut self, _: Process) -> Option<u64> {
        Some(1)
    }

    fn changes(&self, owner: Process, _: u64) -> Vec<KeyValue> {
        let entry = |key: &'static str| KeyValue {
            key: key.into(),
            value: Value::bytes(b"address").0,
        };
        let mut entries = vec![entry(self.name)];
        if self.odd_rank == Some(owner.rank.0) {
            entries.push(entry("counter"));
        }
        entries
    }
}

/// Rank 0, of 6,400 on 50 nodes, reads these ranks. Returns how many requests that took, and how many
/// ranks it then holds.
fn read(policy: ReadAhead, mut keys: Keys, ranks: impl IntoIterator<Item = u32>) -> (usize, usize) {
    let here = node_info(50, 6400);
    let client = Client {
        rank: Rank(0),
        encoding: Encoding::V41,
        version: [5, 0, 8],
    };
    let mut prefetcher = Prefetcher::new(Arc::new(Mutex::new(Blobs::new(policy))));
    let (mut cache, mut requests) = (ClientCache::default(), 0);
    for owner in ranks.into_iter().map(process) {
        if cache.version(owner, None) == 0 {
            let entries = &keys.changes(owner, 0);
            let miss = Miss {
                client,
                owner,
                entries,
            };
            prefetcher.read_ahead(&miss, &mut keys, &mut cache, &here);
            cache.record_rank(owner, None, 1);
            requests += 1;
        }
    }
    (requests, cache.copies().len())
}

fn keys(name: &'static str) -> Keys {
    let odd_rank = None;
    Keys { name, odd_rank }
}

#[test]
fn one_request_brings_the_node_if_the_setting_allows_its_keys() {
    for (policy, name, requests) in [
        (ReadAhead::Known, "btl.sm.5.0", 1),
        (ReadAhead::Known, "mine", 127),
        (ReadAhead::All, "mine", 1),
        (ReadAhead::No, "btl.sm.5.0", 127),
    ] {
        assert_eq!(read(policy, keys(name), 1..128), (requests, 127));
    }
}

#[test]
fn a_rank_with_one_unknown_key_is_sent_only_when_asked_for() {
    let keys = Keys {
        odd_rank: Some(9),
        ..keys("btl.sm.5.0")
    };
    assert_eq!(read(ReadAhead::Known, keys, [1]), (1, 126));
}

#[test]
fn remote_ranks_come_in_batches_that_grow_only_with_the_asking() {
    let (requests, held) = read(ReadAhead::Known, keys("btl.tcp.5.0"), 128..6400);
    assert!(requests < 64 && held >= 6272, "{requests} {held}");
    let neighbours = [200, 400, 1000, 3000, 5000, 6000];
    let (requests, held) = read(ReadAhead::Known, keys("btl.tcp.5.0"), neighbours);
    assert!(requests == 6 && held < 200, "{requests} {held}");
}
