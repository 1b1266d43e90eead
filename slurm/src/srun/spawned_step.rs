//! Our side inside the srun of a spawn, and what the two sruns say to each other.
//!
//! The new srun inherits a socket. It sends the layout that Slurm gave its step, gets the step's ticket
//! back, and has the step killed if the socket closes.

use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use rollcall::launch::slurm::ticket::Ticket;
use rollcall::process::spawn_thread;
use rollcall::{ErrorKind, Result};

use super::spawn_command::{SCRIPT_VARIABLE, SOCKET_VARIABLE};
use crate::api::{Component, Environment, Slurm, failed};

/// Sends a length, then that many bytes.
pub fn send_message(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&(bytes.len() as u64).to_ne_bytes())?;
    socket.write_all(bytes)
}

/// Receives what [`send_message`] sent.
pub fn receive_message(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut bytes = Vec::new();
    socket
        .take(u64::from_ne_bytes(length))
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The socket to the srun that spawned this one.
pub struct ParentSocket(UnixStream);

impl ParentSocket {
    /// `None` in an srun that a user started.
    pub fn inherited() -> Option<Self> {
        let number: i32 = std::env::var(SOCKET_VARIABLE).ok()?.parse().ok()?;
        if number <= libc::STDERR_FILENO {
            return None;
        }
        // SAFETY: the parent srun set the variable, and left this socket open for us alone.
        Some(Self(unsafe { UnixStream::from_raw_fd(number) }))
    }

    /// Has the parent's hub admit this step. Gives the ticket for its nodes.
    pub fn join(
        self,
        slurm: &'static Slurm,
        step: &Component,
        environment: &mut Environment,
    ) -> Result<Ticket> {
        let Self(socket) = self;
        // What a hook adds reaches the tasks whatever `--export` says.
        let script = std::env::var_os(SCRIPT_VARIABLE).unwrap_or_default();
        environment.insert(SCRIPT_VARIABLE, script.as_bytes())?;

        let layout =
            serde_json::to_vec(&step.layout).map_err(failed("cannot describe the step"))?;
        send_message(&socket, &layout)
            .map_err(failed("the srun that spawned this step is gone"))?;
        let ticket = receive_message(&socket)
            .map_err(|_| ErrorKind::Ended.because("the spawn was called off"))?;
        let id = step.id;
        spawn_thread("rollcall-parent", move || {
            // The parent sends nothing more, so this returns when the socket closes.
            let _ = receive_message(&socket);
            slurm.kill(&id, true);
        })?;
        Ticket::decode(&ticket)
    }
}
