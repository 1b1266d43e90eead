//! A hub on real sockets.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::Config;
use super::driver::Driver;
use super::engine::Role;
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::hub::{self, HubEvent, Launch};
use crate::job::NodeId;
use crate::job::contact::{Contact, Secret};
use crate::job::layout::Layout;
use crate::job::world::Namespace;
use crate::link::{Action, Identity, Links};
use crate::settings::{Interfaces, Settings};
use crate::transport::listen::{self, Listeners};
use crate::transport::{Network, system};
use crate::util::time::Time;

/// The launcher's end of a job. Make it before any node, and give the nodes its contact.
///
/// Any thread may call it at any time.
pub struct Hub {
    driver: Driver<Served>,
    contact: Contact,
    encoded_contact: String,
    /// As they were given.
    settings: Settings,
}

struct Served {
    hub: hub::Hub,
    has_written_trace: bool,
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
        let mut hub = hub::Hub::new(
            identity(NodeId::HUB, secret, config)?,
            launch,
            settings.clone(),
        )?;
        if config.relies_on_scheduler {
            hub.rely_on_scheduler(config.adoptable_settings());
        }
        let listeners = open_listeners(config)?;
        let contact = Contact {
            secret,
            first_node: NodeId(0),
            addresses: listeners.addresses,
        };
        let served = Served {
            hub,
            has_written_trace: false,
            user: config.user,
        };
        Ok(Self {
            driver: Driver::new(served, listeners.sockets, config)?,
            encoded_contact: contact.encode(),
            settings: settings.clone(),
            contact,
        })
    }

    /// What the first namespace's nodes are made with. It holds the job's secret, so keep it off
    /// command lines and out of logs and ranks' environments.
    pub fn contact(&self) -> &str {
        &self.encoded_contact
    }

    /// The settings in force. Under a scheduler, the first node to register may have changed some.
    pub fn settings(&self) -> Settings {
        let current = self
            .driver
            .call(|served, _, _| Ok(served.hub.settings().clone()));
        current.unwrap_or_else(|_| self.settings.clone())
    }

    /// The namespace whose nodes are made with this contact, for [`crate::Node::without_waiting`].
    pub fn namespace(&self, contact: &str) -> Result<Namespace> {
        let node = Contact::parse(contact)?.first_node;
        self.driver
            .call(|served, _, _| match served.hub.namespace(node) {
                Some(namespace) => Ok(Namespace::clone(namespace)),
                None => Err(invalid("the contact is not one of this job")),
            })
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
            .call(|served, _, _| served.hub.spawned(id, layout))?;
        Ok(Contact {
            first_node,
            ..self.contact.clone()
        }
        .encode())
    }

    /// Answers [`HubEvent::Spawn`] with why it cannot be done. This may follow [`Self::spawned`], and
    /// does nothing once the ranks have all started.
    pub fn spawn_failed(&self, id: u64, reason: &str) {
        self.with_hub(|hub| hub.spawn_failed(id, reason));
    }

    /// Gives a [`HubEvent::Message`] with this text, unless it has given one before.
    pub(crate) fn warn(&self, text: &str) {
        self.with_hub(|hub| hub.warn(text));
    }

    /// Ends the job for the launcher's own reason. [`HubEvent::End`] follows, unless one came first.
    pub fn end(&self, status: i32, message: &str) {
        self.with_hub(|hub| hub.end(status, message));
    }

    /// Waits this long at most for the nodes to finish. The events that remain end with
    /// [`HubEvent::Finished`].
    pub fn finish(&self, timeout: Duration) {
        let _ = self.driver.wait_ignoring_wakes(Some(timeout), |served, _| {
            Ok(served.hub.is_finished().then_some(()))
        });
        self.with_hub(hub::Hub::finish);
    }

    /// A hub that has failed says so in [`Self::next_event`].
    fn with_hub(&self, work: impl FnOnce(&mut hub::Hub)) {
        let _ = self.driver.call(|served, _, _| {
            work(&mut served.hub);
            Ok(())
        });
    }
}

/// A site's `interfaces` are those of its compute nodes. A login node that has none of them listens
/// on all of its own.
fn open_listeners(config: &Config) -> Result<Listeners> {
    match listen::listen(config.settings(), false) {
        Err(error) if error.kind == ErrorKind::Invalid && config.relies_on_scheduler => {
            let mut settings = config.settings().clone();
            settings.interfaces = Interfaces::default();
            listen::listen(&settings, false)
        }
        result => result,
    }
}

impl Served {
    fn next_event(&mut self) -> Option<HubEvent> {
        if self.hub.is_finished()
            && !self.has_written_trace
            && let Some(path) = &self.hub.settings().trace
        {
            self.has_written_trace = true;
            let write = || std::fs::write(path, self.hub.trace());
            if let Err(error) = super::files::as_user(self.user, write) {
                let text = format!("cannot write the trace to {path:?}: {error}");
                return Some(HubEvent::Message(text));
            }
        }
        self.hub.poll_event()
    }
}

impl Role for Served {
    fn links(&mut self) -> &mut Links {
        self.hub.links()
    }

    fn advance(&mut self, _: &mut Network, now: Time) {
        self.hub.advance(now);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.hub.links().poll_action()
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.hub.poll_timeout()
    }

    fn has_output(&self) -> bool {
        self.hub.has_output()
    }

    fn is_over(&self) -> bool {
        self.hub.is_deserted()
    }

    fn fail(&mut self, error: &Error, _: Time) {
        self.hub.end(1, &format!("the launcher: {error}"));
    }

    fn handle_accept_error(&mut self, error: &Error, _: Time) {
        self.hub.fail_if_used(format!("the launcher: {error}"));
    }
}
