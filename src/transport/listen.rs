//! Which addresses and ports a node or hub listens on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nix::net::if_::InterfaceFlags;
use socket2::{Domain, Socket, Type};

use super::system;
use crate::error::{ErrorKind, Result, invalid};
use crate::job::contact::Contact;
use crate::settings::Settings;

/// Every node of a large job calls the hub at once. The kernel caps this at `somaxconn`.
const BACKLOG: i32 = 65535;

/// Listening sockets, and the addresses at which others may find them.
#[derive(Debug, Default)]
pub struct Listeners {
    /// The sockets do not block.
    pub sockets: Vec<Socket>,
    /// Likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// The addresses of the interfaces that are up, with their names. Link-local ones are left out,
/// since they mean nothing without their interface.
pub fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = nix::ifaddrs::getifaddrs()
        .map_err(|error| system::error("cannot list the network interfaces", error))?;
    let mut usable = Vec::new();
    for interface in all.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP)) {
        let Some(address) = interface.address else {
            continue;
        };
        if let Some(v4) = address.as_sockaddr_in() {
            usable.push((interface.interface_name, v4.ip().into()));
        } else if let Some(v6) = address.as_sockaddr_in6()
            && !v6.ip().is_unicast_link_local()
        {
            usable.push((interface.interface_name, v6.ip().into()));
        }
    }
    Ok(usable)
}

/// Listens as the settings say, or with `loopback_only` where only this machine can call.
pub fn listen(settings: &Settings, loopback_only: bool) -> Result<Listeners> {
    let addresses = if loopback_only {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else {
        allowed_addresses(settings)?
    };
    if settings.interfaces.is_any() && !addresses[0].is_loopback() {
        listen_everywhere(&addresses, settings)
    } else {
        listen_on_each(&addresses, settings)
    }
}

/// The addresses to offer, likeliest first. There is at least one.
fn allowed_addresses(settings: &Settings) -> Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    for (name, address) in interfaces()? {
        if settings.interfaces.allows(&name, address) {
            addresses.push(address);
        }
    }
    addresses.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    let Some(&first) = addresses.first() else {
        return Err(invalid(
            "ROLLCALL_INTERFACES matches no interface that is up",
        ));
    };
    // To another machine, our loopback address is its own.
    addresses.retain(|address| !address.is_loopback() || *address == first);
    addresses.truncate(Contact::MOST_ADDRESSES);
    Ok(addresses)
}

/// One socket on the wildcard address serves all of them.
fn listen_everywhere(addresses: &[IpAddr], settings: &Settings) -> Result<Listeners> {
    let wildcard = if addresses.iter().any(IpAddr::is_ipv6) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    let (socket, bound) = bind(wildcard, settings.ports.clone())?;
    let with_port = |address: &IpAddr| SocketAddr::new(*address, bound.port());
    Ok(Listeners {
        sockets: vec![socket],
        addresses: addresses.iter().map(with_port).collect(),
    })
}

/// Fails only if no address can be used.
fn listen_on_each(addresses: &[IpAddr], settings: &Settings) -> Result<Listeners> {
    let mut listeners = Listeners::default();
    let mut first_error = None;
    for address in addresses {
        match bind(*address, settings.ports.clone()) {
            Ok((socket, bound)) => {
                listeners.sockets.push(socket);
                listeners.addresses.push(bound);
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    match first_error {
        Some(error) if listeners.sockets.is_empty() => Err(error),
        _ => Ok(listeners),
    }
}

/// Listens on one address, on a free port of the range or on any.
pub fn bind(address: IpAddr, ports: Option<RangeInclusive<u16>>) -> Result<(Socket, SocketAddr)> {
    let Some(ports) = ports else {
        return bind_to(SocketAddr::new(address, 0))
            .map_err(|error| system::error("cannot listen", error));
    };
    // A random start keeps the steps of a busy machine out of each other's way.
    let start = usize::from(u16::from_ne_bytes(system::random()?)) % ports.len();
    for port in ports.clone().cycle().skip(start).take(ports.len()) {
        match bind_to(SocketAddr::new(address, port)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => return result.map_err(|error| system::error("cannot listen", error)),
        }
    }
    let (first, last) = ports.into_inner();
    Err(ErrorKind::Exhausted.because(format!(
        "out of ports: all of {first}-{last} are in use; widen ROLLCALL_PORTS or SrunPortRange"
    )))
}

fn bind_to(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(address.port() != 0)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Accepted sockets inherit it.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

/// Takes the next connection, and where it comes from.
pub fn accept(listener: &Socket) -> Result<Option<(Socket, SocketAddr)>> {
    loop {
        let (socket, from) = match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok(accepted) => accepted,
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => return Ok(None),
                io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted => continue,
                _ => return Err(system::error("cannot accept a connection", error)),
            },
        };
        let Some(mut from) = from.as_socket() else {
            return Ok(None);
        };
        // An IPv6 listener sees its IPv4 callers at mapped addresses.
        from.set_ip(from.ip().to_canonical());
        return Ok(Some((socket, from)));
    }
}
