//! Finds and kills all that a step's tasks have started.
//!
//! Without cgroups, Slurm finds a step's processes by their parents or their process group. If we
//! killed only a wrapper script, it would lose the program inside, which would run on.
//!
//! Processes are first stopped, and `/proc` is read again until it shows no new one, so that none can
//! fork or be orphaned unseen. Only the job user's processes get a signal.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};
use rollcall::process::ProcessEntry;

/// A job that keeps continuing its own processes must not hold us for ever.
const MAX_SCANS: usize = 50;

/// What is known of a step's processes.
pub struct ProcessTree {
    pub user: u32,
    /// The value of `PMIX_NAMESPACE` in its tasks.
    pub namespace: String,
    pub running_tasks: Vec<i32>,
    pub exited_tasks: Vec<i32>,
}

/// The processes of a step, after they have been stopped.
pub struct Stopped {
    tree: ProcessTree,
    targets: Vec<Target>,
}

impl ProcessTree {
    /// Stops the tasks, the orphans that are still in slurmstepd's session, and their descendants.
    pub fn stop(self) -> Stopped {
        // slurmd gives each slurmstepd a session of its own.
        let session = getsid(None).map(Pid::as_raw).ok();
        let targets = self.stop_from(|process| Some(process.session) == session);
        Stopped {
            tree: self,
            targets,
        }
    }

    /// Stops the tasks, the processes that `is_orphan` chooses, and their descendants.
    fn stop_from(&self, is_orphan: impl Fn(&ProcessEntry) -> bool) -> Vec<Target> {
        let mut seen = HashSet::new();
        let mut targets = Vec::new();
        for _ in 0..MAX_SCANS {
            let processes = ProcessEntry::all();
            let stepd = std::process::id() as i32;
            let stopped_before = targets.len();
            for process in members(&processes, stepd, &self.running_tasks, &is_orphan) {
                if seen.insert(process.pid)
                    && let Some(target) = Target::open(process, self.user)
                {
                    target.signal(Signal::SIGSTOP);
                    targets.push(target);
                }
            }
            if targets.len() == stopped_before {
                break;
            }
        }
        targets
    }

    /// Whether a process was started with the variables of one of our tasks.
    fn has_task_variables(&self, pid: i32) -> bool {
        if real_user(pid) != Some(self.user) {
            return false;
        }
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let value = |prefix: &str| {
            let mut variables = environment.split(|byte| *byte == 0);
            let value = variables.find_map(|variable| variable.strip_prefix(prefix.as_bytes()))?;
            str::from_utf8(value).ok()
        };
        let Some(task) = value("SLURM_TASK_PID=").and_then(|pid| pid.parse().ok()) else {
            return false;
        };
        let is_ours = self.running_tasks.contains(&task) || self.exited_tasks.contains(&task);
        is_ours && value("PMIX_NAMESPACE=") == Some(&self.namespace)
    }
}

impl Stopped {
    /// Kills them, and then the orphans that have left slurmstepd's session too.
    pub fn kill(self) {
        for target in self.targets {
            target.signal(Signal::SIGKILL);
        }
        // Only its variables show whose such an orphan is. They come last, because reading them
        // blocks on a process that is stuck in the kernel.
        let tree = self.tree;
        for target in tree.stop_from(|process| tree.has_task_variables(process.pid)) {
            target.signal(Signal::SIGKILL);
        }
    }
}

/// The tasks and chosen orphans among `processes`, with their descendants. The other children of
/// `stepd` are Slurm's helpers, such as a task epilog, and are left out with all that they started.
fn members<'a>(
    processes: &'a [ProcessEntry],
    stepd: i32,
    tasks: &[i32],
    is_orphan: impl Fn(&ProcessEntry) -> bool,
) -> Vec<&'a ProcessEntry> {
    let mut children = HashMap::<i32, Vec<&ProcessEntry>>::new();
    for process in processes {
        children.entry(process.parent).or_default().push(process);
    }
    // Each list of children is taken once, so a scan that raced with a reuse of pids cannot loop.
    let mut with_descendants = |mut found: Vec<&'a ProcessEntry>| {
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(children.remove(&process.pid).unwrap_or_default());
            next += 1;
        }
        found
    };
    let (tasks, helpers): (Vec<_>, Vec<_>) = processes
        .iter()
        .filter(|process| process.parent == stepd)
        .partition(|process| tasks.contains(&process.pid));
    let mut members = with_descendants(tasks);
    let helpers = with_descendants(helpers);

    let mut known: HashSet<_> = members
        .iter()
        .chain(&helpers)
        .map(|process| process.pid)
        .collect();
    known.insert(stepd);
    // slurmstepd's parent may be in its session, if it has yet to exit.
    let own_entry = processes.iter().find(|process| process.pid == stepd);
    known.extend(own_entry.map(|process| process.parent));
    let orphans = processes
        .iter()
        .filter(|process| !known.contains(&process.pid) && is_orphan(process));
    let mut orphans = with_descendants(orphans.collect());
    orphans.retain(|process| known.insert(process.pid));
    members.extend(orphans);
    members
}

/// A process of the job's user. Where the kernel has pidfds, a signal cannot reach another process
/// that has taken over its number.
struct Target {
    pid: i32,
    pidfd: Option<OwnedFd>,
}

impl Target {
    /// `None` if the process is gone, or is not the user's.
    fn open(process: &ProcessEntry, user: u32) -> Option<Self> {
        let pidfd = match open_pidfd(process.pid) {
            Ok(pidfd) => Some(pidfd),
            Err(Errno::ESRCH) => return None,
            Err(_) => None,
        };
        (real_user(process.pid)? == user).then_some(Self {
            pid: process.pid,
            pidfd,
        })
    }

    /// This fails only if the process is gone.
    fn signal(&self, signal: Signal) {
        let Some(pidfd) = &self.pidfd else {
            let _ = kill(Pid::from_raw(self.pid), signal);
            return;
        };
        let no_details = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the signal's details may be null.
        unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                pidfd.as_raw_fd(),
                signal as i32,
                no_details,
                0,
            )
        };
    }
}

/// A close-on-exec descriptor that stands for a process.
pub fn open_pidfd(pid: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes two numbers, and returns a new descriptor or an error.
    unsafe {
        let descriptor = Errno::result(libc::syscall(libc::SYS_pidfd_open, pid, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor as i32))
    }
}

fn real_user(pid: i32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let users = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    users.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_its_tasks_and_orphans_but_not_slurms_helpers() {
        const STEPD: i32 = 10;
        const SESSION: i32 = 9;
        let processes = [
            ("init", 1, 0, 1),
            ("slurmstepd", STEPD, 1, SESSION),
            ("task", 11, STEPD, SESSION),
            ("setsid", 12, 11, 12),
            ("child of setsid", 13, 12, 12),
            ("epilog", 14, STEPD, SESSION),
            ("child of epilog", 15, 14, SESSION),
            ("orphan", 16, 1, SESSION),
            ("child of orphan", 17, 16, 17),
            ("another job", 18, 1, 18),
        ]
        .map(|(name, pid, parent, session)| ProcessEntry {
            pid,
            parent,
            group: pid,
            session,
            name: name.into(),
        });
        let found = members(&processes, STEPD, &[11, 18], |process| {
            process.session == SESSION
        });
        let pids: Vec<_> = found.iter().map(|process| process.pid).collect();
        assert_eq!(pids, [11, 12, 13, 16, 17]);
    }

    #[test]
    fn another_users_process_gets_no_signal() {
        let this = ProcessEntry::read(std::process::id() as i32).unwrap();
        // SAFETY: `getuid` has no preconditions.
        let user = unsafe { libc::getuid() };
        assert!(Target::open(&this, user).is_some());
        assert!(Target::open(&this, user + 1).is_none());
    }
}
