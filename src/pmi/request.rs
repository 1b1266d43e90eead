//! What the handler of a command is given, and what it returns.

use bytes::Bytes;

use super::commands::ring::PendingRing;
use super::names::{field, reply_name, status};
use super::wire::{Dialect, PmiMessage};
use crate::client::call::Call;
use crate::client::session::{Effect, NodeInfo, UNANSWERED};
use crate::error::{Error, Result};
use crate::job::Rank;

/// Clients read a reply into a buffer of about 1 kB.
const LONGEST_ERROR: usize = 200;

/// One request of a client. Its handler sees it again when the node has answered.
pub struct Request<'a> {
    pub message: &'a PmiMessage,
    pub rank: Rank,
    pub here: &'a NodeInfo,
    pub effects: &'a mut Vec<Effect>,
}

impl Request<'_> {
    /// A field that must be there, and whose name depends on the dialect.
    pub fn require_either(&self, pmi1: &str, pmi2: &str) -> Result<Bytes> {
        match self.message.dialect {
            Dialect::One => self.message.require(pmi1),
            Dialect::Two => self.message.require(pmi2),
        }
    }

    /// The start of the reply, if the request has succeeded.
    pub fn success(&self) -> PmiMessage {
        self.reply(status::SUCCESS)
    }

    /// The reply, if it has failed.
    pub fn failure(&self, error: &Error) -> PmiMessage {
        let reply = self.reply(status::FAIL);
        let text: String = error.message.chars().take(LONGEST_ERROR).collect();
        match reply.dialect {
            Dialect::One => reply.with(field::PMI1_ERROR, text.replace([' ', '='], "_")),
            Dialect::Two => reply.with(field::PMI2_ERROR, text),
        }
    }

    /// Sends the client a message.
    pub fn send(&mut self, message: &PmiMessage) {
        self.effects.push(Effect::Write(vec![message.encode()]));
    }

    /// Makes a call whose answer does not matter.
    pub fn call_unanswered(&mut self, call: Call) {
        self.effects.push(Effect::Call(UNANSWERED, call));
    }

    fn reply(&self, status: &str) -> PmiMessage {
        let dialect = self.message.dialect;
        let name = reply_name(dialect, self.message.command());
        let reply = PmiMessage::new(dialect, &name).with(field::STATUS, status);
        // This tells a client with several threads whose reply it is.
        match self.message.get(field::THREAD) {
            Some(thread) => reply.with(field::THREAD, thread),
            None => reply,
        }
    }
}

/// What becomes of a request.
pub enum Outcome {
    /// The node must answer this call before we can reply.
    Call(Call, Pending),
    Reply(PmiMessage),
    /// The client expects no reply, or has been sent it.
    NoReply,
}

/// What to do with the node's answer.
#[derive(Debug)]
pub enum Pending {
    /// Send this reply.
    Reply(PmiMessage),
    /// Handle the request again, now that the namespace which it names is known.
    Retry,
    Get,
    Lookup,
    Spawn,
    Ring(PendingRing),
}
