//! Asks the kernel who owns the other end of a loopback connection. PMIx's own credential is only
//! the client's word.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;

use bytes::{Buf, BufMut};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::error::{ErrorKind, Result};
use crate::transport::system;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
const ANY_INTERFACE: u32 = 0;
const NO_COOKIE: u64 = u64::MAX;
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 56;
/// Places in a reply, which is an `nlmsghdr` and an `inet_diag_msg`.
const TYPE_OFFSET: usize = 4;
const STATE_OFFSET: usize = HEADER_BYTES + 1;
const UID_OFFSET: usize = HEADER_BYTES + 64;
const INODE_OFFSET: usize = HEADER_BYTES + 68;

/// The client's end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientSocket {
    /// The user who made it.
    pub uid: u32,
    /// A process that holds it has a link to `socket:[INODE]` in `/proc/PID/fd`.
    pub inode: u32,
}

/// The socket that is connected from `client` to `server`. `None` if it is closed already.
pub fn find(client: SocketAddr, server: SocketAddr) -> Result<Option<ClientSocket>> {
    let (SocketAddr::V4(client), SocketAddr::V4(server)) = (client, server) else {
        return Ok(None);
    };
    if let Some(reply) = query(client, server)? {
        let word = |offset: usize| (&reply[offset..]).get_u32_ne();
        let socket = ClientSocket {
            uid: word(UID_OFFSET),
            inode: word(INODE_OFFSET),
        };
        // A socket that its process has closed has no inode, and is reported as root's.
        let is_open = reply[STATE_OFFSET] == TCP_ESTABLISHED && socket.inode != 0;
        return Ok(is_open.then_some(socket));
    }
    // The kernel gives the same error for a socket that is gone and for a question that it does not
    // know, so it is asked about one that is surely there: our listener.
    if query(server, SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0))?.is_none() {
        return Err(ErrorKind::Unsupported
            .because("the kernel cannot say who a PMIx client is; load its tcp_diag module"));
    }
    Ok(None)
}

/// The kernel's description of one TCP socket, or `None` if it answers with an error.
fn query(local: SocketAddrV4, remote: SocketAddrV4) -> Result<Option<[u8; 512]>> {
    let mut request = Vec::with_capacity(HEADER_BYTES + REQUEST_BYTES);
    request.put_u32_ne((HEADER_BYTES + REQUEST_BYTES) as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    // No sequence number and no port id.
    request.put_u64_ne(0);
    request.put_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.put_u32_ne(1 << TCP_ESTABLISHED);
    request.put_u16(local.port());
    request.put_u16(remote.port());
    for address in [local, remote] {
        // Each field is as long as an IPv6 address.
        request.put_slice(&address.ip().octets());
        request.put_bytes(0, 12);
    }
    request.put_u32_ne(ANY_INTERFACE);
    request.put_u64_ne(NO_COOKIE);

    let failed = |error| system::error("cannot ask the kernel who a PMIx client is", error);
    let kernel = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )
    .map_err(failed)?;
    let mut reply = [0; 512];
    send(kernel.as_raw_fd(), &request, MsgFlags::empty()).map_err(failed)?;
    recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).map_err(failed)?;
    let is_answer = (&reply[TYPE_OFFSET..]).get_u16_ne() == SOCK_DIAG_BY_FAMILY;
    Ok(is_answer.then_some(reply))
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
        let expected = ClientSocket {
            uid: nix::unistd::geteuid().as_raw(),
            inode: nix::sys::stat::fstat(&stream).unwrap().st_ino as u32,
        };
        assert_eq!(find(client, server), Ok(Some(expected)));
        socket2::SockRef::from(&stream)
            .set_linger(Some(std::time::Duration::ZERO))
            .unwrap();
        drop(stream);
        assert_eq!(find(client, server), Ok(None));
    }
}
