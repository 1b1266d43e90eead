//! The table of connections: each is dialed or accepted, then authenticated, and then carries frames.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;

use super::frame::Decoder;
use super::handshake::{Greeting, Handshake, Step, WIRE_VERSION};
use super::types::{Action, Address, ConnectionId, Identity};
use crate::error::{Result, invalid};
use crate::job::NodeId;
use crate::job::contact::Secret;
use crate::settings::Path;
use crate::util::chunks::Chunks;
use crate::util::time::{Time, Timers};

/// A dial that nothing answers is started afresh, since the kernel's own retries grow far apart.
const DIAL_LIMIT: Duration = Duration::from_secs(3);
/// The other machine answered, so its process is only busy.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);

/// All the connections of one node or hub, and the work that they have for the transport.
#[derive(Debug)]
pub struct Connections {
    node: NodeId,
    secret: Secret,
    instance: u64,
    ucx_address: Option<Bytes>,
    table: BTreeMap<ConnectionId, Connection>,
    /// Accepted connections that have proved nothing yet, oldest first.
    strangers: BTreeSet<ConnectionId>,
    last_id: u64,
    timers: Timers<ConnectionId>,
    actions: VecDeque<Action>,
}

#[derive(Debug)]
struct Connection {
    path: Path,
    /// Where an accepted connection came from.
    source: Option<IpAddr>,
    /// When its handshake is given up.
    expires: Time,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Handshaking(Box<Handshake>, Awaiting),
    Open(NodeId, Decoder),
}

/// The step that the other end has to send next.
#[derive(Debug)]
enum Awaiting {
    /// We have dialed this peer, and greeted it with this epoch.
    Challenge(NodeId, u32),
    /// We have accepted the connection.
    Hello,
    /// We have answered this greeting.
    Proof(Box<Greeting>),
}

/// The other end of a completed handshake.
pub struct Authenticated {
    pub greeting: Greeting,
    pub path: Path,
    pub dialed_by_us: bool,
}

impl Connections {
    pub fn new(identity: &Identity) -> Self {
        Self {
            node: identity.node,
            secret: identity.secret,
            instance: identity.instance,
            ucx_address: None,
            table: BTreeMap::new(),
            strangers: BTreeSet::new(),
            last_id: 0,
            timers: Timers::default(),
            actions: VecDeque::new(),
        }
    }

    /// Sets the address at which others answer our dials over UCX.
    pub fn set_ucx_address(&mut self, address: Bytes) {
        self.ucx_address = Some(address);
    }

    pub fn has_ucx(&self) -> bool {
        self.ucx_address.is_some()
    }

    /// Opens a connection, and sends the first step of its handshake.
    pub fn dial(&mut self, peer: NodeId, address: Address, epoch: u32, now: Time) -> ConnectionId {
        let id = self.new_id();
        let path = address.path();
        let mut greeting = self.greeting(id, peer, epoch);
        if path == Path::Ucx {
            greeting.ucx_address = self.ucx_address.clone();
        }
        let mut handshake = Box::new(Handshake::new(&self.secret));
        let hello = handshake.sign(Step::Greeting(greeting));
        self.actions.push_back(Action::Dial(id, address));
        self.write(id, vec![hello]);
        let connection = Connection {
            path,
            source: None,
            expires: now + DIAL_LIMIT,
            stage: Stage::Handshaking(handshake, Awaiting::Challenge(peer, epoch)),
        };
        self.insert(id, connection);
        id
    }

    /// Takes a connection from anybody. Only the newest strangers are kept, so they cannot crowd
    /// out a node, which proves itself at once.
    pub fn accept(
        &mut self,
        path: Path,
        source: Option<IpAddr>,
        max_strangers: usize,
        now: Time,
    ) -> ConnectionId {
        if self.strangers.len() >= max_strangers
            && let Some(&oldest) = self.strangers.first()
        {
            self.close(oldest);
        }
        let id = self.new_id();
        let handshake = Box::new(Handshake::new(&self.secret));
        let connection = Connection {
            path,
            source,
            expires: now + HANDSHAKE_LIMIT,
            stage: Stage::Handshaking(handshake, Awaiting::Hello),
        };
        self.insert(id, connection);
        self.strangers.insert(id);
        id
    }

    /// A dial has reached a listener. Returns whom it was meant for.
    pub fn handle_connected(&mut self, id: ConnectionId, now: Time) -> Option<NodeId> {
        let connection = self.table.get_mut(&id)?;
        let Stage::Handshaking(_, Awaiting::Challenge(peer, _)) = connection.stage else {
            return None;
        };
        connection.expires = now + HANDSHAKE_LIMIT;
        Some(peer)
    }

    /// Takes at most one step of a handshake off `bytes`, and answers it. `admit` says whether a
    /// greeting's sender may join.
    pub fn handle_handshake(
        &mut self,
        id: ConnectionId,
        bytes: &mut &[u8],
        admit: impl Fn(&Greeting) -> Result<()>,
    ) -> Result<Option<Authenticated>> {
        let mut challenge = self.greeting(id, self.node, 0);
        let Some(connection) = self.table.get_mut(&id) else {
            return Ok(None);
        };
        let Stage::Handshaking(handshake, awaiting) = &mut connection.stage else {
            return Ok(None);
        };
        let Some(step) = handshake.verify(bytes)? else {
            return Ok(None);
        };
        let dialed_by_us = matches!(awaiting, Awaiting::Challenge(..));
        let greeting = match (&*awaiting, step) {
            (Awaiting::Hello, Step::Greeting(hello)) => {
                admit(&hello)?;
                if connection.path == Path::Ucx
                    && let Some(address) = hello.ucx_address.clone()
                {
                    let way_back = Action::Dial(id, Address::Ucx(address));
                    self.actions.push_back(way_back);
                }
                challenge.to = hello.from;
                challenge.epoch = hello.epoch;
                let reply = handshake.sign(Step::Greeting(challenge));
                self.actions.push_back(Action::Write(id, vec![reply]));
                *awaiting = Awaiting::Proof(Box::new(hello));
                return Ok(None);
            }
            (Awaiting::Challenge(peer, epoch), Step::Greeting(answer))
                if answer.from == *peer && answer.epoch == *epoch =>
            {
                admit(&answer)?;
                let proof = handshake.sign(Step::Proof);
                self.actions.push_back(Action::Write(id, vec![proof]));
                answer
            }
            (Awaiting::Proof(hello), Step::Proof) => {
                // Another process may have joined as that node since its hello.
                admit(hello)?;
                Greeting::clone(hello)
            }
            _ => return Err(invalid("another node answered")),
        };
        connection.stage = Stage::Open(greeting.from, Decoder::default());
        self.strangers.remove(&id);
        Ok(Some(Authenticated {
            greeting,
            path: connection.path,
            dialed_by_us,
        }))
    }

    pub fn is_handshaking(&self, id: ConnectionId) -> bool {
        let stage = self.table.get(&id).map(|connection| &connection.stage);
        matches!(stage, Some(Stage::Handshaking(..)))
    }

    /// The peer of an authenticated connection, and the state of its frames.
    pub fn decoder(&mut self, id: ConnectionId) -> Option<(NodeId, &mut Decoder)> {
        match &mut self.table.get_mut(&id)?.stage {
            Stage::Open(peer, decoder) => Some((*peer, decoder)),
            Stage::Handshaking(..) => None,
        }
    }

    /// Where an accepted connection came from.
    pub fn source(&self, id: ConnectionId) -> Option<IpAddr> {
        self.table.get(&id)?.source
    }

    pub fn write(&mut self, id: ConnectionId, bytes: Chunks) {
        self.actions.push_back(Action::Write(id, bytes));
    }

    /// Forgets a connection that is over. Returns its peer and path, if a link knows of it.
    pub fn remove(&mut self, id: ConnectionId) -> Option<(NodeId, Path)> {
        self.strangers.remove(&id);
        let connection = self.table.remove(&id)?;
        match connection.stage {
            Stage::Open(peer, _) | Stage::Handshaking(_, Awaiting::Challenge(peer, _)) => {
                Some((peer, connection.path))
            }
            Stage::Handshaking(..) => None,
        }
    }

    /// Closes a connection and [removes](Self::remove) it.
    pub fn close(&mut self, id: ConnectionId) -> Option<(NodeId, Path)> {
        self.actions.push_back(Action::Close(id));
        self.remove(id)
    }

    /// Resets a connection, so that the other end does not take it for our death.
    pub fn reset(&mut self, id: ConnectionId) -> Option<(NodeId, Path)> {
        self.actions.push_back(Action::Reset(id));
        self.remove(id)
    }

    /// The next connection whose handshake has taken too long.
    pub fn poll_expired(&mut self, now: Time) -> Option<ConnectionId> {
        while let Some(id) = self.timers.due(now) {
            if !self.is_handshaking(id) {
                continue;
            }
            let expires = self.table[&id].expires;
            if expires <= now {
                return Some(id);
            }
            self.timers.set(expires, id);
        }
        None
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn new_id(&mut self) -> ConnectionId {
        self.last_id += 1;
        ConnectionId(self.last_id)
    }

    fn insert(&mut self, id: ConnectionId, connection: Connection) {
        self.timers.set(connection.expires, id);
        self.table.insert(id, connection);
    }

    fn greeting(&self, id: ConnectionId, to: NodeId, epoch: u32) -> Greeting {
        Greeting {
            wire_version: WIRE_VERSION,
            from: self.node,
            to,
            instance: self.instance,
            serial: id.0,
            epoch,
            ucx_address: None,
        }
    }
}
