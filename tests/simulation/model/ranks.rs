//! Mock ranks. They follow a script, and check every answer against what really happened.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rollcall::client::call::{
    Answer, Call, Collect, Fence, Get, KeyValue, Operation, Owner, Reply, RequestId, Scope, Wait,
};
use rollcall::job::participants::Participants;
use rollcall::job::{NamespaceId, NodeId, Process};
use rollcall::node::Phase;
use rollcall::{ErrorKind, Exit, Rank};

use super::{Event, Simulation};

/// One step of the script. A rank that a step leaves out goes on to the next.
#[derive(Clone, Debug)]
pub enum Step {
    /// Overwrites the rank's one key with this many bytes, which say which step put them.
    Put(usize),
    /// All ranks but every `skip`th, from rank `offset` on. After a timeout a rank enters again.
    Fence {
        skip: u32,
        offset: u32,
        collect: Collect,
        timeout: Option<Duration>,
    },
    /// Reads the key of the rank this far ahead.
    Get(u32),
    /// Sends a letter of this size to the first rank of the next node, which checks their order.
    Send(usize),
    /// This rank is slow.
    Sleep(u32, Duration),
    /// Every rank waits for the next multiple of this time.
    Pause(Duration),
}

impl Step {
    pub fn fence(collect: Collect) -> Self {
        Self::Fence {
            skip: u32::MAX,
            offset: u32::MAX,
            collect,
            timeout: None,
        }
    }

    fn includes(&self, rank: u32) -> bool {
        !matches!(self, Self::Fence { skip, offset, .. } if rank % skip == *offset)
    }
}

#[derive(Clone, Default)]
struct Progress {
    client: Option<u64>,
    /// 0 is the join, the script follows, and then the finalize.
    step: usize,
    exit: Option<Exit>,
    letters_sent: u32,
}

pub struct Ranks {
    all: Vec<Progress>,
    by_client: BTreeMap<(NodeId, u64), u32>,
    launched: BTreeSet<NodeId>,
    /// How many have completed each step, and when the last of them did.
    pub completed: BTreeMap<usize, (u32, Duration)>,
    /// The fence steps that somebody has left, and so are known not to have ended early.
    checked: BTreeSet<usize>,
    next_tag: BTreeMap<u32, u32>,
    pub timeouts: u32,
}

impl Ranks {
    pub fn new(size: u32) -> Self {
        let (by_client, launched, completed, checked, next_tag) = Default::default();
        Self {
            all: vec![Progress::default(); size as usize],
            by_client,
            launched,
            completed,
            checked,
            next_tag,
            timeouts: 0,
        }
    }

    /// How many ran their whole script.
    pub fn succeeded(&self) -> usize {
        self.all
            .iter()
            .filter(|rank| rank.exit == Some(Exit::Code(0)))
            .count()
    }

    /// Those that still run, with their steps.
    pub fn unfinished(&self) -> impl Iterator<Item = (u32, usize)> {
        (0..)
            .zip(&self.all)
            .filter(|(_, progress)| progress.exit.is_none())
            .map(|(rank, progress)| (rank, progress.step))
    }

    /// How many letters arrived.
    pub fn letters(&self) -> u32 {
        self.next_tag.values().sum()
    }
}

fn process(rank: u32) -> Process {
    Process {
        namespace: NamespaceId(0),
        rank: Rank(rank),
    }
}

fn value(rank: u32, step: usize, size: usize) -> Vec<u8> {
    (step as u32)
        .to_le_bytes()
        .into_iter()
        .chain(rank.to_le_bytes().into_iter().cycle().take(size))
        .collect()
}

impl Simulation {
    /// Launches a node's ranks, and hands them their answers and letters. Returns whether there were any.
    pub(super) fn serve_ranks(&mut self, id: NodeId) -> bool {
        let Some(node) = self.nodes[id.0 as usize]
            .as_mut()
            .filter(|node| node.phase() != Phase::Registering)
        else {
            return false;
        };
        let answers: Vec<_> = std::iter::from_fn(|| node.poll_reply()).collect();
        let mut any = !answers.is_empty();
        while let Some(letter) = node.poll_message() {
            let expected = self.ranks.next_tag.entry(letter.from).or_default();
            assert_eq!(
                letter.tag, *expected,
                "a letter of rank {} was lost, doubled or overtaken",
                letter.from
            );
            assert_eq!(
                letter.data,
                value(letter.from, letter.tag as usize, letter.data.len() - 4)
            );
            (*expected, any) = (*expected + 1, true);
        }
        if self.ranks.launched.insert(id) {
            for rank in self.scenario.layout.ranks_on(id.0).collect::<Vec<_>>() {
                // One that was killed before its launch fails to start.
                if let Some(exit) = self.ranks.all[rank as usize].exit.take() {
                    self.exit(rank, exit);
                }
                self.go_on(rank);
                any = true;
            }
        }
        answers.into_iter().for_each(|(request, reply)| {
            self.hear(self.ranks.by_client[&(id, request.client)], reply)
        });
        any
    }

    pub(super) fn kill_ranks(&mut self, node: NodeId) {
        self.scenario
            .layout
            .ranks_on(node.0)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|rank| self.exit(rank, Exit::Signal(9)));
    }

    pub(super) fn exit(&mut self, rank: u32, exit: Exit) {
        let (now, id) = (self.now, self.node_of(rank));
        let exit = *self.ranks.all[rank as usize].exit.get_or_insert(exit);
        if let (true, Some(node)) = (self.ranks.launched.contains(&id), self.node(id)) {
            node.rank_exited(Rank(rank), exit, now).unwrap();
        }
    }

    /// Begins a rank's current step.
    pub(super) fn resume(&mut self, rank: u32) {
        let (now, id, size) = (self.now, self.node_of(rank), self.scenario.layout.size());
        let progress = &mut self.ranks.all[rank as usize];
        let Some(node) = self.nodes[id.0 as usize]
            .as_mut()
            .filter(|_| progress.exit.is_none())
        else {
            return;
        };
        let client = *progress.client.get_or_insert_with(|| node.direct_client());
        self.ranks.by_client.insert((id, client), rank);
        let (step, key) = (progress.step, bytes::Bytes::from_static(b"key"));
        let call = match step
            .checked_sub(1)
            .map(|index| self.scenario.script.get(index))
        {
            None => Call::Join(Rank(rank)),
            Some(None) => Call::Finalize,
            Some(Some(Step::Put(bytes))) => Call::Commit(vec![(
                Scope::Global,
                KeyValue {
                    key,
                    value: value(rank, step, *bytes).into(),
                },
            )]),
            Some(Some(
                fence @ Step::Fence {
                    skip,
                    collect,
                    timeout,
                    ..
                },
            )) if fence.includes(rank) => {
                let participants = match *skip {
                    u32::MAX => Participants::all(&node.info().namespace),
                    _ => Participants::of(
                        (0..size)
                            .filter(|other| fence.includes(*other))
                            .map(process),
                    ),
                };
                Call::Fence(Fence {
                    operation: Operation::Plain,
                    participants,
                    collect: *collect,
                    timeout: *timeout,
                })
            }
            Some(Some(Step::Get(distance))) => {
                let owner = Owner::Process(process((rank + distance) % size));
                Call::Get(Get {
                    owner,
                    key: Some(key),
                    wait: Wait::Briefly,
                    refresh: false,
                    others_since: None,
                })
            }
            Some(Some(Step::Send(bytes))) => {
                let to = self
                    .scenario
                    .layout
                    .ranks_on((id.0 + 1) % self.scenario.layout.hosts().len())
                    .next()
                    .unwrap();
                let sent = node.send_message(
                    Rank(rank),
                    Rank(to),
                    progress.letters_sent,
                    &value(rank, progress.letters_sent as usize, *bytes),
                );
                progress.letters_sent += u32::from(sent == Ok(true));
                return self.hear(rank, Ok(Answer::Done));
            }
            Some(Some(Step::Sleep(sleeper, length))) if *sleeper == rank => {
                progress.step += 1;
                return self.schedule(*length, Event::Resume(rank));
            }
            Some(Some(Step::Pause(period))) => {
                progress.step += 1;
                return self.schedule(
                    Duration::from_nanos_u128(
                        period.as_nanos() - now.as_nanos() % period.as_nanos(),
                    ),
                    Event::Resume(rank),
                );
            }
            Some(Some(_)) => return self.hear(rank, Ok(Answer::Done)),
        };
        self.timed(id, |this| {
            this.node(id).map(|node| {
                node.call(
                    RequestId {
                        client,
                        tag: step as u32,
                    },
                    call,
                    now,
                )
            })
        });
    }

    fn go_on(&mut self, rank: u32) {
        match self.jitter() {
            Duration::ZERO => self.resume(rank),
            delay => self.schedule(delay, Event::Resume(rank)),
        }
    }

    fn hear(&mut self, rank: u32, reply: Reply) {
        let Progress {
            step, exit: None, ..
        } = self.ranks.all[rank as usize]
        else {
            return;
        };
        let any_dead = || {
            self.scenario.settings.on_failure == rollcall::OnFailure::Continue
                && !self.struck.is_empty()
        };
        match (
            step.checked_sub(1)
                .and_then(|index| self.scenario.script.get(index)),
            reply,
        ) {
            (
                Some(Step::Fence {
                    timeout: Some(_), ..
                }),
                Err(error),
            ) if error.kind == ErrorKind::Timeout => {
                self.ranks.timeouts += 1;
                return self.go_on(rank);
            }
            (Some(fence @ Step::Fence { .. }), reply) if fence.includes(rank) => {
                let excused = reply.is_err_and(|error| {
                    error.kind == ErrorKind::Gone || panic!("a fence failed: {error}")
                });
                assert!(!excused || any_dead(), "a fence says that a rank is gone");
                if self.ranks.checked.insert(step) {
                    let is_alive = |other: u32, progress: &Progress| {
                        progress.exit.is_none()
                            && self.nodes[self.node_of(other).0 as usize].is_some()
                    };
                    let mut late = (0..)
                        .zip(&self.ranks.all)
                        .filter(|(other, progress)| fence.includes(*other) && progress.step < step);
                    assert!(
                        !late.any(|(other, progress)| !excused || is_alive(other, progress)),
                        "fence {step} ended early"
                    );
                }
            }
            (Some(Step::Get(distance)), Ok(Answer::Values { entries, .. })) => {
                self.check_value(rank, step, *distance, &entries[0].value)
            }
            // With a node dead, a get may fail before the verdict arrives.
            (Some(Step::Get(_)), Err(_)) if self.nodes_lost() || any_dead() => {}
            (_, reply) => drop(
                reply.unwrap_or_else(|error| panic!("step {step} of rank {rank} failed: {error}")),
            ),
        }
        let completed = self.ranks.completed.entry(step).or_default();
        *completed = (completed.0 + 1, self.now);
        self.ranks.all[rank as usize].step += 1;
        if step > self.scenario.script.len() {
            self.exit(rank, Exit::Code(0))
        } else {
            self.go_on(rank)
        }
    }

    fn nodes_lost(&self) -> bool {
        let unfinished = (0..)
            .zip(&self.ranks.all)
            .filter(|(_, progress)| progress.exit != Some(Exit::Code(0)));
        unfinished
            .map(|(rank, _)| self.node_of(rank))
            .any(|node| self.hub.has_departed(node))
    }

    /// A value is no older than what its owner put before the last fence that it shared with the reader.
    fn check_value(&self, rank: u32, step: usize, distance: u32, found: &[u8]) {
        let (script, owner) = (
            &self.scenario.script,
            (rank + distance) % self.scenario.layout.size(),
        );
        let put_in = u32::from_le_bytes(found[..4].try_into().unwrap()) as usize;
        let Step::Put(size) = script[put_in - 1] else {
            panic!("step {put_in} put nothing")
        };
        assert_eq!(
            found,
            value(owner, put_in, size),
            "rank {rank} read a damaged value of rank {owner}"
        );
        let shared = script[..step].iter().rposition(|step| {
            matches!(step, Step::Fence { .. }) && step.includes(rank) && step.includes(owner)
        });
        let promised = script[..shared.unwrap_or(0)]
            .iter()
            .rposition(|step| matches!(step, Step::Put(_)))
            .map_or(0, |index| index + 1);
        let has_died = self.ranks.all[owner as usize]
            .exit
            .is_some_and(|exit| exit != Exit::Code(0))
            || self.nodes_lost();
        assert!(
            put_in >= promised || has_died,
            "in step {step}, rank {rank} read rank {owner}'s value of step {put_in}, not {promised}"
        );
    }
}
