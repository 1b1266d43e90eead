//! Wait for the living, never for the dead.
//!
//! Nodes report the ranks that are gone, and the fences and gets that are slow. A rank that is gone
//! ends the job if it had joined and not finalized, or if one of those waits needs it. With
//! `on_failure=continue`, the survivors are told instead, and the hub completes their fences.

use super::Hub;
use super::evidence::Evidence;
use super::stall::StallAction;
use super::verdicts::Ruling;
use super::waits::WaitId;
use crate::error::{Result, invalid};
use crate::fence::FenceName;
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{NodeId, Process, Rank};
use crate::link::Outage;
use crate::message::{Abort, Stage, Termination, ToNode};
use crate::settings::OnFailure;
use crate::util::time::Time;

/// Borrows what an [`Evidence`] holds, and leaves the hub's other components free to change.
macro_rules! evidence {
    ($hub:expr) => {
        Evidence {
            settings: &$hub.settings,
            world: &$hub.world,
            terminations: &$hub.terminations,
            waits: &$hub.waits,
            spawns: &$hub.spawns,
        }
    };
}

impl Hub {
    pub(super) fn evidence(&self) -> Evidence<'_> {
        evidence!(self)
    }

    pub(super) fn handle_terminations(
        &mut self,
        node: NodeId,
        namespace: &Namespace,
        terminations: Vec<(Rank, Option<Termination>)>,
        now: Time,
    ) -> Result<()> {
        for (rank, termination) in terminations {
            if namespace.node_of(rank) != Some(node) {
                return Err(invalid(format!("rank {rank} is not its own")));
            }
            match termination {
                Some(termination) => self.handle_gone(namespace, rank, termination, now),
                None => self.terminations.remove(namespace.process(rank)),
            }
        }
        Ok(())
    }

    /// The ranks `entered` of a node have been waiting for the ranks `awaited`.
    pub(super) fn handle_wait(
        &mut self,
        node: NodeId,
        id: WaitId,
        awaited: Participants,
        entered: Participants,
        now: Time,
    ) -> Result<()> {
        if self.waits.get(id).is_some() {
            self.waits.enter(id, node, entered);
            return Ok(());
        }
        let nodes = self.nodes_of(&awaited)?;
        self.waits.begin(id, awaited, nodes, now);
        self.waits.enter(id, node, entered);
        if let Some(missing) = self.evidence().first_missing(id) {
            self.handle_missing(id, missing, now);
        }
        Ok(())
    }

    pub(super) fn handle_ready(&mut self, node: NodeId, name: FenceName) {
        if let Some(nodes) = self.rescues.handle_ready(name, node) {
            self.directory.broadcast(nodes, &ToNode::Resolve(name));
        }
    }

    pub(super) fn handle_abort(&mut self, rank: Process, abort: Abort, now: Time) {
        self.verdicts.handle_abort(rank, abort);
        self.give_verdicts(now);
    }

    /// A node has said that it cannot go on.
    pub(super) fn handle_node_failure(&mut self, namespace: &Namespace, message: &str) {
        if self.spawns.is_starting(namespace.id) {
            self.cancel_spawn(namespace.id, message);
        } else if !self.spawns.is_dismissed(namespace.id) {
            self.end(1, message);
        }
    }

    pub(super) fn handle_outage(&mut self, node: NodeId, outage: &Outage, now: Time) {
        if !self.relies_on_scheduler {
            return self.give_up(node, outage.is_refused, now);
        }
        self.outages.begin(node, now);
        if outage.is_refused && self.directory.is_open(node) {
            let text = format!(
                "node {} refuses the launcher's connections; the job ends if a rank waits for it",
                self.world.host(node)
            );
            self.events.warn("outage", &text);
        }
    }

    /// Gives up the nodes that are out of reach, and that ranks have waited for long enough.
    pub(super) fn review_outages(&mut self, now: Time) {
        let outage = |node| self.links.outage(node);
        let overdue = self
            .outages
            .review(outage, &self.waits, &self.settings, now);
        for (node, is_refused) in overdue {
            self.give_up(node, is_refused, now);
        }
    }

    pub(super) fn lose_daemon(&mut self, node: NodeId, now: Time) {
        self.lose(node, "lost its daemon".into(), now);
    }

    /// A node has left or is lost. Hanging up tells it that it may go.
    pub(super) fn depart(&mut self, node: NodeId) {
        self.directory.depart(node);
        self.links.forget(node);
        self.waits.forget(node);
        for name in self.rescues.names() {
            self.handle_ready(node, name);
        }
    }

    pub(super) fn give_verdicts(&mut self, now: Time) {
        while let Some(ruling) = self.verdicts.poll_ruling(&evidence!(self), now) {
            match ruling {
                Ruling::Notice(text) => self.events.warn("wrapper", &text),
                Ruling::EndJob { status, message } => self.end(status, &message),
                Ruling::EndSpawn {
                    namespace,
                    status,
                    message,
                } => {
                    let message =
                        format!("{message}; that spawn had disconnected, so only it ends");
                    self.events.message(&message);
                    self.dismiss_spawn(namespace, status, message);
                }
            }
        }
    }

    pub(super) fn report_stalls(&mut self, now: Time) {
        while let Some(finding) = self.stall.poll(&evidence!(self), &self.directory, now) {
            match finding {
                StallAction::Survey(nodes) => self.directory.broadcast(nodes, &ToNode::Survey),
                StallAction::Message(text) => self.events.message(&text),
            }
        }
    }

    fn give_up(&mut self, node: NodeId, is_refused: bool, now: Time) {
        if is_refused {
            return self.lose_daemon(node, now);
        }
        let seconds = self.settings.timeout.as_secs_f64();
        let how = format!("was unreachable for {seconds} s (ROLLCALL_TIMEOUT)");
        self.lose(node, how, now);
    }

    /// A node is gone without a word, and its ranks with it.
    fn lose(&mut self, node: NodeId, how: String, now: Time) {
        let Some(namespace) = self.world.served_by(node).cloned() else {
            return;
        };
        self.terminations.lose(node, how);
        self.depart(node);
        let presumed = Termination {
            stage: if self.directory.is_open(node) {
                Stage::Joined
            } else {
                Stage::Expected
            },
            exit: None,
            is_detached: false,
        };
        for rank in namespace.ranks_on(node) {
            let known = self.terminations.get(namespace.process(rank));
            self.handle_gone(&namespace, rank, known.unwrap_or(presumed), now);
        }
    }

    fn handle_gone(
        &mut self,
        namespace: &Namespace,
        rank: Rank,
        termination: Termination,
        now: Time,
    ) {
        let process = namespace.process(rank);
        let is_news = self.terminations.insert(process, termination, &self.world);
        self.names.forget(process);
        let is_lost = self.terminations.loss_of(process, &self.world).is_some();
        if self.spawns.fails_start(namespace.id, termination, is_lost) {
            let reason = self.evidence().describe_with_status(process, termination);
            return self.cancel_spawn(namespace.id, &reason);
        }
        if self.settings.on_failure == OnFailure::Abort {
            if self.evidence().is_fatal(process, termination) {
                self.verdicts.suspect(process, is_lost, now);
            }
        } else if is_news
            && termination.stage == Stage::Joined
            && !self.spawns.is_dismissed(namespace.id)
        {
            let death = self.evidence().describe(process, termination);
            self.events
                .warn("death", &format!("{death}; the job continues"));
            let (nodes, name) = (self.directory.nodes(), namespace.name.clone());
            self.directory
                .broadcast(nodes, &ToNode::Died(name, process));
        }
        for id in self.evidence().waits_that_lack(process) {
            self.handle_missing(id, process, now);
        }
    }

    /// A wait needs a rank that is gone.
    fn handle_missing(&mut self, id: WaitId, rank: Process, now: Time) {
        if self.settings.on_failure == OnFailure::Abort {
            let is_lost = self.terminations.loss_of(rank, &self.world).is_some();
            return self.verdicts.suspect(rank, is_lost, now);
        }
        let (WaitId::Fence(name), Some(wait)) = (id, self.waits.get(id)) else {
            return;
        };
        if self.rescues.contains(name) {
            return;
        }
        let mut nodes = wait.nodes.clone();
        nodes.retain(|node| !self.directory.has_departed(*node));
        let rescue = ToNode::Rescue(name, wait.awaited.clone());
        self.directory.broadcast(nodes.iter().copied(), &rescue);
        self.rescues.begin(name, nodes);
    }
}
