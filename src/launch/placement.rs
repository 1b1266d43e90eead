//! Which host each rank goes to.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use super::hosts::HostSlots;
use crate::error::{Error, ErrorKind, Result};
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::limits;
use crate::util::text::one_line;

/// Objects of `--map-by` that lie within a node. They all fill the nodes in order.
const WITHIN_NODE: [&str; 11] = [
    "", "slot", "hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "socket", "package",
    "board",
];
/// Those objects of `--map-by` between which Open MPI alternates a node's ranks.
const SPREADING: [&str; 5] = ["l2cache", "l3cache", "numa", "socket", "package"];
/// Modifiers of `--map-by` that move no rank to another node.
const HARMLESS_MODIFIERS: [&str; 9] = [
    "",
    "oversubscribe",
    "nooversubscribe",
    "inherit",
    "noinherit",
    "hwtcpus",
    "corecpus",
    "ordered",
    "pe=1",
];

/// How ranks are dealt to hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mapping {
    /// Fill the slots in order. Ranks beyond them are shared out evenly, and neighbours stay together.
    #[default]
    Slot,
    /// One rank to each host in turn, skipping those that are full until all are.
    Node,
    /// This many to each host in turn, whatever its slots.
    PerNode(u32),
}

impl FromStr for Mapping {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(text.parse::<MapBy>()?.mapping)
    }
}

/// What mpirun's `--map-by` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapBy {
    /// How ranks are dealt to hosts.
    pub mapping: Mapping,
    /// The part of a node, such as `socket`, over which Open MPI would spread that node's ranks.
    pub spreads_over: Option<&'static str>,
}

impl FromStr for MapBy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = |reason: &str| {
            let text = one_line(text);
            ErrorKind::Unsupported.because(format!("cannot map by {text:?}: {reason}"))
        };
        let unknown = || refusal("expected slot, node or ppr:N:node");
        let lowercase = text.to_ascii_lowercase();
        let words: Vec<_> = lowercase.split([':', ',']).map(str::trim).collect();
        let (mapping, modifiers) = match &words[..] {
            ["node", modifiers @ ..] => (Mapping::Node, modifiers),
            ["ppr", count, "node", modifiers @ ..] => {
                let count: NonZeroU32 = count.parse().map_err(|_| unknown())?;
                (Mapping::PerNode(count.get()), modifiers)
            }
            [object, modifiers @ ..] if WITHIN_NODE.contains(object) => (Mapping::Slot, modifiers),
            _ => return Err(unknown()),
        };
        for modifier in modifiers {
            if !HARMLESS_MODIFIERS.contains(modifier) {
                return Err(refusal(&format!(
                    "the modifier {modifier:?} is not supported"
                )));
            }
        }
        let spreads_over = SPREADING.into_iter().find(|object| *object == words[0]);
        Ok(Self {
            mapping,
            spreads_over,
        })
    }
}

/// How many ranks each host holds.
#[derive(Clone, Debug, Default)]
pub struct Load(HashMap<String, u32>);

impl Load {
    /// The ranks on one host.
    pub fn on(&self, host: &str) -> u32 {
        self.0.get(host).copied().unwrap_or(0)
    }

    /// The ranks on all hosts.
    pub fn total(&self) -> u32 {
        self.0.values().sum()
    }

    /// Counts ranks that have started.
    pub fn add(&mut self, host: &str, ranks: u32) {
        *self.0.entry(host.into()).or_default() += ranks;
    }

    /// Counts ranks that have exited.
    pub fn remove(&mut self, host: &str, ranks: u32) {
        if let Some(held) = self.0.get_mut(host) {
            *held = held.saturating_sub(ranks);
        }
    }
}

/// Places the programs of one namespace, one after another.
pub struct Placement {
    load: Load,
    hosts: HostList,
    node_of_host: HashMap<String, u32>,
    node_of_rank: Vec<u32>,
    program_sizes: Vec<u32>,
}

impl Placement {
    /// Starts from the ranks that run already.
    pub fn new(load: Load) -> Self {
        Self {
            load,
            hosts: HostList::default(),
            node_of_host: HashMap::new(),
            node_of_rank: Vec::new(),
            program_sizes: Vec::new(),
        }
    }

    /// The ranks that run already, and those placed so far.
    pub fn load(&self) -> &Load {
        &self.load
    }

    /// How many more ranks these hosts can take before they reach their ceilings.
    pub fn capacity(&self, hosts: &[HostSlots]) -> usize {
        Dealer::new(hosts, &self.load).capacity()
    }

    /// Places the next program. With no count of `ranks`, it takes the slots that are free.
    pub fn add_program(
        &mut self,
        hosts: &[HostSlots],
        ranks: Option<u32>,
        mapping: Mapping,
    ) -> Result<()> {
        let dealer = Dealer::new(hosts, &self.load);
        let wanted = match (ranks, mapping) {
            (Some(ranks), _) => ranks as usize,
            (None, Mapping::PerNode(count)) => dealer.hosts.len() * count as usize,
            (None, _) => dealer.free_slots(),
        };
        let size = self.node_of_rank.len() + wanted;
        limits::check("ranks", size, limits::RANKS as usize)?;
        if wanted == 0 {
            return Err(ErrorKind::Invalid
                .because("no slot is free for a program; give each program its -n"));
        }
        let capacity = dealer.capacity();
        if wanted > capacity {
            return Err(ErrorKind::Exhausted.because(format!(
                "no room for {wanted} ranks: the hosts can take {capacity} more \
                 (see max_slots, or in a Slurm allocation --oversubscribe)"
            )));
        }
        for block in dealer.deal(wanted, mapping) {
            let node = self.node_of(block.host)?;
            self.load.add(block.host, block.ranks);
            self.node_of_rank
                .extend(std::iter::repeat_n(node, block.ranks as usize));
        }
        self.program_sizes.push(wanted as u32);
        Ok(())
    }

    fn node_of(&mut self, host: &str) -> Result<u32> {
        if let Some(node) = self.node_of_host.get(host) {
            return Ok(*node);
        }
        let node = self.hosts.len();
        self.hosts.push(host)?;
        self.node_of_host.insert(host.into(), node);
        Ok(node)
    }

    /// Where the ranks of all programs go.
    pub fn into_layout(self) -> Result<Layout> {
        Layout::new(self.hosts, &self.node_of_rank)?.with_programs(&self.program_sizes)
    }
}

/// A host, with all its mentions added up.
struct HostTally<'a> {
    name: &'a str,
    slots: u32,
    max_slots: u32,
    held: u32,
    /// Blocks are put in rank order by this. Under `Mapping::Slot` it is the host's latest mention.
    position: usize,
}

/// Consecutive ranks on one host.
struct Block<'a> {
    host: &'a str,
    ranks: u32,
    position: usize,
}

/// Deals the ranks of one program.
struct Dealer<'a> {
    hosts: Vec<HostTally<'a>>,
    /// For each mention, its place in `hosts`, and that host's slots up to and including the mention.
    mentions: Vec<(usize, u32)>,
    blocks: Vec<Block<'a>>,
    remaining: usize,
}

impl<'a> Dealer<'a> {
    fn new(listed: &'a [HostSlots], load: &Load) -> Self {
        let mut hosts = Vec::new();
        let mut index_of = HashMap::new();
        let mut mentions = Vec::new();
        for mention in listed.iter().filter(|mention| mention.slots != Some(0)) {
            let index = *index_of.entry(&mention.name).or_insert(hosts.len());
            if index == hosts.len() {
                hosts.push(HostTally {
                    name: &mention.name,
                    slots: 0,
                    max_slots: 0,
                    held: load.on(&mention.name),
                    position: 0,
                });
            }
            let host = &mut hosts[index];
            let ceiling = mention.max_slots.unwrap_or(u32::MAX);
            host.slots = host.slots.saturating_add(mention.slots.unwrap_or(1));
            host.max_slots = host
                .max_slots
                .saturating_add(ceiling)
                .min(limits::LOCAL_RANKS as u32);
            mentions.push((index, host.slots));
        }
        Self {
            hosts,
            mentions,
            blocks: Vec::new(),
            remaining: 0,
        }
    }

    fn free_slots(&self) -> usize {
        let free = |host: &HostTally| host.slots.saturating_sub(host.held) as usize;
        self.hosts.iter().map(free).sum()
    }

    fn capacity(&self) -> usize {
        let free = |host: &HostTally| host.max_slots.saturating_sub(host.held) as usize;
        self.hosts.iter().map(free).sum()
    }

    /// The blocks in rank order. `ranks` must be within the capacity.
    fn deal(mut self, ranks: usize, mapping: Mapping) -> Vec<Block<'a>> {
        self.remaining = ranks;
        match mapping {
            Mapping::Slot => {
                self.fill_slots();
                self.go_round(|host| host.held + 1);
            }
            Mapping::Node => {
                self.go_round(|host| host.slots.min(host.held + 1));
                self.go_round(|host| host.held + 1);
            }
            Mapping::PerNode(count) => self.go_round(|host| host.held.saturating_add(count)),
        }
        self.blocks.sort_by_key(|block| block.position);
        self.blocks
    }

    fn fill_slots(&mut self) {
        for (position, (index, slots)) in std::mem::take(&mut self.mentions).into_iter().enumerate()
        {
            self.hosts[index].position = position;
            self.fill(index, slots);
        }
    }

    /// Fills each host in turn up to its `target`, again and again, until none takes more.
    fn go_round(&mut self, target: impl Fn(&HostTally) -> u32) {
        let mut open: Vec<_> = (0..self.hosts.len()).collect();
        while !open.is_empty() {
            for index in std::mem::take(&mut open) {
                if self.fill(index, target(&self.hosts[index])) > 0 {
                    open.push(index);
                }
            }
        }
    }

    /// Gives a host ranks until it holds `target`. Returns how many it took.
    fn fill(&mut self, index: usize, target: u32) -> u32 {
        let host = &mut self.hosts[index];
        let free = target.min(host.max_slots).saturating_sub(host.held);
        let ranks = self.remaining.min(free as usize) as u32;
        if ranks > 0 {
            host.held += ranks;
            self.remaining -= ranks as usize;
            self.blocks.push(Block {
                host: host.name,
                ranks,
                position: host.position,
            });
        }
        ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_are_read_as_mpirun_spells_them() {
        for (text, mapping) in [
            ("NODE:OverSubscribe", Mapping::Node),
            ("package:hwtcpus,inherit", Mapping::Slot),
            (":OVERSUBSCRIBE", Mapping::Slot),
            ("PPR:2:Node:pe=1", Mapping::PerNode(2)),
        ] {
            assert_eq!(text.parse(), Ok(mapping), "{text}");
        }
        for text in [
            "seq",
            "ppr:1:socket",
            "ppr:0:node",
            "core:span",
            "slot:pe=4",
        ] {
            let error = text.parse::<Mapping>().unwrap_err();
            assert!(error.message.contains(text), "{error}");
        }
    }
}
