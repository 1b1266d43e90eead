//! Byte streams over UCX's active messages, so that links treat UCX as they treat TCP.
//!
//! A channel is named by a random token. Its messages are numbered, because UCX may complete them
//! out of order, and the first one opens it. We answer only at an address that came in an
//! authenticated hello, so a stranger never makes us create an endpoint.

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;
mod library;
mod worker;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use self::worker::{HEADER_BYTES, MAX_MESSAGE_BYTES, Worker, WorkerEvent};
use super::{Receiver, system};
use crate::error::{ErrorKind, Result};
use crate::link::{Cause, ConnectionId};
use crate::settings::Settings;
use crate::util::chunks::{Chunks, take_front};

/// The most that is held of messages that overtook others. It is twice what a link has in flight.
const MAX_EARLY_BYTES: usize = 8 << 20;
/// What holding an early message costs besides its bytes.
const EARLY_OVERHEAD: usize = 64;
/// How many rounds of progress UCX gets before the sockets have their turn.
const ROUNDS_PER_TURN: usize = 64;
/// Starting takes milliseconds, or a few seconds with many adapters.
const START_LIMIT: Duration = Duration::from_secs(60);
/// In place of a message's number, closes the channel.
const CLOSE: u64 = u64::MAX;

#[derive(Default)]
struct Channel {
    token: u64,
    /// `None` until the other end has proved itself.
    address: Option<Bytes>,
    /// Counts of messages.
    sent: u64,
    received: u64,
    /// Messages that overtook others, by their numbers.
    early: BTreeMap<u64, Vec<u8>>,
}

/// One node's UCX worker and its channels.
pub struct Ucx {
    worker: Worker,
    channels: Channels,
    /// Whether the worker may have work that its descriptor will not announce.
    is_awake: bool,
}

#[derive(Default)]
struct Channels {
    by_id: BTreeMap<ConnectionId, Channel>,
    by_token: BTreeMap<u64, ConnectionId>,
    ended: Vec<(ConnectionId, Cause)>,
}

impl Ucx {
    /// Loads UCX if need be, and makes a context and a worker.
    pub fn start(settings: &Settings) -> Result<Self> {
        if !settings.allow_ucx {
            return Err(ErrorKind::Unsupported.because(
                "the site has not allowed it; set RollcallAllowUCX=yes in mpi.conf, or ROLLCALL_TRANSPORT=tcp",
            ));
        }
        let settings = settings.clone();
        let started = system::call_library(START_LIMIT, move || Worker::start(&settings));
        let worker = started.map_err(|mut error| {
            if error.kind == ErrorKind::System {
                error.message += "; check ROLLCALL_UCX_TLS and ROLLCALL_UCX_NET_DEVICES";
            }
            error
        })?;
        Ok(Self {
            worker,
            channels: Channels::default(),
            is_awake: true,
        })
    }

    /// UCX's version, and the transports and devices that it uses.
    pub fn describe(&self) -> String {
        self.worker.describe()
    }

    pub(super) fn address(&self) -> Bytes {
        self.worker.address().clone()
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.worker.descriptor()
    }

    pub(super) fn has_channel(&self, id: ConnectionId) -> bool {
        self.channels.by_id.contains_key(&id)
    }

    /// Opens a channel or, for one that the other end opened, says where to answer.
    pub(super) fn dial(&mut self, id: ConnectionId, address: Bytes) {
        self.is_awake = true;
        if !self.has_channel(id) {
            match system::random() {
                Ok(token) => self.channels.open(id, u64::from_ne_bytes(token)),
                Err(error) => self.channels.ended.push((id, Cause::Failed(error.message))),
            }
        }
        if let Some(channel) = self.channels.by_id.get_mut(&id) {
            channel.address = Some(address);
        }
    }

    pub(super) fn write(&mut self, id: ConnectionId, bytes: Chunks) {
        let mut rest: VecDeque<_> = bytes
            .into_iter()
            .filter(|piece| !piece.is_empty())
            .collect();
        // A send that fails removes the channel.
        while !rest.is_empty()
            && let Some(channel) = self.channels.by_id.get_mut(&id)
        {
            let number = channel.sent;
            channel.sent += 1;
            let data = take_front(&mut rest, MAX_MESSAGE_BYTES).collect();
            self.send(id, number, data);
        }
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        self.send(id, CLOSE, vec![Bytes::from_static(&[0])]);
        self.channels.remove(id);
    }

    pub(super) fn wake(&mut self) {
        self.is_awake = true;
    }

    pub(super) fn is_awake(&self) -> bool {
        self.is_awake
    }

    /// Lets UCX work until it is idle or has had its turn. Returns whether the receiver was given anything.
    pub(super) fn progress(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut has_reported = false;
        for _ in 0..ROUNDS_PER_TURN {
            // Answering what has arrived is more urgent than arming the worker, which the next call does.
            if !self.is_awake || has_reported {
                break;
            }
            let is_armed = self.worker.progress(|event| {
                has_reported = true;
                match event {
                    WorkerEvent::Message(header, data) => {
                        self.channels.handle_message(header, data, receiver);
                    }
                    WorkerEvent::Failure(address, error) => {
                        self.channels.handle_failure(&address, &error.message);
                    }
                }
            });
            self.is_awake = !is_armed;
        }
        for (id, cause) in self.channels.ended.drain(..) {
            has_reported = true;
            receiver.handle_closed(id, cause);
        }
        has_reported
    }

    fn send(&mut self, id: ConnectionId, number: u64, data: Chunks) {
        let Some(channel) = self.channels.by_id.get(&id) else {
            return;
        };
        let Some(address) = &channel.address else {
            return;
        };
        self.is_awake = true;
        if let Err(error) = self
            .worker
            .send(address, header(channel.token, number), data)
        {
            self.channels.end(id, Cause::Failed(error.message));
        }
    }
}

fn header(token: u64, number: u64) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    let mut fields = header.as_mut_slice();
    fields.put_u64_le(token);
    fields.put_u64_le(number);
    header
}

impl Channels {
    fn open(&mut self, id: ConnectionId, token: u64) {
        self.by_token.insert(token, id);
        self.by_id.insert(
            id,
            Channel {
                token,
                ..Channel::default()
            },
        );
    }

    fn remove(&mut self, id: ConnectionId) {
        if let Some(channel) = self.by_id.remove(&id) {
            self.by_token.remove(&channel.token);
        }
    }

    fn end(&mut self, id: ConnectionId, cause: Cause) {
        self.remove(id);
        self.ended.push((id, cause));
    }

    /// The endpoint to an address is gone, and with it every channel that used it.
    fn handle_failure(&mut self, address: &Bytes, reason: &str) {
        let mut affected = Vec::new();
        for (id, channel) in &self.by_id {
            if channel.address.as_ref() == Some(address) {
                affected.push(*id);
            }
        }
        for id in affected {
            self.end(id, Cause::Failed(reason.into()));
        }
    }

    fn handle_message(
        &mut self,
        header: [u8; HEADER_BYTES],
        data: &[u8],
        receiver: &mut impl Receiver,
    ) {
        let mut fields = header.as_slice();
        let token = fields.get_u64_le();
        let number = fields.get_u64_le();
        if number == 0 && !self.by_token.contains_key(&token) {
            self.open(receiver.handle_ucx_accepted(), token);
        }
        let Some(&id) = self.by_token.get(&token) else {
            return;
        };
        let Some(channel) = self.by_id.get_mut(&id) else {
            return;
        };
        if number == CLOSE {
            self.end(id, Cause::Closed);
        } else if number == channel.received {
            receiver.handle_bytes(id, data);
            channel.received += 1;
            while let Some(data) = channel.early.remove(&channel.received) {
                receiver.handle_bytes(id, &data);
                channel.received += 1;
            }
        } else if channel.can_hold(data) {
            channel.early.insert(number, data.to_vec());
        } else {
            self.end(id, Cause::Failed("its messages are out of order".into()));
        }
    }
}

impl Channel {
    /// Nothing is held for one that has not proved itself.
    fn can_hold(&self, data: &[u8]) -> bool {
        let cost = |early: &Vec<u8>| early.len() + EARLY_OVERHEAD;
        let held: usize = self.early.values().map(cost).sum();
        self.address.is_some() && held + data.len() <= MAX_EARLY_BYTES
    }
}
