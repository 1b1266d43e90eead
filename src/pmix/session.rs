//! One client's connection: each request goes to its handler, and each answer to its encoder.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::cache::ClientCache;
use super::codec::{Reader, Writer};
use super::commands::fence::ConnectedSets;
use super::commands::group::Groups;
use super::commands::{
    commit, event, fence, get, group, job_control, lifecycle, log, publish, query, spawn,
};
use super::constants::{Command, status, tag};
use super::framing;
use super::hello::{self, Client};
use super::job_data::{JobData, SharedJobData};
use super::read_ahead::{Blobs, Miss, Prefetcher};
use super::request::{Failure, Handled, Outcome, Pending, Request, unsupported};
use crate::client::call::{Answer, Call, Notification, Question, Reply};
use crate::client::session::{self, CachedCopy, Context, Effect, UNANSWERED};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::settings::Settings;

/// What is encoded once for all sessions of a node.
#[derive(Debug)]
pub struct EncodingCache {
    job_data: Arc<Mutex<JobData>>,
    blobs: Arc<Mutex<Blobs>>,
}

impl EncodingCache {
    /// Nothing is encoded until a client asks.
    pub fn new(settings: &Settings) -> Self {
        Self {
            job_data: Arc::new(Mutex::new(JobData::new(settings.layout_ranks))),
            blobs: Arc::new(Mutex::new(Blobs::new(settings.read_ahead))),
        }
    }
}

/// One client's connection.
#[derive(Debug)]
pub struct Session {
    decoder: framing::Decoder,
    /// Known once the client has said hello.
    client: Option<Client>,
    /// By tag, each with the size of the request that it keeps alive.
    pending: BTreeMap<u32, (Pending, usize)>,
    pending_bytes: usize,
    job_data: SharedJobData,
    cache: ClientCache,
    prefetcher: Prefetcher,
    groups: Groups,
    connections: ConnectedSets,
}

impl session::Session for Session {
    fn handle_bytes(&mut self, mut bytes: &[u8], context: &mut Context<'_>) -> Result<()> {
        while let Some((tag, body)) = self.decoder.next(&mut bytes)? {
            match self.client {
                None => self.handle_hello(body, context)?,
                // A heartbeat has no body, and wants no reply.
                Some(_) if body.is_empty() => {}
                Some(client) => self.handle_request(client, tag, body, context)?,
            }
        }
        Ok(())
    }

    fn handle_reply(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()> {
        let Some(client) = self.client else {
            return Ok(());
        };
        let Some((pending, size)) = self.pending.remove(&tag) else {
            return Ok(());
        };
        self.pending_bytes -= size;
        let body = match (pending, reply) {
            (Pending::Hello, Ok(_)) => {
                context.effects.push(Effect::Write(hello::acceptance()));
                return Ok(());
            }
            (Pending::Hello, Err(error)) => return Err(error),
            (Pending::Retry(body), Ok(_)) => {
                return self.handle_request(client, tag, body, context);
            }
            // A rank that has put nothing leaves nothing to refresh.
            (Pending::Refresh(owner), Err(error)) if error.kind == ErrorKind::NotFound => {
                get::encode_refreshed(client, self.job_data.omitted_keys(owner, context.here))
            }
            (_, Err(error)) => encode_error(client, &error),
            (pending, Ok(answer)) => self.encode_answer(client, pending, answer, context)?,
        };
        send(tag, body, context);
        Ok(())
    }

    fn handle_notification(&mut self, notification: &Notification, context: &mut Context<'_>) {
        if let Some(client) = self.client {
            send(tag::NOTIFY, event::encode(client, notification), context);
        }
    }

    fn isolate(&mut self) {
        self.job_data = self.job_data.fresh();
    }

    fn held_bytes(&self) -> usize {
        self.decoder.held_bytes()
            + self.pending_bytes
            + self.cache.held_bytes()
            + self.groups.held_bytes()
            + self.connections.held_bytes()
    }

    fn cached_copies(&self) -> Vec<CachedCopy> {
        self.cache.copies()
    }
}

impl Session {
    /// A connection that has not said hello yet.
    pub fn new(shared: &EncodingCache) -> Self {
        Self {
            decoder: framing::Decoder::default(),
            client: None,
            pending: BTreeMap::new(),
            pending_bytes: 0,
            job_data: SharedJobData(shared.job_data.clone()),
            prefetcher: Prefetcher::new(shared.blobs.clone()),
            cache: ClientCache::default(),
            groups: Groups::default(),
            connections: ConnectedSets::default(),
        }
    }

    /// Calls the handler of a request's command.
    fn dispatch(&mut self, request: &mut Request<'_>) -> Handled {
        let command = Command::try_from(request.reader.item()?.byte()?)?;
        tracing::trace!(rank = request.client.rank.0, ?command, "PMIx request");
        if command != Command::Commit {
            limits::check(
                "bytes in a request",
                request.reader.rest.len(),
                limits::HEAD,
            )?;
        }
        let Self {
            job_data,
            cache,
            groups,
            connections,
            ..
        } = self;
        match command {
            Command::Req => lifecycle::handle_job_data(request, job_data),
            Command::Abort => lifecycle::handle_abort(request),
            Command::Finalize => lifecycle::handle_finalize(),
            Command::Commit => commit::handle_commit(request, connections),
            Command::Get => get::handle_get(request, groups, cache),
            Command::RefreshCache => get::handle_refresh(request),
            Command::Fence => fence::handle_fence(request, groups, connections),
            Command::Connect => fence::handle_connect(request, groups),
            Command::Disconnect => fence::handle_disconnect(request, groups, connections, cache),
            Command::Publish => publish::handle_publish(request),
            Command::Lookup => publish::handle_lookup(request),
            Command::Unpublish => publish::handle_unpublish(request),
            Command::Spawn => spawn::handle_spawn(request),
            Command::Notify => event::handle_notify(request, groups),
            Command::RegisterEvents => event::handle_register(request),
            Command::DeregisterEvents => event::handle_deregister(request),
            Command::GroupConstruct => group::handle_construct(request, groups),
            Command::GroupDestruct => group::handle_destruct(request, groups, cache),
            Command::GroupInvite | Command::GroupJoin => Err(group::refuse_invitation(request)),
            Command::GroupLeave => Err(request.unserved("group leave", "PMIx_Group_leave")),
            Command::Query => query::handle_query(request),
            Command::ResolvePeers => query::handle_resolve_peers(request),
            Command::ResolveNodes => query::handle_resolve_nodes(request),
            Command::Log => log::handle_log(request),
            Command::JobControl => job_control::handle_job_control(request),
            _ => Err(unsupported(format!(
                "the PMIx command {command:?} is not served"
            ))),
        }
    }

    /// Writes the reply to a call that succeeded.
    fn encode_answer(
        &mut self,
        client: Client,
        pending: Pending,
        answer: Answer,
        context: &mut Context<'_>,
    ) -> Result<Writer> {
        let Self {
            job_data,
            cache,
            groups,
            connections,
            prefetcher,
            ..
        } = self;
        let here = context.here;
        Ok(match (pending, answer) {
            (
                Pending::Get(pending),
                Answer::Values {
                    owner,
                    version,
                    mut entries,
                },
            ) => {
                let mut others = None;
                if let Some(keys) = context.keys.as_deref_mut()
                    && pending.may_read_ahead()
                {
                    let miss = Miss {
                        client,
                        owner,
                        entries: &entries,
                    };
                    others = prefetcher.read_ahead(&miss, keys, cache, here);
                }
                pending.record(client, owner, version, &entries, cache, here);
                entries.extend(job_data.omitted_keys(owner, here));
                get::encode_values(client, &pending, owner, entries, others, here)
            }
            (
                Pending::Refresh(_),
                Answer::Values {
                    owner,
                    version,
                    mut entries,
                },
            ) => {
                get::record_refresh(client, owner, version, cache, here);
                entries.extend(job_data.omitted_keys(owner, here));
                get::encode_refreshed(client, entries)
            }
            (Pending::Lookup, Answer::Names(names)) => publish::encode_names(client, &names),
            (Pending::Spawn, Answer::Namespace(spawned)) => {
                cache.record_namespace(spawned.id);
                spawn::encode_namespace(client, &spawned, job_data, here)
            }
            (Pending::Connect(pending), _) => {
                let reply = fence::encode_connected(client, &pending, job_data, cache, here);
                connections.add(pending)?;
                reply
            }
            (Pending::Disconnect, _) => {
                context
                    .effects
                    .push(Effect::Call(UNANSWERED, Call::Disconnected));
                client.success()
            }
            (Pending::GroupConstruct(pending), Answer::Fenced(context_id)) => {
                let reply = group::encode_constructed(client, &pending, context_id);
                groups.add(pending, context_id, context.effects)?;
                reply
            }
            _ => client.success(),
        })
    }

    /// A client is refused by hanging up. libpmix 4.2 ignores a status that says so, and may then hang.
    fn handle_hello(&mut self, body: Bytes, context: &mut Context<'_>) -> Result<()> {
        let client = hello::decode(body, &context.here.namespace.name)?;
        self.client = Some(client);
        let join = Call::Join(client.rank);
        self.call(tag::HELLO, join, Pending::Hello, 0, context)
    }

    fn handle_request(
        &mut self,
        client: Client,
        tag: u32,
        body: Bytes,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let size = body.len();
        let mut request = Request {
            reader: Reader::new(body.clone(), client.encoding),
            client,
            here: context.here,
            effects: context.effects,
        };
        match self.dispatch(&mut request) {
            // What a commit holds counts against the store's quota instead.
            Ok(Outcome::Call(call @ Call::Commit(_), pending)) => {
                self.call(tag, call, pending, 0, context)?;
            }
            Ok(Outcome::Call(call, pending)) => self.call(tag, call, pending, size, context)?,
            Ok(Outcome::Reply(reply)) => send(tag, reply, context),
            Ok(Outcome::NoReply) => {}
            Err(Failure::UnknownNamespace(name)) => {
                let call = Call::Ask(Question::Namespace(name));
                self.call(tag, call, Pending::Retry(body), size, context)?;
            }
            Err(Failure::Error(error)) => send(tag, encode_error(client, &error), context),
        }
        Ok(())
    }

    /// Makes a call that keeps `size` bytes of its request alive until it is answered.
    fn call(
        &mut self,
        tag: u32,
        call: Call,
        pending: Pending,
        size: usize,
        context: &mut Context<'_>,
    ) -> Result<()> {
        limits::check("unanswered requests", self.pending.len(), limits::PENDING)?;
        self.pending_bytes += size;
        if let Some((_, replaced)) = self.pending.insert(tag, (pending, size)) {
            self.pending_bytes -= replaced;
        }
        context.effects.push(Effect::Call(tag, call));
        Ok(())
    }
}

/// The reply to a request that failed is its status alone.
fn encode_error(client: Client, error: &Error) -> Writer {
    tracing::debug!(rank = client.rank.0, %error, "refused a PMIx request");
    let mut reply = client.writer();
    reply.item().status(status::of(error.kind));
    reply
}

fn send(tag: u32, body: Writer, context: &mut Context<'_>) {
    let message = framing::encode(tag, body);
    context.effects.push(Effect::Write(message));
}
