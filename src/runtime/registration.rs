//! How a node or a peer begins: it opens its port for other nodes, and registers with the hub.

use std::net::SocketAddr;
use std::sync::Arc;

use super::driver::Driver;
use super::engine::Role;
use super::server::Server;
use super::{Config, hub};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::NodeId;
use crate::job::contact::{Contact, Secret};
use crate::job::world::Namespace;
use crate::limits;
use crate::link::Endpoints;
use crate::node::{Node, Phase, Setup};
use crate::transport::listen::{self, Listeners};
use crate::transport::system;
use crate::util::time::Time;

/// Makes a node, and waits until the hub has told it its namespace.
pub fn register(config: &Config, contact: &str, index: u32) -> Result<Driver<Server>> {
    let driver = start(config, Contact::parse(contact)?, index, None)?;
    driver.wait_ignoring_wakes(None, |server, _| match server.node.ended() {
        Some(error) => Err(error.clone()),
        None if server.node.phase() == Phase::Registering => Ok(None),
        None => Ok(Some(())),
    })?;
    Ok(driver)
}

/// Makes a node that knows its namespace already. Without a contact it has no hub.
pub fn register_in_background(
    config: &Config,
    contact: Option<&str>,
    index: u32,
    namespace: Namespace,
) -> Result<Driver<Server>> {
    let contact = match contact {
        Some(contact) => Contact::parse(contact)?,
        None => Contact {
            secret: Secret(system::random()?),
            first_node: namespace.first_node,
            addresses: Vec::new(),
        },
    };
    start(config, contact, index, Some(Arc::new(namespace)))
}

fn start(
    config: &Config,
    contact: Contact,
    index: u32,
    namespace: Option<Arc<Namespace>>,
) -> Result<Driver<Server>> {
    let id = contact.first_node.0.saturating_add(index);
    if id >= limits::NODES {
        return Err(invalid(format!("there is no node {index}")));
    }
    let settings = config.settings();
    let is_loopback = |address: &SocketAddr| address.ip().is_loopback();
    let is_local_job = contact.addresses.iter().all(is_loopback);
    let (listeners, listen_error) = match listen::listen(settings, is_local_job) {
        Ok(listeners) => (listeners, None),
        // Without a port we can still dial others, or use the relay.
        Err(error) if error.kind == ErrorKind::Exhausted || config.relies_on_scheduler => {
            (Listeners::default(), Some(error))
        }
        Err(error) => return Err(error),
    };
    let setup = Setup {
        identity: hub::identity(NodeId(id), contact.secret, config)?,
        hub: hub_endpoints(contact.addresses, config),
        endpoints: Endpoints {
            addresses: listeners.addresses,
            ucx: None,
        },
        settings: settings.clone(),
        namespace,
        relies_on_scheduler: config.relies_on_scheduler,
        job_settings: config.job_settings(),
        answers_inquiries: true,
    };
    let mut server = Server::new(Node::new(setup, Time::ZERO)?, config);
    if let Some(error) = listen_error {
        server.handle_accept_error(&error, Time::ZERO);
    }
    Driver::new(server, listeners.sockets, config)
}

/// The hub's addresses with the likeliest first. `None` if there is no hub.
fn hub_endpoints(mut addresses: Vec<SocketAddr>, config: &Config) -> Option<Endpoints> {
    let port = addresses.first()?.port();
    if let Some(preferred) = config.hub_address {
        addresses.sort_by_key(|address| address.ip() != preferred);
        // Behind NAT, the hub does not know the address that works.
        if addresses[0].ip() != preferred && config.settings().interfaces.is_any() {
            addresses.insert(0, SocketAddr::new(preferred, port));
        }
    }
    Some(Endpoints {
        addresses,
        ucx: None,
    })
}
