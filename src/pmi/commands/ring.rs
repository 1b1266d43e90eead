//! `PMIX_Ring` of Slurm's libpmi2, in which each rank swaps a value with its two neighbours.
//!
//! A rank stores what it offers to each side, enters a fence, and then reads its left neighbour and
//! its right one. Its place in the ring is its rank.

use bytes::Bytes;

use super::keys::{commit, get, value_of};
use crate::client::call::{Answer, Call, Collect, Fence, Operation, Owner, Scope, Wait};
use crate::error::Result;
use crate::job::Rank;
use crate::job::participants::Participants;
use crate::pmi::names::field;
use crate::pmi::request::{Outcome, Pending, Request};

/// How many rings a client has entered. Each round has keys of its own.
#[derive(Debug, Default)]
pub struct Rings(u64);

/// A ring that is not over.
#[derive(Debug)]
pub struct PendingRing {
    round: u64,
    awaited: RingStage,
}

#[derive(Debug)]
enum RingStage {
    Fence,
    Left,
    Right { left: Bytes },
}

pub fn handle_ring(request: &mut Request<'_>, rings: &mut Rings) -> Result<Outcome> {
    rings.0 += 1;
    let round = rings.0;
    for side in [field::RING_LEFT, field::RING_RIGHT] {
        let value = request.message.require(side)?;
        request.call_unanswered(commit(Scope::Global, key(round, side), &value));
    }
    let fence = Fence {
        operation: Operation::Named("ring", Bytes::new()),
        participants: Participants::all(&request.here.namespace),
        collect: Collect::No,
        timeout: None,
    };
    let pending = PendingRing {
        round,
        awaited: RingStage::Fence,
    };
    Ok(Outcome::Call(Call::Fence(fence), Pending::Ring(pending)))
}

/// Takes the answer to one step, and makes the next.
pub fn handle_step(
    request: &mut Request<'_>,
    ring: PendingRing,
    answer: Answer,
) -> Result<Outcome> {
    let namespace = &request.here.namespace;
    let size = namespace.layout.size();
    let value = value_of(&answer).unwrap_or_default();
    // What a rank gets from its left is what that neighbour offers to its right.
    let (distance, side, awaited) = match ring.awaited {
        RingStage::Fence => (size - 1, field::RING_RIGHT, RingStage::Left),
        RingStage::Left => (1, field::RING_LEFT, RingStage::Right { left: value }),
        RingStage::Right { left } => {
            let reply = request
                .success()
                .with(field::RING_PLACE, request.rank.to_string())
                .with(field::RING_LEFT, left)
                .with(field::RING_RIGHT, value);
            return Ok(Outcome::Reply(reply));
        }
    };
    let neighbour = namespace.process(Rank((request.rank.0 + distance) % size));
    let call = get(
        Owner::Process(neighbour),
        key(ring.round, side),
        Wait::Briefly,
    );
    let pending = PendingRing {
        round: ring.round,
        awaited,
    };
    Ok(Outcome::Call(call, Pending::Ring(pending)))
}

fn key(round: u64, side: &str) -> Bytes {
    format!("pmi {side} {round}").into()
}
