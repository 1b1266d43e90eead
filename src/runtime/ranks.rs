//! What the kernel can say about a rank's process.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::job::Exit;

/// The CPUs that a process may run on, ascending. 0 is this thread.
pub fn affinity(pid: i32) -> Option<Vec<u32>> {
    let set = sched_getaffinity(Pid::from_raw(pid)).ok()?;
    Some((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).map(|cpu| cpu as u32).collect())
}

/// How a process ended, without reaping it. Once the host has, only Linux 6.15 and later remember.
pub fn exit_of(pidfd: &OwnedFd) -> Exit {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
    match waitid(Id::PIDFd(pidfd.as_fd()), flags).ok().or_else(|| remembered(pidfd)) {
        Some(WaitStatus::Exited(_, code)) => Exit::Code(code),
        Some(WaitStatus::Signaled(_, signal, _)) => Exit::Signal(signal as i32),
        _ => Exit::Unknown,
    }
}

fn remembered(pidfd: &OwnedFd) -> Option<WaitStatus> {
    // SAFETY: all zeroes is a valid `pidfd_info`, and the request's number holds its size.
    let (result, info) = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = libc::PIDFD_INFO_EXIT.into();
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info), info)
    };
    let is_known = result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0;
    WaitStatus::from_raw(Pid::from_raw(0), info.exit_code).ok().filter(|_| is_known)
}
