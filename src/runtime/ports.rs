//! The loopback ports that a node's clients connect to. Only the job's user is let in.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use mio::{Registry, Token};
use socket2::Socket;

use super::engine::{FIRST_ROLE_TOKEN, watch};
use super::socket_owner;
use crate::error::Result;
use crate::job::Rank;
use crate::transport::listen;

/// What a port is for.
#[derive(Clone, Copy, Debug)]
pub enum Service {
    Pmix,
    /// `PMI_PORT`, as this rank was told it.
    Pmi(Rank),
}

/// A new connection of the job's user.
#[derive(Debug)]
pub struct Arrival {
    pub service: Service,
    pub socket: Socket,
    /// The inode of the client's end of the connection.
    pub inode: u32,
}

#[derive(Debug)]
struct Port {
    service: Service,
    listener: Socket,
    address: SocketAddr,
}

#[derive(Debug)]
pub struct Ports {
    user: u32,
    /// A port's token is its index, counted from [`FIRST_ROLE_TOKEN`].
    open: Vec<Port>,
}

impl Ports {
    pub fn new(user: u32) -> Self {
        let open = Vec::new();
        Self { user, open }
    }

    /// Returns the port's number.
    pub fn open(&mut self, service: Service, registry: &Registry) -> Result<u16> {
        let (listener, address) = listen::bind(Ipv4Addr::LOCALHOST.into(), None)?;
        let token = Token(FIRST_ROLE_TOKEN + self.open.len());
        watch(registry, listener.as_raw_fd(), token)?;
        self.open.push(Port {
            service,
            listener,
            address,
        });
        Ok(address.port())
    }

    /// The next connection to the port with this token.
    pub fn accept(&self, token: usize) -> Result<Option<Arrival>> {
        let Some(port) = self.open.get(token - FIRST_ROLE_TOKEN) else {
            return Ok(None);
        };
        while let Some((socket, from)) = listen::accept(&port.listener)? {
            match socket_owner::find(from, port.address)? {
                Some(client) if client.uid == self.user => {
                    return Ok(Some(Arrival {
                        service: port.service,
                        socket,
                        inode: client.inode,
                    }));
                }
                client => tracing::debug!(?client, "refused a client that is not the job user's"),
            }
        }
        Ok(None)
    }

    pub fn close_all(&mut self) {
        self.open.clear();
    }
}
