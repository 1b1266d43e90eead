//! The ranks that wait in a fence: their timeouts, and what the hub is told when others are late
//! or dead.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Active, FenceId, FenceName, Fences, Output, Phase, Plan, Step};
use crate::client::call::{Collect, Fence, Operation, Reply, RequestId};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::World;
use crate::job::{NodeId, Process};
use crate::store::SLOW;
use crate::store::table::KeyTable;
use crate::util::time::{Time, earliest};

/// How long past its timeout a rank waits to hear whether it left the fence in time.
const WITHDRAWAL_LIMIT: Duration = Duration::from_secs(1);

/// Tells the hub who waits for whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    /// What they wait in.
    pub name: FenceName,
    /// Whom they wait for.
    pub participants: Participants,
    /// The ranks of this node that wait.
    pub entered: Participants,
    /// Whether the operation is [`Operation::Plain`].
    pub is_plain: bool,
    /// Whether it is the first plain fence of these ranks, and so part of their start-up.
    pub is_start_up: bool,
    /// Whether it is a read of one rank's first keys, and not a fence.
    pub is_get: bool,
}

#[derive(Debug)]
struct Entry {
    /// `None` once it has been answered.
    request: Option<RequestId>,
    collect: Collect,
    since: Time,
    deadline: Option<Time>,
}

/// Our ranks in one series. A rank's first entry is for the current generation.
#[derive(Debug)]
pub struct Entries {
    pub participants: Participants,
    pub plan: Plan,
    is_plain: bool,
    queues: BTreeMap<Process, VecDeque<Entry>>,
    /// How many queues are not empty.
    entered: usize,
    /// How many ranks the hub believes to be waiting.
    reported: usize,
}

impl Entries {
    pub fn new(fence: &Fence, world: &World, us: NodeId) -> Result<Self> {
        let participants = fence.participants.clone();
        let plan = Plan::new(participants.nodes(world)?, us)
            .ok_or_else(|| invalid("not a fence of this node"))?;
        let queues = local_ranks(&participants, world, us)
            .into_iter()
            .map(|rank| (rank, VecDeque::new()))
            .collect();
        Ok(Self {
            participants,
            plan,
            is_plain: fence.operation == Operation::Plain,
            queues,
            entered: 0,
            reported: 0,
        })
    }

    pub fn ranks(&self) -> impl Iterator<Item = Process> + '_ {
        self.queues.keys().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.entered == 0
    }

    pub fn all_in(&self) -> bool {
        self.entered == self.queues.len()
    }

    pub fn collect(&self) -> Collect {
        self.current()
            .map(|(_, entry)| entry.collect)
            .max()
            .unwrap_or_default()
    }

    fn current(&self) -> impl Iterator<Item = (Process, &Entry)> {
        self.queues
            .iter()
            .filter_map(|(rank, queue)| Some((*rank, queue.front()?)))
    }

    fn recount(&mut self) {
        self.entered = self.current().count();
    }
}

fn local_ranks(participants: &Participants, world: &World, us: NodeId) -> Vec<Process> {
    let Some(namespace) = world.served_by(us) else {
        return Vec::new();
    };
    namespace
        .ranks_on(us)
        .map(|rank| namespace.process(rank))
        .filter(|rank| participants.contains(*rank))
        .collect()
}

impl Fences {
    /// Does all that is due.
    pub fn advance(&mut self, table: &mut KeyTable, now: Time) -> Result<()> {
        while let Some(id) = self.timers.due(now) {
            let name = FenceName {
                id,
                generation: self.series(id).generation,
            };
            self.expire(name, now);
            self.report(name, now);
            self.progress(id, table)?;
        }
        Ok(())
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next().filter(|_| !self.active.is_empty())
    }

    /// Notes that one of our ranks will enter no more fences, or that it is back.
    pub fn set_dead(&mut self, rank: Process, dead: bool) {
        let _ = if dead {
            self.dead.insert(rank)
        } else {
            self.dead.remove(&rank)
        };
        self.check_rescues();
    }

    /// The hub asks to hear when our living participants are all in a fence that lacks a rank.
    pub fn rescue(
        &mut self,
        name: FenceName,
        participants: &Participants,
        world: &World,
    ) -> Result<()> {
        crate::limits::check("open fences", self.rescues.len(), crate::limits::PENDING)?;
        self.rescues
            .insert(name, local_ranks(participants, world, self.us));
        self.check_rescues();
        Ok(())
    }

    /// The hub has found all the living participants in.
    pub fn resolve(&mut self, name: FenceName, table: &mut KeyTable) -> Result<()> {
        if self.series(name.id).generation == name.generation {
            self.finish(
                name,
                None,
                Err(ErrorKind::Gone.because("the fence is over, but a rank of it is gone")),
                table,
            )?;
        }
        self.progress(name.id, table)
    }

    pub(super) fn check_rescues(&mut self) {
        for (name, ranks) in std::mem::take(&mut self.rescues) {
            let entries = self
                .active
                .get(&name.id)
                .and_then(|active| active.entries.as_ref());
            let has_entered = |rank| {
                entries
                    .and_then(|entries| entries.queues.get(rank)?.front())
                    .is_some()
            };
            let all_in = ranks
                .iter()
                .all(|rank| self.dead.contains(rank) || has_entered(rank));
            let current = self.series(name.id).generation;
            if current > name.generation || (current == name.generation && all_in) {
                self.outputs.push_back(Output::Ready(name));
            } else {
                self.rescues.insert(name, ranks);
            }
        }
    }

    pub(super) fn wait(
        &mut self,
        id: FenceId,
        caller: Process,
        request: RequestId,
        fence: &Fence,
        now: Time,
    ) {
        // Stale wake-ups are dropped here, so that a job whose fences are quick never has any.
        if self
            .active
            .values()
            .all(|active| active.entries.as_ref().is_none_or(Entries::is_empty))
        {
            self.timers = Default::default();
        }
        let Some(entries) = self
            .active
            .get_mut(&id)
            .and_then(|active| active.entries.as_mut())
        else {
            return;
        };
        let Some(queue) = entries.queues.get_mut(&caller) else {
            return;
        };
        let deadline = fence.timeout.map(|timeout| now.saturating_add(timeout));
        entries.entered += usize::from(queue.is_empty());
        queue.push_back(Entry {
            request: Some(request),
            collect: fence.collect,
            since: now,
            deadline,
        });
        self.timers.set(now + SLOW, id);
        if let Some(deadline) = deadline {
            self.timers.set(deadline, id);
        }
    }

    /// Lets the ranks of a finished generation go.
    pub(super) fn answer(&mut self, name: FenceName, reply: Reply) {
        let Some(entries) = self
            .active
            .get_mut(&name.id)
            .and_then(|active| active.entries.as_mut())
        else {
            return;
        };
        let first = earliest(entries.current().map(|(_, entry)| Some(entry.since)));
        let requests = entries
            .queues
            .values_mut()
            .filter_map(|queue| queue.pop_front()?.request);
        self.outputs
            .extend(requests.map(|request| Output::Answer(request, reply.clone())));
        self.outputs.extend(first.map(Output::Finished));
        if std::mem::take(&mut entries.reported) > 0 {
            self.outputs.push_back(Output::Resumed(name));
        }
        entries.recount();
        // Ranks that are already in the next generation may have had their wake-up.
        if let Some(next) = earliest(entries.current().map(|(_, entry)| Some(entry.since + SLOW))) {
            self.timers.set(next, name.id);
        }
    }

    fn report(&mut self, name: FenceName, now: Time) {
        let Some(entries) = self
            .active
            .get_mut(&name.id)
            .and_then(|active| active.entries.as_mut())
        else {
            return;
        };
        let slow = entries
            .current()
            .any(|(_, entry)| entry.since + SLOW <= now);
        if entries.entered == entries.reported || !(slow || entries.reported > 0) {
            return;
        }
        entries.reported = entries.entered;
        self.outputs.push_back(match entries.entered {
            0 => Output::Resumed(name),
            _ => Output::Waiting(Waiting {
                name,
                participants: entries.participants.clone(),
                entered: Participants::of(entries.current().map(|(rank, _)| rank)),
                is_plain: entries.is_plain,
                is_start_up: entries.is_plain && name.generation == 0,
                is_get: false,
            }),
        });
    }

    /// Lets ranks go whose timeout has passed. One that our parent already counts on has to be
    /// withdrawn first, or it would be a generation apart from those that it left behind.
    fn expire(&mut self, name: FenceName, now: Time) {
        let Some(Active {
            entries: Some(entries),
            phase,
            ..
        }) = self.active.get_mut(&name.id)
        else {
            return;
        };
        let (counted, mut withdraw) = (!matches!(phase, Phase::Gathering), false);
        for queue in entries.queues.values_mut() {
            let mut is_current = true;
            queue.retain_mut(|entry| {
                let is_counted = std::mem::take(&mut is_current) && counted;
                let Some(deadline) = entry.deadline.filter(|deadline| *deadline <= now) else {
                    return true;
                };
                withdraw |= is_counted;
                if is_counted && now < deadline + WITHDRAWAL_LIMIT {
                    self.timers.set(deadline + WITHDRAWAL_LIMIT, name.id);
                } else if let Some(request) = entry.request.take() {
                    self.outputs.push_back(Output::Answer(
                        request,
                        Err(ErrorKind::Timeout.because("the fence timed out")),
                    ));
                }
                is_counted
            });
        }
        entries.recount();
        if withdraw {
            self.withdraw(name);
        }
    }

    fn withdraw(&mut self, name: FenceName) {
        if let Some(Active {
            entries: Some(entries),
            phase: Phase::Arrived { withdrawing },
            ..
        }) = self.active.get_mut(&name.id)
            && let Some(parent) = entries.plan.parent()
            && !std::mem::replace(withdrawing, true)
        {
            self.outputs
                .push_back(Output::Send(parent, name, Step::Withdraw, Vec::new()));
        }
    }

    pub(super) fn withdraw_child(&mut self, name: FenceName, child: NodeId) {
        let is_current = self.series(name.id).generation == name.generation;
        let Some(active) = self.active.get_mut(&name.id) else {
            return;
        };
        if !is_current || matches!(active.phase, Phase::Gathering) {
            let arrival = active.arrivals.remove(&(name.generation, child));
            self.let_go(arrival.map(|(_, data)| data));
            self.outputs
                .push_back(Output::Send(child, name, Step::Withdrawn, Vec::new()));
        } else if !active.withdrawing.contains(&child) {
            active.withdrawing.push(child);
            self.withdraw(name);
        }
    }

    pub(super) fn withdrawn(&mut self, name: FenceName, now: Time) {
        let Some(active) = self.active.get_mut(&name.id) else {
            return;
        };
        active.phase = Phase::Gathering;
        for child in std::mem::take(&mut active.withdrawing) {
            self.withdraw_child(name, child);
        }
        self.expire(name, now);
        self.report(name, now);
    }
}
