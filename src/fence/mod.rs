//! Fences: any set of ranks waits for each other, and on the way learns each other's keys.
//!
//! Arrivals go up a tree of the participants' nodes, and the release comes down. A little data
//! travels with them. For more, the root calls an exchange by Bruck's algorithm, which spreads the
//! bytes evenly. Above the budget it calls for none, and values are fetched on demand. Only the root
//! decides, so all nodes agree.
//!
//! The fences with one operation and one set of participants form a *series*, in which each has a
//! *generation*. [`Fences`] passes every call, message and timeout to its series, and `series.rs`
//! has the protocol. All that waits here counts against the job's `memory_limit`.

mod exchange;
mod inbox;
mod members;
mod message;
mod plan;
mod policy;
mod rescues;
mod series;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use rustc_hash::FxHashMap;

pub use self::message::{FenceId, FenceMessage, FenceName, Waiting};
pub use self::plan::FencePlan;
use self::policy::Policy;
pub use self::policy::TREE_BYTES;
use self::rescues::Rescues;
use self::series::{Context, History, Series};
use crate::client::call::{Fence, Reply, RequestId};
use crate::error::{Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::World;
use crate::job::{NodeId, Process};
use crate::limits;
use crate::store::table::KeyTable;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, Timers};

/// Roughly what a series costs for the rest of the job, and what it costs on top while it is active.
const HISTORY_BYTES: usize = 128;
const ACTIVE_BYTES: usize = 3 << 10;

/// Work for the node.
#[derive(Debug)]
pub enum Output {
    /// A message for another node.
    Send(NodeId, FenceName, FenceMessage, Chunks),
    /// A link that is about to be needed.
    Open(NodeId),
    /// The end of a rank's wait.
    Answer(RequestId, Reply),
    /// For the hub: this fence is slow.
    Waiting(Waiting),
    /// For the hub: nobody here waits for it any more.
    Resumed(FenceName),
    /// For the hub, which is completing a fence without its dead ranks: our living ones are all in.
    Ready(FenceName),
    /// For the timeline: a fence that our first rank entered at this time is over.
    Finished(Time),
}

/// All the fences of one node.
#[derive(Debug)]
pub struct Fences {
    us: NodeId,
    policy: Policy,
    /// Every series that has ever been active.
    histories: FxHashMap<FenceId, History>,
    active: FxHashMap<FenceId, Series>,
    /// Series that have moved on since [`Self::take_progress`].
    unreported: BTreeSet<FenceId>,
    rescues: Rescues,
    released: u32,
    /// At most one for each active series.
    timers: Timers<FenceId>,
    outputs: VecDeque<Output>,
}

impl Fences {
    /// No fence has begun. `budget` is the most data to collect; `tree_bytes` is [`TREE_BYTES`].
    pub fn new(us: NodeId, tree_bytes: u64, budget: usize) -> Self {
        Self {
            us,
            policy: Policy::new(tree_bytes, budget as u64),
            histories: FxHashMap::default(),
            active: FxHashMap::default(),
            unreported: BTreeSet::new(),
            rescues: Rescues::default(),
            released: 0,
            timers: Timers::default(),
            outputs: VecDeque::new(),
        }
    }

    /// One of our ranks enters a fence.
    pub fn handle_call(
        &mut self,
        caller: Process,
        request: RequestId,
        fence: Fence,
        world: &World,
        table: &mut KeyTable,
        now: Time,
    ) -> Result<()> {
        if !fence.participants.contains(caller) {
            return Err(invalid("a rank cannot enter a fence that leaves it out"));
        }
        let id = FenceId::new(&fence.operation, &fence.participants);
        self.with_series(id, table, |series, context| {
            series.handle_call(caller, request, &fence, world, context, now)
        })
    }

    /// A message from another node.
    pub fn handle_message(
        &mut self,
        from: NodeId,
        name: FenceName,
        message: FenceMessage,
        data: Bytes,
        table: &mut KeyTable,
        now: Time,
    ) -> Result<()> {
        if name.generation < self.history(name.id).generation {
            return Ok(());
        }
        self.with_series(name.id, table, |series, context| {
            series.handle_message(from, name.generation, message, data, context, now)
        })
    }

    /// Notes that one of our ranks will enter no more fences, or that it is back.
    pub fn set_dead(&mut self, rank: Process, is_dead: bool) {
        self.rescues.set_dead(rank, is_dead);
        self.report_ready_rescues();
    }

    /// The hub asks for [`Output::Ready`] once our living ranks are all in a fence that lacks a rank.
    pub fn handle_rescue(
        &mut self,
        name: FenceName,
        participants: &Participants,
        world: &World,
    ) -> Result<()> {
        self.rescues
            .insert(name, members::own_ranks(participants, world, self.us))?;
        self.report_ready_rescues();
        Ok(())
    }

    /// The hub has found the living ranks of every node in such a fence, which ends it.
    pub fn handle_resolve(&mut self, name: FenceName, table: &mut KeyTable) -> Result<()> {
        if name.generation != self.history(name.id).generation {
            return Ok(());
        }
        self.with_series(name.id, table, Series::handle_resolve)
    }

    /// Does all that is due.
    pub fn handle_timeout(&mut self, table: &mut KeyTable, now: Time) -> Result<()> {
        while let Some(id) = self.timers.due(now) {
            self.with_series(id, table, |series, context| {
                series.handle_timeout(context, now);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// When [`Self::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    /// The next piece of work.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// The next generation of each series that has moved on since the last call.
    pub fn take_progress(&mut self) -> Vec<FenceName> {
        std::mem::take(&mut self.unreported)
            .into_iter()
            .map(|id| FenceName {
                id,
                generation: self.history(id).generation,
            })
            .collect()
    }

    fn history(&self, id: FenceId) -> History {
        self.histories.get(&id).copied().unwrap_or_default()
    }

    /// Lets a series handle one input, and brings its history and timer up to date.
    fn with_series(
        &mut self,
        id: FenceId,
        table: &mut KeyTable,
        handle: impl FnOnce(&mut Series, &mut Context<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut series = match self.active.remove(&id) {
            Some(series) => series,
            None => self.activate(id, table)?,
        };
        let generation = series.history().generation;
        if let Some(time) = series.poll_timeout() {
            self.timers.cancel(time, id);
        }

        let mut context = Context {
            us: self.us,
            policy: self.policy,
            table,
            outputs: &mut self.outputs,
            released: &mut self.released,
        };
        let result =
            handle(&mut series, &mut context).and_then(|()| series.make_progress(&mut context));

        if series.history().generation != generation {
            self.histories.insert(id, series.history());
            self.unreported.insert(id);
        }
        if !series.is_idle() {
            if let Some(time) = series.poll_timeout() {
                self.timers.set(time, id);
            }
            self.active.insert(id, series);
        }
        self.report_ready_rescues();
        result
    }

    fn activate(&mut self, id: FenceId, table: &mut KeyTable) -> Result<Series> {
        limits::check("open fences", self.active.len(), limits::PENDING)?;
        let history = match self.histories.get(&id) {
            Some(history) => *history,
            None => {
                table.charge(HISTORY_BYTES)?;
                *self.histories.entry(id).or_default()
            }
        };
        Ok(Series::new(id, history, table.reserve(ACTIVE_BYTES)?))
    }

    fn report_ready_rescues(&mut self) {
        let mut ready = Vec::new();
        for (name, mut living) in self.rescues.iter() {
            let current = self.history(name.id).generation;
            let series = self.active.get(&name.id);
            let has_entered = |rank| series.is_some_and(|series| series.has_entered(rank));
            if name.generation < current || (name.generation == current && living.all(has_entered))
            {
                ready.push(name);
            }
        }
        for name in ready {
            self.rescues.remove(name);
            self.outputs.push_back(Output::Ready(name));
        }
    }
}
