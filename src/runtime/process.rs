//! What a launcher needs to know of its ranks' processes, and how it starts a thread in another's.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::job::Exit;
pub use crate::transport::system::{catch_panic, spawn as spawn_thread};

/// The CPUs that a process may run on, ascending. 0 is this thread.
pub fn affinity(pid: i32) -> Option<Vec<u32>> {
    let set = sched_getaffinity(Pid::from_raw(pid)).ok()?;
    Some(cpu_numbers(&set))
}

/// The CPUs in a set, ascending.
pub fn cpu_numbers(set: &CpuSet) -> Vec<u32> {
    (0..CpuSet::count())
        .filter(|cpu| set.is_set(*cpu) == Ok(true))
        .map(|cpu| cpu as u32)
        .collect()
}

/// A live process of this machine, as `/proc` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessEntry {
    /// Its id.
    pub pid: i32,
    /// Its parent's.
    pub parent: i32,
    /// Its process group.
    pub group: i32,
    /// Its session.
    pub session: i32,
    /// The start of its program's name, which the process itself may have chosen.
    pub name: String,
}

impl ProcessEntry {
    /// `None` if it has exited.
    pub fn read(pid: i32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name is in brackets, and may itself hold brackets and spaces.
        let (_, rest) = stat.split_once('(')?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let mut fields = rest.split(' ');
        if matches!(fields.next()?, "Z" | "X") {
            return None;
        }
        Some(Self {
            pid,
            parent: fields.next()?.parse().ok()?,
            group: fields.next()?.parse().ok()?,
            session: fields.next()?.parse().ok()?,
            name: name.into(),
        })
    }

    /// Every live process. This reads a file for each, so keep it off the usual path of a job.
    pub fn all() -> Vec<Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
            .collect()
    }
}

/// How a child ended, if it has. It is left for the host to reap.
pub fn exit_of_child(pid: i32) -> Option<Exit> {
    peek(Id::Pid(Pid::from_raw(pid))).unwrap_or(Some(Exit::Unknown))
}

fn peek(id: Id<'_>) -> nix::Result<Option<Exit>> {
    Ok(
        match waitid(
            id,
            WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG,
        )? {
            WaitStatus::Exited(_, code) => Some(Exit::Code(code)),
            WaitStatus::Signaled(_, signal, _) => Some(Exit::Signal(signal as i32)),
            _ => None,
        },
    )
}
