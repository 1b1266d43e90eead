//! From the command line, or a spawn request, to the spec of each node. Nothing here starts anything.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rollcall::launch::agent::{Input, NodeOptions, NodeSpec, ProgramSpec, Tags, Variables};
use rollcall::launch::environment::spawn_variables;
use rollcall::launch::supervisor::NodeStart;
use rollcall::{CommandLine, Config, Layout, OnFailure, Rank, Spawn};

use super::command_line::split_assignment;
use super::hosts::JobHosts;
use super::options::{JobOptions, ProgramOptions};
use super::remote::LaunchAgent;

/// A namespace that the hub knows of.
pub struct NamespaceSpec {
    pub contact: String,
    pub layout: Layout,
    /// With no ranks yet.
    pub programs: Vec<ProgramSpec>,
}

/// What holds for the whole job, spawns included.
pub struct Plan {
    /// The settings as the user chose them.
    pub config: Config,
    pub launch_agent: LaunchAgent,
    pub time_limit: Option<Duration>,
    pub directory: PathBuf,
    /// Whether we chose to listen only on loopback, because every host so far is this machine.
    pub is_loopback_only: bool,
    /// What flags set for every rank.
    variables: Variables,
    options: NodeOptions,
    /// Each host's place in the Slurm allocation, if we are in one.
    slurm_node_ids: HashMap<String, usize>,
}

impl Plan {
    pub fn new(job: &JobOptions, hosts: &JobHosts) -> Result<Self> {
        let variables = job_variables(job)?;
        let config = configure(job, &variables)?;
        let mut settings = Vec::new();
        for (setting, value, origin) in config.describe() {
            if origin.is_some() {
                settings.push((setting.name.into(), value.into()));
            }
        }
        let terminal = std::io::stdout().is_terminal();
        let options = NodeOptions {
            settings,
            defaults: default_variables(job, &variables, terminal),
            simulated: job.simulate_nodes.is_some(),
            binding: job.bind_to,
            tags: tags(job),
            terminal,
            prompts: terminal || hosts.layout.size() == 1,
        };
        let allocated = hosts.allocation.iter().flatten().enumerate();
        Ok(Self {
            is_loopback_only: hosts.are_all_local && config.settings().interfaces.is_any(),
            config,
            launch_agent: LaunchAgent::choose(
                job.launch_agent.as_deref(),
                hosts.allocation.is_some(),
            )?,
            time_limit: job.timeout.filter(|limit| !limit.is_zero()),
            directory: std::env::current_dir().context("cannot find the working directory")?,
            variables,
            options,
            slurm_node_ids: allocated
                .map(|(id, host)| (host.name.clone(), id))
                .collect(),
        })
    }

    pub fn hub_config(&self) -> Result<Config> {
        let mut config = self.config.clone();
        if self.is_loopback_only {
            config.set("interfaces", "lo")?;
        }
        Ok(config)
    }

    /// The programs of the command line.
    pub fn launched_programs(&self, programs: &[ProgramOptions]) -> Result<Vec<ProgramSpec>> {
        let mut specs = Vec::new();
        for program in programs {
            let variables = pairs(&program.env, "")?;
            specs.push(self.program(&program.command, variables, program.wdir.as_deref()));
        }
        Ok(specs)
    }

    pub fn spawned_programs(&self, request: &Spawn) -> Vec<ProgramSpec> {
        let mut specs = Vec::new();
        for program in &request.programs {
            let variables = spawn_variables(program, |name| lookup(&self.variables, name));
            let directory = program.directory.as_ref().map(Path::new);
            specs.push(self.program(&program.command, variables, directory));
        }
        specs
    }

    fn program(&self, words: &[OsString], own: Variables, directory: Option<&Path>) -> ProgramSpec {
        let directory = match directory {
            Some(directory) => self.directory.join(directory),
            None => self.directory.clone(),
        };
        ProgramSpec {
            command_line: CommandLine {
                words: words.into(),
                directory: directory.into(),
            },
            variables: [self.variables.clone(), own].concat(),
            ranks: Vec::new(),
        }
    }

    pub fn node_spec(&self, start: &NodeStart, namespace: &NamespaceSpec) -> NodeSpec {
        let mut programs = Vec::new();
        for (program, its_ranks) in namespace.programs.iter().zip(namespace.layout.programs()) {
            let position = |rank| start.ranks.partition_point(|other| other.0 < rank);
            let ranks = &start.ranks[position(its_ranks.start)..position(its_ranks.end)];
            programs.push(ProgramSpec {
                command_line: program.command_line.clone(),
                variables: if ranks.is_empty() {
                    Vec::new()
                } else {
                    program.variables.clone()
                },
                ranks: ranks.into(),
            });
        }
        let input = if start.spawn.is_some() || start.ranks[0] != Rank(0) {
            Input::Nothing
        } else if start.is_local && !std::io::stdin().is_terminal() {
            Input::Shared
        } else {
            // A rank leads its own process group, so a terminal would stop it for reading.
            Input::Forwarded
        };
        let mut spec = NodeSpec {
            contact: namespace.contact.clone(),
            namespace: start.namespace,
            index: start.index,
            programs,
            ranks_before: start.ranks_before,
            ranks_on_machine: start.ranks_on_machine,
            inherited: Vec::new(),
            replaces_slurm_variables: false,
            input,
            options: self.options.clone(),
        };
        if !start.is_local {
            spec.inherited = self.launch_agent.variables_to_send();
            if let Some(id) = self.slurm_node_ids.get(&start.host) {
                spec.replaces_slurm_variables = true;
                spec.inherited
                    .push(("SLURM_NODEID".into(), id.to_string().into()));
            }
        }
        spec
    }
}

/// The variables that flags set for every rank.
fn job_variables(job: &JobOptions) -> Result<Variables> {
    let mut variables = Vec::new();
    for word in &job.export {
        let (name, value) = split_assignment(word);
        // Scripts export whatever might matter, so a variable that is not set is no error.
        if let Some(value) = value.map(OsString::from).or_else(|| std::env::var_os(name)) {
            variables.extend(pairs(&[name.into(), value], "")?);
        }
    }
    variables.extend(pairs(&job.genv, "")?);
    variables.extend(pairs(&job.mca, "OMPI_MCA_")?);
    for (setting, value) in &job.settings.0 {
        variables.push((setting.variable().into(), value.into()));
    }
    Ok(variables)
}

/// Reads names and values that alternate.
fn pairs(words: &[OsString], prefix: &str) -> Result<Variables> {
    let mut variables = Vec::new();
    for [name, value] in words.as_chunks().0 {
        ensure!(!name.is_empty(), "a variable needs a name");
        let name = [OsStr::new(prefix), name].join(OsStr::new(""));
        variables.push((name, value.clone()));
    }
    Ok(variables)
}

/// A variable as the ranks will see it.
fn lookup(variables: &Variables, name: &str) -> Option<OsString> {
    match variables.iter().rfind(|(known, _)| known == name) {
        Some((_, value)) => Some(value.clone()),
        None => std::env::var_os(name),
    }
}

/// What ranks get unless the user has set it.
fn default_variables(job: &JobOptions, variables: &Variables, terminal: bool) -> Variables {
    let is_set = |name| lookup(variables, name).is_some();
    let mut defaults = Vec::new();
    if !terminal {
        // Into a pipe, programs hold their output back, and a crash loses it. mpirun gives them a terminal, which is
        // many times slower. Buffering by lines would not do: once a program has printed before `MPI_Init`, glibc
        // keeps that text, and the lines of later `puts` calls.
        defaults.push(("OMPI_MCA_ess_base_stream_buffering", "0"));
        defaults.push(("OMPI_MCA_ompi_stream_buffering", "0"));
        defaults.push(("PYTHONUNBUFFERED", "1"));
    }
    if job.simulate_nodes.is_some() && !is_set("OMPI_MCA_btl_tcp_if_exclude") {
        // Open MPI avoids loopback between what it takes for two machines.
        defaults.push(("OMPI_MCA_btl_tcp_if_include", "lo"));
    }
    if job.simulate_nodes.is_some_and(|nodes| nodes > 1) {
        // MPICH over libfabric finds the node of another namespace's rank by its real host name. Parents and children
        // then disagree on who shares a node, and hang once they merge. This variable makes it use no host names. It
        // also splits a namespace in two, but only one that lies on a single node.
        defaults.push(("MPIR_CVAR_ODD_EVEN_CLIQUES", "1"));
    }
    if is_set("SLURM_NODELIST") {
        // Open MPI 4 takes any process of an allocation that srun did not start for a job of one.
        defaults.push(("OMPI_MCA_schizo", "^orte,slurm"));
    }
    defaults
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn configure(job: &JobOptions, variables: &Variables) -> Result<Config> {
    let mut config = Config::new();
    // Flags go first so that a bad value is blamed on the flag, and not on the variable that it sets.
    job.settings.apply(&mut config)?;
    // The hub and each node have a thread of ours that does nothing but wait on them.
    config.set("thread", "no")?;
    config.read_variables(|name| lookup(variables, name)?.into_string().ok(), true)?;
    let is_default = config
        .describe()
        .any(|(setting, _, origin)| setting.name == "kill_on_bad_exit" && origin.is_none());
    if is_default && config.settings().on_failure == OnFailure::Abort {
        config.set("kill_on_bad_exit", "yes")?;
    }
    Ok(config)
}

fn tags(job: &JobOptions) -> Tags {
    if job.tag_output {
        Tags::OpenMpi
    } else if job.prepend_rank {
        Tags::Hydra
    } else {
        Tags::None
    }
}
