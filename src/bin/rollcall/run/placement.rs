//! Which host each rank goes to.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Result, ensure};
use rollcall::limits;
use rollcall::{HostList, Layout};

use super::hosts::Entry;

/// How ranks are dealt to hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    /// Fill the slots in order. Ranks beyond them are shared out evenly, and neighbours stay together.
    Slot,
    /// One rank to each host in turn, skipping those that are full until all are.
    Node,
    /// This many to each host in turn, whatever its slots.
    PerNode(u32),
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected slot, node or ppr:N:node";
        match text.to_ascii_lowercase().split(':').collect::<Vec<_>>()[..] {
            ["slot" | "core"] => Ok(Self::Slot),
            ["node"] => Ok(Self::Node),
            ["ppr", count, "node"] => count
                .parse()
                .map(|count: NonZeroU32| Self::PerNode(count.get()))
                .or(Err(EXPECTED)),
            _ => Err(EXPECTED),
        }
    }
}

/// How many of the job's ranks each host holds.
#[derive(Clone, Default)]
pub struct Load(HashMap<String, u32>);

/// A host, with all its entries added up.
struct Host<'a> {
    name: &'a str,
    slots: u32,
    most: u32,
    held: u32,
}

impl Load {
    pub fn on(&self, host: &str) -> u32 {
        self.0.get(host).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u32 {
        self.0.values().sum()
    }

    pub fn release(&mut self, host: &str, ranks: u32) {
        self.0.entry(host.into()).and_modify(|held| *held -= ranks);
    }

    /// Places the programs of one namespace. A program with no count takes the slots that are free.
    pub fn place<'a>(
        &mut self,
        programs: impl Iterator<Item = (&'a [Entry], Option<u32>)>,
        mapping: Mapping,
    ) -> Result<Layout> {
        let (mut hosts, mut nodes) = (HostList::default(), HashMap::new());
        let (mut placement, mut sizes) = (Vec::new(), Vec::new());
        for (entries, ranks) in programs {
            let chosen = self.deal(entries, ranks, mapping)?;
            limits::check(
                "ranks",
                placement.len() + chosen.len(),
                limits::RANKS as usize,
            )?;
            sizes.push(chosen.len() as u32);
            for host in chosen {
                let node = *nodes.entry(host).or_insert(hosts.len());
                if node == hosts.len() {
                    hosts.push(host)?;
                }
                placement.push(node);
            }
        }
        Ok(Layout::new(hosts, &placement)?.with_programs(&sizes)?)
    }

    /// The host of each rank of one program.
    fn deal<'a>(
        &mut self,
        entries: &'a [Entry],
        ranks: Option<u32>,
        mapping: Mapping,
    ) -> Result<Vec<&'a str>> {
        let (mut hosts, mut known) = (Vec::new(), HashMap::new());
        // Each entry's host, and that host's slots up to and including the entry.
        let mut steps = Vec::new();
        for Entry {
            host: name,
            slots,
            most,
        } in entries.iter().filter(|entry| entry.slots != Some(0))
        {
            let index = *known.entry(name).or_insert(hosts.len());
            if index == hosts.len() {
                hosts.push(Host {
                    name,
                    slots: 0,
                    most: 0,
                    held: self.on(name),
                });
            }
            let host = &mut hosts[index];
            host.slots = host.slots.saturating_add(slots.unwrap_or(1));
            host.most = (host.most + most.unwrap_or(limits::RANKS)).min(limits::LOCAL_RANKS as u32);
            steps.push((index, host.slots));
        }
        let sum = |each: &dyn Fn(&Host) -> u32| {
            hosts.iter().map(|host| each(host) as usize).sum::<usize>()
        };
        let wanted = match (ranks, mapping) {
            (Some(ranks), _) => ranks as usize,
            (None, Mapping::PerNode(count)) => sum(&|_| count),
            (None, _) => sum(&|host| host.slots.saturating_sub(host.held)),
        };
        limits::check("ranks", wanted, limits::RANKS as usize)?;
        ensure!(
            wanted > 0,
            "no slot is free for a program; give each program its -n"
        );
        let room = sum(&|host| host.most.saturating_sub(host.held));
        ensure!(
            wanted <= room,
            "no room for {wanted} ranks: the hosts can take {room} more (see max_slots, or in a Slurm allocation --oversubscribe)"
        );

        let mut chosen = Vec::with_capacity(wanted);
        let mut give = |host: &mut Host<'a>, turn: usize, up_to: u32| {
            let count = (up_to.min(host.most).saturating_sub(host.held) as usize)
                .min(wanted - chosen.len());
            host.held += count as u32;
            chosen.extend(std::iter::repeat_n((turn, host.name), count));
            count
        };
        let mut last_turn = vec![0; hosts.len()];
        if mapping == Mapping::Slot {
            for (turn, (index, slots)) in steps.into_iter().enumerate() {
                give(&mut hosts[index], turn, slots);
                last_turn[index] = turn;
            }
        }
        let width = if let Mapping::PerNode(count) = mapping {
            count
        } else {
            1
        };
        for within_slots in [mapping == Mapping::Node, false] {
            let mut open: Vec<_> = hosts.iter_mut().zip(&last_turn).collect();
            while !open.is_empty() {
                open.retain_mut(|(host, turn)| {
                    let limit = if within_slots { host.slots } else { u32::MAX };
                    give(host, **turn, host.held.saturating_add(width).min(limit)) > 0
                });
            }
        }
        chosen.sort_by_key(|(turn, _)| *turn);
        self.0
            .extend(hosts.iter().map(|host| (host.name.into(), host.held)));
        Ok(chosen.into_iter().map(|(_, host)| host).collect())
    }
}
