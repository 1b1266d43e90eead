//! Asks the kernel who owns the other end of a loopback connection. PMIx's own credential is only
//! the client's word.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use bytes::BufMut;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::error::{ErrorKind, Result};
use crate::transport::system;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`, and places in `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const STATE: usize = HEADER + 1;
const UID: usize = HEADER + 64;
const INODE: usize = HEADER + 68;

/// The user whose socket is connected from `client` to `server`. `None` if it is closed already.
pub fn of(client: SocketAddr, server: SocketAddr) -> Result<Option<u32>> {
    let mut request = Vec::with_capacity(HEADER + REQUEST);
    request.put_u32_ne((HEADER + REQUEST) as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_u64_ne(0);
    request.put_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.put_u32_ne(1 << ESTABLISHED);
    request.put_u16(client.port());
    request.put_u16(server.port());
    for address in [client, server] {
        let IpAddr::V4(address) = address.ip() else {
            return Ok(None);
        };
        request.put_slice(&address.octets());
        request.put_bytes(0, 12);
    }
    // Any interface, and no cookie.
    request.put_u32_ne(0);
    request.put_u64_ne(u64::MAX);

    let mut reply = [0; 512];
    let asked = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )
    .and_then(|kernel| {
        send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;
        recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)
    });
    asked.map_err(|error| system::error("cannot ask the kernel who a PMIx client is", error))?;
    let word = |at: usize| u32::from_ne_bytes([0, 1, 2, 3].map(|index| reply[at + index]));
    if u16::from_ne_bytes([reply[4], reply[5]]) == SOCK_DIAG_BY_FAMILY {
        // A socket that its process has closed belongs to nobody, and is reported as root's.
        return Ok((reply[STATE] == ESTABLISHED && word(INODE) != 0).then(|| word(UID)));
    }
    // The kernel gives the same error for a socket that is gone and for a question that it does not
    // know, so it is asked about one that is surely there: our listener.
    match server.port() {
        0 => Err(ErrorKind::Unsupported
            .because("the kernel cannot say who a PMIx client is; load its tcp_diag module")),
        _ => of(server, SocketAddr::from(([0; 4], 0))).map(|_| None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_names_the_owner_of_an_open_socket_only() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = std::net::TcpStream::connect(server).unwrap();
        let client = stream.local_addr().unwrap();
        assert_eq!(
            of(client, server),
            Ok(Some(nix::unistd::geteuid().as_raw()))
        );
        socket2::SockRef::from(&stream)
            .set_linger(Some(std::time::Duration::ZERO))
            .unwrap();
        drop(stream);
        assert_eq!(of(client, server), Ok(None));
    }
}
