//! Ends a step for which no node could be made, after the user has been shown why.
//!
//! Only a task can reach the user, and only slurmstepd can safely call slurmctld, which it must do
//! before `fini`. So the first task prints the reason, and stays until a thread has had the step killed.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rollcall::process::spawn_thread;
use rollcall::{Error, Result};

use crate::api::{Slurm, StepId, Task, failed};

/// srun stops printing when its step is killed, so the message gets this head start.
const MESSAGE_DELAY: Duration = Duration::from_millis(300);
/// How long the task stays if slurmctld does not answer.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// What the tasks of a failed node need.
pub struct StartFailure {
    message: String,
    to_thread: UnixStream,
}

impl StartFailure {
    /// Starts the thread that will have the step killed, so that other nodes do not wait for this one.
    pub fn new(slurm: &'static Slurm, step: StepId, node: &str, error: &Error) -> Result<Self> {
        let (to_thread, mut to_task) =
            UnixStream::pair().map_err(failed("cannot open a socket"))?;
        to_thread
            .set_read_timeout(Some(KILL_TIMEOUT))
            .map_err(failed("cannot set a timeout"))?;
        spawn_thread("rollcall-failed", move || {
            to_task.read_exact(&mut [0])?;
            std::thread::sleep(MESSAGE_DELAY);
            slurm.kill(&step, true);
            to_task.write_all(&[0])
        })?;
        Ok(Self {
            message: format!("rollcall: cannot start the step on {node}: {error}\n"),
            to_thread,
        })
    }

    /// Runs in a forked task in place of its program.
    pub fn end_task(&self, task: Task) -> ! {
        if task.local_id() == 0 {
            // The task exits whether or not these work. Rust's own `stderr` would take a lock.
            let _ = nix::unistd::write(std::io::stderr(), self.message.as_bytes());
            let mut socket = &self.to_thread;
            if socket.write_all(&[0]).is_ok() {
                let _ = socket.read_exact(&mut [0]);
            }
        }
        exit_task()
    }
}

/// Ends a forked task in silence. If the hook returned an error, Slurm would add a message of its own.
pub fn exit_task() -> ! {
    // SAFETY: `_exit` is safe in a forked child.
    unsafe { libc::_exit(1) }
}
