//! One client's connection: each request goes to its handler, and so does each answer.

use std::collections::BTreeMap;

use super::commands::ring::Rings;
use super::commands::spawn::PartialSpawn;
use super::commands::{barrier, job, keys, lifecycle, publish, ring, spawn};
use super::names::Command;
use super::request::{Outcome, Pending, Request};
use super::wire::{Decoder, PmiMessage};
use crate::client::call::Reply;
use crate::client::session::{self, Context, Effect, UNANSWERED};
use crate::error::{ErrorKind, Result};
use crate::job::Rank;
use crate::limits;

/// One rank's connection.
#[derive(Debug)]
pub struct Session {
    rank: Rank,
    decoder: Decoder,
    /// The requests that wait for the node, by the tag of their call.
    pending: BTreeMap<u32, (PmiMessage, Pending)>,
    pending_bytes: usize,
    last_tag: u32,
    spawn: PartialSpawn,
    rings: Rings,
}

impl session::Session for Session {
    fn handle_bytes(&mut self, mut bytes: &[u8], context: &mut Context<'_>) -> Result<()> {
        while let Some(message) = self.decoder.next(&mut bytes)? {
            let command = message.command();
            tracing::trace!(rank = self.rank.0, command, "PMI request");
            limits::check("unanswered requests", self.pending.len(), limits::PENDING)?;
            self.run(message, context, Self::dispatch);
        }
        Ok(())
    }

    fn handle_reply(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()> {
        if let Some((message, pending)) = self.pending.remove(&tag) {
            self.pending_bytes -= message.held_bytes();
            self.run(message, context, |session, request| {
                session.handle_answer(request, pending, reply)
            });
        }
        Ok(())
    }

    fn held_bytes(&self) -> usize {
        self.decoder.held_bytes() + self.pending_bytes + self.spawn.held_bytes()
    }
}

impl Session {
    /// The descriptor or port is the rank's own, so we do not rely on the client to say who it is.
    pub fn new(rank: Rank) -> Self {
        Self {
            rank,
            decoder: Decoder::default(),
            pending: BTreeMap::new(),
            pending_bytes: 0,
            last_tag: UNANSWERED,
            spawn: PartialSpawn::default(),
            rings: Rings::default(),
        }
    }

    /// Calls the handler of a request's command.
    fn dispatch(&mut self, request: &mut Request<'_>) -> Result<Outcome> {
        let Some(command) = Command::named(request.message.command()) else {
            return Err(ErrorKind::Unsupported.because("the command is not served"));
        };
        match command {
            Command::InitAck => lifecycle::handle_init_ack(request),
            Command::Init => lifecycle::handle_init(request),
            Command::FullInit => lifecycle::handle_full_init(request),
            Command::Finalize => lifecycle::handle_finalize(request),
            Command::Abort => lifecycle::handle_abort(request),
            Command::GetUniverseSize => job::handle_get_universe_size(request),
            Command::GetAppnum => job::handle_get_appnum(request),
            Command::GetKvsName => job::handle_get_kvs_name(request),
            Command::GetJobId => job::handle_get_job_id(request),
            Command::Connect => job::handle_connect(request),
            Command::Disconnect => job::handle_disconnect(request),
            Command::GetMaxes => keys::handle_get_maxes(request),
            Command::Put => keys::handle_put(request),
            Command::Get | Command::GetJobAttribute => keys::handle_get(request),
            Command::PutNodeAttribute => keys::handle_put_node_attribute(request),
            Command::GetNodeAttribute => keys::handle_get_node_attribute(request),
            Command::Barrier => barrier::handle_barrier(request),
            Command::Ring => ring::handle_ring(request, &mut self.rings),
            Command::Publish => publish::handle_publish(request),
            Command::Lookup => publish::handle_lookup(request),
            Command::Unpublish => publish::handle_unpublish(request),
            Command::Spawn => spawn::handle_spawn(request, &mut self.spawn),
        }
    }

    /// Goes on with a request that the node has answered.
    fn handle_answer(
        &mut self,
        request: &mut Request<'_>,
        pending: Pending,
        reply: Reply,
    ) -> Result<Outcome> {
        match pending {
            Pending::Reply(message) => reply.map(|_| Outcome::Reply(message)),
            Pending::Retry => reply.and_then(|_| self.dispatch(request)),
            Pending::Get => keys::handle_value(request, reply),
            Pending::Lookup => publish::handle_names(request, reply?),
            Pending::Spawn => spawn::handle_spawned(request, reply?),
            Pending::Ring(pending) => ring::handle_step(request, pending, reply?),
        }
    }

    /// Gives a request to a handler, and carries out what that returns.
    fn run(
        &mut self,
        message: PmiMessage,
        context: &mut Context<'_>,
        handler: impl FnOnce(&mut Self, &mut Request<'_>) -> Result<Outcome>,
    ) {
        let mut request = Request {
            message: &message,
            rank: self.rank,
            here: context.here,
            effects: context.effects,
        };
        match handler(self, &mut request) {
            Ok(Outcome::Call(call, pending)) => {
                self.last_tag = self.last_tag.checked_add(1).unwrap_or(UNANSWERED + 1);
                context.effects.push(Effect::Call(self.last_tag, call));
                self.pending_bytes += message.held_bytes();
                self.pending.insert(self.last_tag, (message, pending));
            }
            Ok(Outcome::Reply(reply)) => request.send(&reply),
            Ok(Outcome::NoReply) => {}
            Err(error) => request.send(&request.failure(&error)),
        }
    }
}
