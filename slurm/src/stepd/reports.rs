//! How a task makes itself known, since Slurm does not say when one starts or exits.
//!
//! Each task sends a report just before `exec`, with a pipe that closes on `exec` and a pidfd.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
};
use rollcall::{Rank, Result};

use super::process_tree::open_pidfd;
use crate::api::failed;

/// How long the first task waits for [`Reports::acknowledge`], in milliseconds.
const ACKNOWLEDGE_TIMEOUT: u16 = 2000;

/// The tasks' end of the channel. It is a bare number, because slurmstepd closes its copy early.
pub struct Reporter(RawFd);

/// slurmstepd's end.
pub struct Reports {
    socket: OwnedFd,
    tasks_end: Option<OwnedFd>,
}

/// A task that is about to run its program.
pub struct TaskReport {
    pub rank: Rank,
    pub local_id: u32,
    pub pid: i32,
    /// Closes when it has. Missing only if slurmstepd is out of descriptors.
    pub exec_pipe: Option<OwnedFd>,
    /// Linux has had these since 5.3.
    pub pidfd: Option<OwnedFd>,
}

/// Makes the channel, which the tasks inherit.
pub fn channel() -> Result<(Reporter, Reports)> {
    let cannot_open = "cannot open a socket for the tasks (see slurmd's limit on open files)";
    let flags = SockFlag::SOCK_CLOEXEC;
    let (ours, theirs) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)
        .map_err(failed(cannot_open))?;
    // The kernel then names the sender, also from another pid namespace.
    socket::setsockopt(&ours, socket::sockopt::PassCred, &true).map_err(failed(cannot_open))?;
    let reporter = Reporter(theirs.as_raw_fd());
    let reports = Reports {
        socket: ours,
        tasks_end: Some(theirs),
    };
    Ok((reporter, reports))
}

impl Reporter {
    /// Says that the calling process is about to become this rank.
    pub fn report(&self, rank: Rank, local_id: u32) -> Result<()> {
        let (exec_pipe, open_until_exec) =
            nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(failed("cannot open a pipe"))?;
        let _closed_by_exec = open_until_exec.into_raw_fd();
        let pidfd = open_pidfd(std::process::id() as i32).ok();
        let mut descriptors = vec![exec_pipe.as_raw_fd()];
        descriptors.extend(pidfd.as_ref().map(AsRawFd::as_raw_fd));
        let numbers = [rank.0.to_ne_bytes(), local_id.to_ne_bytes()];
        socket::sendmsg::<()>(
            self.0,
            &[IoSlice::new(numbers.as_flattened())],
            &[ControlMessage::ScmRights(&descriptors)],
            MsgFlags::MSG_NOSIGNAL,
            None,
        )
        .map_err(failed("cannot report the task to slurmstepd"))?;
        if local_id == 0 {
            self.wait_for_acknowledgement();
        }
        Ok(())
    }

    /// While one task waits, slurmstepd cannot end before the monitor has connected to it.
    fn wait_for_acknowledgement(&self) {
        // SAFETY: a forked task holds this descriptor until `exec`.
        let socket = unsafe { BorrowedFd::borrow_raw(self.0) };
        if poll(
            &mut [PollFd::new(socket, PollFlags::POLLIN)],
            ACKNOWLEDGE_TIMEOUT,
        ) == Ok(1)
        {
            // It has no content.
            let _ = socket::recv(self.0, &mut [0], MsgFlags::MSG_DONTWAIT);
        }
    }
}

impl Reports {
    /// The next report; `None` when no task is left that could send one.
    pub fn receive(&mut self) -> Option<TaskReport> {
        loop {
            match self.try_receive() {
                // A reset only means that a task died before it read the acknowledgement.
                Err(Errno::EINTR | Errno::ECONNRESET) => {}
                Err(_) => return None,
                Ok(report) => return report,
            }
        }
    }

    fn try_receive(&mut self) -> nix::Result<Option<TaskReport>> {
        let mut rank = [0; 4];
        let mut local_id = [0; 4];
        let mut buffers = [IoSliceMut::new(&mut rank), IoSliceMut::new(&mut local_id)];
        let mut control = nix::cmsg_space!([RawFd; 2], libc::ucred);
        let message = socket::recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut buffers,
            Some(&mut control),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )?;
        if message.bytes == 0 {
            return Ok(None);
        }
        let mut pid = None;
        let mut descriptors = Vec::new();
        for item in message.cmsgs()? {
            match item {
                ControlMessageOwned::ScmCredentials(sender) => pid = Some(sender.pid()),
                ControlMessageOwned::ScmRights(received) => descriptors = received,
                _ => {}
            }
        }
        // SAFETY: the kernel has just made these descriptors for us.
        let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
        let mut descriptors = descriptors.into_iter().map(own);
        Ok(Some(TaskReport {
            rank: Rank(u32::from_ne_bytes(rank)),
            local_id: u32::from_ne_bytes(local_id),
            pid: pid.ok_or(Errno::EBADMSG)?,
            exec_pipe: descriptors.next(),
            pidfd: descriptors.next(),
        }))
    }

    /// Lets the first task go on. Call it after the first report: slurmstepd forks all tasks before it
    /// lets any run, so from then on the end of the channel means that each has reported or died.
    pub fn acknowledge(&mut self) {
        // If this fails, the task goes on when its wait times out.
        let _ = socket::send(self.socket.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
        self.tasks_end = None;
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_reports_its_rank_and_the_kernel_its_pid() {
        let (reporter, mut reports) = channel().unwrap();
        reporter.report(Rank(5), 1).unwrap();
        reporter.report(Rank(6), 2).unwrap();
        let report = reports.receive().unwrap();
        assert_eq!((report.rank, report.local_id), (Rank(5), 1));
        assert_eq!(report.pid as u32, std::process::id());
        assert!(report.exec_pipe.is_some());
        // Nobody reads the acknowledgement, and the second report must survive that.
        reports.acknowledge();
        assert_eq!(reports.receive().unwrap().rank, Rank(6));
        assert!(reports.receive().is_none());
    }
}
