//! From the command line, or a spawn request, to the order for each node. Nothing here starts anything.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rollcall::OnFailure;
use rollcall::{Config, Layout, Spawn};

use super::habits::split_assignment;
use super::hosts::{self, Entry, ThisMachine};
use super::options::{JobOptions, ProgramOptions};
use super::placement::{Load, Mapping};
use super::remote::Reach;
use crate::crew::{self, Input, Order, Program, Style, Tags, Task, Variables};

/// Ranks for each slot, beyond which a spawn is more likely a runaway than a wish.
const SPAWN_CROWDING: u32 = 16;

/// A namespace that has its hosts.
pub struct Placed {
    pub layout: Layout,
    pub tasks: Vec<Task>,
}

/// What holds for the whole job, spawns included.
pub struct Plan {
    pub config: Config,
    pub reach: Reach,
    pub load: Load,
    /// Every host that the job may use.
    pool: Vec<Entry>,
    /// The name under which this machine is among them. With simulated nodes, all of them are this machine.
    here: Option<String>,
    machine: ThisMachine,
    simulated: bool,
    oversubscribe: bool,
    mapping: Mapping,
    variables: Variables,
    directory: PathBuf,
    style: Style,
}

impl Plan {
    /// Also places the first namespace.
    pub fn new(job: &JobOptions, programs: &[ProgramOptions]) -> Result<(Self, Placed)> {
        let simulated = job.simulate_nodes.is_some();
        let mut allocation = if simulated {
            None
        } else {
            hosts::allocation()?
        };
        allocation
            .iter_mut()
            .flatten()
            .filter(|_| job.oversubscribe)
            .for_each(|entry| entry.most = None);
        let machine = ThisMachine {
            name: crate::host_name(),
        };
        // Ranks must run under slurmd to be confined and accounted for, even on the machine that we are on.
        let here = if allocation.is_some() {
            std::env::var("SLURMD_NODENAME").ok()
        } else {
            Some(machine.name.clone())
        };
        let variables = job_variables(job)?;
        let mut plan = Self {
            config: configure(job, &variables)?,
            reach: Reach::choose(job.launch_agent.as_deref(), allocation.is_some())?,
            load: Load::default(),
            pool: Vec::new(),
            here,
            machine,
            simulated,
            oversubscribe: job.oversubscribe,
            mapping: job
                .ppn
                .map(Mapping::PerNode)
                .or(job.map_by)
                .unwrap_or(Mapping::Slot),
            variables,
            directory: std::env::current_dir().context("cannot tell the working directory")?,
            style: style(job),
        };
        let lists = plan.choose_hosts(job, programs, allocation)?;
        plan.settle_settings()?;
        let wishes = programs.iter().enumerate().map(|(index, program)| {
            (
                &lists[index]
                    .as_ref()
                    .or(lists[0].as_ref())
                    .unwrap_or(&plan.pool)[..],
                program.ranks,
            )
        });
        let layout = plan.load.place(wishes, plan.mapping)?;
        plan.style.prompts |= layout.size() == 1;
        let task = |program: &ProgramOptions| {
            Ok(plan.task(
                &program.command,
                pairs(&program.env, "")?,
                program.wdir.as_deref(),
            ))
        };
        let tasks = programs.iter().map(task).collect::<Result<_>>()?;
        Ok((plan, Placed { layout, tasks }))
    }

    /// Fills the pool, and returns the hosts of each program that names its own.
    fn choose_hosts(
        &mut self,
        job: &JobOptions,
        programs: &[ProgramOptions],
        allocation: Option<Vec<Entry>>,
    ) -> Result<Vec<Option<Vec<Entry>>>> {
        let mut lists = Vec::new();
        for program in programs {
            let file = program
                .hostfile
                .as_deref()
                .map(hosts::read_file)
                .transpose()?
                .map(|file| self.rename(file));
            let named = (!program.hosts.is_empty())
                .then(|| hosts::parse_list(&program.hosts.join(",")).context("--host"));
            let named = named.transpose()?.map(|named| self.rename(named));
            let file = file
                .map(|file| within(file, allocation.as_deref(), "the Slurm allocation"))
                .transpose()?;
            lists.push(match (named, file) {
                (Some(named), None) => Some(within(
                    named,
                    allocation.as_deref(),
                    "the Slurm allocation",
                )?),
                (Some(named), Some(file)) => Some(within(named, Some(&file), "the host file")?),
                (None, file) => file,
            });
        }
        let entry = |host, slots| Entry {
            host,
            slots: Some(slots),
            most: None,
        };
        self.pool = match (job.simulate_nodes, &lists[0]) {
            (Some(nodes), _) => {
                ensure!(
                    lists.iter().all(Option::is_none),
                    "--simulate-nodes cannot be combined with a list of hosts"
                );
                let ranks: u64 = programs
                    .iter()
                    .map(|program| u64::from(program.ranks.unwrap_or(0)))
                    .sum();
                let share = |node| (ranks + u64::from(nodes - node)) / u64::from(nodes);
                (1..=nodes)
                    .map(|node| entry(format!("node{node}"), share(node).max(1) as u32))
                    .collect()
            }
            (None, Some(first)) => first.clone(),
            (None, None) => allocation
                .unwrap_or_else(|| vec![entry(self.machine.name.clone(), crew::cpus() as u32)]),
        };
        for list in lists.iter().skip(1).flatten() {
            let known = by_host(&self.pool);
            let new: Vec<_> = list
                .iter()
                .filter(|entry| !known.contains_key(&*entry.host))
                .cloned()
                .collect();
            self.pool.extend(new);
        }
        Ok(lists)
    }

    /// Gives each machine one name: ours for this one, and the first spelling for names that differ only in case.
    fn rename(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        let mut spellings = HashMap::new();
        for entry in &mut entries {
            let name = self
                .here
                .as_ref()
                .filter(|_| self.machine.is(&entry.host))
                .unwrap_or(&entry.host);
            entry.host = spellings
                .entry(name.to_ascii_lowercase())
                .or_insert_with(|| name.clone())
                .clone();
        }
        entries
    }

    /// Makes the choices that depend on the hosts, and notes the settings for the nodes.
    fn settle_settings(&mut self) -> Result<()> {
        if self.pool.iter().all(|entry| self.is_here(&entry.host))
            && self.config.settings().interfaces.is_any()
        {
            self.config.set("interfaces", "lo")?;
            self.variables
                .push(("ROLLCALL_INTERFACES".into(), "lo".into()));
        }
        let is_set = |name: &str| lookup(&self.variables, name).is_some();
        if self.simulated && !is_set("OMPI_MCA_btl_tcp_if_exclude") {
            // Open MPI avoids loopback between what it takes for two machines.
            self.style
                .defaults
                .push(("OMPI_MCA_btl_tcp_if_include".into(), "lo".into()));
        }
        if is_set("SLURM_NODELIST") {
            // Open MPI 4 takes any process of an allocation that srun did not start for a job of one.
            self.style
                .defaults
                .push(("OMPI_MCA_schizo".into(), "^orte,slurm".into()));
        }
        let given = self
            .config
            .describe()
            .filter(|(_, _, origin)| origin.is_some());
        self.style.settings = given
            .map(|(setting, value, _)| (setting.name.into(), value.into()))
            .collect();
        Ok(())
    }

    fn task(&self, command: &[OsString], variables: Variables, directory: Option<&Path>) -> Task {
        let directory = directory.map_or(self.directory.clone(), |directory| {
            self.directory.join(directory)
        });
        Task {
            command: command.into(),
            variables: [self.variables.clone(), variables].concat(),
            directory: directory.into(),
        }
    }

    /// Whether a host's ranks are our own children.
    pub fn is_here(&self, host: &str) -> bool {
        self.simulated || self.here.as_deref() == Some(host)
    }

    /// The slots of all hosts.
    pub fn universe(&self) -> u32 {
        self.pool
            .iter()
            .map(|entry| entry.slots.unwrap_or(1))
            .fold(0, u32::saturating_add)
    }

    /// Places what a rank asks for. A refusal changes nothing.
    pub fn spawn(&mut self, request: &Spawn) -> Result<Placed> {
        let (mut lists, mut tasks) = (Vec::new(), Vec::new());
        for program in &request.programs {
            let mut list = self.pool.clone();
            if !program.hosts.is_empty() {
                let named = hosts::parse_list(&program.hosts.join(","))?;
                // Each simulated node is this machine, so its real name allows any of them.
                if !(self.simulated && named.iter().any(|entry| self.machine.is(&entry.host))) {
                    list = within(self.rename(named), Some(&self.pool), "the job's hosts")?;
                }
            }
            let task = self.task(
                &program.command,
                program.environment.clone(),
                program.directory.as_ref().map(Path::new),
            );
            // Found now, a missing program fails the parent's call. Found by a node, it ends the job.
            if list.iter().all(|entry| self.is_here(&entry.host)) {
                Program::prepare(&task, &Vec::new(), &Vec::new())?;
            }
            lists.push(list);
            tasks.push(task);
        }
        let wishes = lists
            .iter()
            .zip(&request.programs)
            .map(|(list, program)| (&list[..], Some(program.ranks)));
        let mut load = self.load.clone();
        let layout = load.place(
            wishes,
            if self.mapping == Mapping::Node {
                Mapping::Node
            } else {
                Mapping::Slot
            },
        )?;
        let (total, slots) = (load.total(), self.universe());
        ensure!(
            self.oversubscribe || total <= slots.saturating_mul(SPAWN_CROWDING),
            "no room for {} more ranks: that would make {total} on {slots} slots (see --oversubscribe)",
            layout.size()
        );
        self.load = load;
        Ok(Placed { layout, tasks })
    }

    /// The host and order of each node of the namespace that was placed last.
    pub fn orders(&mut self, placed: &Placed, contact: &str) -> Vec<(String, Order)> {
        let Placed { layout, tasks } = placed;
        self.style.namespace += 1;
        let total = self.load.total() as usize;
        let mut simulated_before = total - layout.size() as usize;
        let order = |(index, (host, ranks)): (u32, (String, Vec<u32>))| {
            let ranks_on_machine = if self.simulated {
                total
            } else {
                self.load.on(&host) as usize
            };
            let ranks_before = if self.simulated {
                simulated_before
            } else {
                ranks_on_machine - ranks.len()
            };
            simulated_before += ranks.len();
            let input = match (self.style.namespace, ranks[0]) {
                // A rank leads its own process group, so a terminal would stop it for reading.
                (1, 0) if self.is_here(&host) && !std::io::stdin().is_terminal() => Input::Shared,
                (1, 0) => Input::Forwarded,
                _ => Input::Nothing,
            };
            let program = |rank: &u32| layout.program_of(*rank).0 as usize;
            let by_program = ranks.chunk_by(|one, next| program(one) == program(next));
            let tasks = by_program
                .map(|ranks| (tasks[program(&ranks[0])].clone(), ranks.into()))
                .collect();
            let (contact, style) = (contact.into(), self.style.clone());
            (
                host,
                Order {
                    contact,
                    index,
                    tasks,
                    ranks_before,
                    ranks_on_machine,
                    inherited: Vec::new(),
                    input,
                    style,
                },
            )
        };
        (0..)
            .zip(layout.hosts().iter().zip(layout.ranks_by_node()))
            .map(order)
            .collect()
    }
}

fn by_host(entries: &[Entry]) -> HashMap<&str, Vec<&Entry>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    entries
        .iter()
        .for_each(|entry| hosts.entry(entry.host.as_str()).or_default().push(entry));
    hosts
}

/// Chooses among known hosts. A host that is named once and without slots brings the slots that it has there.
fn within(named: Vec<Entry>, known: Option<&[Entry]>, what: &str) -> Result<Vec<Entry>> {
    let Some(known) = known.map(by_host) else {
        return Ok(named);
    };
    let mut entries = Vec::new();
    let mentions = by_host(&named);
    for entry in &named {
        let Some(there) = known.get(&*entry.host) else {
            bail!("{} is not among the hosts of {what}", entry.host)
        };
        let most = there.iter().map(|entry| entry.most).sum();
        match &mentions[&*entry.host][..] {
            [Entry { slots: None, .. }] => entries.extend(there.iter().copied().cloned()),
            // The host's ceiling counts once, however often it is named.
            [first, ..] if std::ptr::eq(*first, entry) => entries.push(Entry {
                most,
                ..entry.clone()
            }),
            _ => entries.push(Entry {
                most: Some(0),
                ..entry.clone()
            }),
        }
    }
    Ok(entries)
}

/// The variables that flags set for every rank.
fn job_variables(job: &JobOptions) -> Result<Variables> {
    let mut exported = Vec::new();
    for (name, value) in job.export.iter().map(|word| split_assignment(word)) {
        // Scripts export whatever might matter, so a variable that is not set is no error.
        exported.extend(
            value
                .map(OsString::from)
                .or_else(|| std::env::var_os(name))
                .into_iter()
                .flat_map(|value| [name.into(), value]),
        );
    }
    let settings = job
        .settings
        .0
        .iter()
        .map(|(setting, value)| (setting.variable().into(), value.into()))
        .collect();
    Ok([
        pairs(&exported, "")?,
        pairs(&job.genv, "")?,
        pairs(&job.mca, "OMPI_MCA_")?,
        settings,
    ]
    .concat())
}

fn pairs(words: &[OsString], prefix: &str) -> Result<Variables> {
    let pair = |pair: &[OsString]| {
        ensure!(!pair[0].is_empty(), "a variable needs a name");
        Ok((
            [OsStr::new(prefix), &pair[0]].join(OsStr::new("")),
            pair[1].clone(),
        ))
    };
    words.chunks_exact(2).map(pair).collect()
}

/// A variable as the ranks will see it.
fn lookup(variables: &Variables, name: &str) -> Option<String> {
    let given = variables
        .iter()
        .rfind(|(known, _)| known == name)
        .map(|(_, value)| value.clone());
    given.or_else(|| std::env::var_os(name))?.into_string().ok()
}

fn configure(job: &JobOptions, variables: &Variables) -> Result<Config> {
    let mut config = Config::new();
    // The hub and each node have a thread of ours that does nothing but wait on them.
    config.set("thread", "no")?;
    // Flags go first so that a bad value is blamed on the flag, and not on the variable that it sets.
    job.settings.apply(&mut config)?;
    config.read_variables(|name| lookup(variables, name), true)?;
    let is_default = config
        .describe()
        .any(|(setting, _, origin)| setting.name == "kill_on_bad_exit" && origin.is_none());
    if is_default && config.settings().on_failure == OnFailure::Abort {
        config.set("kill_on_bad_exit", "yes")?;
    }
    Ok(config)
}

fn style(job: &JobOptions) -> Style {
    let tags = match (job.tag_output, job.prepend_rank) {
        (true, _) => Tags::OpenMpi,
        (_, true) => Tags::Hydra,
        _ => Tags::None,
    };
    let terminal = std::io::stdout().is_terminal();
    Style {
        settings: Vec::new(),
        defaults: Vec::new(),
        simulated: job.simulate_nodes.is_some(),
        binding: job.bind_to,
        tags,
        terminal,
        prompts: terminal,
        namespace: 0,
    }
}
