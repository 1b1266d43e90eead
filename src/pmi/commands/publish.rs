//! Published names, each of which stands for an MPI port. The hub holds them.

use bytes::Bytes;

use super::keys::{found, value_of};
use crate::client::call::{Answer, Call, KeyValue, Question, Wait};
use crate::error::Result;
use crate::pmi::names::field;
use crate::pmi::request::{Outcome, Pending, Request};
use crate::pmi::wire::Dialect;
use crate::pmix::value::Value;

pub fn handle_publish(request: &mut Request<'_>) -> Result<Outcome> {
    let entry = KeyValue {
        key: service(request)?,
        value: Value::string(request.message.require(field::PORT)?).0,
    };
    let question = Question::Publish {
        entries: vec![entry],
        once: false,
        exchange: false,
    };
    Ok(Outcome::Call(
        Call::Ask(question),
        Pending::Reply(request.success()),
    ))
}

pub fn handle_unpublish(request: &mut Request<'_>) -> Result<Outcome> {
    let question = Question::Unpublish(vec![service(request)?]);
    Ok(Outcome::Call(
        Call::Ask(question),
        Pending::Reply(request.success()),
    ))
}

pub fn handle_lookup(request: &mut Request<'_>) -> Result<Outcome> {
    let question = Question::Lookup(vec![service(request)?], Wait::No);
    Ok(Outcome::Call(Call::Ask(question), Pending::Lookup))
}

/// Replies to a lookup.
pub fn handle_names(request: &mut Request<'_>, answer: Answer) -> Result<Outcome> {
    let port = value_of(&answer).unwrap_or_default();
    let reply = match request.message.dialect {
        Dialect::One => request.success(),
        // libpmi2 reads the port as a value, and MPICH by its own name.
        Dialect::Two => found(request, &port),
    };
    Ok(Outcome::Reply(reply.with(field::PORT, port)))
}

fn service(request: &Request<'_>) -> Result<Bytes> {
    request.require_either(field::PMI1_SERVICE, field::PMI2_SERVICE)
}
