//! The launcher's standard output and error, shared by all ranks one write at a time.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

/// One of a process's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Output,
    Error,
}

/// One lock for both streams, which are often one pipe. It holds whether a progress line is showing.
static CONSOLE: Mutex<bool> = Mutex::new(false);
const ERASE_LINE: &[u8] = b"\r\x1b[K";

fn lock() -> MutexGuard<'static, bool> {
    CONSOLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes the pieces with nothing between them.
pub fn write(stream: Stream, pieces: &[&[u8]]) -> io::Result<()> {
    let mut showing_progress = lock();
    if std::mem::take(&mut *showing_progress) {
        write_all(io::stderr().as_fd(), &[ERASE_LINE])?;
    }
    match stream {
        Stream::Output => write_all(io::stdout().as_fd(), pieces),
        Stream::Error => write_all(io::stderr().as_fd(), pieces),
    }
}

/// Prints one message of our own.
pub fn say(message: &str) {
    let _ = write(Stream::Error, &[b"rollcall: ", message.as_bytes(), b"\n"]);
}

/// Shows a line on the terminal until anything else is written.
pub fn show_progress(line: &str) {
    if let Ok(mut showing_progress) = CONSOLE.try_lock() {
        *showing_progress = write_all(io::stderr().as_fd(), &[ERASE_LINE, line.as_bytes()]).is_ok();
    }
}

/// A write that is under way has erased it already.
pub fn erase_progress() {
    if CONSOLE
        .try_lock()
        .is_ok_and(|mut showing_progress| std::mem::take(&mut *showing_progress))
    {
        let _ = write_all(io::stderr().as_fd(), &[ERASE_LINE]);
    }
}

/// Whether a write is waiting for its reader.
pub fn is_busy() -> bool {
    CONSOLE.try_lock().is_err()
}

/// Also waits on a descriptor that another process made non-blocking, as ssh does to those it shares.
pub fn write_all(descriptor: BorrowedFd, pieces: &[&[u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = pieces
        .iter()
        .filter(|piece| !piece.is_empty())
        .map(|piece| IoSlice::new(piece))
        .collect();
    enlarge_pipe(descriptor, pieces.iter().map(|piece| piece.len()).sum());
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match nix::sys::uio::writev(descriptor, rest) {
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(
                    &mut [PollFd::new(descriptor, PollFlags::POLLOUT)],
                    PollTimeout::NONE,
                );
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Gives a pipe more room if `bytes` at once nearly fill it, so that its ends wake each other less often.
/// A user's pipes share one quota, so the others keep their size.
pub fn enlarge_pipe(descriptor: BorrowedFd, bytes: usize) {
    const USUAL: usize = 64 << 10;
    const LARGE: i32 = 1 << 20;
    if bytes >= USUAL / 2
        && fcntl(descriptor, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < LARGE)
    {
        let _ = fcntl(descriptor, FcntlArg::F_SETPIPE_SZ(LARGE));
    }
}

/// The status and message of a job whose output cannot be written. A closed pipe is silent, as under `head`.
pub fn explain(error: &io::Error) -> (i32, String) {
    match error.kind() {
        io::ErrorKind::BrokenPipe => (128 + libc::SIGPIPE, String::new()),
        _ => (1, format!("cannot write the job's output: {error}")),
    }
}
