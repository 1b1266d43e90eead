//! What a launcher needs to know of its ranks' processes, and how it starts a thread in another's.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::job::Exit;
pub use crate::transport::system::{catch_panic, spawn as spawn_thread};

/// The CPUs that a process may run on, ascending. 0 is this thread.
pub fn affinity(pid: i32) -> Option<Vec<u32>> {
    let set = sched_getaffinity(Pid::from_raw(pid)).ok()?;
    Some(
        (0..CpuSet::count())
            .filter(|cpu| set.is_set(*cpu) == Ok(true))
            .map(|cpu| cpu as u32)
            .collect(),
    )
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

/// The same for a process that has ended. Once the host has reaped it, only Linux 6.15 and later remember.
pub(super) fn exit_of(pidfd: &OwnedFd) -> Exit {
    peek(Id::PIDFd(pidfd.as_fd()))
        .unwrap_or_else(|_| remembered(pidfd))
        .unwrap_or(Exit::Unknown)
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

fn remembered(pidfd: &OwnedFd) -> Option<Exit> {
    // SAFETY: all zeroes is a valid `pidfd_info`, and the request's number holds its size.
    let (result, info) = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = libc::PIDFD_INFO_EXIT.into();
        (
            libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info),
            info,
        )
    };
    let is_known = result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0;
    Exit::from_wait_status(info.exit_code).filter(|_| is_known)
}
