//! A client's request, from its bytes to its reply: the session turns it into a [`Call`], the store,
//! the fences, the hub or the node itself answers that, and the session turns the reply into bytes.

use super::clients::{Protocol, SessionOutput};
use super::waits::Subject;
use super::{Node, isolation};
use crate::client::call::{Answer, Call, Collect, Fence, Operation, Reply, RequestId};
use crate::client::session::CurrentKeys;
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::job::{NodeId, Process, Rank};
use crate::limits;
use crate::link::ConnectionId;
use crate::message::{Abort, ToHub, encode};
use crate::util::chunks::total_length;
use crate::util::text::one_line;
use crate::util::time::Time;

/// What the hub may add to a request before it passes it on.
const HUB_OVERHEAD: usize = 1024;

impl Node {
    /// Takes a PMIx connection that the kernel says is the job user's.
    pub fn pmix_client(&mut self, now: Time) -> ConnectionId {
        self.limit_strangers(now);
        self.clients.add_pmix()
    }

    /// Takes a connection to the PMI port, from this rank.
    pub fn pmi_port_client(&mut self, rank: Rank, now: Time) -> ConnectionId {
        self.limit_strangers(now);
        self.clients.add_pmi_port(rank)
    }

    /// Takes our end of a rank's PMI descriptor.
    pub fn pmi_client(&mut self, rank: Rank) -> ConnectionId {
        self.clients.add_pmi_descriptor(rank)
    }

    /// Makes a client in this process, which uses [`Self::call`] and [`Self::take_reply`].
    pub fn direct_client(&mut self) -> u64 {
        self.clients.add_direct()
    }

    /// Any reply for a direct client.
    #[cfg(feature = "internals")]
    pub fn poll_reply(&mut self) -> Option<(RequestId, Reply)> {
        self.clients.poll_direct_reply()
    }

    /// The reply to one call of a direct client, if it has come.
    pub fn take_reply(&mut self, request: RequestId) -> Option<Reply> {
        self.clients.take_direct_reply(request)
    }

    /// Says that a direct client will never take this reply.
    pub fn abandon(&mut self, request: RequestId) {
        self.waits.end(request);
        self.clients.abandon(request);
    }

    /// Bytes from a client.
    pub fn client_received(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        let outcome = self.clients.handle_bytes(id.0, bytes, &self.here);
        self.apply(id.0, outcome, now);
    }

    /// A client's connection is over.
    pub fn client_closed(&mut self, id: ConnectionId, now: Time) {
        let result = self.detach_client(id.0, false, now);
        self.clients.remove(id.0);
        self.waits.forget(id.0);
        self.joins.take_disputed(id.0);
        if let Err(error) = result {
            self.fail(&error, now);
        }
    }

    /// Makes a call on behalf of a client. The reply comes after [`Self::advance`].
    pub fn call(&mut self, request: RequestId, call: Call, now: Time) {
        // MPI libraries do not check the status of these, and would run on with wrong data.
        let is_unchecked = matches!(call, Call::Commit(_) | Call::Fence(_));
        let subject = Subject::of(&call);
        match self.dispatch(request, call, now) {
            Ok(None) => self.waits.begin(request, subject, now),
            Ok(Some(answer)) => self.replies.push_back((request, Ok(answer))),
            Err(error) => {
                if error.kind == ErrorKind::Exhausted && is_unchecked {
                    self.fail(&error, now);
                } else if error.kind == ErrorKind::Exhausted {
                    let who = self.describe_client(request.client);
                    self.warn("limit", format!("a call of {who} failed: {error}"), now);
                }
                self.replies.push_back((request, Err(error)));
            }
        }
    }

    /// Hands a reply to the client's session.
    pub(super) fn deliver(&mut self, request: RequestId, reply: Reply, now: Time) {
        self.waits.end(request);
        let mut current = None;
        if let Ok(Answer::Values { .. }) = &reply
            && let Some(reader) = self.caller(request.client)
        {
            current = self.store.current(reader, &self.here.world);
        }
        let keys = current.as_mut().map(|keys| keys as &mut dyn CurrentKeys);
        let outcome = self.clients.handle_reply(request, reply, &self.here, keys);
        self.apply(request.client, outcome, now);
        // A client has no handler for the events that it missed until its subscription is answered.
        for missed in self.notifications.take_missed(request) {
            self.clients.notify(request.client, &missed, &self.here);
        }
    }

    /// The rank that a client has joined as.
    pub(super) fn caller(&self, client: u64) -> Option<Process> {
        let rank = self.clients.rank(client)?;
        Some(self.here.namespace.process(rank))
    }

    pub(super) fn report_long_waits(&mut self, now: Time) {
        for (client, subject) in self.waits.take_overdue(now) {
            let text = format!(
                "{} has waited {} s {}",
                self.describe_client(client),
                self.settings.stall_notice.as_secs_f64(),
                subject.describe(&self.here.world)
            );
            self.warn(subject.topic(), text, now);
        }
    }

    /// Gives a call to whoever answers it. `None` if the answer comes later.
    fn dispatch(&mut self, request: RequestId, call: Call, now: Time) -> Result<Option<Answer>> {
        let client = request.client;
        if self.clients.is_isolated(client)
            && let Some(reply) = isolation::answer(&call)
        {
            return reply.map(Some);
        }
        let caller = self
            .caller(client)
            .ok_or_else(|| invalid("the client has not joined"));
        match call {
            Call::Join(rank) => {
                self.handle_join(request, rank, now)?;
                return Ok(None);
            }
            Call::Finalize => {
                caller?;
                self.detach_client(client, true, now)?;
            }
            Call::Disconnected => self
                .ranks
                .record_fence(caller?.rank, &Operation::Disconnect),
            Call::Commit(entries) => self.store.handle_commit(caller?, entries, now)?,
            Call::Fence(fence) => {
                self.handle_fence(request, caller?, fence, now)?;
                return Ok(None);
            }
            Call::Get(get) => {
                let world = &self.here.world;
                self.store.handle_get(caller?, request, get, world, now)?;
                return Ok(None);
            }
            Call::Ask(question) => {
                self.forward(&ToHub::Ask(request, caller?.rank, question), now)?;
                return Ok(None);
            }
            Call::Notify(notification) => self.forward(&ToHub::Notify(notification), now)?,
            Call::Print(print) => self.forward(&ToHub::Print(print), now)?,
            Call::Subscribe(codes) => self.notifications.subscribe(request, caller?, codes)?,
            Call::Unsubscribe(codes) => self.notifications.unsubscribe(client, &codes),
            Call::Cleanup(paths) => self.cleanups.add(paths, self.store.table_mut())?,
            Call::Abort { .. } if self.ended.is_some() => {}
            Call::Abort { status, message } => {
                self.handle_abort(request, caller?.rank, status, &message, now)?;
                return Ok(None);
            }
        }
        Ok(Some(Answer::Done))
    }

    fn handle_fence(
        &mut self,
        request: RequestId,
        caller: Process,
        mut fence: Fence,
        now: Time,
    ) -> Result<()> {
        // Whatever it has not committed by now, a get after the fence need not wait for.
        self.store.mark_committed(caller, now)?;
        // Only with the new values can other nodes see that their libpmix clients hold old ones.
        let is_pmix = self.clients.protocol(request.client) == Some(Protocol::Pmix);
        if is_pmix && self.store.table().has_overwrites() {
            fence.collect = fence.collect.max(Collect::Yes);
        }
        self.ranks.record_fence(caller.rank, &fence.operation);
        let (world, table) = (&self.here.world, self.store.table_mut());
        self.fences
            .handle_call(caller, request, fence, world, table, now)
    }

    fn handle_abort(
        &mut self,
        request: RequestId,
        rank: Rank,
        status: i32,
        message: &str,
        now: Time,
    ) -> Result<()> {
        limits::check("aborts", self.aborts.len(), limits::PENDING)?;
        let abort = Abort {
            status,
            message: one_line(message),
            is_detached: self.ranks.is_detached(rank),
        };
        self.send_to_hub(&ToHub::Abort(rank, abort), now);
        self.aborts.push(request);
        Ok(())
    }

    /// Sends the hub something whose size a rank chose.
    fn forward(&mut self, message: &ToHub, now: Time) -> Result<()> {
        let message = encode(message, Vec::new());
        let (size, limit) = (total_length(&message), limits::HEAD - HUB_OVERHEAD);
        limits::check("bytes in a request to the launcher", size, limit)?;
        self.links.send(NodeId::HUB, message, now);
        Ok(())
    }

    /// Carries out what a session asked for.
    fn apply(&mut self, client: u64, outcome: SessionOutput, now: Time) {
        for (tag, call) in outcome.calls {
            self.call(RequestId { client, tag }, call, now);
        }
        for (topic, text) in outcome.warnings {
            let text = format!("{} {text}", self.describe_client(client));
            self.warn(topic, text, now);
        }
        if let Some(error) = outcome.error {
            self.reject_client(client, &error, now);
        }
    }

    fn reject_client(&mut self, client: u64, error: &Error, now: Time) {
        tracing::debug!(%error, "dropped a client");
        let who = self.describe_client(client);
        // A port scanner is not worth a message; a rank, or a library that we cannot serve, is.
        if self.caller(client).is_some() {
            self.warn("client", format!("{who} was disconnected: {error}"), now);
        } else if error.kind == ErrorKind::Unsupported {
            self.warn("client", format!("{who} was refused: {error}"), now);
        }
        self.disconnect(client, now);
    }

    /// Keeps connections that never join from using up the node's descriptors.
    fn limit_strangers(&mut self, now: Time) {
        let limit = self.ranks.count() + limits::STRANGERS;
        if let Some(oldest) = self.clients.excess_stranger(limit) {
            self.disconnect(oldest, now);
        }
    }

    pub(super) fn disconnect(&mut self, client: u64, now: Time) {
        self.clients.close(client);
        self.client_closed(ConnectionId(client), now);
    }

    fn describe_client(&self, client: u64) -> String {
        match self.caller(client) {
            Some(rank) => self.here.world.describe(rank),
            None => format!("a rank on {}", self.here.host_name()),
        }
    }
}
