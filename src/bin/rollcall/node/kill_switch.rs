//! Killing the ranks' process groups, even when we are killed and can run no code.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::{Pid, pipe2};

use super::process::USER_FILE_LIMITS;

/// Descriptors that are parked in one message.
const BATCH: usize = 32;

/// Descriptors that this process has parked.
static PARKED: AtomicUsize = AtomicUsize::new(0);

/// Kills a process group when it is closed.
///
/// It is a pipe of which we hold both ends. Each is told to raise SIGKILL in the group, in place of SIGIO,
/// when the other closes. That reaches the children of wrapper scripts, and costs no watchdog process.
pub struct KillSwitch([OwnedFd; 2]);

impl KillSwitch {
    pub fn new(group: Pid) -> nix::Result<Self> {
        /// Linux's number, which the libc crate leaves out.
        const F_SETSIG: i32 = 10;
        let ends: [OwnedFd; 2] = pipe2(OFlag::O_CLOEXEC)?.into();
        for end in &ends {
            for (command, value) in [
                (libc::F_SETOWN, -group.as_raw()),
                (F_SETSIG, libc::SIGKILL),
                (libc::F_SETFL, libc::O_ASYNC),
            ] {
                // SAFETY: the descriptor is ours, and each of these commands takes one integer.
                Errno::result(unsafe { libc::fcntl(end.as_raw_fd(), command, value) })?;
            }
        }
        Ok(Self(ends))
    }
}

/// The switches of one node. Dropping this closes them all.
///
/// The switches are parked: sent into a socket that nobody reads. There they stay open until it closes, and take no
/// place in our table of descriptors. Those that cannot be parked are simply held.
#[derive(Default)]
pub struct KillSwitches {
    held: Vec<OwnedFd>,
    socket: Option<(UnixStream, UnixStream)>,
    parked: usize,
}

impl KillSwitches {
    pub fn add(&mut self, switch: KillSwitch) {
        self.held.extend(switch.0);
        if self.held.len().is_multiple_of(BATCH) {
            self.park();
        }
    }

    /// Parks the latest switches, unless the socket would take as many descriptors as they do.
    pub fn park(&mut self) {
        let count = self.held.len().min(BATCH);
        if count <= 2 {
            return;
        }
        // A process cannot pass descriptors while its user has more in flight than the process may open. Ranks pass
        // some, for shared memory and GPUs, so half of their limit is left to them.
        let quota = USER_FILE_LIMITS.map_or(0, |(soft, _)| soft as usize / 2);
        let first = self.held.len() - count;
        if PARKED.fetch_add(count, Ordering::Relaxed) + count <= quota && self.send(first).is_ok() {
            self.held.truncate(first);
            self.parked += count;
        } else {
            PARKED.fetch_sub(count, Ordering::Relaxed);
        }
    }

    fn send(&mut self, first: usize) -> std::io::Result<()> {
        let (sender, _) = match &mut self.socket {
            Some(socket) => socket,
            empty => empty.insert(UnixStream::pair()?),
        };
        let descriptors: Vec<_> = self.held[first..].iter().map(AsRawFd::as_raw_fd).collect();
        sendmsg::<()>(
            sender.as_raw_fd(),
            &[IoSlice::new(&[0])],
            &[ControlMessage::ScmRights(&descriptors)],
            MsgFlags::MSG_DONTWAIT,
            None,
        )?;
        Ok(())
    }
}

impl Drop for KillSwitches {
    fn drop(&mut self) {
        PARKED.fetch_sub(self.parked, Ordering::Relaxed);
    }
}
