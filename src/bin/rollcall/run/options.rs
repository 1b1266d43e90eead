//! The flags of `rollcall run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueHint, value_parser};
use rollcall::launch::agent::Binding;
use rollcall::support::{limits, seconds};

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

fn binding() -> impl TypedValueParser<Value = Binding> {
    let names = ["none", "hwthread", "core", "socket", "numa"].map(PossibleValue::new);
    let alias = PossibleValue::new("package").hide(true);
    PossibleValuesParser::new(names.into_iter().chain([alias])).map(|name| {
        match name.to_ascii_lowercase().as_str() {
            "hwthread" => Binding::Hwthread,
            "core" => Binding::Core,
            "socket" | "package" => Binding::Socket,
            "numa" => Binding::Numa,
            _ => Binding::None,
        }
    })
}

#[derive(Args)]
pub struct ProgramOptions {
    /// The number of ranks. By default there is one for each slot, and this machine has a slot for each CPU.
    #[arg(short = 'n', long = "np", short_alias = 'c', value_name = "RANKS", value_parser = count())]
    pub ranks: Option<u32>,
    /// The hosts to run on, each with its slots (the ranks that it has space for), such as n1:4,n[2-5]:8.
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
    /// The directory in which the program starts.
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
    /// How ranks are placed: slot (the default) fills each host in turn, node deals one rank to each host in turn,
    /// and ppr:N:node puts N on each.
    #[arg(long, value_name = "POLICY", conflicts_with = "ppn")]
    pub map_by: Option<String>,
    /// Bind each rank to one hardware thread, core, socket or NUMA domain. The ranks of a host take them in turn.
    #[arg(long, value_name = "PLACE", default_value = "none", ignore_case = true, value_parser = binding())]
    pub bind_to: Binding,
    /// Allow more ranks than a Slurm allocation has CPUs, and spawns beyond 16 ranks for each slot.
    #[arg(long)]
    pub oversubscribe: bool,
    /// Run every rank on this machine, but make it look to them like this many machines.
    #[arg(long, value_name = "NODES", value_parser = value_parser!(u32).range(1..=4096))]
    pub simulate_nodes: Option<u32>,
    /// Reach other hosts with this command in place of ssh or srun. It is given a host, and a shell command to run there.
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
    /// Does nothing: root needs no flag. It is accepted for scripts that were written for Open MPI.
    #[arg(long = "allow-run-as-root")]
    _allow_run_as_root: bool,
    #[command(flatten)]
    pub settings: SettingFlags,
}
