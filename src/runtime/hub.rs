//! A hub on real sockets.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::Duration;

use super::Config;
use super::driver::Driver;
use super::engine::Role;
use crate::error::{Error, Result};
use crate::hub::{self, HubEvent, Launch};
use crate::job::NodeId;
use crate::job::contact::{Contact, Secret};
use crate::job::layout::Layout;
use crate::link::{Action, Identity, Links};
use crate::transport::{Network, listen, system};
use crate::util::time::Time;

/// The launcher's end of a job. Make it before any node, and give the nodes its contact.
///
/// Any thread may call it at any time.
pub struct Hub {
    driver: Driver<Served>,
    contact: Contact,
    encoded_contact: String,
}

struct Served {
    hub: hub::Hub,
    /// Where the timeline goes, until it has.
    trace: Option<PathBuf>,
    user: Option<u32>,
}

/// Who one end of a link is.
pub fn identity(node: NodeId, secret: Secret, config: &Config) -> Result<Identity> {
    let settings = config.settings();
    let instance = u64::from_ne_bytes(system::random()?);
    Ok(Identity {
        node,
        secret,
        instance,
        prefer: settings.transport,
        timeout: settings.timeout,
        memory_limit: settings.memory_limit,
    })
}

impl Hub {
    /// Starts to listen, on the interfaces and ports that the settings allow.
    pub fn new(config: &Config, launch: Launch) -> Result<Self> {
        let (settings, secret) = (config.settings(), Secret(system::random()?));
        let hub = hub::Hub::new(
            identity(NodeId::HUB, secret, config)?,
            launch,
            settings.clone(),
        )?;
        let listeners = listen::listen(settings, false)?;
        let contact = Contact {
            secret,
            first_node: NodeId(0),
            addresses: listeners.addresses,
        };
        let served = Served {
            hub,
            trace: settings.trace.clone(),
            user: config.user,
        };
        Ok(Self {
            driver: Driver::new(served, listeners.sockets, config)?,
            encoded_contact: contact.encode(),
            contact,
        })
    }

    /// What the first namespace's nodes are made with. It holds the job's secret, so keep it off
    /// command lines and out of logs and ranks' environments.
    pub fn contact(&self) -> &str {
        &self.encoded_contact
    }

    /// Waits for an event. `None` if the time is up, or after [`Self::wake`]. After an error the hub
    /// is of no more use, and the job should be ended.
    pub fn next_event(&self, timeout: Option<Duration>) -> Result<Option<HubEvent>> {
        self.driver
            .wait(timeout, |served, _| Ok(served.next_event()))
    }

    /// Ends the current [`Self::next_event`], or else the next.
    pub fn wake(&self) {
        self.driver.wake();
    }

    /// Readable when [`Self::next_event`] should be called with a zero timeout.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.driver.descriptor()
    }

    /// How many nodes have called in.
    pub fn registered(&self) -> u32 {
        self.driver
            .call(|served, _, _| Ok(served.hub.registered()))
            .unwrap_or(0)
    }

    /// Answers [`HubEvent::Spawn`] with where the ranks will run. Returns the contact for their
    /// nodes, which are new ones, numbered from 0, even on hosts that already have one.
    pub fn spawned(&self, id: u64, layout: Layout) -> Result<String> {
        let first_node = self
            .driver
            .call(|served, _, now| served.hub.spawned(id, layout, now))?;
        Ok(Contact {
            first_node,
            ..self.contact.clone()
        }
        .encode())
    }

    /// Answers [`HubEvent::Spawn`] with why it cannot be done.
    pub fn spawn_failed(&self, id: u64, reason: &str) {
        self.tell(|hub, now| hub.spawn_failed(id, reason, now));
    }

    /// Ends the job for the launcher's own reason. [`HubEvent::End`] follows, unless one came first.
    pub fn end(&self, status: i32, message: &str) {
        self.tell(|hub, now| hub.end(status, message, now));
    }

    /// Waits this long at most for the nodes to finish. The events that remain end with
    /// [`HubEvent::Finished`].
    pub fn finish(&self, timeout: Duration) {
        let _ = self.driver.wait_out(Some(timeout), |served, _| {
            Ok(served.hub.is_finished().then_some(()))
        });
        self.tell(|hub, _| hub.finish());
    }

    /// A hub that has failed says so in [`Self::next_event`].
    fn tell(&self, work: impl FnOnce(&mut hub::Hub, Time)) {
        let _ = self
            .driver
            .call(|served, _, now| Ok((work(&mut served.hub, now), ())));
    }
}

impl Served {
    fn next_event(&mut self) -> Option<HubEvent> {
        if let Some(path) = self.trace.take_if(|_| self.hub.is_finished()) {
            let trace = self.hub.trace();
            if let Err(error) = super::files::as_user(self.user, || std::fs::write(&path, trace)) {
                return Some(HubEvent::Message(format!(
                    "cannot write the trace to {path:?}: {error}"
                )));
            }
        }
        self.hub.poll_event()
    }
}

impl Role for Served {
    fn links(&mut self) -> &mut Links {
        &mut self.hub.links
    }

    fn advance(&mut self, _: &mut Network, now: Time) {
        self.hub.advance(now);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.hub.links.poll_action()
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.hub.poll_timeout()
    }

    fn has_news(&self) -> bool {
        self.hub.has_news()
    }

    fn is_over(&self) -> bool {
        self.hub.is_deserted()
    }

    fn fail(&mut self, error: &Error, now: Time) {
        self.hub.end(1, &format!("the launcher: {error}"), now);
    }
}
