//! The thread that gives the node each task's start and exit status.
//!
//! slurmstepd reaps the tasks, and often does so before we can look. We then ask it for the status,
//! over a connection that also keeps it answering until we have the last one.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rollcall::process::{catch_panic, exit_of_child, spawn_thread};
use rollcall::{Exit, Node, Rank, Result};

use super::reports::{Reports, TaskReport};
use super::tasks::Tasks;
use crate::api::{self, StepdConnection, StepdSocket, failed};

/// How long slurmstepd has to record the status of a task that is gone.
pub const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// How often it is asked meanwhile, in milliseconds.
const STATUS_INTERVAL: u8 = 2;
const EVENTS_PER_WAIT: usize = 256;
/// The token of the tasks' channel. A task's is its local id.
const REPORTS: u64 = u64::MAX;
const CANNOT_WATCH: &str = "cannot watch the tasks";

/// Starts the thread. It ends by itself, when every task's exit has been passed on.
pub fn start(
    node: Arc<Node>,
    tasks: Arc<Tasks>,
    reports: Reports,
    stepd: StepdSocket,
) -> Result<()> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed(CANNOT_WATCH))?;
    spawn_thread("rollcall-tasks", move || {
        let monitor = Monitor::new(&node, &tasks, epoll);
        if let Err(error) = catch_panic(|| monitor.run(reports, &stepd)) {
            api::log_error(&error.message);
        }
        tasks.set_statuses_pending(false);
    })?;
    Ok(())
}

struct Monitor<'a> {
    node: &'a Node,
    tasks: &'a Tasks,
    /// Unlike `poll`, it costs no more for each event when there are more tasks.
    epoll: Epoll,
    connection: Option<StepdConnection>,
    /// The local id and rank of the tasks that have sent no report.
    unreported: Vec<(u32, Rank)>,
    /// By local id.
    live: BTreeMap<u32, LiveTask>,
    gone: Vec<GoneTask>,
}

struct LiveTask {
    rank: Rank,
    local_id: u32,
    pid: i32,
    /// Present until the task has run its program.
    exec_pipe: Option<OwnedFd>,
    /// Becomes readable when it exits.
    exit_signal: OwnedFd,
}

/// A task whose status only slurmstepd knows.
struct GoneTask {
    rank: Rank,
    local_id: u32,
    deadline: Instant,
}

impl<'a> Monitor<'a> {
    fn new(node: &'a Node, tasks: &'a Tasks, epoll: Epoll) -> Self {
        Self {
            node,
            tasks,
            epoll,
            connection: None,
            unreported: (0..).zip(node.ranks().iter().copied().map(Rank)).collect(),
            live: BTreeMap::new(),
            gone: Vec::new(),
        }
    }

    fn run(mut self, mut reports: Reports, stepd: &StepdSocket) -> Result<()> {
        let Some(first) = reports.receive() else {
            return Ok(());
        };
        // Not earlier, since a task that is forked later would hold the connection until its `exec`.
        self.connection = stepd.connect().ok();
        self.tasks.set_statuses_pending(true);
        reports.acknowledge();
        self.handle_report(first)?;

        self.watch(&reports, REPORTS)?;
        let mut reports = Some(reports);
        let mut events = [EpollEvent::empty(); EVENTS_PER_WAIT];
        while reports.is_some() || !self.live.is_empty() || !self.gone.is_empty() {
            let timeout = (!self.gone.is_empty()).then_some(STATUS_INTERVAL);
            let count = match self.epoll.wait(&mut events, EpollTimeout::from(timeout)) {
                Err(Errno::EINTR) => 0,
                result => result.map_err(failed(CANNOT_WATCH))?,
            };
            for event in &events[..count] {
                match event.data() {
                    REPORTS => self.handle_channel(&mut reports)?,
                    local_id => self.handle_ready(local_id as u32)?,
                }
            }
            self.ask_for_statuses();
        }
        Ok(())
    }

    /// Asks for one event. Closing a descriptor would not end its events while a task has a copy.
    fn watch(&self, source: impl AsFd, token: u64) -> Result<()> {
        let mut event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, token);
        match self.epoll.add(&source, event) {
            Err(Errno::EEXIST) => self.epoll.modify(&source, &mut event),
            result => result,
        }
        .map_err(failed(CANNOT_WATCH))
    }

    /// Takes the next report, or closes the channel after the last.
    fn handle_channel(&mut self, channel: &mut Option<Reports>) -> Result<()> {
        let Some(mut reports) = channel.take() else {
            return Ok(());
        };
        let Some(report) = reports.receive() else {
            self.handle_last_report();
            return Ok(());
        };
        self.watch(channel.insert(reports), REPORTS)?;
        self.handle_report(report)
    }

    fn handle_report(&mut self, report: TaskReport) -> Result<()> {
        self.unreported.retain(|(_, rank)| *rank != report.rank);
        self.tasks.add(report.pid);
        let exit_signal = match report.pidfd {
            Some(pidfd) => pidfd,
            None => watch_without_pidfd(report.pid)?,
        };
        let task = LiveTask {
            rank: report.rank,
            local_id: report.local_id,
            pid: report.pid,
            exec_pipe: report.exec_pipe,
            exit_signal,
        };
        self.follow(task)
    }

    /// Waits for a task to run its program or, once it has, to exit.
    fn follow(&mut self, task: LiveTask) -> Result<()> {
        if task.exec_pipe.is_none() {
            self.pass_on_start(&task);
        }
        let source = task.exec_pipe.as_ref().unwrap_or(&task.exit_signal);
        self.watch(source, task.local_id.into())?;
        self.live.insert(task.local_id, task);
        Ok(())
    }

    /// The tasks that have not reported by now died before our hook.
    fn handle_last_report(&mut self) {
        for (local_id, rank) in std::mem::take(&mut self.unreported) {
            self.await_status(rank, local_id);
        }
    }

    /// A task has run its program, or has exited.
    fn handle_ready(&mut self, local_id: u32) -> Result<()> {
        let Some(mut task) = self.live.remove(&local_id) else {
            return Ok(());
        };
        if task.exec_pipe.take().is_some() {
            return self.follow(task);
        }
        self.tasks.mark_exited(task.pid);
        match exit_of_child(task.pid) {
            Some(Exit::Unknown) | None => self.await_status(task.rank, task.local_id),
            Some(exit) => self.pass_on_exit(task.rank, exit),
        }
        Ok(())
    }

    fn await_status(&mut self, rank: Rank, local_id: u32) {
        self.gone.push(GoneTask {
            rank,
            local_id,
            deadline: Instant::now() + STATUS_TIMEOUT,
        });
    }

    fn ask_for_statuses(&mut self) {
        if self.gone.is_empty() {
            return;
        }
        let exits = self.connection.as_ref().and_then(StepdConnection::exits);
        for task in std::mem::take(&mut self.gone) {
            let mut known = exits.iter().flatten();
            if let Some((_, exit)) = known.find(|(local_id, _)| *local_id == task.local_id) {
                self.pass_on_exit(task.rank, *exit);
            } else if exits.is_none() || Instant::now() >= task.deadline {
                self.pass_on_exit(task.rank, Exit::Unknown);
            } else {
                self.gone.push(task);
            }
        }
    }

    // These two fail only if the node has, which its own thread reports.

    fn pass_on_start(&self, task: &LiveTask) {
        let _ = self.node.rank_started(task.rank.0, Some(task.pid));
    }

    fn pass_on_exit(&self, rank: Rank, exit: Exit) {
        let _ = self.node.rank_exited(rank.0, exit);
    }
}

/// Stands in for a pidfd: a pipe that a sleeping thread closes when the child exits. Polling would
/// disturb the ranks, and delay the end of the step.
fn watch_without_pidfd(pid: i32) -> Result<OwnedFd> {
    let cannot_watch = failed("cannot watch a task");
    let (exit_signal, open_until_exit) =
        nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(cannot_watch)?;
    spawn_thread("rollcall-task", move || {
        let leave_for_slurm = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        while waitid(Id::Pid(Pid::from_raw(pid)), leave_for_slurm) == Err(Errno::EINTR) {}
        drop(open_until_exit);
    })?;
    Ok(exit_signal)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn without_a_pidfd_an_exit_is_seen_and_the_child_is_not_reaped() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let exit_signal = watch_without_pidfd(child.id() as i32).unwrap();
        let is_ready = |milliseconds: u16| {
            let source = PollFd::new(exit_signal.as_fd(), PollFlags::POLLIN);
            poll(&mut [source], milliseconds) == Ok(1)
        };
        assert!(!is_ready(0));
        child.kill().unwrap();
        assert!(is_ready(60_000));
        assert_eq!(
            exit_of_child(child.id() as i32),
            Some(Exit::Signal(libc::SIGKILL))
        );
        assert!(child.wait().is_ok());
    }
}
