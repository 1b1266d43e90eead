//! The server side of the protocol that OpenPMIx's client library speaks.
//!
//! The protocol is not documented, and parts of it change with the library's version rather than
//! with the encoding. Trailing items are ignored, and a command that we do not know is answered
//! with "not supported".

mod codec;
mod job_data;
mod replies;
mod requests;
mod spawn;
pub mod value;

use std::collections::{BTreeMap, BTreeSet};

use bytes::{BufMut, Bytes};
use rustc_hash::FxHashMap;

use self::codec::{Encoding, Reader, Writer};
pub use self::job_data::JobData;
use self::replies::Pending;
pub use self::replies::death_notice;
use crate::client::call::{Call, Notification, Reply};
use crate::client::session::{self, Context, Effect};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::{NamespaceId, Process, Rank};
use crate::limits;
use crate::util::chunks::{fill, total_length};
use std::sync::{Arc, Mutex, PoisonError};

/// The ranks that stand for no rank in particular, for all, and for those of this node.
const UNDEFINED: Rank = Rank(u32::MAX);
const WILDCARD: Rank = Rank(u32::MAX - 1);
const LOCAL_NODE: Rank = Rank(u32::MAX - 2);

const HEADER: usize = 16;
/// libpmix 6 sends its whole command line.
const LONGEST_HELLO: usize = 4 << 20;
const HELLO_TAG: u32 = u32::MAX;

/// One client's connection.
#[derive(Debug)]
pub struct Session {
    /// Shared by all sessions of the node.
    job_data: Arc<Mutex<JobData>>,
    header: Vec<u8>,
    body: Vec<u8>,
    /// Known once the client has said hello.
    rank: Option<Rank>,
    encoding: Encoding,
    version: [u32; 3],
    /// Each with the size of the request that it keeps alive.
    pending: BTreeMap<u32, (Pending, usize)>,
    /// The sizes of those requests, and of the ones that made groups.
    kept: usize,
    /// The version up to which the client has each rank's keys.
    versions: FxHashMap<Process, u64>,
    /// The other namespaces whose job data it has.
    told: BTreeSet<NamespaceId>,
    /// The members of its groups, in group order, and the size of each one's request.
    groups: BTreeMap<String, (Vec<(String, Rank)>, usize)>,
}

impl session::Session for Session {
    fn handle_bytes(&mut self, bytes: &[u8], context: &mut Context<'_>) -> Result<()> {
        self.receive(bytes, context)
    }

    fn handle_reply(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()> {
        self.answer(tag, reply, context)
    }

    fn handle_notification(&mut self, notification: &Notification, context: &mut Context<'_>) {
        self.notification(notification, context.effects);
    }

    fn held_bytes(&self) -> usize {
        self.held()
    }

    fn cached_versions(&self) -> Vec<(Process, u64)> {
        self.versions
            .iter()
            .map(|(owner, version)| (*owner, *version))
            .collect()
    }
}

impl Session {
    /// A connection that has not said hello yet.
    pub fn new(job_data: Arc<Mutex<JobData>>) -> Self {
        Self {
            job_data,
            header: Vec::new(),
            body: Vec::new(),
            rank: None,
            encoding: Encoding::V41,
            version: [0; 3],
            pending: BTreeMap::new(),
            kept: 0,
            versions: FxHashMap::default(),
            told: BTreeSet::new(),
            groups: BTreeMap::new(),
        }
    }
}

impl Session {
    /// Takes bytes from the client. After an error the connection is of no more use.
    pub fn receive(&mut self, mut bytes: &[u8], context: &mut Context<'_>) -> Result<()> {
        while !bytes.is_empty() && fill(&mut self.header, HEADER, &mut bytes) {
            // Only the hello's header is in the host's byte order.
            let word = |at: usize| [0, 1, 2, 3].map(|index| self.header[at + index]);
            let (tag, length, longest) = match self.rank {
                None => (
                    u32::from_ne_bytes(word(4)),
                    u32::from_ne_bytes(word(8)) as usize,
                    LONGEST_HELLO,
                ),
                Some(_) => (
                    u32::from_be_bytes(word(4)),
                    u32::from_be_bytes(word(8)) as usize,
                    limits::MESSAGE,
                ),
            };
            if self.rank.is_none() != (tag == HELLO_TAG) {
                return Err(invalid("it does not speak PMIx"));
            }
            if self.body.capacity() == 0 {
                limits::check("bytes in a PMIx request", length, longest)?;
                limits::reserve(&mut self.body, length)?;
            }
            if fill(&mut self.body, length, &mut bytes) {
                self.header.clear();
                let body = Bytes::from(std::mem::take(&mut self.body));
                match self.rank {
                    None => self.hello(&body, context)?,
                    // Heartbeats have no body, and want no reply.
                    Some(_) if body.is_empty() => {}
                    Some(_) => self.request(tag, body, context)?,
                }
            }
        }
        Ok(())
    }

    /// The bytes of the requests that are not yet whole, or not yet answered.
    pub fn held(&self) -> usize {
        self.body.len() + self.kept
    }

    /// The credential in a hello is only the client's word. The kernel has vouched for it already.
    fn hello(&mut self, body: &Bytes, context: &mut Context<'_>) -> Result<()> {
        fn text(reader: &mut Reader) -> Result<String> {
            let length = reader
                .rest
                .iter()
                .position(|byte| *byte == 0)
                .unwrap_or(reader.rest.len());
            Ok(String::from_utf8_lossy(&reader.raw(length + 1)?[..length]).into_owned())
        }
        let mut reader = Reader::new(body.clone(), Encoding::V3);
        let mut read = || {
            text(&mut reader)?;
            let credential = reader.rank()?;
            reader.raw(credential.0 as usize)?;
            if reader.byte()? != 0 {
                return Err(invalid("it is a PMIx tool or launcher, not a rank"));
            }
            if text(&mut reader)? != context.here.namespace.name {
                return Err(invalid("it is a rank of another job"));
            }
            let rank = reader.rank()?;
            let version = text(&mut reader)?;
            let mut numbers = version
                .split(|c: char| !c.is_ascii_digit())
                .map(|number| number.parse().unwrap_or(0));
            self.version = [(); 3].map(|()| numbers.next().unwrap_or(0));
            self.encoding = match (text(&mut reader)?.as_str(), reader.byte()?) {
                ("v3", 1) => Encoding::V3,
                ("v41", 1) => Encoding::V41,
                (other, _) => {
                    return Err(ErrorKind::Unsupported.because(format!(
                        "its libpmix {version} wants encoding {other}, or type tags"
                    )));
                }
            };
            Ok(rank)
        };
        let rank =
            read().inspect_err(|error| context.effects.push(replies::greeting(Some(error))))?;
        self.rank = Some(rank);
        self.call(HELLO_TAG, Call::Join(rank), (Pending::Hello, 0), context)
    }

    fn call(
        &mut self,
        tag: u32,
        call: Call,
        pending: (Pending, usize),
        context: &mut Context<'_>,
    ) -> Result<()> {
        limits::check("unanswered requests", self.pending.len(), limits::PENDING)?;
        self.kept += pending.1;
        self.kept -= self
            .pending
            .insert(tag, pending)
            .map_or(0, |(_, size)| size);
        context.effects.push(Effect::Call(tag, call));
        Ok(())
    }

    fn write(
        &self,
        tag: u32,
        effects: &mut Vec<Effect>,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) {
        let mut writer = Writer::new(self.encoding);
        body(&mut writer);
        let mut message = writer.finish();
        let mut header = Vec::with_capacity(HEADER);
        [0, tag, total_length(&message) as u32, 0]
            .into_iter()
            .for_each(|word| header.put_u32(word));
        message.insert(0, header.into());
        effects.push(Effect::Write(message));
    }

    fn job_data(
        &self,
        namespace: &crate::job::world::Namespace,
        context: &mut Context<'_>,
    ) -> Bytes {
        self.job_data
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .of(
                namespace,
                context.here,
                self.encoding,
                self.version >= [5, 0, 7],
            )
    }
}
