//! How the ranks of `doctor` and `bench` talk before they trust the network: through their launcher's PMI-1,
//! which works even where no node can reach another.
//!
//! Every method of [`PmiCollectives`] is collective: all ranks call it, in the same order.

use anyhow::{Result, ensure};
use rollcall::support::Rendezvous;
use rollcall::{Config, Hub, Peer, PmiClient};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Every launcher takes a value this long. A longer one is split over several keys.
const MAX_VALUE_BYTES: usize = 900;
/// Follows the last piece of a value, which is otherwise hexadecimal.
const END_OF_VALUE: char = '.';
/// Somebody is waiting for the result, so a silent node is given up after this many seconds.
const NODE_TIMEOUT: &str = "10";

pub struct PmiCollectives {
    rendezvous: Rendezvous,
    round: u32,
    pub rank: u32,
    pub size: u32,
}

/// Where the ranks run.
#[derive(Serialize, Deserialize)]
pub struct RankHosts {
    /// The launcher's name for each rank's host.
    pub hosts: Vec<String>,
    /// Whether those hosts are all one real machine.
    pub is_one_machine: bool,
}

/// A job of rollcall's own among some of the ranks.
pub struct PeerGroup {
    /// `None` on a rank that is not a member.
    pub peer: Option<Peer>,
    /// On rank 0. It comes second so that it is dropped after the peer.
    _hub: Option<Hub>,
}

impl PmiCollectives {
    /// Waits for every rank.
    pub fn new(launcher: PmiClient) -> Result<Self> {
        Ok(Self {
            round: 0,
            rank: launcher.rank,
            size: launcher.size,
            rendezvous: Rendezvous::new(launcher)?,
        })
    }

    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.rendezvous.launcher().barrier()?)
    }

    /// Ranks that have a value give it, and each gets the values of the ranks that it names.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Option<&T>,
        wanted: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<T>> {
        self.round += 1;
        if let Some(own) = own {
            self.put(own)?;
        }
        self.barrier()?;
        wanted.into_iter().map(|rank| self.get(rank)).collect()
    }

    /// Gives every rank the value of rank 0.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<T> {
        let given = (self.rank == 0).then_some(own);
        Ok(self.gather(given, [0])?.remove(0))
    }

    /// Gives every rank the answer that `test` finds, on rank 0, from all ranks' values.
    pub fn agree<T: Serialize + DeserializeOwned>(
        &mut self,
        own: &T,
        test: impl FnOnce(&[T]) -> bool,
    ) -> Result<bool> {
        let wanted = if self.rank == 0 { self.size } else { 0 };
        let all = self.gather(Some(own), 0..wanted)?;
        self.broadcast(&test(&all))
    }

    pub fn placement(&mut self) -> Result<RankHosts> {
        self.broadcast(&RankHosts {
            hosts: self.rendezvous.hosts().to_vec(),
            is_one_machine: self.rendezvous.is_one_machine(),
        })
    }

    /// Joins the ranks `members` as peers, numbered in this order.
    pub fn join_peers(&mut self, config: &Config, members: &[u32]) -> Result<PeerGroup> {
        let mut config = config.clone();
        config.set("timeout", NODE_TIMEOUT)?;
        // The hub and the peers must be served while we wait on the launcher.
        config.set("thread", "yes")?;
        let (contact, hub) = self
            .rendezvous
            .start_hub(&config, members.iter().copied())?;
        let peer = match members.iter().position(|rank| *rank == self.rank) {
            Some(index) => Some(Peer::join(&config, &contact, index as u32)?),
            None => None,
        };
        Ok(PeerGroup { peer, _hub: hub })
    }

    pub fn close(self) -> Result<()> {
        Ok(self.rendezvous.launcher().finalize()?)
    }

    fn key(&self, rank: u32, piece: usize) -> String {
        format!("rollcall-{}-{rank}-{piece}", self.round)
    }

    fn put(&self, value: &impl Serialize) -> Result<()> {
        let mut text = hex::encode(postcard::to_stdvec(value)?);
        text.push(END_OF_VALUE);
        for (index, piece) in text.as_bytes().chunks(MAX_VALUE_BYTES).enumerate() {
            let key = self.key(self.rank, index);
            self.rendezvous.launcher().put(&key, piece)?;
        }
        Ok(())
    }

    fn get<T: DeserializeOwned>(&self, rank: u32) -> Result<T> {
        let mut text = String::new();
        while !text.ends_with(END_OF_VALUE) {
            let key = self.key(rank, text.len() / MAX_VALUE_BYTES);
            let piece = self.rendezvous.launcher().get(&key)?;
            ensure!(
                !piece.is_empty(),
                "the launcher lost a value of rank {rank}"
            );
            text += &piece;
        }
        text.pop();
        Ok(postcard::from_bytes(&hex::decode(text)?)?)
    }
}
