//! The peer object, and the messages that it hands out.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use bytes::Bytes;

use super::config::ConfigHandle;
use super::error::{free, guard};
use super::pointer::{self, Backed, array, non_null, output, text, timeout};
use crate::error::{Result, invalid};
use crate::limits;
use crate::{Path, Peer};

/// One process of a job, with its own links to the others.
pub struct PeerHandle(Peer);

/// A value or a message. Only the library makes one.
#[repr(C)]
pub struct MessageRecord {
    /// The bytes, in the buffer that they arrived in. They may have any alignment.
    pub data: *const c_void,
    /// How many there are.
    pub length: usize,
    /// The rank that sent or put them.
    pub rank: u32,
    /// The sender's tag; 0 for a value.
    pub tag: u32,
}

type Message = Backed<MessageRecord, Bytes>;

fn new_message(rank: u32, tag: u32, data: Bytes) -> *mut MessageRecord {
    let record = MessageRecord {
        data: data.as_ptr().cast(),
        length: data.len(),
        rank,
        tag,
    };
    let message = Message {
        record,
        backing: data,
    };
    message.into_raw()
}

fn peer_of(handle: Option<&PeerHandle>) -> Result<&Peer> {
    non_null(handle, "peer").map(|handle| &handle.0)
}

/// Joins a job whose layout has one node for each rank, with rank r on node r. It blocks until the hub
/// has answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_peer_join(
    config: Option<&ConfigHandle>,
    contact: *const c_char,
    rank: u32,
    peer: Option<&mut MaybeUninit<Box<PeerHandle>>>,
) -> c_int {
    let join = || {
        let config = &non_null(config, "config")?.0;
        // SAFETY: the contact is a C string.
        let contact = unsafe { text(contact, "contact") }?;
        Ok(Box::new(PeerHandle(Peer::join(config, contact, rank)?)))
    };
    guard(|| output(peer, "peer", join))
}

/// Joins the job that started this process: by ROLLCALL_CONTACT and ROLLCALL_RANK, or else over PMI,
/// as under `rollcall run`, srun and Hydra. With neither, it makes a job of one. It blocks.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_join_from_environment(
    config: Option<&ConfigHandle>,
    peer: Option<&mut MaybeUninit<Box<PeerHandle>>>,
) -> c_int {
    let join = || {
        let config = &non_null(config, "config")?.0;
        Ok(Box::new(PeerHandle(Peer::join_from_environment(config)?)))
    };
    guard(|| output(peer, "peer", join))
}

/// This peer's rank.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_rank(
    peer: Option<&PeerHandle>,
    rank: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    guard(|| output(rank, "rank", || Ok(peer_of(peer)?.rank())))
}

/// The number of ranks in the job.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_size(
    peer: Option<&PeerHandle>,
    size: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    guard(|| output(size, "size", || Ok(peer_of(peer)?.size())))
}

/// The path that now carries data to a rank: "ucx", "tcp", "relay", or "none". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_path(
    peer: Option<&PeerHandle>,
    rank: u32,
    path: Option<&mut MaybeUninit<*const c_char>>,
) -> c_int {
    let name = || {
        let peer = peer_of(peer)?;
        if rank >= peer.size() {
            return Err(invalid(format!(
                "there is no rank {rank} in a job of {}",
                peer.size()
            )));
        }
        Ok(match peer.route(rank).path {
            Some(Path::Ucx) => c"ucx",
            Some(Path::Tcp) => c"tcp",
            Some(Path::Relay) => c"relay",
            None => c"none",
        })
    };
    guard(|| output(path, "path", || Ok(name()?.as_ptr())))
}

/// Stores a value under a key of this rank's, for others to get. A key has at most 511 bytes, and a
/// value 256 MiB. `value` may be NULL if `length` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_peer_put(
    peer: Option<&PeerHandle>,
    key: *const c_char,
    value: *const c_void,
    length: usize,
) -> c_int {
    guard(|| {
        let peer = peer_of(peer)?;
        // SAFETY: the key is a C string.
        let key = unsafe { pointer::bytes(key, "key") }?;
        // SAFETY: the value has that length.
        let value = unsafe { array(value.cast(), length, limits::VALUE, "value") }?;
        peer.put(key, value)
    })
}

/// Waits until every rank has called it. Values that were put before it can then be got; if `collect`
/// is not 0, they travel with the fence, and otherwise on demand. After ROLLCALL_TIMEOUT the fence is
/// still open: call again to go on waiting.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_fence(
    peer: Option<&PeerHandle>,
    collect: c_int,
    timeout_ms: c_int,
) -> c_int {
    guard(|| peer_of(peer)?.fence(collect != 0, timeout(timeout_ms)))
}

/// Gets a rank's value. It waits for that rank's first put, and then 2 seconds for the key before it
/// gives ROLLCALL_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_peer_get(
    peer: Option<&PeerHandle>,
    rank: u32,
    key: *const c_char,
    timeout_ms: c_int,
    value: Option<&mut MaybeUninit<*mut MessageRecord>>,
) -> c_int {
    let get = || {
        let peer = peer_of(peer)?;
        // SAFETY: the key is a C string.
        let key = unsafe { pointer::bytes(key, "key") }?;
        Ok(new_message(
            rank,
            0,
            peer.get(rank, key, timeout(timeout_ms))?,
        ))
    };
    guard(|| output(value, "value", get))
}

/// Sends up to 256 MiB to a rank. Messages from one rank to another arrive once, and in order. It waits
/// only while the receiver is behind; after ROLLCALL_WOULD_BLOCK nothing was sent. `data` may be NULL if `length` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_peer_send(
    peer: Option<&PeerHandle>,
    rank: u32,
    tag: u32,
    data: *const c_void,
    length: usize,
    timeout_ms: c_int,
) -> c_int {
    guard(|| {
        // SAFETY: the data has that length.
        let data = unsafe { array(data.cast(), length, limits::VALUE, "data") }?;
        peer_of(peer)?.send(rank, tag, data, timeout(timeout_ms))
    })
}

/// Takes the next message, from any rank and with any tag.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_receive(
    peer: Option<&PeerHandle>,
    timeout_ms: c_int,
    message: Option<&mut MaybeUninit<*mut MessageRecord>>,
) -> c_int {
    let receive = || {
        let received = peer_of(peer)?.receive(timeout(timeout_ms))?;
        Ok(new_message(received.from, received.tag, received.data))
    };
    guard(|| output(message, "message", receive))
}

/// A descriptor to poll. When it is readable, repeat what you are waiting for with a timeout of 0. It
/// stays the peer's: do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_descriptor(
    peer: Option<&PeerHandle>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| pointer::descriptor(descriptor, peer_of(peer)?.descriptor()))
}

/// Ends the whole job with this status and message. It returns, and does not exit the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_peer_abort(
    peer: Option<&PeerHandle>,
    status: c_int,
    message: *const c_char,
) -> c_int {
    // SAFETY: the message is a C string.
    guard(|| peer_of(peer)?.abort(status, unsafe { text(message, "message") }?))
}

/// Leaves the job in good order. It blocks until what was sent has been handed over.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_leave(peer: Option<&PeerHandle>) -> c_int {
    guard(|| peer_of(peer)?.leave())
}

/// Frees a peer. One that has not left counts as having died.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_peer_free(peer: Option<Box<PeerHandle>>) {
    free(peer);
}

/// Frees a value or a message. It may outlive its peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_message_free(message: *mut MessageRecord) {
    // SAFETY: the message is one of ours.
    free(unsafe { Message::from_raw(message) });
}
