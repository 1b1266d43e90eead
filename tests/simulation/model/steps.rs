//! Takes mock ranks through their scripts: each step becomes a call to the rank's node, and each
//! reply is checked before the next step begins.

use std::time::Duration;

use rollcall::{ErrorKind, Exit, OnFailure};

use super::checks::Damage;
use super::script::{Step, value};
use super::{Event, Host, Simulation};
use rollcall::internals::{NodeId, Process, Reply, RequestId};

/// A launched rank's connection to its node.
pub struct Client {
    id: u64,
    messages_sent: u32,
}

impl Client {
    fn new(id: u64) -> Self {
        Self {
            id,
            messages_sent: 0,
        }
    }
}

impl Simulation {
    /// Launches a node's ranks, or gives them their replies and messages. Returns whether it did.
    pub(super) fn serve_ranks(&mut self, id: NodeId) -> bool {
        let Host { node, clients } = &mut self.hosts[id.0 as usize];
        let node = node.as_mut().expect("it has just been driven");
        if clients.is_empty() {
            self.launch_ranks(id);
            return true;
        }
        let mut has_news = false;
        while let Some(message) = node.poll_message() {
            self.checks
                .check_message(node.info().namespace.id, &message);
            has_news = true;
        }
        let mut replies = Vec::new();
        while let Some((request, reply)) = node.poll_reply() {
            replies.push((clients[&request.client], reply));
            has_news = true;
        }
        for (rank, reply) in replies {
            self.handle_reply(rank, reply);
        }
        has_news
    }

    fn launch_ranks(&mut self, id: NodeId) {
        for rank in self.ranks.on(id) {
            let client = self.node(id).unwrap().direct_client();
            self.hosts[id.0 as usize].clients.insert(client, rank);
            self.clients.insert(rank, Client::new(client));
            match self.ranks.exit(rank) {
                // It was killed before its launch, so it fails to start.
                Some(exit) => self.end_rank(rank, exit),
                None => self.begin_step_soon(rank),
            }
        }
    }

    pub(super) fn end_rank(&mut self, rank: Process, exit: Exit) {
        let (exit, now) = (self.ranks.end(rank, exit), self.now);
        if self.clients.contains_key(&rank)
            && let Some(node) = self.node(self.ranks.node_of(rank))
        {
            node.rank_exited(rank.rank, exit, now).unwrap();
        }
    }

    fn begin_step_soon(&mut self, rank: Process) {
        match self.network.jitter() {
            Duration::ZERO => self.begin_step(rank),
            delay => self.schedule(self.now + delay, Event::BeginStep(rank)),
        }
    }

    pub(super) fn begin_step(&mut self, rank: Process) {
        let (id, now) = (self.ranks.node_of(rank), self.now);
        if self.ranks.exit(rank).is_some() || self.node(id).is_none() {
            return;
        }
        match *self.ranks.step(rank) {
            ref step if !step.includes(rank.rank) => self.complete_step(rank),
            Step::Sleep(_, length) => self.sleep(rank, length),
            Step::Pause(period) => self.sleep(rank, until_multiple(period, now)),
            Step::Send(size) => self.send_message(rank, size),
            _ => {
                let call = self.ranks.call(rank).expect("other steps make a call");
                let request = RequestId {
                    client: self.clients[&rank].id,
                    tag: self.ranks.position(rank) as u32,
                };
                self.timed(id, |this| this.node(id).unwrap().call(request, call, now));
            }
        }
    }

    fn sleep(&mut self, rank: Process, length: Duration) {
        self.ranks.complete_step(rank);
        self.schedule(self.now + length, Event::BeginStep(rank));
    }

    fn send_message(&mut self, sender: Process, size: usize) {
        let to = self.ranks.receiver_of(sender);
        let tag = self.clients[&sender].messages_sent;
        let data = value(sender, tag as usize, size);
        let node = self.node(self.ranks.node_of(sender)).unwrap();
        if node.send_message(sender.rank, to.rank, tag, &data) == Ok(true) {
            self.clients.get_mut(&sender).unwrap().messages_sent += 1;
        }
        self.complete_step(sender);
    }

    fn handle_reply(&mut self, rank: Process, reply: Reply) {
        if self.ranks.exit(rank).is_some() {
            return;
        }
        if let (Step::Fence { timeout, .. }, Err(error)) = (self.ranks.step(rank), &reply)
            && timeout.is_some()
            && error.kind == ErrorKind::Timeout
        {
            self.timeouts += 1;
            self.begin_step_soon(rank);
            return;
        }
        let is_lost = |rank| {
            self.ranks.exit(rank) != Some(Exit::Code(0))
                && self.hub.has_departed(self.ranks.node_of(rank))
        };
        let continues = self.scenario.settings.on_failure == OnFailure::Continue;
        let damage = Damage {
            has_survivors: continues && self.has_faults,
            has_lost_node: &|| self.ranks.all().any(is_lost),
            is_running: &|id| self.hosts[id.0 as usize].node.is_some(),
        };
        self.checks.check_reply(&self.ranks, rank, reply, &damage);
        self.complete_step(rank);
    }

    fn complete_step(&mut self, rank: Process) {
        if self.ranks.complete_step(rank) {
            self.begin_step_soon(rank);
        } else {
            self.end_rank(rank, Exit::Code(0));
        }
    }
}

/// How long it is until the next multiple of `period`.
fn until_multiple(period: Duration, now: Duration) -> Duration {
    Duration::from_nanos_u128(period.as_nanos() - now.as_nanos() % period.as_nanos())
}
