//! The flags of `rollcall run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint, value_parser};
use rollcall::limits;

use super::placement::Mapping;
use crate::crew::Binding;
use crate::settings::SettingFlags;

/// Both kinds of flag, for the help, the man page and completions.
#[derive(Args)]
pub struct Usage {
    #[command(flatten, next_help_heading = "For each program")]
    _program: ProgramOptions,
    #[command(flatten, next_help_heading = "For the whole job")]
    _job: JobOptions,
}

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(limits::RANKS))
}

#[derive(Args)]
pub struct ProgramOptions {
    /// The number of ranks. One for each slot, by default.
    #[arg(short = 'n', long = "np", short_alias = 'c', value_name = "RANKS", value_parser = count())]
    pub ranks: Option<u32>,
    /// Hosts and their slots, such as n1:4,n[2-5]:8.
    #[arg(
        short = 'H',
        long = "host",
        visible_alias = "hosts",
        value_name = "LIST"
    )]
    pub hosts: Vec<String>,
    /// A file of hosts, with lines such as `n1 slots=4` or `n1:4`.
    #[arg(short = 'f', long, visible_alias = "machinefile", value_name = "FILE")]
    pub hostfile: Option<PathBuf>,
    /// The working directory.
    #[arg(long, alias = "wd", value_name = "DIRECTORY", value_hint = ValueHint::DirPath)]
    pub wdir: Option<PathBuf>,
    /// Set a variable for this program.
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub env: Vec<OsString>,
    /// The program and its arguments.
    #[arg(required = true, value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct JobOptions {
    /// The number of ranks on each host.
    #[arg(short = 'N', long, visible_alias = "npernode", value_name = "RANKS", value_parser = count())]
    pub ppn: Option<u32>,
    /// How ranks are dealt to hosts: slot (the default), node or ppr:N:node.
    #[arg(long, value_name = "POLICY", conflicts_with = "ppn")]
    pub map_by: Option<Mapping>,
    /// Confine each rank to one of these, in turn.
    #[arg(long, value_name = "PLACE", default_value = "none", ignore_case = true)]
    pub bind_to: Binding,
    /// Allow more ranks than a Slurm allocation has CPUs, and spawns beyond 16 ranks for each slot.
    #[arg(long)]
    pub oversubscribe: bool,
    /// Spread the ranks over this many nodes on this machine, with real links between them.
    #[arg(long, value_name = "NODES", value_parser = value_parser!(u32).range(1..=4096))]
    pub simulate_nodes: Option<u32>,
    /// Reach other hosts with `COMMAND HOST SHELL-COMMAND`, in place of ssh or srun.
    #[arg(
        long,
        value_name = "COMMAND",
        env = "ROLLCALL_LAUNCH_AGENT",
        hide_env_values = true
    )]
    pub launch_agent: Option<String>,
    /// Set a variable for all ranks. With no value, pass it on as it is.
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]")]
    pub export: Vec<OsString>,
    /// Set a variable for all ranks.
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub genv: Vec<OsString>,
    /// Set a parameter of Open MPI.
    #[arg(long, alias = "gmca", num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub mca: Vec<OsString>,
    /// Start each line of output as Open MPI does: `[1,RANK]<stdout>:`.
    #[arg(long)]
    pub tag_output: bool,
    /// Start each line of output as Hydra does: `[RANK] `.
    #[arg(short = 'l', long, conflicts_with = "tag_output")]
    pub prepend_rank: bool,
    /// End the job after this long, with status 110. 0 means never.
    #[arg(long, value_name = "SECONDS", env = "MPIEXEC_TIMEOUT", hide_env_values = true, value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Print where each rank would run, and start nothing.
    #[arg(long)]
    pub dry_run: bool,
    /// Accepted for Open MPI's sake: root needs no flag.
    #[arg(long = "allow-run-as-root")]
    _allow_run_as_root: bool,
    #[command(flatten)]
    pub settings: SettingFlags,
}

/// Reads a time that can be added to the clock.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (0.0..=1e9).contains(number));
    number
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds")
}
