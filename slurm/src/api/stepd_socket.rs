//! Questions to the slurmstepd that we run in, over its own socket. The answers come from nothing that
//! the user controls.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::time::Duration;

use rollcall::{ErrorKind, Exit, Result};

use super::{Slurm, StepId, failed, function};

/// slurmstepd answers from a thread that does nothing else.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

type Connect = unsafe extern "C" fn(*const c_char, *const c_char, *const c_void, *mut u16) -> c_int;
type GetUid = unsafe extern "C" fn(c_int, u16) -> libc::uid_t;
type GetTasks = unsafe extern "C" fn(c_int, u16, *mut *mut TaskRecord, *mut u32) -> c_int;

/// `slurmstepd_task_info_t`, which is the same in every release that we know.
#[repr(C)]
struct TaskRecord {
    /// As `waitpid` gives it, and -1 until then.
    status: c_int,
    exited: u8,
    _rank: u32,
    local_id: c_int,
    _pid: libc::pid_t,
}

/// Where slurmstepd listens, and whose step it serves.
pub struct StepdSocket {
    slurm: &'static Slurm,
    path: PathBuf,
    protocol: u16,
    /// The uid that the step's tasks run as.
    pub user: u32,
}

impl StepdSocket {
    /// Finds the socket of a step on this node.
    pub fn find(slurm: &'static Slurm, node: &str, step: &StepId) -> Result<Self> {
        let cannot_ask = "cannot ask slurmstepd whose step this is";
        let node = CString::new(node).map_err(failed(cannot_ask))?;
        let mut protocol = 0;
        // SAFETY: the signatures are those of every release, the id has this release's shape, and the
        // descriptor that comes back is ours.
        let (socket, user) = unsafe {
            let connect: Connect = function(c"slurm_stepd_connect")?;
            let get_uid: GetUid = function(c"slurm_stepd_get_uid")?;
            let socket = connect(null(), node.as_ptr(), step.as_pointer(), &mut protocol);
            if socket < 0 {
                return Err(failed(cannot_ask)(io::Error::last_os_error()));
            }
            (UnixStream::from_raw_fd(socket), get_uid(socket, protocol))
        };
        if user == libc::uid_t::MAX {
            return Err(ErrorKind::System.because("slurmstepd did not say whose step this is"));
        }
        let address = socket.peer_addr().map_err(failed(cannot_ask))?;
        Ok(Self {
            slurm,
            path: address
                .as_pathname()
                .map(Path::to_owned)
                .unwrap_or_default(),
            protocol,
            user,
        })
    }

    /// `SlurmdSpoolDir`.
    pub fn spool_directory(&self) -> Option<&Path> {
        self.path.parent()
    }

    /// Opens a connection. slurmstepd waits up to 5 s for it to close before it stops answering.
    ///
    /// The connection has root's rights, so no task may inherit it. Slurm's own `stepd_connect` would
    /// leave it open across `exec`, so we make the socket and exchange the versions ourselves.
    pub fn connect(&self) -> io::Result<StepdConnection> {
        let mut socket = UnixStream::connect(&self.path)?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let version = c_int::from(self.protocol).to_ne_bytes();
        socket.write_all(&version)?;
        let mut answer = [0; size_of::<c_int>()];
        socket.read_exact(&mut answer)?;
        if answer != version {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        // Slurm's functions retry a read that times out, so a timeout would gain nothing there.
        socket.set_read_timeout(None)?;
        Ok(StepdConnection {
            slurm: self.slurm,
            socket,
            protocol: self.protocol,
        })
    }
}

/// An open connection to slurmstepd.
pub struct StepdConnection {
    slurm: &'static Slurm,
    socket: UnixStream,
    protocol: u16,
}

impl StepdConnection {
    /// The local id and the exit of each task whose status slurmstepd has recorded, which it does just
    /// after it has reaped the task. `None` if it does not answer.
    pub fn exits(&self) -> Option<Vec<(u32, Exit)>> {
        let mut records = null_mut();
        let mut count = 0;
        let mut exits = Vec::new();
        // SAFETY: the signature is that of every release. It gives an array of `count` records from
        // Slurm's allocator, which is ours to free.
        unsafe {
            let get_tasks: GetTasks = function(c"stepd_task_info").ok()?;
            let result = get_tasks(
                self.socket.as_raw_fd(),
                self.protocol,
                &mut records,
                &mut count,
            );
            if result != 0 || records.is_null() {
                return None;
            }
            for record in std::slice::from_raw_parts(records, count as usize) {
                if record.exited != 0
                    && let Some(exit) = Exit::from_wait_status(record.status)
                {
                    exits.push((record.local_id as u32, exit));
                }
            }
            (self.slurm.free)((&raw mut records).cast());
        }
        Some(exits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_record_has_slurms_shape_and_no_status_at_first() {
        assert_eq!(size_of::<TaskRecord>(), 20);
        assert_eq!(std::mem::offset_of!(TaskRecord, local_id), 12);
        assert_eq!(Exit::from_wait_status(-1), None);
    }
}
