//! The direct-connect layer inside a program: a node whose only rank is the caller.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;

use super::bootstrap::Bootstrap;
use super::driver::Driver;
use super::server::Server;
use super::{Config, node, pmi_client, registration};
use crate::client::call::{
    Answer, Call, Collect, Fence, Get, KeyValue, Operation, Owner, Reply, RequestId, Scope, Wait,
};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::Rank;
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::limits;
use crate::link::Route;
use crate::node::Message;
use crate::pmix::value::Value;
use crate::util::time::Time;

/// How long an abort waits to hear that the job has ended.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

/// What a call that timed out is resumed by.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Resumable {
    Fence,
    Get(u32, Bytes),
}

#[derive(Default)]
struct Calls {
    last_tag: u32,
    resumable: BTreeMap<Resumable, RequestId>,
    has_left: bool,
}

/// One rank of a job, with links of its own to the others.
///
/// Any thread may call it at any time. A timeout of `None` waits for ever.
pub struct Peer {
    driver: Driver<Server>,
    namespace: Arc<Namespace>,
    rank: u32,
    client: u64,
    calls: Mutex<Calls>,
    timeout: Duration,
    long_wait_notice: Duration,
    bootstrap: Option<Bootstrap>,
}

impl Peer {
    /// Joins the job of a hub whose layout puts rank `r` alone on node `r`. Host names may repeat.
    pub fn join(config: &Config, contact: &str, rank: u32) -> Result<Self> {
        let driver = registration::register(config, contact, rank)?;
        let (namespace, client) = driver.call(|server, _, now| {
            let here = server.node.info();
            if !here.namespace.ranks_on(here.node).eq([Rank(rank)]) {
                let error = invalid(format!(
                    "a peer needs a node of its own: the hub's layout must put rank {rank} alone on node {rank}"
                ));
                server.node.fail(&error, now);
                return Err(error);
            }
            Ok((here.namespace.clone(), server.node.direct_client()))
        })?;
        let peer = Self {
            driver,
            namespace,
            rank,
            client,
            calls: Mutex::default(),
            timeout: config.settings().timeout,
            long_wait_notice: config.settings().long_wait_notice(),
            bootstrap: None,
        };
        peer.call(Call::Join(Rank(rank))).map(|()| peer)
    }

    /// Joins with `ROLLCALL_CONTACT` and `ROLLCALL_RANK` if they are set, else through the launcher's
    /// PMI, else as a job of one. In the last two cases rank 0 runs the hub and prints its messages.
    pub fn join_from_environment(config: &Config) -> Result<Self> {
        if let Ok(contact) = std::env::var("ROLLCALL_CONTACT") {
            return Self::join(config, &contact, pmi_client::number("ROLLCALL_RANK")?);
        }
        let (bootstrap, contact, rank) = Bootstrap::new(config)?;
        let mut peer = Self::join(config, &contact, rank)?;
        peer.bootstrap = Some(bootstrap);
        Ok(peer)
    }

    /// Our rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.namespace.layout.size()
    }

    /// A rank's host.
    pub fn host(&self, rank: u32) -> Option<String> {
        self.namespace.host(self.namespace.node_of(Rank(rank))?)
    }

    /// Sets one of our keys. Others are sure to see it after the next fence.
    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        limits::check("bytes in a value", value.len(), limits::VALUE)?;
        let entry = KeyValue {
            key: checked_key(key)?,
            value: Value::bytes(value).0,
        };
        self.call(Call::Commit(vec![(Scope::Global, entry)]))
    }

    /// Waits for every rank. After a timeout we are still in the fence, and the next call resumes it.
    pub fn fence(&self, collect: bool, timeout: Option<Duration>) -> Result<()> {
        let fence = Fence {
            operation: Operation::Plain,
            participants: Participants::all(&self.namespace),
            collect: if collect { Collect::Yes } else { Collect::No },
            timeout: None,
        };
        self.resume(Resumable::Fence, Call::Fence(fence), timeout)?;
        Ok(())
    }

    /// Reads a rank's key. It waits for that rank's first put, and then 2 s for this key. After a
    /// timeout, the next call for the same key resumes it.
    pub fn get(&self, rank: u32, key: &[u8], timeout: Option<Duration>) -> Result<Bytes> {
        if rank >= self.size() {
            let size = self.size();
            return Err(invalid(format!("there is no rank {rank} among {size}")));
        }
        let key = checked_key(key)?;
        let get = Get {
            owner: Owner::Process(self.namespace.process(Rank(rank))),
            key: Some(key.clone()),
            wait: Wait::Briefly,
            refresh: false,
            others_since: None,
        };
        let value = match self.resume(Resumable::Get(rank, key), Call::Get(get), timeout)? {
            Answer::Values { entries, .. } => entries
                .into_iter()
                .next()
                .and_then(|entry| Value(entry.value).as_bytes()),
            _ => None,
        };
        value.ok_or_else(|| invalid("the value is neither bytes nor text"))
    }

    /// Sends a copy of `data`, once the receiver has space. Nothing was sent if this would block.
    pub fn send(&self, rank: u32, tag: u32, data: &[u8], timeout: Option<Duration>) -> Result<()> {
        let attempt = |server: &mut Server, _| {
            self.check(server)?;
            let (from, to) = (Rank(self.rank), Rank(rank));
            Ok(server.node.send_message(from, to, tag, data)?.then_some(()))
        };
        let mut sent = self.driver.send(rank, data.len(), attempt)?;
        if sent.is_none() {
            let subject = || format!("for rank {rank} to receive what was sent to it");
            sent = self.wait(timeout, subject, attempt)?;
        }
        sent.ok_or_else(|| {
            let reason = format!("rank {rank} has not yet received what was sent before");
            ErrorKind::WouldBlock.because(reason)
        })
    }

    /// Takes the next message from any rank.
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Message> {
        let attempt = |server: &mut Server, _| {
            let message = server.node.poll_message();
            if message.is_none() {
                self.check(server)?;
            }
            Ok(message)
        };
        let message = self.wait(timeout, || "for a message".into(), attempt)?;
        message.ok_or_else(|| ErrorKind::Timeout.because("no message came in time"))
    }

    /// How a rank is reached, and what was tried.
    pub fn route(&self, rank: u32) -> Route {
        let Some(node) = self.namespace.node_of(Rank(rank)) else {
            return Route::default();
        };
        let route = self
            .driver
            .call(|server, _, _| Ok(server.node.links().route(node)));
        route.unwrap_or_default()
    }

    /// Dials every address of a rank afresh. The results show in [`Self::route`].
    pub fn probe(&self, rank: u32) {
        if let Some(node) = self.namespace.node_of(Rank(rank)) {
            // A peer that has failed says so in its next call.
            let _ = self.driver.call(|server, _, now| {
                server.node.links().probe(node, now);
                Ok(())
            });
        }
    }

    /// Ends the job. This returns, and so do the other ranks' calls, with an error.
    pub fn abort(&self, status: i32, message: &str) -> Result<()> {
        // The launcher is told in place of the hub, or both would print a line.
        if let Some(bootstrap) = &self.bootstrap
            && bootstrap.abort(status, message)
        {
            return Ok(());
        }
        let message = message.into();
        let request = self.begin(Call::Abort { status, message })?;
        self.await_reply(request, Some(ABORT_LIMIT))?;
        Ok(())
    }

    /// Leaves the job, once what we sent has reached its receivers or the hub. Our keys stay readable.
    /// If we run the hub, this waits for the others to leave too.
    pub fn leave(&self) -> Result<()> {
        if self.calls().has_left {
            return Ok(());
        }
        let finalized = self.call(Call::Finalize);
        self.calls().has_left = true;
        let left = node::leave(&self.driver, self.timeout);
        self.driver.shut_down(Server::shut_down);
        if let Some(bootstrap) = &self.bootstrap {
            bootstrap.finish(finalized.is_ok());
        }
        finalized?;
        if !left? {
            return Err(ErrorKind::Unreachable.because("what was sent could not all be delivered"));
        }
        Ok(())
    }

    /// Readable when a call that timed out or would have blocked is worth making again, and until it
    /// has been made.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.driver.descriptor()
    }

    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self, server: &Server) -> Result<()> {
        match server.node.ended() {
            Some(error) => Err(error.clone()),
            None if self.calls().has_left => Err(invalid("the peer has left its job")),
            None => Ok(()),
        }
    }

    /// Waits until `find` finds something. Without a timeout, the user is told once if that takes long.
    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        subject: impl FnOnce() -> String,
        mut find: impl FnMut(&mut Server, Time) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let first_limit = timeout.unwrap_or(self.long_wait_notice);
        let found = self.driver.wait(Some(first_limit), &mut find)?;
        if found.is_some() || timeout.is_some() {
            return Ok(found);
        }
        self.driver.call(|server, _, now| {
            let process = self.namespace.process(Rank(self.rank));
            let who = server.node.info().world.describe(process);
            let seconds = first_limit.as_secs_f64();
            let text = format!("{who} has waited {seconds} s {}", subject());
            server.node.warn("wait for a peer", text, now);
            Ok(())
        })?;
        self.driver.wait(None, find)
    }

    /// Makes a call that the node answers without the network.
    fn call(&self, call: Call) -> Result<()> {
        let request = self.begin(call)?;
        self.await_reply(request, None)?.transpose()?;
        Ok(())
    }

    fn resume(&self, name: Resumable, call: Call, timeout: Option<Duration>) -> Result<Answer> {
        // Taken out while we wait, so that another thread's call is one of its own.
        let pending = self.calls().resumable.remove(&name);
        let request = match pending {
            Some(request) => request,
            None => self.begin(call)?,
        };
        let Some(reply) = self.await_reply(request, timeout)? else {
            self.calls().resumable.insert(name, request);
            let reason = "the call timed out; make it again to resume it";
            return Err(ErrorKind::Timeout.because(reason));
        };
        if name == Resumable::Fence {
            self.abandon_gets()?;
        }
        reply
    }

    /// A get from before a fence must not answer for one after it.
    fn abandon_gets(&self) -> Result<()> {
        let requests = std::mem::take(&mut self.calls().resumable);
        if requests.is_empty() {
            return Ok(());
        }
        self.driver.call(|server, _, _| {
            for request in requests.into_values() {
                server.node.abandon(request);
            }
            Ok(())
        })
    }

    fn begin(&self, call: Call) -> Result<RequestId> {
        self.driver.call(|server, _, now| {
            self.check(server)?;
            let mut calls = self.calls();
            calls.last_tag = calls.last_tag.wrapping_add(1);
            let request = RequestId {
                client: self.client,
                tag: calls.last_tag,
            };
            server.node.call(request, call, now);
            Ok(request)
        })
    }

    fn await_reply(&self, request: RequestId, timeout: Option<Duration>) -> Result<Option<Reply>> {
        self.driver.wait(timeout, |server, _| {
            let reply = server.node.take_reply(request);
            if reply.is_none() {
                self.check(server)?;
            }
            Ok(reply)
        })
    }
}

fn checked_key(key: &[u8]) -> Result<Bytes> {
    if key.is_empty() || key.len() > limits::KEY || key.contains(&0) {
        return Err(invalid(format!(
            "a key is 1 to {} bytes, none of them NUL",
            limits::KEY
        )));
    }
    Ok(Bytes::copy_from_slice(key))
}
