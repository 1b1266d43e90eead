//! How a client starts and ends.

use crate::client::call::Call;
use crate::error::Result;
use crate::pmi::names::{FALSE, SET, field};
use crate::pmi::request::{Outcome, Pending, Request};
use crate::pmi::wire::{Dialect, PmiMessage};

/// What a PMI-1 client sends first on a port. It is told what it would else read from variables.
pub fn handle_init_ack(request: &mut Request<'_>) -> Result<Outcome> {
    request.send(&PmiMessage::new(Dialect::One, request.message.command()));
    for (name, value) in [
        (field::SIZE, request.here.namespace.layout.size()),
        (field::RANK, request.rank.0),
        (field::PMI1_DEBUG, 0),
    ] {
        request.send(&PmiMessage::new(Dialect::One, SET).with(name, value.to_string()));
    }
    Ok(Outcome::NoReply)
}

/// Clients of both versions send this, in PMI-1's dialect, with the version that they want.
pub fn handle_init(request: &mut Request<'_>) -> Result<Outcome> {
    let version = request.message.number(field::PMI1_VERSION);
    let subversion = request.message.number(field::PMI1_SUBVERSION);
    let (version, subversion) = match (version, subversion) {
        // 1.2 adds barriers over subsets.
        (Some(1), Some(2..)) => ("1", "2"),
        (Some(1), _) => ("1", "1"),
        _ => ("2", "0"),
    };
    let reply = request
        .success()
        .with(field::PMI1_VERSION, version)
        .with(field::PMI1_SUBVERSION, subversion);
    Ok(Outcome::Call(
        Call::Join(request.rank),
        Pending::Reply(reply),
    ))
}

/// What a PMI-2 client sends after `init`, to learn its place in the job.
pub fn handle_full_init(request: &mut Request<'_>) -> Result<Outcome> {
    let namespace = &request.here.namespace;
    let (program, _) = namespace.layout.program_of(request.rank.0);
    let mut reply = request
        .success()
        .with(field::PMI2_VERSION, "2")
        .with(field::PMI2_SUBVERSION, "0")
        .with(field::APPNUM, program.to_string())
        .with(field::RANK, request.rank.to_string())
        .with(field::SIZE, namespace.layout.size().to_string())
        .with(field::PMI2_DEBUG, FALSE)
        .with(field::VERBOSE, FALSE);
    if let Some((parent, _)) = &namespace.parent {
        reply = reply.with(field::PARENT_JOB, parent);
    }
    Ok(Outcome::Reply(reply))
}

pub fn handle_finalize(request: &mut Request<'_>) -> Result<Outcome> {
    Ok(Outcome::Call(
        Call::Finalize,
        Pending::Reply(request.success()),
    ))
}

/// Ends the job. Only PMI-1 gives a status.
pub fn handle_abort(request: &mut Request<'_>) -> Result<Outcome> {
    let fields = request.message;
    let status = fields.number(field::EXIT_STATUS).unwrap_or(1) as i32;
    let message = fields
        .text(field::PMI1_ABORT_MESSAGE)
        .or(fields.text(field::PMI2_ABORT_MESSAGE))
        .unwrap_or_default();
    request.call_unanswered(Call::Abort { status, message });
    Ok(Outcome::NoReply)
}
