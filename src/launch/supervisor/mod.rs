//! The decisions of a launcher while its job runs: which nodes to start, what a signal means, and how the job ends.
//!
//! A [`Supervisor`] does no I/O, starts no thread and reads no clock. Its driver calls a `handle_*` method for each
//! event, carries out every action from [`Supervisor::poll_action`], and then waits for the next event, at most
//! until [`Supervisor::poll_timeout`]. [`Action::Exit`] is the last action.

mod interface;
mod nodes;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub use self::interface::{Action, SupervisorConfig, prefixed};
pub use self::nodes::NodeStart;
use self::nodes::{NodeState, Nodes};
use self::status::Failures;
use super::agent::{NodeCommand, NodeReport, Stream};
use super::pool::{HostPool, SPAWN_WAIT, SpawnDemand, Unplaced};
use crate::error::Result;
use crate::hub::HubEvent;
use crate::job::layout::Layout;

/// The signals that ask a job to end.
pub const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// How long ranks have to act on a signal that asks them to end.
const SIGNAL_LIMIT: Duration = Duration::from_secs(5);
/// How long nodes have to report once they are stopped. They give their ranks' filters 4 s.
const STOP_LIMIT: Duration = Duration::from_secs(6);
/// How long the hub waits for the last messages of nodes whose ranks have all exited.
const HUB_LIMIT: Duration = Duration::from_secs(5);
/// How long each later phase may take, once one has been given up.
const ABANDONED_LIMIT: Duration = Duration::from_secs(1);
const PROGRESS_AFTER: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How long nodes have to pass on Ctrl-Z before the launcher stops too.
const SUSPEND_AFTER: Duration = Duration::from_millis(100);
/// Pieces of standard input that may be on their way to rank 0.
const INPUT_WINDOW: usize = 8;
/// The node of the job's rank 0, which is started first.
const FIRST_NODE: usize = 0;
/// What Open MPI's mpirun exits with: ETIMEDOUT.
const TIMED_OUT: i32 = 110;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Until every node is done.
    Running,
    /// Until the hub has said all that it has to say.
    FinishingHub,
    /// Until that has been printed.
    Flushing {
        status: i32,
    },
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum TimerKind {
    TimeLimit,
    /// A host is slow to start.
    StallNotice,
    /// A launch agent has not answered.
    Connect,
    /// The ranks did not end when a signal asked them to.
    Force,
    /// The job was ended, and the current phase is taking too long.
    Abandon,
    /// The nodes of this spawn were stopped, and may not all have reported.
    AbandonSpawn(u64),
    Progress,
    Suspend,
}

/// A spawn that fits once earlier ones have exited.
struct WaitingSpawn {
    id: u64,
    demand: SpawnDemand,
    deadline: Instant,
}

/// The state of a job, as its launcher sees it.
pub struct Supervisor {
    config: SupervisorConfig,
    pool: HostPool,
    nodes: Nodes,
    waiting_spawns: Vec<WaitingSpawn>,
    failures: Failures,
    timers: BTreeMap<TimerKind, Instant>,
    actions: VecDeque<Action>,
    phase: Phase,
    /// The signal that asked us to end.
    interrupted: Option<i32>,
    /// The job's status, if it was ended before its time.
    verdict: Option<i32>,
    hub_finished: bool,
    has_named_filter: bool,
}

impl Supervisor {
    /// Starts a job whose first ranks run as `launch` says.
    pub fn new(config: SupervisorConfig, pool: HostPool, launch: &Layout, now: Instant) -> Self {
        let mut nodes = Nodes::default();
        nodes.enqueue(None, launch, pool.load(), &config.local_host);
        let mut timers = BTreeMap::new();
        if let Some(limit) = config.time_limit {
            timers.insert(TimerKind::TimeLimit, now + limit);
        }
        let is_remote = |host: String| !config.local_host.includes(&host);
        if config.shows_progress && launch.hosts().iter().any(is_remote) {
            timers.insert(TimerKind::Progress, now + PROGRESS_AFTER);
        }
        Self {
            config,
            pool,
            nodes,
            waiting_spawns: Vec::new(),
            failures: Failures::default(),
            timers,
            actions: VecDeque::new(),
            phase: Phase::Running,
            interrupted: None,
            verdict: None,
            hub_finished: false,
            has_named_filter: false,
        }
    }

    /// The next thing to do.
    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            if let Some(start) = self.nodes.start_next() {
                self.timers
                    .insert(TimerKind::StallNotice, now + self.config.stall_notice);
                self.timers
                    .insert(TimerKind::Connect, now + self.config.connect_limit);
                return Some(Action::StartNode(start));
            }
            match self.phase {
                Phase::Running if self.nodes.is_empty() => self.enter_next_phase(),
                Phase::FinishingHub if self.hub_finished => self.enter_next_phase(),
                _ => {}
            }
        }
        self.actions.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let spawns = self.waiting_spawns.iter().map(|spawn| spawn.deadline);
        self.timers.values().copied().chain(spawns).min()
    }

    /// Takes an event of the hub, or its failure. A spawn goes to [`Self::handle_spawn`] instead.
    pub fn handle_hub_event(&mut self, event: Result<HubEvent>, now: Instant) {
        match event {
            Ok(HubEvent::Message(message)) => self.print_message(&message),
            Ok(HubEvent::Output { to_stdout, text }) => {
                let stream = if to_stdout {
                    Stream::Output
                } else {
                    Stream::Error
                };
                self.actions.push_back(Action::Print(stream, text));
            }
            // Ranks that die of a signal which the user sent are no news.
            Ok(HubEvent::End { status, .. }) if self.interrupted.is_some() => {
                self.end(status, "", now);
            }
            Ok(HubEvent::End { status, message }) => self.end(status, &message, now),
            Ok(HubEvent::Spawn { id, .. }) => {
                self.handle_spawn_error(id, "the launcher did not read the request", now);
            }
            Ok(HubEvent::SpawnEnded { id, status }) => {
                self.failures.replace_spawn(id, status);
                self.stop_spawn(id, now);
            }
            Ok(HubEvent::Finished) => self.hub_finished = true,
            Err(error) => {
                self.end(1, &error.message, now);
                self.hub_finished = true;
            }
        }
    }

    /// Takes a rank's request for more ranks.
    pub fn handle_spawn(&mut self, id: u64, demand: SpawnDemand, now: Instant) {
        let deadline = now + SPAWN_WAIT;
        self.try_spawn(
            WaitingSpawn {
                id,
                demand,
                deadline,
            },
            now,
        );
    }

    /// A spawn's ranks cannot all be started. That fails the parent's call, and the job goes on.
    pub fn handle_spawn_error(&mut self, id: u64, reason: &str, now: Instant) {
        if !self.failures.is_replaced(Some(id)) {
            self.fail_spawn(id, reason);
            self.failures.replace_spawn(id, 0);
            self.stop_spawn(id, now);
        }
    }

    /// Takes a report from the node with this number.
    pub fn handle_report(&mut self, number: usize, report: NodeReport, now: Instant) {
        let Some(node) = self.nodes.get(number) else {
            return;
        };
        let (host, spawn) = (node.host.clone(), node.spawn);
        match report {
            NodeReport::Connected => self.nodes.set_state(number, NodeState::Starting),
            NodeReport::Started => {
                self.nodes.set_state(number, NodeState::Running);
                if number == FIRST_NODE {
                    self.actions
                        .extend((0..INPUT_WINDOW).map(|_| Action::ReadInput));
                }
            }
            NodeReport::InputTaken => self.actions.push_back(Action::ReadInput),
            NodeReport::RankFailed { rank, exit } => {
                self.failures.add_rank(spawn, rank, &host, exit);
            }
            NodeReport::Interrupted(signal) => self.failures.add_signal(spawn, signal),
            NodeReport::WaitingForFilter(filter) => {
                if !self.has_named_filter {
                    self.has_named_filter = true;
                    self.print_message(&format!(
                        "{host}: the ranks have exited; still waiting for {filter} to finish reading a pipe"
                    ));
                }
            }
            NodeReport::Warning(message) => self.print_message(&format!("{host}: {message}")),
            NodeReport::Error { status, message } => {
                self.handle_node_error(number, status, &message, now);
            }
            NodeReport::Done => {
                self.nodes.remove(number, &mut self.pool);
                self.retry_spawns(now);
            }
        }
    }

    /// Takes a signal that was sent to the launcher.
    pub fn handle_signal(&mut self, signal: i32, now: Instant) {
        if !ENDING_SIGNALS.contains(&signal) {
            self.command_all(&NodeCommand::Signal(signal));
            if signal == libc::SIGTSTP {
                self.timers.insert(TimerKind::Suspend, now + SUSPEND_AFTER);
            } else if signal == libc::SIGCONT {
                self.timers.remove(&TimerKind::Suspend);
            }
            return;
        }
        let user_insists = self.interrupted.is_some();
        self.interrupted = Some(signal);
        // With no node left, only a reader that has stalled keeps us.
        if user_insists || self.nodes.are_starting() || self.nodes.is_empty() {
            self.end(128 + signal, "", now);
        } else {
            self.command_all(&NodeCommand::Signal(signal));
            self.command_all(&NodeCommand::Signal(libc::SIGCONT));
            self.timers.insert(TimerKind::Force, now + SIGNAL_LIMIT);
        }
    }

    /// Takes a piece of standard input, which is empty at the end.
    pub fn handle_input(&mut self, piece: Vec<u8>) {
        if self.nodes.get(FIRST_NODE).is_some() {
            self.actions
                .push_back(Action::Command(FIRST_NODE, NodeCommand::Input(piece)));
        }
    }

    /// Answers [`Action::Flush`].
    pub fn handle_flushed(&mut self) {
        if matches!(self.phase, Phase::Flushing { .. }) {
            self.enter_next_phase();
        }
    }

    /// Acts on every deadline that has passed. `output_is_active` says whether the ranks' output is still being
    /// written, or is waiting for its reader.
    pub fn handle_timeout(&mut self, output_is_active: bool, now: Instant) {
        while let Some((&timer, _)) = self.timers.iter().find(|(_, due)| **due <= now) {
            self.timers.remove(&timer);
            match timer {
                TimerKind::TimeLimit => {
                    self.end(TIMED_OUT, "the job reached its time limit (--timeout)", now);
                }
                TimerKind::StallNotice => self.name_slow_host(),
                TimerKind::Connect => {
                    for number in self.nodes.silent() {
                        let message = "the launch agent did not answer in time (--node-timeout)";
                        self.handle_node_error(number, 1, message, now);
                    }
                }
                TimerKind::Force => self.end(128 + self.interrupted.unwrap_or(0), "", now),
                // Output is not thrown away for being read slowly, unless a signal asked us to stop.
                TimerKind::Abandon | TimerKind::AbandonSpawn(_)
                    if output_is_active && self.interrupted.is_none() =>
                {
                    self.timers.insert(timer, now + STOP_LIMIT);
                }
                TimerKind::Abandon => {
                    if self.phase == Phase::Running {
                        self.disconnect_nodes(|_| true);
                    }
                    self.enter_next_phase();
                    self.timers
                        .insert(TimerKind::Abandon, now + ABANDONED_LIMIT);
                }
                TimerKind::AbandonSpawn(id) => self.disconnect_nodes(|spawn| spawn == Some(id)),
                TimerKind::Progress => self.show_progress(now),
                TimerKind::Suspend => self.actions.push_back(Action::Suspend),
            }
        }
        if self
            .waiting_spawns
            .iter()
            .any(|spawn| spawn.deadline <= now)
        {
            self.retry_spawns(now);
        }
    }

    fn handle_node_error(&mut self, number: usize, status: i32, message: &str, now: Instant) {
        let Some(node) = self.nodes.get(number) else {
            return;
        };
        let message = if message.is_empty() {
            String::new()
        } else {
            format!("{}: {message}", node.host)
        };
        match node.spawn {
            Some(id) if node.state != NodeState::Running => {
                self.handle_spawn_error(id, &message, now);
            }
            Some(id) if self.failures.is_replaced(Some(id)) => {}
            _ => self.end(status, &message, now),
        }
    }

    fn try_spawn(&mut self, spawn: WaitingSpawn, now: Instant) {
        if self.verdict.is_some() || self.interrupted.is_some() || self.nodes.is_empty() {
            return self.fail_spawn(spawn.id, "the job is ending");
        }
        match self.pool.place_spawn(&spawn.demand) {
            Ok(layout) => {
                let id = spawn.id;
                self.nodes
                    .enqueue(Some(id), &layout, self.pool.load(), &self.config.local_host);
                self.actions.push_back(Action::AdmitSpawn { id, layout });
            }
            Err(Unplaced::NotYet(_)) if now < spawn.deadline => self.waiting_spawns.push(spawn),
            Err(Unplaced::NotYet(error) | Unplaced::Never(error)) => {
                self.fail_spawn(spawn.id, &error.message);
            }
        }
    }

    fn retry_spawns(&mut self, now: Instant) {
        for spawn in std::mem::take(&mut self.waiting_spawns) {
            self.try_spawn(spawn, now);
        }
    }

    fn fail_spawn(&mut self, id: u64, reason: &str) {
        let reason = reason.into();
        self.actions.push_back(Action::FailSpawn { id, reason });
    }

    fn stop_spawn(&mut self, id: u64, now: Instant) {
        self.stop_nodes(|spawn| spawn == Some(id));
        self.timers
            .insert(TimerKind::AbandonSpawn(id), now + STOP_LIMIT);
        self.retry_spawns(now);
    }

    /// Stops the nodes of the namespaces that `is_chosen` accepts.
    fn stop_nodes(&mut self, is_chosen: impl Fn(Option<u64>) -> bool) {
        self.nodes.dequeue(&is_chosen, &mut self.pool);
        for (number, node) in self.nodes.iter().filter(|(_, node)| is_chosen(node.spawn)) {
            self.actions
                .push_back(Action::Command(number, NodeCommand::Stop));
            if node.state == NodeState::Connecting && self.config.kills_silent_agents {
                self.actions.push_back(Action::Disconnect(number));
            }
        }
    }

    /// Ends the job early. The first reason stands, since later ones follow from it.
    fn end(&mut self, status: i32, message: &str, now: Instant) {
        if self.verdict.is_some() {
            return;
        }
        self.verdict = Some(status);
        self.print_message(message);
        self.waiting_spawns.clear();
        self.stop_nodes(|_| true);
        let message = message.into();
        self.actions.push_back(Action::EndHub { status, message });
        self.timers.insert(TimerKind::Abandon, now + STOP_LIMIT);
    }

    fn disconnect_nodes(&mut self, is_chosen: impl Fn(Option<u64>) -> bool) {
        for (number, node) in self.nodes.iter() {
            if !node.is_local && is_chosen(node.spawn) {
                self.actions.push_back(Action::Disconnect(number));
            }
        }
    }

    fn enter_next_phase(&mut self) {
        match self.phase {
            Phase::Running => {
                // After an early end, some nodes may never have reached the hub.
                let limit = match self.verdict {
                    Some(_) => Duration::ZERO,
                    None => HUB_LIMIT,
                };
                self.actions.push_back(Action::FinishHub(limit));
                self.phase = Phase::FinishingHub;
            }
            Phase::FinishingHub => {
                let status = self.conclude();
                self.actions.push_back(Action::Flush);
                self.phase = Phase::Flushing { status };
            }
            Phase::Flushing { status } => {
                self.actions.push_back(Action::Exit(status));
                self.phase = Phase::Exited;
            }
            Phase::Exited => {}
        }
    }

    /// Gives the exit status, and names the failure behind it if nothing has yet.
    fn conclude(&mut self) -> i32 {
        if let Some(status) = self.verdict {
            return status::for_exit(status);
        }
        let Some(failure) = self.failures.first().cloned() else {
            return 0;
        };
        if self.interrupted.is_none() {
            self.print_message(&failure.message);
        }
        status::for_exit(failure.status)
    }

    /// The hub speaks up only for ranks that are waited for, and cannot know how far a host has come.
    fn name_slow_host(&mut self) {
        if self.verdict.is_none()
            && let Some(message) = self.nodes.describe_stall()
        {
            self.print_message(&message);
        }
    }

    fn show_progress(&mut self, now: Instant) {
        let line = self.nodes.describe_progress();
        let line = line.filter(|_| self.verdict.is_none());
        if line.is_some() {
            self.timers
                .insert(TimerKind::Progress, now + PROGRESS_INTERVAL);
        }
        self.actions.push_back(Action::Progress(line));
    }

    fn command_all(&mut self, command: &NodeCommand) {
        for (number, _) in self.nodes.iter() {
            self.actions
                .push_back(Action::Command(number, command.clone()));
        }
    }

    fn print_message(&mut self, message: &str) {
        if !message.is_empty() {
            self.actions
                .push_back(Action::Print(Stream::Error, prefixed(message).into()));
        }
    }
}
