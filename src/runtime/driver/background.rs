//! The thread that runs the event loop while no caller does.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;

use super::shared::{Shared, event_descriptor};
use crate::error::Result;
use crate::runtime::engine::Role;
use crate::runtime::timer::Timer;
use crate::transport::system;

/// After a caller has polled, the thread leaves the loop to callers for this many milliseconds.
const STANDBY_MILLISECONDS: u8 = 2;

/// Dropping it stops the thread.
pub struct BackgroundThread {
    thread: Option<JoinHandle<()>>,
    wakeups: Arc<Wakeups>,
}

/// What wakes the thread even while callers run the loop.
struct Wakeups {
    stop: EventFd,
    /// Fires when the messages that a burst holds must leave.
    flush: Timer,
}

impl BackgroundThread {
    pub fn start<R: Role>(shared: Arc<Shared<R>>) -> Result<Self> {
        let wakeups = Arc::new(Wakeups {
            stop: event_descriptor()?,
            flush: Timer::new()?,
        });
        let theirs = wakeups.clone();
        let thread = system::spawn("rollcall", move || {
            // The only error is a panic's, which `shared` keeps for the callers.
            let _ = run(&shared, &theirs);
        })?;
        Ok(Self {
            thread: Some(thread),
            wakeups,
        })
    }

    /// Has the thread send what is queued after `delay`. Returns whether it will.
    pub fn flush_after(&self, delay: Duration) -> bool {
        self.wakeups.flush.set(delay)
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        let _ = self.wakeups.stop.write(1);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// While callers run the loop, this does not even take their lock.
fn run<R: Role>(shared: &Shared<R>, wakeups: &Wakeups) -> Result<()> {
    const STOP: usize = 0;
    const FLUSH: usize = 1;
    const NETWORK: usize = 2;
    let sources = [
        wakeups.stop.as_fd(),
        wakeups.flush.as_fd(),
        shared.poller_descriptor(),
    ];
    let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
    loop {
        let is_on_standby = shared.take_caller_has_polled();
        if is_on_standby {
            let _ = poll(&mut sources[..NETWORK], STANDBY_MILLISECONDS);
        } else {
            let _ = poll(&mut sources, PollTimeout::NONE);
        }
        if sources[STOP].any() == Some(true) {
            return Ok(());
        }
        if sources[FLUSH].any() == Some(true) && wakeups.flush.has_expired() {
            shared.advance(&mut shared.lock())?;
        } else if !is_on_standby {
            shared.poll_in_background()?;
        }
    }
}
