//! Stream sockets that never block, over TCP or within the machine.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use bytes::{Buf, Bytes};
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustc_hash::FxHashMap;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{Receiver, system};
use crate::link::{Cause, ConnectionId, Destination};
use crate::util::chunks::Chunks;

/// Small enough to stay in the cache between the kernel's copy and ours.
const READ_SIZE: usize = 256 << 10;
/// Enough to learn where a large message belongs, so that the rest of it is received in place. Most jobs
/// never fill this much, and are spared the pages of more.
const SMALL_READ_SIZE: usize = 16 << 10;
/// How many reads one connection gets before others have their turn.
const READS_PER_TURN: usize = 8;
const PIECES_PER_WRITE: usize = 64;

/// A table of connections, polled edge-triggered.
pub struct Sockets {
    registry: Registry,
    /// How long a link is idle before the kernel probes the other end.
    keepalive_time: Duration,
    connections: FxHashMap<ConnectionId, Connection>,
    buffer: Vec<u8>,
    /// Those that have bytes to send or to acknowledge at the next flush.
    to_flush: Vec<ConnectionId>,
    /// Those that used up their turn, and may have more to read.
    deferred_reads: Vec<ConnectionId>,
    /// Those that ended, until the next flush reports them.
    ended: Vec<(ConnectionId, Cause)>,
}

impl Sockets {
    /// `timeout` is how long an unreachable node is waited for.
    pub(super) fn new(registry: Registry, timeout: Duration) -> Self {
        Self {
            registry,
            keepalive_time: (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(10)),
            connections: FxHashMap::default(),
            buffer: vec![0; SMALL_READ_SIZE],
            to_flush: Vec::new(),
            deferred_reads: Vec::new(),
            ended: Vec::new(),
        }
    }

    /// Where other descriptors can be polled too.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Takes an accepted connection of a link.
    pub fn add_link(&mut self, id: ConnectionId, socket: Socket) {
        match self.enable_keepalive(&socket) {
            Ok(()) => self.add(id, Connection::new(socket)),
            Err(error) => self.fail(id, error),
        }
    }

    /// Takes a connection that brings requests. It is not read while its replies are backed up.
    pub fn add_client(&mut self, id: ConnectionId, socket: Socket, is_tcp: bool) {
        let connection = Connection {
            pauses_when_blocked: true,
            wants_quick_ack: is_tcp,
            ..Connection::new(socket)
        };
        self.add(id, connection);
    }

    /// Reads what a connection has, whether or not a poll found it ready.
    pub fn read(&mut self, id: ConnectionId, receiver: &mut impl Receiver) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if connection.pauses_when_blocked && connection.is_blocked && !connection.has_hung_up {
            return;
        }
        for round in 0..READS_PER_TURN {
            let destination = receiver.destination(id);
            let room = destination.as_ref().map_or(0, |place| place.room);
            let size = if round == 0 || room >= SMALL_READ_SIZE {
                SMALL_READ_SIZE
            } else {
                READ_SIZE
            };
            if self.buffer.len() < size {
                self.buffer.resize(size, 0);
            }
            let buffer = &mut self.buffer[..size];
            let (appended, length) = match connection.receive(destination, buffer) {
                Ok((0, 0)) => return self.end(id, Cause::Closed),
                Ok(lengths) => lengths,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return self.fail(id, error),
            };
            if appended > 0 {
                receiver.handle_appended(id, appended);
            }
            if length > 0 {
                receiver.handle_bytes(id, &buffer[..length]);
            }
            if connection.wants_quick_ack {
                connection.owes_ack = true;
                self.to_flush.push(id);
            }
            if length < size && !connection.has_hung_up {
                // A short read has emptied the socket, so the next bytes bring a new event.
                return;
            }
        }
        self.deferred_reads.push(id);
    }

    /// Gives another turn to the connections that had more to read.
    pub fn read_deferred(&mut self, receiver: &mut impl Receiver) {
        for id in std::mem::take(&mut self.deferred_reads) {
            self.read(id, receiver);
        }
    }

    pub(super) fn has_deferred_reads(&self) -> bool {
        !self.deferred_reads.is_empty()
    }

    pub(super) fn dial(&mut self, id: ConnectionId, address: SocketAddr) {
        match self.begin_connecting(address) {
            Ok(socket) => {
                let connection = Connection {
                    is_connecting: true,
                    is_blocked: true,
                    ..Connection::new(socket)
                };
                self.add(id, connection);
            }
            Err(error) => self.fail(id, error),
        }
    }

    pub(super) fn write(&mut self, id: ConnectionId, bytes: Chunks) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if connection.queue.is_empty() {
            self.to_flush.push(id);
        }
        let pieces = bytes.into_iter().filter(|piece| !piece.is_empty());
        connection.queue.extend(pieces);
        connection.owes_ack = false;
    }

    /// What is still queued is sent if the kernel takes it at once.
    pub(super) fn close(&mut self, id: ConnectionId) {
        let Some(mut connection) = self.connections.remove(&id) else {
            return;
        };
        if !connection.is_connecting {
            let _ = connection.send();
        }
        // A forked child that has yet to exec keeps the socket open, and with it this registration.
        let descriptor = connection.socket.as_raw_fd();
        let _ = self.registry.deregister(&mut SourceFd(&descriptor));
    }

    pub(super) fn reset(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get(&id) {
            let _ = connection.socket.set_linger(Some(Duration::ZERO));
        }
        self.close(id);
    }

    pub(super) fn close_all(&mut self) {
        let ids: Vec<_> = self.connections.keys().copied().collect();
        for id in ids {
            self.close(id);
        }
    }

    pub(super) fn handle_event(
        &mut self,
        id: ConnectionId,
        event: &Event,
        receiver: &mut impl Receiver,
    ) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if connection.is_connecting {
            if let Ok(Some(error)) | Err(error) = connection.socket.take_error() {
                return self.fail(id, error);
            }
            connection.is_connecting = false;
            receiver.handle_connected(id);
        }
        connection.has_hung_up |= event.is_read_closed() || event.is_error();
        if event.is_writable() {
            self.to_flush.push(id);
        }
        if event.is_readable() || connection.has_hung_up {
            self.read(id, receiver);
        }
    }

    /// Writes what can be written, and reports the connections that ended. Returns whether any did.
    pub(super) fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        for index in 0..self.to_flush.len() {
            self.flush_one(self.to_flush[index], receiver);
        }
        // After all the replies, so that none of them waits for these system calls.
        for id in self.to_flush.drain(..) {
            if let Some(connection) = self.connections.get_mut(&id)
                && connection.owes_ack
            {
                connection.owes_ack = false;
                let _ = connection.socket.set_tcp_quickack(true);
            }
        }
        let any_ended = !self.ended.is_empty();
        for (id, cause) in self.ended.drain(..) {
            receiver.handle_closed(id, cause);
        }
        any_ended
    }

    fn flush_one(&mut self, id: ConnectionId, receiver: &mut impl Receiver) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if connection.is_connecting {
            return;
        }
        if let Err(error) = connection.flush(id, &self.registry) {
            // What the other end sent before it went away still counts.
            while let Ok(length @ 1..) = (&connection.socket).read(&mut self.buffer) {
                receiver.handle_bytes(id, &self.buffer[..length]);
            }
            self.fail(id, error);
        }
    }

    fn begin_connecting(&self, address: SocketAddr) -> io::Result<Socket> {
        let domain = Domain::for_address(address);
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        self.enable_keepalive(&socket)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    /// Has the kernel notice a machine that is cut off. A process that is only stopped does not count
    /// as one, because its kernel answers for it.
    fn enable_keepalive(&self, socket: &Socket) -> io::Result<()> {
        let keepalive = TcpKeepalive::new()
            .with_time(self.keepalive_time)
            .with_interval(Duration::from_secs(1));
        socket.set_tcp_keepalive(&keepalive)?;
        socket.set_tcp_user_timeout(Some(self.keepalive_time + Duration::from_secs(2)))
    }

    fn add(&mut self, id: ConnectionId, connection: Connection) {
        let descriptor = connection.socket.as_raw_fd();
        let source = &mut SourceFd(&descriptor);
        if let Err(error) = self
            .registry
            .register(source, token(id), connection.interest())
        {
            return self.fail(id, error);
        }
        self.connections.insert(id, connection);
    }

    fn fail(&mut self, id: ConnectionId, error: io::Error) {
        let cause = match error.kind() {
            io::ErrorKind::ConnectionRefused => Cause::Refused,
            io::ErrorKind::BrokenPipe => Cause::Closed,
            _ => Cause::Failed(system::cause(error)),
        };
        self.end(id, cause);
    }

    fn end(&mut self, id: ConnectionId, cause: Cause) {
        self.close(id);
        self.ended.push((id, cause));
    }
}

fn token(id: ConnectionId) -> Token {
    Token(id.0 as usize)
}

struct Connection {
    socket: Socket,
    queue: VecDeque<Bytes>,
    is_connecting: bool,
    /// Whether it is polled for writing. Usually not, since that wakes us for nothing.
    is_blocked: bool,
    /// Whether the other end has hung up, so that reading must go on to the end.
    has_hung_up: bool,
    /// Keeps one who sends requests and reads no replies from growing `queue` without bound.
    pauses_when_blocked: bool,
    /// libpmix leaves Nagle's algorithm on. After a request that has no reply, its next would wait
    /// 40 ms for our kernel's delayed acknowledgement.
    wants_quick_ack: bool,
    /// Whether it wants one, and nothing was written since the last read.
    owes_ack: bool,
}

impl Connection {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            queue: VecDeque::new(),
            is_connecting: false,
            is_blocked: false,
            has_hung_up: false,
            pauses_when_blocked: false,
            wants_quick_ack: false,
            owes_ack: false,
        }
    }

    fn interest(&self) -> Interest {
        if self.is_blocked {
            Interest::READABLE | Interest::WRITABLE
        } else {
            Interest::READABLE
        }
    }

    /// Reads into the destination, and what follows into `buffer`. Returns how much each was given.
    fn receive(
        &self,
        destination: Option<Destination<'_>>,
        buffer: &mut [u8],
    ) -> io::Result<(usize, usize)> {
        let Some(Destination { message, room }) = destination else {
            return Ok((0, (&self.socket).read(buffer)?));
        };
        let part = |start: *mut u8, iov_len| libc::iovec {
            iov_base: start.cast(),
            iov_len,
        };
        let unused = &mut message.spare_capacity_mut()[..room];
        let parts = [
            part(unused.as_mut_ptr().cast(), room),
            part(buffer.as_mut_ptr(), buffer.len()),
        ];
        // SAFETY: both parts are borrowed for writing, with these lengths.
        let length = unsafe { libc::readv(self.socket.as_raw_fd(), parts.as_ptr(), 2) };
        let length = usize::try_from(length).map_err(|_| io::Error::last_os_error())?;
        let appended = length.min(room);
        // SAFETY: the kernel has filled so much of the spare capacity.
        unsafe { message.set_len(message.len() + appended) };
        Ok((appended, length - appended))
    }

    /// Sends what it can, and polls for writing only while something is left.
    fn flush(&mut self, id: ConnectionId, registry: &Registry) -> io::Result<()> {
        self.send()?;
        let is_blocked = !self.queue.is_empty();
        if self.is_blocked != is_blocked {
            self.is_blocked = is_blocked;
            // Registering again also reports the bytes that came while reading was paused.
            let descriptor = self.socket.as_raw_fd();
            registry.reregister(&mut SourceFd(&descriptor), token(id), self.interest())?;
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        while !self.queue.is_empty() {
            let mut slices = [IoSlice::new(&[]); PIECES_PER_WRITE];
            for (slice, piece) in slices.iter_mut().zip(&self.queue) {
                *slice = IoSlice::new(piece);
            }
            let slices = &slices[..self.queue.len().min(PIECES_PER_WRITE)];
            let mut sent = match self
                .socket
                .send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
            {
                Ok(sent) => sent,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            while let Some(piece) = self.queue.pop_front_if(|piece| piece.len() <= sent) {
                sent -= piece.len();
            }
            if let Some(piece) = self.queue.front_mut() {
                piece.advance(sent);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[derive(Default)]
    struct Collector {
        bytes: Vec<u8>,
        /// How many of them came in place.
        appended: usize,
    }

    impl Receiver for Collector {
        fn handle_ucx_accepted(&mut self) -> ConnectionId {
            unreachable!("sockets have no UCX")
        }

        fn handle_connected(&mut self, _: ConnectionId) {}

        fn handle_bytes(&mut self, _: ConnectionId, bytes: &[u8]) {
            self.bytes.extend(bytes);
        }

        fn destination(&mut self, _: ConnectionId) -> Option<Destination<'_>> {
            let message = &mut self.bytes;
            let room = message.capacity() - message.len();
            (room > 0).then_some(Destination { message, room })
        }

        fn handle_appended(&mut self, _: ConnectionId, length: usize) {
            self.appended += length;
        }

        fn handle_closed(&mut self, _: ConnectionId, cause: Cause) {
            panic!("{cause}");
        }
    }

    /// A table with one connection, and the other end of that.
    fn connected() -> (Sockets, ConnectionId, Socket) {
        let poll = mio::Poll::new().unwrap();
        let mut sockets = Sockets::new(poll.registry().try_clone().unwrap(), Duration::ZERO);
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        ours.set_nonblocking(true).unwrap();
        sockets.add_client(ConnectionId(1), ours, false);
        (sockets, ConnectionId(1), theirs)
    }

    #[test]
    fn bytes_fill_their_destination_and_the_rest_follows() {
        let (mut sockets, id, mut other) = connected();
        let mut received = Collector::default();
        received.bytes.reserve_exact(8);
        for part in ["in ", "place, and copied"] {
            other.write_all(part.as_bytes()).unwrap();
            sockets.read(id, &mut received);
        }
        assert_eq!(received.bytes, b"in place, and copied");
        assert_eq!(received.appended, 8);
    }

    #[test]
    fn a_client_is_not_read_while_its_replies_are_backed_up() {
        let (mut sockets, id, mut client) = connected();
        let mut received = Collector::default();

        let mut unread = 8 << 20;
        sockets.write(id, vec![vec![0; unread].into()]);
        sockets.flush(&mut received);
        client.write_all(b"request").unwrap();
        sockets.read(id, &mut received);
        assert_eq!(received.bytes, b"");

        while unread > 0 {
            unread -= client.read(&mut [0; 1 << 16]).unwrap();
            sockets.flush_one(id, &mut received);
        }
        sockets.read(id, &mut received);
        assert_eq!(received.bytes, b"request");
    }
}
