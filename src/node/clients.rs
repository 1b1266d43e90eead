//! A node's clients: connections that speak PMIx or PMI, and programs that call it directly.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Node;
use crate::client::call::{Call, Notification, Reply, RequestId};
use crate::client::session::Effect;
use crate::error::{ErrorKind, Result};
use crate::job::{Process, Rank};
use crate::limits;
use crate::link::{Action, ConnectionId};
use crate::util::chunks::total_length;
use crate::util::time::Time;
use crate::{pmi, pmix};

/// Clients' connections are numbered from here, so that they share a table with those of links.
const FIRST_CLIENT: u64 = 1 << 40;

impl ConnectionId {
    /// Whether it is a client's, or else a link's.
    pub fn is_client(self) -> bool {
        self.0 >= FIRST_CLIENT
    }
}

#[derive(Debug)]
enum Protocol {
    Pmix(Box<pmix::Session>),
    Pmi(Box<pmi::Session>),
    Direct,
}

#[derive(Debug)]
pub struct Client {
    protocol: Protocol,
    /// Set between its join and its finalize.
    pub rank: Option<Rank>,
    /// Bytes of replies since it was last read. One that leaves them unread is not read again.
    written: usize,
}

#[derive(Debug)]
pub struct Clients {
    pub all: BTreeMap<u64, Client>,
    /// PMIx connections that have not joined, oldest first.
    pub strangers: BTreeSet<u64>,
    pub actions: VecDeque<Action>,
    pub direct_answers: VecDeque<(RequestId, Reply)>,
    /// Aborts are answered when the job ends, so that the hub hears of them before any exit.
    pub aborting: Vec<RequestId>,
    job_data: std::sync::Arc<std::sync::Mutex<pmix::JobData>>,
    half_received: usize,
    last: u64,
}

impl Clients {
    pub fn new(layout_ranks: usize) -> Self {
        Self {
            all: BTreeMap::new(),
            strangers: BTreeSet::new(),
            actions: VecDeque::new(),
            direct_answers: VecDeque::new(),
            aborting: Vec::new(),
            job_data: std::sync::Arc::new(std::sync::Mutex::new(pmix::JobData::new(layout_ranks))),
            half_received: 0,
            last: FIRST_CLIENT,
        }
    }

    fn add(&mut self, protocol: Protocol) -> ConnectionId {
        self.last += 1;
        self.all.insert(
            self.last,
            Client {
                protocol,
                rank: None,
                written: 0,
            },
        );
        ConnectionId(self.last)
    }

    pub fn send_notice(&mut self, client: u64, notification: &Notification) {
        let mut effects = Vec::new();
        if let Some(Client {
            protocol: Protocol::Pmix(session),
            ..
        }) = self.all.get(&client)
        {
            session.notification(notification, &mut effects);
        }
        for effect in effects {
            if let Effect::Write(bytes) = effect {
                self.actions
                    .push_back(Action::Write(ConnectionId(client), bytes));
            }
        }
    }
}

impl Node {
    /// Takes a PMIx connection that the kernel says is the job user's.
    pub fn pmix_client(&mut self, now: Time) -> ConnectionId {
        let is_crowded = self.clients.strangers.len() >= self.ranks.count() + limits::STRANGERS;
        if let Some(oldest) = self
            .clients
            .strangers
            .first()
            .copied()
            .filter(|_| is_crowded)
        {
            self.drop_client(oldest, now);
        }
        let id = self.clients.add(Protocol::Pmix(Box::new(pmix::Session::new(
            self.clients.job_data.clone(),
        ))));
        self.clients.strangers.insert(id.0);
        id
    }

    /// Takes our end of a rank's PMI descriptor.
    pub fn pmi_client(&mut self, rank: Rank) -> ConnectionId {
        self.clients
            .add(Protocol::Pmi(Box::new(pmi::Session::new(rank))))
    }

    /// Makes a client that uses [`Self::call`] and [`Self::poll_reply`].
    pub fn direct_client(&mut self) -> u64 {
        self.clients.add(Protocol::Direct).0
    }

    /// The next answer for a direct client.
    pub fn poll_reply(&mut self) -> Option<(RequestId, Reply)> {
        self.clients.direct_answers.pop_front()
    }

    /// Bytes from a client.
    pub fn client_received(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        let Some(client) = self.clients.all.get_mut(&id.0) else {
            return;
        };
        let mut effects = Vec::new();
        client.written = 0;
        let result = match &mut client.protocol {
            Protocol::Pmix(session) => {
                self.clients.half_received -= session.held();
                let mut context = crate::client::session::Context {
                    here: &self.here,
                    effects: &mut effects,
                };
                let result = session.receive(bytes, &mut context);
                self.clients.half_received += session.held();
                result.and(limits::check(
                    "bytes of unfinished requests",
                    self.clients.half_received,
                    self.settings.memory_limit,
                ))
            }
            Protocol::Pmi(session) => session.receive(bytes, &self.here, &mut effects),
            Protocol::Direct => Ok(()),
        };
        self.apply(id.0, effects, result, now);
    }

    /// A client's connection is over.
    pub fn client_closed(&mut self, id: ConnectionId, now: Time) {
        let Some(client) = self.clients.all.remove(&id.0) else {
            return;
        };
        self.clients.strangers.remove(&id.0);
        self.notifications.forget(id.0);
        if let Protocol::Pmix(session) = &client.protocol {
            self.clients.half_received -= session.held();
        }
        if let Some(Err(error)) = client.rank.map(|rank| self.part(rank, false, now)) {
            self.fail(&error, now);
        }
    }

    pub(super) fn caller(&self, request: RequestId) -> Option<Process> {
        Some(self.process(self.clients.all.get(&request.client)?.rank?))
    }

    pub(super) fn deliver(&mut self, request: RequestId, reply: Reply, now: Time) {
        let Some(client) = self.clients.all.get_mut(&request.client) else {
            return;
        };
        let (mut effects, mut result) = (Vec::new(), Ok(()));
        match &mut client.protocol {
            Protocol::Pmix(session) => {
                let mut context = crate::client::session::Context {
                    here: &self.here,
                    effects: &mut effects,
                };
                self.clients.half_received -= session.held();
                result = session.answer(request.tag, reply, &mut context);
                self.clients.half_received += session.held();
            }
            Protocol::Pmi(session) => session.answer(request.tag, reply, &self.here, &mut effects),
            Protocol::Direct => self.clients.direct_answers.push_back((request, reply)),
        }
        self.apply(request.client, effects, result, now);
    }

    fn apply(&mut self, client: u64, effects: Vec<Effect>, mut result: Result<()>, now: Time) {
        for effect in effects {
            match effect {
                Effect::Call(tag, call) => self.call(RequestId { client, tag }, call, now),
                Effect::Warn { topic, text } => self.warn(topic, text, now),
                Effect::Write(bytes) => {
                    let Some(Client { written, .. }) = self.clients.all.get_mut(&client) else {
                        return;
                    };
                    *written += total_length(&bytes);
                    result = result.and(limits::check(
                        "bytes of unread replies",
                        *written,
                        self.settings.memory_limit,
                    ));
                    self.clients
                        .actions
                        .push_back(Action::Write(ConnectionId(client), bytes));
                }
            }
        }
        let Err(error) = result else { return };
        tracing::debug!(%error, "dropped a client");
        // A port scanner is not worth a message; a rank, or a library that we cannot serve, is.
        match self.caller(RequestId { client, tag: 0 }) {
            Some(rank) => self.warn(
                "client",
                format!(
                    "{} was disconnected: {error}",
                    self.here.world.describe(rank)
                ),
                now,
            ),
            None if error.kind == ErrorKind::Unsupported => self.warn(
                "client",
                format!("a rank on {} was refused: {error}", self.name()),
                now,
            ),
            None => {}
        }
        self.drop_client(client, now);
    }

    fn drop_client(&mut self, client: u64, now: Time) {
        self.clients
            .actions
            .push_back(Action::Close(ConnectionId(client)));
        self.client_closed(ConnectionId(client), now);
    }
}

/// Whether a call's failure would go unnoticed, since MPI libraries do not check its status.
pub fn is_unchecked(call: &Call) -> bool {
    matches!(call, Call::Commit(_) | Call::Fence(_))
}
