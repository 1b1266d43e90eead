//! The room in the allocation for spawned ranks.
//!
//! A step usually holds all CPUs of its nodes, so spawned steps must overlap it, and then Slurm counts
//! nothing. We count instead: each rank takes as many CPUs as a rank of the first step does.

use std::collections::HashMap;

use rollcall::util::text::one_line;
use rollcall::{ErrorKind, HostList, Layout, Program, Result};

fn cpus_per_rank(variable: impl Fn(&str) -> Option<String>) -> u32 {
    variable("SLURM_CPUS_PER_TASK")
        .and_then(|count| count.parse().ok())
        .unwrap_or(1)
        .max(1)
}

/// How many ranks fit in the allocation, by srun's variables; 0 if they do not say.
pub fn universe(het_group: u32, variable: impl Fn(&str) -> Option<String>) -> u32 {
    let names = [
        format!("_HET_GROUP_{het_group}"),
        format!("_PACK_GROUP_{het_group}"),
        String::new(),
    ]
    .map(|group| format!("SLURM_JOB_CPUS_PER_NODE{group}"));
    let counts = names
        .iter()
        .find_map(|name| variable(name))
        .unwrap_or_default();
    let per_rank = cpus_per_rank(variable);
    let slots = |group: &str| {
        let (cpus, nodes) = group
            .trim_end_matches(')')
            .split_once("(x")
            .unwrap_or((group, "1"));
        (cpus.parse::<u32>().ok()? / per_rank).checked_mul(nodes.parse().ok()?)
    };
    counts
        .split(',')
        .filter_map(slots)
        .fold(0, u32::saturating_add)
}

/// The options that make srun use the first job in the output of `scontrol show job`.
pub fn job_options(details: &str, job: u32) -> Vec<String> {
    let words = || details.lines().next().unwrap_or_default().split(' ');
    let number = |key: &str| words().find_map(|word| word.strip_prefix(key)?.parse::<u32>().ok());
    match number("HetJobId=").zip(number("HetJobOffset=")) {
        Some((leader, group)) => vec![format!("--jobid={leader}"), format!("--het-group={group}")],
        None => vec![format!("--jobid={job}")],
    }
}

/// The free slots on each host.
#[derive(Clone, Debug)]
pub struct Room(Vec<(String, u32)>);

impl Room {
    /// Reads the first job in the output of `scontrol --details show job`, and takes off what runs already.
    pub fn new(details: &str, running: &Layout) -> Result<Self> {
        let per_rank = cpus_per_rank(|name| std::env::var(name).ok());
        let mut taken = HashMap::<String, u32>::new();
        for (host, ranks) in running.hosts().iter().zip(running.ranks_by_node()) {
            *taken.entry(host).or_default() += ranks.len() as u32;
        }
        let mut free = Vec::new();
        for line in details
            .lines()
            .skip(1)
            .take_while(|line| !line.starts_with("JobId="))
        {
            let Some((hosts, rest)) = line
                .trim()
                .strip_prefix("Nodes=")
                .and_then(|line| line.split_once(" CPU_IDs="))
            else {
                continue;
            };
            let count = |range: &str| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
            };
            let cpus: u32 = rest
                .split(' ')
                .next()
                .unwrap_or_default()
                .split(',')
                .filter_map(count)
                .sum();
            for host in HostList::parse(hosts)?.iter() {
                let slots =
                    (cpus / per_rank).saturating_sub(taken.get(&host).copied().unwrap_or(0));
                free.push((host, slots));
            }
        }
        match free.is_empty() {
            true => Err(ErrorKind::System.because("scontrol did not list the allocation's CPUs")),
            false => Ok(Self(free)),
        }
    }

    /// Takes a slot for each rank, or none at all. Gives the ranks' hosts.
    pub fn take(&mut self, programs: &[Program]) -> Result<Vec<String>> {
        let (mut rest, mut placement) = (self.0.clone(), Vec::new());
        for program in programs {
            let short = |name: &str| {
                name.split('.')
                    .next()
                    .unwrap_or_default()
                    .to_ascii_lowercase()
            };
            let allowed = |host: &str| {
                program.hosts.is_empty()
                    || program.hosts.iter().any(|name| short(name) == short(host))
            };
            let mut wanted = program.ranks;
            for (host, free) in rest.iter_mut().filter(|(host, _)| allowed(host)) {
                let count = wanted.min(*free);
                placement.extend(std::iter::repeat_n(host.clone(), count as usize));
                (wanted, *free) = (wanted - count, *free - count);
            }
            if wanted > 0 {
                let on = if program.hosts.is_empty() {
                    String::new()
                } else {
                    format!(" on {}", one_line(&program.hosts.join(",")))
                };
                return Err(ErrorKind::Exhausted.because(format!(
                    "the allocation has room for {} more ranks{on}, not {}; allocate more tasks than srun starts",
                    program.ranks - wanted,
                    program.ranks,
                )));
            }
        }
        self.0 = rest;
        Ok(placement)
    }

    /// Returns the slots that [`Self::take`] gave.
    pub fn give_back(&mut self, placement: &[String]) {
        for run in placement.chunk_by(|a, b| a == b) {
            self.0
                .iter_mut()
                .filter(|(host, _)| *host == run[0])
                .for_each(|(_, free)| *free += run.len() as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_universe_is_the_allocations_slots() {
        let variables = [
            ("SLURM_JOB_CPUS_PER_NODE", "8(x3),5"),
            ("SLURM_CPUS_PER_TASK", "2"),
        ];
        assert_eq!(
            universe(0, |name| variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())),
            14
        );
        assert_eq!(universe(0, |_| None), 0);
    }

    #[test]
    fn a_component_is_named_by_its_leader_and_group() {
        assert_eq!(
            job_options("JobId=9 HetJobId=8 HetJobOffset=1 JobName=x\n", 9),
            ["--jobid=8", "--het-group=1"]
        );
        assert_eq!(job_options("JobId=9 JobName=x\n", 9), ["--jobid=9"]);
    }

    #[test]
    fn ranks_go_where_slots_are_free() {
        let details = "JobId=7 JobName=x\n   NumNodes=3\n     Nodes=n1 CPU_IDs=0-1,4 Mem=0\n     Nodes=n[2-3] CPU_IDs=0 Mem=0\n\n\
                       JobId=8\n     Nodes=n4 CPU_IDs=0-9 Mem=0\n";
        let mut room = Room::new(
            details,
            &Layout::blocks(HostList::parse("n1").unwrap(), 2).unwrap(),
        )
        .unwrap();
        let program = |ranks, hosts: &[&str]| Program {
            ranks,
            hosts: hosts.iter().map(|host| host.to_string()).collect(),
            ..Program::default()
        };
        assert!(
            room.take(&[program(4, &[])])
                .unwrap_err()
                .message
                .contains("room for 3 more ranks, not 4")
        );
        assert!(
            room.take(&[program(2, &["n3"])])
                .unwrap_err()
                .message
                .contains("room for 1 more ranks on n3, not 2")
        );
        let placement = room
            .take(&[program(1, &["N3.example"]), program(2, &[])])
            .unwrap();
        assert_eq!(placement, ["n3", "n1", "n2"]);
        assert!(room.take(&[program(1, &[])]).is_err());
        room.give_back(&placement);
        assert_eq!(room.take(&[program(3, &[])]).unwrap(), ["n1", "n2", "n3"]);
    }
}
