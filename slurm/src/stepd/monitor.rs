//! The thread that gives the node each task's start and exit status.
//!
//! slurmstepd reaps the tasks, and often does so before we can look. We then ask it for the status,
//! over a connection that also keeps it answering until we have the last one.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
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

/// Starts the thread. It ends by itself, when every task's exit has been passed on.
pub fn start(
    node: Arc<Node>,
    tasks: Arc<Tasks>,
    reports: Reports,
    stepd: StepdSocket,
) -> Result<()> {
    spawn_thread("rollcall-tasks", move || {
        if let Err(error) = catch_panic(|| Monitor::new(&node, &tasks).run(reports, &stepd)) {
            api::log_error(&error.message);
        }
        tasks.set_statuses_pending(false);
    })?;
    Ok(())
}

struct Monitor<'a> {
    node: &'a Node,
    tasks: &'a Tasks,
    connection: Option<StepdConnection>,
    /// The local id and rank of the tasks that have sent no report.
    unreported: Vec<(u32, Rank)>,
    live: Vec<LiveTask>,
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
    fn new(node: &'a Node, tasks: &'a Tasks) -> Self {
        Self {
            node,
            tasks,
            connection: None,
            unreported: (0..).zip(node.ranks().iter().copied().map(Rank)).collect(),
            live: Vec::new(),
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

        let mut reports = Some(reports);
        while reports.is_some() || !self.live.is_empty() || !self.gone.is_empty() {
            let (ready_tasks, has_report) = self.wait(reports.as_ref())?;
            // Backwards, because a task that has exited leaves the list.
            for index in ready_tasks.into_iter().rev() {
                self.handle_ready(index);
            }
            if has_report {
                match reports.as_mut().and_then(Reports::receive) {
                    Some(report) => self.handle_report(report)?,
                    None => {
                        reports = None;
                        self.handle_last_report();
                    }
                }
            }
            self.ask_for_statuses();
        }
        Ok(())
    }

    /// Returns the indices of the live tasks that have news, and whether the channel has.
    fn wait(&self, reports: Option<&Reports>) -> Result<(Vec<usize>, bool)> {
        let mut sources = Vec::new();
        for task in &self.live {
            let source = task.exec_pipe.as_ref().unwrap_or(&task.exit_signal);
            sources.push(PollFd::new(source.as_fd(), PollFlags::POLLIN));
        }
        if let Some(reports) = reports {
            sources.push(PollFd::new(reports.as_fd(), PollFlags::POLLIN));
        }
        let timeout = (!self.gone.is_empty()).then_some(STATUS_INTERVAL);
        match poll(&mut sources, PollTimeout::from(timeout)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(failed("cannot watch the tasks")(error)),
        }
        let is_ready = |index: &usize| sources.get(*index).and_then(PollFd::any) == Some(true);
        let ready_tasks = (0..self.live.len()).filter(is_ready).collect();
        Ok((ready_tasks, is_ready(&self.live.len())))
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
        if task.exec_pipe.is_none() {
            self.pass_on_start(&task);
        }
        self.live.push(task);
        Ok(())
    }

    /// The tasks that have not reported by now died before our hook.
    fn handle_last_report(&mut self) {
        for (local_id, rank) in std::mem::take(&mut self.unreported) {
            self.await_status(rank, local_id);
        }
    }

    /// A task has run its program, or has exited.
    fn handle_ready(&mut self, index: usize) {
        if self.live[index].exec_pipe.take().is_some() {
            return self.pass_on_start(&self.live[index]);
        }
        let task = self.live.swap_remove(index);
        self.tasks.mark_exited(task.pid);
        match exit_of_child(task.pid) {
            Some(Exit::Unknown) | None => self.await_status(task.rank, task.local_id),
            Some(exit) => self.pass_on_exit(task.rank, exit),
        }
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
