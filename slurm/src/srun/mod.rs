//! The hub, as a thread of srun. Under `srun --async` this runs in a daemon instead.
//!
//! | Module | Its job |
//! |---|---|
//! | `components` | makes one job of a heterogeneous step |
//! | `programs` | what the step runs, from srun's command line |
//! | `hub_thread` | serves the hub, and acts on its events |
//! | `sink` | where messages go |
//! | `allocation` | the job's nodes and CPUs |
//! | `spawner` | starts a further srun for each spawn, and follows it |
//! | `spawn_command` | that srun's command line, and the script that its tasks run |
//! | `spawned_step` | our side inside that srun |

mod allocation;
mod components;
mod hub_thread;
mod programs;
mod sink;
mod spawn_command;
mod spawned_step;
mod spawner;

use std::sync::Arc;

use rollcall::launch::mpi_conf::{Site, SlurmConf};
use rollcall::launch::slurm::ticket::Ticket;
use rollcall::{Hub, Launch, Result};

use crate::api::{Component, Environment, Slurm, SlurmProgram, StepLog};
use crate::settings;
use hub_thread::HubThread;
use programs::Programs;
use sink::OutputSink;
use spawned_step::ParentSocket;
use spawner::{FirstStep, Spawner};

/// Set in place of a ticket, for a step whose tasks must exit at once. If the hook failed instead,
/// srun would wait half a minute for tasks that it never launched.
pub const CANCELLED_VARIABLE: &str = "ROLLCALL_SLURM_CANCELLED";

/// A step that is running. All of its components share it.
#[derive(Default)]
pub struct Step {
    /// `None` if the step is cancelled.
    ticket: Option<Ticket>,
    /// `None` in a daemon, in a spawned step, and if the hub could not be made.
    hub_thread: Option<HubThread>,
}

/// A variable of the user's. A daemon's environment is not the user's.
fn user_variable(slurm: &Slurm, name: &str) -> Option<String> {
    if slurm.program != SlurmProgram::Srun {
        return None;
    }
    std::env::var(name).ok()
}

/// Joins a component to its step, and gives its nodes their ticket.
pub fn start(
    slurm: &'static Slurm,
    component: Component,
    environment: &mut Environment,
) -> Result<Arc<Step>> {
    // No node would take the ticket out again, so the secret would stay in the user's shell.
    if component.id.is_interactive() {
        return Ok(Arc::default());
    }
    let nodes = component
        .ranks
        .clone()
        .filter_map(|rank| component.layout.node_of(rank));
    let first_node = nodes.min().unwrap_or(0);
    let step = components::gather(component, |components| {
        let log = Arc::new(StepLog::default());
        let sink = OutputSink::new(slurm, log.clone());
        Step::new(slurm, components, environment, log).unwrap_or_else(|error| {
            sink.message(&error.message);
            Step::default()
        })
    })?;
    let Some(ticket) = &step.ticket else {
        environment.insert(CANCELLED_VARIABLE, b"1")?;
        return Ok(step);
    };
    let ticket = Ticket {
        first_node,
        ..ticket.clone()
    };
    for (name, value) in ticket.to_variables()? {
        environment.insert(&name, value.as_bytes())?;
    }
    Ok(step)
}

impl Step {
    /// `components` holds at least one, in rank order.
    fn new(
        slurm: &'static Slurm,
        components: &[Component],
        environment: &mut Environment,
        log: Arc<StepLog>,
    ) -> Result<Self> {
        let first = &components[0];
        if slurm.program == SlurmProgram::Srun
            && let Some(parent) = ParentSocket::inherited()
        {
            return Ok(Self {
                ticket: Some(parent.join(slurm, first, environment)?),
                hub_thread: None,
            });
        }
        let programs = Programs::find(slurm, components);
        let layout = first.layout.clone().with_programs(&programs.sizes)?;
        // The components of a heterogeneous job are numbered on from the first.
        let het_group = first.id.job().saturating_sub(first.job);
        let slots = allocation::universe(het_group, |name| user_variable(slurm, name));
        let launch = Launch {
            name: format!("slurm.pmix.{}.{}", first.job, first.id.step()),
            universe: slots.max(layout.size()),
            layout,
        };
        let variables = Site::variables()
            .filter_map(|name| user_variable(slurm, &name).map(|value| (name, value)))
            .collect();
        let mut ticket = Ticket {
            contact: None,
            namespace: launch.clone().into_namespace(),
            first_node: 0,
            job: first.job,
            variables,
            srun_ports: slurm.srun_ports(),
            command_lines: programs.command_lines,
        };
        let first_step = FirstStep {
            job: first.id.job(),
            ticket: ticket.clone(),
            command: programs.first_command,
        };
        let mut hub_thread = None;
        match start_hub(slurm, components, launch, first_step, log.clone()) {
            Ok((contact, thread)) => {
                ticket.contact = Some(contact);
                hub_thread = thread;
            }
            // The tasks still run, since they may not need MPI.
            Err(error) => {
                OutputSink::new(slurm, log)
                    .message(&format!("MPI cannot start in this step: {error}"));
            }
        }
        Ok(Self {
            ticket: Some(ticket),
            hub_thread,
        })
    }

    /// Called when all tasks have exited. Gives what the plugin's last hook returns to srun.
    pub fn finish(self) -> i32 {
        match self.hub_thread.and_then(HubThread::finish) {
            Some(status) => hook_result(status),
            None => 0,
        }
    }
}

/// Makes the hub and its thread, and returns its contact.
fn start_hub(
    slurm: &'static Slurm,
    components: &[Component],
    launch: Launch,
    first_step: FirstStep,
    log: Arc<StepLog>,
) -> Result<(String, Option<HubThread>)> {
    let slurm_conf = SlurmConf {
        srun_ports: slurm.srun_ports(),
        tmp_fs: None,
    };
    let site = settings::read_site(slurm)?;
    let job = |name: &str| user_variable(slurm, name);
    let mut config = settings::for_step(slurm, &slurm_conf, &site, job, log.clone())?;
    if slurm.program != SlurmProgram::Srun {
        // A daemon writes no file on a user's word.
        config.set("trace", "")?;
    }
    let hub = Arc::new(Hub::new(&config, launch)?);
    let contact = hub.contact().to_owned();
    let spawner = Spawner::new(hub.clone(), first_step);
    let ids = components.iter().map(|component| component.id).collect();
    let thread = HubThread::start(slurm, hub, ids, spawner, OutputSink::new(slurm, log))?;
    Ok((contact, thread))
}

/// srun keeps its own status unless we return more than 0, and exits with the low byte.
fn hook_result(status: i32) -> i32 {
    let low_byte = status & 0xff;
    if status == 0 {
        256
    } else if low_byte == 0 {
        1
    } else {
        low_byte
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_status_of_zero_makes_srun_succeed() {
        assert_eq!([0, 7, -1, 256].map(super::hook_result), [256, 7, 255, 1]);
    }
}
