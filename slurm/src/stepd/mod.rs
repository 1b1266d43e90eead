//! The node, as a thread of slurmstepd. We are root here, and the step's environment is the user's.
//!
//! | Module | Its job |
//! |---|---|
//! | `node_thread` | serves the node, and acts when the job ends |
//! | `reports` | how a forked task makes itself known |
//! | `monitor` | gives the node each task's start and exit status |
//! | `tasks` | the list of tasks that the threads share |
//! | `process_tree` | finds and kills all that the tasks have started |
//! | `failure` | ends the step when no node could be made |

mod failure;
mod monitor;
mod node_thread;
mod process_tree;
mod reports;
mod tasks;

use std::ffi::CString;
use std::fs::DirBuilder;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use rollcall::launch::environment::{EditableEnvironment, merge};
use rollcall::launch::mpi_conf::{Site, SlurmConf};
use rollcall::launch::slurm::ticket::{self, Ticket};
use rollcall::support::invalid;
use rollcall::{Config, Error, Node, OnFailure, Result};

use crate::api::{self, Environment, Slurm, StepId, StepdSocket, Task, failed};
use crate::{settings, srun};
use failure::StartFailure;
use node_thread::{EndPolicy, NodeThread};
use reports::Reporter;
use tasks::Tasks;

/// A slurmstepd serves one step. Forked tasks read this, and so must find no lock in their way.
static STEP: OnceLock<StepState> = OnceLock::new();
/// What [`finish`] has to undo.
static TEARDOWN: Mutex<Option<Teardown>> = Mutex::new(None);

enum StepState {
    Serving(TaskSetup),
    /// srun wants the tasks to exit at once, and has shown the user why.
    Cancelled,
    Failed(StartFailure),
}

/// What a forked task needs to become a rank.
struct TaskSetup {
    node: Arc<Node>,
    reporter: Reporter,
    site_variables: Vec<(CString, CString)>,
}

struct Teardown {
    tasks: Arc<Tasks>,
    node_thread: NodeThread,
    spool_directory: Option<PathBuf>,
}

/// Starts the node, without waiting for srun. No message can reach the user yet, so a failure is left
/// for the tasks to show.
pub fn start(slurm: &'static Slurm, id: StepId, environment: &mut Environment) -> Result<()> {
    let name = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let state = if environment.get(srun::CANCELLED_VARIABLE).is_some() {
        StepState::Cancelled
    } else {
        match serve(slurm, id, &name, environment) {
            Ok(setup) => StepState::Serving(setup),
            Err(error) => {
                api::log_error(&error.message);
                StepState::Failed(StartFailure::new(slurm, id, &name, &error)?)
            }
        }
    };
    STEP.set(state)
        .map_err(|_| invalid("slurmstepd started a second step"))
}

fn serve(
    slurm: &'static Slurm,
    id: StepId,
    name: &str,
    environment: &mut Environment,
) -> Result<TaskSetup> {
    let ticket = Ticket::from_variables(|variable| environment.get(variable));
    environment
        .remove_matching(|variable| variable.starts_with(ticket::VARIABLE_PREFIX.as_bytes()));
    let ticket = ticket?;
    let stepd = StepdSocket::find(slurm, name, &id)?;
    let NodeSettings {
        mut config,
        site,
        error,
    } = read_settings(slurm, name, &ticket, environment)?;
    config.set_user(stepd.user);
    config.await_starts();
    // The stock plugin's name, which is the only one that enroot's hook mounts into a container.
    let directory_name = format!("spmix_appdir_{}_{}.{}", stepd.user, ticket.job, id.step());
    config.set_directory_name(&directory_name);
    for (program, command_line) in (0..).zip(&ticket.command_lines) {
        config.set_command_line(program, command_line.clone());
    }
    if let Some(address) = environment.get("SLURM_SRUN_COMM_HOST")
        && let Ok(address) = address.parse()
    {
        config.prefer_hub_address(address);
    }
    let site_variables = export_site_variables(&site)?;

    let index = ticket.index_of(name)?;
    let tasks = Arc::new(Tasks::new(stepd.user, &ticket.namespace.name));
    let contact = ticket.contact.as_deref();
    let node = Arc::new(Node::without_waiting(
        &config,
        ticket.namespace,
        index,
        contact,
    )?);
    // Without a contact, srun has already said what is wrong.
    if let (Some(error), Some(_)) = (error, contact) {
        node.refuse_ranks(error);
    }
    let (reporter, reports) = reports::channel()?;
    let policy = EndPolicy {
        slurm,
        step: id,
        kills_step: config.settings().on_failure == OnFailure::Abort,
    };
    let node_thread = NodeThread::start(node.clone(), tasks.clone(), policy)?;
    *TEARDOWN.lock().unwrap_or_else(PoisonError::into_inner) = Some(Teardown {
        tasks: tasks.clone(),
        node_thread,
        spool_directory: make_spool_directory(&stepd, &id),
    });
    monitor::start(node.clone(), tasks, reports, stepd)?;
    Ok(TaskSetup {
        node,
        reporter,
        site_variables,
    })
}

struct NodeSettings {
    config: Config,
    site: Site,
    /// Why the settings are only the defaults.
    error: Option<Error>,
}

/// A bad setting must not stop a step that uses no MPI, so the defaults then stand in.
fn read_settings(
    slurm: &Slurm,
    name: &str,
    ticket: &Ticket,
    environment: &Environment,
) -> Result<NodeSettings> {
    let slurm_conf = SlurmConf {
        srun_ports: slurm.srun_ports().or_else(|| ticket.srun_ports.clone()),
        tmp_fs: slurm.tmp_fs(name),
    };
    let job = |variable: &str| {
        let from_srun = || ticket.variables.get(variable).cloned();
        environment.get(variable).or_else(from_srun)
    };
    let mut site = Site::default();
    let configured = settings::read_site(slurm).and_then(|read| {
        site = read;
        settings::for_step(slurm, &slurm_conf, &site, job, Arc::default())
    });
    match configured {
        Ok(config) => Ok(NodeSettings {
            config,
            site,
            error: None,
        }),
        Err(error) => {
            let defaults = Site::default();
            let config =
                settings::for_step(slurm, &slurm_conf, &defaults, |_| None, Arc::default())?;
            Ok(NodeSettings {
                config,
                site,
                error: Some(error),
            })
        }
    }
}

/// Sets the variables of `PMIxEnv` in slurmstepd, and returns them for the tasks.
fn export_site_variables(site: &Site) -> Result<Vec<(CString, CString)>> {
    let c_string = |text| CString::new(text).map_err(failed("PMIxEnv"));
    let mut variables = Vec::new();
    for (name, value) in site.environment() {
        variables.push((c_string(name)?, c_string(value)?));
        // SAFETY: no thread of ours runs yet, and slurmstepd itself sets variables at this stage.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(variables)
}

/// enroot mounts this directory of the stock plugin's into containers, and fails without it.
fn make_spool_directory(stepd: &StepdSocket, id: &StepId) -> Option<PathBuf> {
    let name = format!("pmix.{}.{}", id.job(), id.step());
    let path = stepd.spool_directory()?.join(name);
    DirBuilder::new().mode(0o755).create(&path).ok()?;
    Some(path)
}

/// Applies what [`start`] prepared. This runs in a forked child, with the user's rights.
pub fn prepare_task(task: Task, environment: &mut Environment) -> Result<()> {
    let setup = match STEP.get() {
        Some(StepState::Serving(setup)) => setup,
        Some(StepState::Failed(failure)) => failure.end_task(task),
        Some(StepState::Cancelled) => failure::exit_task(),
        None => return Err(invalid("slurmstepd started a task before its step")),
    };
    let rank = setup.node.environment(task.rank().0)?;
    merge(environment, &setup.site_variables, rank)?;
    // A rank that reaches PMI through a port has no descriptor.
    if rank.descriptor >= 0 {
        // SAFETY: the node holds this descriptor open until the rank has been reported as started.
        let descriptor = unsafe { BorrowedFd::borrow_raw(rank.descriptor) };
        fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))
            .map_err(failed("cannot pass on PMI_FD"))?;
    }
    setup.reporter.report(task.rank(), task.local_id())
}

/// Stops the node, if this process has one. Every wait here is bounded, and nothing here may call
/// slurmctld: see [`Slurm::kill`].
pub fn finish() -> Result<()> {
    let teardown = TEARDOWN
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
    let Some(teardown) = teardown else {
        return Ok(());
    };
    if let Some(directory) = teardown.spool_directory {
        // Only root can have put something in it, and then it stays.
        let _ = std::fs::remove_dir(directory);
    }
    teardown.tasks.wait_for_statuses(monitor::STATUS_TIMEOUT);
    teardown.node_thread.finish()
}
