//! The hub, as a thread of srun. Under `srun --async` this runs in a daemon instead.

mod components;
mod multi_prog;
mod room;
mod serve;
mod spawn;

use std::sync::Arc;

use rollcall::launch::mpi_conf::Site;
use rollcall::{Hub, Launch, Result};

use crate::host::{Component, Environment, Host, Program};
use crate::settings;
use crate::ticket::Ticket;
use serve::Service;
use spawn::Parent;

/// A step that is running. All of its components share it.
pub struct Step {
    contact: Option<String>,
    /// None in a daemon, and in a spawned step, which belongs to its parent's hub.
    service: Option<Service>,
}

/// A variable of the user's. A daemon's environment is not the user's.
fn variable(host: &Host, name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|_| host.program == Program::Srun)
}

/// Joins a component to its step, and tells its nodes where the hub is.
pub fn start(
    host: &'static Host,
    component: Component,
    environment: &mut Environment,
) -> Result<Arc<Step>> {
    let hosts = component.hosts.clone();
    let first_node = component
        .ranks
        .clone()
        .filter_map(|rank| component.layout.node_of(rank))
        .min()
        .unwrap_or(0);
    let step = components::gather(component, |components| {
        // After a failed hook srun would wait half a minute, for tasks that it never launched. So
        // they are launched, and exit at once.
        let step =
            Step::new(host, components).inspect_err(|error| serve::tell(host, &error.message));
        step.unwrap_or(Step {
            contact: None,
            service: None,
        })
    })?;
    let variables = Site::variables()
        .filter_map(|name| variable(host, &name).map(|value| (name, value)))
        .collect();
    Ticket {
        contact: step.contact.clone(),
        hosts,
        first_node,
        variables,
    }
    .put(environment)?;
    Ok(step)
}

impl Step {
    /// `components` holds at least one, in rank order.
    fn new(host: &'static Host, components: &[Component]) -> Result<Self> {
        let first = &components[0];
        let in_srun = host.program == Program::Srun;
        if let Some(parent) = in_srun.then(Parent::inherited).flatten() {
            return Ok(Self {
                contact: Some(parent.join(host, first)?),
                service: None,
            });
        }
        let config = settings::for_step(host, &settings::site(host)?, None, |name| {
            variable(host, name)
        })?;
        let sizes = components
            .iter()
            .map(|component| component.ranks.len() as u32)
            .collect();
        let listed = (in_srun && components.len() == 1)
            .then(|| multi_prog::sizes(first.layout.size()))
            .flatten();
        let layout = first
            .layout
            .clone()
            .with_programs(&listed.unwrap_or(sizes))?;
        // The components of a heterogeneous job are numbered on from the first.
        let universe = room::universe(first.id.job().saturating_sub(first.job), |name| {
            variable(host, name)
        })
        .max(layout.size());
        let name = format!("slurm.pmix.{}.{}", first.job, first.id.step());
        let hub = Hub::new(
            &config,
            Launch {
                name,
                layout: layout.clone(),
                universe,
            },
        )?;
        let contact = Some(hub.contact().to_owned());
        let ids = components.iter().map(|component| component.id).collect();
        Ok(Self {
            contact,
            service: Service::start(host, hub, config.settings(), ids, layout)?,
        })
    }

    /// Called when all tasks have exited. Gives what the plugin's last hook returns to srun.
    pub fn finish(self) -> i32 {
        self.service
            .and_then(Service::finish)
            .map_or(0, hook_result)
    }
}

/// srun keeps its own status unless we return more than 0, and exits with the low byte.
fn hook_result(status: i32) -> i32 {
    match (status, status & 0xff) {
        (0, _) => 256,
        (_, 0) => 1,
        (_, low_byte) => low_byte,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_status_of_zero_makes_srun_succeed() {
        assert_eq!([0, 7, -1, 256].map(super::hook_result), [256, 7, 255, 1]);
    }
}
