//! Who runs the event loop: a caller that waits, or else our own thread.
//!
//! A caller that waits polls by itself, so nothing stands between the network and it. The thread
//! only steps in when nobody has for a moment. A panic ends this one job, and goes no further.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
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
use super::engine::{Engine, Role, WAKE, watch};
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
    /// Threads that wait for the one that is polling.
    followers: usize,
    woken: bool,
    stopping: bool,
    /// Whether `Shared::outer` shows that there is news.
    announced: bool,
    panic: Option<Error>,
}

struct Shared<R> {
    state: Mutex<State<R>>,
    turned: Condvar,
    waker: EventFd,
    /// The poller's own descriptor, which is readable when it has work.
    inner: OwnedFd,
    /// What the host polls: the inner descriptor, and one that is readable while there is news.
    outer: OnceLock<(Epoll, EventFd)>,
    log: Option<Dispatch>,
}

pub struct Driver<R: Role> {
    shared: Arc<Shared<R>>,
    thread: Option<(JoinHandle<()>, Arc<EventFd>)>,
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
            followers: 0,
            woken: false,
            stopping: false,
            announced: false,
            panic: None,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            turned: Condvar::new(),
            waker,
            inner,
            outer: OnceLock::new(),
            log: config.dispatch(),
        });
        let mut driver = Self { shared: shared.clone(), thread: None };
        if config.settings().thread {
            let stop = Arc::new(event_descriptor()?);
            let stop_seen = stop.clone();
            driver.thread = Some((system::spawn("rollcall", move || shared.serve(&stop_seen))?, stop));
        }
        Ok(driver)
    }

    /// Does something to the state machine, and carries out what follows.
    pub fn call<T>(&self, work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>) -> Result<T> {
        let mut state = self.shared.lock();
        if state.poller.is_some() && state.polled.elapsed() > NEGLECT {
            state = self.shared.turn(state, Some(Duration::ZERO))?;
            state.polled = Instant::now();
        }
        let result = self.shared.run(&mut state, |engine, now| work(&mut engine.role, &mut engine.network, now));
        if state.poller.is_none() && (state.panic.is_some() || state.engine.role.has_news()) {
            let _ = self.shared.waker.write(1);
        }
        result?
    }

    /// Runs the loop until `find` finds something. `None` if the time is up, or after [`Self::wake`].
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut R, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut state, mut has_looked) = (self.shared.lock(), false);
        loop {
            let found = self.shared.run(&mut state, |engine, now| find(&mut engine.role, now))??;
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if found.is_some() || std::mem::take(&mut state.woken) || (has_looked && left == Some(Duration::ZERO)) {
                return Ok(found);
            }
            has_looked = true;
            if state.poller.is_some() {
                state = self.shared.turn(state, left)?;
                state.polled = Instant::now();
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
        if let Some((thread, stop)) = self.thread.take() {
            self.shared.lock().stopping = true;
            let _ = stop.write(1);
            let _ = thread.join();
        }
    }
}

type Guard<'a, R> = MutexGuard<'a, State<R>>;

impl<R: Role> Shared<R> {
    fn lock(&self) -> Guard<'_, R> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does some work on the engine, settles it, and tells whoever waits.
    fn run<T>(&self, state: &mut State<R>, work: impl FnOnce(&mut Engine<R>, Time) -> T) -> Result<T> {
        state.panic.clone().map_or(Ok(()), Err)?;
        let _log = self.log.as_ref().map(tracing::dispatcher::set_default);
        let (engine, mut outcome) = (&mut state.engine, None);
        let now = engine.now();
        let caught = catch_unwind(AssertUnwindSafe(|| {
            outcome = Some(work(engine, now));
            engine.settle(now);
        }));
        if let Err(panic) = caught {
            let error = system::internal(&*panic);
            // If enough still works, the others hear the true cause before they miss us.
            let _ = catch_unwind(AssertUnwindSafe(|| (engine.role.fail(&error, now), engine.settle(now))));
            let _ = catch_unwind(AssertUnwindSafe(|| engine.shut_down()));
            state.panic = Some(error);
        }
        self.announce(state);
        state.panic.clone().map_or_else(|| Ok(outcome.expect("the work returned")), Err)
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

    /// Our own thread.
    fn serve(&self, stop: &EventFd) {
        let mut descriptors =
            [stop.as_fd(), self.inner.as_fd()].map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        loop {
            let _ = poll(&mut descriptors, PollTimeout::NONE);
            let mut state = self.lock();
            if state.poller.is_none() {
                state = self.follow(state, None);
            }
            if state.stopping {
                return;
            } else if state.poller.is_none() || state.polled.elapsed() < Duration::from_millis(COURTESY.into()) {
                drop(state);
                let _ = poll(&mut descriptors[..1], COURTESY);
            } else if self.turn(state, Some(Duration::ZERO)).is_err() {
                return;
            }
        }
    }
}
