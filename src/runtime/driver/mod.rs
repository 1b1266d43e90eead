//! Decides which thread runs the event loop: a caller that waits, or else a background thread.
//!
//! A caller that waits polls by itself, so no other thread stands between it and the network. The
//! background thread steps in only when no caller has polled for a moment. A panic ends this one job,
//! and goes no further.

mod background;
mod burst;
mod shared;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use self::background::BackgroundThread;
use self::burst::{Burst, Decision, HOLD};
use self::shared::Shared;
use super::Config;
use super::engine::Role;
use crate::error::Result;
use crate::transport::Network;
use crate::util::time::Time;

/// A role that any thread may call.
pub struct Driver<R: Role> {
    /// `None` if the setting `thread` is off.
    background: Option<BackgroundThread>,
    shared: Arc<Shared<R>>,
}

impl<R: Role> Driver<R> {
    pub fn new(role: R, listeners: Vec<Socket>, config: &Config) -> Result<Self> {
        let shared = Arc::new(Shared::new(role, listeners, config)?);
        let background = if config.settings().thread {
            Some(BackgroundThread::start(shared.clone())?)
        } else {
            None
        };
        Ok(Self { background, shared })
    }

    /// Does something to the state machine, and carries out what follows.
    pub fn call<T>(&self, work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>) -> Result<T> {
        let (_state, outcome) = self.shared.call(self.shared.lock(), work)?;
        Ok(outcome)
    }

    /// Runs work that queues a message to a rank. In a [`Burst`], that is held back for a moment.
    pub fn send<T>(
        &self,
        rank: u32,
        bytes: usize,
        work: impl FnOnce(&mut R, Time) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.shared.lock();
        let now = Instant::now();
        let mut burst = Burst::for_send(state.burst.take(), rank, now);
        let decision = burst.add(bytes, now);
        if !state.is_polling() && self.can_hold(decision) {
            let outcome = self
                .shared
                .run(&mut state, |engine, now| work(&mut engine.role, now))?;
            state.burst = Some(burst);
            return outcome;
        }
        let (mut state, outcome) = self.shared.call(state, |role, _, now| work(role, now))?;
        if decision == Decision::Send {
            burst.mark_sent(Instant::now());
            state.burst = Some(burst);
        }
        Ok(outcome)
    }

    /// A message is held only if the background thread is sure to send it, since the caller may never
    /// call again.
    fn can_hold(&self, decision: Decision) -> bool {
        let Some(background) = &self.background else {
            return false;
        };
        match decision {
            Decision::Send => false,
            Decision::StartHolding => background.flush_after(2 * HOLD),
            Decision::KeepHolding => true,
        }
    }

    /// Runs the loop until `find` finds something. `None` if the time is up, or after [`Self::wake`].
    ///
    /// The state machine is not advanced after a `find` that finds nothing, so such a `find` must not
    /// give it anything to do.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut R, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = self.shared.lock();
        if state.burst.take().is_some_and(|burst| burst.is_holding()) {
            self.shared.advance(&mut state)?;
        }
        let mut has_polled = false;
        loop {
            let found = self
                .shared
                .run(&mut state, |engine, now| find(&mut engine.role, now))??;
            if found.is_some() {
                self.shared.advance(&mut state)?;
                return Ok(found);
            }
            // Advancing here could produce the very thing that we wait for, as when UCX delivers a
            // message while it sends. The poll below would then sleep with it unseen.
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let is_time_up = has_polled && left == Some(Duration::ZERO);
            if std::mem::take(&mut state.is_woken) || is_time_up {
                return Ok(None);
            }
            state = if state.is_polling() {
                self.shared.wait_for_poller(state, left)
            } else {
                self.shared.poll_as_caller(state, left)?
            };
            has_polled = true;
        }
    }

    /// A wait that [`Self::wake`] does not end.
    pub fn wait_ignoring_wakes<T>(
        &self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut R, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            let found = self.wait(left, &mut find)?;
            if found.is_some() || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return Ok(found);
            }
        }
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        self.shared.wake();
    }

    /// Readable when a wait with a timeout of zero would do something.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.shared.host_descriptor()
    }

    /// Closes every port and connection, and gives a last look at the state machine.
    pub fn shut_down<T>(&self, last: impl FnOnce(&mut R) -> T) -> T {
        let mut state = self.shared.lock();
        state.engine.shut_down();
        last(&mut state.engine.role)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::link::{Action, Links};

    /// Has something new whenever it is advanced, as UCX may.
    struct Counter(u32);

    impl Role for Counter {
        fn links(&mut self) -> &mut Links {
            unreachable!("it has no connections")
        }

        fn advance(&mut self, _: &mut Network, _: Time) {
            self.0 += 1;
        }

        fn poll_action(&mut self) -> Option<Action> {
            None
        }

        fn poll_timeout(&self) -> Option<Time> {
            None
        }

        fn has_output(&self) -> bool {
            false
        }

        fn fail(&mut self, error: &Error, _: Time) {
            unreachable!("{error}")
        }
    }

    #[test]
    fn a_waiter_looks_after_every_advance() {
        let mut config = Config::new();
        config.set("thread", "no").unwrap();
        let driver = Driver::new(Counter(0), Vec::new(), &config).unwrap();
        let mut seen = Vec::new();
        let look = |counter: &mut Counter, _| {
            seen.push(counter.0);
            Ok(None::<()>)
        };
        assert_eq!(driver.wait(Some(Duration::ZERO), look), Ok(None));
        assert_eq!(seen, [1, 2]);
    }
}
