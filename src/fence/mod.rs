//! Fences: any set of ranks waits for each other, and on the way learns each other's keys.
//!
//! Arrivals go up a tree of the participants' nodes, and the release comes down. Little data rides
//! along. For more, the root calls an exchange by Bruck's algorithm, which spreads the bytes evenly;
//! above the budget it calls for none, and values are fetched on demand. Only the root decides, so
//! all nodes agree.
//!
//! A fence is named by its operation and participants, and a generation. A neighbour can be one
//! generation ahead, so what it sends is kept under its generation.

mod plan;
mod waiting;

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::plan::Plan;
use self::waiting::Entries;
pub use self::waiting::Waiting;
use crate::client::call::{Answer, Collect, Fence, Operation, Reply, RequestId};
use crate::error::{Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::World;
use crate::job::{NodeId, Process};
use crate::limits;
use crate::store::block;
use crate::store::table::KeyTable;
use crate::util::chunks::{Chunks, total_length};
use crate::util::time::{Time, Timers};

/// Up to this many bytes in all travel on the tree. `cargo bench --bench scale` shows the crossover.
pub const TREE_BYTES: u64 = 32 << 10;
/// In the first fence of a series, as much again travels on the tree for every so many nodes.
const COLD_NODES: u64 = 16;

/// Names a series of fences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FenceId([u8; 16]);

impl FenceId {
    /// The same on every node.
    pub fn new(operation: &Operation, participants: &Participants) -> Self {
        let name = postcard::to_stdvec(&(operation, participants)).expect("names can be encoded");
        let digest = Sha256::digest(name);
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// Names one fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FenceName {
    /// Its series.
    pub id: FenceId,
    /// How many of the series came before it.
    pub generation: u64,
}

impl FenceName {
    /// Sorts before every other.
    pub const FIRST: Self = Self {
        id: FenceId([0; 16]),
        generation: 0,
    };
}

/// What the nodes of a fence tell each other. Blocks of data travel beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Up: all ranks of my subtree are in.
    Arrive(Summary),
    /// Down: all ranks are in.
    Release(Outcome, u64),
    /// One round of the exchange.
    Exchange(u32),
    /// Up: a rank's timeout has passed, so take my arrival back unless it is too late.
    Withdraw,
    /// Down: it was not too late.
    Withdrawn,
}

/// The data of a subtree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// How much changed since the last fence of the series that collected.
    bytes: u64,
    collect: Collect,
    /// Whether all of it travels with this message.
    attached: bool,
}

/// The root's decision about the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It travels with the release.
    Attached,
    /// An exchange follows.
    Exchange,
    /// It stays where it is.
    Left,
}

/// Work for the node.
#[derive(Debug)]
pub enum Output {
    /// A message for another node.
    Send(NodeId, FenceName, Step, Chunks),
    /// A link that is about to be needed.
    Open(NodeId),
    /// The end of a rank's wait.
    Answer(RequestId, Reply),
    /// For the hub: this fence is slow.
    Waiting(Waiting),
    /// For the hub: nobody here waits for it any more.
    Resumed(FenceName),
    /// For the hub, which is completing a fence without its dead ranks: all of ours that live are in.
    Ready(FenceName),
    /// For the timeline: a fence that our first rank entered at this time is over.
    Finished(Time),
}

/// What is remembered of a series between its fences.
#[derive(Clone, Copy, Debug, Default)]
struct Series {
    generation: u64,
    /// Every participant has our changes up to this version.
    shared: u64,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Gathering,
    /// Our parent knows that we are in.
    Arrived { withdrawing: bool },
    /// `held` has our block, then what each round brought, each with its number of blocks.
    Exchanging {
        held: Vec<(u64, Chunks)>,
        serial: u64,
    },
}

/// A series that has ranks or messages waiting.
#[derive(Debug, Default)]
struct Active {
    /// Known once a rank of ours has entered.
    entries: Option<Entries>,
    phase: Phase,
    /// The version that our block for this generation is current to.
    version: u64,
    arrivals: BTreeMap<(u64, NodeId), (Summary, Bytes)>,
    rounds: BTreeMap<(u64, u32), Bytes>,
    withdrawing: Vec<NodeId>,
}

/// All the fences of one node.
#[derive(Debug)]
pub struct Fences {
    us: NodeId,
    tree_bytes: u64,
    budget: u64,
    series: FxHashMap<FenceId, Series>,
    active: BTreeMap<FenceId, Active>,
    /// Series that have moved on since the hub was last told.
    unreported: std::collections::BTreeSet<FenceId>,
    /// Fences that the hub is completing, and the ranks of ours that take part.
    rescues: BTreeMap<FenceName, Vec<Process>>,
    dead: std::collections::BTreeSet<Process>,
    /// Bytes of messages that came early.
    held: usize,
    released: u32,
    timers: Timers<FenceId>,
    outputs: VecDeque<Output>,
}

impl Fences {
    /// No fence has begun. `budget` is the most data to collect; `tree_bytes` is [`TREE_BYTES`].
    pub fn new(us: NodeId, tree_bytes: u64, budget: usize) -> Self {
        Self {
            us,
            tree_bytes: tree_bytes.min(budget as u64),
            budget: budget as u64,
            series: FxHashMap::default(),
            active: BTreeMap::new(),
            unreported: Default::default(),
            rescues: BTreeMap::new(),
            dead: Default::default(),
            held: 0,
            released: 0,
            timers: Timers::default(),
            outputs: VecDeque::new(),
        }
    }

    /// A rank of ours enters a fence.
    pub fn enter(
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
        if self
            .active
            .get(&id)
            .is_none_or(|active| active.entries.is_none())
        {
            let entries = Entries::new(&fence, world, self.us)?;
            self.activate(id)?.entries = Some(entries);
        }
        self.wait(id, caller, request, &fence, now);
        self.progress(id, table)
    }

    /// A message from another node.
    pub fn receive(
        &mut self,
        from: NodeId,
        name: FenceName,
        step: Step,
        data: Bytes,
        table: &mut KeyTable,
        now: Time,
    ) -> Result<()> {
        let FenceName { id, generation } = name;
        let current = self.series(id).generation;
        if generation < current {
            return Ok(());
        }
        self.held += data.len() + size_of::<Bytes>();
        table.check_room(self.held)?;
        let active = self.activate(id)?;
        let unused = match (step, &mut active.phase) {
            (Step::Arrive(summary), _) => active
                .arrivals
                .insert((generation, from), (summary, data))
                .map(|old| old.1),
            (Step::Exchange(round), _) => active.rounds.insert((generation, round), data),
            (Step::Release(outcome, serial), Phase::Arrived { .. }) if generation == current => {
                self.release(name, outcome, serial, vec![data.clone()], table)?;
                Some(data)
            }
            (Step::Withdraw, _) => {
                self.withdraw_child(name, from);
                Some(data)
            }
            (Step::Withdrawn, Phase::Arrived { .. }) if generation == current => {
                self.withdrawn(name, now);
                Some(data)
            }
            _ => Some(data),
        };
        self.let_go(unused);
        self.progress(id, table)
    }

    /// The version up to which every participant of a series has our keys.
    pub fn shared(&self, id: FenceId) -> u64 {
        self.series(id).shared
    }

    /// The next generation of each series that has moved on since the last call.
    pub fn take_progress(&mut self) -> Vec<FenceName> {
        let ids = std::mem::take(&mut self.unreported).into_iter();
        ids.map(|id| FenceName {
            id,
            generation: self.series(id).generation,
        })
        .collect()
    }

    /// The next piece of work.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn series(&self, id: FenceId) -> Series {
        self.series.get(&id).copied().unwrap_or_default()
    }

    fn activate(&mut self, id: FenceId) -> Result<&mut Active> {
        limits::check("open fences", self.active.len(), limits::PENDING)?;
        limits::check(
            "different fences",
            self.series.len(),
            limits::RANKS as usize,
        )?;
        Ok(self.active.entry(id).or_default())
    }

    fn let_go(&mut self, data: impl IntoIterator<Item = Bytes>) {
        self.held -= data
            .into_iter()
            .map(|data| data.len() + size_of::<Bytes>())
            .sum::<usize>();
    }

    /// Takes every step that has become possible.
    fn progress(&mut self, id: FenceId, table: &mut KeyTable) -> Result<()> {
        loop {
            let name = FenceName {
                id,
                generation: self.series(id).generation,
            };
            let moved = match self.active.get(&id).map(|active| &active.phase) {
                Some(Phase::Gathering) => self.gather(name, table)?,
                Some(Phase::Exchanging { .. }) => self.exchange(name, table)?,
                _ => false,
            };
            if !moved {
                break;
            }
        }
        self.check_rescues();
        let is_idle = |active: &Active| {
            active.entries.as_ref().is_none_or(Entries::is_empty)
                && active.arrivals.is_empty()
                && active.rounds.is_empty()
        };
        if self.active.get(&id).is_some_and(is_idle) {
            self.active.remove(&id);
        }
        Ok(())
    }

    /// Once our ranks and children are all in, tells our parent or, at the root, releases them.
    fn gather(&mut self, name: FenceName, table: &mut KeyTable) -> Result<bool> {
        let shared = self.series(name.id).shared;
        let Some(active) = self.active.get_mut(&name.id) else {
            return Ok(false);
        };
        let Some(entries) = active.entries.as_ref().filter(|entries| entries.all_in()) else {
            return Ok(false);
        };
        let arrivals = entries
            .plan
            .children()
            .map(|child| active.arrivals.get(&(name.generation, child)));
        let Some(arrivals) = arrivals.collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };

        let mut data = if entries.plan.count() > 1 {
            table.changes(self.us, entries.ranks(), shared)
        } else {
            None
        }
        .unwrap_or_default();
        let (bytes, collect) = (total_length(&data) as u64, entries.collect());
        // Data that nobody asked for comes too if it is sure to fit, which saves fetching it later.
        let mut summary = Summary {
            bytes,
            collect,
            attached: collect > Collect::No || bytes * entries.plan.count() <= self.tree_bytes,
        };
        for (child, block) in arrivals {
            summary.bytes = summary.bytes.saturating_add(child.bytes);
            summary.collect = summary.collect.max(child.collect);
            summary.attached &= child.attached;
            data.push(block.clone());
        }
        // A first exchange also has to open its links, which the hub pays for with every node.
        let factor = if name.generation == 0 {
            entries.plan.count().div_ceil(COLD_NODES)
        } else {
            1
        };
        summary.attached &=
            summary.bytes <= self.tree_bytes.saturating_mul(factor).min(self.budget);
        let data = if summary.attached {
            vec![data.concat().into()]
        } else {
            Vec::new()
        };
        (active.phase, active.version) = (Phase::Arrived { withdrawing: false }, table.version());

        if let Some(parent) = entries.plan.parent() {
            self.outputs
                .push_back(Output::Send(parent, name, Step::Arrive(summary), data));
            return Ok(false);
        }
        let outcome = match summary.collect {
            _ if summary.attached => Outcome::Attached,
            Collect::Yes if summary.bytes <= self.budget => Outcome::Exchange,
            Collect::Always => Outcome::Exchange,
            _ => Outcome::Left,
        };
        self.released += 1;
        let serial = u64::from(self.us.0 + 1) << 32 | u64::from(self.released);
        self.release(name, outcome, serial, data, table)
            .map(|()| true)
    }

    fn release(
        &mut self,
        name: FenceName,
        outcome: Outcome,
        serial: u64,
        data: Chunks,
        table: &mut KeyTable,
    ) -> Result<()> {
        let shared = self.series(name.id).shared;
        let Some(active) = self.active.get_mut(&name.id) else {
            return Ok(());
        };
        let Some(entries) = &active.entries else {
            return Ok(());
        };
        let step = Step::Release(outcome, serial);
        self.outputs.extend(
            entries
                .plan
                .children()
                .map(|child| Output::Send(child, name, step, data.clone())),
        );
        if outcome != Outcome::Exchange {
            let data = (outcome == Outcome::Attached).then_some(data);
            return self.finish(name, data, Ok(Answer::Fenced(serial)), table);
        }
        let block = table
            .changes(self.us, entries.ranks(), shared)
            .unwrap_or_else(|| block::empty(self.us));
        let partners = (0..).map_while(|round| entries.plan.exchange(round));
        self.outputs
            .extend(partners.map(|(partner, _)| Output::Open(partner)));
        if let Some((partner, _)) = entries.plan.exchange(0) {
            self.outputs.push_back(Output::Send(
                partner,
                name,
                Step::Exchange(0),
                block.clone(),
            ));
        }
        (active.phase, active.version) = (
            Phase::Exchanging {
                held: vec![(1, block)],
                serial,
            },
            table.version(),
        );
        Ok(())
    }

    /// Takes in the round that is due, and sends the next. What we hold doubles with each.
    fn exchange(&mut self, name: FenceName, table: &mut KeyTable) -> Result<bool> {
        let Some(Active {
            entries: Some(entries),
            phase: Phase::Exchanging { held, serial },
            rounds,
            ..
        }) = self.active.get_mut(&name.id)
        else {
            return Ok(false);
        };
        let round = held.len() as u32 - 1;
        let Some((_, blocks)) = entries.plan.exchange(round) else {
            let (data, serial) = (
                held.drain(1..).flat_map(|(_, chunks)| chunks).collect(),
                *serial,
            );
            return self
                .finish(name, Some(data), Ok(Answer::Fenced(serial)), table)
                .map(|()| true);
        };
        let Some(data) = rounds.get(&(name.generation, round)) else {
            return Ok(false);
        };
        held.push((blocks, vec![data.clone()]));
        if let Some((partner, mut wanted)) = entries.plan.exchange(round + 1) {
            let mut data = Vec::new();
            for (blocks, chunks) in held.iter() {
                match wanted {
                    0 => break,
                    _ if wanted >= *blocks => data.extend_from_slice(chunks),
                    _ => data.push(block::first(&chunks[0], wanted)?),
                }
                wanted = wanted.saturating_sub(*blocks);
            }
            self.outputs
                .push_back(Output::Send(partner, name, Step::Exchange(round + 1), data));
        }
        Ok(true)
    }

    /// Ends the current generation. Without `data`, our copies of others' keys may now be old.
    fn finish(
        &mut self,
        name: FenceName,
        data: Option<Chunks>,
        reply: Reply,
        table: &mut KeyTable,
    ) -> Result<()> {
        let series = self.series.entry(name.id).or_default();
        series.generation = name.generation + 1;
        self.unreported.insert(name.id);
        let Some(active) = self.active.get_mut(&name.id) else {
            return Ok(());
        };
        match (data, &active.entries) {
            (Some(data), Some(entries)) => {
                series.shared = active.version;
                table.collected(self.us, &entries.participants, data)?;
            }
            _ => table.expire(),
        }
        active.phase = Phase::Gathering;
        active.withdrawing.clear();
        let later_arrivals = active.arrivals.split_off(&(series.generation, NodeId(0)));
        let later_rounds = active.rounds.split_off(&(series.generation, 0));
        let arrivals = std::mem::replace(&mut active.arrivals, later_arrivals);
        let rounds = std::mem::replace(&mut active.rounds, later_rounds);
        self.let_go(
            arrivals
                .into_values()
                .map(|(_, data)| data)
                .chain(rounds.into_values()),
        );
        self.answer(name, reply);
        Ok(())
    }
}
