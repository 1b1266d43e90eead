//! The processes of a node's ranks: how they are signalled and ended, and what becomes of those that they leave behind.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rollcall::Rank;
use rollcall::launch::agent::NodeReport;

use super::groups::{self, GroupProcess, ProcessGroup, ProcessRole};
use super::kill_switch::{KillSwitch, KillSwitches};

/// How long a process has between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(1);
/// How long filters have to drain when the ranks are stopped, before they get SIGTERM too.
const DRAIN_LIMIT: Duration = Duration::from_secs(3);
/// How long a process that holds a rank's output, and is no filter, may outlive the ranks.
pub const WRITER_LIMIT: Duration = Duration::from_secs(10);
/// No event says that a process which is not our child has exited, so we look: at first often, then less so.
const FIRST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// The steps by which ranks are ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StopStage {
    /// All but the filters have had SIGTERM.
    Terminated,
    /// All but the filters have had SIGKILL.
    Draining,
    FiltersTerminated,
    Killed,
}

/// The time after the last rank has exited, while its group still has members.
struct Lingering {
    since: Instant,
    next_look: Instant,
    interval: Duration,
    /// Members that had no role at the last look. They get a second one: a new filter may not have its pipe yet.
    suspects: BTreeSet<Pid>,
    has_named_filter: bool,
}

#[derive(Default)]
pub struct RunningRanks {
    running: BTreeMap<Rank, Pid>,
    /// The groups that may have members, by their id.
    groups: BTreeMap<Pid, ProcessGroup>,
    switches: KillSwitches,
    /// The step that was taken last, and when the first was.
    stopping: Option<(StopStage, Instant)>,
    lingering: Option<Lingering>,
    /// When a filter that is waited for is named.
    stall_notice: Duration,
    has_warned: bool,
    reports: Vec<NodeReport>,
}

impl RunningRanks {
    pub fn set_stall_notice(&mut self, stall_notice: Duration) {
        self.stall_notice = stall_notice;
    }

    pub fn handle_start(&mut self, pid: Pid, group: ProcessGroup, switch: KillSwitch) {
        self.running.insert(group.rank, pid);
        self.groups.insert(pid, group);
        self.switches.add(switch);
    }

    /// No more ranks will start.
    pub fn handle_all_started(&mut self) {
        self.switches.park();
    }

    pub fn handle_exit(&mut self, rank: Rank) {
        let Some(pid) = self.running.remove(&rank) else {
            return;
        };
        if killpg(pid, None).is_err() {
            self.groups.remove(&pid);
        } else if let Some(group) = self.groups.get_mut(&pid) {
            group.has_exited = true;
        }
    }

    pub fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether the ranks have exited, and nothing that they left is waited for.
    pub fn are_gone(&self) -> bool {
        self.running.is_empty() && self.groups.is_empty()
    }

    /// The reports that are due to the launcher.
    pub fn poll_reports(&mut self) -> Vec<NodeReport> {
        std::mem::take(&mut self.reports)
    }

    /// Signals the group of each rank that is running.
    pub fn signal(&self, signal: Signal) {
        for pid in self.running.values() {
            let _ = killpg(*pid, signal);
        }
    }

    /// Begins to end the ranks.
    pub fn stop(&mut self, now: Instant) {
        if self.stopping.is_none() {
            self.stopping = Some((StopStage::Terminated, now));
            self.signal_all_but_filters(&[Signal::SIGTERM, Signal::SIGCONT]);
        }
    }

    /// Kills everything at once.
    pub fn kill(&mut self) {
        self.kill_ranks();
        self.switches = KillSwitches::default();
        self.groups.clear();
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let next_look = match &self.lingering {
            _ if self.are_running() || self.groups.is_empty() => None,
            Some(lingering) => Some(lingering.next_look),
            None => Some(now),
        };
        self.next_stage_at().into_iter().chain(next_look).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.next_stage_at().is_some_and(|due| due <= now) {
            self.enter_next_stage();
        }
        if !self.are_running() {
            self.look_at_leftovers(now);
        }
    }

    fn next_stage_at(&self) -> Option<Instant> {
        match self.stopping? {
            (StopStage::Terminated, since) => Some(since + GRACE),
            (StopStage::Draining, since) => Some(since + DRAIN_LIMIT),
            (StopStage::FiltersTerminated, since) => Some(since + DRAIN_LIMIT + GRACE),
            (StopStage::Killed, _) => None,
        }
    }

    fn enter_next_stage(&mut self) {
        let Some((stage, since)) = self.stopping else {
            return;
        };
        let next = match stage {
            StopStage::Terminated => {
                self.kill_ranks();
                self.signal_all_but_filters(&[Signal::SIGKILL]);
                StopStage::Draining
            }
            StopStage::Draining => {
                let members = groups::members(&self.groups);
                let filters = with_role(&members, ProcessRole::Filter);
                self.signal_and_name(
                    &filters,
                    Signal::SIGTERM,
                    "was still reading a pipe",
                    DRAIN_LIMIT,
                );
                StopStage::FiltersTerminated
            }
            StopStage::FiltersTerminated | StopStage::Killed => {
                self.kill();
                StopStage::Killed
            }
        };
        self.stopping = Some((next, since));
    }

    /// By their own ids, since a rank may have moved to another group.
    fn kill_ranks(&self) {
        for pid in self.running.values() {
            let _ = kill(*pid, Signal::SIGKILL);
        }
    }

    fn signal_all_but_filters(&self, signals: &[Signal]) {
        let members = groups::members(&self.groups);
        let with_filters: BTreeSet<_> = with_role(&members, ProcessRole::Filter)
            .iter()
            .map(|filter| filter.group)
            .collect();
        // A signal to a whole group also reaches a process that is just being forked.
        let mut whole_groups: BTreeSet<_> = self.running.values().copied().collect();
        whole_groups.extend(members.iter().map(|member| member.group));
        for signal in signals {
            for group in whole_groups.difference(&with_filters) {
                let _ = killpg(*group, *signal);
            }
            for member in &members {
                let is_spared = member.role == ProcessRole::Filter && *signal != Signal::SIGCONT;
                if with_filters.contains(&member.group) && !is_spared {
                    let _ = kill(member.pid, *signal);
                }
            }
        }
    }

    /// Waits for filters, gives writers a while, and kills the rest, which may hold a filter's pipe open.
    fn look_at_leftovers(&mut self, now: Instant) {
        let members = groups::members(&self.groups);
        let mut lingering = self.lingering.take().unwrap_or(Lingering {
            since: now,
            next_look: now,
            interval: FIRST_INTERVAL,
            suspects: BTreeSet::new(),
            has_named_filter: false,
        });
        let suspects = std::mem::take(&mut lingering.suspects);
        for member in with_role(&members, ProcessRole::Other) {
            if suspects.contains(&member.pid) {
                let _ = kill(member.pid, Signal::SIGKILL);
            }
            lingering.suspects.insert(member.pid);
        }
        let waited = now - lingering.since;
        if waited >= WRITER_LIMIT {
            let writers = with_role(&members, ProcessRole::Writer);
            self.signal_and_name(
                &writers,
                Signal::SIGKILL,
                "still held its output",
                WRITER_LIMIT,
            );
        }
        if waited >= self.stall_notice
            && !lingering.has_named_filter
            && let Some(filters) = describe(&with_role(&members, ProcessRole::Filter))
        {
            lingering.has_named_filter = true;
            self.reports.push(NodeReport::WaitingForFilter(filters));
        }
        let live_groups: BTreeSet<_> = members.iter().map(|member| member.group).collect();
        self.groups.retain(|id, _| live_groups.contains(id));
        lingering.next_look = now + lingering.interval;
        lingering.interval = LONGEST_INTERVAL.min(lingering.interval * 2);
        self.lingering = Some(lingering);
    }

    fn signal_and_name(
        &mut self,
        members: &[&GroupProcess],
        signal: Signal,
        reason: &str,
        after: Duration,
    ) {
        for member in members {
            let _ = kill(member.pid, signal);
        }
        if let Some(names) = describe(members)
            && !self.has_warned
        {
            self.has_warned = true;
            self.reports.push(NodeReport::Warning(format!(
                "killed {names}, which {reason} {} s after the rank had ended",
                after.as_secs()
            )));
        }
    }
}

fn with_role(members: &[GroupProcess], role: ProcessRole) -> Vec<&GroupProcess> {
    members
        .iter()
        .filter(|member| member.role == role)
        .collect()
}

fn describe(members: &[&GroupProcess]) -> Option<String> {
    match members {
        [] => None,
        [only] => Some(only.to_string()),
        [first, others @ ..] => Some(format!("{first} and {} more", others.len())),
    }
}
