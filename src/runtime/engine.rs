//! One turn of the event loop: descriptors that are ready go into a state machine, and its actions
//! go out to the network.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Registry, Token};
use socket2::Socket;

use super::timer::Timer;
use crate::error::{Error, Result};
use crate::link::{Action, Cause, ConnectionId, Links};
use crate::settings::{Path, Settings};
use crate::transport::{FIRST_OTHER_TOKEN, Network, Receiver, listen, system};
use crate::util::time::Time;

/// The timer and the waker only end a poll.
pub const WAKE: Token = Token(FIRST_OTHER_TOKEN + 1);
const LISTENER: Token = Token(FIRST_OTHER_TOKEN + 2);
/// A role numbers its own descriptors from here.
pub const FIRST_ROLE_TOKEN: usize = FIRST_OTHER_TOKEN + 3;
/// A timer that is later than this means that we were stopped.
const SUSPENDED: Duration = Duration::from_secs(1);

/// A state machine, with what only the runtime can do for it.
pub trait Role: Send + 'static {
    fn links(&mut self) -> &mut Links;
    fn advance(&mut self, network: &mut Network, now: Time);
    fn poll_action(&mut self) -> Option<Action>;
    fn poll_timeout(&self) -> Option<Time>;
    /// Whether a caller who waits would find something.
    fn has_news(&self) -> bool;
    /// Whether it has no more use for its ports. Left open with nobody polling, they would look like a
    /// stopped process, which is waited for.
    fn is_over(&self) -> bool {
        false
    }
    /// Ends the job.
    fn fail(&mut self, error: &Error, now: Time);
    /// Links can no longer be accepted.
    fn cannot_accept(&mut self, error: &Error, now: Time) {
        self.fail(error, now);
    }
    /// One of its own descriptors is ready.
    fn ready(&mut self, _token: usize, _network: &mut Network, _now: Time) {}
    fn received(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        self.links().handle_bytes(id, bytes, now);
    }
    fn closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        self.links().handle_closed(id, cause, now);
    }
}

/// A role at one moment, as the network sees it.
pub struct At<'a, R>(pub &'a mut R, pub Time);

impl<R: Role> Receiver for At<'_, R> {
    fn accepted_ucx(&mut self) -> ConnectionId {
        self.0.links().handle_accepted(Path::Ucx, None, self.1)
    }

    fn connected(&mut self, id: ConnectionId) {
        self.0.links().handle_connected(id, self.1);
    }

    fn received(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.0.received(id, bytes, self.1);
    }

    fn closed(&mut self, id: ConnectionId, cause: Cause) {
        self.0.closed(id, cause, self.1);
    }
}

/// Polls a descriptor for reading, edge-triggered.
pub fn watch(registry: &Registry, descriptor: RawFd, token: Token) -> Result<()> {
    registry
        .register(&mut SourceFd(&descriptor), token, Interest::READABLE)
        .map_err(|error| system::error("cannot poll", error))
}

pub struct Engine<R> {
    pub role: R,
    pub network: Network,
    listeners: Vec<Socket>,
    origin: Instant,
    /// It is only ever moved earlier.
    timer: Timer,
    armed: Option<Time>,
}

impl<R: Role> Engine<R> {
    pub fn new(
        role: R,
        listeners: Vec<Socket>,
        registry: Registry,
        settings: &Settings,
    ) -> Result<Self> {
        let timer = Timer::new()?;
        watch(&registry, timer.as_fd().as_raw_fd(), WAKE)?;
        listeners
            .iter()
            .try_for_each(|listener| watch(&registry, listener.as_raw_fd(), LISTENER))?;
        Ok(Self {
            role,
            network: Network::new(registry, settings),
            listeners,
            origin: Instant::now(),
            timer,
            armed: None,
        })
    }

    /// Time during which we could not run does not count, or Ctrl-Z would time everybody out.
    pub fn now(&mut self) -> Time {
        let now = self.origin.elapsed();
        let Some(armed) = self.armed.filter(|armed| now > *armed + SUSPENDED) else {
            return now;
        };
        self.origin += now - armed;
        armed
    }

    /// Takes in what a poll found.
    pub fn take(&mut self, events: &Events, now: Time) {
        self.network.sockets.catch_up(&mut At(&mut self.role, now));
        for event in events {
            match event.token() {
                WAKE => {}
                LISTENER => self.accept(now),
                _ if self.network.ready(event, &mut At(&mut self.role, now)) => {}
                Token(token) => self.role.ready(token, &mut self.network, now),
            }
        }
    }

    /// Lets the state machine act, and sets the timer.
    pub fn settle(&mut self, now: Time) {
        let mut is_behind = true;
        // Bounded, so that a busy peer cannot keep the sockets from their turn.
        for _ in 0..16 {
            self.role.advance(&mut self.network, now);
            self.perform();
            is_behind = self.network.flush(&mut At(&mut self.role, now));
            if !is_behind {
                break;
            }
        }
        if self.role.is_over() {
            self.shut_down();
        }
        self.armed = self.armed.filter(|armed| *armed > now);
        let deadline = if is_behind || self.network.is_behind() {
            Some(now)
        } else {
            self.role.poll_timeout()
        };
        if let Some(deadline) =
            deadline.filter(|deadline| self.armed.is_none_or(|armed| *deadline < armed))
        {
            self.armed = self
                .timer
                .set(deadline.saturating_sub(now))
                .then_some(deadline);
        }
    }

    /// Closes every port and connection.
    pub fn shut_down(&mut self) {
        self.listeners.clear();
        self.network.shut_down();
    }

    fn perform(&mut self) {
        while let Some(action) = self.role.poll_action() {
            self.network.perform(action);
        }
    }

    fn accept(&mut self, now: Time) {
        for index in 0..self.listeners.len() {
            while let Some(accepted) = listen::accept(&self.listeners[index]).transpose() {
                let Ok((socket, from)) =
                    accepted.inspect_err(|error| self.role.cannot_accept(error, now))
                else {
                    break;
                };
                let id = self
                    .role
                    .links()
                    .handle_accepted(Path::Tcp, Some(from.ip()), now);
                self.network.sockets.add_link(id, socket);
                // A node's hello is usually there already, and sets it apart from any strangers behind it.
                self.network.sockets.read(id, &mut At(&mut self.role, now));
                self.perform();
            }
        }
    }
}
