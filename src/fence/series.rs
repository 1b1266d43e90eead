//! The protocol of one series of fences, on one node.
//!
//! ```text
//!            all in: Arrive            Release(Exchange)
//! Gathering ----------------> Arrived -------------------> Exchanging
//!     ^                          |                              |
//!     +--------------------------+------------------------------+
//!      Withdrawn, or any other Release       the last round
//! ```
//!
//! The root has no parent to arrive at, so it releases as soon as all are in.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Output;
use super::exchange::Exchange;
use super::inbox::Inbox;
use super::members::Members;
use super::message::{Delivery, FenceId, FenceMessage, FenceName};
use super::policy::Policy;
use crate::client::call::{Answer, Fence, Reply, RequestId};
use crate::error::{ErrorKind, Result};
use crate::job::world::World;
use crate::job::{NodeId, Process};
use crate::store::table::KeyTable;
use crate::store::{Charge, block};
use crate::util::chunks::{Chunks, total_length};
use crate::util::time::Time;

/// What is remembered of a series between its fences.
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    /// The number of fences that are over, and so the generation of the current one.
    pub generation: u64,
    /// Every participant has our changes up to this version.
    pub shared: u64,
}

/// What all the series of a node work with.
pub struct Context<'a> {
    pub us: NodeId,
    pub policy: Policy,
    pub table: &'a mut KeyTable,
    pub outputs: &'a mut VecDeque<Output>,
    /// How many fences this node has released as their root.
    pub released: &'a mut u32,
}

#[derive(Debug)]
enum Phase {
    /// Our ranks and our children's arrivals are coming in.
    Gathering,
    /// Our parent has been sent our arrival, and perhaps a request to withdraw it.
    Arrived {
        is_withdrawing: bool,
    },
    Exchanging {
        exchange: Exchange,
        serial: u64,
    },
}

/// A series that has ranks or messages waiting.
#[derive(Debug)]
pub struct Series {
    id: FenceId,
    history: History,
    phase: Phase,
    /// Unknown until one of our ranks has entered, since messages name a series only by its id.
    members: Option<Members>,
    inbox: Inbox,
    /// The table's version when we made our block for the current fence.
    sent_version: u64,
    /// Children whose withdrawal waits for our own.
    withdrawing: Vec<NodeId>,
    _charge: Charge,
}

impl Context<'_> {
    fn send(&mut self, to: NodeId, name: FenceName, message: FenceMessage, data: Chunks) {
        self.outputs
            .push_back(Output::Send(to, name, message, data));
    }

    /// A number that no other fence of the job has.
    fn next_serial(&mut self) -> u64 {
        *self.released = self.released.wrapping_add(1);
        u64::from(self.us.0 + 1) << 32 | u64::from(*self.released)
    }
}

impl Series {
    pub fn new(id: FenceId, history: History, charge: Charge) -> Self {
        Self {
            id,
            history,
            phase: Phase::Gathering,
            members: None,
            inbox: Inbox::default(),
            sent_version: 0,
            withdrawing: Vec::new(),
            _charge: charge,
        }
    }

    pub fn history(&self) -> History {
        self.history
    }

    /// Whether nothing waits, so that only the history needs keeping.
    pub fn is_idle(&self) -> bool {
        self.inbox.is_empty() && self.members.as_ref().is_none_or(Members::none_entered)
    }

    /// Whether one of our ranks is in the current fence.
    pub fn has_entered(&self, rank: Process) -> bool {
        self.members
            .as_ref()
            .is_some_and(|members| members.has_entered(rank))
    }

    pub fn handle_call(
        &mut self,
        caller: Process,
        request: RequestId,
        fence: &Fence,
        world: &World,
        context: &mut Context<'_>,
        now: Time,
    ) -> Result<()> {
        let members = match &mut self.members {
            Some(members) => members,
            None => self
                .members
                .insert(Members::new(fence, world, context.us, context.table)?),
        };
        members.enter(caller, request, fence, context.table, now)
    }

    /// A message about the current fence or a later one.
    pub fn handle_message(
        &mut self,
        from: NodeId,
        generation: u64,
        message: FenceMessage,
        data: Bytes,
        context: &mut Context<'_>,
        now: Time,
    ) -> Result<()> {
        let awaits_parent =
            generation == self.history.generation && matches!(self.phase, Phase::Arrived { .. });
        match message {
            FenceMessage::Arrive(summary) => {
                self.inbox
                    .add_arrival(generation, from, summary, data, context.table)?
            }
            FenceMessage::Exchange(round) => {
                self.inbox
                    .add_round(generation, round, data, context.table)?
            }
            FenceMessage::Withdraw => self.handle_withdraw(from, generation, context),
            FenceMessage::Release(delivery, serial) if awaits_parent => {
                self.release(delivery, serial, vec![data], context)?
            }
            FenceMessage::Withdrawn if awaits_parent => self.handle_withdrawn(context, now),
            // The hub has ended that fence meanwhile.
            FenceMessage::Release(..) | FenceMessage::Withdrawn => {}
        }
        Ok(())
    }

    /// The hub ends the current fence, because a participant is dead and all the others are in.
    pub fn handle_resolve(&mut self, context: &mut Context<'_>) -> Result<()> {
        let error = ErrorKind::Gone.because("the fence is over, but a rank of it is gone");
        self.finish(None, Err(error), context)
    }

    pub fn handle_timeout(&mut self, context: &mut Context<'_>, now: Time) {
        let name = self.name();
        let are_counted = !matches!(self.phase, Phase::Gathering);
        let Some(members) = &mut self.members else {
            return;
        };
        let must_withdraw = members.handle_timeout(name, are_counted, context.outputs, now);
        if must_withdraw {
            self.withdraw(context);
        }
    }

    /// When [`Self::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.members.as_ref()?.poll_timeout()
    }

    /// Takes every step that has become possible. It follows each `handle_*`.
    pub fn make_progress(&mut self, context: &mut Context<'_>) -> Result<()> {
        loop {
            let has_moved = match self.phase {
                Phase::Gathering => self.try_to_arrive(context)?,
                Phase::Arrived { .. } => false,
                Phase::Exchanging { .. } => self.try_next_round(context)?,
            };
            if !has_moved {
                return Ok(());
            }
        }
    }

    fn name(&self) -> FenceName {
        FenceName {
            id: self.id,
            generation: self.history.generation,
        }
    }

    /// If our ranks and children are all in, arrives at our parent or, at the root, releases them.
    fn try_to_arrive(&mut self, context: &mut Context<'_>) -> Result<bool> {
        let name = self.name();
        let Some(members) = self
            .members
            .as_ref()
            .filter(|members| members.all_entered())
        else {
            return Ok(false);
        };
        let plan = members.plan();
        let (mut summaries, mut child_blocks) = (Vec::new(), Vec::new());
        for child in plan.children() {
            let Some((summary, blocks)) = self.inbox.arrival(name.generation, child) else {
                return Ok(false);
            };
            summaries.push(summary);
            child_blocks.push(blocks.clone());
        }

        let mut blocks = Vec::new();
        if plan.count() > 1 {
            blocks = context
                .table
                .changes(context.us, members.ranks(), self.history.shared)
                .unwrap_or_default();
        }
        self.sent_version = context.table.version();
        let own_bytes = total_length(&blocks) as u64;
        let is_first = name.generation == 0;
        let summary = context.policy.summarize(
            own_bytes,
            members.collect(),
            &summaries,
            plan.count(),
            is_first,
        );
        let mut data = Vec::new();
        if summary.attached {
            blocks.append(&mut child_blocks);
            data.push(blocks.concat().into());
        }

        if let Some(parent) = plan.parent() {
            context.send(parent, name, FenceMessage::Arrive(summary), data);
            self.phase = Phase::Arrived {
                is_withdrawing: false,
            };
        } else {
            let serial = context.next_serial();
            self.release(context.policy.decide(summary), serial, data, context)?;
        }
        Ok(true)
    }

    /// Passes the root's decision to our children, and acts on it.
    fn release(
        &mut self,
        delivery: Delivery,
        serial: u64,
        data: Chunks,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let name = self.name();
        let Some(members) = &self.members else {
            return Ok(());
        };
        let plan = members.plan();
        for child in plan.children() {
            context.send(
                child,
                name,
                FenceMessage::Release(delivery, serial),
                data.clone(),
            );
        }
        match delivery {
            Delivery::Attached => self.finish(Some(data), Ok(Answer::Fenced(serial)), context),
            Delivery::Left => self.finish(None, Ok(Answer::Fenced(serial)), context),
            Delivery::Exchange => {
                for (partner, _) in (0..).map_while(|round| plan.exchange(round)) {
                    context.outputs.push_back(Output::Open(partner));
                }
                let shared = self.history.shared;
                let changes = context.table.changes(context.us, members.ranks(), shared);
                let exchange = Exchange::new(changes.unwrap_or_else(|| block::empty(context.us)));
                self.sent_version = context.table.version();
                self.phase = Phase::Exchanging { exchange, serial };
                self.begin_round(context)
            }
        }
    }

    /// Sends our side of the exchange's current round or, after the last, ends the fence.
    fn begin_round(&mut self, context: &mut Context<'_>) -> Result<()> {
        let name = self.name();
        let (Some(members), Phase::Exchanging { exchange, serial }) =
            (&self.members, &mut self.phase)
        else {
            return Ok(());
        };
        if let Some((partner, data)) = exchange.outgoing(members.plan())? {
            context.send(
                partner,
                name,
                FenceMessage::Exchange(exchange.round()),
                data,
            );
            return Ok(());
        }
        let data = exchange.take_received();
        let reply = Ok(Answer::Fenced(*serial));
        self.finish(Some(data), reply, context)
    }

    /// Goes on to the next round, if the blocks of the current one have come.
    fn try_next_round(&mut self, context: &mut Context<'_>) -> Result<bool> {
        let Phase::Exchanging { exchange, .. } = &mut self.phase else {
            return Ok(false);
        };
        let Some(blocks) = self.inbox.round(self.history.generation, exchange.round()) else {
            return Ok(false);
        };
        exchange.handle_round(blocks.clone());
        self.begin_round(context)?;
        Ok(true)
    }

    /// Ends the current fence. Without its `data`, our copies of other nodes' keys may now be old.
    fn finish(
        &mut self,
        data: Option<Chunks>,
        reply: Reply,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let name = self.name();
        self.history.generation += 1;
        self.phase = Phase::Gathering;
        self.withdrawing.clear();
        // Before the table takes the data, or it would count twice.
        self.inbox.advance_to(self.history.generation);
        let Some(members) = &mut self.members else {
            context.table.expire();
            return Ok(());
        };
        let Some(data) = data else {
            context.table.expire();
            members.release(name, &reply, context.outputs);
            return Ok(());
        };
        self.history.shared = self.sent_version;
        let (us, participants) = (context.us, members.participants());
        if let Err(error) = context.table.receive_collected(us, participants, data) {
            context.table.expire();
            members.release(name, &Err(error.clone()), context.outputs);
            return Err(error);
        }
        members.release(name, &reply, context.outputs);
        Ok(())
    }

    /// Asks our parent to take our arrival back.
    fn withdraw(&mut self, context: &mut Context<'_>) {
        if let Phase::Arrived { is_withdrawing } = &mut self.phase
            && !*is_withdrawing
            && let Some(members) = &self.members
            && let Some(parent) = members.plan().parent()
        {
            *is_withdrawing = true;
            context.send(parent, self.name(), FenceMessage::Withdraw, Vec::new());
        }
    }

    /// A child wants its arrival back. If ours already includes it, ours has to come back first.
    fn handle_withdraw(&mut self, child: NodeId, generation: u64, context: &mut Context<'_>) {
        if generation > self.history.generation || matches!(self.phase, Phase::Gathering) {
            self.inbox.remove_arrival(generation, child);
            let name = FenceName {
                id: self.id,
                generation,
            };
            context.send(child, name, FenceMessage::Withdrawn, Vec::new());
        } else if self.inbox.arrival(generation, child).is_some()
            && !self.withdrawing.contains(&child)
        {
            self.withdrawing.push(child);
            self.withdraw(context);
        }
    }

    /// Our parent has given our arrival back.
    fn handle_withdrawn(&mut self, context: &mut Context<'_>, now: Time) {
        self.phase = Phase::Gathering;
        for child in std::mem::take(&mut self.withdrawing) {
            self.handle_withdraw(child, self.history.generation, context);
        }
        self.handle_timeout(context, now);
    }
}
