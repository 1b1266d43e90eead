//! A node's clients: connections that speak PMIx or PMI, and programs that call it directly.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::client::call::{Call, Notification, Reply, RequestId};
use crate::client::session::{CachedCopy, Context, CurrentKeys, Effect, NodeInfo, Session};
use crate::error::{Error, Result};
use crate::job::Rank;
use crate::limits;
use crate::link::{Action, ConnectionId};
use crate::settings::Settings;
use crate::util::chunks::total_length;
use crate::{pmi, pmix};

/// Clients' connections are numbered from here, so that they can share a table with those of links.
const FIRST_CLIENT: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Pmix,
    Pmi,
    Direct,
}

/// What a session wants of the node after one input. Its bytes for the client are queued already.
#[derive(Debug, Default)]
pub struct SessionOutput {
    pub calls: Vec<(u32, Call)>,
    pub warnings: Vec<(&'static str, String)>,
    /// Why the connection must be closed.
    pub error: Option<Error>,
}

#[derive(Debug)]
struct ClientState {
    protocol: Protocol,
    /// A direct client has none.
    session: Option<Box<dyn Session>>,
    /// Set between its join and its finalize.
    rank: Option<Rank>,
    /// What an isolated client sees in place of the real job.
    view: Option<Box<NodeInfo>>,
    /// Bytes of replies since it was last read. One that leaves them unread is not read again.
    written: usize,
}

#[derive(Debug)]
pub struct Clients {
    all: BTreeMap<u64, ClientState>,
    /// Those that have joined and are not isolated.
    joined: BTreeSet<(Rank, Protocol, u64)>,
    /// Connections to our ports that have never joined, oldest first.
    strangers: BTreeSet<u64>,
    last_id: u64,
    pmix: pmix::EncodingCache,
    /// What all sessions hold of unfinished requests.
    held_bytes: usize,
    memory_limit: usize,
    /// Empty between inputs, and kept for its allocation.
    effects: Vec<Effect>,
    actions: VecDeque<Action>,
    direct_replies: BTreeMap<RequestId, Reply>,
    abandoned: BTreeSet<RequestId>,
}

impl Clients {
    pub fn new(settings: &Settings) -> Self {
        Self {
            all: BTreeMap::new(),
            joined: BTreeSet::new(),
            strangers: BTreeSet::new(),
            last_id: FIRST_CLIENT,
            pmix: pmix::EncodingCache::new(settings),
            held_bytes: 0,
            memory_limit: settings.memory_limit,
            effects: Vec::new(),
            actions: VecDeque::new(),
            direct_replies: BTreeMap::new(),
            abandoned: BTreeSet::new(),
        }
    }

    /// Whether a connection is, or was, a client's.
    pub fn owns(id: ConnectionId) -> bool {
        id.0 >= FIRST_CLIENT
    }

    pub fn add_pmix(&mut self) -> ConnectionId {
        let session = pmix::Session::new(&self.pmix);
        let id = self.add(Protocol::Pmix, Some(Box::new(session)));
        self.strangers.insert(id);
        ConnectionId(id)
    }

    pub fn add_pmi_descriptor(&mut self, rank: Rank) -> ConnectionId {
        ConnectionId(self.add(Protocol::Pmi, Some(Box::new(pmi::Session::new(rank)))))
    }

    pub fn add_pmi_port(&mut self, rank: Rank) -> ConnectionId {
        let id = self.add_pmi_descriptor(rank);
        self.strangers.insert(id.0);
        id
    }

    pub fn add_direct(&mut self) -> u64 {
        self.add(Protocol::Direct, None)
    }

    /// The oldest connection that has not joined, if there are `limit` of them.
    pub fn excess_stranger(&self, limit: usize) -> Option<u64> {
        let oldest = self.strangers.first().copied();
        oldest.filter(|_| self.strangers.len() >= limit)
    }

    /// Has the transport close a connection.
    pub fn close(&mut self, id: u64) {
        self.actions.push_back(Action::Close(ConnectionId(id)));
    }

    pub fn remove(&mut self, id: u64) {
        self.set_rank(id, None);
        self.strangers.remove(&id);
        if let Some(session) = self.all.remove(&id).and_then(|client| client.session) {
            self.held_bytes -= session.held_bytes();
        }
    }

    pub fn protocol(&self, id: u64) -> Option<Protocol> {
        Some(self.all.get(&id)?.protocol)
    }

    pub fn rank(&self, id: u64) -> Option<Rank> {
        self.all.get(&id)?.rank
    }

    /// Notes that a client has joined or, with `None`, finalized.
    pub fn set_rank(&mut self, id: u64, rank: Option<Rank>) {
        let Some(client) = self.all.get_mut(&id) else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut client.rank, rank) {
            self.joined.remove(&(old, client.protocol, id));
        }
        if let Some(rank) = rank {
            self.joined.insert((rank, client.protocol, id));
            self.strangers.remove(&id);
        }
    }

    /// The first client that has joined as this rank with this protocol.
    pub fn joined_as(&self, rank: Rank, protocol: Protocol) -> Option<u64> {
        let all = (rank, protocol, 0)..=(rank, protocol, u64::MAX);
        self.joined.range(all).next().map(|(_, _, id)| *id)
    }

    /// Lets a client act as `rank` in a `view` of its own.
    pub fn isolate(&mut self, id: u64, rank: Rank, view: NodeInfo) {
        self.strangers.remove(&id);
        if let Some(client) = self.all.get_mut(&id)
            && let Some(session) = &mut client.session
        {
            session.isolate();
            client.rank = Some(rank);
            client.view = Some(Box::new(view));
        }
    }

    pub fn is_isolated(&self, id: u64) -> bool {
        let client = self.all.get(&id);
        client.is_some_and(|client| client.view.is_some())
    }

    /// See [`Session::cached_copies`].
    pub fn cached_copies(&self, id: u64) -> Vec<CachedCopy> {
        let session = self.all.get(&id).and_then(|client| client.session.as_ref());
        session.map_or_else(Vec::new, |session| session.cached_copies())
    }

    pub fn handle_bytes(&mut self, id: u64, bytes: &[u8], here: &NodeInfo) -> SessionOutput {
        if let Some(client) = self.all.get_mut(&id) {
            client.written = 0;
        }
        let mut outcome = self.run(id, here, None, |session, context| {
            session.handle_bytes(bytes, context)
        });
        let what = "bytes of unfinished requests";
        if let Err(error) = limits::check(what, self.held_bytes, self.memory_limit) {
            outcome.error.get_or_insert(error);
        }
        outcome
    }

    pub fn handle_reply(
        &mut self,
        request: RequestId,
        reply: Reply,
        here: &NodeInfo,
        keys: Option<&mut dyn CurrentKeys>,
    ) -> SessionOutput {
        if self.protocol(request.client) == Some(Protocol::Direct) {
            if !self.abandoned.remove(&request) {
                self.direct_replies.insert(request, reply);
            }
            return SessionOutput::default();
        }
        self.run(request.client, here, keys, |session, context| {
            session.handle_reply(request.tag, reply, context)
        })
    }

    /// Sends a client an event, unless it has left more unread than it may.
    pub fn notify(&mut self, id: u64, notification: &Notification, here: &NodeInfo) {
        let client = self.all.get(&id);
        if client.is_some_and(|client| client.written <= self.memory_limit) {
            self.run(id, here, None, |session, context| {
                session.handle_notification(notification, context);
                Ok(())
            });
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn has_direct_replies(&self) -> bool {
        !self.direct_replies.is_empty()
    }

    #[cfg(feature = "internals")]
    pub fn poll_direct_reply(&mut self) -> Option<(RequestId, Reply)> {
        self.direct_replies.pop_first()
    }

    pub fn take_direct_reply(&mut self, request: RequestId) -> Option<Reply> {
        self.direct_replies.remove(&request)
    }

    /// Drops a direct client's reply, now or when it comes.
    pub fn abandon(&mut self, request: RequestId) {
        if self.direct_replies.remove(&request).is_none() {
            self.abandoned.insert(request);
        }
    }

    fn add(&mut self, protocol: Protocol, session: Option<Box<dyn Session>>) -> u64 {
        self.last_id += 1;
        let client = ClientState {
            protocol,
            session,
            rank: None,
            view: None,
            written: 0,
        };
        self.all.insert(self.last_id, client);
        self.last_id
    }

    /// Gives a session one input, and sorts what it wants done.
    fn run(
        &mut self,
        id: u64,
        here: &NodeInfo,
        keys: Option<&mut dyn CurrentKeys>,
        input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> Result<()>,
    ) -> SessionOutput {
        let mut outcome = SessionOutput::default();
        let Some(client) = self.all.get_mut(&id) else {
            return outcome;
        };
        let Some(session) = client.session.as_deref_mut() else {
            return outcome;
        };
        let mut context = Context {
            here: client.view.as_deref().unwrap_or(here),
            effects: &mut self.effects,
            // An isolated client sees another layout.
            keys: keys.filter(|_| client.view.is_none()).map(|keys| keys as _),
        };
        self.held_bytes -= session.held_bytes();
        outcome.error = input(session, &mut context).err();
        self.held_bytes += session.held_bytes();

        for effect in self.effects.drain(..) {
            match effect {
                Effect::Call(tag, call) => outcome.calls.push((tag, call)),
                Effect::Warn { topic, text } => outcome.warnings.push((topic, text)),
                Effect::Write(bytes) => {
                    client.written += total_length(&bytes);
                    let write = Action::Write(ConnectionId(id), bytes);
                    self.actions.push_back(write);
                }
            }
        }
        let what = "bytes of unread replies";
        if let Err(error) = limits::check(what, client.written, self.memory_limit) {
            outcome.error.get_or_insert(error);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::call::Answer;
    use crate::testing::{node_info, request};

    #[test]
    fn a_request_becomes_a_call_and_its_reply_becomes_bytes() {
        let (mut clients, here) = (Clients::new(&Settings::default()), node_info(1, 2));
        let id = clients.add_pmi_descriptor(Rank(1));
        let init = b"cmd=init pmi_version=1 pmi_subversion=1\n";
        let (tag, call) = clients.handle_bytes(id.0, init, &here).calls.remove(0);
        assert_eq!(call, Call::Join(Rank(1)));
        assert!(clients.poll_action().is_none());
        clients.handle_reply(request(id.0, tag), Ok(Answer::Done), &here, None);
        assert!(matches!(clients.poll_action(), Some(Action::Write(to, _)) if to == id));
    }

    #[test]
    fn only_connections_that_never_joined_are_strangers() {
        let mut clients = Clients::new(&Settings::default());
        let [first, second, _] = [(); 3].map(|()| clients.add_pmix().0);
        clients.set_rank(first, Some(Rank(0)));
        assert_eq!(clients.joined_as(Rank(0), Protocol::Pmix), Some(first));
        assert_eq!(clients.joined_as(Rank(0), Protocol::Pmi), None);
        assert_eq!(clients.excess_stranger(3), None);
        assert_eq!(clients.excess_stranger(2), Some(second));
    }

    #[test]
    fn an_abandoned_reply_is_no_news() {
        let (mut clients, here) = (Clients::new(&Settings::default()), node_info(1, 1));
        let id = clients.add_direct();
        clients.abandon(request(id, 1));
        clients.handle_reply(request(id, 1), Ok(Answer::Done), &here, None);
        assert!(!clients.has_direct_replies());
        clients.handle_reply(request(id, 2), Ok(Answer::Done), &here, None);
        assert!(clients.has_direct_replies());
    }
}
