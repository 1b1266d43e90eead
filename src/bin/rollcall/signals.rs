//! Signals, taken by one thread so that no handler ever runs.

use anyhow::Result;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use rollcall::launch::supervisor::ENDING_SIGNALS;

use crate::threads::background_io;

const OTHER_SIGNALS: [i32; 4] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGTSTP, libc::SIGCONT];

/// Blocks the signals that are meant for the ranks, and returns them. Call it before any thread starts.
pub fn block() -> Result<SigSet> {
    // SAFETY: the default action runs no code of ours. Were SIGCHLD ignored, exit statuses would be lost.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let mut blocked = SigSet::empty();
    for number in ENDING_SIGNALS.into_iter().chain(OTHER_SIGNALS) {
        // What nohup ignores stays ignored.
        if !is_ignored(number) {
            blocked.add(Signal::try_from(number)?);
        }
    }
    // With SIGTTIN blocked, reading a terminal from the background fails, and does not stop the job.
    (blocked | Signal::SIGTTIN).thread_block()?;
    Ok(blocked)
}

/// Hands each of the blocked signals to `deliver` as it arrives.
pub fn forward(blocked: SigSet, deliver: impl Fn(Signal) + Send + 'static) -> Result<()> {
    background_io(move || {
        while let Ok(signal) = blocked.wait() {
            deliver(signal);
        }
    })
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
