//! Serves a worker of Python's `multiprocessing` without disturbing the job.
//!
//! A worker that is started afresh imports its parent's script, and so calls `MPI_Init` as its parent's
//! rank, although it will never use MPI. It is shown a job in which that rank is alone on its node, so
//! that it leaves the real ranks' shared memory alone. It may read keys, and changes nothing.

use std::sync::Arc;

use crate::client::call::{Answer, Call, Question, Reply};
use crate::client::session::NodeInfo;
use crate::error::{ErrorKind, Result};
use crate::job::Rank;
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::job::world::Namespace;

/// The host on which a worker believes all other ranks to be.
const OTHER_HOST: &str = "rollcall-elsewhere";

/// The job as a worker of this rank sees it.
pub fn view(here: &NodeInfo, rank: Rank) -> Result<NodeInfo> {
    let real = &here.namespace.layout;
    let mut hosts = HostList::default();
    hosts.push(&here.host_name())?;
    hosts.push(OTHER_HOST)?;
    let placement: Vec<u32> = (0..real.size())
        .map(|other| u32::from(other != rank.0))
        .collect();
    let sizes: Vec<u32> = real.programs().map(|ranks| ranks.len() as u32).collect();
    let namespace = Arc::new(Namespace {
        layout: Layout::new(hosts, &placement)?.with_programs(&sizes)?,
        parent: None,
        host_ids: Vec::new(),
        ..Namespace::clone(&here.namespace)
    });
    let mut view = NodeInfo::new(namespace.first_node);
    view.world.insert(namespace.clone())?;
    view.namespace = namespace;
    view.machine = here.machine.clone();
    // Open MPI empties the job's directory when it believes itself to be the node's last rank.
    view.machine.directory = None;
    view.command_lines = here.command_lines.clone();
    view.contained = here.contained.clone();
    Ok(view)
}

/// The reply to a worker's call. `None` for one that is served like a rank's.
pub fn answer(call: &Call) -> Option<Reply> {
    match call {
        Call::Get(_) | Call::Print(_) | Call::Cleanup(_) => None,
        Call::Ask(Question::Namespace(_)) => None,
        Call::Ask(_) => Some(Err(ErrorKind::Unsupported
            .because("a worker of a process pool cannot spawn, publish or look up"))),
        Call::Fence(_) => Some(Ok(Answer::Fenced(0))),
        Call::Join(_)
        | Call::Commit(_)
        | Call::Notify(_)
        | Call::Subscribe(_)
        | Call::Unsubscribe(_)
        | Call::Abort { .. }
        | Call::Disconnected
        | Call::Finalize => Some(Ok(Answer::Done)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::node_info;

    #[test]
    fn a_worker_keeps_its_rank_and_size_but_has_no_neighbours() {
        let view = view(&node_info(2, 8), Rank(1)).unwrap();
        assert_eq!(view.namespace.layout.size(), 8);
        assert_eq!(view.host_name(), "n1");
        assert!(view.namespace.ranks_on(view.node).eq([Rank(1)]));
    }
}
