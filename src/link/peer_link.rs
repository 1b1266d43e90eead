//! The link to one peer: which path carries it, and what to do when none does.

use std::collections::VecDeque;
use std::time::Duration;

use super::buffer_pool::BufferPool;
use super::connections::{Authenticated, Connections};
use super::frame::Decoder;
use super::liveness::{Liveness, Verdict};
use super::search::Search;
use super::transfer::Transfer;
use super::types::{Cause, ConnectionId, Endpoints, Event, Identity, NO_ANSWER, Outage, Route};
use crate::error::Result;
use crate::job::NodeId;
use crate::settings::Path;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, earliest};

/// A link that needs the relay for this long is worth a message.
const RELAY_WARNING_DELAY: Duration = Duration::from_secs(2);
/// The lowest epoch, so that a probe's connection displaces no other.
const PROBE_EPOCH: u32 = 0;

/// What all the links of one node or hub share.
#[derive(Debug)]
pub struct Context {
    pub identity: Identity,
    pub connections: Connections,
    pub events: VecDeque<Event>,
    /// How many links are on the relay.
    pub relaying: usize,
}

/// The other end of a hub link is gone, and the link is to be dropped.
pub struct Lost;

/// An authenticated connection.
#[derive(Clone, Copy, Debug)]
struct Direct {
    connection: ConnectionId,
    epoch: u32,
    path: Path,
    dialed_by_us: bool,
}

/// After any input, call [`Self::advance`].
#[derive(Debug)]
pub struct Link {
    peer: NodeId,
    is_hub_link: bool,
    transfer: Transfer,
    search: Search,
    liveness: Liveness,
    /// The connection that carries it now.
    direct: Option<Direct>,
    /// The highest epoch of any connection so far.
    epoch: u32,
    /// The process at the other end, once it has proved itself.
    instance: Option<u64>,
    relay_decoder: Decoder,
    relaying_since: Option<Time>,
    has_warned_of_relay: bool,
    /// The path that data last left on.
    last_path: Option<Path>,
    reconnects: u32,
    last_break: Option<String>,
}

impl Link {
    pub fn new(peer: NodeId, identity: &Identity) -> Self {
        Self {
            peer,
            is_hub_link: identity.is_hub_link(peer),
            transfer: Transfer::default(),
            search: Search::default(),
            liveness: Liveness::default(),
            direct: None,
            epoch: 0,
            instance: None,
            relay_decoder: Decoder::default(),
            relaying_since: None,
            has_warned_of_relay: false,
            last_path: None,
            reconnects: 0,
            last_break: None,
        }
    }

    /// Starts to look for a path, ahead of the first message.
    pub fn open(&mut self, now: Time) {
        self.search.want(now);
    }

    pub fn send(&mut self, message: Chunks, now: Time) {
        self.transfer.push(message, now);
    }

    pub fn probe(&mut self, now: Time) {
        self.search.probe(now);
    }

    /// Says where the peer is. Only the first call counts.
    pub fn set_endpoints(&mut self, mut endpoints: Endpoints, context: &mut Context, now: Time) {
        if self.search.has_endpoints() {
            return;
        }
        if self.is_hub_link {
            endpoints.ucx = None;
        } else if context.identity.prefer == Path::Relay {
            endpoints = Endpoints::default();
        } else if !context.connections.has_ucx() {
            endpoints.ucx = None;
        } else if endpoints.ucx.is_none() {
            self.warn(Path::Ucx, "that node does not run UCX".into(), context);
        }
        // Only the higher node dials UCX. When both do at once and a connection then fails, an
        // assertion in UCX 1.13 aborts the process.
        let invites = endpoints.ucx.is_some() && context.identity.node < self.peer;
        if invites {
            endpoints.ucx = None;
            context.events.push_back(Event::Invite(self.peer));
        }
        // If other links need the relay, this one probably does too.
        let relay_at_once = context.relaying > 0;
        self.search
            .set_endpoints(endpoints, invites, relay_at_once, now);
    }

    /// One of its dials has reached a listener.
    pub fn handle_connected(&mut self, connection: ConnectionId, now: Time) {
        if self.instance.is_some() && self.search.is_likeliest(connection) {
            self.liveness.handle_listener_reached(now);
        }
    }

    /// Makes a connection the link's path, unless it has a better one. Both ends rank them alike.
    pub fn handle_authenticated(
        &mut self,
        connection: ConnectionId,
        other: Authenticated,
        context: &mut Context,
        now: Time,
    ) {
        let new = Direct {
            connection,
            epoch: other.greeting.epoch,
            path: other.path,
            dialed_by_us: other.dialed_by_us,
        };
        self.instance = Some(other.greeting.instance);
        self.search.handle_success(connection, new.path);
        let we_are_lower = context.identity.node < self.peer;
        let merit = |direct: Direct| {
            let dialed_by_lower = direct.dialed_by_us == we_are_lower;
            (direct.epoch, direct.path, dialed_by_lower)
        };
        if self.direct.is_some_and(|old| merit(old) >= merit(new)) {
            return self.discard(connection, context);
        }

        tracing::debug!(peer = self.peer.0, path = %new.path, "link is up");
        self.epoch = self.epoch.max(new.epoch);
        self.liveness = Liveness::default();
        self.transfer.handle_path_change(now);
        self.stop_relaying(context);
        for dial in self.search.cancel() {
            self.discard(dial, context);
        }
        if let Some(old) = self.direct.replace(new) {
            self.discard(old.connection, context);
        }
    }

    /// Reads frames from one of its connections.
    pub fn handle_bytes(
        &mut self,
        connection: ConnectionId,
        bytes: &[u8],
        pool: &mut BufferPool,
        context: &mut Context,
        now: Time,
    ) -> Result<()> {
        let Some((peer, decoder)) = context.connections.decoder(connection) else {
            return Ok(());
        };
        let deliver = |message| context.events.push_back(Event::Message(peer, message));
        self.transfer
            .handle_frames(decoder, bytes, pool, deliver, now)
    }

    /// Reads a frame that the hub passed on. The peer evidently has no better path, so we dial it.
    pub fn handle_relayed(
        &mut self,
        frame: &[u8],
        pool: &mut BufferPool,
        context: &mut Context,
        now: Time,
    ) -> Result<()> {
        if self.direct.is_none() {
            self.search.want(now);
            self.search.allow_relay(now);
        }
        let deliver = |message| context.events.push_back(Event::Message(self.peer, message));
        self.transfer
            .handle_frames(&mut self.relay_decoder, frame, pool, deliver, now)
    }

    /// One of its connections, open or still being dialed, is over.
    pub fn handle_closed(
        &mut self,
        connection: ConnectionId,
        path: Path,
        cause: Cause,
        context: &mut Context,
        now: Time,
    ) {
        tracing::debug!(peer = self.peer.0, %path, %cause, "connection is over");
        let has_failed = matches!(cause, Cause::Failed(_));
        let ucx_failed = has_failed && path == Path::Ucx;
        if self.connection() == Some(connection) {
            self.direct = None;
            if has_failed {
                self.reconnects += 1;
                self.last_break = Some(cause.to_string());
            }
            self.liveness.handle_ended(&cause);
            self.search.restart(ucx_failed, now);
        } else if self.search.is_dialing(connection) {
            let was_likeliest = self.search.is_likeliest(connection);
            self.search.handle_failure(connection, cause.clone(), now);
            // Before the first contact, no address is known to be the right one.
            let is_conclusive = self.instance.is_some() || self.search.all_failed();
            if !has_failed && was_likeliest && is_conclusive {
                // A node that finishes while it is cut off closes the hub's dial, and has not died.
                let we_are_hub = context.identity.node == NodeId::HUB;
                let sign = if we_are_hub { &Cause::Refused } else { &cause };
                self.liveness.handle_ended(sign);
            }
        } else {
            return;
        }
        if ucx_failed {
            self.warn(Path::Ucx, cause.to_string(), context);
        }
    }

    /// Dials and sends what is due. Returns when it next needs to be called.
    pub fn advance(
        &mut self,
        context: &mut Context,
        now: Time,
    ) -> std::result::Result<Option<Time>, Lost> {
        if let Some(direct) = self.direct
            && self.stalls_at().is_some_and(|time| time <= now)
        {
            context.connections.close(direct.connection);
            let cause = Cause::Failed("it stopped answering".into());
            self.handle_closed(direct.connection, direct.path, cause, context, now);
        }
        let next_dial = self.dial_due(context, now);
        let next_fallback = if self.direct.is_some() {
            None
        } else if self.is_hub_link {
            self.check_liveness(context, now)?
        } else {
            self.fall_back_to_relay(context, now)
        };
        let next_ack = self.send_frames(context, now);
        Ok(earliest([
            next_dial,
            next_fallback,
            next_ack,
            self.stalls_at(),
        ]))
    }

    /// Sends once more, through the hub, what the peer has not acknowledged. [`Self::close`] follows.
    pub fn hand_over_to_hub(&mut self, context: &mut Context) {
        if self.search.awaits_ucx() && self.last_path.is_some_and(|path| path != Path::Ucx) {
            self.warn(Path::Ucx, NO_ANSWER.into(), context);
        }
        for frame in self.transfer.last_frames() {
            context.events.push_back(Event::Relay(self.peer, frame));
        }
    }

    /// Closes its connections.
    pub fn close(mut self, context: &mut Context) {
        self.stop_relaying(context);
        for connection in self.search.dials().chain(self.connection()) {
            context.connections.close(connection);
        }
    }

    pub fn transfer(&self) -> &Transfer {
        &self.transfer
    }

    pub fn transfer_mut(&mut self) -> &mut Transfer {
        &mut self.transfer
    }

    /// The connection that carries it now.
    pub fn connection(&self) -> Option<ConnectionId> {
        self.direct.map(|direct| direct.connection)
    }

    pub fn instance(&self) -> Option<u64> {
        self.instance
    }

    pub fn seems_gone(&self) -> bool {
        self.liveness.seems_gone()
    }

    pub fn outage(&self) -> Option<&Outage> {
        self.liveness.outage()
    }

    /// The last path that we sent on, and how often one failed.
    pub fn usage(&self) -> Option<(Path, u32)> {
        self.last_path.map(|path| (path, self.reconnects))
    }

    pub fn route(&self) -> Route {
        Route {
            path: self.path(),
            dialed_by_us: self.direct.is_some_and(|direct| direct.dialed_by_us),
            reconnects: self.reconnects,
            last_break: self.last_break.clone(),
            attempts: self.search.attempts(),
        }
    }

    fn path(&self) -> Option<Path> {
        match self.direct {
            Some(direct) => Some(direct.path),
            None => self.relaying_since.and(Some(Path::Relay)),
        }
    }

    /// A hub link relies on the kernel's keep-alive instead, which a stopped process still answers.
    fn stalls_at(&self) -> Option<Time> {
        if self.is_hub_link || self.direct.is_none() {
            return None;
        }
        self.transfer.stalls_at()
    }

    /// Returns when the next dial is due.
    fn dial_due(&mut self, context: &mut Context, now: Time) -> Option<Time> {
        let is_in_use =
            self.is_hub_link || self.transfer.backlog() > 0 || self.search.is_wanted(now);
        let needs_path = self.direct.is_none() && is_in_use;
        if !self.is_hub_link && self.search.poll_needs_endpoints(needs_path) {
            context.events.push_back(Event::NeedEndpoints(self.peer));
        }
        let epoch = if needs_path {
            self.epoch.saturating_add(1)
        } else {
            PROBE_EPOCH
        };
        let dial = |address| context.connections.dial(self.peer, address, epoch, now);
        self.search.dial_due(needs_path, dial, now)
    }

    /// Returns when the other end of a hub link is next to be judged.
    fn check_liveness(
        &mut self,
        context: &mut Context,
        now: Time,
    ) -> std::result::Result<Option<Time>, Lost> {
        let attempts = || self.search.describe_failures();
        match self.liveness.judge(context.identity.timeout, attempts, now) {
            Verdict::WaitUntil(time) => Ok(Some(time)),
            Verdict::Unchanged => Ok(None),
            Verdict::Unreachable(outage) => {
                let event = Event::Unreachable(self.peer, outage);
                context.events.push_back(event);
                Ok(None)
            }
            Verdict::Lost(attempts) => {
                context.events.push_back(Event::Lost(self.peer, attempts));
                Err(Lost)
            }
        }
    }

    /// Moves to the relay once the dials have had their head start, and says so if that lasts.
    /// Returns when the next of those is due.
    fn fall_back_to_relay(&mut self, context: &mut Context, now: Time) -> Option<Time> {
        if self.relaying_since.is_none() {
            let owes_ack = self.transfer.ack_due().is_some() && self.search.is_wanted(now);
            if self.transfer.backlog() == 0 && !owes_ack {
                return None;
            }
            let relay_at = self.search.relay_at()?;
            if now < relay_at {
                return Some(relay_at);
            }
            self.relaying_since = Some(now);
            self.transfer.handle_path_change(now);
            context.relaying += 1;
        }
        if context.identity.prefer == Path::Relay || self.has_warned_of_relay {
            return None;
        }
        let warn_at = self.relaying_since? + RELAY_WARNING_DELAY;
        if now < warn_at {
            return Some(warn_at);
        }
        self.has_warned_of_relay = true;
        self.warn(Path::Tcp, self.search.describe_failures(), context);
        None
    }

    /// Returns when an acknowledgement is next due.
    fn send_frames(&mut self, context: &mut Context, now: Time) -> Option<Time> {
        let path = self.path()?;
        // What a peer leaves unacknowledged as it finishes is repeated through the hub. That is no fallback.
        if self.transfer.can_send() && (path != Path::Relay || self.transfer.has_fresh_bytes()) {
            self.last_path = Some(path);
        }
        while let Some(frame) = self.transfer.poll_frame(now) {
            match self.connection() {
                Some(connection) => context.connections.write(connection, frame),
                None => context.events.push_back(Event::Relay(self.peer, frame)),
            }
        }
        self.transfer.ack_due()
    }

    fn stop_relaying(&mut self, context: &mut Context) {
        if self.relaying_since.take().is_some() {
            context.relaying -= 1;
        }
    }

    /// Closes a connection that another has made pointless. The other end may not have that one yet,
    /// and on a hub link it would take an orderly close for our death.
    fn discard(&self, connection: ConnectionId, context: &mut Context) {
        if self.is_hub_link {
            context.connections.reset(connection);
        } else {
            context.connections.close(connection);
        }
    }

    /// Reports that a path to the peer does not work.
    fn warn(&self, path: Path, reason: String, context: &mut Context) {
        let event = Event::Fallback(self.peer, path, reason);
        context.events.push_back(event);
    }
}
