//! A connection's life: dialed or accepted, authenticated, then a path of its link.

use std::net::IpAddr;
use std::time::Duration;

use super::frame::Decoder;
use super::handshake::{Greeting, Handshake, WIRE_VERSION};
use super::route::Direct;
use super::{Action, Address, Cause, ConnectionId, Links, Timer};
use crate::error::{Result, invalid};
use crate::job::NodeId;
use crate::limits;
use crate::settings::Path;
use crate::util::time::Time;

/// A dial that nothing answers is started afresh, since the kernel's own retries grow far apart.
const DIAL_LIMIT: Duration = Duration::from_secs(3);
/// The other machine answered, so its process is only busy.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Connection {
    path: Path,
    /// Where an accepted connection came from.
    source: Option<IpAddr>,
    expires: Time,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Dialed {
        peer: NodeId,
        epoch: u32,
        handshake: Box<Handshake>,
    },
    Accepted {
        hello: Option<Greeting>,
        handshake: Box<Handshake>,
    },
    Open {
        peer: NodeId,
        decoder: Decoder,
    },
}

impl Links {
    /// Takes a connection from anybody. Only the newest strangers are kept, so they cannot crowd
    /// out a node, which proves itself at once.
    pub fn handle_accepted(
        &mut self,
        path: Path,
        source: Option<IpAddr>,
        now: Time,
    ) -> ConnectionId {
        let expected = if self.identity.node == NodeId::HUB {
            self.admitted as usize
        } else {
            0
        };
        let room = limits::STRANGERS + expected.saturating_sub(self.links.len());
        if let Some(oldest) = self
            .strangers
            .first()
            .copied()
            .filter(|_| self.strangers.len() >= room)
        {
            self.close(oldest);
        }
        let stage = Stage::Accepted {
            hello: None,
            handshake: Box::new(Handshake::new(&self.identity.secret)),
        };
        let id = self.insert(Connection {
            path,
            source,
            expires: now + HANDSHAKE_LIMIT,
            stage,
        });
        self.strangers.insert(id);
        id
    }

    /// A dial has reached a listener.
    pub fn handle_connected(&mut self, id: ConnectionId, now: Time) {
        let Some(Connection {
            expires,
            stage: Stage::Dialed { peer, .. },
            ..
        }) = self.connections.get_mut(&id)
        else {
            return;
        };
        *expires = now + HANDSHAKE_LIMIT;
        // A stopped process still has its listener: it is silent, not gone.
        if let Some(link) = self
            .links
            .get_mut(peer)
            .filter(|link| link.instance.is_some() && link.search.is_likeliest(id))
        {
            link.seems_gone = None;
            link.was_closed = false;
            link.outage = None;
            link.down_since = link.down_since.map(|_| now);
        }
    }

    /// Bytes have arrived.
    pub fn handle_bytes(&mut self, id: ConnectionId, mut bytes: &[u8], now: Time) {
        while let Some(connection) = self.connections.get_mut(&id).filter(|_| !bytes.is_empty()) {
            if let Stage::Open { peer, decoder } = &mut connection.stage {
                let (peer, mut taken) = (*peer, std::mem::take(decoder));
                self.read_frames(peer, &mut taken, bytes, now);
                self.connections.entry(id).and_modify(|open| {
                    open.stage = Stage::Open {
                        peer,
                        decoder: taken,
                    }
                });
                return;
            }
            if let Err(error) = self.shake_hands(id, &mut bytes, now) {
                tracing::debug!(%error, "refused a connection");
                self.fail(id, error.message, now);
            }
        }
    }

    /// A connection is over, and its transport has let go of it.
    pub fn handle_closed(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        self.strangers.remove(&id);
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        if let Stage::Dialed { peer, .. } | Stage::Open { peer, .. } = connection.stage {
            self.lose(peer, id, connection.path, cause, now);
        }
    }

    /// The address that a peer's connection came from.
    pub fn source(&self, peer: NodeId) -> Option<IpAddr> {
        self.connections
            .get(&self.links.get(&peer)?.direct?.connection)?
            .source
    }

    pub(super) fn dial(&mut self, peer: NodeId, address: Address, epoch: u32, now: Time) {
        let path = if matches!(address, Address::Ucx(_)) {
            Path::Ucx
        } else {
            Path::Tcp
        };
        let mut handshake = Box::new(Handshake::new(&self.identity.secret));
        let serial = ConnectionId(self.last_connection + 1);
        let ucx_address = self.ucx_address.clone().filter(|_| path == Path::Ucx);
        let hello = handshake.say(Some(&Greeting {
            ucx_address,
            ..self.greeting(serial, peer, epoch)
        }));
        let stage = Stage::Dialed {
            peer,
            epoch,
            handshake,
        };
        let id = self.insert(Connection {
            path,
            source: None,
            expires: now + DIAL_LIMIT,
            stage,
        });
        self.actions
            .extend([Action::Dial(id, address), Action::Write(id, vec![hello])]);
    }

    /// Closes a connection that no link counts on.
    pub(super) fn close(&mut self, id: ConnectionId) {
        self.strangers.remove(&id);
        self.connections.remove(&id);
        self.actions.push_back(Action::Close(id));
    }

    /// Closes a connection that another has made pointless. The other end may not have that one yet,
    /// and on a hub link it would take an orderly close for our death.
    pub(super) fn supersede(&mut self, peer: NodeId, id: ConnectionId) {
        self.connections.remove(&id);
        self.actions.push_back(if self.is_vital(peer) {
            Action::Reset(id)
        } else {
            Action::Close(id)
        });
    }

    /// Closes a connection, and has its link look for another.
    pub(super) fn fail(&mut self, id: ConnectionId, reason: String, now: Time) {
        self.actions.push_back(Action::Close(id));
        self.handle_closed(id, Cause::Failed(reason), now);
    }

    pub(super) fn expire_handshake(&mut self, id: ConnectionId, now: Time) {
        match self.connections.get(&id) {
            None
            | Some(Connection {
                stage: Stage::Open { .. },
                ..
            }) => {}
            Some(connection) if now < connection.expires => {
                self.timers.set(connection.expires, Timer::Handshake(id))
            }
            Some(_) => {
                self.actions.push_back(Action::Reset(id));
                self.handle_closed(id, Cause::Failed("no answer".into()), now);
            }
        }
    }

    fn insert(&mut self, connection: Connection) -> ConnectionId {
        self.last_connection += 1;
        let id = ConnectionId(self.last_connection);
        self.timers.set(connection.expires, Timer::Handshake(id));
        self.connections.insert(id, connection);
        id
    }

    fn greeting(&self, id: ConnectionId, to: NodeId, epoch: u32) -> Greeting {
        let (from, instance) = (self.identity.node, self.identity.instance);
        Greeting {
            version: WIRE_VERSION,
            features: 0,
            from,
            to,
            instance,
            serial: id.0,
            epoch,
            ucx_address: None,
        }
    }

    /// Checks that a greeting is meant for us, and comes from a node that may speak.
    fn vet(&self, greeting: &Greeting) -> Result<()> {
        let Greeting {
            from, to, instance, ..
        } = *greeting;
        let admitted =
            (from.0 < self.admitted || from == NodeId::HUB) && !self.forgotten.contains_key(&from);
        if to != self.identity.node || from == to || !admitted {
            return Err(invalid(format!("node {} called node {}", from.0, to.0)));
        }
        match self.links.get(&from).and_then(|link| link.instance) {
            Some(known) if known != instance => {
                Err(invalid(format!("another process is node {}", from.0)))
            }
            _ => Ok(()),
        }
    }

    fn shake_hands(&mut self, id: ConnectionId, bytes: &mut &[u8], now: Time) -> Result<()> {
        let Some(mut connection) = self.connections.remove(&id) else {
            return Ok(());
        };
        let result = self.next_step(id, &mut connection, bytes);
        let path = connection.path;
        self.connections.insert(id, connection);
        if let Some((greeting, dialed_by_us)) = result? {
            self.strangers.remove(&id);
            if let Some(link) = self.touch(greeting.from) {
                link.instance = Some(greeting.instance);
            }
            self.adopt(
                greeting.from,
                Direct {
                    connection: id,
                    epoch: greeting.epoch,
                    path,
                    dialed_by_us,
                },
                now,
            );
        }
        Ok(())
    }

    /// Returns the peer's greeting, and whether we dialed, once the handshake is complete.
    fn next_step(
        &mut self,
        id: ConnectionId,
        connection: &mut Connection,
        bytes: &mut &[u8],
    ) -> Result<Option<(Greeting, bool)>> {
        let (Stage::Dialed { handshake, .. } | Stage::Accepted { handshake, .. }) =
            &mut connection.stage
        else {
            return Ok(None);
        };
        let Some(heard) = handshake.hear(bytes)? else {
            return Ok(None);
        };
        let done = match (&mut connection.stage, heard) {
            (
                Stage::Dialed {
                    peer,
                    epoch,
                    handshake,
                },
                Some(challenge),
            ) if (challenge.from, challenge.epoch) == (*peer, *epoch) => {
                self.vet(&challenge)?;
                self.actions
                    .push_back(Action::Write(id, vec![handshake.say(None)]));
                (challenge, true)
            }
            (
                Stage::Accepted {
                    hello: first @ None,
                    handshake,
                },
                Some(hello),
            ) => {
                self.vet(&hello)?;
                if let Some(address) = hello
                    .ucx_address
                    .clone()
                    .filter(|_| connection.path == Path::Ucx)
                {
                    self.actions
                        .push_back(Action::Dial(id, Address::Ucx(address)));
                }
                let challenge = handshake.say(Some(&self.greeting(id, hello.from, hello.epoch)));
                self.actions.push_back(Action::Write(id, vec![challenge]));
                *first = Some(hello);
                return Ok(None);
            }
            (
                Stage::Accepted {
                    hello: Some(hello), ..
                },
                None,
            ) => {
                self.vet(hello)?;
                (hello.clone(), false)
            }
            _ => return Err(invalid("another node answered")),
        };
        connection.stage = Stage::Open {
            peer: done.0.from,
            decoder: Decoder::default(),
        };
        Ok(Some(done))
    }
}
