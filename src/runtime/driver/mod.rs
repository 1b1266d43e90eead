//! Who runs the event loop: a caller that waits, or else our own thread.
//!
//! A caller that waits polls by itself, so nothing stands between the network and it. The thread
//! only steps in when nobody has for a moment. A panic ends this one job, and goes no further.

mod burst;
mod shared;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use socket2::Socket;

use self::burst::{Burst, Departure, HOLD};
use self::shared::{Shared, Summons};
use super::Config;
use super::engine::Role;
use crate::error::Result;
use crate::transport::{Network, system};
use crate::util::time::Time;

pub struct Driver<R: Role> {
    shared: Arc<Shared<R>>,
    thread: Option<(JoinHandle<()>, Arc<Summons>)>,
}

impl<R: Role> Driver<R> {
    pub fn new(role: R, listeners: Vec<Socket>, config: &Config) -> Result<Self> {
        let shared = Arc::new(Shared::new(role, listeners, config)?);
        let mut driver = Self {
            shared: shared.clone(),
            thread: None,
        };
        if config.settings().thread {
            let summons = Arc::new(Summons::new()?);
            let heard = summons.clone();
            driver.thread = Some((
                system::spawn("rollcall", move || drop(shared.serve(&heard)))?,
                summons,
            ));
        }
        Ok(driver)
    }

    /// Does something to the state machine, and carries out what follows.
    pub fn call<T>(&self, work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>) -> Result<T> {
        self.shared
            .call(self.shared.lock(), work)
            .map(|(_, outcome)| outcome)
    }

    /// The same, for work that queues a message to a rank. In a [`Burst`], that is held back for a moment.
    pub fn send<T>(
        &self,
        rank: u32,
        bytes: usize,
        work: impl FnOnce(&mut R, Time) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.shared.lock();
        let (mut burst, departure) = Burst::after(state.burst.take(), rank, bytes, Instant::now());
        // Only our own thread can send them once the caller has turned to other things.
        let summons = self
            .thread
            .as_ref()
            .filter(|_| !state.is_polling())
            .map(|(_, summons)| summons);
        let is_held = summons.is_some_and(|summons| match departure {
            Departure::Now => false,
            Departure::First => summons.release.set(2 * HOLD),
            Departure::Later => true,
        });
        if is_held {
            let outcome = self
                .shared
                .guard(&mut state, |engine, now| work(&mut engine.role, now))?;
            state.burst = Some(burst);
            return outcome;
        }
        let (mut state, outcome) = self.shared.call(state, |role, _, now| work(role, now))?;
        burst.last = Instant::now();
        state.burst = Some(burst).filter(|_| departure == Departure::Now);
        Ok(outcome)
    }

    /// Runs the loop until `find` finds something. `None` if the time is up, or after [`Self::wake`].
    /// When it finds nothing, it must leave the state machine nothing to do.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut R, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut state, mut has_looked) = (self.shared.lock(), false);
        if state.burst.take().is_some_and(|burst| burst.is_holding()) {
            self.shared.settle(&mut state)?;
        }
        loop {
            // Settling can bring news, so none may come between a look that finds nothing and the poll.
            let found = self
                .shared
                .guard(&mut state, |engine, now| find(&mut engine.role, now))??;
            if found.is_some() {
                self.shared.settle(&mut state)?;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if found.is_some()
                || std::mem::take(&mut state.woken)
                || (has_looked && left == Some(Duration::ZERO))
            {
                return Ok(found);
            }
            has_looked = true;
            state = if state.is_polling() {
                self.shared.follow(state, left)
            } else {
                self.shared.tend(state, left)?
            };
        }
    }

    /// The same, but a [`Self::wake`] does not end it.
    pub fn wait_out<T>(
        &self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut R, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            let found = self.wait(
                timeout.map(|timeout| timeout.saturating_sub(began.elapsed())),
                &mut find,
            )?;
            if found.is_some() || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return Ok(found);
            }
        }
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        self.shared.wake();
    }

    /// Readable when a wait with no timeout would do something.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.shared.descriptor()
    }

    /// Closes every port and connection, and gives a last look at the state machine.
    pub fn shut_down<T>(&self, last: impl FnOnce(&mut R) -> T) -> T {
        let mut state = self.shared.lock();
        state.engine.shut_down();
        last(&mut state.engine.role)
    }
}

impl<R: Role> Drop for Driver<R> {
    fn drop(&mut self) {
        if let Some((thread, summons)) = self.thread.take() {
            let _ = summons.stop.write(1);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::link::{Action, Links};

    /// Has something new whenever it is settled, as UCX may.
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

        fn has_news(&self) -> bool {
            false
        }

        fn fail(&mut self, error: &Error, _: Time) {
            unreachable!("{error}")
        }
    }

    #[test]
    fn a_waiter_looks_after_every_settling() {
        let mut config = Config::new();
        config.set("thread", "no").unwrap();
        let (driver, mut seen) = (
            Driver::new(Counter(0), Vec::new(), &config).unwrap(),
            Vec::new(),
        );
        let look = |counter: &mut Counter, _| Ok((seen.push(counter.0), None::<()>).1);
        assert_eq!(driver.wait(Some(Duration::ZERO), look), Ok(None));
        assert_eq!(seen, [1, 2]);
    }
}
