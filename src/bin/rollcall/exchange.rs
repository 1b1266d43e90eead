//! How the ranks of `doctor` and `bench` talk before they trust the network: through their launcher's PMI-1,
//! which works even where no node can reach another.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rollcall::{Config, HostList, Hub, Launch, Layout, Peer, Rank};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Every launcher takes a value this long.
const LONGEST_VALUE: usize = 900;

pub struct Exchange {
    launcher: BufReader<UnixStream>,
    job: String,
    round: u32,
    pub rank: Rank,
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
        let number = |name| std::env::var(name).ok().and_then(|value| value.parse::<u32>().ok());
        let (Some(descriptor), Some(rank), Some(size)) = (number("PMI_FD"), number("PMI_RANK"), number("PMI_SIZE"))
        else {
            return Ok(None);
        };
        // SAFETY: the launcher left it open, and nothing here closes it. If it is not open, copying it fails.
        let socket =
            unsafe { BorrowedFd::borrow_raw(descriptor.try_into()?) }.try_clone_to_owned().context("PMI_FD")?;
        let mut this = Self { launcher: BufReader::new(socket.into()), job: String::new(), round: 0, rank, size };
        this.ask("init pmi_version=1 pmi_subversion=1", "")?;
        this.job = this.ask("get_my_kvsname", "kvsname=")?;
        Ok(Some(this))
    }

    /// Every rank calls this. Those that have a value give it, and each gets the values of the ranks that it names.
    pub fn swap<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Option<&T>,
        wanted: impl IntoIterator<Item = Rank>,
    ) -> Result<Vec<T>> {
        self.round += 1;
        if let Some(own) = own {
            let text = hex::encode(postcard::to_stdvec(own)?) + ".";
            for (part, value) in text.as_bytes().chunks(LONGEST_VALUE).enumerate() {
                self.ask(&format!("put {} value={}", self.key(self.rank, part), value.escape_ascii()), "")?;
            }
        }
        self.barrier()?;
        wanted.into_iter().map(|rank| self.read(rank)).collect()
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.ask("barrier_in", "").map(drop)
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
        self.decide(&std::env::var("PMIX_HOSTNAME").unwrap_or_else(|_| crate::host_name()), Ok)
    }

    /// Joins `members` as peers, in this order, round a hub in rank 0. Every rank calls this.
    pub fn form_circle(&mut self, config: &Config, members: &[Rank], hosts: &[String]) -> Result<Circle> {
        let mut config = config.clone();
        // Whoever is measuring waits for the answer.
        config.set("timeout", "10")?;
        // Hub and peers must be served while we wait on the launcher.
        config.set("thread", "yes")?;
        let hub = (self.rank == 0).then(|| {
            let names: Vec<_> = members.iter().map(|rank| hosts[*rank as usize].as_str()).collect();
            let layout = Layout::blocks(HostList::parse(&names.join(","))?, members.len() as u32)?;
            Hub::new(&config, Launch { name: "circle".into(), layout, universe: 0 })
        });
        let hub = hub.transpose()?;
        let contact: String = self.swap(hub.as_ref().map(|hub| hub.contact().into()).as_ref(), [0])?.remove(0);
        let place = members.iter().position(|rank| *rank == self.rank);
        Ok(Circle { peer: place.map(|place| Peer::join(&config, &contact, place as Rank)).transpose()?, _hub: hub })
    }

    /// Without this, a launcher takes our exit for a crash.
    pub fn close(mut self) -> Result<()> {
        self.ask("finalize", "").map(drop)
    }

    fn key(&self, rank: Rank, part: usize) -> String {
        format!("kvsname={} key=rollcall-{}-{rank}-{part}", self.job, self.round)
    }

    fn read<T: DeserializeOwned>(&mut self, rank: Rank) -> Result<T> {
        let mut text = String::new();
        while !text.ends_with('.') {
            text += &self.ask(&format!("get {}", self.key(rank, text.len() / LONGEST_VALUE)), "value=")?;
        }
        Ok(postcard::from_bytes(&hex::decode(text.trim_end_matches('.'))?)?)
    }

    /// Returns what follows `field` in the answer.
    fn ask(&mut self, command: &str, field: &str) -> Result<String> {
        let name = command.split(' ').next().unwrap_or_default();
        let mut answer = String::new();
        let sent = self.launcher.get_ref().write_all(format!("cmd={command}\n").as_bytes());
        sent.and_then(|()| self.launcher.read_line(&mut answer)).context("cannot talk to the launcher on PMI_FD")?;
        let find = |field| answer.split_whitespace().find_map(|word| word.strip_prefix(field));
        let value = find(field).filter(|value| !value.is_empty());
        ensure!(value.is_some() && find("rc=").is_none_or(|code| code == "0"), "the launcher refused PMI's {name}");
        Ok(value.unwrap_or_default().into())
    }
}
