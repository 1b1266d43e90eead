//! The engine behind its lock: taking turns to poll, and telling the other threads what came of it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::Socket;
use tracing::Dispatch;

use super::burst::Burst;
use crate::error::{Error, Result};
use crate::runtime::Config;
use crate::runtime::engine::{Engine, Role, WAKE, watch};
use crate::runtime::timer::Timer;
use crate::transport::{Network, system};
use crate::util::time::Time;

/// Our thread leaves the loop to callers for this many milliseconds after one has run it.
const COURTESY: u8 = 2;
/// A call that need not wait still polls if nobody has for this long.
const NEGLECT: Duration = Duration::from_micros(200);

pub struct State<R> {
    pub engine: Engine<R>,
    /// Taken out by whoever is polling.
    poller: Option<(Poll, Events)>,
    /// When a caller last polled.
    polled: Instant,
    /// Any other work on the engine ends it, and sends what it holds.
    pub burst: Option<Burst>,
    /// Threads that wait for the one that is polling.
    followers: usize,
    pub woken: bool,
    /// Whether `Shared::outer` shows that there is news.
    announced: bool,
    panic: Option<Error>,
}

pub struct Shared<R> {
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

/// What wakes our own thread even while callers run the loop.
pub struct Summons {
    pub stop: EventFd,
    /// For messages that a burst holds back.
    pub release: Timer,
}

impl Summons {
    pub fn new() -> Result<Self> {
        Ok(Self {
            stop: event_descriptor()?,
            release: Timer::new()?,
        })
    }
}

impl<R> State<R> {
    /// Whether some thread is polling.
    pub fn is_polling(&self) -> bool {
        self.poller.is_none()
    }
}

fn event_descriptor() -> Result<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(|error| system::error("cannot make an event descriptor", error))
}

type Guard<'a, R> = MutexGuard<'a, State<R>>;

impl<R: Role> Shared<R> {
    pub fn new(role: R, listeners: Vec<Socket>, config: &Config) -> Result<Self> {
        let failed = |error| system::error("cannot make an event loop", error);
        let (poll, waker) = (Poll::new().map_err(failed)?, event_descriptor()?);
        watch(poll.registry(), waker.as_raw_fd(), WAKE)?;
        let inner = poll
            .registry()
            .as_fd()
            .try_clone_to_owned()
            .map_err(failed)?;
        let engine = Engine::new(
            role,
            listeners,
            poll.registry().try_clone().map_err(failed)?,
            config.settings(),
        )?;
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
        let shared = Self {
            state: Mutex::new(state),
            turned: Condvar::new(),
            is_tended: AtomicBool::new(false),
            waker,
            inner,
            outer: OnceLock::new(),
            log: config.dispatch(),
        };
        shared.settle(&mut shared.lock())?;
        Ok(shared)
    }

    pub fn lock(&self) -> Guard<'_, R> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn call<'a, T>(
        &'a self,
        mut state: Guard<'a, R>,
        work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>,
    ) -> Result<(Guard<'a, R>, T)> {
        if !state.is_polling() && state.polled.elapsed() > NEGLECT {
            state = self.tend(state, Some(Duration::ZERO))?;
        }
        let outcome = self.run(&mut state, |engine, now| {
            work(&mut engine.role, &mut engine.network, now)
        })??;
        Ok((state, outcome))
    }

    /// Carries out what the state machine has queued.
    pub fn settle(&self, state: &mut State<R>) -> Result<()> {
        self.run(state, |_, _| ())
    }

    /// Does some work on the engine and settles it. Another thread's poll would not notice the news.
    fn run<T>(
        &self,
        state: &mut State<R>,
        work: impl FnOnce(&mut Engine<R>, Time) -> T,
    ) -> Result<T> {
        state.burst = None;
        let outcome = self.guard(state, |engine, now| {
            (work(engine, now), engine.settle(now)).0
        });
        if state.is_polling() && state.engine.role.has_news() {
            let _ = self.waker.write(1);
        }
        outcome
    }

    /// Does some work that may panic, and tells whoever waits.
    pub fn guard<T>(
        &self,
        state: &mut State<R>,
        work: impl FnOnce(&mut Engine<R>, Time) -> T,
    ) -> Result<T> {
        state.panic.clone().map_or(Ok(()), Err)?;
        let _log = self.log.as_ref().map(tracing::dispatcher::set_default);
        let engine = &mut state.engine;
        let now = engine.now();
        let outcome = system::catch_panic(|| Ok(work(engine, now))).map_err(|error| {
            let _ = system::catch_panic(|| Ok((engine.role.fail(&error, now), engine.settle(now))));
            let _ = system::catch_panic(|| Ok((engine.shut_down(), ())));
            let _ = self.waker.write(1);
            state.panic.insert(error).clone()
        });
        self.announce(state);
        outcome
    }

    pub fn wake(&self) {
        self.lock().woken = true;
        self.turned.notify_all();
        let _ = self.waker.write(1);
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let mut state = self.lock();
        let outer = match self.outer.get() {
            Some(outer) => outer,
            None => {
                let failed = |error| system::error("cannot make a descriptor to poll", error);
                let (epoll, news) = (
                    Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?,
                    event_descriptor()?,
                );
                for descriptor in [self.inner.as_fd(), news.as_fd()] {
                    epoll
                        .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))
                        .map_err(failed)?;
                }
                self.outer.get_or_init(|| (epoll, news))
            }
        };
        self.announce(&mut state);
        Ok(outer.0.0.as_fd())
    }

    fn announce(&self, state: &mut State<R>) {
        let has_news = state.panic.is_some() || state.engine.role.has_news();
        if let Some((_, news)) = self.outer.get().filter(|_| state.announced != has_news) {
            state.announced = has_news;
            let _ = if has_news {
                news.write(1).map(drop)
            } else {
                news.read().map(drop)
            };
        }
        if !state.is_polling() && state.followers > 0 {
            self.turned.notify_all();
        }
    }

    /// Polls once, with the state unlocked if that may take a while.
    fn turn<'a>(
        &'a self,
        mut state: Guard<'a, R>,
        timeout: Option<Duration>,
    ) -> Result<Guard<'a, R>> {
        let Some((mut poll, mut events)) = state.poller.take() else {
            return Ok(state);
        };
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
        state
            .poller
            .iter_mut()
            .for_each(|(_, slot)| std::mem::swap(slot, &mut events));
        result.map(|()| state)
    }

    /// Waits for the thread that is polling to finish its turn.
    pub fn follow<'a>(
        &'a self,
        mut state: Guard<'a, R>,
        timeout: Option<Duration>,
    ) -> Guard<'a, R> {
        state.followers += 1;
        state = match timeout {
            Some(timeout) => {
                self.turned
                    .wait_timeout(state, timeout)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0
            }
            None => self
                .turned
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner),
        };
        state.followers -= 1;
        state
    }

    /// A caller's turn.
    pub fn tend<'a>(
        &'a self,
        state: Guard<'a, R>,
        timeout: Option<Duration>,
    ) -> Result<Guard<'a, R>> {
        let mut state = self.turn(state, timeout)?;
        state.polled = Instant::now();
        self.is_tended.store(true, Ordering::Relaxed);
        Ok(state)
    }

    /// Our own thread. While callers tend the loop, it does not even take their lock.
    pub fn serve(&self, Summons { stop, release }: &Summons) -> Result<()> {
        let mut descriptors = [stop.as_fd(), release.as_fd(), self.inner.as_fd()]
            .map(|source| PollFd::new(source, PollFlags::POLLIN));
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
                self.settle(&mut self.lock())?;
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
