//! How peers find each other under any launcher that speaks PMI-1: rank 0 starts a hub, and passes
//! its contact on through the launcher's keys.

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

use super::pmi_client::{print_line, report_delay};
use super::{Config, Hub, PmiClient};
use crate::error::{ErrorKind, Result};
use crate::hub::{HubEvent, Launch};
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::transport::system::Task;

/// How long rank 0 keeps the hub for the others when its own peer has failed.
const FAILURE_GRACE: Duration = Duration::from_secs(1);

/// The ranks of a launcher's job, which can start hubs of their own. Every rank makes every call.
pub struct Rendezvous {
    launcher: PmiClient,
    /// Each rank's host. Empty but on rank 0, so that the others' cost does not grow with the job.
    hosts: Vec<String>,
    is_one_machine: bool,
    hubs_started: u32,
}

impl Rendezvous {
    /// Waits for every rank, and lets rank 0 learn where they run.
    pub fn new(launcher: PmiClient) -> Result<Self> {
        let key = |rank| format!("rollcall-host-{rank}");
        let own_machine = machine_id();
        launcher.put(
            &key(launcher.rank),
            format!("{}/{own_machine}", host_name()),
        )?;
        launcher.barrier()?;
        let mut hosts = Vec::new();
        let mut is_one_machine = launcher.rank == 0;
        if launcher.rank == 0 {
            for rank in 0..launcher.size {
                let value = launcher.get(&key(rank))?;
                let (host, machine) = value.rsplit_once('/').unwrap_or((&value, ""));
                is_one_machine &= machine == own_machine;
                hosts.push(host.into());
            }
        }
        Ok(Self {
            launcher,
            hosts,
            is_one_machine,
            hubs_started: 0,
        })
    }

    /// The connection to the launcher.
    pub fn launcher(&self) -> &PmiClient {
        &self.launcher
    }

    /// On rank 0, the launcher's name for each rank's host. Empty on the others.
    pub fn hosts(&self) -> &[String] {
        &self.hosts
    }

    /// On rank 0, whether all ranks share one real machine, however many nodes the launcher simulates.
    pub fn is_one_machine(&self) -> bool {
        self.is_one_machine
    }

    /// Starts a hub in rank 0, whose peers are to be the ranks `members`, in this order. Gives every
    /// rank the contact, and rank 0 the hub too. Only rank 0 reads `members`.
    pub fn start_hub(
        &mut self,
        config: &Config,
        members: impl IntoIterator<Item = u32>,
    ) -> Result<(String, Option<Hub>)> {
        self.hubs_started += 1;
        let key = format!("rollcall-contact-{}", self.hubs_started);
        let mut hub = None;
        if self.launcher.rank == 0 {
            let host = |rank: u32| self.hosts.get(rank as usize).cloned();
            let hosts: Vec<_> = members.into_iter().filter_map(host).collect();
            let started = new_hub(config, &hosts, self.is_one_machine)?;
            self.launcher.put(&key, started.contact())?;
            hub = Some(started);
        }
        self.launcher.barrier()?;
        Ok((self.launcher.get(&key)?, hub))
    }
}

/// The launcher's name for this node, which its own messages use.
fn host_name() -> String {
    let host = env::var_os("PMIX_HOSTNAME").or_else(|| nix::unistd::gethostname().ok());
    let host = host.unwrap_or_default().to_string_lossy().into_owned();
    if HostList::default().push(&host).is_ok() {
        host
    } else {
        "localhost".into()
    }
}

/// Equal for processes that reach each other over loopback. A host name alone would not tell apart
/// containers that were all given the same one.
fn machine_id() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    let network = network.as_os_str().as_encoded_bytes();
    hex::encode([host.as_encoded_bytes(), &boot, network].concat())
}

/// A hub with one node for each of `hosts`. If it listens only on loopback, so do its peers.
fn new_hub(config: &Config, hosts: &[String], is_one_machine: bool) -> Result<Hub> {
    let mut config = config.clone();
    if is_one_machine {
        config.set("interfaces", "127.0.0.1")?;
    }
    let launch = Launch {
        name: "peers".into(),
        layout: Layout::blocks(HostList::parse(&hosts.join(","))?, hosts.len() as u32)?,
        universe: 0,
    };
    Hub::new(&config, launch)
}

/// What a peer that joined from its environment holds besides its node.
pub struct Bootstrap {
    /// `None` in a job of one that no launcher started.
    rendezvous: Option<Rendezvous>,
    /// On rank 0: the hub, and the thread that runs it and prints its messages.
    hub: Mutex<Option<(Arc<Hub>, Task<()>)>>,
}

impl Bootstrap {
    /// Returns the contact and our rank too.
    pub fn new(config: &Config) -> Result<(Self, String, u32)> {
        let mut config = config.clone();
        // The thread that prints for the hub always waits on it, so it needs no other.
        config.set("thread", "no")?;
        let Some(launcher) = PmiClient::open()? else {
            refuse_other_launchers()?;
            let hub = new_hub(&config, &[host_name()], true)?;
            let contact = hub.contact().to_owned();
            return Ok((Self::serving(None, Some(hub))?, contact, 0));
        };
        let (rank, size) = (launcher.rank, launcher.size);
        let mut rendezvous = Rendezvous::new(launcher)?;
        let (contact, hub) = rendezvous.start_hub(&config, 0..size)?;
        Ok((Self::serving(Some(rendezvous), hub)?, contact, rank))
    }

    fn serving(rendezvous: Option<Rendezvous>, hub: Option<Hub>) -> Result<Self> {
        let mut served = None;
        if let Some(hub) = hub {
            let hub = Arc::new(hub);
            let printed = hub.clone();
            let printer = Task::start("rollcall-hub", move || print_events(&printed))?;
            served = Some((hub, printer));
        }
        Ok(Self {
            rendezvous,
            hub: Mutex::new(served),
        })
    }

    /// Has the launcher end the job. Returns whether there is one, and it got the request.
    pub fn abort(&self, status: i32, message: &str) -> bool {
        match &self.rendezvous {
            Some(rendezvous) => rendezvous.launcher.abort(status, message).is_ok(),
            None => false,
        }
    }

    /// Stops the hub. If all is well, rank 0 first waits for the others, and the launcher learns that
    /// this rank is done.
    pub fn finish(&self, all_is_well: bool) {
        let mut served = self.hub.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((hub, printer)) = served.take() {
            if !all_is_well {
                hub.finish(FAILURE_GRACE);
            } else if !printer.wait(report_delay()) {
                print_line("rank 0 is still waiting for the other ranks to leave the job");
            }
            let _ = printer.join();
        }
        if all_is_well && let Some(rendezvous) = &self.rendezvous {
            let _ = rendezvous.launcher.finalize();
        }
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        self.finish(false);
    }
}

/// Under a launcher that offers no PMI-1, each rank would take itself for a job of one.
fn refuse_other_launchers() -> Result<()> {
    for variable in ["PMIX_RANK", "PMI_RANK"] {
        if env::var_os(variable).is_some() {
            return Err(ErrorKind::Unsupported.because(format!(
                "the launcher sets {variable} but no PMI_FD or PMI_PORT; use rollcall run, srun --mpi=pmix_rollcall or Hydra"
            )));
        }
    }
    Ok(())
}

fn print_events(hub: &Hub) -> Result<()> {
    loop {
        match hub.next_event(None)? {
            Some(HubEvent::Message(message) | HubEvent::End { message, .. }) => {
                print_line(&message)
            }
            Some(HubEvent::Output { text, .. }) => {
                let _ = std::io::stderr().write_all(&text);
            }
            Some(HubEvent::Finished) => return Ok(()),
            _ => {}
        }
    }
}
