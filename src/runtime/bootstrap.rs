//! How peers find each other under any launcher that speaks PMI-1: rank 0 starts a hub, and passes
//! its contact on through the launcher's keys.

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Config, Hub, PmiClient};
use crate::error::{ErrorKind, Result};
use crate::hub::{HubEvent, Launch};
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::transport::system;

pub struct Bootstrap {
    launcher: Option<PmiClient>,
    /// On rank 0: the hub, and the thread that prints for it.
    hub: Mutex<Option<(Arc<Hub>, JoinHandle<()>)>>,
}

impl Bootstrap {
    /// Returns the contact and our rank too.
    pub fn new(config: &Config) -> Result<(Self, String, u32)> {
        // The launcher's name for this node is the one that its own messages use.
        let host = std::env::var_os("PMIX_HOSTNAME").or_else(|| nix::unistd::gethostname().ok());
        let host = host.unwrap_or_default().to_string_lossy().into_owned();
        let host = if HostList::default().push(&host).is_ok() {
            host
        } else {
            "localhost".into()
        };
        let mut this = Self {
            launcher: None,
            hub: Mutex::default(),
        };
        let Some(launcher) = PmiClient::open()? else {
            if let Some(variable) = ["PMIX_RANK", "PMI_RANK"]
                .into_iter()
                .find(|name| std::env::var_os(name).is_some())
            {
                return Err(ErrorKind::Unsupported.because(format!(
                    "the launcher sets {variable} but neither PMI_FD nor PMI_PORT; use rollcall run, srun --mpi=pmix_rollcall or Hydra"
                )));
            }
            let contact = this.start_hub(config, &[host])?;
            return Ok((this, contact, 0));
        };
        let (rank, host_key) = (launcher.rank, |rank| format!("rollcall-host-{rank}"));
        launcher.put(&host_key(rank), &host)?;
        launcher.barrier()?;
        if rank == 0 {
            let hosts: Vec<_> = (0..launcher.size)
                .map(|rank| launcher.get(&host_key(rank)))
                .collect::<Result<_>>()?;
            launcher.put("rollcall-contact", this.start_hub(config, &hosts)?)?;
        }
        launcher.barrier()?;
        let contact = launcher.get("rollcall-contact")?;
        this.launcher = Some(launcher);
        Ok((this, contact, rank))
    }

    /// Has the launcher end the job. Returns whether there is one, and it was told.
    pub fn abort(&self, status: i32, message: &str) -> bool {
        self.launcher
            .as_ref()
            .is_some_and(|launcher| launcher.abort(status, message).is_ok())
    }

    /// Tells the launcher that we are done. If all is well, rank 0 first waits for the others.
    pub fn finish(&self, all_is_well: bool) {
        if let Some((hub, printer)) = self
            .hub
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        {
            if !all_is_well {
                hub.finish(Duration::from_secs(1));
            }
            let _ = printer.join();
        }
        self.launcher
            .as_ref()
            .filter(|_| all_is_well)
            .map(PmiClient::finalize);
    }

    fn start_hub(&mut self, config: &Config, hosts: &[String]) -> Result<String> {
        let mut config = config.clone();
        config.set("thread", "no")?;
        if hosts.iter().all(|host| *host == hosts[0]) {
            config.set("interfaces", "127.0.0.1")?;
        }
        let layout = Layout::blocks(HostList::parse(&hosts.join(","))?, hosts.len() as u32)?;
        let hub = Arc::new(Hub::new(
            &config,
            Launch {
                name: "peers".into(),
                layout,
                universe: 0,
            },
        )?);
        let (contact, printed) = (hub.contact().to_owned(), hub.clone());
        self.hub = Mutex::new(Some((
            hub,
            system::spawn("rollcall-hub", move || print_events(&printed))?,
        )));
        Ok(contact)
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        self.finish(false);
    }
}

fn print_events(hub: &Hub) {
    loop {
        let _ = match hub.next_event(None) {
            Ok(Some(HubEvent::Message(message) | HubEvent::End { message, .. })) => {
                std::io::stderr().write_all(format!("rollcall: {message}\n").as_bytes())
            }
            Ok(Some(HubEvent::Output { text, .. })) => std::io::stderr().write_all(&text),
            Ok(Some(HubEvent::Finished)) | Err(_) => return,
            Ok(_) => Ok(()),
        };
    }
}
