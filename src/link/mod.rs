//! Links: exactly-once, in-order messages between two nodes, over whichever path works.
//!
//! A link opens on first use. Reconnecting, and falling back from UCX to TCP to the hub's relay,
//! are one mechanism: pick the best path there is, and send again what is not acknowledged.
//!
//! Give [`Links`] its input with `handle_*` and `send`, call [`Links::advance`], and then take its
//! output with `poll_*`. It passes the input on to its parts:
//!
//! - `connections` dials, accepts and, with `handshake`, authenticates.
//! - `table` holds a `peer_link` for each peer, and knows which have work to do.
//! - A link's `search` looks for a connection, and its `liveness` says when to stop waiting for one.
//! - A link's `transfer` turns messages into a `stream` of `frame`s, and back.

mod buffer_pool;
mod connections;
mod frame;
mod handshake;
mod liveness;
mod peer_link;
mod search;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod transfer;
mod types;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;

use self::buffer_pool::BufferPool;
use self::connections::{Authenticated, Connections};
use self::peer_link::{Context, Link, Lost};
pub use self::stream::Destination;
use self::table::LinkTable;
use self::types::NO_ANSWER;
pub use self::types::{
    Action, Address, Cause, ConnectionId, Endpoints, Event, Identity, Outage, Route,
};
use crate::error::{Error, Result};
use crate::job::NodeId;
use crate::limits;
use crate::settings::Path;
use crate::util::chunks::{Chunks, total_length};
use crate::util::time::{Time, earliest};

/// All the links of one node, or of the hub.
#[derive(Debug)]
pub struct Links {
    /// Where the buffers of large messages come from.
    pub pool: BufferPool,
    table: LinkTable,
    context: Context,
    /// The bytes that all links hold of messages that are not yet whole.
    partial_bytes: usize,
}

impl Links {
    /// No link is open yet.
    pub fn new(identity: Identity) -> Self {
        Self {
            pool: BufferPool::default(),
            table: LinkTable::new(identity.node),
            context: Context {
                connections: Connections::new(&identity),
                identity,
                events: VecDeque::new(),
                relaying: 0,
            },
            partial_bytes: 0,
        }
    }

    /// Lets nodes numbered below `nodes` in.
    pub fn admit(&mut self, nodes: u32) {
        self.table.admit(nodes);
    }

    /// Changes how long a silent hub link is waited for.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.context.identity.timeout = timeout;
    }

    /// From now on, links try UCX first.
    pub fn use_ucx(&mut self, own_address: Bytes) {
        self.context.connections.set_ucx_address(own_address);
    }

    /// Says where a peer is.
    pub fn set_endpoints(&mut self, peer: NodeId, endpoints: Endpoints, now: Time) {
        if let Some(link) = self.table.edit(peer, &self.context.identity) {
            link.set_endpoints(endpoints, &mut self.context, now);
        }
    }

    /// Starts to look for a path, ahead of the first message.
    pub fn open(&mut self, peer: NodeId, now: Time) {
        if let Some(link) = self.table.edit(peer, &self.context.identity) {
            link.open(now);
        }
    }

    /// Dials all of a peer's addresses again, only to see which of them answer.
    pub fn probe(&mut self, peer: NodeId, now: Time) {
        if let Some(link) = self.table.edit(peer, &self.context.identity) {
            link.probe(now);
        }
    }

    /// Queues a message. It is dropped if the peer has left.
    pub fn send(&mut self, peer: NodeId, message: Chunks, now: Time) {
        let Some(link) = self.table.edit(peer, &self.context.identity) else {
            return;
        };
        let length = total_length(&message);
        let backlog = link.transfer().backlog() as usize;
        let max_backlog = self.context.identity.memory_limit.saturating_mul(2);
        let fits = limits::check("bytes in a message", length, limits::MESSAGE)
            .and_then(|()| limits::check("bytes waiting to be sent", backlog, max_backlog));
        match fits {
            Ok(()) => link.send(message, now),
            Err(error) => self.break_link(peer, error),
        }
    }

    /// Drops the link to a peer that has left, with all that it had yet to deliver.
    pub fn forget(&mut self, peer: NodeId) {
        if let Some(link) = self.table.forget(peer) {
            self.partial_bytes -= link.transfer().partial_bytes();
            link.close(&mut self.context);
        }
    }

    /// Whether all that is left fits the window, so that [`Self::close_peer_links`] loses nothing.
    pub fn can_close_peer_links(&self) -> bool {
        let mut links = self.table.node_links();
        links.all(|(_, link)| link.transfer().fits_window())
    }

    /// Ends all links to other nodes without waiting for them: what they have not acknowledged goes
    /// once more through the hub, which stays.
    pub fn close_peer_links(&mut self) {
        let peers: Vec<_> = self.table.node_links().map(|(peer, _)| peer).collect();
        for peer in peers {
            if let Some(link) = self.table.edit(peer, &self.context.identity) {
                link.hand_over_to_hub(&mut self.context);
            }
            self.forget(peer);
        }
        self.table.admit(0);
    }

    /// Takes a connection from anybody, and returns its number.
    pub fn handle_accepted(
        &mut self,
        path: Path,
        source: Option<IpAddr>,
        now: Time,
    ) -> ConnectionId {
        let mut max_strangers = limits::STRANGERS;
        if self.context.identity.node == NodeId::HUB {
            // All the nodes of a job may call at once.
            max_strangers += self.table.absent();
        }
        let connections = &mut self.context.connections;
        connections.accept(path, source, max_strangers, now)
    }

    /// A dial has reached a listener.
    pub fn handle_connected(&mut self, id: ConnectionId, now: Time) {
        if let Some(peer) = self.context.connections.handle_connected(id, now)
            && let Some(link) = self.table.edit(peer, &self.context.identity)
        {
            link.handle_connected(id, now);
        }
    }

    /// Bytes have arrived.
    pub fn handle_bytes(&mut self, id: ConnectionId, mut bytes: &[u8], now: Time) {
        while !bytes.is_empty() && self.context.connections.is_handshaking(id) {
            self.handle_handshake(id, &mut bytes, now);
        }
        if !bytes.is_empty()
            && let Some((peer, _)) = self.context.connections.decoder(id)
        {
            self.receive(peer, |link, pool, context| {
                link.handle_bytes(id, bytes, pool, context, now)
            });
        }
    }

    /// Where a connection's next bytes belong, if they continue a message. Whoever appends any must
    /// call [`Self::handle_appended`] next.
    pub fn destination(&mut self, id: ConnectionId) -> Option<Destination<'_>> {
        let (peer, decoder) = self.context.connections.decoder(id)?;
        let link = self.table.get_mut(peer)?;
        link.transfer_mut().destination(decoder)
    }

    /// So many bytes were appended to a connection's [destination](Self::destination).
    pub fn handle_appended(&mut self, id: ConnectionId, length: usize, now: Time) {
        let Some((peer, _)) = self.context.connections.decoder(id) else {
            return;
        };
        self.partial_bytes += length;
        self.receive(peer, |link, _, context| {
            if let Some((_, decoder)) = context.connections.decoder(id) {
                link.transfer_mut().handle_appended(decoder, length, now);
            }
            Ok(())
        });
    }

    /// Takes a frame that the hub passed on.
    pub fn handle_relayed(&mut self, peer: NodeId, frame: &[u8], now: Time) {
        self.receive(peer, |link, pool, context| {
            link.handle_relayed(frame, pool, context, now)
        });
    }

    /// A connection is over, and its transport has let go of it.
    pub fn handle_closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        if let Some((peer, path)) = self.context.connections.remove(id) {
            self.notify_closed(peer, id, path, cause, now);
        }
    }

    /// Does all that is due, and turns queued messages into frames.
    pub fn advance(&mut self, now: Time) {
        while let Some(id) = self.context.connections.poll_expired(now) {
            if let Some((peer, path)) = self.context.connections.reset(id) {
                self.notify_closed(peer, id, path, Cause::Failed(NO_ANSWER.into()), now);
            }
        }
        while let Some((peer, link)) = self.table.poll_ready(now) {
            match link.advance(&mut self.context, now) {
                Ok(Some(time)) => self.table.wake_at(peer, time),
                Ok(None) => {}
                Err(Lost) => self.forget(peer),
            }
        }
        self.pool.advance(now);
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([
            self.table.poll_timeout(),
            self.context.connections.poll_timeout(),
            self.pool.poll_timeout(),
        ])
    }

    /// The next event for the node or hub.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.context.events.pop_front()
    }

    /// The next piece of work for a transport.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.context.connections.poll_action()
    }

    /// Whether [`Self::poll_event`] has anything.
    pub fn has_events(&self) -> bool {
        !self.context.events.is_empty()
    }

    /// Whether [`Self::forget`] was called for a peer.
    pub fn has_forgotten(&self, peer: NodeId) -> bool {
        self.table.has_forgotten(peer)
    }

    /// Whether the other end of a hub link closed it, and has not come back.
    pub fn seems_gone(&self, peer: NodeId) -> bool {
        self.table.get(peer).is_none_or(Link::seems_gone)
    }

    /// The outage that [`Event::Unreachable`] announced, for as long as it lasts.
    pub fn outage(&self, peer: NodeId) -> Option<&Outage> {
        self.table.get(peer)?.outage()
    }

    /// The address that a peer's connection came from.
    pub fn source(&self, peer: NodeId) -> Option<IpAddr> {
        let connection = self.table.get(peer)?.connection()?;
        self.context.connections.source(connection)
    }

    /// How a peer is reached, and what was tried.
    pub fn route(&self, peer: NodeId) -> Route {
        self.table.get(peer).map(Link::route).unwrap_or_default()
    }

    /// For each link to another node that we sent on: the last path used, and how often one failed.
    pub fn usage(&self) -> impl Iterator<Item = (NodeId, Path, u32)> {
        self.table.usage()
    }

    fn handle_handshake(&mut self, id: ConnectionId, bytes: &mut &[u8], now: Time) {
        let connections = &mut self.context.connections;
        match connections.handle_handshake(id, bytes, |greeting| self.table.check(greeting)) {
            Ok(Some(other)) => self.handle_authenticated(id, other, now),
            Ok(None) => {}
            Err(error) => {
                tracing::debug!(%error, "refused a connection");
                if let Some((peer, path)) = connections.close(id) {
                    self.notify_closed(peer, id, path, Cause::Failed(error.message), now);
                }
            }
        }
    }

    fn handle_authenticated(&mut self, id: ConnectionId, other: Authenticated, now: Time) {
        let peer = other.greeting.from;
        // Checked only now, so that both ends learn of a difference, and no stranger can claim one.
        let version = other.greeting.check_wire_version();
        let Some(link) = self.table.edit(peer, &self.context.identity) else {
            self.context.connections.close(id);
            return;
        };
        link.handle_authenticated(id, other, &mut self.context, now);
        if let Err(error) = version {
            self.break_link(peer, error);
        }
    }

    /// Lets a link read frames, and drops it if they break the protocol or the memory limit.
    fn receive(
        &mut self,
        peer: NodeId,
        read: impl FnOnce(&mut Link, &mut BufferPool, &mut Context) -> Result<()>,
    ) {
        let Some(link) = self.table.edit(peer, &self.context.identity) else {
            return;
        };
        self.partial_bytes -= link.transfer().partial_bytes();
        let result = read(link, &mut self.pool, &mut self.context);
        self.partial_bytes += link.transfer().partial_bytes();
        let limit = self.context.identity.memory_limit;
        let fits = limits::check("bytes of unfinished messages", self.partial_bytes, limit);
        if let Err(error) = result.and(fits) {
            self.break_link(peer, error);
        }
    }

    fn notify_closed(
        &mut self,
        peer: NodeId,
        id: ConnectionId,
        path: Path,
        cause: Cause,
        now: Time,
    ) {
        if let Some(link) = self.table.edit(peer, &self.context.identity) {
            link.handle_closed(id, path, cause, &mut self.context, now);
        }
    }

    fn break_link(&mut self, peer: NodeId, error: Error) {
        self.forget(peer);
        self.context.events.push_back(Event::Broken(peer, error));
    }
}
