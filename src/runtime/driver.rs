//! Who runs the event loop: a caller that waits, or else our own thread.
//!
//! A caller that waits polls by itself, so nothing stands between the network and it. The thread
//! only steps in when nobody has for a moment. A panic ends this one job, and goes no further.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::Socket;
use tracing::Dispatch;

use super::Config;
use super::burst::{Burst, Departure, HOLD};
use super::engine::{Engine, Role, WAKE, watch};
use super::timer::Timer;
use crate::job::Rank;
use crate::job::error::{Error, Result};
use crate::job::time::Time;
use crate::transport::{Network, system};

/// Our thread leaves the loop to callers for this many milliseconds after one has run it.
const COURTESY: u8 = 2;
/// A call that need not wait still polls if nobody has for this long.
const NEGLECT: Duration = Duration::from_micros(200);

struct State<R> {
    engine: Engine<R>,
    /// Taken out by whoever is polling.
    poller: Option<(Poll, Events)>,
    /// When a caller last polled.
    polled: Instant,
    /// Any other work on the engine ends it, and sends what it holds.
    burst: Option<Burst>,
    /// Threads that wait for the one that is polling.
    followers: usize,
    woken: bool,
    /// Whether `Shared::outer` shows that there is news.
    announced: bool,
    panic: Option<Error>,
}

struct Shared<R> {
    state: Mutex<State<R>>,
    turned: Condvar,
    /// Whether a caller has polled since our thread last looked.
    is_tended: AtomicBool,
    waker: EventFd,
    /// The poller's own descriptor, which is readable when it has work.
    inner: OwnedFd,
    /// What the host polls: the inner descriptor, and one that is readable while there is news.
    outer: OnceLock<(Epoll, EventFd)>,
    log: Option<Dispatch>,
}

pub struct Driver<R: Role> {
    shared: Arc<Shared<R>>,
    thread: Option<(JoinHandle<()>, Arc<Summons>)>,
}

/// What wakes our own thread even while callers run the loop.
struct Summons {
    stop: EventFd,
    /// For messages that a burst holds back.
    release: Timer,
}

fn event_descriptor() -> Result<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(|error| system::error("cannot make an event descriptor", error))
}

impl<R: Role> Driver<R> {
    pub fn new(role: R, listeners: Vec<Socket>, config: &Config) -> Result<Self> {
        let failed = |error| system::error("cannot make an event loop", error);
        let (poll, waker) = (Poll::new().map_err(failed)?, event_descriptor()?);
        watch(poll.registry(), waker.as_raw_fd(), WAKE)?;
        let inner = poll.registry().as_fd().try_clone_to_owned().map_err(failed)?;
        let engine = Engine::new(role, listeners, poll.registry().try_clone().map_err(failed)?, config.settings())?;
        let poller = Some((poll, Events::with_capacity(256)));
        let state = State {
            engine,
            poller,
            polled: Instant::now(),
            burst: None,
            followers: 0,
            woken: false,
            announced: false,
            panic: None,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            turned: Condvar::new(),
            is_tended: AtomicBool::new(false),
            waker,
            inner,
            outer: OnceLock::new(),
            log: config.dispatch(),
        });
        shared.run(&mut shared.lock(), |_, _| ())?;
        let mut driver = Self { shared: shared.clone(), thread: None };
        if config.settings().thread {
            let summons = Arc::new(Summons { stop: event_descriptor()?, release: Timer::new()? });
            let heard = summons.clone();
            driver.thread = Some((system::spawn("rollcall", move || drop(shared.serve(&heard)))?, summons));
        }
        Ok(driver)
    }

    /// Does something to the state machine, and carries out what follows.
    pub fn call<T>(&self, work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>) -> Result<T> {
        self.shared.call(self.shared.lock(), work).map(|(_, outcome)| outcome)
    }

    /// The same, for work that queues a message to a rank. In a [`Burst`], that is held back for a moment.
    pub fn send<T>(&self, rank: Rank, bytes: usize, work: impl FnOnce(&mut R, Time) -> Result<T>) -> Result<T> {
        let mut state = self.shared.lock();
        let (mut burst, departure) = Burst::after(state.burst.take(), rank, bytes, Instant::now());
        // Only our own thread can send them once the caller has turned to other things.
        let summons = self.thread.as_ref().filter(|_| state.poller.is_some()).map(|(_, summons)| summons);
        let is_held = summons.is_some_and(|summons| match departure {
            Departure::Now => false,
            Departure::First => summons.release.set(2 * HOLD),
            Departure::Later => true,
        });
        if is_held {
            let outcome = self.shared.guard(&mut state, |engine, now| work(&mut engine.role, now))?;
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
            self.shared.run(&mut state, |_, _| ())?;
        }
        loop {
            // Settling can bring news, so none may come between a look that finds nothing and the poll.
            let found = self.shared.guard(&mut state, |engine, now| find(&mut engine.role, now))??;
            if found.is_some() {
                self.shared.run(&mut state, |_, _| ())?;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if found.is_some() || std::mem::take(&mut state.woken) || (has_looked && left == Some(Duration::ZERO)) {
                return Ok(found);
            }
            has_looked = true;
            if state.poller.is_some() {
                state = self.shared.tend(state, left)?;
            } else {
                state = self.shared.follow(state, left);
            }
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
            let found = self.wait(timeout.map(|timeout| timeout.saturating_sub(began.elapsed())), &mut find)?;
            if found.is_some() || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return Ok(found);
            }
        }
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        self.shared.lock().woken = true;
        self.shared.turned.notify_all();
        let _ = self.shared.waker.write(1);
    }

    /// Readable when a wait with no timeout would do something.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let mut state = self.shared.lock();
        let outer = match self.shared.outer.get() {
            Some(outer) => outer,
            None => {
                let failed = |error| system::error("cannot make a descriptor to poll", error);
                let (epoll, news) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?, event_descriptor()?);
                for descriptor in [self.shared.inner.as_fd(), news.as_fd()] {
                    epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(failed)?;
                }
                self.shared.outer.get_or_init(|| (epoll, news))
            }
        };
        self.shared.announce(&mut state);
        Ok(outer.0.0.as_fd())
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

type Guard<'a, R> = MutexGuard<'a, State<R>>;

impl<R: Role> Shared<R> {
    fn lock(&self) -> Guard<'_, R> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call<'a, T>(
        &'a self,
        mut state: Guard<'a, R>,
        work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>,
    ) -> Result<(Guard<'a, R>, T)> {
        if state.poller.is_some() && state.polled.elapsed() > NEGLECT {
            state = self.tend(state, Some(Duration::ZERO))?;
        }
        let outcome = self.run(&mut state, |engine, now| work(&mut engine.role, &mut engine.network, now))??;
        Ok((state, outcome))
    }

    /// Does some work on the engine and settles it. Another thread's poll would not notice the news.
    fn run<T>(&self, state: &mut State<R>, work: impl FnOnce(&mut Engine<R>, Time) -> T) -> Result<T> {
        state.burst = None;
        let outcome = self.guard(state, |engine, now| (work(engine, now), engine.settle(now)).0);
        if state.poller.is_none() && state.engine.role.has_news() {
            let _ = self.waker.write(1);
        }
        outcome
    }

    /// Does some work that may panic, and tells whoever waits.
    fn guard<T>(&self, state: &mut State<R>, work: impl FnOnce(&mut Engine<R>, Time) -> T) -> Result<T> {
        state.panic.clone().map_or(Ok(()), Err)?;
        let _log = self.log.as_ref().map(tracing::dispatcher::set_default);
        let engine = &mut state.engine;
        let now = engine.now();
        let outcome = catch_unwind(AssertUnwindSafe(|| work(engine, now))).map_err(|panic| {
            let error = system::internal(&*panic);
            // If enough still works, the others hear the true cause before they miss us.
            let _ = catch_unwind(AssertUnwindSafe(|| (engine.role.fail(&error, now), engine.settle(now))));
            let _ = catch_unwind(AssertUnwindSafe(|| engine.shut_down()));
            let _ = self.waker.write(1);
            state.panic.insert(error).clone()
        });
        self.announce(state);
        outcome
    }

    fn announce(&self, state: &mut State<R>) {
        let has_news = state.panic.is_some() || state.engine.role.has_news();
        if let Some((_, news)) = self.outer.get().filter(|_| state.announced != has_news) {
            state.announced = has_news;
            let _ = if has_news { news.write(1).map(drop) } else { news.read().map(drop) };
        }
        if state.poller.is_some() && state.followers > 0 {
            self.turned.notify_all();
        }
    }

    /// Polls once, with the state unlocked if that may take a while.
    fn turn<'a>(&'a self, mut state: Guard<'a, R>, timeout: Option<Duration>) -> Result<Guard<'a, R>> {
        let Some((mut poll, mut events)) = state.poller.take() else { return Ok(state) };
        // A poll only fails when a signal interrupts it, and then finds nothing.
        if timeout == Some(Duration::ZERO) {
            let _ = poll.poll(&mut events, timeout);
        } else {
            drop(state);
            let _ = poll.poll(&mut events, timeout);
            state = self.lock();
        }
        state.poller = Some((poll, Events::with_capacity(0)));
        let result = self.run(&mut state, |engine, now| engine.take(&events, now));
        state.poller.iter_mut().for_each(|(_, slot)| std::mem::swap(slot, &mut events));
        result.map(|()| state)
    }

    /// Waits for the thread that is polling to finish its turn.
    fn follow<'a>(&'a self, mut state: Guard<'a, R>, timeout: Option<Duration>) -> Guard<'a, R> {
        state.followers += 1;
        state = match timeout {
            Some(timeout) => self.turned.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0,
            None => self.turned.wait(state).unwrap_or_else(PoisonError::into_inner),
        };
        state.followers -= 1;
        state
    }

    /// A caller's turn.
    fn tend<'a>(&'a self, state: Guard<'a, R>, timeout: Option<Duration>) -> Result<Guard<'a, R>> {
        let mut state = self.turn(state, timeout)?;
        state.polled = Instant::now();
        self.is_tended.store(true, Ordering::Relaxed);
        Ok(state)
    }

    /// Our own thread. While callers tend the loop, it does not even take their lock.
    fn serve(&self, Summons { stop, release }: &Summons) -> Result<()> {
        let mut descriptors =
            [stop.as_fd(), release.as_fd(), self.inner.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
        loop {
            let was_tended = self.is_tended.swap(false, Ordering::Relaxed);
            let _ = if was_tended {
                poll(&mut descriptors[..2], COURTESY)
            } else {
                poll(&mut descriptors, PollTimeout::NONE)
            };
            let is_needed = || !was_tended && !self.is_tended.load(Ordering::Relaxed);
            if descriptors[0].any() == Some(true) {
                return Ok(());
            } else if descriptors[1].any() == Some(true) && release.has_expired() {
                self.run(&mut self.lock(), |_, _| ())?;
            } else if is_needed() {
                let state = self.lock();
                drop(match state.poller {
                    None => self.follow(state, None),
                    Some(_) if is_needed() => self.turn(state, Some(Duration::ZERO))?,
                    Some(_) => state,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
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

        fn next_action(&mut self) -> Option<Action> {
            None
        }

        fn deadline(&self) -> Option<Time> {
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
        let (driver, mut seen) = (Driver::new(Counter(0), Vec::new(), &config).unwrap(), Vec::new());
        let look = |counter: &mut Counter, _| Ok((seen.push(counter.0), None::<()>).1);
        assert_eq!(driver.wait(Some(Duration::ZERO), look), Ok(None));
        assert_eq!(seen, [1, 2]);
    }
}
