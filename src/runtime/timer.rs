//! A deadline as a descriptor, so that one poll covers it too.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::error::Result;
use crate::transport::system;

pub struct Timer(TimerFd);

impl Timer {
    pub fn new() -> Result<Self> {
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        );
        timer
            .map(Self)
            .map_err(|error| system::error("cannot make a timer", error))
    }

    /// Replaces the deadline. Returns whether that worked.
    pub fn set(&self, delay: Duration) -> bool {
        // Zero would disarm it.
        let delay = delay.clamp(
            Duration::from_nanos(1),
            Duration::from_secs(u32::MAX.into()),
        );
        self.0
            .set(
                Expiration::OneShot(delay.into()),
                TimerSetTimeFlags::empty(),
            )
            .is_ok()
    }

    /// True once for each deadline that has passed.
    pub fn has_expired(&self) -> bool {
        self.0.wait().is_ok()
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
