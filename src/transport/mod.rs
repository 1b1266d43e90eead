//! Real connections: the sockets and the UCX worker that carry out a state machine's actions.

pub mod listen;
mod sockets;
pub mod system;
pub mod ucx;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub use self::sockets::Sockets;
use self::ucx::Ucx;
use crate::error::Result;
use crate::link::{Action, Address, Cause, ConnectionId, Destination};
use crate::settings::Settings;

/// A connection's token is its number. Everything else that is polled has one from here up.
pub const FIRST_OTHER_TOKEN: usize = 1 << 48;
const UCX: Token = Token(FIRST_OTHER_TOKEN);

/// Takes what happens on connections.
pub trait Receiver {
    /// Somebody has opened a channel over UCX. Returns the number that it is to have.
    fn handle_ucx_accepted(&mut self) -> ConnectionId;
    /// A dial has reached a listener.
    fn handle_connected(&mut self, id: ConnectionId);
    /// Bytes have arrived.
    fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]);
    /// Where a connection's next bytes belong, if they can be received in place.
    fn destination(&mut self, id: ConnectionId) -> Option<Destination<'_>>;
    /// So many bytes were appended to that destination.
    fn handle_appended(&mut self, id: ConnectionId, length: usize);
    /// A connection is over.
    fn handle_closed(&mut self, id: ConnectionId, cause: Cause);
}

/// All the connections of one node or hub.
pub struct Network {
    /// TCP and Unix sockets.
    pub sockets: Sockets,
    ucx: Option<Ucx>,
}

impl Network {
    /// No connections yet.
    pub fn new(registry: Registry, settings: &Settings) -> Self {
        Self {
            sockets: Sockets::new(registry, settings.timeout),
            ucx: None,
        }
    }

    /// Starts our one UCX worker, and returns its address.
    pub fn start_ucx(&mut self, settings: &Settings) -> Result<bytes::Bytes> {
        let ucx = Ucx::start(settings)?;
        self.sockets
            .registry()
            .register(&mut SourceFd(&ucx.descriptor()), UCX, Interest::READABLE)
            .map_err(|error| system::error("cannot poll UCX", error))?;
        Ok(self.ucx.insert(ucx).address())
    }

    /// Carries out an action. Bytes are only queued, until [`Self::flush`].
    pub fn perform(&mut self, action: Action) {
        match action {
            Action::Dial(id, Address::Tcp(address)) => self.sockets.dial(id, address),
            Action::Dial(id, Address::Ucx(address)) => {
                if let Some(ucx) = &mut self.ucx {
                    ucx.dial(id, address);
                }
            }
            Action::Write(id, bytes) => match self.ucx_of(id) {
                Some(ucx) => ucx.write(id, bytes),
                None => self.sockets.write(id, bytes),
            },
            Action::Close(id) => match self.ucx_of(id) {
                Some(ucx) => ucx.close(id),
                None => self.sockets.close(id),
            },
            Action::Reset(id) => match self.ucx_of(id) {
                Some(ucx) => ucx.close(id),
                None => self.sockets.reset(id),
            },
        }
    }

    /// Whether a token is that of a connection or of UCX.
    pub fn owns(token: Token) -> bool {
        token <= UCX
    }

    /// Takes a poll's event for a token that it [owns](Self::owns).
    pub fn handle_event(&mut self, event: &Event, receiver: &mut impl Receiver) {
        if event.token() != UCX {
            let id = ConnectionId(event.token().0 as u64);
            self.sockets.handle_event(id, event, receiver);
        } else if let Some(ucx) = &mut self.ucx {
            ucx.wake();
        }
    }

    /// Sends what is queued. Returns whether the receiver was given anything meanwhile.
    pub fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut has_reported = self.sockets.flush(receiver);
        if let Some(ucx) = &mut self.ucx {
            has_reported |= ucx.progress(receiver);
        }
        has_reported
    }

    /// Whether work was put off so that others could have their turn. No descriptor announces it.
    pub fn has_deferred_work(&self) -> bool {
        self.sockets.has_deferred_reads() || self.ucx.as_ref().is_some_and(Ucx::is_awake)
    }

    /// Closes everything.
    pub fn shut_down(&mut self) {
        self.sockets.close_all();
        self.ucx = None;
    }

    /// The UCX worker, if this connection is one of its channels.
    fn ucx_of(&mut self, id: ConnectionId) -> Option<&mut Ucx> {
        self.ucx.as_mut().filter(|ucx| ucx.has_channel(id))
    }
}
