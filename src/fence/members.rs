//! Our own ranks in one series: which of them have entered, their timeouts, and whether they have
//! waited long enough for the hub to know.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Output;
use super::message::{FenceName, Waiting};
use super::plan::FencePlan;
use crate::client::call::{Collect, Fence, Operation, Reply, RequestId};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::World;
use crate::job::{NodeId, Process};
use crate::store::table::KeyTable;
use crate::store::{Charge, SLOW};
use crate::util::time::{Time, earliest};

/// How long past its timeout a rank waits to learn whether it left the fence in time.
const WITHDRAWAL_LIMIT: Duration = Duration::from_secs(1);
/// Roughly what a rank's queue costs, and each call in it.
const QUEUE_BYTES: usize = 448;
const CALL_BYTES: usize = 2 * size_of::<FenceCall>();

/// One call of a rank that has entered a fence.
#[derive(Debug)]
struct FenceCall {
    /// `None` once it has been answered, if other nodes still count on it.
    request: Option<RequestId>,
    collect: Collect,
    entered_at: Time,
    deadline: Option<Time>,
    _charge: Charge,
}

#[derive(Debug)]
pub struct Members {
    participants: Participants,
    plan: FencePlan,
    is_plain: bool,
    /// A rank may enter several fences without waiting. Its first call is in the current one.
    queues: BTreeMap<Process, VecDeque<FenceCall>>,
    /// How many queues are not empty.
    entered: usize,
    /// How many ranks the hub believes to be waiting.
    reported: usize,
    wake_at: Option<Time>,
    _charge: Charge,
}

impl FenceCall {
    /// When it becomes slow, times out, and stops waiting to be withdrawn.
    fn times(&self) -> impl Iterator<Item = Time> {
        [
            Some(self.entered_at + SLOW),
            self.deadline,
            self.withdrawal_deadline(),
        ]
        .into_iter()
        .flatten()
    }

    fn withdrawal_deadline(&self) -> Option<Time> {
        Some(self.deadline?.saturating_add(WITHDRAWAL_LIMIT))
    }

    fn has_timed_out(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    fn answer_timeout(&mut self, outputs: &mut VecDeque<Output>) {
        if let Some(request) = self.request.take() {
            let error = ErrorKind::Timeout.because("the fence timed out");
            outputs.push_back(Output::Answer(request, Err(error)));
        }
    }
}

impl Members {
    /// None of them has entered yet.
    pub fn new(fence: &Fence, world: &World, us: NodeId, table: &mut KeyTable) -> Result<Self> {
        let nodes = fence.participants.nodes(world)?;
        let ranks = own_ranks(&fence.participants, world, us);
        let charge = table.reserve(
            size_of_val(fence.participants.ranges())
                + size_of_val(&nodes[..])
                + ranks.len() * QUEUE_BYTES,
        )?;
        Ok(Self {
            participants: fence.participants.clone(),
            plan: FencePlan::new(nodes, us).ok_or_else(|| invalid("not a fence of this node"))?,
            is_plain: fence.operation == Operation::Plain,
            queues: ranks
                .into_iter()
                .map(|rank| (rank, VecDeque::new()))
                .collect(),
            entered: 0,
            reported: 0,
            wake_at: None,
            _charge: charge,
        })
    }

    /// The ranks of all nodes.
    pub fn participants(&self) -> &Participants {
        &self.participants
    }

    pub fn plan(&self) -> &FencePlan {
        &self.plan
    }

    /// Our own ranks, whether or not they have entered.
    pub fn ranks(&self) -> impl Iterator<Item = Process> + '_ {
        self.queues.keys().copied()
    }

    pub fn has_entered(&self, rank: Process) -> bool {
        self.queues
            .get(&rank)
            .is_some_and(|queue| !queue.is_empty())
    }

    pub fn none_entered(&self) -> bool {
        self.entered == 0
    }

    pub fn all_entered(&self) -> bool {
        self.entered == self.queues.len()
    }

    /// The most that any rank in the current fence asked for.
    pub fn collect(&self) -> Collect {
        self.current()
            .map(|(_, call)| call.collect)
            .max()
            .unwrap_or_default()
    }

    pub fn enter(
        &mut self,
        caller: Process,
        request: RequestId,
        fence: &Fence,
        table: &mut KeyTable,
        now: Time,
    ) -> Result<()> {
        let queue = self
            .queues
            .get_mut(&caller)
            .ok_or_else(|| invalid("not a rank of this node"))?;
        let call = FenceCall {
            request: Some(request),
            collect: fence.collect,
            entered_at: now,
            deadline: fence.timeout.map(|timeout| now.saturating_add(timeout)),
            _charge: table.reserve(CALL_BYTES)?,
        };
        self.wake_at = earliest([self.wake_at, call.times().min()]);
        if queue.is_empty() {
            self.entered += 1;
        }
        queue.push_back(call);
        Ok(())
    }

    /// Answers the calls of the current fence, which is over.
    pub fn release(&mut self, name: FenceName, reply: &Reply, outputs: &mut VecDeque<Output>) {
        let first_entry = self.current().map(|(_, call)| call.entered_at).min();
        for queue in self.queues.values_mut() {
            if let Some(request) = queue.pop_front().and_then(|call| call.request) {
                outputs.push_back(Output::Answer(request, reply.clone()));
            }
        }
        if let Some(time) = first_entry {
            outputs.push_back(Output::Finished(time));
        }
        if self.reported > 0 {
            self.reported = 0;
            outputs.push_back(Output::Resumed(name));
        }
        self.recount();
        // Even a time that has passed: a call for the next fence may be slow already.
        self.wake_at = self.times().min();
    }

    /// Removes and answers the calls whose timeout has passed, and reports slow ones.
    ///
    /// If other nodes count on our ranks (`are_counted`), a call in the current fence has to be
    /// withdrawn first, or its rank would be a generation apart from those that it left behind.
    /// Returns whether there is such a call.
    pub fn handle_timeout(
        &mut self,
        name: FenceName,
        are_counted: bool,
        outputs: &mut VecDeque<Output>,
        now: Time,
    ) -> bool {
        let mut must_withdraw = false;
        for queue in self.queues.values_mut() {
            for (position, mut call) in std::mem::take(queue).into_iter().enumerate() {
                if !call.has_timed_out(now) {
                    queue.push_back(call);
                } else if are_counted && position == 0 {
                    must_withdraw = true;
                    if call
                        .withdrawal_deadline()
                        .is_some_and(|deadline| deadline <= now)
                    {
                        call.answer_timeout(outputs);
                    }
                    queue.push_back(call);
                } else {
                    call.answer_timeout(outputs);
                }
            }
        }
        self.recount();
        self.report_if_slow(name, outputs, now);
        self.wake_at = self.times().filter(|time| *time > now).min();
        must_withdraw
    }

    /// When [`Self::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.wake_at
    }

    fn report_if_slow(&mut self, name: FenceName, outputs: &mut VecDeque<Output>, now: Time) {
        let is_slow = self.reported > 0
            || self
                .current()
                .any(|(_, call)| call.entered_at + SLOW <= now);
        if !is_slow || self.entered == self.reported {
            return;
        }
        self.reported = self.entered;
        if self.none_entered() {
            outputs.push_back(Output::Resumed(name));
            return;
        }
        outputs.push_back(Output::Waiting(Waiting {
            name,
            participants: self.participants.clone(),
            entered: Participants::of(self.current().map(|(rank, _)| rank)),
            is_plain: self.is_plain,
        }));
    }

    /// The calls in the current fence.
    fn current(&self) -> impl Iterator<Item = (Process, &FenceCall)> {
        self.queues
            .iter()
            .filter_map(|(rank, queue)| Some((*rank, queue.front()?)))
    }

    fn times(&self) -> impl Iterator<Item = Time> {
        self.queues.values().flatten().flat_map(FenceCall::times)
    }

    fn recount(&mut self) {
        self.entered = self.current().count();
    }
}

/// The participants that run on our node.
pub fn own_ranks(participants: &Participants, world: &World, us: NodeId) -> Vec<Process> {
    let Some(namespace) = world.served_by(us) else {
        return Vec::new();
    };
    namespace
        .ranks_on(us)
        .map(|rank| namespace.process(rank))
        .filter(|rank| participants.contains(*rank))
        .collect()
}
