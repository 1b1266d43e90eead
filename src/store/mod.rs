//! Keys and values: what ranks commit, and how a get finds it here or fetches it from its owner.
//!
//! A copy of another node's keys is used only while it is current, and a miss is never remembered.
//! Whoever holds the key decides how long a get waits, so one round trip is always enough.

pub mod block;
mod record;
pub mod table;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::table::{KeyTable, View};
use crate::client::call::{Answer, Get, KeyValue, Owner, Reply, RequestId, Scope, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::job::world::World;
use crate::job::{NamespaceId, NodeId, Process};
use crate::limits;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, Timers};

/// A wait that lasts this long is reported to the hub, which knows who is gone.
pub const SLOW: Duration = Duration::from_millis(250);
/// How long [`Wait::Briefly`] waits for a key of a rank that has committed others.
const BRIEF: Duration = Duration::from_secs(2);

/// Asks for a rank's changes, once they hold a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    /// The asker's name for it.
    pub id: u64,
    /// Whose key. A fetch from any rank goes to every node, and only one that has the key answers.
    pub from: Source,
    /// `None` waits only for the first commit.
    pub key: Option<Bytes>,
    /// The version of the asker's copy.
    pub have: u64,
    /// How long to wait for the key.
    pub wait: Wait,
}

/// Whose key a [`Fetch`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// This process's.
    Process(Process),
    /// Any rank's in a namespace.
    Any(NamespaceId),
}

/// Work for the node.
#[derive(Debug)]
pub enum Output {
    /// The end of a get.
    Answer(RequestId, Reply),
    /// A message for another node, or for the hub.
    Fetch(NodeId, Fetch),
    /// The answer to a fetch: a block, or nothing if the asker is up to date.
    Fetched(NodeId, u64, Chunks),
    /// For the hub: these clients have long waited for a rank's first commit. None do, if empty.
    Waiting(Process, Vec<RequestId>),
}

#[derive(Debug)]
enum Asker {
    Client(RequestId, Get),
    Node(NodeId, Fetch),
}

/// A get or fetch that waits for a commit on this node.
#[derive(Debug)]
struct Parked {
    asker: Asker,
    deadline: Option<Time>,
}

impl Parked {
    fn weight(&self) -> usize {
        let (Asker::Client(_, Get { key, .. }) | Asker::Node(_, Fetch { key, .. })) = &self.asker;
        size_of::<Self>() + key.as_ref().map_or(0, Bytes::len)
    }
}

/// A fetch that we sent, and the gets that share it.
#[derive(Debug)]
struct Sent {
    fetch: Fetch,
    to: NodeId,
    epoch: u64,
    gets: Vec<(RequestId, Get)>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Parked(Source),
    Sent(Source, u64),
    Slow(Process),
}

/// One node's keys and its gets under way.
#[derive(Debug)]
pub struct Store {
    /// The keys.
    pub table: KeyTable,
    us: NodeId,
    parked: BTreeMap<Source, Vec<Parked>>,
    parked_bytes: usize,
    sent: BTreeMap<(Source, u64), Sent>,
    sources: BTreeMap<u64, Source>,
    last_fetch: u64,
    /// Our ranks that will commit no more, and the nodes whose keys are now with the hub.
    ended: BTreeSet<Process>,
    departed: BTreeSet<NodeId>,
    reported: BTreeSet<Process>,
    has_neighbours: bool,
    timers: Timers<Timer>,
    outputs: VecDeque<Output>,
}

impl Store {
    /// An empty store that holds at most `limit` bytes.
    pub fn new(us: NodeId, limit: usize) -> Self {
        Self {
            table: KeyTable::new(limit),
            us,
            parked: BTreeMap::new(),
            parked_bytes: 0,
            sent: BTreeMap::new(),
            sources: BTreeMap::new(),
            last_fetch: 0,
            ended: BTreeSet::new(),
            departed: BTreeSet::new(),
            reported: BTreeSet::new(),
            has_neighbours: true,
            timers: Timers::default(),
            outputs: VecDeque::new(),
        }
    }

    /// Stores a commit, and answers those who waited for it.
    pub fn commit(
        &mut self,
        owner: Process,
        entries: Vec<(Scope, KeyValue)>,
        now: Time,
    ) -> Result<()> {
        self.table.commit(owner, entries)?;
        self.review(Source::Process(owner), now)?;
        self.review(Source::Any(owner.namespace), now)
    }

    /// Makes one of our ranks count as having committed, with no keys if it never has.
    pub fn mark_committed(&mut self, owner: Process, now: Time) -> Result<()> {
        if self.table.record(owner, View::Local).is_some() {
            return Ok(());
        }
        self.commit(owner, Vec::new(), now)
    }

    /// From now on, a get of [`Owner::Neighbour`] does not wait: no rank is left to put the key.
    pub fn end_neighbour_waits(&mut self, now: Time) -> Result<()> {
        self.has_neighbours = false;
        for source in self.parked.keys().copied().collect::<Vec<_>>() {
            self.review(source, now)?;
        }
        Ok(())
    }

    /// A key of a rank that existed at `version` and has had another value since.
    pub fn overwritten_key(
        &mut self,
        owner: Process,
        version: u64,
        world: &World,
    ) -> Result<Option<Bytes>> {
        let view = match world.node_of(owner) {
            None => return Ok(None),
            Some(node) if node == self.us => View::Local,
            Some(node) => {
                self.table.open(node)?;
                View::Remote
            }
        };
        let record = self.table.record(owner, view);
        Ok(record.and_then(|record| record.overwritten_since(version).cloned()))
    }

    /// Notes that one of our ranks will commit no more, or that it is back.
    pub fn set_ended(&mut self, owner: Process, ended: bool, now: Time) -> Result<()> {
        let _ = if ended {
            self.ended.insert(owner)
        } else {
            self.ended.remove(&owner)
        };
        self.review(Source::Process(owner), now)
    }

    /// A get of one of our ranks.
    pub fn get(
        &mut self,
        caller: Process,
        request: RequestId,
        get: Get,
        world: &World,
        now: Time,
    ) -> Result<()> {
        let owner = match (get.owner, &get.key) {
            (Owner::Process(owner), _) => Some(owner),
            (Owner::Any(namespace), Some(key)) => self.table.owner_of(namespace, key)?,
            (Owner::Neighbour, _) => {
                return self.park(
                    Source::Any(caller.namespace),
                    Asker::Client(request, get),
                    now,
                );
            }
            (Owner::Any(_), None) => None,
        };
        let Some(owner) = owner else {
            return match get.owner {
                Owner::Any(namespace) if get.key.is_some() && get.wait != Wait::No => {
                    self.fetch(Source::Any(namespace), NodeId::HUB, request, get, now)
                }
                _ => Err(not_found()),
            };
        };
        let node = world
            .node_of(owner)
            .ok_or_else(|| ErrorKind::NotFound.because("there is no such rank"))?;
        if node == self.us {
            return self.park(Source::Process(owner), Asker::Client(request, get), now);
        }
        self.table.open(node)?;
        if !get.refresh && self.table.is_current(owner) {
            let answer = self.read(owner, View::Remote, &get);
            if answer.is_some() || get.wait == Wait::No {
                self.outputs
                    .push_back(Output::Answer(request, answer.ok_or_else(not_found)));
                return Ok(());
            }
        }
        self.fetch(
            Source::Process(owner),
            if self.departed.contains(&node) {
                NodeId::HUB
            } else {
                node
            },
            request,
            get,
            now,
        )
    }

    /// A fetch of another node.
    pub fn serve(&mut self, asker: NodeId, fetch: Fetch, now: Time) -> Result<()> {
        self.park(fetch.from, Asker::Node(asker, fetch), now)
    }

    /// The answer to one of our fetches.
    pub fn fetched(&mut self, id: u64, blocks: Bytes, world: &World) -> Result<()> {
        let Some(sent) = self.take_sent(id) else {
            return Ok(());
        };
        self.table.receive(self.us, blocks)?;
        let owner = match sent.fetch.from {
            Source::Process(owner) => Some(owner),
            Source::Any(namespace) => self
                .table
                .owner_of(namespace, &sent.fetch.key.unwrap_or_default())?,
        };
        if let Some((owner, node)) = owner.and_then(|owner| Some((owner, world.node_of(owner)?))) {
            self.table.open(node)?;
            self.table.fetched(owner, sent.epoch);
        }
        for (request, get) in sent.gets {
            let view = |owner| {
                if world.node_of(owner) == Some(self.us) {
                    View::Local
                } else {
                    View::Remote
                }
            };
            let answer = owner.and_then(|owner| self.read(owner, view(owner), &get));
            self.outputs.push_back(Output::Answer(
                request,
                answer.ok_or_else(|| missing(get.wait)),
            ));
        }
        Ok(())
    }

    /// A node has finished. What we asked of it, we now ask of the hub.
    pub fn departed(&mut self, node: NodeId) {
        self.departed.insert(node);
        for sent in self.sent.values_mut().filter(|sent| sent.to == node) {
            sent.to = NodeId::HUB;
            self.outputs
                .push_back(Output::Fetch(NodeId::HUB, sent.fetch.clone()));
        }
    }

    /// Takes the nodes that still wait for an answer from us. They have to ask the hub instead.
    pub fn take_askers(&mut self) -> Vec<NodeId> {
        let askers = std::mem::take(&mut self.parked).into_values().flatten();
        askers
            .filter_map(|parked| {
                if let Asker::Node(node, _) = parked.asker {
                    Some(node)
                } else {
                    None
                }
            })
            .collect()
    }

    /// Does all that is due.
    pub fn advance(&mut self, now: Time) -> Result<()> {
        while let Some(timer) = self.timers.due(now) {
            match timer {
                Timer::Parked(source) => self.review(source, now)?,
                Timer::Slow(owner) => self.report(owner, true),
                Timer::Sent(_, id) => {
                    let gets = self.take_sent(id).into_iter().flat_map(|sent| sent.gets);
                    self.outputs.extend(
                        gets.map(|(request, get)| Output::Answer(request, Err(missing(get.wait)))),
                    );
                }
            }
        }
        Ok(())
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    /// The next piece of work.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn read(&self, owner: Process, view: View, get: &Get) -> Option<Answer> {
        let record = self
            .table
            .record(owner, view)
            .filter(|record| record.version > 0)?;
        let asked = match &get.key {
            Some(key) => Some(record.get(key)?),
            None => None,
        };
        let others = record
            .since(get.others_since.unwrap_or(u64::MAX))
            .map(|(_, entry)| entry);
        let entries = asked
            .into_iter()
            .chain(others.filter(|entry| Some(&entry.key) != get.key.as_ref()));
        Some(Answer::Values {
            owner,
            version: record.version,
            entries: entries.cloned().collect(),
        })
    }

    fn fetch(
        &mut self,
        from: Source,
        to: NodeId,
        request: RequestId,
        get: Get,
        now: Time,
    ) -> Result<()> {
        // A get with a deadline or a refresh of its own cannot share a fetch that left earlier.
        let (epoch, shares) = (
            self.table.epoch(),
            !get.refresh && !matches!(get.wait, Wait::For(_)),
        );
        let mut earlier = self
            .sent
            .range_mut((from, 0)..=(from, u64::MAX))
            .map(|(_, sent)| sent);
        if let Some(sent) = earlier.find(|sent| {
            shares && (sent.epoch, &sent.fetch.key, sent.fetch.wait) == (epoch, &get.key, get.wait)
        }) {
            sent.gets.push((request, get));
            return Ok(());
        }
        limits::check("open fetches", self.sent.len(), limits::PENDING)?;
        self.last_fetch += 1;
        let have = match from {
            Source::Process(owner) => self
                .table
                .record(owner, View::Remote)
                .map_or(0, |record| record.version),
            Source::Any(_) => 0,
        };
        let fetch = Fetch {
            id: self.last_fetch,
            from,
            key: get.key.clone(),
            have,
            wait: get.wait,
        };
        match (from, get.wait) {
            (_, Wait::For(limit)) => self
                .timers
                .set(now.saturating_add(limit), Timer::Sent(from, fetch.id)),
            (Source::Any(_), Wait::Briefly) => {
                self.timers.set(now + BRIEF, Timer::Sent(from, fetch.id))
            }
            _ => {}
        }
        if let (Source::Process(owner), 0) = (from, have) {
            self.timers.set(now + SLOW, Timer::Slow(owner));
        }
        self.outputs.push_back(Output::Fetch(to, fetch.clone()));
        self.sources.insert(fetch.id, from);
        self.sent.insert(
            (from, fetch.id),
            Sent {
                fetch,
                to,
                epoch,
                gets: vec![(request, get)],
            },
        );
        Ok(())
    }

    fn take_sent(&mut self, id: u64) -> Option<Sent> {
        let from = self.sources.remove(&id)?;
        let sent = self.sent.remove(&(from, id));
        if let Source::Process(owner) = from {
            self.report(owner, false);
        }
        sent
    }

    fn park(&mut self, source: Source, asker: Asker, now: Time) -> Result<()> {
        let is_client = matches!(asker, Asker::Client(..));
        let Some(parked) = self.try_to_answer(
            source,
            Parked {
                asker,
                deadline: None,
            },
            now,
        )?
        else {
            return Ok(());
        };
        self.parked_bytes += parked.weight();
        self.table.check_room(self.parked_bytes)?;
        self.parked.entry(source).or_default().push(parked);
        if let (Source::Process(owner), true) = (source, is_client) {
            self.timers.set(now + SLOW, Timer::Slow(owner));
        }
        Ok(())
    }

    fn review(&mut self, source: Source, now: Time) -> Result<()> {
        for parked in self.parked.remove(&source).unwrap_or_default() {
            self.parked_bytes -= parked.weight();
            if let Some(parked) = self.try_to_answer(source, parked, now)? {
                self.parked_bytes += parked.weight();
                self.parked.entry(source).or_default().push(parked);
            }
        }
        if let Source::Process(owner) = source {
            self.report(owner, false);
        }
        Ok(())
    }

    /// Answers a get or fetch for one of our ranks' keys, or gives it back if it has to wait.
    fn try_to_answer(
        &mut self,
        source: Source,
        mut parked: Parked,
        now: Time,
    ) -> Result<Option<Parked>> {
        let (key, wait, view) = match &parked.asker {
            Asker::Client(_, get) if get.owner == Owner::Neighbour && !self.has_neighbours => {
                (&get.key, Wait::No, View::Local)
            }
            Asker::Client(_, get) => (&get.key, get.wait, View::Local),
            Asker::Node(_, fetch) => (&fetch.key, fetch.wait, View::Remote),
        };
        let owner = match source {
            Source::Process(owner) => Some(owner),
            // Only our own ranks have a near view. A copy here could be older than its owner's.
            Source::Any(namespace) => self
                .table
                .owner_of(namespace, &key.clone().unwrap_or_default())?,
        };
        let owner = owner.filter(|owner| {
            self.table.record(*owner, View::Local).is_some() || self.ended.contains(owner)
        });
        let record = owner.and_then(|owner| self.table.record(owner, view));
        let found =
            record.is_some_and(|record| key.as_ref().is_none_or(|key| record.get(key).is_some()));
        let limit = match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Briefly if record.is_some() || matches!(source, Source::Any(_)) => Some(BRIEF),
            Wait::For(limit) => Some(limit),
            Wait::Briefly | Wait::Forever => None,
        };
        let (is_new, ended) = (
            parked.deadline.is_none(),
            owner.is_some_and(|owner| self.ended.contains(&owner)),
        );
        parked.deadline = parked
            .deadline
            .or(limit.map(|limit| now.saturating_add(limit)));
        if !found && !ended && parked.deadline.is_none_or(|deadline| now < deadline) {
            if let Some(deadline) = parked.deadline.filter(|_| is_new) {
                self.timers.set(deadline, Timer::Parked(source));
            }
            return Ok(Some(parked));
        }
        match parked.asker {
            Asker::Client(request, get) => {
                let answer = owner.and_then(|owner| self.read(owner, view, &get));
                self.outputs
                    .push_back(Output::Answer(request, answer.ok_or_else(|| missing(wait))));
            }
            Asker::Node(node, fetch) if found || matches!(source, Source::Process(_)) => {
                let changes = self.table.changes(self.us, owner.into_iter(), fetch.have);
                self.outputs.push_back(Output::Fetched(
                    node,
                    fetch.id,
                    changes.unwrap_or_default(),
                ));
            }
            Asker::Node(..) => {}
        }
        Ok(None)
    }

    /// Keeps the hub informed of the clients that wait for a rank's first commit.
    fn report(&mut self, owner: Process, is_slow: bool) {
        if !is_slow && !self.reported.contains(&owner) {
            return;
        }
        let source = Source::Process(owner);
        let parked = self
            .parked
            .get(&source)
            .into_iter()
            .flatten()
            .filter_map(|parked| match &parked.asker {
                Asker::Client(request, get) => Some((*request, get)),
                Asker::Node(..) => None,
            });
        let sent = self
            .sent
            .range((source, 0)..=(source, u64::MAX))
            .flat_map(|(_, sent)| &sent.gets);
        let gets = parked.chain(sent.map(|(request, get)| (*request, get)));
        let uncommitted = self.table.record(owner, View::Remote).is_none();
        let requests: Vec<_> = gets
            .filter(|(_, get)| uncommitted && get.wait != Wait::No)
            .map(|(request, _)| request)
            .collect();
        let changed = if requests.is_empty() {
            self.reported.remove(&owner)
        } else {
            self.reported.insert(owner)
        };
        if changed {
            self.outputs.push_back(Output::Waiting(owner, requests));
        }
    }
}

fn not_found() -> Error {
    ErrorKind::NotFound.because("the key was not found")
}

fn missing(wait: Wait) -> Error {
    if matches!(wait, Wait::For(_)) {
        ErrorKind::Timeout.because("the key did not come in time")
    } else {
        not_found()
    }
}
