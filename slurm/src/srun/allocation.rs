//! The nodes and CPUs of the job, as slots for ranks.
//!
//! A step usually holds all CPUs of its nodes, so spawned steps must overlap it, and then Slurm counts
//! nothing. We count instead: each rank takes as many CPUs as a rank of the first step does.

use std::process::Stdio;

use rollcall::launch::hosts::HostSlots;
use rollcall::launch::slurm::parse_counts;
use rollcall::{ErrorKind, HostList, Result};

use super::spawn_command::{slurm_command, srun_path};
use crate::api::failed;

fn cpus_per_rank(variable: impl Fn(&str) -> Option<String>) -> u32 {
    let count = variable("SLURM_CPUS_PER_TASK").and_then(|count| count.parse().ok());
    count.unwrap_or(1).max(1)
}

/// How many ranks fit in one component of the job, by srun's variables; 0 if they do not say.
pub fn universe(het_group: u32, variable: impl Fn(&str) -> Option<String>) -> u32 {
    const NAME: &str = "SLURM_JOB_CPUS_PER_NODE";
    let counts = variable(&format!("{NAME}_HET_GROUP_{het_group}"))
        .or_else(|| variable(&format!("{NAME}_PACK_GROUP_{het_group}")))
        .or_else(|| variable(NAME));
    let per_rank = cpus_per_rank(variable);
    let mut slots = 0u32;
    for (cpus, nodes) in counts.as_deref().and_then(parse_counts).unwrap_or_default() {
        slots = slots.saturating_add((cpus / per_rank).saturating_mul(nodes));
    }
    slots
}

/// What slurmctld says of a job.
#[derive(Debug, PartialEq)]
pub struct Allocation {
    /// The options that make a further srun use this job.
    pub srun_options: Vec<String>,
    pub hosts: Vec<HostSlots>,
}

impl Allocation {
    /// Asks slurmctld.
    pub fn look_up(job: u32) -> Result<Self> {
        let output = slurm_command(srun_path().with_file_name("scontrol"))
            .args(["--details", "show", "job", &job.to_string()])
            .stderr(Stdio::inherit())
            .output()
            .map_err(failed("cannot run scontrol"))?;
        let per_rank = cpus_per_rank(|name| std::env::var(name).ok());
        Self::parse(&String::from_utf8_lossy(&output.stdout), job, per_rank)
    }

    /// Reads the first job in the output of `scontrol --details show job`.
    fn parse(details: &str, job: u32, cpus_per_rank: u32) -> Result<Self> {
        let mut lines = details.lines();
        let heading = lines.next().unwrap_or_default();
        let srun_options = match (field(heading, "HetJobId="), field(heading, "HetJobOffset=")) {
            (Some(leader), Some(group)) => {
                vec![format!("--jobid={leader}"), format!("--het-group={group}")]
            }
            _ => vec![format!("--jobid={job}")],
        };
        let mut hosts = Vec::new();
        for line in lines.take_while(|line| !line.starts_with("JobId=")) {
            if let (Some(names), Some(cpus)) = (field(line, "Nodes="), field(line, "CPU_IDs=")) {
                let slots = count_ids(cpus) / cpus_per_rank;
                let names = HostList::parse(names)?;
                hosts.extend(names.iter().map(|name| HostSlots::capped(name, slots)));
            }
        }
        if hosts.is_empty() {
            return Err(ErrorKind::System.because("scontrol did not list the allocation's CPUs"));
        }
        Ok(Self {
            srun_options,
            hosts,
        })
    }
}

/// The rest of the word that starts with `key`.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key))
}

/// How many numbers a list such as `0-3,8` holds.
fn count_ids(list: &str) -> u32 {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    list.split(',').filter_map(count).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_universe_is_the_allocations_slots() {
        let variable = |name: &str| match name {
            "SLURM_JOB_CPUS_PER_NODE" => Some("8(x3),5".into()),
            "SLURM_CPUS_PER_TASK" => Some("2".into()),
            _ => None,
        };
        assert_eq!(universe(0, variable), 14);
        assert_eq!(universe(0, |_| None), 0);
    }

    #[test]
    fn the_slots_are_those_of_the_first_job() {
        let details = "JobId=7 JobName=x\n   NumNodes=3\n     Nodes=n1 CPU_IDs=0-2,4 Mem=0\n     \
                       Nodes=n[2-3] CPU_IDs=0-1 Mem=0\n\nJobId=8\n     Nodes=n4 CPU_IDs=0-9 Mem=0\n";
        let allocation = Allocation::parse(details, 7, 2).unwrap();
        assert_eq!(allocation.srun_options, ["--jobid=7"]);
        let expected = [("n1", 2), ("n2", 1), ("n3", 1)];
        assert_eq!(
            allocation.hosts,
            expected.map(|(name, slots)| HostSlots::capped(name, slots))
        );
    }

    #[test]
    fn a_component_is_named_by_its_leader_and_group() {
        let details = "JobId=9 HetJobId=8 HetJobOffset=1 JobName=x\n Nodes=n1 CPU_IDs=0\n";
        let allocation = Allocation::parse(details, 9, 1).unwrap();
        assert_eq!(allocation.srun_options, ["--jobid=8", "--het-group=1"]);
    }
}
