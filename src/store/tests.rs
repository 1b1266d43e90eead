//! Two stores joined by a mock link. Ranks 0 and 1 run on node 0, and ranks 2 and 3 on node 1.

use super::quota::Quota;
use super::*;
use crate::client::call::Answer;
use crate::testing::{entry, process, request, world};

const LIMIT: usize = 1 << 20;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

struct Pair {
    stores: [Store; 2],
    world: World,
    now: Time,
    fetches_sent: usize,
    /// For each report of slow gets, how many it named.
    slow_reports: Vec<usize>,
}

type GetResult = std::result::Result<Bytes, ErrorKind>;

fn get(owner: Owner, key: &'static str, wait: Wait) -> Get {
    Get {
        owner,
        key: Some(key.into()),
        wait,
        refresh: false,
        others_since: None,
    }
}

fn rank(rank: u32) -> Owner {
    Owner::Process(process(rank))
}

fn found(value: &'static str) -> GetResult {
    Ok(value.into())
}

impl Pair {
    fn new() -> Self {
        Self {
            stores: [0, 1].map(|node| Store::new(NodeId(node), LIMIT)),
            world: world(2, 4),
            now: Time::ZERO,
            fetches_sent: 0,
            slow_reports: Vec::new(),
        }
    }

    fn commit(&mut self, rank: u32, scope: Scope, key: &str, value: &'static str) {
        let entries = vec![(scope, entry(key, value))];
        self.stores[rank as usize / 2]
            .handle_commit(process(rank), entries, self.now)
            .unwrap();
    }

    /// A get of rank 0.
    fn ask(&mut self, get: Get) -> Result<()> {
        self.stores[0].handle_get(process(0), request(0, 0), get, &self.world, self.now)
    }

    /// Carries messages until none is left, and returns the answers to gets.
    fn answers(&mut self) -> Vec<GetResult> {
        let mut answers = Vec::new();
        while let Some(output) = self.stores.iter_mut().find_map(Store::poll_output) {
            match output {
                Output::Answer(_, Ok(Answer::Values { entries, .. })) => {
                    answers.push(Ok(entries[0].value.clone()))
                }
                Output::Answer(_, reply) => answers.push(Err(reply.unwrap_err().kind)),
                Output::Fetch(_, fetch) => {
                    self.fetches_sent += 1;
                    self.stores[1]
                        .handle_fetch(NodeId(0), fetch, self.now)
                        .unwrap();
                }
                Output::Fetched(_, id, block) => self.stores[0]
                    .handle_fetched(id, block.concat().into(), &self.world)
                    .unwrap(),
                Output::Waiting(_, requests) => self.slow_reports.push(requests.len()),
            }
        }
        answers
    }

    fn answers_after(&mut self, delay: Duration) -> Vec<GetResult> {
        let mut answers = self.answers();
        self.now += delay;
        for store in &mut self.stores {
            store.handle_timeout(self.now);
        }
        answers.extend(self.answers());
        answers
    }

    fn read(&mut self, get: Get) -> Vec<GetResult> {
        self.ask(get).unwrap();
        self.answers()
    }
}

#[test]
fn a_copy_serves_gets_until_a_fence_expires_it() {
    let mut pair = Pair::new();
    let key = || get(rank(2), "key", Wait::Briefly);
    pair.commit(2, Scope::Global, "key", "old");
    pair.ask(key()).unwrap();
    assert_eq!(pair.read(key()), [found("old"), found("old")]);
    pair.commit(2, Scope::Global, "key", "new");
    assert_eq!(pair.read(key()), [found("old")]);
    assert_eq!(pair.fetches_sent, 1);

    let seen = pair.stores[0]
        .table
        .record(process(2), View::Remote)
        .unwrap()
        .version();
    pair.stores[0].table.expire();
    assert_eq!(pair.read(key()), [found("new")]);
    let overwritten = pair.stores[0].overwritten_key(process(2), seen, None, &pair.world);
    assert_eq!(overwritten, Some("key".into()));
}

#[test]
fn a_scope_hides_a_key_from_the_other_side() {
    let mut pair = Pair::new();
    for owner in [1, 2] {
        pair.commit(owner, Scope::Local, "local", "value");
        pair.commit(owner, Scope::Remote, "remote", "value");
    }
    for (owner, seen, hidden) in [(1, "local", "remote"), (2, "remote", "local")] {
        assert_eq!(
            pair.read(get(rank(owner), seen, Wait::No)),
            [found("value")]
        );
        assert_eq!(
            pair.read(get(rank(owner), hidden, Wait::No)),
            [Err(ErrorKind::NotFound)]
        );
    }
}

#[test]
fn an_absent_key_is_waited_for_until_shortly_after_its_owner_counts_as_committed() {
    for owner in [1, 2] {
        let mut pair = Pair::new();
        pair.ask(get(rank(owner), "absent", Wait::Briefly)).unwrap();
        assert_eq!(pair.answers_after(YEAR), []);
        assert_eq!(pair.slow_reports, [1]);
        pair.stores[owner as usize / 2]
            .mark_committed(process(owner), pair.now)
            .unwrap();
        assert_eq!(pair.answers_after(BRIEF / 2), []);
        assert_eq!(pair.answers_after(BRIEF / 2), [Err(ErrorKind::NotFound)]);
        assert_eq!(pair.slow_reports, [1, 0]);
    }
}

#[test]
fn a_wait_for_a_neighbour_ends_when_none_is_left() {
    let mut pair = Pair::new();
    let attribute = || get(Owner::Neighbour, "attribute", Wait::Forever);
    pair.ask(attribute()).unwrap();
    assert_eq!(pair.answers_after(YEAR), []);
    pair.stores[0].end_neighbour_waits(pair.now);
    assert_eq!(pair.answers(), [Err(ErrorKind::NotFound)]);
    assert_eq!(pair.read(attribute()), [Err(ErrorKind::NotFound)]);
}

#[test]
fn a_node_offers_its_own_key_although_it_has_a_later_copy_of_another_ranks() {
    let mut pair = Pair::new();
    pair.commit(2, Scope::Global, "key", "value");
    let mut third = KeyTable::new(LIMIT);
    third
        .commit(process(9), vec![(Scope::Global, entry("key", "other"))])
        .unwrap();
    let block = third
        .changes(NodeId(2), [process(9)].into_iter(), 0)
        .unwrap();
    pair.stores[1]
        .table
        .receive(NodeId(1), block.concat().into())
        .unwrap();
    pair.stores[1].table.open(NodeId(2)).unwrap();
    assert_eq!(
        pair.read(get(Owner::Any(NamespaceId(0)), "key", Wait::Briefly)),
        [found("value")]
    );
}

#[test]
fn a_search_is_answered_by_a_later_commit_on_the_node_that_began_it() {
    let mut pair = Pair::new();
    pair.ask(get(Owner::Any(NamespaceId(0)), "key", Wait::Forever))
        .unwrap();
    let Some(Output::Fetch(NodeId::HUB, fetch)) = pair.stores[0].poll_output() else {
        panic!("the hub was not asked");
    };
    pair.stores[0]
        .handle_fetch(NodeId(0), fetch, pair.now)
        .unwrap();
    pair.commit(1, Scope::Local, "key", "value");
    assert_eq!(pair.answers(), [found("value")]);
}

#[test]
fn a_waiting_get_does_not_keep_its_request_alive() {
    let mut pair = Pair::new();
    let alive = Quota::new(usize::MAX);
    for owner in [1, 2] {
        let request = alive.charge(LIMIT).attach(vec![0; LIMIT]);
        pair.ask(Get {
            key: Some(request.slice(..3)),
            ..get(rank(owner), "", Wait::Forever)
        })
        .unwrap();
    }
    assert_eq!((pair.answers(), alive.used()), (Vec::new(), 0));
}

#[test]
fn waiting_gets_count_against_the_limit_and_leave_nothing_behind() {
    for owner in [1, 2] {
        let mut pair = Pair::new();
        let key = || get(rank(owner), "key", Wait::For(YEAR));
        pair.commit(owner, Scope::Global, "other", "value");
        let reserved = pair
            .stores
            .each_mut()
            .map(|store| store.table.reserve(LIMIT / 2).unwrap());
        let accepted = (0..LIMIT).take_while(|_| pair.ask(key()).is_ok()).count();
        assert!((500..=1024).contains(&accepted));

        drop(reserved);
        assert_eq!(pair.answers(), []);
        pair.commit(owner, Scope::Global, "key", "value");
        assert_eq!(pair.answers_after(SLOW), vec![found("value"); accepted]);
        for store in &pair.stores {
            assert_eq!(store.poll_timeout(), None);
            assert!(store.table.used() < 8192);
        }
    }
}
