//! The configuration of a step: the shared settings, and what holds only inside Slurm's programs.

use std::fs::File;
use std::sync::Arc;

use rollcall::launch::mpi_conf::{Site, SlurmConf, configure_step};
use rollcall::{Config, Result};

use crate::api::{Slurm, SlurmProgram, StepLog};

/// Reads `mpi.conf`.
pub fn read_site(slurm: &Slurm) -> Result<Site> {
    let Some(path) = slurm.mpi_conf() else {
        return Ok(Site::default());
    };
    // Where only the daemons may read the file, srun does without, as on a configless cluster.
    if slurm.program == SlurmProgram::Srun && File::open(&path).is_err() {
        return Ok(Site::default());
    }
    Site::read(&path)
}

/// Fails if `mpi.conf` is bad.
pub fn check_site(slurm: &Slurm) -> Result<()> {
    read_site(slurm)?.configure(&mut Config::new(), |_| None)
}

/// The settings of a hub or a node. `job` looks up the user's variables, and `log` is where a daemon
/// writes what the site asked it to log.
pub fn for_step(
    slurm: &Slurm,
    slurm_conf: &SlurmConf,
    site: &Site,
    job: impl Fn(&str) -> Option<String>,
    log: Arc<StepLog>,
) -> Result<Config> {
    let job_wants_log = job("ROLLCALL_LOG").is_some_and(|filter| !filter.trim().is_empty());
    let mut config = Config::new();
    configure_step(&mut config, slurm_conf, site, job)?;
    config.rely_on_scheduler();
    // A thread of ours always waits for events, so the library needs none of its own.
    config.set("thread", "no")?;
    // The default is standard error, which in slurmstepd is that of the step.
    if slurm.program != SlurmProgram::Srun && !job_wants_log {
        config.set_log(move |_, line| log.write(line));
    }
    Ok(config)
}
