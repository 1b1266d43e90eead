use super::*;
use crate::error::ErrorKind;
use crate::testing::{entry, process};

const US: NodeId = NodeId(0);
const MIB: usize = 1 << 20;

/// Another node, whose one rank has the node's number.
struct Sender {
    node: u32,
    table: KeyTable,
    sent: u64,
}

impl Sender {
    fn new(node: u32) -> Self {
        Self {
            node,
            table: KeyTable::new(usize::MAX),
            sent: 0,
        }
    }

    /// Commits, and returns the block of what changed.
    fn commit(&mut self, entries: impl IntoIterator<Item = KeyValue>) -> Vec<u8> {
        let owner = process(self.node);
        let entries = entries.into_iter().map(|entry| (Scope::Global, entry));
        self.table.commit(owner, entries.collect()).unwrap();
        let block = self
            .table
            .changes(NodeId(self.node), [owner].into_iter(), self.sent);
        self.sent = self.table.version();
        block.unwrap().concat()
    }
}

fn read(table: &mut KeyTable, rank: u32, key: &str) -> Option<Bytes> {
    table.open(NodeId(rank)).unwrap();
    let entry = table
        .record(process(rank), View::Remote)?
        .get(key.as_bytes())?;
    Some(entry.value.clone())
}

/// Receives 60 messages that each overwrite a large value and add a small one. Returns the most
/// bytes of those messages that were ever alive, by a count that is not the table's own.
fn most_held_while_overwriting(limit: usize, large: usize, small: usize) -> usize {
    let (mut table, mut sender) = (KeyTable::new(limit), Sender::new(1));
    let alive = Quota::new(usize::MAX);
    let mut most = 0;
    for round in 0..60 {
        let block = sender.commit([
            entry("large", vec![round; large]),
            entry(&round.to_string(), vec![round; small]),
        ]);
        table
            .receive(US, alive.charge(block.len()).attach(block))
            .unwrap();
        assert!(alive.used() <= table.used() && table.used() <= limit);
        most = most.max(alive.used());
    }
    for round in 0..60 {
        assert_eq!(
            read(&mut table, 1, &round.to_string()).unwrap(),
            vec![round; small]
        );
    }
    assert_eq!(read(&mut table, 1, "large").unwrap(), vec![59; large]);
    most
}

#[test]
fn a_small_key_does_not_keep_its_message_alive() {
    // In use are the small values, the large one, and its successor in a block that is not yet open.
    for small in [4, MIB / 10] {
        let in_use = 60 * small + 2 * MIB;
        let most = most_held_while_overwriting(usize::MAX, MIB, small);
        assert!(most < 2 * in_use + 2 * COMPACTION_SLACK, "{most}");
    }
}

#[test]
fn overwritten_values_are_let_go_before_anything_is_refused() {
    assert!(most_held_while_overwriting(100_000, 20_000, 4) <= 100_000);
}

#[test]
fn an_unopened_block_does_not_keep_its_message_alive() {
    let (mut table, mut busy) = (KeyTable::new(usize::MAX), Sender::new(1));
    for node in 2..40 {
        let large = busy.commit([entry("large", vec![node as u8; MIB])]);
        let small = Sender::new(node).commit([entry("small", "value")]);
        table.receive(US, [large, small].concat().into()).unwrap();
        assert!(table.used() < 6 * MIB);
    }
    for node in 2..40 {
        assert_eq!(read(&mut table, node, "small").unwrap(), "value");
    }
}

#[test]
fn values_that_are_all_in_use_are_never_copied() {
    let blocks = (1..9).map(|node| Sender::new(node).commit([entry("key", vec![0; MIB])]));
    let message = Bytes::from(blocks.collect::<Vec<_>>().concat());
    let mut table = KeyTable::new(9 * MIB);
    table.receive(US, message.clone()).unwrap();
    assert!(table.reserve(2 * MIB).is_err());
    for node in 1..9 {
        let value = read(&mut table, node, "key").unwrap();
        assert!(message.as_ptr_range().contains(&value.as_ptr()));
    }
}

#[test]
fn a_full_table_refuses_whole_messages_and_still_serves_what_it_took() {
    let mut table = KeyTable::new(MIB);
    let mut taken = 0;
    let error = loop {
        let block = Sender::new(taken + 1).commit([entry("key", vec![0; MIB / 20])]);
        match table.receive(US, block.into()) {
            Ok(()) => taken += 1,
            Err(error) => break error,
        }
    };
    assert_eq!((error.kind, taken), (ErrorKind::Exhausted, 19));
    for node in 1..=taken {
        assert!(read(&mut table, node, "key").is_some());
    }
    assert_eq!(read(&mut table, taken + 1, "key"), None);
}

#[test]
fn tiny_keys_count_in_full_only_once_their_block_is_opened() {
    let mut table = KeyTable::new(MIB);
    for node in 1..=100 {
        let keys = (0..100).map(|key| entry(&key.to_string(), "value"));
        let block = Sender::new(node).commit(keys);
        table.receive(US, block.into()).unwrap();
    }
    let refused = (1..=100).find(|node| table.open(NodeId(*node)).is_err());
    assert!(refused.is_some_and(|node| node > 10), "{refused:?}");
    assert!(table.used() <= MIB);
    assert_eq!(read(&mut table, 10, "99").unwrap(), "value");
}

#[test]
fn a_global_value_is_held_once_and_committing_it_again_changes_nothing() {
    let mut table = KeyTable::new(usize::MAX);
    // This is how libpmix sends a global key.
    let commit = |byte| {
        [Scope::Local, Scope::Remote]
            .map(|scope| (scope, entry("key", vec![byte; MIB])))
            .to_vec()
    };
    table.commit(process(0), commit(1)).unwrap();
    let (version, used) = (table.version(), table.used());
    assert!((MIB..MIB + 4096).contains(&used));
    table.commit(process(0), commit(1)).unwrap();
    assert_eq!((table.version(), table.has_overwrites()), (version, false));
    table.commit(process(0), commit(2)).unwrap();
    assert_eq!((table.used(), table.has_overwrites()), (used, true));
}
