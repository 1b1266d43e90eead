//! The launcher's standard output and error, shared by all ranks one write at a time.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::PanicHookInfo;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
pub use rollcall::launch::agent::Stream;
use rollcall::launch::supervisor::prefixed;
use rollcall::support::one_line;

struct Console {
    shows_progress: bool,
    last_write: Option<Instant>,
}

/// One lock for both streams, which are often one pipe.
static CONSOLE: Mutex<Console> = Mutex::new(Console {
    shows_progress: false,
    last_write: None,
});
const ERASE_LINE: &[u8] = b"\r\x1b[K";

fn lock() -> MutexGuard<'static, Console> {
    CONSOLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes the pieces with nothing between them.
pub fn write(stream: Stream, pieces: &[&[u8]]) -> io::Result<()> {
    let mut console = lock();
    console.erase_progress();
    let written = match stream {
        Stream::Output => write_all(io::stdout().as_fd(), pieces),
        Stream::Error => write_all(io::stderr().as_fd(), pieces),
    };
    console.last_write = Some(Instant::now());
    written
}

impl Console {
    fn erase_progress(&mut self) {
        if self.shows_progress {
            self.shows_progress = false;
            let _ = write_all(io::stderr().as_fd(), &[ERASE_LINE]);
        }
    }
}

/// Prints one message of our own.
pub fn print_message(message: &str) {
    let _ = write(Stream::Error, &[prefixed(message).as_bytes()]);
}

/// Reports a bug of ours. It takes no lock, since the thread that panicked may hold the console's.
pub fn report_panic(panic: &PanicHookInfo) {
    let line = prefixed(&format!("internal error: {}", one_line(&panic.to_string())));
    let _ = write_all(io::stderr().as_fd(), &[line.as_bytes()]);
}

/// Shows a line on the terminal until anything else is written.
pub fn show_progress(line: &str) {
    if let Ok(mut console) = CONSOLE.try_lock() {
        let written = write_all(io::stderr().as_fd(), &[ERASE_LINE, line.as_bytes()]);
        console.shows_progress = written.is_ok();
    }
}

/// Erases that line, unless a write is under way, which has done so already.
pub fn erase_progress() {
    if let Ok(mut console) = CONSOLE.try_lock() {
        console.erase_progress();
    }
}

/// Whether a write is waiting for its reader, or one has just ended.
pub fn is_active() -> bool {
    const RECENT: Duration = Duration::from_secs(1);
    match CONSOLE.try_lock() {
        Ok(console) => console
            .last_write
            .is_some_and(|time| time.elapsed() < RECENT),
        Err(_) => true,
    }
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

/// Enlarges a pipe if `bytes` at once nearly fill it, so that its ends wake each other less often.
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
