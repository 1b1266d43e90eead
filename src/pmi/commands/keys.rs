//! Puts and gets: of a job's keys, and of PMI-2's node attributes.

use bytes::Bytes;

use crate::client::call::{Answer, Call, Get, KeyValue, Owner, Question, Reply, Scope, Wait};
use crate::client::launch_name;
use crate::error::{ErrorKind, Result};
use crate::pmi::attributes::{self, JOB_NAME_BUFFER, KEY_BUFFER, VALUE_BUFFER};
use crate::pmi::names::{FALSE, TRUE, field};
use crate::pmi::request::{Outcome, Pending, Request};
use crate::pmi::wire::{Dialect, PmiMessage};
use crate::pmix::value::Value;

pub fn handle_get_maxes(request: &mut Request<'_>) -> Result<Outcome> {
    let reply = request
        .success()
        .with(field::LONGEST_JOB_NAME, JOB_NAME_BUFFER.to_string())
        .with(field::LONGEST_KEY, KEY_BUFFER.to_string())
        .with(field::LONGEST_VALUE, VALUE_BUFFER.to_string());
    Ok(Outcome::Reply(reply))
}

pub fn handle_put(request: &mut Request<'_>) -> Result<Outcome> {
    let key = request.message.require(field::KEY)?;
    let value = request.message.require(field::VALUE)?;
    let call = commit(Scope::Global, key, &value);
    Ok(Outcome::Call(call, Pending::Reply(request.success())))
}

/// A get names a job and a key, but no rank. The key may be one of the job's attributes.
pub fn handle_get(request: &mut Request<'_>) -> Result<Outcome> {
    let (message, here) = (request.message, request.here);
    let key = message.require(field::KEY)?;
    let name = message
        .text(field::PMI1_JOB)
        .or(message.text(field::PMI2_JOB));
    let name = name.unwrap_or_default();
    let namespace = match here.world.named(&name) {
        Some(namespace) => namespace,
        None if launch_name(&name) == launch_name(&here.namespace.name) => {
            let call = Call::Ask(Question::Namespace(name));
            return Ok(Outcome::Call(call, Pending::Retry));
        }
        // Slurm ignores the name, so its clients send none or one of their own making.
        None => &here.namespace,
    };
    if let Some(value) = attributes::get(request, namespace, &key) {
        return Ok(Outcome::Reply(found(request, value)));
    }
    // A barrier has brought all keys of the client's own job here. Another job's must be fetched.
    let is_own = namespace.id == here.namespace.id;
    let wait = if is_own { Wait::No } else { Wait::Briefly };
    Ok(Outcome::Call(
        get(Owner::Any(namespace.id), key, wait),
        Pending::Get,
    ))
}

pub fn handle_put_node_attribute(request: &mut Request<'_>) -> Result<Outcome> {
    let value = request.message.require(field::VALUE)?;
    let call = commit(Scope::Local, node_attribute_key(request)?, &value);
    Ok(Outcome::Call(call, Pending::Reply(request.success())))
}

pub fn handle_get_node_attribute(request: &mut Request<'_>) -> Result<Outcome> {
    let wait = match request.message.text(field::WAIT) {
        Some(wait) if wait.eq_ignore_ascii_case(TRUE) => Wait::Forever,
        _ => Wait::No,
    };
    let call = get(Owner::Neighbour, node_attribute_key(request)?, wait);
    Ok(Outcome::Call(call, Pending::Get))
}

/// Replies to a get. A missing key is an error in PMI-1, but not in PMI-2.
pub fn handle_value(request: &mut Request<'_>, reply: Reply) -> Result<Outcome> {
    let value = match reply {
        Ok(answer) => value_of(&answer),
        Err(error) if error.kind == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    match (value, request.message.dialect) {
        (Some(value), _) => Ok(Outcome::Reply(found(request, value))),
        (None, Dialect::One) => Err(ErrorKind::NotFound.because("key not found")),
        (None, Dialect::Two) => Ok(Outcome::Reply(request.success().with(field::FOUND, FALSE))),
    }
}

/// The reply to a get that has found this value.
pub fn found(request: &Request<'_>, value: impl AsRef<[u8]>) -> PmiMessage {
    let mut reply = request.success();
    if reply.dialect == Dialect::Two {
        reply = reply.with(field::FOUND, TRUE);
    }
    reply.with(field::VALUE, value)
}

/// The text that a get or a lookup has found. PMIx clients can store values that have none.
pub fn value_of(answer: &Answer) -> Option<Bytes> {
    let entry = match answer {
        Answer::Values { entries, .. } => entries.first()?,
        Answer::Names(names) => &names.first()?.entry,
        _ => return None,
    };
    Value(entry.value.clone()).as_bytes()
}

/// The call that stores one key.
pub fn commit(scope: Scope, key: Bytes, value: &[u8]) -> Call {
    let value = Value::string(value).0;
    Call::Commit(vec![(scope, KeyValue { key, value })])
}

/// The call that reads one key.
pub fn get(owner: Owner, key: Bytes, wait: Wait) -> Call {
    Call::Get(Get {
        owner,
        key: Some(key),
        wait,
        refresh: false,
        others_since: None,
    })
}

/// Node attributes are stored among the job's keys, under names that are kept apart from those.
fn node_attribute_key(request: &Request<'_>) -> Result<Bytes> {
    let name = request.message.require(field::KEY)?;
    Ok([b"pmi node attribute ", &name[..]].concat().into())
}
