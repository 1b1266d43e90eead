//! Signals, taken by one thread so that no handler ever runs.

use anyhow::Result;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

/// Those that ask a job to end.
pub const ENDING: [Signal; 4] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
];
const OTHERS: [Signal; 4] = [
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGCONT,
];

/// Hands each signal that ranks should hear to `deliver`. Call it before any other thread starts.
pub fn catch(deliver: impl Fn(Signal) + Send + 'static) -> Result<()> {
    // SAFETY: the default action runs no code of ours. Were SIGCHLD ignored, exit statuses would be lost.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let caught: SigSet = ENDING
        .into_iter()
        .chain(OTHERS)
        .filter(|signal| !is_ignored(*signal))
        .collect();
    // With SIGTTIN blocked, reading a terminal from the background fails, and does not stop the job.
    (caught | Signal::SIGTTIN).thread_block()?;
    crate::background(move || {
        while let Ok(signal) = caught.wait() {
            deliver(signal);
        }
    })
}

/// What nohup ignores stays ignored.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
