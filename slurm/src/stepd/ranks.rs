//! Follows the tasks of a step, since Slurm tells an MPI plugin neither when one starts nor when it exits.
//!
//! Each task reports itself just before `exec`, with a pipe that closes on `exec` and a pidfd.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
};
use nix::unistd::Pid;
use rollcall::process::exit_of_child;
use rollcall::{Exit, Node, Result};

use crate::host::failed;

/// How often ranks are checked on a kernel without pidfds, in milliseconds.
const CHECK_INTERVAL: u8 = 100;

/// The tasks' end of the channel. It is a bare number, because the parent closes its copy early.
pub struct Reporter(RawFd);

/// slurmstepd's end.
pub struct Reports {
    socket: OwnedFd,
    tasks_end: Option<OwnedFd>,
}

/// Makes the channel, which the tasks inherit.
pub fn channel() -> Result<(Reporter, Reports)> {
    let open = || {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        // The kernel then names the sender, also from another pid namespace.
        socket::setsockopt(&ours, socket::sockopt::PassCred, &true)?;
        Ok::<_, Errno>((
            Reporter(theirs.as_raw_fd()),
            Reports {
                socket: ours,
                tasks_end: Some(theirs),
            },
        ))
    };
    open().map_err(failed(
        "cannot open a socket for the tasks (see slurmd's limit on open files)",
    ))
}

impl Reporter {
    /// Says that the calling process is about to become this rank.
    pub fn report(&self, rank: u32) -> Result<()> {
        let (started, until_exec) =
            nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(failed("cannot open a pipe"))?;
        // SAFETY: the call takes two numbers. Its result, a close-on-exec descriptor, is left to `exec`.
        let handle = unsafe { libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0) } as RawFd;
        let descriptors = [started.as_raw_fd(), handle];
        let rights = [ControlMessage::ScmRights(
            &descriptors[..if handle < 0 { 1 } else { 2 }],
        )];
        let _ = until_exec.into_raw_fd();
        let sent = socket::sendmsg::<()>(
            self.0,
            &[IoSlice::new(&rank.to_ne_bytes())],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        );
        sent.map(drop)
            .map_err(failed("cannot report the task to slurmstepd"))
    }
}

/// A task that has reported itself.
struct Process {
    rank: u32,
    pid: Pid,
    /// A pidfd, if the kernel has them.
    handle: Option<OwnedFd>,
}

impl Reports {
    /// The next task and its pipe; `None` when no task is left that could report.
    fn receive(&mut self) -> Option<(Process, Option<OwnedFd>)> {
        let (mut rank, mut control) = ([0; 4], nix::cmsg_space!([RawFd; 2], libc::ucred));
        let mut buffers = [IoSliceMut::new(&mut rank)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = socket::recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut buffers,
            Some(&mut control),
            flags,
        )
        .ok()?;
        let (mut pid, mut descriptors) = (None, Vec::new());
        for part in message.cmsgs().ok().filter(|_| message.bytes > 0)? {
            match part {
                ControlMessageOwned::ScmCredentials(sender) => {
                    pid = Some(Pid::from_raw(sender.pid()))
                }
                ControlMessageOwned::ScmRights(received) => descriptors = received,
                _ => {}
            }
        }
        // SAFETY: the kernel has just made these descriptors for us.
        let mut descriptors = descriptors
            .into_iter()
            .map(|number| unsafe { OwnedFd::from_raw_fd(number) });
        // slurmstepd forks all tasks before it lets any go on. From here, end of file means that
        // each has either reported or died.
        self.tasks_end = None;
        let pipe = descriptors.next();
        Some((
            Process {
                rank: u32::from_ne_bytes(rank),
                pid: pid?,
                handle: descriptors.next(),
            },
            pipe,
        ))
    }
}

impl Process {
    /// How it ended, if it has. slurmstepd must be left to reap it.
    fn exit(&self) -> Option<Exit> {
        exit_of_child(self.pid.as_raw())
    }

    fn kill(&self) {
        if let Some(handle) = &self.handle {
            // SAFETY: the descriptor is open, and the signal's details may be null.
            unsafe {
                libc::syscall(
                    libc::SYS_pidfd_send_signal,
                    handle.as_raw_fd(),
                    libc::SIGKILL,
                    0usize,
                    0,
                )
            };
        } else if self.exit().is_none() {
            // It is still our child, so the number is still its own.
            let _ = kill(self.pid, Signal::SIGKILL);
        }
    }
}

/// The ranks of this node that have started.
#[derive(Default)]
pub struct Ranks(Mutex<Started>);

#[derive(Default)]
struct Started {
    processes: Vec<Process>,
    killed: bool,
}

impl Ranks {
    fn lock(&self) -> MutexGuard<'_, Started> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Kills them, and any that start later.
    pub fn kill(&self) {
        let mut started = self.lock();
        started.killed = true;
        started.processes.iter().for_each(Process::kill);
    }

    /// Whether any is still running.
    pub fn any_alive(&self) -> bool {
        self.lock()
            .processes
            .iter()
            .any(|process| process.exit().is_none())
    }

    fn add(&self, process: Process, node: &Node) {
        let watch = process
            .handle
            .as_ref()
            .and_then(|handle| handle.try_clone().ok());
        let process = Process {
            handle: process.handle.filter(|_| watch.is_some()),
            ..process
        };
        let _ = node.rank_started(process.rank, Some(process.pid.as_raw()));
        let mut started = self.lock();
        if started.killed {
            process.kill();
        }
        started.processes.push(process);
    }

    /// Tells the node of each start, and of the exits that it cannot see by itself.
    pub fn follow(&self, reports: Reports, node: &Node) {
        let mut reports = Some(reports);
        let mut unreported = node.ranks().to_vec();
        let mut starting: Vec<(Process, OwnedFd)> = Vec::new();
        loop {
            let unwatched = self.check_unwatched(|rank, exit| drop(node.rank_exited(rank, exit)));
            if reports.is_none() && starting.is_empty() && !unwatched {
                return;
            }
            let sources = starting
                .iter()
                .map(|(_, pipe)| pipe)
                .chain(reports.as_ref().map(|reports| &reports.socket));
            let mut sources: Vec<_> = sources
                .map(|source| PollFd::new(source.as_fd(), PollFlags::POLLIN))
                .collect();
            let _ = poll(
                &mut sources,
                PollTimeout::from(unwatched.then_some(CHECK_INTERVAL)),
            );
            let mut ready = sources
                .iter()
                .map(|source| source.any() == Some(true))
                .collect::<Vec<_>>()
                .into_iter();

            for (process, _) in starting.extract_if(.., |_| ready.next() == Some(true)) {
                self.add(process, node);
            }
            if ready.next() != Some(true) {
                continue;
            }
            match reports.as_mut().and_then(Reports::receive) {
                Some((process, pipe)) => {
                    unreported.retain(|rank| *rank != process.rank);
                    match pipe {
                        Some(pipe) => starting.push((process, pipe)),
                        None => self.add(process, node),
                    }
                }
                None => {
                    reports = None;
                    unreported
                        .drain(..)
                        .for_each(|rank| drop(node.rank_exited(rank, Exit::Unknown)));
                }
            }
        }
    }

    /// Reports and forgets the ranks without a pidfd that have exited. True if any such rank still runs.
    fn check_unwatched(&self, mut exited: impl FnMut(u32, Exit)) -> bool {
        let processes = &mut self.lock().processes;
        processes.retain(|process| {
            let exit = process.handle.is_none().then(|| process.exit()).flatten();
            exit.map(|exit| exited(process.rank, exit)).is_none()
        });
        processes.iter().any(|process| process.handle.is_none())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    fn a_task_reports_its_rank_and_the_kernel_its_pid() {
        let (reporter, mut reports) = channel().unwrap();
        reporter.report(5).unwrap();
        let (process, pipe) = reports.receive().unwrap();
        assert_eq!(
            (process.rank, process.pid, pipe.is_some()),
            (5, Pid::this(), true)
        );
        assert!(reports.receive().is_none());
    }

    #[test]
    fn without_a_pidfd_a_rank_is_still_killed_and_seen_to_exit_but_not_reaped() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let (ranks, pid) = (Ranks::default(), Pid::from_raw(child.id() as i32));
        ranks.lock().processes.push(Process {
            rank: 3,
            pid,
            handle: None,
        });
        assert!(ranks.any_alive() && ranks.check_unwatched(|_, _| panic!("it runs")));
        ranks.kill();
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        let mut exits = Vec::new();
        assert!(!ranks.check_unwatched(|rank, exit| exits.push((rank, exit))));
        assert_eq!(exits, [(3, Exit::Signal(libc::SIGKILL))]);
        assert!(child.wait().is_ok());
    }
}
