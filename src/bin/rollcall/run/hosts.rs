//! The hosts of a job, from its flags or its Slurm allocation, and the placing of its first ranks on them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use rollcall::launch::agent::Binding;
use rollcall::launch::hosts::{self, HostSlots};
use rollcall::launch::placement::{Load, MapBy, Mapping, Placement};
use rollcall::launch::pool::{HostPool, LocalHost, SpawnPolicy};
use rollcall::launch::slurm::counts_per_node;
use rollcall::{HostList, Layout};

use super::options::{JobOptions, ProgramOptions};

/// Ranks for each slot, beyond which a spawn is more likely a runaway than a wish.
const SPAWNED_RANKS_PER_SLOT: u32 = 16;
const ALLOCATION: &str = "the Slurm allocation";

pub struct JobHosts {
    /// Every host that the job may use.
    pub pool: HostPool,
    /// Where its first ranks run.
    pub layout: Layout,
    /// The hosts whose ranks are our own children.
    pub local_host: LocalHost,
    /// Whether those are all.
    pub are_all_local: bool,
    /// The nodes of the Slurm allocation, in Slurm's order.
    pub allocation: Option<Vec<HostSlots>>,
}

impl JobHosts {
    pub fn choose(job: &JobOptions, programs: &[ProgramOptions]) -> Result<Self> {
        let local_name = hosts::local_name();
        let allocation = match job.simulate_nodes {
            Some(_) => None,
            None => allocation(job.oversubscribe)?,
        };
        let local_host = if job.simulate_nodes.is_some() {
            LocalHost::All
        } else if allocation.is_none() {
            LocalHost::Named(local_name.clone())
        } else {
            // Ranks must run under slurmd to be confined and accounted for, even on the machine that we are on.
            std::env::var("SLURMD_NODENAME").map_or(LocalHost::Absent, LocalHost::Named)
        };
        let mut lists = Vec::new();
        for program in programs {
            let respell = |list| respell(list, &local_host, &local_name);
            lists.push(own_hosts(program, allocation.as_deref(), respell)?);
        }

        let mut pool = if let Some(nodes) = job.simulate_nodes {
            ensure!(
                lists.iter().all(Option::is_none),
                "--simulate-nodes cannot be combined with a list of hosts"
            );
            simulated_nodes(nodes, programs)
        } else if let Some(hosts) = lists[0].as_ref().or(allocation.as_ref()) {
            hosts.clone()
        } else {
            vec![HostSlots::new(local_name, crate::node::cpus() as u32)]
        };
        for list in lists.iter().skip(1).flatten() {
            let known = hosts::by_name(&pool);
            let mut new = list.clone();
            new.retain(|host| !known.contains_key(host.name.as_str()));
            pool.extend(new);
        }

        let mapping = mapping(job)?;
        let mut placement = Placement::new(Load::default());
        for (program, own) in programs.iter().zip(&lists) {
            let hosts = own.as_ref().or(lists[0].as_ref()).unwrap_or(&pool);
            placement.add_program(hosts, program.ranks, mapping)?;
        }
        let layout = placement.into_layout()?;

        let policy = SpawnPolicy {
            mapping: match mapping {
                Mapping::PerNode(_) => Mapping::Slot,
                other => other,
            },
            allocation: allocation.clone(),
            local_host: local_host.clone(),
            ranks_per_slot: (!job.oversubscribe).then_some(SPAWNED_RANKS_PER_SLOT),
            advice: "see max_slots, or in a Slurm allocation --oversubscribe",
        };
        Ok(Self {
            are_all_local: pool.iter().all(|host| local_host.includes(&host.name)),
            pool: HostPool::new(pool, &layout, policy),
            layout,
            local_host,
            allocation,
        })
    }
}

fn mapping(job: &JobOptions) -> Result<Mapping> {
    if let Some(count) = job.ppn {
        return Ok(Mapping::PerNode(count));
    }
    let Some(text) = &job.map_by else {
        return Ok(Mapping::Slot);
    };
    let map_by: MapBy = text.parse()?;
    // Open MPI would alternate between sockets, and we bind to cores in their order.
    if let Some(object) = map_by.spreads_over {
        ensure!(
            !matches!(job.bind_to, Binding::Core | Binding::Hwthread),
            "--map-by {object} cannot be combined with this --bind-to: ranks take a node's cores in order"
        );
    }
    Ok(map_by.mapping)
}

/// The hosts that a program's `--host` and `--hostfile` leave it, if it has either.
fn own_hosts(
    program: &ProgramOptions,
    allocation: Option<&[HostSlots]>,
    respell: impl Fn(Vec<HostSlots>) -> Vec<HostSlots>,
) -> Result<Option<Vec<HostSlots>>> {
    let within_allocation = |list: Vec<HostSlots>| match allocation {
        Some(allocation) => hosts::select(&list, allocation, ALLOCATION),
        None => Ok(list),
    };
    let mut in_file = None;
    if let Some(path) = &program.hostfile {
        in_file = Some(within_allocation(respell(hosts::read_file(path)?))?);
    }
    if program.hosts.is_empty() {
        return Ok(in_file);
    }
    let named = respell(hosts::parse_list(&program.hosts.join(",")).context("--host")?);
    match in_file {
        Some(in_file) => Ok(Some(hosts::select(&named, &in_file, "the host file")?)),
        None => Ok(Some(within_allocation(named)?)),
    }
}

/// Gives each machine one name: ours for this one, and the first spelling for names that differ only in case.
fn respell(mut list: Vec<HostSlots>, local_host: &LocalHost, local_name: &str) -> Vec<HostSlots> {
    let mut spellings = HashMap::new();
    for host in &mut list {
        let name = match local_host {
            LocalHost::Named(own) if hosts::is_local(&host.name, local_name) => own,
            _ => &host.name,
        };
        let spelling = spellings.entry(name.to_ascii_lowercase());
        host.name = spelling.or_insert_with(|| name.clone()).clone();
    }
    list
}

/// Nodes whose slots share the ranks out evenly.
fn simulated_nodes(nodes: u32, programs: &[ProgramOptions]) -> Vec<HostSlots> {
    let counts = programs.iter().filter_map(|program| program.ranks);
    let ranks: u64 = counts.map(u64::from).sum();
    let (each, left_over) = (ranks / u64::from(nodes), ranks % u64::from(nodes));
    let node = |number| {
        // The first nodes take one of the ranks that are left over.
        let share = each + u64::from(u64::from(number) <= left_over);
        HostSlots::new(format!("node{number}"), share.max(1) as u32)
    };
    (1..=nodes).map(node).collect()
}

/// The nodes of the Slurm allocation that we are in, if any.
fn allocation(oversubscribe: bool) -> Result<Option<Vec<HostSlots>>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (Some(_), Some(list)) = (variable("SLURM_JOB_ID"), variable("SLURM_JOB_NODELIST")) else {
        return Ok(None);
    };
    let names = HostList::parse(&list).context("SLURM_JOB_NODELIST")?;
    let counts = |name| counts_per_node(&variable(name)?, names.len() as usize);
    let cpus = counts("SLURM_JOB_CPUS_PER_NODE")
        .context("SLURM_JOB_CPUS_PER_NODE does not match SLURM_JOB_NODELIST")?;
    // Inside a step, the tasks are the step's and say nothing of the allocation.
    let tasks = match counts("SLURM_TASKS_PER_NODE") {
        Some(tasks) if variable("SLURM_STEP_NUM_TASKS").is_none() => tasks,
        _ => cpus.clone(),
    };
    let mut hosts = Vec::new();
    for (index, name) in names.iter().enumerate() {
        hosts.push(HostSlots {
            name,
            slots: Some(tasks[index]),
            max_slots: (!oversubscribe).then_some(cpus[index].max(tasks[index])),
        });
    }
    Ok(Some(hosts))
}
