//! The configuration of a step, from `slurm.conf`, `mpi.conf` and the job's variables.

use std::ffi::CStr;

use rollcall::launch::mpi_conf::Site;
use rollcall::{Config, Result};

use crate::host::{self, Host, Program};

/// Reads `mpi.conf`.
pub fn site(host: &Host) -> Result<Site> {
    // Where only the daemons may read the file, srun does without.
    let readable = |path: &std::path::PathBuf| {
        host.program != Program::Srun || std::fs::File::open(path).is_ok()
    };
    host.mpi_conf()
        .filter(readable)
        .map_or_else(|| Ok(Site::default()), |path| Site::read(&path))
}

/// The settings of the hub, or of the named node. `job` looks up the user's variables.
pub fn for_step(
    host: &Host,
    site: &Site,
    node: Option<&CStr>,
    job: impl Fn(&str) -> Option<String>,
) -> Result<Config> {
    let mut config = Config::new();
    if let Some(ports) = host.srun_ports() {
        config.set_from(
            "SrunPortRange",
            "ports",
            &format!("{}-{}", ports.start().max(&1024), ports.end()),
        )?;
    }
    if let Some(directory) = node.and_then(|node| host.tmp_fs(node)) {
        config.set_from("TmpFS", "tmpdir", &directory.to_string_lossy())?;
    }
    site.configure(&mut config, job)?;
    // A thread of ours always waits for events, so the library needs none of its own.
    config.set("thread", "no")?;
    if host.program != Program::Srun {
        // A daemon writes no file on a user's word.
        config.set("trace", "")?;
        config.set_log(|_, line| host::log_info(line));
    }
    Ok(config)
}
