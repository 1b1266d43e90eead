//! The node, as a thread of slurmstepd. We are root here, and the step's environment is the user's.

mod ranks;

use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use rollcall::error::invalid;
use rollcall::process::spawn_thread;
use rollcall::{Error, Node, NodeEvent, Result};

use crate::host::{self, Environment, Host, StepId, Task, failed};
use crate::settings;
use crate::ticket::Ticket;
use ranks::{Ranks, Reporter};

/// A slurmstepd serves one step. Forked tasks read this, and so must find no lock in their way.
static STEP: OnceLock<State> = OnceLock::new();
/// What [`finish`] has to undo.
static LEFTOVERS: Mutex<Leftovers> = Mutex::new(Leftovers {
    thread: None,
    directory: None,
});
static FINISHING: AtomicBool = AtomicBool::new(false);

enum State {
    Serving(Served),
    /// srun has no hub, and has told the user why.
    CalledOff,
    Failed(StepId, Error),
}

struct Served {
    node: Arc<Node>,
    reporter: Reporter,
    site_variables: Vec<(CString, CString)>,
}

struct Leftovers {
    thread: Option<JoinHandle<()>>,
    directory: Option<PathBuf>,
}

/// Starts the node. No message can reach the user yet, so a failure is left for the tasks to tell.
pub fn start(host: &Host, id: StepId, environment: &mut Environment) {
    let name = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let _ = STEP.set(
        serve(host, &id, &name, environment).unwrap_or_else(|error| {
            host::log_error(&error.message);
            State::Failed(id, error)
        }),
    );
}

fn serve(host: &Host, id: &StepId, name: &str, environment: &mut Environment) -> Result<State> {
    let ticket = Ticket::take(environment)?;
    let Some(contact) = &ticket.contact else {
        return Ok(State::CalledOff);
    };
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    let (user, spool) = host.owner_and_spool(&c_string(name), id)?;
    let site = settings::site(host)?;
    let job = |variable: &str| {
        environment
            .get(variable)
            .or_else(|| ticket.variables.get(variable).cloned())
    };
    let mut config = settings::for_step(host, &site, Some(&c_string(name)), job)?;
    config.set_user(user);
    config.await_starts();
    if let Some(address) = environment
        .get("SLURM_SRUN_COMM_HOST")
        .and_then(|address| address.parse().ok())
    {
        config.prefer_hub_address(address);
    }
    for (variable, value) in site.environment() {
        // SAFETY: no thread of ours runs yet, and slurmstepd itself sets variables at this stage.
        unsafe { std::env::set_var(variable, value) };
    }
    let site_variables = site
        .environment()
        .map(|(variable, value)| (c_string(variable), c_string(value)))
        .collect();

    let node = Arc::new(Node::new(&config, contact, ticket.index_of(name)?)?);
    let mut leftovers = LEFTOVERS.lock().unwrap_or_else(PoisonError::into_inner);
    // enroot mounts this directory of the stock plugin's into containers, and fails without it.
    let directory = spool.map(|spool| spool.join(format!("pmix.{}.{}", id.job(), id.step())));
    leftovers.directory =
        directory.filter(|path| std::fs::DirBuilder::new().mode(0o755).create(path).is_ok());

    let ranks = Arc::new(Ranks::default());
    let (reporter, reports) = ranks::channel()?;
    let (served, killed) = (node.clone(), ranks.clone());
    leftovers.thread = Some(spawn_thread("rollcall-node", move || {
        await_end(&served, &killed)
    })?);
    let watched = node.clone();
    // This one ends by itself, once the tasks have started.
    spawn_thread("rollcall-tasks", move || ranks.follow(reports, &watched))?;
    Ok(State::Serving(Served {
        node,
        reporter,
        site_variables,
    }))
}

/// Serves the ranks until [`finish`] is called, and kills them if the job is ended.
fn await_end(node: &Node, ranks: &Ranks) {
    while !FINISHING.load(Ordering::Acquire) {
        match node.next_event(None) {
            Ok(Some(NodeEvent::End {
                message, hub_knows, ..
            })) => {
                // srun may well leave first, when it has seen all tasks exit.
                if !hub_knows && ranks.any_alive() {
                    host::log_error(&message);
                }
                ranks.kill();
            }
            Ok(_) => {}
            Err(error) => {
                host::log_error(&error.message);
                return ranks.kill();
            }
        }
    }
}

/// Applies what [`start`] prepared. This runs in a forked child, with the user's rights.
pub fn prepare_task(task: Task, environment: &mut Environment) -> Result<()> {
    let served = match STEP.get() {
        Some(State::Serving(served)) => served,
        Some(State::Failed(_, error)) if task.local == 0 => return Err(error.clone()),
        // SAFETY: `_exit` is safe in a forked child. The reason is told elsewhere, and Slurm would add its own.
        Some(_) => unsafe { libc::_exit(1) },
        None => return Err(invalid("slurmstepd started a task before its step")),
    };
    let rank = served.node.environment(task.rank)?;
    environment.remove(rollcall::is_stale_variable);
    for (name, value) in served.site_variables.iter().chain(&rank.variables) {
        environment.set(name, value)?;
    }
    for (name, value) in &rank.defaults {
        if environment.get(name.as_bytes()).is_none() {
            environment.set(name, value)?;
        }
    }
    // SAFETY: the node holds this descriptor open until the rank has been reported as started.
    let descriptor = unsafe { BorrowedFd::borrow_raw(rank.descriptor) };
    fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))
        .map_err(failed("cannot pass on PMI_FD"))?;
    served.reporter.report(task.rank)
}

/// Stops the node, if this process has one.
pub fn finish(host: &Host) -> Result<()> {
    // Slurm also calls `fini` after merely trying a plugin, so only one that follows a step counts.
    if STEP.get().is_none() || FINISHING.swap(true, Ordering::AcqRel) {
        return Ok(());
    }
    let mut leftovers = LEFTOVERS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(directory) = leftovers.directory.take() {
        let _ = std::fs::remove_dir(directory);
    }
    match STEP.get() {
        Some(State::Serving(served)) => {
            served.node.wake();
            leftovers.thread.take().map(JoinHandle::join);
            return served.node.finish();
        }
        // The tasks have told the user why. The other nodes must not wait for this one.
        Some(State::Failed(id, _)) => host.kill(id, true),
        Some(State::CalledOff) | None => {}
    }
    Ok(())
}
