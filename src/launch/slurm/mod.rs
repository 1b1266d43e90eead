//! Slurm's formats, read without Slurm's libraries.
//!
//! This file has what Slurm's variables say of an allocation, and which of them a further step must
//! not inherit.

pub mod command;
pub mod multi_prog;
pub mod ticket;

use std::ffi::OsStr;
use std::process::Command;

/// Reads counts for each node in Slurm's short form, where `4(x2),1` means 4, 4 and 1.
/// Returns each count with the number of nodes that have it.
pub fn parse_counts(text: &str) -> Option<Vec<(u32, u32)>> {
    let mut runs = Vec::new();
    for item in text.split(',') {
        let (count, nodes) = match item.split_once("(x") {
            Some((count, rest)) => (count, rest.strip_suffix(')')?),
            None => (item, "1"),
        };
        runs.push((count.parse().ok()?, nodes.parse().ok()?));
    }
    Some(runs)
}

/// Expands Slurm's short form to one count for each node. `None` unless the text covers exactly `nodes` nodes.
pub fn counts_per_node(text: &str, nodes: usize) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for (count, repeats) in parse_counts(text)? {
        if repeats as usize > nodes - counts.len() {
            return None;
        }
        counts.extend(std::iter::repeat_n(count, repeats as usize));
    }
    (counts.len() == nodes).then_some(counts)
}

/// A step that we start with srun, in an allocation that the user's variables describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FurtherStep {
    /// The ranks of an `MPI_Comm_spawn`.
    Spawn,
    /// The agent of `rollcall run` on one node. Its standard input and output carry our own messages.
    Agent,
}

// srun takes about 90 variables as options. The lists below come from its table and its `getenv`
// calls in 22.05 and 26.05. A name that ends in `*` is a prefix.
//
// A further step inherits the rest. Those either name the job (JOB_ID, CONF, CLUSTERS), count only
// when srun makes an allocation (ACCOUNT, PARTITION, QOS, DEPENDENCY, SIGNAL, CORE_SPEC and the
// like), or are the user's policy for every step (TIMELIMIT, KILL_BAD_EXIT, NO_KILL, OVERCOMMIT,
// OOM_KILL_STEP, NETWORK, RESV_PORTS, CPU_FREQ_REQ, GPU_FREQ, PROFILE, ACCTG_FREQ, UNBUFFEREDIO).

/// The size and placement of another step. Ours has its own.
const PLACEMENT: &[&str] = &[
    "SLURM_ARBITRARY_NODELIST",
    "SLURM_CONSTRAINT",
    "SLURM_DISTRIBUTION",
    "SLURM_DIST_PLANESIZE",
    "SLURM_HET_SIZE",
    "SLURM_HOSTFILE",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_NPROCS",
    "SLURM_NTASKS*",
    "SLURM_PACK_SIZE",
    "SLURM_STEP*",
];

/// Shares of a node, and bindings. Without them a step gets all that the job has on its nodes.
/// With them srun ignores `--whole`, or asks one node for the GPUs of the whole job.
const RESOURCES: &[&str] = &[
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND*",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_*",
    "SLURM_GPU_BIND",
    "SLURM_GRES*",
    "SLURM_HINT",
    "SLURM_MEM_BIND*",
    "SLURM_MEM_PER_*",
    "SLURM_NCORES_PER_SOCKET",
    "SLURM_NSOCKETS_PER_NODE",
    "SLURM_THREADS_PER_CORE",
    "SLURM_TRES_*",
    "SRUN_CPUS_PER_TASK",
];

/// Files and terminals. A second step would truncate the files of the first.
const REDIRECTION: &[&str] = &[
    "SLURM_OPEN_MODE",
    "SLURM_PTY*",
    "SLURM_STDERRMODE",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SRUN_ERROR",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
];

/// How the user's own command is started. Ours is a shell, which `--bcast` would copy over the
/// user's program. srun refuses `SLURM_DEBUG` together with `--quiet`.
const COMMAND: &[&str] = &[
    "SLURM_BCAST*",
    "SLURM_COMPRESS",
    "SLURM_DEBUG",
    "SLURM_EPILOG",
    "SLURM_EXPORT_ENV",
    "SLURM_EXTERNAL_LAUNCHER",
    "SLURM_PROLOG",
    "SLURM_REMOTE_CWD",
    "SLURM_SEND_LIBS",
    "SLURM_SRUN_MULTI",
    "SLURM_WAIT",
    "SLURM_WORKING_DIR",
    "SRUN_EXPORT_ENV",
];

/// What the user wants for each rank. Spawned ranks keep it, but an agent is no rank, and a label
/// or a prolog's output would corrupt its messages.
const FOR_RANKS: &[&str] = &[
    "SLURM_LABELIO",
    "SLURM_MPI_TYPE",
    "SLURM_TASK_EPILOG",
    "SLURM_TASK_PROLOG",
    "SRUN_CONTAINER*",
    "SRUN_RUNTIME",
];

impl FurtherStep {
    /// Whether the srun of this step may see the variable.
    pub fn inherits(self, name: &OsStr) -> bool {
        let Some(name) = name.to_str() else {
            return true;
        };
        // srun also reads each variable with the number of a heterogeneous job's component appended.
        let component = name.find("_HET_GROUP_").or(name.find("_PACK_GROUP_"));
        let name = &name[..component.unwrap_or(name.len())];
        let is_in = |list: &[&str]| {
            list.iter().any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == *pattern,
            })
        };
        if self == Self::Agent && is_in(FOR_RANKS) {
            return false;
        }
        !(is_in(PLACEMENT) || is_in(RESOURCES) || is_in(REDIRECTION) || is_in(COMMAND))
    }

    /// Withholds from `srun` the variables of this process that the step must not inherit.
    /// Its tasks do not get them either, so whoever starts ranks there passes on those that ranks read.
    pub fn remove_variables(self, srun: &mut Command) {
        for (name, _) in std::env::vars_os() {
            if !self.inherits(&name) {
                srun.env_remove(name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_must_cover_the_nodes() {
        assert_eq!(parse_counts("4(x2),1"), Some(vec![(4, 2), (1, 1)]));
        assert_eq!(counts_per_node("4(x2),1", 3), Some(vec![4, 4, 1]));
        for text in ["4(x2)", "4(x4)", "4(x4000000000)", "4(x3", "", "1,,1"] {
            assert_eq!(counts_per_node(text, 3), None, "{text}");
        }
    }

    #[test]
    fn a_further_step_inherits_the_job_and_not_the_first_step() {
        let inherited = |name: &str| {
            [FurtherStep::Spawn, FurtherStep::Agent].map(|step| step.inherits(name.as_ref()))
        };
        for name in [
            "SLURM_STDOUTMODE",
            "SRUN_OUTPUT",
            "SLURM_GPUS",
            "SLURM_NTASKS_PER_NODE",
            "SLURM_CPUS_PER_TASK_HET_GROUP_1",
            "SLURM_WAIT",
        ] {
            assert_eq!(inherited(name), [false, false], "{name}");
        }
        for name in ["SLURM_JOB_ID", "SLURM_CONF", "SLURM_WAIT4SWITCH", "PATH"] {
            assert_eq!(inherited(name), [true, true], "{name}");
        }
        assert_eq!(inherited("SLURM_LABELIO"), [true, false]);
    }
}
