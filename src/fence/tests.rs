//! A few nodes joined by mock links. Each runs one rank, which has the node's number.

use std::time::Duration;

use super::*;
use crate::client::call::{Collect, Operation, Scope};
use crate::error::ErrorKind;
use crate::job::NamespaceId;
use crate::store::SLOW;
use crate::store::table::View;
use crate::testing::{entry, process, request, world};

const LIMIT: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

struct Cluster {
    nodes: Vec<(Fences, KeyTable)>,
    world: World,
    now: Time,
    /// What was for the hub.
    reports: Vec<Output>,
}

impl Cluster {
    fn new(count: u32) -> Self {
        let node = |id| {
            (
                Fences::new(NodeId(id), TREE_BYTES, LIMIT),
                KeyTable::new(LIMIT),
            )
        };
        Self {
            nodes: (0..count).map(node).collect(),
            world: world(count, count),
            now: Time::ZERO,
            reports: Vec::new(),
        }
    }

    fn fence(&self) -> Fence {
        Fence {
            operation: Operation::Plain,
            participants: Participants::new([(NamespaceId(0), 0..self.nodes.len() as u32)]),
            collect: Collect::Yes,
            timeout: None,
        }
    }

    fn enter(&mut self, rank: u32, fence: Fence) -> Result<()> {
        let (fences, table) = &mut self.nodes[rank as usize];
        fences.handle_call(
            process(rank),
            request(0, rank),
            fence,
            &self.world,
            table,
            self.now,
        )
    }

    /// Lets time pass and carries messages. Returns who was answered, with the error if there was one.
    fn answers_after(&mut self, delay: Duration) -> Vec<(u32, Option<ErrorKind>)> {
        self.now += delay;
        for (fences, table) in &mut self.nodes {
            fences.handle_timeout(table, self.now).unwrap();
        }
        let mut answers = Vec::new();
        while let Some((from, output)) = self
            .nodes
            .iter_mut()
            .find_map(|(fences, _)| Some((fences.us, fences.poll_output()?)))
        {
            match output {
                Output::Send(to, name, message, data) => {
                    let (fences, table) = &mut self.nodes[to.0 as usize];
                    fences
                        .handle_message(from, name, message, data.concat().into(), table, self.now)
                        .unwrap();
                }
                Output::Answer(request, reply) => {
                    answers.push((request.tag, reply.err().map(|error| error.kind)))
                }
                Output::Open(_) | Output::Finished(_) => {}
                report => self.reports.push(report),
            }
        }
        answers.sort_by_key(|(rank, _)| *rank);
        answers
    }

    fn answers(&mut self) -> Vec<(u32, Option<ErrorKind>)> {
        self.answers_after(Duration::ZERO)
    }

    /// Every rank enters, and must be let go.
    fn pass(&mut self, fence: &Fence) {
        for rank in 0..self.nodes.len() as u32 {
            self.enter(rank, fence.clone()).unwrap();
        }
        let expected: Vec<_> = (0..self.nodes.len() as u32)
            .map(|rank| (rank, None))
            .collect();
        assert_eq!(self.answers(), expected);
    }
}

#[test]
fn data_reaches_every_node_on_the_tree_and_by_exchange() {
    let mut cluster = Cluster::new(19);
    for size in [10, 10_000] {
        for (rank, (_, table)) in (0..).zip(&mut cluster.nodes) {
            let entries = vec![(Scope::Global, entry("key", vec![rank as u8; size]))];
            table.commit(process(rank), entries).unwrap();
        }
        cluster.pass(&cluster.fence());
        for (_, table) in &mut cluster.nodes {
            for owner in 0..19 {
                table.open(NodeId(owner)).unwrap();
                let record = table.record(process(owner), View::Remote).unwrap();
                assert_eq!(record.get(b"key").unwrap().value, vec![owner as u8; size]);
                assert!(table.is_current(process(owner)));
            }
        }
    }
}

#[test]
fn a_rank_that_times_out_is_withdrawn_through_its_parent_and_can_enter_again() {
    // Node 17 is a child of node 1, which is a child of the root.
    let mut cluster = Cluster::new(18);
    cluster
        .enter(
            17,
            Fence {
                timeout: Some(SECOND),
                ..cluster.fence()
            },
        )
        .unwrap();
    for rank in 1..17 {
        cluster.enter(rank, cluster.fence()).unwrap();
    }
    assert_eq!(cluster.answers(), []);
    assert_eq!(
        cluster.answers_after(SECOND),
        [(17, Some(ErrorKind::Timeout))]
    );
    cluster.enter(0, cluster.fence()).unwrap();
    assert_eq!(cluster.answers(), []);
    cluster.enter(17, cluster.fence()).unwrap();
    assert_eq!(
        cluster.answers(),
        (0..18).map(|rank| (rank, None)).collect::<Vec<_>>()
    );
}

#[test]
fn a_slow_fence_is_reported_once_and_the_hub_can_end_it_without_a_dead_rank() {
    let mut cluster = Cluster::new(2);
    cluster.enter(0, cluster.fence()).unwrap();
    assert_eq!(cluster.answers_after(SLOW), []);
    assert_eq!(cluster.answers_after(SECOND), []);
    let [Output::Waiting(waiting)] = &std::mem::take(&mut cluster.reports)[..] else {
        panic!("expected one report");
    };
    assert_eq!(waiting.entered, Participants::of([process(0)]));

    for (fences, _) in &mut cluster.nodes {
        fences
            .handle_rescue(waiting.name, &waiting.participants, &cluster.world)
            .unwrap();
    }
    assert_eq!(cluster.answers(), []);
    assert!(matches!(cluster.reports[..], [Output::Ready(_)]));
    cluster.nodes[1].0.set_dead(process(1), true);
    assert_eq!(cluster.answers(), []);
    assert!(matches!(
        cluster.reports[..],
        [Output::Ready(_), Output::Ready(_)]
    ));

    for (fences, table) in &mut cluster.nodes {
        fences.handle_resolve(waiting.name, table).unwrap();
    }
    assert_eq!(cluster.answers(), [(0, Some(ErrorKind::Gone))]);
}

#[test]
fn fences_that_are_over_leave_no_timer_and_no_memory_behind() {
    let mut cluster = Cluster::new(2);
    let timed = Fence {
        timeout: Some(SECOND * 100_000),
        ..cluster.fence()
    };
    // With a fence that stays open, the node is never idle.
    cluster
        .enter(
            0,
            Fence {
                operation: Operation::Connect,
                ..cluster.fence()
            },
        )
        .unwrap();
    cluster.pass(&timed);
    let used = cluster.nodes[0].1.used();
    for _ in 0..100 {
        cluster.pass(&timed);
    }
    assert_eq!(cluster.answers_after(SLOW), []);
    let (fences, table) = &cluster.nodes[0];
    assert_eq!((fences.poll_timeout(), table.used()), (None, used));
}

#[test]
fn series_calls_and_early_messages_count_against_the_limit() {
    let assert_refused = |attempt: &mut dyn FnMut(u64) -> Result<()>| {
        let error = (0..LIMIT as u64 / 64).find_map(|number| attempt(number).err());
        assert!(error.unwrap().message.contains("memory_limit"));
    };

    let mut alone = Cluster::new(1);
    assert_refused(&mut |number| {
        let operation = Operation::Named("group", number.to_string().into());
        alone.enter(
            0,
            Fence {
                operation,
                ..alone.fence()
            },
        )
    });

    let mut pair = Cluster::new(2);
    assert_refused(&mut |_| pair.enter(0, pair.fence()));

    let (mut fences, mut table) = Cluster::new(2).nodes.remove(0);
    assert_refused(&mut |generation| {
        let name = FenceName {
            generation,
            ..FenceName::FIRST
        };
        fences.handle_message(
            NodeId(1),
            name,
            FenceMessage::Exchange(0),
            Bytes::new(),
            &mut table,
            Time::ZERO,
        )
    });
}
