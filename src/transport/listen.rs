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
    /// They do not block.
    pub sockets: Vec<Socket>,
    /// Likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// The addresses of the interfaces that are up, with their names. Link-local ones are left out,
/// since they mean nothing without their interface.
pub fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = nix::ifaddrs::getifaddrs()
        .map_err(|error| system::error("cannot list the network interfaces", error))?;
    let usable = all
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|interface| {
            let address = interface.address?;
            let six = address
                .as_sockaddr_in6()
                .map(|six| six.ip())
                .filter(|six| !six.is_unicast_link_local())
                .map(IpAddr::from);
            Some((
                interface.interface_name,
                address
                    .as_sockaddr_in()
                    .map(|four| four.ip().into())
                    .or(six)?,
            ))
        });
    Ok(usable.collect())
}

/// Listens as the settings say, or with `loopback_only` where only this machine can call.
pub fn listen(settings: &Settings, loopback_only: bool) -> Result<Listeners> {
    let mut chosen = vec![IpAddr::from(Ipv4Addr::LOCALHOST)];
    if !loopback_only {
        let allowed = interfaces()?
            .into_iter()
            .filter(|(name, address)| settings.interfaces.allows(name, *address));
        chosen = allowed.map(|(_, address)| address).collect();
    }
    chosen.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    let first = *chosen
        .first()
        .ok_or_else(|| invalid("ROLLCALL_INTERFACES matches no interface that is up"))?;
    // To another machine, our loopback address is its own.
    chosen.retain(|address| !address.is_loopback() || *address == first);
    chosen.truncate(Contact::MOST_ADDRESSES);

    if settings.interfaces.is_any() && !first.is_loopback() {
        let any = if chosen.iter().any(IpAddr::is_ipv6) {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let (socket, bound) = bind(any, settings.ports.clone())?;
        let addresses = chosen
            .into_iter()
            .map(|address| SocketAddr::new(address, bound.port()))
            .collect();
        return Ok(Listeners {
            sockets: vec![socket],
            addresses,
        });
    }
    let (bound, failed): (Vec<_>, Vec<_>) = chosen
        .into_iter()
        .map(|address| bind(address, settings.ports.clone()))
        .partition(Result::is_ok);
    if let Some(Err(error)) = failed.into_iter().next().filter(|_| bound.is_empty()) {
        return Err(error);
    }
    let (sockets, addresses) = bound.into_iter().flatten().unzip();
    Ok(Listeners { sockets, addresses })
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
        match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, from)) => {
                return Ok(from.as_socket().map(|from| {
                    (
                        socket,
                        SocketAddr::new(from.ip().to_canonical(), from.port()),
                    )
                }));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted
                ) => {}
            Err(error) => return Err(system::error("cannot accept a connection", error)),
        }
    }
}
