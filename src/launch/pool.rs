//! The hosts that a job may use, and the placing of spawns on them.
//!
//! A launcher reads a spawn's host files once, with [`SpawnDemand::read`], and then calls
//! [`HostPool::place_spawn`], which does no I/O, until the spawn fits or [`SPAWN_WAIT`] has passed.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use super::hosts::{self, HostSlots};
use super::placement::{Load, Mapping, Placement};
use crate::client::call::{Program, Spawn};
use crate::error::{Error, ErrorKind, Result};
use crate::job::layout::Layout;
use crate::util::text::{commas, one_line};

/// How long a spawn waits for the ranks of earlier spawns to exit. A parent's disconnect returns before they have.
pub const SPAWN_WAIT: Duration = Duration::from_secs(10);

/// Why a spawn was not placed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unplaced {
    /// It can never be. Fail it at once.
    Never(Error),
    /// It fits once earlier spawns have exited. Try again as they do, and fail it after [`SPAWN_WAIT`].
    NotYet(Error),
}

/// Which of a job's hosts are the launcher's own machine, which a spawn may call `localhost`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LocalHost {
    /// None.
    #[default]
    Absent,
    /// The one with this name.
    Named(String),
    /// All of them, as with simulated nodes.
    All,
}

impl LocalHost {
    /// Whether `host` is among them.
    pub fn includes(&self, host: &str) -> bool {
        match self {
            Self::Absent => false,
            Self::Named(name) => name == host,
            Self::All => true,
        }
    }
}

/// What limits the spawns of a job.
#[derive(Clone, Debug, Default)]
pub struct SpawnPolicy {
    /// For programs that choose none.
    pub mapping: Mapping,
    /// The Slurm allocation, outside which no host can be added.
    pub allocation: Option<Vec<HostSlots>>,
    /// The launcher's machine.
    pub local_host: LocalHost,
    /// The most ranks for each slot of the pool as a whole, which stops a runaway on hosts with no ceiling.
    pub ranks_per_slot: Option<u32>,
    /// What the user can do about a lack of room, such as `allocate more tasks than srun starts`.
    pub advice: &'static str,
}

/// What a spawn asks of the hosts.
#[derive(Clone, Debug)]
pub struct SpawnDemand {
    programs: Vec<ProgramDemand>,
    added: Vec<HostSlots>,
    /// The names among these that mean the launcher's machine.
    local_names: HashSet<String>,
}

#[derive(Clone, Debug)]
struct ProgramDemand {
    ranks: u32,
    named: Vec<HostSlots>,
    in_file: Vec<HostSlots>,
    mapping: Option<Mapping>,
}

impl SpawnDemand {
    /// Reads a request's placement keys and host files. A host file is looked for in its program's working
    /// directory, which is relative to the job's `directory`.
    pub fn read(request: &Spawn, directory: &Path) -> Result<Self> {
        let mut programs = Vec::new();
        let mut added = Vec::new();
        for program in &request.programs {
            added.extend(parse_names(&program.added_hosts)?);
            added.extend(read_hostfile(&program.added_hostfile, program, directory)?);
            programs.push(ProgramDemand {
                ranks: program.ranks,
                named: parse_names(&program.hosts)?,
                in_file: read_hostfile(&program.hostfile, program, directory)?,
                mapping: program.map_by.as_deref().map(str::parse).transpose()?,
            });
        }
        let local_name = hosts::local_name();
        let local_names = programs
            .iter()
            .flat_map(|program| program.named.iter().chain(&program.in_file))
            .chain(&added)
            .filter(|host| hosts::is_local(&host.name, &local_name))
            .map(|host| host.name.clone())
            .collect();
        Ok(Self {
            programs,
            added,
            local_names,
        })
    }
}

fn parse_names(names: &[String]) -> Result<Vec<HostSlots>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    hosts::parse_list(&names.join(","))
}

fn read_hostfile(
    name: &Option<OsString>,
    program: &Program,
    directory: &Path,
) -> Result<Vec<HostSlots>> {
    let Some(name) = name else {
        return Ok(Vec::new());
    };
    let own_directory = program.directory.as_deref().unwrap_or_default();
    hosts::read_file(&directory.join(own_directory).join(name))
}

/// The hosts of a job, and how many of its ranks each holds.
#[derive(Clone, Debug)]
pub struct HostPool {
    hosts: Vec<HostSlots>,
    policy: SpawnPolicy,
    /// All ranks.
    load: Load,
    /// The ranks that the job started with. No spawn waits for these to exit.
    launch_load: Load,
}

impl HostPool {
    /// A pool on which the job's first ranks run as `launch` says.
    pub fn new(hosts: Vec<HostSlots>, launch: &Layout, policy: SpawnPolicy) -> Self {
        let mut load = Load::default();
        for (host, ranks) in launch.hosts().iter().zip(launch.ranks_by_node()) {
            load.add(&host, ranks.len() as u32);
        }
        Self {
            hosts,
            policy,
            launch_load: load.clone(),
            load,
        }
    }

    /// The slots of all hosts.
    pub fn slots(&self) -> u32 {
        total_slots(&self.hosts)
    }

    /// The ranks that have been placed and not released.
    pub fn load(&self) -> &Load {
        &self.load
    }

    /// Frees the slots of a spawn whose ranks have all exited, or never started.
    pub fn release(&mut self, spawn: &Layout) {
        for (host, ranks) in spawn.hosts().iter().zip(spawn.ranks_by_node()) {
            self.release_spawned(&host, ranks.len() as u32);
        }
    }

    /// Frees the slots of spawned ranks on one host.
    pub fn release_spawned(&mut self, host: &str, ranks: u32) {
        self.load.remove(host, ranks);
    }

    /// Frees the slots of ranks that the job started with.
    pub fn release_launched(&mut self, host: &str, ranks: u32) {
        self.load.remove(host, ranks);
        self.launch_load.remove(host, ranks);
    }

    /// Adds the hosts that a spawn adds, and takes a slot for each of its ranks. A refusal changes nothing.
    pub fn place_spawn(&mut self, demand: &SpawnDemand) -> std::result::Result<Layout, Unplaced> {
        let hosts = self.with_added_hosts(demand).map_err(Unplaced::Never)?;
        match self.try_placing(demand, &hosts, &self.load) {
            Ok(placement) => {
                let load = placement.load().clone();
                let layout = placement.into_layout().map_err(Unplaced::Never)?;
                self.hosts = hosts;
                self.load = load;
                Ok(layout)
            }
            Err(error_now) => match self.try_placing(demand, &hosts, &self.launch_load) {
                Ok(_) => Err(Unplaced::NotYet(error_now)),
                Err(error) => Err(Unplaced::Never(error)),
            },
        }
    }

    fn with_added_hosts(&self, demand: &SpawnDemand) -> Result<Vec<HostSlots>> {
        let mut hosts = self.hosts.clone();
        if demand.added.is_empty() {
            return Ok(hosts);
        }
        let known = hosts::by_name(&self.hosts);
        let reachable = self.policy.allocation.as_ref().unwrap_or(&self.hosts);
        let mut added = self.respell(&demand.added, reachable, demand);
        added.retain(|host| !known.contains_key(host.name.as_str()));
        if let Some(allocation) = &self.policy.allocation {
            added = hosts::select(&added, allocation, "the Slurm allocation").map_err(|error| {
                ErrorKind::Unsupported.because(format!("cannot add a host: {error}"))
            })?;
        }
        hosts.extend(added);
        Ok(hosts)
    }

    /// Gives hosts the names that they have among the `known`, where they may differ in case or domain.
    fn respell(
        &self,
        named: &[HostSlots],
        known: &[HostSlots],
        demand: &SpawnDemand,
    ) -> Vec<HostSlots> {
        let mut by_full_name = HashMap::new();
        let mut by_short_name = HashMap::new();
        // In reverse, so that the first of several matches stays.
        for HostSlots { name, .. } in known.iter().rev() {
            by_full_name.insert(name.to_ascii_lowercase(), name);
            by_short_name.insert(hosts::short_name(name).to_ascii_lowercase(), name);
        }
        let mut respelled = Vec::new();
        for host in named {
            let lowercase = host.name.to_ascii_lowercase();
            let is_local = demand.local_names.contains(&host.name);
            let name = match (by_full_name.get(&lowercase), &self.policy.local_host) {
                (Some(name), _) => name,
                (None, LocalHost::Named(name)) if is_local => name,
                (None, LocalHost::All) if is_local => {
                    respelled.extend(known.iter().map(|known| HostSlots {
                        slots: None,
                        ..known.clone()
                    }));
                    continue;
                }
                (None, _) => by_short_name
                    .get(hosts::short_name(&lowercase))
                    .copied()
                    .unwrap_or(&host.name),
            };
            respelled.push(HostSlots {
                name: name.clone(),
                ..host.clone()
            });
        }
        respelled
    }

    fn try_placing(
        &self,
        demand: &SpawnDemand,
        hosts: &[HostSlots],
        load: &Load,
    ) -> Result<Placement> {
        let mut placement = Placement::new(load.clone());
        for program in &demand.programs {
            let mapping = program.mapping.unwrap_or(self.policy.mapping);
            let mut allowed = self.allowed_hosts(program, demand, hosts, placement.load())?;
            if let Mapping::PerNode(count) = mapping {
                allowed = limit_per_host(&allowed, count, placement.load());
            }
            let capacity = placement.capacity(&allowed);
            if capacity < program.ranks as usize {
                return Err(self.shortage(program, mapping, capacity));
            }
            placement.add_program(&allowed, Some(program.ranks), mapping)?;
        }
        let total = placement.load().total();
        let slots = total_slots(hosts);
        if let Some(per_slot) = self.policy.ranks_per_slot
            && total > slots.saturating_mul(per_slot)
        {
            return Err(ErrorKind::Exhausted.because(format!(
                "no room for {} more ranks: that would make {total} on {slots} slots (see --oversubscribe)",
                total - load.total()
            )));
        }
        Ok(placement)
    }

    /// The hosts that a program's `host` and `hostfile` keys leave it.
    fn allowed_hosts(
        &self,
        program: &ProgramDemand,
        demand: &SpawnDemand,
        pool: &[HostSlots],
        load: &Load,
    ) -> Result<Vec<HostSlots>> {
        let mut allowed = pool.to_vec();
        let mut source = "the job";
        for list in [&program.in_file, &program.named] {
            if list.is_empty() {
                continue;
            }
            let mut named = self.respell(list, pool, demand);
            count_slots_as_free(&mut named, load);
            allowed = hosts::select(&named, &allowed, source)?;
            source = "the host file";
        }
        Ok(allowed)
    }

    fn shortage(&self, program: &ProgramDemand, mapping: Mapping, capacity: usize) -> Error {
        let owner = match self.policy.allocation {
            Some(_) => "the allocation",
            None => "the job",
        };
        let mut message = format!("{owner} has room for {capacity} more ranks");
        if !program.named.is_empty() {
            let names = commas(program.named.iter().map(|host| &host.name));
            message += &format!(" on {}", one_line(&names));
        } else if !program.in_file.is_empty() {
            message += " on the hosts of the host file";
        }
        if let Mapping::PerNode(count) = mapping {
            message += &format!(" at {count} a node");
        }
        message += &format!(", not {}", program.ranks);
        if !self.policy.advice.is_empty() {
            message += &format!("; {}", self.policy.advice);
        }
        ErrorKind::Exhausted.because(message)
    }
}

fn total_slots(hosts: &[HostSlots]) -> u32 {
    let slots = hosts.iter().map(|host| u64::from(host.slots.unwrap_or(1)));
    u32::try_from(slots.sum::<u64>()).unwrap_or(u32::MAX)
}

/// The slots that a spawn gives a host are for its own ranks, so they come on top of the ranks that are there.
fn count_slots_as_free(named: &mut [HostSlots], load: &Load) {
    let mut mentions = HashMap::<String, usize>::new();
    for host in named.iter() {
        *mentions.entry(host.name.clone()).or_default() += 1;
    }
    for host in named.iter_mut().filter(|host| host.slots != Some(0)) {
        // Removing it leaves later mentions of the host as they are.
        let Some(count) = mentions.remove(&host.name) else {
            continue;
        };
        if count > 1 || host.slots.is_some() {
            host.slots = Some(host.slots.unwrap_or(1) + load.on(&host.name));
        }
    }
}

/// One mention of each host, with a ceiling that lets it take `count` more ranks at most.
fn limit_per_host(allowed: &[HostSlots], count: u32, load: &Load) -> Vec<HostSlots> {
    let mut mentions = hosts::by_name(allowed);
    let mut limited = Vec::new();
    for host in allowed.iter().filter(|host| host.slots != Some(0)) {
        let Some(mentions) = mentions.remove(host.name.as_str()) else {
            continue;
        };
        let ceiling: Option<u32> = mentions.iter().map(|mention| mention.max_slots).sum();
        let limit = load.on(&host.name).saturating_add(count);
        limited.push(HostSlots::capped(
            &host.name,
            limit.min(ceiling.unwrap_or(limit)),
        ));
    }
    limited
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::hostlist::HostList;
    use crate::util::text::ranges;

    /// Hosts n1 to n3 with 4 slots each, and one rank on n1.
    fn pool(is_allocation: bool) -> HostPool {
        let hosts = ["n1", "n2", "n3"].map(|name| HostSlots::capped(name, 4));
        let policy = SpawnPolicy {
            allocation: is_allocation.then(|| hosts.to_vec()),
            local_host: LocalHost::Named("n2".into()),
            ..SpawnPolicy::default()
        };
        let launch = Layout::blocks(HostList::parse("n1").unwrap(), 1).unwrap();
        HostPool::new(hosts.into(), &launch, policy)
    }

    fn program(ranks: u32, hosts: &str, map_by: Option<&str>) -> Program {
        Program {
            ranks,
            hosts: hosts.split_terminator(',').map(String::from).collect(),
            map_by: map_by.map(String::from),
            ..Program::default()
        }
    }

    fn place(pool: &mut HostPool, program: Program) -> std::result::Result<Layout, Unplaced> {
        let request = Spawn {
            programs: vec![program],
            ..Spawn::default()
        };
        pool.place_spawn(&SpawnDemand::read(&request, Path::new("/")).unwrap())
    }

    fn describe(layout: &Layout) -> String {
        let nodes = layout.hosts().iter().zip(layout.ranks_by_node());
        let nodes: Vec<_> = nodes
            .map(|(host, ranks)| format!("{host}:{}", ranges(ranks)))
            .collect();
        nodes.join(" ")
    }

    #[test]
    fn ranks_go_where_the_keys_say() {
        for (ranks, hosts, map_by, expected) in [
            (5, "", None, "n1:0-2 n2:3-4"),
            (2, "N3.example", None, "n3:0-1"),
            (2, "localhost", None, "n2:0-1"),
            (3, "n1:1,n3:2", None, "n1:0 n3:1-2"),
            (3, "n1,n2:1,n1", None, "n1:0,2 n2:1"),
            (4, "", Some("node"), "n1:0,3 n2:1 n3:2"),
            (4, "n1,n3", Some("ppr:2:node"), "n1:0-1 n3:2-3"),
        ] {
            let layout = place(&mut pool(true), program(ranks, hosts, map_by)).unwrap();
            assert_eq!(describe(&layout), expected);
        }
    }

    #[test]
    fn only_a_spawn_that_earlier_ones_crowd_out_is_worth_waiting_for() {
        let mut pool = pool(true);
        let earlier = place(&mut pool, program(7, "", None)).unwrap();
        let spread = || program(3, "", Some("ppr:1:node"));
        assert!(matches!(
            place(&mut pool, spread()),
            Err(Unplaced::NotYet(_))
        ));
        let Err(Unplaced::Never(error)) = place(&mut pool, program(12, "", None)) else {
            panic!("twelve ranks never fit");
        };
        assert!(error.message.contains("room for 11 more ranks, not 12"));
        pool.release(&earlier);
        let layout = place(&mut pool, spread()).unwrap();
        assert_eq!(describe(&layout), "n1:0 n2:1 n3:2");
    }

    #[test]
    fn a_host_is_added_except_beyond_an_allocation() {
        let adding = |ranks| Program {
            added_hosts: vec!["n1".into(), "n9:2".into()],
            ..program(ranks, "n9", None)
        };
        let mut grown = pool(false);
        assert_eq!(describe(&place(&mut grown, adding(2)).unwrap()), "n9:0-1");
        assert_eq!(grown.slots(), 14);
        let Err(Unplaced::Never(error)) = place(&mut pool(true), adding(2)) else {
            panic!("n9 is outside the allocation");
        };
        assert!(
            error
                .message
                .contains("n9 is not among the hosts of the Slurm allocation")
        );
    }

    #[test]
    fn a_host_file_is_found_in_the_programs_directory() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("hosts"), "n3 slots=1\nn1 slots=2\n").unwrap();
        let program = Program {
            directory: Some(directory.path().into()),
            hostfile: Some("hosts".into()),
            ..program(3, "", None)
        };
        let layout = place(&mut pool(true), program).unwrap();
        assert_eq!(describe(&layout), "n3:0 n1:1-2");
    }
}
