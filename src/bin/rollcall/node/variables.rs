//! The variables that ranks inherit, and the defaults that the launcher adds to them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use rollcall::RankEnvironment;
use rollcall::launch::agent::NodeSpec;
use rollcall::launch::environment::EditableEnvironment;

use super::binding::cpus;
use super::executable::c_string;

/// Lists the defaults that a rank was given, as quoted words `NAME=value`. They suit this job, and may not suit one
/// that the rank launches.
const GIVEN_DEFAULTS: &CStr = c"ROLLCALL_RUN_DEFAULTS";

/// The starts of Slurm's variables that describe one machine, and would be wrong on another.
const SLURM_MACHINE: [&str; 8] = [
    "SLURMD_",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_STEP_GRES",
    "SLURM_TOPOLOGY_",
];
/// Those that may differ between machines, and that the launcher's value describes if the agent has none.
const SLURM_PER_MACHINE: [&str; 2] = ["SLURM_CONF", "SLURM_MEM_PER_"];

/// Variables by name.
pub type Inherited = BTreeMap<OsString, OsString>;

/// This process's environment, and over it the launcher's.
pub fn inherited(spec: &NodeSpec) -> Inherited {
    let mut variables: Inherited = std::env::vars_os().collect();
    if spec.replaces_slurm_variables {
        replace_slurm_variables(&mut variables, &spec.inherited);
    } else {
        variables.extend(spec.inherited.iter().cloned());
    }
    variables
}

/// The agent runs in a step of one task on one node, and Intel MPI, for one, would take that for the job.
fn replace_slurm_variables(agent: &mut Inherited, launcher: &[(OsString, OsString)]) {
    agent.retain(|name, _| {
        !is_slurm_variable(name)
            || starts_with_any(name, &SLURM_MACHINE)
            || starts_with_any(name, &SLURM_PER_MACHINE)
    });
    for (name, value) in launcher {
        let is_known_here = starts_with_any(name, &SLURM_PER_MACHINE) && agent.contains_key(name);
        if !is_known_here && !starts_with_any(name, &SLURM_MACHINE) {
            agent.insert(name.clone(), value.clone());
        }
    }
}

/// Whether Slurm sets or reads it.
pub fn is_slurm_variable(name: &OsStr) -> bool {
    starts_with_any(name, &["SLURM_", "SLURMD_", "SRUN_"])
}

fn starts_with_any(name: &OsStr, starts: &[&str]) -> bool {
    starts
        .iter()
        .any(|start| name.as_bytes().starts_with(start.as_bytes()))
}

/// Adds the launcher's defaults to the library's, over which they win.
pub fn add_defaults(rank: &mut RankEnvironment, spec: &NodeSpec) -> Result<()> {
    // Open MPI 4 names its files in /dev/shm by host name and local rank, which simulated nodes have in common.
    const SHARED_MEMORY_DIRECTORIES: [&CStr; 3] = [
        c"OMPI_MCA_btl_vader_backing_directory",
        c"OMPI_MCA_osc_sm_backing_directory",
        c"OMPI_MCA_osc_rdma_backing_directory",
    ];
    let mut defaults = Vec::new();
    for (name, value) in &spec.options.defaults {
        defaults.push((c_string(name)?, c_string(value)?));
    }
    if spec.ranks_on_machine > cpus() {
        // A rank that spins would hold the core that the rank it waits for needs.
        defaults.push((c"OMPI_MCA_mpi_yield_when_idle".into(), c"1".into()));
    }
    let mut variables = rank.variables.iter();
    if spec.options.simulated
        && let Some((_, directory)) = variables.find(|(name, _)| **name == *c"PMIX_SERVER_TMPDIR")
    {
        defaults.extend(SHARED_MEMORY_DIRECTORIES.map(|name| (name.into(), directory.clone())));
    }
    rank.defaults
        .retain(|(name, _)| defaults.iter().all(|(ours, _)| ours != name));
    rank.defaults.extend(defaults);
    Ok(())
}

/// Lists in a rank's `environment` the defaults that took effect.
pub fn record_defaults(
    environment: &mut Vec<CString>,
    inherited: &Vec<CString>,
    requested: &[(CString, CString)],
    rank: &RankEnvironment,
) -> rollcall::Result<()> {
    let mut given = Vec::new();
    for (name, value) in &rank.defaults {
        if !inherited.contains(name) && requested.iter().all(|(known, _)| known != name) {
            given.push([name.to_bytes(), b"=", value.to_bytes()].concat());
        }
    }
    // Neither step can fail, since C strings hold no zero byte.
    let list = shlex::bytes::try_join(given.iter().map(Vec::as_slice)).unwrap_or_default();
    environment.set(GIVEN_DEFAULTS, &CString::new(list).unwrap_or_default())
}

/// Removes from this process's environment the defaults that an outer `rollcall run` gave it, unless they have been
/// changed since.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn forget_outer_defaults() {
    let Some(list) = std::env::var_os(OsStr::from_bytes(GIVEN_DEFAULTS.to_bytes())) else {
        return;
    };
    let given = shlex::bytes::split(list.as_bytes()).unwrap_or_default();
    for (name, value) in std::env::vars_os() {
        let assignment = [name.as_bytes(), b"=", value.as_bytes()].concat();
        if given.contains(&assignment) && !name.as_bytes().contains(&b'=') {
            // SAFETY: the caller promises that no other thread reads the environment.
            unsafe { std::env::remove_var(name) };
        }
    }
}
