//! PMI-1's barrier and PMI-2's fence. They always collect, since a get names no rank to fetch from.

use crate::client::call::{Call, Collect, Fence, Operation};
use crate::client::session::NodeInfo;
use crate::error::{Result, invalid};
use crate::job::Rank;
use crate::job::participants::Participants;
use crate::pmi::names::field;
use crate::pmi::request::{Outcome, Pending, Request};

/// Over the whole job, or in PMI 1.2 over a group: `WORLD:tag`, `NODE:tag` or `0,2,4:tag`.
pub fn handle_barrier(request: &mut Request<'_>) -> Result<Outcome> {
    let mut reply = request.success();
    let mut fence = Fence {
        operation: Operation::Plain,
        participants: Participants::all(&request.here.namespace),
        collect: Collect::Always,
        timeout: None,
    };
    if let Some(group) = request.message.text(field::GROUP) {
        let (members, tag) = group.split_once(':').unwrap_or((&group, "0"));
        fence.participants = parse_members(members, request.here)?;
        fence.operation = Operation::Named("barrier", tag.to_owned().into());
        reply = reply.with(field::TAG, tag);
    }
    Ok(Outcome::Call(Call::Fence(fence), Pending::Reply(reply)))
}

fn parse_members(members: &str, here: &NodeInfo) -> Result<Participants> {
    let namespace = &here.namespace;
    let mut ranks = Vec::new();
    match members {
        "WORLD" => return Ok(Participants::all(namespace)),
        "NODE" => ranks.extend(namespace.ranks_on(here.node)),
        list => {
            for rank in list.split(',') {
                match rank.parse() {
                    Ok(rank) if rank < namespace.layout.size() => ranks.push(Rank(rank)),
                    _ => return Err(invalid("a malformed group")),
                }
            }
        }
    }
    let processes = ranks.into_iter().map(|rank| namespace.process(rank));
    Ok(Participants::of(processes))
}
