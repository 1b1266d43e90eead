//! What Slurm's own commands say of Slurm and the plugin.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rollcall::Config;
use rollcall::launch::hosts;
use rollcall::launch::mpi_conf::{Site, SlurmConf, configure_step};
use rollcall::support::meaningful_lines;

use super::{Finding, Level};

const PLUGIN: &str = "mpi_pmix_rollcall.so";

/// An installation of Slurm's commands.
pub struct Slurm {
    /// The path of `slurm.conf`, whether it exists or not.
    configuration: PathBuf,
}

/// Runs a command for 5 seconds at most, since Slurm's retry for a minute when the controller is down.
/// Returns its output, or the last line of its complaint.
fn run_briefly(command: &[&str]) -> Result<String, String> {
    let output = Command::new("timeout")
        .args(["--signal=KILL", "5"])
        .args(command)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("cannot run timeout: {error}"))?;
    let bytes = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&bytes).trim().to_owned();
    if output.status.success() {
        return Ok(text);
    }
    match text.lines().last() {
        Some(reason) => Err(reason.into()),
        None => Err(format!("{} did not answer within 5 s", command[0])),
    }
}

impl Slurm {
    pub fn find() -> Option<Self> {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .find(|folder| folder.join("srun").is_file())?;
        Some(Self {
            configuration: SlurmConf::default_path(),
        })
    }

    /// Whether the site's settings apply to us, as they do not to a rank of `rollcall run`.
    pub fn governs(&self) -> bool {
        let is_set = |name| std::env::var_os(name).is_some();
        self.configuration.exists() && (is_set("SLURM_STEP_ID") || !is_set("PMIX_RANK"))
    }

    /// Reads the settings as the plugin does.
    pub fn configure(&self, config: &mut Config) -> rollcall::Result<()> {
        let variable = |name: &str| std::env::var(name).ok();
        let host = hosts::local_name();
        let host = hosts::short_name(&host);
        let node = variable("SLURMD_NODENAME").unwrap_or_else(|| host.into());
        // From the file, because every node of a job does this, and they should not all ask the controller.
        let slurm = SlurmConf::read(&self.configuration, &node, host);
        let site = Site::read(&self.configuration.with_file_name("mpi.conf"))?;
        configure_step(config, &slurm, &site, variable)
    }

    /// A site that does without the plugin is healthy, so only a plugin that is there or is asked for can fail.
    pub fn check(&self) -> Vec<Finding> {
        if !self.configuration.exists() && std::env::var_os("SLURM_CONF_SERVER").is_none() {
            let text = format!(
                "installed, but there is no {}",
                self.configuration.display()
            );
            return vec![
                Level::Warning
                    .about("slurm", text)
                    .remedy("set SLURM_CONF; rollcall run does not need Slurm"),
            ];
        }
        let failure = |reason, remedy| Level::Failure.about("slurm", reason).remedy(remedy);
        let version = match run_briefly(&["srun", "--version"]) {
            Ok(version) => Level::Ok.about("slurm", version),
            Err(reason) => return vec![failure(reason, "correct slurm.conf")],
        };
        match run_briefly(&["scontrol", "show", "config"]) {
            Ok(configuration) => vec![version, check_plugin(&configuration)],
            Err(reason) => {
                vec![
                    version,
                    failure(
                        reason,
                        "start slurmctld and munged, and let this machine reach them",
                    ),
                ]
            }
        }
    }
}

/// A value in the output of `scontrol show config`.
fn value<'a>(configuration: &'a str, key: &str) -> Option<&'a str> {
    let pairs = meaningful_lines(configuration).filter_map(|(_, line)| line.split_once('='));
    pairs
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim())
        .last()
}

fn check_plugin(configuration: &str) -> Finding {
    let [folders, default] =
        ["PluginDir", "MpiDefault"].map(|key| value(configuration, key).unwrap_or_default());
    let Some(file) = folders
        .split(':')
        .map(|folder| Path::new(folder).join(PLUGIN))
        .find(|file| file.exists())
    else {
        let level = if default == "pmix_rollcall" {
            Level::Failure
        } else {
            Level::Warning
        };
        return level
            .about(
                "plugin",
                format!("{PLUGIN} is not in PluginDir ({folders})"),
            )
            .remedy(
                "install it there on every node, or add its directory to PluginDir in slurm.conf",
            );
    };
    // To list a plugin, srun loads it and checks its version.
    let listed = run_briefly(&["srun", "--mpi=list"]).unwrap_or_else(|reason| reason);
    if listed
        .split([' ', '\t', '\n', ','])
        .any(|word| word == "pmix_rollcall")
    {
        return Level::Ok.about(
            "plugin",
            format!("{} loads; MpiDefault is {default}", file.display()),
        );
    }
    let complaint = listed
        .lines()
        .find(|line| line.contains("rollcall"))
        .unwrap_or("srun --mpi=list leaves it out");
    Level::Failure
        .about(
            "plugin",
            format!("{} does not load: {complaint}", file.display()),
        )
        .remedy("install a build of rollcall for this machine that supports this release of Slurm")
}
