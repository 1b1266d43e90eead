//! Stream sockets that never block: links over TCP, and clients over TCP and Unix sockets.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use bytes::{Buf, Bytes};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustc_hash::FxHashMap;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{Receiver, system};
use crate::link::{Cause, ConnectionId};
use crate::util::chunks::Chunks;

/// Small enough to stay in the cache between the kernel's copy and ours.
const READ_SIZE: usize = 256 << 10;
/// Most jobs never fill this much, and are spared the pages of more.
const FIRST_READ_SIZE: usize = 16 << 10;
/// How many reads one connection gets before others have their turn.
const READS_PER_TURN: usize = 8;
const PIECES_PER_WRITE: usize = 64;

struct Connection {
    socket: Socket,
    queue: VecDeque<Bytes>,
    connecting: bool,
    /// Whether it is polled for room to write. Usually not, since that wakes us for nothing.
    blocked: bool,
    /// Whether the other end has hung up, so that reading must go on to the end.
    hung_up: bool,
    /// libpmix leaves Nagle's algorithm on, and so waits 40 ms for an acknowledgement that no reply carries.
    wants_quick_ack: bool,
    unanswered: bool,
}

/// A table of connections, polled edge-triggered.
pub struct Sockets {
    registry: Registry,
    patience: Duration,
    connections: FxHashMap<ConnectionId, Connection>,
    buffer: Vec<u8>,
    /// Those that were read from or written to since the last flush.
    touched: Vec<ConnectionId>,
    /// Those that may have more to read.
    unread: Vec<ConnectionId>,
    failed: Vec<(ConnectionId, Cause)>,
}

impl Sockets {
    /// `timeout` is how long an unreachable node is waited for.
    pub(super) fn new(registry: Registry, timeout: Duration) -> Self {
        let patience = (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(10));
        let (connections, touched, unread, failed) = Default::default();
        Self {
            registry,
            patience,
            connections,
            buffer: vec![0; FIRST_READ_SIZE],
            touched,
            unread,
            failed,
        }
    }

    /// Where other descriptors can be polled too.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Takes an accepted connection of a link.
    pub fn add_link(&mut self, id: ConnectionId, socket: Socket) {
        let added = self
            .watch_over(&socket)
            .and_then(|()| self.add(id, socket, false, false));
        self.check(id, added);
    }

    /// Takes a client's connection.
    pub fn add_client(&mut self, id: ConnectionId, socket: Socket, is_tcp: bool) {
        let added = self.add(id, socket, false, is_tcp);
        self.check(id, added);
    }

    /// Reads what a connection has, whether or not it was said to be ready.
    pub fn read(&mut self, id: ConnectionId, receiver: &mut impl Receiver) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        // A client that does not read its replies is not read either.
        if id.is_client() && connection.blocked && !connection.hung_up {
            return;
        }
        for _ in 0..READS_PER_TURN {
            match (&connection.socket).read(&mut self.buffer) {
                Ok(0) => return self.end(id, Cause::Closed),
                Ok(length) => {
                    receiver.received(id, &self.buffer[..length]);
                    connection.unanswered = connection.wants_quick_ack;
                    self.touched.extend(connection.unanswered.then_some(id));
                    if length == self.buffer.len() {
                        self.buffer.resize(READ_SIZE, 0);
                    } else if !connection.hung_up {
                        return;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return self.check(id, Err(error)),
            }
        }
        self.unread.push(id);
    }

    /// Gives the connections that had more to read another turn.
    pub fn catch_up(&mut self, receiver: &mut impl Receiver) {
        std::mem::take(&mut self.unread)
            .into_iter()
            .for_each(|id| self.read(id, receiver));
    }

    pub(super) fn is_behind(&self) -> bool {
        !self.unread.is_empty()
    }

    pub(super) fn dial(&mut self, id: ConnectionId, address: SocketAddr) {
        let dialed = Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )
        .and_then(|socket| {
            socket.set_tcp_nodelay(true)?;
            self.watch_over(&socket)?;
            match socket.connect(&address.into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                _ => self.add(id, socket, true, false),
            }
        });
        self.check(id, dialed);
    }

    pub(super) fn write(&mut self, id: ConnectionId, bytes: Chunks) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        self.touched
            .extend(connection.queue.is_empty().then_some(id));
        connection
            .queue
            .extend(bytes.into_iter().filter(|piece| !piece.is_empty()));
        connection.unanswered = false;
    }

    /// Last words are sent if there is room for them.
    pub(super) fn close(&mut self, id: ConnectionId) {
        if let Some(mut connection) = self.connections.remove(&id) {
            let _ = connection.connecting || connection.send().is_ok();
            // A forked child that has yet to exec keeps the socket open, and with it this registration.
            let _ = self
                .registry
                .deregister(&mut SourceFd(&connection.socket.as_raw_fd()));
        }
    }

    pub(super) fn reset(&mut self, id: ConnectionId) {
        self.connections
            .get(&id)
            .map(|connection| connection.socket.set_linger(Some(Duration::ZERO)));
        self.close(id);
    }

    pub(super) fn close_all(&mut self) {
        self.connections
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.close(id));
    }

    pub(super) fn ready(
        &mut self,
        id: ConnectionId,
        event: &mio::event::Event,
        receiver: &mut impl Receiver,
    ) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if connection.connecting {
            if let Some(error) = connection.socket.take_error().unwrap_or_else(Some) {
                return self.check(id, Err(error));
            }
            connection.connecting = false;
            receiver.connected(id);
        }
        connection.hung_up |= event.is_read_closed() || event.is_error();
        self.touched.extend(event.is_writable().then_some(id));
        if event.is_readable() || connection.hung_up {
            self.read(id, receiver);
        }
    }

    /// Writes what can be written, and reports the connections that ended. Returns whether any did.
    pub(super) fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        for index in 0..self.touched.len() {
            let id = self.touched[index];
            let Some(connection) = self
                .connections
                .get_mut(&id)
                .filter(|connection| !connection.connecting)
            else {
                continue;
            };
            if let Err(error) = connection
                .send()
                .and_then(|()| connection.poll_for_room(id, &self.registry))
            {
                // What it sent before it went away still counts.
                while let Ok(length @ 1..) = (&connection.socket).read(&mut self.buffer) {
                    receiver.received(id, &self.buffer[..length]);
                }
                self.check(id, Err(error));
            }
        }
        for id in &self.touched {
            if let Some(connection) = self
                .connections
                .get_mut(id)
                .filter(|connection| connection.unanswered)
            {
                connection.unanswered = false;
                let _ = connection.socket.set_tcp_quickack(true);
            }
        }
        self.touched.clear();
        let any = !self.failed.is_empty();
        self.failed
            .drain(..)
            .for_each(|(id, cause)| receiver.closed(id, cause));
        any
    }

    /// Has the kernel notice a peer that is cut off. It answers for a process that is only stopped.
    fn watch_over(&self, socket: &Socket) -> io::Result<()> {
        socket.set_tcp_keepalive(
            &TcpKeepalive::new()
                .with_time(self.patience)
                .with_interval(Duration::from_secs(1)),
        )?;
        socket.set_tcp_user_timeout(Some(self.patience + Duration::from_secs(2)))
    }

    fn add(
        &mut self,
        id: ConnectionId,
        socket: Socket,
        connecting: bool,
        wants_quick_ack: bool,
    ) -> io::Result<()> {
        self.registry.register(
            &mut SourceFd(&socket.as_raw_fd()),
            Token(id.0 as usize),
            interest(connecting),
        )?;
        let queue = VecDeque::new();
        self.connections.insert(
            id,
            Connection {
                socket,
                queue,
                connecting,
                blocked: connecting,
                hung_up: false,
                wants_quick_ack,
                unanswered: false,
            },
        );
        Ok(())
    }

    fn check(&mut self, id: ConnectionId, result: io::Result<()>) {
        match result {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                self.end(id, Cause::Refused)
            }
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.end(id, Cause::Closed),
            Err(error) => self.end(id, Cause::Failed(system::cause(error))),
        }
    }

    fn end(&mut self, id: ConnectionId, cause: Cause) {
        self.close(id);
        self.failed.push((id, cause));
    }
}

fn interest(blocked: bool) -> Interest {
    if blocked {
        Interest::READABLE | Interest::WRITABLE
    } else {
        Interest::READABLE
    }
}

impl Connection {
    fn send(&mut self) -> io::Result<()> {
        while !self.queue.is_empty() {
            let mut pieces = [IoSlice::new(&[]); PIECES_PER_WRITE];
            let count = pieces
                .iter_mut()
                .zip(&self.queue)
                .map(|(slot, piece)| *slot = IoSlice::new(piece))
                .count();
            let mut sent = match self
                .socket
                .send_vectored_with_flags(&pieces[..count], libc::MSG_NOSIGNAL)
            {
                Ok(sent) => sent,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            while let Some(piece) = self.queue.pop_front_if(|piece| piece.len() <= sent) {
                sent -= piece.len();
            }
            self.queue
                .front_mut()
                .into_iter()
                .for_each(|piece| piece.advance(sent));
        }
        Ok(())
    }

    /// Registering again also reports what came while a blocked client was not read.
    fn poll_for_room(&mut self, id: ConnectionId, registry: &Registry) -> io::Result<()> {
        if self.blocked != self.queue.is_empty() {
            return Ok(());
        }
        self.blocked = !self.blocked;
        registry.reregister(
            &mut SourceFd(&self.socket.as_raw_fd()),
            Token(id.0 as usize),
            interest(self.blocked),
        )
    }
}
