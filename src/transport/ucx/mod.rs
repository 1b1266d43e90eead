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

use bytes::{Buf, BufMut, Bytes};

use self::worker::{HEADER, LONGEST_MESSAGE, News, Worker};
use super::{Receiver, system};
use crate::error::{ErrorKind, Result};
use crate::link::{Cause, ConnectionId};
use crate::settings::Settings;
use crate::util::chunks::{Chunks, take_front};

/// Twice a link's window: more cannot be early in good faith.
const MOST_EARLY_BYTES: usize = 8 << 20;
/// How many rounds of progress UCX gets before the sockets have their turn.
const ROUNDS_PER_TURN: usize = 64;
/// In place of a message's number, closes the channel.
const CLOSE: u64 = u64::MAX;

#[derive(Default)]
struct Channel {
    token: u64,
    /// `None` until the other end has proved itself.
    address: Option<Bytes>,
    sent: u64,
    received: u64,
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
        let worker =
            system::on_own_thread(move || Worker::start(&settings)).map_err(|error| match error
                .kind
            {
                ErrorKind::System => error.kind.because(format!(
                    "{error}; check ROLLCALL_UCX_TLS and ROLLCALL_UCX_NET_DEVICES"
                )),
                _ => error,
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
        self.worker.address.clone()
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.worker.descriptor
    }

    pub(super) fn has(&self, id: ConnectionId) -> bool {
        self.channels.by_id.contains_key(&id)
    }

    pub(super) fn dial(&mut self, id: ConnectionId, address: Bytes) {
        self.is_awake = true;
        if !self.has(id) {
            match system::random() {
                Ok(token) => self.channels.open(id, u64::from_ne_bytes(token)),
                Err(error) => self.channels.ended.push((id, Cause::Failed(error.message))),
            }
        }
        self.channels
            .by_id
            .entry(id)
            .and_modify(|channel| channel.address = Some(address));
    }

    pub(super) fn write(&mut self, id: ConnectionId, bytes: Chunks) {
        let mut rest: VecDeque<_> = bytes
            .into_iter()
            .filter(|piece| !piece.is_empty())
            .collect();
        while let Some(channel) = self
            .channels
            .by_id
            .get_mut(&id)
            .filter(|_| !rest.is_empty())
        {
            let data = take_front(&mut rest, LONGEST_MESSAGE).collect();
            channel.sent += 1;
            let number = channel.sent - 1;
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

    pub(super) fn is_behind(&self) -> bool {
        self.is_awake
    }

    /// Lets UCX work until it is idle or has had its turn. Returns whether the receiver was told anything.
    pub(super) fn progress(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut any = false;
        // What has arrived is answered first. The worker is put to sleep on the next call.
        for _ in 0..ROUNDS_PER_TURN {
            if !self.is_awake || any {
                break;
            }
            self.is_awake = !self.worker.progress(|news| {
                any = true;
                self.channels.take(news, receiver);
            });
        }
        any |= !self.channels.ended.is_empty();
        self.channels
            .ended
            .drain(..)
            .for_each(|(id, cause)| receiver.closed(id, cause));
        any
    }

    fn send(&mut self, id: ConnectionId, number: u64, data: Chunks) {
        let Some(Channel {
            token,
            address: Some(address),
            ..
        }) = self.channels.by_id.get(&id)
        else {
            return;
        };
        let mut header = [0; HEADER];
        let mut fields = header.as_mut_slice();
        [*token, number]
            .into_iter()
            .for_each(|field| fields.put_u64_le(field));
        self.is_awake = true;
        if let Err(error) = self.worker.send(address, header, data) {
            self.channels.end(id, Cause::Failed(error.message));
        }
    }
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
        self.by_id
            .remove(&id)
            .and_then(|channel| self.by_token.remove(&channel.token));
    }

    fn end(&mut self, id: ConnectionId, cause: Cause) {
        self.remove(id);
        self.ended.push((id, cause));
    }

    fn take(&mut self, news: News<'_>, receiver: &mut impl Receiver) {
        let (header, data) = match news {
            News::Message(header, data) => (header, data),
            News::Failure(address, error) => {
                let affected = self
                    .by_id
                    .iter()
                    .filter(|(_, channel)| channel.address.as_ref() == Some(&address));
                for id in affected.map(|(id, _)| *id).collect::<Vec<_>>() {
                    self.end(id, Cause::Failed(error.message.clone()));
                }
                return;
            }
        };
        let mut fields = header.as_slice();
        let (token, number) = (fields.get_u64_le(), fields.get_u64_le());
        if number == 0 && !self.by_token.contains_key(&token) {
            self.open(receiver.accepted_ucx(), token);
        }
        let Some((id, channel)) = self
            .by_token
            .get(&token)
            .and_then(|id| Some((*id, self.by_id.get_mut(id)?)))
        else {
            return;
        };
        if number == CLOSE {
            return self.end(id, Cause::Closed);
        } else if number != channel.received {
            let held: usize = channel.early.values().map(|early| early.len() + 64).sum();
            if channel.address.is_none() || held + data.len() > MOST_EARLY_BYTES {
                return self.end(id, Cause::Failed("its messages are out of order".into()));
            }
            channel.early.insert(number, data.to_vec());
            return;
        }
        receiver.received(id, data);
        channel.received += 1;
        while let Some(data) = channel.early.remove(&channel.received) {
            receiver.received(id, &data);
            channel.received += 1;
        }
    }
}
