//! How peers find each other under any launcher that speaks PMI-1: rank 0 starts a hub, and passes
//! its contact on through the launcher's keys.

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::{Config, Hub};
use crate::hub::{HubEvent, Launch};
use crate::job::Rank;
use crate::job::error::{ErrorKind, Result, invalid};
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::pmi::wire::{Decoder, Dialect, Message};
use crate::transport::system;

pub struct Bootstrap {
    launcher: Option<Launcher>,
    /// On rank 0: the hub, and the thread that prints for it.
    hub: Mutex<Option<(Arc<Hub>, JoinHandle<()>)>>,
}

/// The descriptor stays open, since the rank's next program may want it.
struct Launcher(i32);

pub fn number(variable: &str) -> Result<u32> {
    let value = std::env::var(variable).ok().and_then(|value| value.trim().parse().ok());
    value.ok_or_else(|| invalid(format!("{variable} is not set to a number")))
}

fn command(name: &str) -> Message {
    Message::new(Dialect::One, name)
}

impl Bootstrap {
    /// Returns the contact and our rank too.
    pub fn new(config: &Config) -> Result<(Self, String, Rank)> {
        // The launcher's name for this node is the one that its own messages use.
        let host = std::env::var_os("PMIX_HOSTNAME").or_else(|| nix::unistd::gethostname().ok());
        let host = host.unwrap_or_default().to_string_lossy().into_owned();
        let host = if HostList::default().push(&host).is_ok() { host } else { "localhost".into() };
        let mut this = Self { launcher: None, hub: Mutex::default() };
        if std::env::var_os("PMI_FD").is_none() {
            if let Some(variable) = ["PMIX_RANK", "PMI_RANK"].into_iter().find(|name| std::env::var_os(name).is_some())
            {
                return Err(ErrorKind::Unsupported.because(format!(
                    "the launcher sets {variable} but no PMI_FD; use rollcall run, srun --mpi=pmix_rollcall or Hydra"
                )));
            }
            let contact = this.start_hub(config, &[host])?;
            return Ok((this, contact, 0));
        }
        let (launcher, rank, size) = (Launcher(number("PMI_FD")? as i32), number("PMI_RANK")?, number("PMI_SIZE")?);
        launcher.ask(command("init").with("pmi_version", "1").with("pmi_subversion", "1"))?;
        let job = launcher.ask(command("get_my_kvsname"))?.require("kvsname")?;
        let share = |key: &str, value: &str| {
            launcher.ask(command("put").with("kvsname", &job).with("key", key).with("value", value))
        };
        let read = |key: &str| -> Result<String> {
            let value = launcher.ask(command("get").with("kvsname", &job).with("key", key))?.require("value")?;
            Ok(String::from_utf8_lossy(&value).into_owned())
        };
        share(&format!("rollcall-host-{rank}"), &host)?;
        launcher.ask(command("barrier_in"))?;
        if rank == 0 {
            let hosts: Vec<_> = (0..size).map(|rank| read(&format!("rollcall-host-{rank}"))).collect::<Result<_>>()?;
            share("rollcall-contact", &this.start_hub(config, &hosts)?)?;
        }
        launcher.ask(command("barrier_in"))?;
        let contact = read("rollcall-contact")?;
        this.launcher = Some(launcher);
        Ok((this, contact, rank))
    }

    /// Has the launcher end the job. Returns whether there is one, and it was told.
    pub fn abort(&self, status: i32, message: &str) -> bool {
        let words: String = crate::job::text::one_line(message).chars().take(200).collect();
        let abort = command("abort").with("exitcode", status.to_string()).with("message", words.replace(' ', "_"));
        self.launcher.as_ref().is_some_and(|launcher| launcher.tell(&abort).is_ok())
    }

    /// Tells the launcher that we are done. If all is well, rank 0 first waits for the others.
    pub fn finish(&self, all_is_well: bool) {
        if let Some((hub, printer)) = self.hub.lock().unwrap_or_else(PoisonError::into_inner).take() {
            if !all_is_well {
                hub.finish(Duration::from_secs(1));
            }
            let _ = printer.join();
        }
        self.launcher.as_ref().filter(|_| all_is_well).map(|launcher| launcher.ask(command("finalize")));
    }

    fn start_hub(&mut self, config: &Config, hosts: &[String]) -> Result<String> {
        let mut config = config.clone();
        config.set("thread", "no")?;
        if hosts.iter().all(|host| *host == hosts[0]) {
            config.set("interfaces", "127.0.0.1")?;
        }
        let layout = Layout::blocks(HostList::parse(&hosts.join(","))?, hosts.len() as u32)?;
        let hub = Arc::new(Hub::new(&config, Launch { name: "peers".into(), layout, universe: 0 })?);
        let (contact, printed) = (hub.contact().to_owned(), hub.clone());
        self.hub = Mutex::new(Some((hub, system::spawn("rollcall-hub", move || print_events(&printed))?)));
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

impl Launcher {
    fn tell(&self, message: &Message) -> Result<()> {
        let mut bytes = message.encode();
        while !bytes.is_empty() {
            bytes = bytes.slice(uninterrupted(|| send(self.0, &bytes, MsgFlags::MSG_NOSIGNAL))?..);
        }
        Ok(())
    }

    fn ask(&self, request: Message) -> Result<Message> {
        self.tell(&request)?;
        let (mut decoder, mut buffer) = (Decoder::default(), [0; 2048]);
        loop {
            let length = uninterrupted(|| recv(self.0, &mut buffer, MsgFlags::empty()))?;
            match decoder.next(&mut &buffer[..length])? {
                Some(reply) if reply.number("rc").unwrap_or(0) == 0 => return Ok(reply),
                None if length > 0 => {}
                _ => {
                    return Err(
                        ErrorKind::Unreachable.because(format!("the launcher refused PMI's {}", request.command()))
                    );
                }
            }
        }
    }
}

fn uninterrupted(mut call: impl FnMut() -> nix::Result<usize>) -> Result<usize> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result.map_err(|error| system::error("cannot talk to the launcher on PMI_FD", error)),
        }
    }
}
