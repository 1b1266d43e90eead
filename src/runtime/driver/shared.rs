//! The engine behind its lock. One thread at a time polls, and the others wait for its result.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::Socket;
use tracing::Dispatch;

use super::burst::Burst;
use crate::error::{Error, Result};
use crate::runtime::Config;
use crate::runtime::engine::{Engine, Role, WAKE, watch};
use crate::transport::Network;
use crate::transport::system::{self, catch_panic};
use crate::util::time::Time;

/// A call that need not wait still polls first, if no caller has for this long.
const MAX_POLL_INTERVAL: Duration = Duration::from_micros(200);
const EVENTS_PER_POLL: usize = 256;

pub struct Shared<R> {
    state: Mutex<State<R>>,
    /// Notified when a poll has ended, and its events are handled.
    poll_ended: Condvar,
    /// Whether a caller has polled since the background thread last looked.
    caller_has_polled: AtomicBool,
    /// Ends the poll of another thread.
    waker: EventFd,
    /// Readable when a poll would find something.
    poller_descriptor: OwnedFd,
    /// Made when the host first asks for it.
    host_descriptor: OnceLock<HostDescriptor>,
    log: Option<Dispatch>,
}

pub struct State<R> {
    pub engine: Engine<R>,
    /// Any other work on the engine ends it, and sends what it holds.
    pub burst: Option<Burst>,
    /// Whether the current wait, or else the next, is to return.
    pub is_woken: bool,
    /// Taken out by whoever is polling.
    poller: Option<(Poll, Events)>,
    last_caller_poll: Instant,
    /// How many threads wait on [`Shared::poll_ended`].
    waiters: usize,
    /// Whether [`HostDescriptor::pending`] is readable.
    is_pending_shown: bool,
    /// After a panic, every call gives this error.
    panic: Option<Error>,
}

/// What a host with an event loop of its own polls.
struct HostDescriptor {
    /// Holds the poller's descriptor and `pending`.
    epoll: Epoll,
    /// Readable while the role has something for its caller.
    pending: EventFd,
}

type Guard<'a, R> = MutexGuard<'a, State<R>>;

impl<R> State<R> {
    /// Whether some thread is polling.
    pub fn is_polling(&self) -> bool {
        self.poller.is_none()
    }
}

pub fn event_descriptor() -> Result<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(|error| system::error("cannot make an event descriptor", error))
}

impl HostDescriptor {
    fn new(poller: BorrowedFd<'_>) -> Result<Self> {
        let failed = |error| system::error("cannot make a descriptor to poll", error);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let pending = event_descriptor()?;
        for descriptor in [poller, pending.as_fd()] {
            let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
            epoll.add(descriptor, readable).map_err(failed)?;
        }
        Ok(Self { epoll, pending })
    }
}

impl<R: Role> Shared<R> {
    pub fn new(role: R, listeners: Vec<Socket>, config: &Config) -> Result<Self> {
        let failed = |error| system::error("cannot make an event loop", error);
        let poll = Poll::new().map_err(failed)?;
        let registry = poll.registry().try_clone().map_err(failed)?;
        let poller_descriptor = registry.as_fd().try_clone_to_owned().map_err(failed)?;
        let waker = event_descriptor()?;
        watch(&registry, waker.as_raw_fd(), WAKE)?;
        let state = State {
            engine: Engine::new(role, listeners, registry, config.settings())?,
            burst: None,
            is_woken: false,
            poller: Some((poll, Events::with_capacity(EVENTS_PER_POLL))),
            last_caller_poll: Instant::now(),
            waiters: 0,
            is_pending_shown: false,
            panic: None,
        };
        let shared = Self {
            state: Mutex::new(state),
            poll_ended: Condvar::new(),
            caller_has_polled: AtomicBool::new(false),
            waker,
            poller_descriptor,
            host_descriptor: OnceLock::new(),
            log: config.dispatch(),
        };
        shared.advance(&mut shared.lock())?;
        Ok(shared)
    }

    pub fn lock(&self) -> Guard<'_, R> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does a caller's work on the role, and carries out what follows.
    pub fn call<'a, T>(
        &'a self,
        mut state: Guard<'a, R>,
        work: impl FnOnce(&mut R, &mut Network, Time) -> Result<T>,
    ) -> Result<(Guard<'a, R>, T)> {
        if !state.is_polling() && state.last_caller_poll.elapsed() > MAX_POLL_INTERVAL {
            state = self.poll_as_caller(state, Some(Duration::ZERO))?;
        }
        let outcome = self.run_and_advance(&mut state, |engine, now| {
            work(&mut engine.role, &mut engine.network, now)
        })??;
        Ok((state, outcome))
    }

    /// Carries out what the role has queued.
    pub fn advance(&self, state: &mut State<R>) -> Result<()> {
        self.run_and_advance(state, |_, _| ())
    }

    /// Does work on the engine with the job's log in place, catches a panic, and wakes those who wait.
    pub fn run<T>(
        &self,
        state: &mut State<R>,
        work: impl FnOnce(&mut Engine<R>, Time) -> T,
    ) -> Result<T> {
        if let Some(error) = &state.panic {
            return Err(error.clone());
        }
        let _log = self.log.as_ref().map(tracing::dispatcher::set_default);
        let now = state.engine.now();
        let outcome = catch_panic(|| Ok(work(&mut state.engine, now)));
        if let Err(error) = &outcome {
            self.handle_panic(state, error, now);
        }
        self.notify(state);
        outcome
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        self.lock().is_woken = true;
        self.poll_ended.notify_all();
        self.interrupt_poll();
    }

    pub fn host_descriptor(&self) -> Result<BorrowedFd<'_>> {
        let mut state = self.lock();
        let host = match self.host_descriptor.get() {
            Some(host) => host,
            None => {
                let host = HostDescriptor::new(self.poller_descriptor())?;
                self.host_descriptor.get_or_init(|| host)
            }
        };
        self.notify(&mut state);
        Ok(host.epoll.0.as_fd())
    }

    pub fn poller_descriptor(&self) -> BorrowedFd<'_> {
        self.poller_descriptor.as_fd()
    }

    /// Whether a caller has polled since this was last asked.
    pub fn take_caller_has_polled(&self) -> bool {
        self.caller_has_polled.swap(false, Ordering::Relaxed)
    }

    /// Polls once for a caller, which puts the background thread on standby.
    pub fn poll_as_caller<'a>(
        &'a self,
        state: Guard<'a, R>,
        timeout: Option<Duration>,
    ) -> Result<Guard<'a, R>> {
        let mut state = self.poll(state, timeout)?;
        state.last_caller_poll = Instant::now();
        self.caller_has_polled.store(true, Ordering::Relaxed);
        Ok(state)
    }

    /// Polls once without waiting, unless a caller does or has just done so.
    pub fn poll_in_background(&self) -> Result<()> {
        if self.caller_has_polled.load(Ordering::Relaxed) {
            return Ok(());
        }
        let state = self.lock();
        if state.is_polling() {
            drop(self.wait_for_poller(state, None));
        } else if !self.caller_has_polled.load(Ordering::Relaxed) {
            drop(self.poll(state, Some(Duration::ZERO))?);
        }
        Ok(())
    }

    /// Waits until the thread that is polling has handled what it finds.
    pub fn wait_for_poller<'a>(
        &'a self,
        mut state: Guard<'a, R>,
        timeout: Option<Duration>,
    ) -> Guard<'a, R> {
        state.waiters += 1;
        if let Some(timeout) = timeout {
            let result = self.poll_ended.wait_timeout(state, timeout);
            (state, _) = result.unwrap_or_else(PoisonError::into_inner);
        } else {
            let result = self.poll_ended.wait(state);
            state = result.unwrap_or_else(PoisonError::into_inner);
        }
        state.waiters -= 1;
        state
    }

    /// Polls once and handles the events. The state is unlocked during a poll that may wait.
    fn poll<'a>(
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
        // The poller goes back before its events are handled, so that the waiters are notified.
        state.poller = Some((poll, Events::with_capacity(0)));
        let result =
            self.run_and_advance(&mut state, |engine, now| engine.handle_events(&events, now));
        if let Some((_, buffer)) = &mut state.poller {
            *buffer = events;
        }
        result?;
        Ok(state)
    }

    fn run_and_advance<T>(
        &self,
        state: &mut State<R>,
        work: impl FnOnce(&mut Engine<R>, Time) -> T,
    ) -> Result<T> {
        state.burst = None;
        let outcome = self.run(state, |engine, now| {
            let outcome = work(engine, now);
            engine.advance(now);
            outcome
        });
        // What the polling thread waits for may have come about without any descriptor's help.
        if state.is_polling() && state.engine.role.has_output() {
            self.interrupt_poll();
        }
        outcome
    }

    #[cold]
    fn handle_panic(&self, state: &mut State<R>, error: &Error, now: Time) {
        // If enough still works, the rest of the job learns the true cause before our links close.
        let _ = catch_panic(|| {
            state.engine.role.fail(error, now);
            state.engine.advance(now);
            Ok(())
        });
        let _ = catch_panic(|| {
            state.engine.shut_down();
            Ok(())
        });
        state.panic = Some(error.clone());
        self.interrupt_poll();
    }

    /// Brings the host's descriptor up to date, and wakes the waiters if nobody is polling for them.
    fn notify(&self, state: &mut State<R>) {
        if let Some(host) = self.host_descriptor.get() {
            let is_pending = state.panic.is_some() || state.engine.role.has_output();
            if is_pending && !state.is_pending_shown {
                let _ = host.pending.write(1);
            } else if !is_pending && state.is_pending_shown {
                let _ = host.pending.read();
            }
            state.is_pending_shown = is_pending;
        }
        if !state.is_polling() && state.waiters > 0 {
            self.poll_ended.notify_all();
        }
    }

    fn interrupt_poll(&self) {
        let _ = self.waker.write(1);
    }
}
