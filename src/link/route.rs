//! One link: which path carries it, and what to do when none does.

use std::time::Duration;

use super::frame::Decoder;
use super::search::{Route, Search};
use super::stream::{Incoming, Outgoing, WINDOW};
use super::{Action, Cause, ConnectionId, Event, Links, Outage, Timer};
use crate::error::Result;
use crate::job::NodeId;
use crate::limits;
use crate::settings::Path;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, earliest};

/// How long an acknowledgement waits for a frame to ride on.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_millis(200);
/// A path that acknowledges nothing for this long is given up.
const STALL: Duration = Duration::from_secs(3);
/// A link that needs the relay for this long is worth a message.
const RELAY_NOTICE: Duration = Duration::from_secs(2);
/// How long a process that seems gone gets to call in again.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// An authenticated connection.
#[derive(Clone, Copy, Debug)]
pub struct Direct {
    pub connection: ConnectionId,
    pub epoch: u32,
    pub path: Path,
    pub dialed_by_us: bool,
}

#[derive(Debug, Default)]
pub struct Link {
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    pub search: Search,
    pub direct: Option<Direct>,
    /// The highest epoch of any connection so far.
    pub epoch: u32,
    /// The process at the other end, once it has spoken.
    pub instance: Option<u64>,
    pub last_path: Option<Path>,
    reconnects: u32,
    last_break: Option<String>,
    /// Whether it is queued to be served.
    pub changed: bool,
    /// Since when a hub link has had no sign of life.
    pub down_since: Option<Time>,
    /// Why the other end of a hub link seems to be gone.
    pub seems_gone: Option<Cause>,
    /// Whether that end closed a connection, which no firewall does in its name.
    pub was_closed: bool,
    pub outage: Option<Outage>,
    relay_decoder: Decoder,
    relaying_since: Option<Time>,
    relay_noticed: bool,
    acknowledged: u64,
    acknowledge_at: Option<Time>,
    progress_at: Time,
    armed: Option<Time>,
}

impl Link {
    pub fn push(&mut self, message: Chunks, now: Time) {
        if self.outgoing.backlog() == 0 {
            self.progress_at = now;
        }
        self.outgoing.push(message);
    }

    pub fn is_relaying(&self) -> bool {
        self.relaying_since.is_some()
    }

    pub fn usage(&self) -> Option<(Path, u32)> {
        self.last_path.map(|path| (path, self.reconnects))
    }

    pub fn route(&self) -> Route {
        Route {
            path: self
                .direct
                .map(|direct| direct.path)
                .or(self.relaying_since.map(|_| Path::Relay)),
            dialed_by_us: self.direct.is_some_and(|direct| direct.dialed_by_us),
            reconnects: self.reconnects,
            last_break: self.last_break.clone(),
            attempts: self.search.attempts(self.direct.map(|direct| direct.path)),
        }
    }

    /// The next frame, if there is data or an acknowledgement to send.
    fn next_frame(&mut self, now: Time) -> Option<Chunks> {
        let pressing = self.incoming.received - self.acknowledged >= WINDOW / 4;
        if !(self.outgoing.can_send()
            || pressing
            || self.acknowledge_at.is_some_and(|time| time <= now))
        {
            return None;
        }
        (self.acknowledged, self.acknowledge_at) = (self.incoming.received, None);
        Some(self.outgoing.frame(self.acknowledged))
    }

    /// The old path may have lost frames, and acknowledgements too.
    fn change_path(&mut self, now: Time) {
        self.outgoing.rewind();
        self.progress_at = now;
        if self.incoming.received > 0 {
            self.acknowledge_at = Some(now);
        }
    }

    fn stalls_at(&self) -> Option<Time> {
        (self.direct.is_some() && self.outgoing.backlog() > 0).then_some(self.progress_at + STALL)
    }
}

impl Links {
    /// Takes a frame that the hub passed on. The peer evidently has no better path, so we dial it.
    pub fn handle_relayed(&mut self, peer: NodeId, frame: &[u8], now: Time) {
        let Some(link) = self.touch(peer) else { return };
        if link.direct.is_none() {
            link.search.want(now);
            link.search.relay_at = Some(now);
        }
        let mut decoder = std::mem::take(&mut link.relay_decoder);
        self.read_frames(peer, &mut decoder, frame, now);
        self.links
            .entry(peer)
            .and_modify(|link| link.relay_decoder = decoder);
    }

    /// Whether all that is left fits the window, so that [`Self::close_peer_links`] loses nothing.
    pub fn can_close_peer_links(&self) -> bool {
        self.links
            .iter()
            .all(|(peer, link)| *peer == NodeId::HUB || link.outgoing.backlog() <= WINDOW)
    }

    /// Ends all links to other nodes without waiting for them: what they have not acknowledged goes
    /// once more through the hub, which stays.
    pub fn close_peer_links(&mut self) {
        let peers: Vec<_> = self
            .links
            .keys()
            .copied()
            .filter(|peer| *peer != NodeId::HUB)
            .collect();
        for peer in peers {
            let Some(link) = self.links.get_mut(&peer) else {
                continue;
            };
            if link.search.awaits_ucx() && link.last_path.is_some_and(|path| path != Path::Ucx) {
                self.events
                    .push_back(Event::Fallback(peer, Path::Ucx, "no answer".into()));
            }
            link.outgoing.rewind();
            while link.outgoing.can_send() {
                self.events.push_back(Event::Relay(
                    peer,
                    link.outgoing.frame(link.incoming.received),
                ));
            }
            self.forget(peer);
        }
        self.admitted = 0;
    }

    pub(super) fn read_frames(
        &mut self,
        peer: NodeId,
        decoder: &mut Decoder,
        mut bytes: &[u8],
        now: Time,
    ) {
        self.touch(peer);
        let Some(link) = self.links.get_mut(&peer) else {
            return;
        };
        self.half_received -= link.incoming.held();
        let mut read = || -> Result<()> {
            while let Some(piece) = decoder.next(&mut bytes)? {
                if link.outgoing.acknowledge(piece.received)? {
                    link.progress_at = now;
                }
                if !piece.bytes.is_empty() {
                    link.acknowledge_at.get_or_insert(now + ACKNOWLEDGE_WITHIN);
                    let deliver = |message| self.events.push_back(Event::Message(peer, message));
                    link.incoming
                        .receive(piece.offset, piece.bytes, &mut self.pool, deliver)?;
                }
            }
            Ok(())
        };
        let result = read();
        self.half_received += link.incoming.held();
        let room = limits::check(
            "bytes of unfinished messages",
            self.half_received,
            self.identity.memory_limit,
        );
        if let Err(error) = result.and(room) {
            self.break_link(peer, error);
        }
    }

    /// Makes a connection the link's path, unless it has a better one. Both ends rank them alike.
    pub(super) fn adopt(&mut self, peer: NodeId, new: Direct, now: Time) {
        let we_are_lower = self.identity.node < peer;
        let merit = |direct: &Direct| {
            (
                direct.epoch,
                direct.path,
                direct.dialed_by_us == we_are_lower,
            )
        };
        let Some(link) = self.touch(peer) else {
            return self.close(new.connection);
        };
        link.search.succeeded(new.connection);
        if link.direct.is_some_and(|old| merit(&old) >= merit(&new)) {
            return self.supersede(peer, new.connection);
        }
        tracing::debug!(peer = peer.0, path = %new.path, "link is up");
        link.epoch = link.epoch.max(new.epoch);
        link.down_since = None;
        link.seems_gone = None;
        link.was_closed = false;
        link.outage = None;
        link.change_path(now);
        let mut pointless = link.search.cancel();
        pointless.extend(link.direct.replace(new).map(|old| old.connection));
        let was_relaying = link.relaying_since.take().is_some();
        self.relaying -= usize::from(was_relaying);
        pointless
            .into_iter()
            .for_each(|connection| self.supersede(peer, connection));
    }

    /// Notes that a connection of this link, open or still being dialed, is over.
    pub(super) fn lose(
        &mut self,
        peer: NodeId,
        connection: ConnectionId,
        path: Path,
        cause: Cause,
        now: Time,
    ) {
        let Some(link) = self.touch(peer) else { return };
        tracing::debug!(peer = peer.0, %path, %cause, "connection is over");
        let failed = matches!(cause, Cause::Failed(_));
        if link
            .direct
            .take_if(|direct| direct.connection == connection)
            .is_some()
        {
            if failed {
                (link.reconnects, link.last_break) = (link.reconnects + 1, Some(cause.to_string()));
            }
            link.seems_gone = (!failed).then(|| cause.clone());
            link.search.restart(path == Path::Ucx && failed, now);
        } else if link.search.dials().any(|dial| dial == connection) {
            let telling = link.search.is_likeliest(connection);
            link.search.failed(connection, cause.clone(), now);
            // Before the first contact, no address is known to be the right one.
            if !failed && telling && (link.instance.is_some() || link.search.all_failed()) {
                link.seems_gone = Some(cause.clone());
            }
        } else {
            return;
        }
        link.was_closed |= link.seems_gone == Some(Cause::Closed);
        if path == Path::Ucx && failed {
            self.events
                .push_back(Event::Fallback(peer, path, cause.to_string()));
        }
    }

    /// Brings a link up to date, and sets its next wake-up.
    pub(super) fn serve(&mut self, peer: NodeId, now: Time) {
        let vital = self.is_vital(peer);
        let Some(link) = self.links.get(&peer) else {
            return;
        };
        // A hub link relies on the kernel's keep-alive instead, which a stopped process still answers.
        if let Some(direct) = link
            .direct
            .filter(|_| !vital && link.stalls_at().is_some_and(|time| time <= now))
        {
            self.fail(direct.connection, "it stopped answering".into(), now);
        }
        let next_dial = self.search(peer, vital, now);
        let next_step = if vital {
            self.judge(peer, now)
        } else {
            self.consider_relay(peer, now)
        };

        let Some(link) = self.links.get_mut(&peer) else {
            return;
        };
        let path = link
            .direct
            .map(|direct| direct.path)
            .or(link.relaying_since.map(|_| Path::Relay));
        // What a peer leaves unacknowledged when it parts is repeated through the hub. That is no fallback.
        if link.outgoing.can_send()
            && (link.direct.is_some() || (path.is_some() && link.outgoing.has_news()))
        {
            link.last_path = path;
        }
        while let Some(frame) = path.and_then(|_| link.next_frame(now)) {
            match link.direct {
                Some(direct) => self
                    .actions
                    .push_back(Action::Write(direct.connection, frame)),
                None => self.events.push_back(Event::Relay(peer, frame)),
            }
        }

        link.changed = false;
        link.armed = link.armed.filter(|armed| *armed > now);
        let next = earliest([
            next_dial,
            next_step,
            path.and(link.acknowledge_at),
            link.stalls_at().filter(|_| !vital),
        ]);
        if let Some(next) = next.filter(|next| link.armed.is_none_or(|armed| *next < armed)) {
            link.armed = Some(next);
            self.timers.set(next, Timer::Link(peer));
        }
    }

    /// Dials what is due. Returns when more will be.
    fn search(&mut self, peer: NodeId, vital: bool, now: Time) -> Option<Time> {
        loop {
            let link = self.links.get_mut(&peer)?;
            let searching = link.direct.is_none()
                && (vital || link.outgoing.backlog() > 0 || link.search.is_wanted(now));
            let needs_endpoints =
                !vital && !link.search.has_endpoints() && (searching || link.search.is_probing());
            if needs_endpoints && !std::mem::replace(&mut link.search.asked, true) {
                self.events.push_back(Event::NeedEndpoints(peer));
            }
            let connection = ConnectionId(self.last_connection + 1);
            let Some(address) = link.search.dial(connection, searching, now) else {
                return link.search.next_dial(searching);
            };
            // A probe gets the lowest epoch, so that it displaces nothing.
            let epoch = if searching {
                link.epoch.saturating_add(1)
            } else {
                0
            };
            self.dial(peer, address, epoch, now);
        }
    }

    fn consider_relay(&mut self, peer: NodeId, now: Time) -> Option<Time> {
        let link = self
            .links
            .get_mut(&peer)
            .filter(|link| link.direct.is_none())?;
        let needed = link.outgoing.backlog() > 0
            || (link.acknowledge_at.is_some() && link.search.is_wanted(now));
        if !link.is_relaying() {
            let relay_at = link.search.relay_at.filter(|_| needed)?;
            if now < relay_at {
                return Some(relay_at);
            }
            link.relaying_since = Some(now);
            link.change_path(now);
            self.relaying += 1;
        }
        let unplanned = self.identity.prefer != Path::Relay && !link.relay_noticed;
        let notice_at = link.relaying_since.filter(|_| unplanned)? + RELAY_NOTICE;
        if now < notice_at {
            return Some(notice_at);
        }
        link.relay_noticed = true;
        self.events
            .push_back(Event::Fallback(peer, Path::Tcp, link.search.failures()));
        None
    }

    /// Tells a process that is gone from one that is cut off, and waits for the latter.
    fn judge(&mut self, peer: NodeId, now: Time) -> Option<Time> {
        let link = self
            .links
            .get_mut(&peer)
            .filter(|link| link.direct.is_none())?;
        let since = *link.down_since.get_or_insert(now);
        let verdict_at = since
            + if link.seems_gone.is_some() {
                LAST_CHANCE
            } else {
                self.identity.timeout
            };
        if now < verdict_at {
            return Some(verdict_at);
        }
        let attempts = link.search.failures();
        if link.was_closed && link.seems_gone.is_some() {
            self.events.push_back(Event::Lost(peer, attempts));
            self.forget(peer);
        } else if link.outage.is_none() {
            let outage = Outage {
                is_refused: link.seems_gone.is_some(),
                attempts,
            };
            link.outage = Some(outage.clone());
            self.events.push_back(Event::Unreachable(peer, outage));
        }
        None
    }

    /// Whether the other end of a hub link closed it, and has not come back.
    pub fn seems_gone(&self, peer: NodeId) -> bool {
        self.links
            .get(&peer)
            .is_none_or(|link| link.seems_gone.is_some())
    }
}
