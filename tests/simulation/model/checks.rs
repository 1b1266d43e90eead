//! Checks every answer and message that a mock rank gets against what really happened.

use std::collections::{BTreeMap, BTreeSet};

use rollcall::{ErrorKind, Exit, Message};

use super::ranks::{Ranks, namespace_name};
use super::script::{Key, Step, number_in, process, value};
use rollcall::internals::{Answer, Collect, Name, NamespaceId, NodeId, Process, Reply, Wait};

/// What has gone wrong in a job, which excuses some failures.
pub struct Damage<'a> {
    /// A fault has struck a job that continues without its dead.
    pub has_survivors: bool,
    /// Whether the hub has given up a node whose ranks had not all finished.
    pub has_lost_node: &'a dyn Fn() -> bool,
    pub is_running: &'a dyn Fn(NodeId) -> bool,
}

#[derive(Default)]
pub struct Checks {
    /// The fences that a rank has left, and so are known not to have ended early.
    ended_fences: BTreeSet<(NamespaceId, usize)>,
    /// For each sender, how many of its messages have arrived.
    received: BTreeMap<Process, u32>,
    /// The publishers whose offers have been taken.
    taken: BTreeSet<Process>,
}

impl Checks {
    pub fn messages_received(&self) -> u32 {
        self.received.values().sum()
    }

    pub fn offers_taken(&self) -> usize {
        self.taken.len()
    }

    pub fn check_message(&mut self, namespace: NamespaceId, message: &Message) {
        let sender = process(namespace.0, message.from);
        let expected = self.received.entry(sender).or_default();
        assert_eq!(
            message.tag, *expected,
            "a message of {sender:?} was lost, doubled or overtaken"
        );
        let size = message.data.len() - 4;
        assert_eq!(message.data, value(sender, message.tag as usize, size));
        *expected += 1;
    }

    /// The reply to the call of a rank's current step.
    pub fn check_reply(&mut self, ranks: &Ranks, rank: Process, reply: Reply, damage: &Damage) {
        match (ranks.step(rank), reply) {
            (Step::Fence { .. } | Step::Connect(..), Ok(Answer::Fenced(_))) => {
                self.check_fence_end(ranks, rank, |_| true);
            }
            (Step::Fence { .. } | Step::Connect(..), Err(error))
                if error.kind == ErrorKind::Gone && damage.has_survivors =>
            {
                self.check_fence_end(ranks, rank, |other| {
                    ranks.exit(other).is_none() && (damage.is_running)(ranks.node_of(other))
                });
            }
            (Step::Get(target, key, _), Ok(Answer::Values { owner, entries, .. })) => {
                assert_eq!(owner, ranks.resolve(rank, *target));
                assert_eq!(entries[0].key, key.name(owner));
                check_value(ranks, rank, owner, *key, &entries[0].value, damage);
            }
            (Step::Get(target, key, wait), Err(error))
                if error.kind == ErrorKind::NotFound
                    && may_miss(ranks, rank, ranks.resolve(rank, *target), *key, *wait) => {}
            // With a node dead, a get may fail before the verdict arrives.
            (Step::Get(..), Err(_)) if damage.has_survivors || (damage.has_lost_node)() => {}
            (Step::Lookup(target), Ok(Answer::Names(names))) => {
                assert_eq!(publisher_of(ranks, &names), ranks.resolve(rank, *target));
            }
            (Step::Take, Ok(Answer::Names(names))) => {
                let publisher = publisher_of(ranks, &names);
                assert!(self.taken.insert(publisher), "an offer was taken twice");
            }
            (
                Step::Spawn {
                    layout: Some(layout),
                    ..
                },
                Ok(Answer::Namespace(namespace)),
            ) => {
                assert_eq!(namespace.layout.size(), layout.size());
                let origin = (rank, ranks.position(rank));
                assert_eq!(ranks.origin(namespace.id), Some(origin));
            }
            (Step::Spawn { layout: None, .. }, Err(_)) => {}
            (Step::Discover(id), Ok(Answer::Namespace(namespace))) => {
                assert_eq!(namespace.id.0, *id);
            }
            (
                Step::Join | Step::Put(..) | Step::Publish | Step::Offer | Step::Finalize,
                Ok(Answer::Done),
            ) => {}
            (step, reply) => panic!("{rank:?} got {reply:?} in {step:?}"),
        }
    }

    /// Every participant that `must_enter` has reached the fence that this rank is leaving.
    fn check_fence_end(
        &mut self,
        ranks: &Ranks,
        rank: Process,
        must_enter: impl Fn(Process) -> bool,
    ) {
        let (step, position) = (ranks.step(rank), ranks.position(rank));
        if !self.ended_fences.insert((rank.namespace, position)) {
            return;
        }
        let mut sides = vec![(rank.namespace, position)];
        if let Step::Connect(other, _) = *step {
            let other = NamespaceId(other);
            sides.push((other, connect_position(ranks, other)));
        }
        for (namespace, position) in sides {
            for other in ranks.in_namespace(namespace) {
                let is_late = step.includes(other.rank) && ranks.position(other) < position;
                assert!(
                    !(is_late && must_enter(other)),
                    "fence {position} ended without {other:?}"
                );
            }
        }
    }
}

/// A value is whole, and no older than what its owner put before it last met the reader.
fn check_value(
    ranks: &Ranks,
    reader: Process,
    owner: Process,
    key: Key,
    found: &[u8],
    damage: &Damage,
) {
    let script = ranks.script(owner.namespace);
    let put_in = number_in(found);
    let is_whole = matches!(script[put_in], Step::Put(put, size)
        if put == key && found == value(owner, put_in, size));
    assert!(is_whole, "{reader:?} read a damaged value of {owner:?}");

    let meeting = last_meeting(ranks, reader, owner, Collect::No);
    let promised = last_put(&script[..meeting], key).unwrap_or(0);
    let has_died = ranks.exit(owner).is_some_and(|exit| exit != Exit::Code(0));
    assert!(
        put_in >= promised || has_died || (damage.has_lost_node)(),
        "in step {}, {reader:?} read {owner:?}'s value of step {put_in}, not {promised}",
        ranks.position(reader)
    );
}

/// Whether a get may be told that there is no such key. Scripts put each key before they do anything
/// that takes time.
fn may_miss(ranks: &Ranks, reader: Process, owner: Process, key: Key, wait: Wait) -> bool {
    match key {
        Key::Absent => true,
        Key::Common => false,
        // Unless a fence has brought it, the search for it can outlast a wait that has a limit.
        Key::Unique => {
            let meeting = last_meeting(ranks, reader, owner, Collect::Always);
            let script = &ranks.script(owner.namespace)[..meeting];
            wait != Wait::Forever && last_put(script, key).is_none()
        }
    }
}

/// The owner's step in the last fence that the reader knows to be over, of those that asked for at
/// least `least`. 0 if there was none.
fn last_meeting(ranks: &Ranks, reader: Process, owner: Process, least: Collect) -> usize {
    let last_fence = |witness: Process, before: usize| {
        let script = &ranks.script(owner.namespace)[..before];
        let is_shared = |step: &Step| match step {
            Step::Fence { collect, .. } | Step::Connect(_, collect) => {
                *collect >= least && step.includes(witness.rank) && step.includes(owner.rank)
            }
            _ => false,
        };
        script.iter().rposition(is_shared).unwrap_or(0)
    };
    if reader.namespace == owner.namespace {
        return last_fence(reader, ranks.position(reader));
    }
    let is_connected = |step: &Step| matches!(*step, Step::Connect(other, collect) if other == owner.namespace.0 && collect >= least);
    let done = &ranks.script(reader.namespace)[..ranks.position(reader)];
    if done.iter().any(is_connected) {
        return connect_position(ranks, owner.namespace);
    }
    // A child starts after its parent's earlier fences, but was sent none of their data.
    match ranks.origin(reader.namespace) {
        Some((parent, step)) if parent.namespace == owner.namespace && least == Collect::No => {
            last_fence(parent, step)
        }
        _ => 0,
    }
}

fn last_put(script: &[Step], key: Key) -> Option<usize> {
    script
        .iter()
        .rposition(|step| matches!(step, Step::Put(put, _) if *put == key))
}

fn connect_position(ranks: &Ranks, namespace: NamespaceId) -> usize {
    let mut script = ranks.script(namespace).iter();
    script
        .position(|step| matches!(step, Step::Connect(..)))
        .unwrap()
}

/// The rank that published the one name in an answer, whose value must be that rank's.
fn publisher_of(ranks: &Ranks, names: &[Name]) -> Process {
    let [Name { publisher, entry }] = names else {
        panic!("a lookup of one name got {names:?}");
    };
    let is_named = |rank: &Process| Key::Unique.name(*rank) == entry.value;
    let rank = ranks.all().find(is_named).expect("a name is damaged");
    assert_eq!(*publisher, (namespace_name(rank.namespace), rank.rank));
    rank
}
