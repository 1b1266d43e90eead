//! Questions about the client's job, and PMI-2's connections to other jobs. PMI's job is a namespace.

use crate::client::call::{Call, Question};
use crate::error::Result;
use crate::pmi::names::{FALSE, field};
use crate::pmi::request::{Outcome, Pending, Request};

pub fn handle_get_universe_size(request: &mut Request<'_>) -> Result<Outcome> {
    let size = request.here.namespace.universe.to_string();
    Ok(Outcome::Reply(request.success().with(field::SIZE, size)))
}

pub fn handle_get_appnum(request: &mut Request<'_>) -> Result<Outcome> {
    let (program, _) = request.here.namespace.layout.program_of(request.rank.0);
    let reply = request.success().with(field::APPNUM, program.to_string());
    Ok(Outcome::Reply(reply))
}

pub fn handle_get_kvs_name(request: &mut Request<'_>) -> Result<Outcome> {
    let name = &request.here.namespace.name;
    Ok(Outcome::Reply(
        request.success().with(field::PMI1_JOB, name),
    ))
}

pub fn handle_get_job_id(request: &mut Request<'_>) -> Result<Outcome> {
    let name = &request.here.namespace.name;
    Ok(Outcome::Reply(
        request.success().with(field::PMI2_JOB, name),
    ))
}

/// `PMI2_Job_Connect` only checks that the job exists. Its keys are fetched when they are read.
pub fn handle_connect(request: &mut Request<'_>) -> Result<Outcome> {
    let name = request.message.require(field::PMI2_JOB)?;
    let question = Question::Namespace(String::from_utf8_lossy(&name).into_owned());
    let reply = request.success().with(field::MUST_COPY_KEYS, FALSE);
    Ok(Outcome::Call(Call::Ask(question), Pending::Reply(reply)))
}

/// `PMI2_Job_Disconnect`. A spawned rank starts out connected to its parent, and to no other job.
pub fn handle_disconnect(request: &mut Request<'_>) -> Result<Outcome> {
    if let Some((parent, _)) = &request.here.namespace.parent
        && request.message.text(field::PMI2_JOB).as_ref() == Some(parent)
    {
        request.call_unanswered(Call::Disconnected);
    }
    Ok(Outcome::Reply(request.success()))
}
