//! Real connections: the sockets and the UCX worker that carry out a state machine's actions.

pub mod listen;
mod sockets;
pub mod system;
pub mod ucx;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub use self::sockets::Sockets;
use self::ucx::Ucx;
use crate::error::Result;
use crate::link::{Action, Address, Cause, ConnectionId};
use crate::settings::Settings;

/// A connection's token is its number. Everything else that is polled has one from here up.
pub const FIRST_OTHER_TOKEN: usize = 1 << 48;
const UCX: Token = Token(FIRST_OTHER_TOKEN);

/// Takes what happens on connections.
pub trait Receiver {
    /// Somebody has opened a channel over UCX.
    fn accepted_ucx(&mut self) -> ConnectionId;
    /// A dial has reached a listener.
    fn connected(&mut self, id: ConnectionId);
    /// Bytes have arrived.
    fn received(&mut self, id: ConnectionId, bytes: &[u8]);
    /// A connection is over.
    fn closed(&mut self, id: ConnectionId, cause: Cause);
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
        let registered = self.sockets.registry().register(
            &mut SourceFd(&ucx.descriptor()),
            UCX,
            Interest::READABLE,
        );
        registered.map_err(|error| system::error("cannot poll UCX", error))?;
        Ok(self.ucx.insert(ucx).address())
    }

    /// Carries out an action. Bytes are only queued, until [`Self::flush`].
    pub fn perform(&mut self, action: Action) {
        match (action, &mut self.ucx) {
            (Action::Dial(id, Address::Tcp(address)), _) => self.sockets.dial(id, address),
            (Action::Dial(id, Address::Ucx(address)), Some(ucx)) => ucx.dial(id, address),
            (Action::Dial(_, Address::Ucx(_)), None) => {}
            (Action::Write(id, bytes), Some(ucx)) if ucx.has(id) => ucx.write(id, bytes),
            (Action::Write(id, bytes), _) => self.sockets.write(id, bytes),
            (Action::Close(id) | Action::Reset(id), Some(ucx)) if ucx.has(id) => ucx.close(id),
            (Action::Close(id), _) => self.sockets.close(id),
            (Action::Reset(id), _) => self.sockets.reset(id),
        }
    }

    /// Serves a descriptor that is ready. Returns whether it was one of ours.
    pub fn ready(&mut self, event: &mio::event::Event, receiver: &mut impl Receiver) -> bool {
        match (event.token(), &mut self.ucx) {
            (UCX, Some(ucx)) => ucx.wake(),
            (Token(token @ ..FIRST_OTHER_TOKEN), _) => {
                self.sockets
                    .ready(ConnectionId(token as u64), event, receiver)
            }
            _ => return false,
        }
        true
    }

    /// Sends what is queued. Returns whether the receiver was told anything meanwhile.
    pub fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        self.sockets.flush(receiver) | self.ucx.as_mut().is_some_and(|ucx| ucx.progress(receiver))
    }

    /// Whether work was put off so that others could have their turn.
    pub fn is_behind(&self) -> bool {
        self.sockets.is_behind() || self.ucx.as_ref().is_some_and(Ucx::is_behind)
    }

    /// Closes everything.
    pub fn shut_down(&mut self) {
        self.sockets.close_all();
        self.ucx = None;
    }
}
