//! Keys and values: what ranks commit, and how a get finds a key here or fetches it.
//!
//! A get enters at [`Store::handle_get`], and its answer leaves through [`Store::poll_output`]. Between
//! them it takes one of three paths:
//!
//! 1. **The owner runs on this node** (`read_own`). The get is answered from the [`KeyTable`], or
//!    stays in `Waiters` until a commit brings the key, the owner ends, or its time is up.
//! 2. **We have a current copy** of the owner's keys (`can_read_copy`), because a fence collected them
//!    or an earlier get fetched them. The get is answered from the copy.
//! 3. **Otherwise** it stays in `Fetches`, and a [`Fetch`] goes to the owner's node (PMIx's direct modex).
//!    `send_fetch` sends it, and there [`Store::handle_fetch`] puts it on path 1. The owner's changes come
//!    back to [`Store::handle_fetched`], which merges them into our copy and answers the get.
//!
//! The hub answers fetches for nodes that have finished. A get that names no rank, for a key that
//! we have never seen, is also sent to the hub, which passes it to every node.
//!
//! A miss is never remembered. The node that holds the key decides how long a get waits, so one
//! round trip is always enough. All that waits here counts against the job's `memory_limit`.

pub mod block;
mod buffers;
mod current;
mod fetches;
mod freshness;
mod outputs;
mod own_ranks;
mod quota;
mod record;
mod records;
mod slow_gets;
pub mod table;
#[cfg(test)]
mod tests;
mod waiters;

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;

use self::current::{Current, PROGRAM_ENDED};
pub use self::fetches::{Fetch, Source};
use self::fetches::{Fetches, OpenFetch, WaitingGet};
pub use self::outputs::Output;
use self::outputs::Outputs;
use self::own_ranks::{BRIEF, OwnRanks};
pub use self::quota::Charge;
pub use self::slow_gets::SLOW;
use self::slow_gets::SlowGets;
use self::table::{KeyTable, View};
use self::waiters::{Asker, Waiters};
use crate::client::call::{Get, KeyValue, Owner, RequestId, Scope, Wait};
use crate::error::{ErrorKind, Result};
use crate::job::world::World;
use crate::job::{NamespaceId, NodeId, Process};
use crate::limits;
use crate::util::time::{Time, earliest};

/// Roughly what a get or fetch costs while it waits, beyond its key.
const WAITER_OVERHEAD: usize = 512;

/// One node's keys, and its gets under way.
#[derive(Debug)]
pub struct Store {
    table: KeyTable,
    us: NodeId,
    waiters: Waiters,
    fetches: Fetches,
    own_ranks: OwnRanks,
    /// The nodes whose keys are now with the hub.
    departed: BTreeSet<NodeId>,
    slow_gets: SlowGets,
    outputs: Outputs,
}

impl Store {
    /// An empty store that holds at most `limit` bytes.
    pub fn new(us: NodeId, limit: usize) -> Self {
        Self {
            table: KeyTable::new(limit),
            us,
            waiters: Waiters::default(),
            fetches: Fetches::default(),
            own_ranks: OwnRanks::default(),
            departed: BTreeSet::new(),
            slow_gets: SlowGets::default(),
            outputs: Outputs::default(),
        }
    }

    /// The keys.
    pub fn table(&self) -> &KeyTable {
        &self.table
    }

    /// The keys, for fences to add to, and for whatever else counts against `memory_limit`.
    pub fn table_mut(&mut self) -> &mut KeyTable {
        &mut self.table
    }

    /// Stores a commit of one of our ranks, and answers those who waited for it.
    pub fn handle_commit(
        &mut self,
        owner: Process,
        entries: Vec<(Scope, KeyValue)>,
        now: Time,
    ) -> Result<()> {
        self.table.commit(owner, entries)?;
        self.retry_waiters(Source::Process(owner), now);
        self.retry_waiters(Source::Any(owner.namespace), now);
        Ok(())
    }

    /// Makes one of our ranks count as having committed, with no keys if it never has.
    pub fn mark_committed(&mut self, owner: Process, now: Time) -> Result<()> {
        if self.table.record(owner, View::Local).is_some() {
            return Ok(());
        }
        self.handle_commit(owner, Vec::new(), now)
    }

    /// Notes that a program of one of our ranks has ended. What it left is never sent unasked.
    pub fn mark_program_ended(&mut self, owner: Process) -> Result<()> {
        if self.table.record(owner, View::Local).is_none() {
            return Ok(());
        }
        let mark = KeyValue {
            key: Bytes::from_static(PROGRAM_ENDED),
            value: Bytes::new(),
        };
        self.table.commit(owner, vec![(Scope::Global, mark)])
    }

    /// The keys that `reader` may be sent unasked. There are none after its rank's first program, since
    /// other ranks may not have begun their next.
    pub fn current<'a>(&'a mut self, reader: Process, world: &'a World) -> Option<Current<'a>> {
        let own = self.table.record(reader, View::Local);
        if own.is_some_and(|record| record.get(PROGRAM_ENDED).is_some()) {
            return None;
        }
        Some(Current {
            table: &mut self.table,
            us: self.us,
            world,
        })
    }

    /// Notes that one of our ranks will commit no more, or that it is back.
    pub fn set_ended(&mut self, owner: Process, has_ended: bool, now: Time) {
        self.own_ranks.set_ended(owner, has_ended);
        self.retry_waiters(Source::Process(owner), now);
    }

    /// From now on, a get of [`Owner::Neighbour`] does not wait: no rank is left to put the key.
    pub fn end_neighbour_waits(&mut self, now: Time) {
        self.own_ranks.end_neighbours();
        let sources: BTreeSet<_> = self.waiters.iter().map(|((source, _), _)| source).collect();
        for source in sources {
            self.retry_waiters(source, now);
        }
    }

    /// A get of one of our ranks. Unless this fails, the answer is an [`Output`].
    pub fn handle_get(
        &mut self,
        caller: Process,
        request: RequestId,
        get: Get,
        world: &World,
        now: Time,
    ) -> Result<()> {
        match get.owner {
            Owner::Process(owner) => self.get_from(owner, request, get, world, now),
            Owner::Any(namespace) => self.get_from_any(namespace, request, get, world, now),
            Owner::Neighbour => self.read_own(
                Source::Any(caller.namespace),
                Asker::Client(request, get),
                now,
            ),
        }
    }

    /// A fetch from another node, or one that names no rank, which the hub passes on. The answer is an
    /// [`Output`].
    pub fn handle_fetch(&mut self, asker: NodeId, fetch: Fetch, now: Time) -> Result<()> {
        if asker == self.us {
            self.read_own(fetch.source, Asker::Ourselves(fetch), now)
        } else {
            self.read_own(fetch.source, Asker::Node(asker, fetch), now)
        }
    }

    /// The answer to one of our fetches.
    pub fn handle_fetched(&mut self, id: u64, blocks: Bytes, world: &World) -> Result<()> {
        let Some(open) = self.fetches.remove(id) else {
            // It has timed out, or another node has answered first.
            return Ok(());
        };
        self.update_slow_report(open.fetch.source);
        self.table.receive(self.us, blocks)?;
        let owner = match open.fetch.source {
            Source::Process(owner) => Some(owner),
            Source::Any(namespace) => self
                .table
                .owner_of(namespace, &open.fetch.key.clone().unwrap_or_default())?,
        };
        let Some(owner) = owner else {
            self.fail_fetch(open);
            return Ok(());
        };
        let view = self.open_view(owner, world)?;
        // If several ranks have the key, the answer need not have been about this one.
        if open.fetch.source == Source::Process(owner) {
            self.table.mark_fetched(owner, open.epoch);
        }
        self.complete_fetch(open, owner, view);
        Ok(())
    }

    /// A node has finished. What we asked of it, we now ask of the hub.
    pub fn handle_departure(&mut self, node: NodeId) {
        if node.0 < limits::NODES {
            self.departed.insert(node);
        }
        for fetch in self.fetches.redirect_to_hub(node) {
            self.outputs.push(Output::Fetch(NodeId::HUB, fetch));
        }
    }

    /// Ends all waits, and returns the nodes that had one. They have to ask the hub instead.
    pub fn take_askers(&mut self) -> Vec<NodeId> {
        let mut nodes = BTreeSet::new();
        for (_, asker) in std::mem::take(&mut self.waiters).iter() {
            if let Asker::Node(node, _) = asker {
                nodes.insert(*node);
            }
        }
        nodes.into_iter().collect()
    }

    /// A key of a rank that existed at `version` and has had another value since. With `only`, no
    /// other key counts.
    pub fn overwritten_key(
        &mut self,
        owner: Process,
        version: u64,
        only: Option<&Bytes>,
        world: &World,
    ) -> Option<Bytes> {
        // This only serves a warning, which a full table can do without.
        let view = self.open_view(owner, world).ok()?;
        let record = self.table.record(owner, view)?;
        record.overwritten_since(version, only).cloned()
    }

    /// Does all that is due.
    pub fn handle_timeout(&mut self, now: Time) {
        while let Some((source, asker)) = self.waiters.poll_expired(now) {
            self.answer_own(source, asker);
            self.update_slow_report(source);
        }
        while let Some(open) = self.fetches.poll_expired(now) {
            self.update_slow_report(open.fetch.source);
            self.fail_fetch(open);
        }
        while let Some(owner) = self.slow_gets.poll_due(now) {
            self.report_slow_gets(owner);
        }
    }

    /// When [`Self::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([
            self.waiters.poll_timeout(),
            self.fetches.poll_timeout(),
            self.slow_gets.poll_timeout(),
        ])
    }

    /// The next piece of work.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.poll(self.us, &self.table)
    }

    fn get_from(
        &mut self,
        owner: Process,
        request: RequestId,
        get: Get,
        world: &World,
        now: Time,
    ) -> Result<()> {
        let node = world
            .node_of(owner)
            .ok_or_else(|| ErrorKind::NotFound.because("there is no such rank"))?;
        if node == self.us {
            return self.read_own(Source::Process(owner), Asker::Client(request, get), now);
        }
        self.table.open(node)?;
        if self.can_read_copy(owner, &get) {
            self.outputs.answer_get(request, get, owner, View::Remote);
            return Ok(());
        }
        let to = if self.departed.contains(&node) {
            NodeId::HUB
        } else {
            node
        };
        self.send_fetch(Source::Process(owner), to, request, get, now)
    }

    fn get_from_any(
        &mut self,
        namespace: NamespaceId,
        request: RequestId,
        get: Get,
        world: &World,
        now: Time,
    ) -> Result<()> {
        if let Some(key) = &get.key {
            if let Some(owner) = self.table.owner_of(namespace, key)? {
                return self.get_from(owner, request, get, world, now);
            }
            if get.wait != Wait::No {
                return self.send_fetch(Source::Any(namespace), NodeId::HUB, request, get, now);
            }
        }
        Err(ErrorKind::NotFound.because("the key was not found"))
    }

    /// Answers a get or fetch for a key of our own ranks, or leaves it to wait.
    fn read_own(&mut self, source: Source, mut asker: Asker, now: Time) -> Result<()> {
        let wait = self.own_ranks.time_to_wait(&self.table, source, &asker);
        if wait == Some(Duration::ZERO) {
            self.answer_own(source, asker);
            return Ok(());
        }
        let charge = self.reserve_waiter(asker.key())?;
        if let Asker::Client(_, get) = &mut asker {
            detach_key(get);
            if let Source::Process(owner) = source {
                self.slow_gets.watch(owner, now);
            }
        }
        let id = self.waiters.insert(source, asker, charge);
        if let Some(wait) = wait {
            self.waiters.set_deadline(id, now.saturating_add(wait));
        }
        Ok(())
    }

    /// Looks again at those who wait for a source, after something about it has changed.
    fn retry_waiters(&mut self, source: Source, now: Time) {
        let waits: Vec<_> = self
            .waiters
            .of(source)
            .map(|(id, asker)| (id, self.own_ranks.time_to_wait(&self.table, source, asker)))
            .collect();
        for (id, wait) in waits {
            match wait {
                Some(Duration::ZERO) => {
                    if let Some(asker) = self.waiters.remove(id) {
                        self.answer_own(source, asker);
                    }
                }
                Some(wait) => self.waiters.set_deadline(id, now.saturating_add(wait)),
                None => {}
            }
        }
        self.update_slow_report(source);
    }

    /// Ends a get or fetch for a key of our own ranks, whether or not the key is there.
    fn answer_own(&mut self, source: Source, asker: Asker) {
        match (own_ranks::owner(&self.table, source, &asker), asker) {
            (Some(owner), Asker::Client(request, get)) => {
                self.outputs.answer_get(request, get, owner, View::Local)
            }
            (None, Asker::Client(request, get)) => self.outputs.fail_get(request, &get),
            (Some(owner), Asker::Node(node, fetch)) => {
                // Every node is sent a fetch that names no rank, and those that lack the key stay silent.
                let names_rank = matches!(source, Source::Process(_));
                if names_rank || self.table.has_key(owner, View::Remote, fetch.key.as_ref()) {
                    self.outputs.answer_fetch(node, fetch, owner);
                }
            }
            (Some(owner), Asker::Ourselves(fetch)) => {
                if self.table.has_key(owner, View::Local, fetch.key.as_ref())
                    && let Some(open) = self.fetches.remove(fetch.id)
                {
                    self.complete_fetch(open, owner, View::Local);
                }
            }
            (None, Asker::Node(..) | Asker::Ourselves(_)) => {}
        }
    }

    /// Whether our copy of another node's rank is enough to answer a get.
    fn can_read_copy(&self, owner: Process, get: &Get) -> bool {
        if get.refresh || !self.table.is_current(owner) {
            return false;
        }
        // A key that the copy lacks may have been committed since, so a get that can wait asks.
        get.wait == Wait::No || self.table.has_key(owner, View::Remote, get.key.as_ref())
    }

    fn send_fetch(
        &mut self,
        source: Source,
        to: NodeId,
        request: RequestId,
        mut get: Get,
        now: Time,
    ) -> Result<()> {
        detach_key(&mut get);
        let waiting = WaitingGet {
            request,
            _charge: self.reserve_waiter(get.key.as_ref())?,
            get,
        };
        let epoch = self.table.epoch();
        if let Some(open) = self.fetches.find_shared(source, &waiting.get, epoch) {
            open.gets.push(waiting);
            return Ok(());
        }

        let mut fetch = Fetch {
            id: self.fetches.next_id()?,
            source,
            key: waiting.get.key.clone(),
            have: 0,
            wait: waiting.get.wait,
        };
        if let Source::Process(owner) = source {
            match self.table.record(owner, View::Remote) {
                Some(copy) => fetch.have = copy.version(),
                None => self.slow_gets.watch(owner, now),
            }
        }
        let deadline = match (source, fetch.wait) {
            (_, Wait::For(limit)) => Some(now.saturating_add(limit)),
            // If no rank has the key, no node answers.
            (Source::Any(_), Wait::Briefly) => Some(now + BRIEF),
            _ => None,
        };
        self.outputs.push(Output::Fetch(to, fetch.clone()));
        self.fetches.insert(OpenFetch {
            fetch,
            to,
            epoch,
            deadline,
            gets: vec![waiting],
        });
        Ok(())
    }

    fn complete_fetch(&mut self, open: OpenFetch, owner: Process, view: View) {
        for waiting in open.gets {
            self.outputs
                .answer_get(waiting.request, waiting.get, owner, view);
        }
    }

    fn fail_fetch(&mut self, open: OpenFetch) {
        for waiting in open.gets {
            self.outputs.fail_get(waiting.request, &waiting.get);
        }
    }

    /// Makes a rank's keys readable, and says which view of them our own ranks have.
    fn open_view(&mut self, owner: Process, world: &World) -> Result<View> {
        if let Some(node) = world.node_of(owner) {
            if node == self.us {
                return Ok(View::Local);
            }
            self.table.open(node)?;
        }
        Ok(View::Remote)
    }

    fn reserve_waiter(&mut self, key: Option<&Bytes>) -> Result<Charge> {
        self.table
            .reserve(WAITER_OVERHEAD + key.map_or(0, Bytes::len))
    }

    /// Takes back a report of slow gets, if none of them waits any more.
    fn update_slow_report(&mut self, source: Source) {
        if let Source::Process(owner) = source
            && self.slow_gets.is_reported(owner)
        {
            self.report_slow_gets(owner);
        }
    }

    /// Reports to the hub when gets have begun to wait for a rank's first commit, or have stopped.
    fn report_slow_gets(&mut self, owner: Process) {
        let source = Source::Process(owner);
        let mut requests = Vec::new();
        if self.table.record(owner, View::Remote).is_none() {
            for (_, asker) in self.waiters.of(source) {
                if let Asker::Client(request, _) = asker {
                    requests.push(*request);
                }
            }
            for (request, get) in self.fetches.gets(source) {
                if get.wait != Wait::No {
                    requests.push(request);
                }
            }
        }
        if self.slow_gets.set_reported(owner, !requests.is_empty()) {
            self.outputs.push(Output::Waiting(owner, requests));
        }
    }
}

/// Copies the key of a get that has to wait. As a slice, it would keep the client's whole request alive.
fn detach_key(get: &mut Get) {
    get.key = get.key.as_deref().map(Bytes::copy_from_slice);
}
