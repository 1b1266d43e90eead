//! Threads that take little address space, since login nodes often limit it (`ulimit -v`).

use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow};

/// Enough for the library's event loop.
const STACK: usize = 512 << 10;
/// Enough to move bytes between descriptors.
const SMALL_STACK: usize = 128 << 10;

/// Starts a thread that nobody joins: it ends with its work, or with the process.
pub fn background(work: impl FnOnce() + Send + 'static) -> Result<()> {
    start(STACK, work)
}

/// Like [`background`], with a small stack, for work that never drives a hub or a node.
pub fn background_io(work: impl FnOnce() + Send + 'static) -> Result<()> {
    start(SMALL_STACK, work)
}

fn start(stack: usize, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let guarded = move || {
        // Others wait for this thread's events, so the job would hang without it. The ranks die with the process.
        if std::panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
            std::process::exit(1);
        }
    };
    match std::thread::Builder::new().stack_size(stack).spawn(guarded) {
        Ok(_) => Ok(()),
        Err(error) => Err(anyhow!(
            "cannot start a thread: {error}; raise the limit on processes (ulimit -u) or memory (ulimit -v)"
        )),
    }
}

/// glibc would reserve 64 MiB for each thread that allocates. Call this before any thread starts.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call only sets a number that later allocations read.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
