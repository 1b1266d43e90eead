//! One turn of the event loop: descriptors that are ready go into a state machine, and its actions
//! go out to the network.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Registry, Token};
use socket2::Socket;

use super::timer::Timer;
use crate::error::{Error, Result};
use crate::link::{Action, Cause, ConnectionId, Destination, Links};
use crate::settings::{Path, Settings};
use crate::transport::{FIRST_OTHER_TOKEN, Network, Receiver, listen, system};
use crate::util::time::Time;

/// For descriptors whose only job is to end a poll: the timer and the waker.
pub const WAKE: Token = Token(FIRST_OTHER_TOKEN + 1);
const LISTENER: Token = Token(FIRST_OTHER_TOKEN + 2);
/// A role numbers its own descriptors from here.
pub const FIRST_ROLE_TOKEN: usize = FIRST_OTHER_TOKEN + 3;
/// A timer that is overdue by more than this means that the process was stopped.
const SUSPENSION: Duration = Duration::from_secs(1);
/// Bounds one [`Engine::advance`], so that a busy peer cannot keep the sockets from their turn.
const MAX_ROUNDS: usize = 16;

/// A state machine, with what only the runtime can do for it.
pub trait Role: Send + 'static {
    /// Takes the events of its links' connections.
    fn links(&mut self) -> &mut Links;
    /// Acts on all the input so far, and on the time.
    fn advance(&mut self, network: &mut Network, now: Time);
    /// The next piece of work for the network.
    fn poll_action(&mut self) -> Option<Action>;
    /// When [`Self::advance`] is next needed, if no input comes first.
    fn poll_timeout(&self) -> Option<Time>;
    /// Whether a caller who waits would find something.
    fn has_output(&self) -> bool;
    /// Whether it has no more use for its ports. Left open with nobody polling, they would look like a
    /// stopped process, which is waited for.
    fn is_over(&self) -> bool {
        false
    }
    /// Ends the job.
    fn fail(&mut self, error: &Error, now: Time);
    /// Links can no longer be accepted.
    fn handle_accept_error(&mut self, error: &Error, now: Time) {
        self.fail(error, now);
    }
    /// One of its own descriptors is ready.
    fn handle_ready(&mut self, _token: usize, _network: &mut Network, _now: Time) {}
    /// Bytes have arrived on any connection.
    fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        self.links().handle_bytes(id, bytes, now);
    }
    /// Any connection is over.
    fn handle_closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        self.links().handle_closed(id, cause, now);
    }
}

/// A role and the current time, which together take the network's events.
pub struct RoleReceiver<'a, R> {
    role: &'a mut R,
    now: Time,
}

impl<'a, R> RoleReceiver<'a, R> {
    pub fn new(role: &'a mut R, now: Time) -> Self {
        Self { role, now }
    }
}

impl<R: Role> Receiver for RoleReceiver<'_, R> {
    fn handle_ucx_accepted(&mut self) -> ConnectionId {
        self.role.links().handle_accepted(Path::Ucx, None, self.now)
    }

    fn handle_connected(&mut self, id: ConnectionId) {
        self.role.links().handle_connected(id, self.now);
    }

    fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.role.handle_bytes(id, bytes, self.now);
    }

    fn destination(&mut self, id: ConnectionId) -> Option<Destination<'_>> {
        self.role.links().destination(id)
    }

    fn handle_appended(&mut self, id: ConnectionId, length: usize) {
        self.role.links().handle_appended(id, length, self.now);
    }

    fn handle_closed(&mut self, id: ConnectionId, cause: Cause) {
        self.role.handle_closed(id, cause, self.now);
    }
}

/// Polls a descriptor for reading, edge-triggered.
pub fn watch(registry: &Registry, descriptor: RawFd, token: Token) -> Result<()> {
    registry
        .register(&mut SourceFd(&descriptor), token, Interest::READABLE)
        .map_err(|error| system::error("cannot poll", error))
}

/// A role with its network and its clock. After any input, call [`Self::advance`].
pub struct Engine<R> {
    pub role: R,
    pub network: Network,
    listeners: Vec<Socket>,
    /// The role's time zero.
    origin: Instant,
    timer: Timer,
    /// When the timer fires. It is never moved later, since a needless wake-up costs less than a
    /// system call for each message.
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
        for listener in &listeners {
            watch(&registry, listener.as_raw_fd(), LISTENER)?;
        }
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
        if let Some(armed) = self.armed
            && now > armed + SUSPENSION
        {
            self.origin += now - armed;
            return armed;
        }
        now
    }

    /// Takes in what a poll found.
    pub fn handle_events(&mut self, events: &Events, now: Time) {
        let receiver = &mut RoleReceiver::new(&mut self.role, now);
        self.network.sockets.read_deferred(receiver);
        for event in events {
            match event.token() {
                WAKE => {}
                LISTENER => self.accept(now),
                token if Network::owns(token) => {
                    self.network
                        .handle_event(event, &mut RoleReceiver::new(&mut self.role, now));
                }
                Token(token) => self.role.handle_ready(token, &mut self.network, now),
            }
        }
    }

    /// Lets the role act, sends what it has queued, and sets the timer.
    pub fn advance(&mut self, now: Time) {
        // Flushing can itself give the role input, such as a message from UCX or a failed write.
        let mut has_input = true;
        for _ in 0..MAX_ROUNDS {
            self.role.advance(&mut self.network, now);
            self.perform_actions();
            has_input = self
                .network
                .flush(&mut RoleReceiver::new(&mut self.role, now));
            if !has_input {
                break;
            }
        }
        if self.role.is_over() {
            self.shut_down();
        }
        let deadline = if has_input || self.network.has_deferred_work() {
            Some(now)
        } else {
            self.role.poll_timeout()
        };
        self.set_timer(deadline, now);
    }

    /// Closes every port and connection.
    pub fn shut_down(&mut self) {
        self.listeners.clear();
        self.network.shut_down();
    }

    fn set_timer(&mut self, deadline: Option<Time>, now: Time) {
        self.armed = self.armed.filter(|armed| *armed > now);
        if let Some(deadline) = deadline
            && self.armed.is_none_or(|armed| deadline < armed)
        {
            let is_set = self.timer.set(deadline.saturating_sub(now));
            self.armed = is_set.then_some(deadline);
        }
    }

    fn perform_actions(&mut self) {
        while let Some(action) = self.role.poll_action() {
            self.network.perform(action);
        }
    }

    fn accept(&mut self, now: Time) {
        for index in 0..self.listeners.len() {
            if let Err(error) = self.accept_from(index, now) {
                self.role.handle_accept_error(&error, now);
            }
        }
    }

    fn accept_from(&mut self, listener: usize, now: Time) -> Result<()> {
        while let Some((socket, from)) = listen::accept(&self.listeners[listener])? {
            let links = self.role.links();
            let id = links.handle_accepted(Path::Tcp, Some(from.ip()), now);
            self.network.sockets.add_link(id, socket);
            // A node's hello is usually there already, so it is answered before strangers can crowd it out.
            self.network
                .sockets
                .read(id, &mut RoleReceiver::new(&mut self.role, now));
            self.perform_actions();
        }
        Ok(())
    }
}
