//! How the ranks of `doctor` and `bench` talk before they trust the network: through their launcher's PMI-1,
//! which works even where no node can reach another.

use anyhow::{Result, ensure};
use rollcall::{Config, HostList, Hub, Launch, Layout, Peer, PmiClient};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Every launcher takes a value this long.
const LONGEST_VALUE: usize = 900;

pub struct Exchange {
    launcher: PmiClient,
    round: u32,
    pub rank: u32,
    pub size: u32,
}

/// A job of rollcall's own among some of the ranks. The peer leaves before the hub goes.
pub struct Circle {
    pub peer: Option<Peer>,
    _hub: Option<Hub>,
}

impl Exchange {
    /// `None` if no launcher that speaks PMI started us.
    pub fn open() -> Result<Option<Self>> {
        Ok(PmiClient::open()?.map(|launcher| Self {
            round: 0,
            rank: launcher.rank,
            size: launcher.size,
            launcher,
        }))
    }

    /// Every rank calls this. Those that have a value give it, and each gets the values of the ranks that it names.
    pub fn swap<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Option<&T>,
        wanted: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<T>> {
        self.round += 1;
        if let Some(own) = own {
            let text = hex::encode(postcard::to_stdvec(own)?) + ".";
            for (part, value) in text.as_bytes().chunks(LONGEST_VALUE).enumerate() {
                self.launcher.put(&self.key(self.rank, part), value)?;
            }
        }
        self.barrier()?;
        wanted.into_iter().map(|rank| self.read(rank)).collect()
    }

    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.launcher.barrier()?)
    }

    /// Gives every rank what rank 0 makes of all ranks' values.
    pub fn decide<T, U>(&mut self, own: &T, decide: impl FnOnce(Vec<T>) -> Result<U>) -> Result<U>
    where
        T: Serialize + DeserializeOwned,
        U: Serialize + DeserializeOwned,
    {
        let decides = self.rank == 0;
        let all = self.swap(Some(own), 0..if decides { self.size } else { 0 })?;
        let decision = decides.then(|| decide(all)).transpose()?;
        Ok(self.swap(decision.as_ref(), [0])?.remove(0))
    }

    /// Every rank's host, by the launcher's name for it.
    pub fn hosts(&mut self) -> Result<Vec<String>> {
        self.decide(
            &std::env::var("PMIX_HOSTNAME").unwrap_or_else(|_| crate::host_name()),
            Ok,
        )
    }

    /// Joins `members` as peers, in this order, round a hub in rank 0. Every rank calls this.
    pub fn form_circle(
        &mut self,
        config: &Config,
        members: &[u32],
        hosts: &[String],
    ) -> Result<Circle> {
        let mut config = config.clone();
        // Whoever is measuring waits for the answer.
        config.set("timeout", "10")?;
        // Hub and peers must be served while we wait on the launcher.
        config.set("thread", "yes")?;
        let hub = (self.rank == 0).then(|| {
            let names: Vec<_> = members
                .iter()
                .map(|rank| hosts[*rank as usize].as_str())
                .collect();
            let layout = Layout::blocks(HostList::parse(&names.join(","))?, members.len() as u32)?;
            Hub::new(
                &config,
                Launch {
                    name: "circle".into(),
                    layout,
                    universe: 0,
                },
            )
        });
        let hub = hub.transpose()?;
        let contact: String = self
            .swap(hub.as_ref().map(|hub| hub.contact().into()).as_ref(), [0])?
            .remove(0);
        let place = members.iter().position(|rank| *rank == self.rank);
        Ok(Circle {
            peer: place
                .map(|place| Peer::join(&config, &contact, place as u32))
                .transpose()?,
            _hub: hub,
        })
    }

    pub fn close(self) -> Result<()> {
        Ok(self.launcher.finalize()?)
    }

    fn key(&self, rank: u32, part: usize) -> String {
        format!("rollcall-{}-{rank}-{part}", self.round)
    }

    fn read<T: DeserializeOwned>(&mut self, rank: u32) -> Result<T> {
        let mut text = String::new();
        while !text.ends_with('.') {
            let part = self
                .launcher
                .get(&self.key(rank, text.len() / LONGEST_VALUE))?;
            ensure!(!part.is_empty(), "the launcher lost a value of rank {rank}");
            text += &part;
        }
        Ok(postcard::from_bytes(&hex::decode(
            text.trim_end_matches('.'),
        )?)?)
    }
}
