//! Which process is behind a client. The protocols carry only what a client claims, and a rank's
//! children inherit all of that.

use std::collections::BTreeMap;

use super::process::ProcessEntry;
use super::process_tree;
use crate::job::Rank;
use crate::link::ConnectionId;
use crate::node::Newcomer;

/// Python's process pools start their workers with one of these modules on the command line.
const POOL_MODULES: [&str; 2] = ["multiprocessing.", "loky."];

#[derive(Debug, Default)]
pub struct RankProcesses {
    /// The process that the launcher started for each rank, until it exits.
    pids: BTreeMap<Rank, i32>,
    /// The inode of each TCP client's socket.
    client_sockets: BTreeMap<ConnectionId, u32>,
    /// The processes of a rank that had no children when it joined over PMI. One is its program.
    leaves: BTreeMap<Rank, Vec<i32>>,
    /// The rank that held each socket, when it was last searched.
    holders: BTreeMap<u32, Rank>,
}

impl RankProcesses {
    pub fn handle_start(&mut self, rank: Rank, pid: i32) {
        self.pids.insert(rank, pid);
    }

    pub fn handle_exit(&mut self, rank: Rank) {
        self.pids.remove(&rank);
        self.leaves.remove(&rank);
    }

    pub fn add_client(&mut self, id: ConnectionId, inode: u32) {
        self.client_sockets.insert(id, inode);
    }

    pub fn remove_client(&mut self, id: ConnectionId) {
        self.client_sockets.remove(&id);
    }

    /// The rank one of whose processes holds a socket. `likely` is looked at first.
    pub fn rank_of_socket(&mut self, inode: u32, likely: Rank) -> Option<Rank> {
        if let Some(rank) = self.holders.remove(&inode) {
            return Some(rank);
        }
        if self.holder(likely, inode).is_some() {
            return Some(likely);
        }
        // Ranks connect together, so one search serves many.
        self.holders.clear();
        for (rank, root) in &self.pids {
            self.holders.extend(sockets_of(*rank, *root));
        }
        self.holders.remove(&inode)
    }

    /// Notes the sockets that one rank holds.
    pub fn search(&mut self, rank: Rank) {
        if let Some(root) = self.pids.get(&rank) {
            self.holders.extend(sockets_of(rank, *root));
        }
    }

    /// Whether a search has found a socket, so that [`Self::rank_of_socket`] needs no other.
    pub fn has_found(&self, inode: u32) -> bool {
        self.holders.contains_key(&inode)
    }

    /// Looks at a rank that has joined over PMI. Returns whether it may be in a container.
    pub fn inspect(&mut self, rank: Rank) -> bool {
        let root = self.pids.get(&rank);
        let leaves = root.map_or_else(Vec::new, |root| process_tree::leaves(*root));
        let is_plain = |pid: &i32| process_tree::shares_our_files(*pid);
        let is_contained = leaves.is_empty() || !leaves.iter().all(is_plain);
        self.leaves.insert(rank, leaves);
        is_contained
    }

    /// Who is behind `second`, which wants to join as a rank that `first` has joined as. Whatever we
    /// cannot tell apart is the rank itself.
    pub fn identify(&self, rank: Rank, first: ConnectionId, second: ConnectionId) -> Newcomer {
        if first == second && !self.client_sockets.contains_key(&first) {
            return self.identify_on_descriptor(rank);
        }
        let process = |id| self.holder(rank, *self.client_sockets.get(&id)?);
        let (Some(first), Some(second)) = (process(first), process(second)) else {
            return Newcomer::Rank;
        };
        if first == second {
            return Newcomer::Rank;
        }
        let command_line = process_tree::command_line(second);
        if POOL_MODULES.iter().any(|name| command_line.contains(name)) {
            return Newcomer::PoolWorker;
        }
        program(second)
    }

    /// Every process of a rank shares its PMI descriptor. If the program that joined now has children,
    /// the youngest of those is speaking.
    fn identify_on_descriptor(&self, rank: Rank) -> Newcomer {
        for leaf in self.leaves.get(&rank).into_iter().flatten() {
            if let Some(youngest) = process_tree::walk(*leaf).skip(1).last() {
                return program(youngest);
            }
        }
        Newcomer::Rank
    }

    /// The oldest process of a rank that holds a socket. Its children may have inherited it.
    fn holder(&self, rank: Rank, inode: u32) -> Option<i32> {
        let holds = |pid: &i32| process_tree::sockets(*pid).any(|held| held == inode);
        process_tree::walk(*self.pids.get(&rank)?).find(holds)
    }
}

fn sockets_of(rank: Rank, root: i32) -> impl Iterator<Item = (u32, Rank)> {
    let sockets = process_tree::walk(root).flat_map(process_tree::sockets);
    sockets.map(move |inode| (inode, rank))
}

fn program(pid: i32) -> Newcomer {
    match ProcessEntry::read(pid) {
        Some(process) => Newcomer::Program(process.name),
        None => Newcomer::Rank,
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// A process that holds a socket until the other end is dropped, and that socket's inode.
    fn holder_of_socket() -> (Child, UnixStream, u32) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let inode = nix::sys::stat::fstat(&theirs).unwrap().st_ino as u32;
        let input = Stdio::from(OwnedFd::from(theirs));
        let child = Command::new("cat").stdin(input).spawn().unwrap();
        (child, ours, inode)
    }

    #[test]
    fn a_socket_belongs_to_the_rank_that_holds_it_whatever_it_claims() {
        let ranks = [holder_of_socket(), holder_of_socket()];
        let mut processes = RankProcesses::default();
        for (rank, (child, _, _)) in (0..).zip(&ranks) {
            processes.handle_start(Rank(rank), child.id() as i32);
        }
        processes.search(Rank(0));
        assert!(processes.has_found(ranks[0].2) && !processes.has_found(ranks[1].2));
        assert_eq!(processes.rank_of_socket(ranks[1].2, Rank(0)), Some(Rank(1)));
        assert_eq!(processes.rank_of_socket(ranks[0].2, Rank(0)), Some(Rank(0)));
        assert_eq!(processes.rank_of_socket(0, Rank(0)), None);
        assert!(!processes.inspect(Rank(0)) && processes.inspect(Rank(2)));
        for (mut child, ours, _) in ranks {
            drop(ours);
            child.wait().unwrap();
        }
    }
}
