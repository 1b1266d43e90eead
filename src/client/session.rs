//! The one interface through which every client protocol meets its node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;

use bytes::Bytes;

use super::call::{Call, KeyValue, Notification, Reply};
use crate::error::Result;
use crate::job::world::{Namespace, World};
use crate::job::{CommandLine, NodeId, Process, Rank};
use crate::topology::Topology;
use crate::util::chunks::Chunks;

/// The tag of a call whose answer a session drops. libpmix numbers its requests from 101.
pub const UNANSWERED: u32 = 0;

/// The server side of one client's connection. It turns requests into [`Call`]s, and the node's
/// replies into bytes. After an error, the node closes the connection.
pub trait Session: Debug + Send {
    /// Takes bytes from the client.
    fn handle_bytes(&mut self, bytes: &[u8], context: &mut Context<'_>) -> Result<()>;

    /// Takes the node's reply to the call that was made under `tag`. Every call gets exactly one.
    fn handle_reply(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()>;

    /// Takes an event that the client subscribed to.
    fn handle_notification(&mut self, _notification: &Notification, _context: &mut Context<'_>) {}

    /// Says that its [`Context`] will show a [`NodeInfo`] of its own from now on, so nothing that is
    /// made from that may be shared with other sessions.
    fn isolate(&mut self) {}

    /// The bytes of requests that are not yet whole or not yet answered. They count against a quota.
    fn held_bytes(&self) -> usize {
        0
    }

    /// What the client's library has cached of other ranks' keys.
    fn cached_copies(&self) -> Vec<CachedCopy> {
        Vec::new()
    }
}

/// Keys of one rank that a client's library reads again without asking its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedCopy {
    /// Whose they are.
    pub owner: Process,
    /// The owner's version when they were read.
    pub version: u64,
    /// The one key that it holds. `None` if it holds them all.
    pub only_key: Option<Bytes>,
}

/// What a session works with while it handles one input.
pub struct Context<'a> {
    /// What the node knows.
    pub here: &'a NodeInfo,
    /// Where the session puts its calls and its bytes for the client.
    pub effects: &'a mut Vec<Effect>,
    /// While it handles the answer to a get: other keys that it may add to its reply.
    pub keys: Option<&'a mut dyn CurrentKeys>,
}

/// The keys that a node has up to date, and that a program which still runs has put.
pub trait CurrentKeys {
    /// The version of a rank's keys, if they are among them.
    fn version(&mut self, owner: Process) -> Option<u64>;

    /// Those keys of such a rank that changed after a version.
    fn changes(&self, owner: Process, since: u64) -> Vec<KeyValue>;
}

/// What a session wants done.
#[derive(Debug)]
pub enum Effect {
    /// The node replies to the call under this tag.
    Call(u32, Call),
    /// Bytes for the client.
    Write(Chunks),
    /// A line for the user about this client, which is printed once for each topic.
    Warn {
        /// Names the kind of trouble.
        topic: &'static str,
        /// What follows the rank's description, such as `asked for a group invitation`.
        text: String,
    },
}

/// What a node knows about its job and its machine.
#[derive(Debug)]
pub struct NodeInfo {
    /// The node.
    pub node: NodeId,
    /// The namespace that it serves.
    pub namespace: Arc<Namespace>,
    /// That namespace, and any other that its ranks have named.
    pub world: World,
    /// The machine.
    pub machine: Machine,
    /// The CPUs that each of its ranks was started on, where the launcher has said.
    pub bindings: BTreeMap<Rank, Vec<u32>>,
    /// The command line of each program of the layout, where the launcher has said.
    pub command_lines: BTreeMap<u32, CommandLine>,
    /// Its ranks that run in a container, and so may not see the machine's files.
    pub contained: BTreeSet<Rank>,
    /// The ranks that have died in a job that continues without them.
    pub dead: BTreeSet<Process>,
}

impl NodeInfo {
    /// A node that does not know its namespace yet.
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            namespace: Arc::new(Namespace::unknown()),
            world: World::default(),
            machine: Machine::default(),
            bindings: BTreeMap::new(),
            command_lines: BTreeMap::new(),
            contained: BTreeSet::new(),
            dead: BTreeSet::new(),
        }
    }

    /// The name of this node's host.
    pub fn host_name(&self) -> String {
        self.world.host(self.node)
    }

    /// The file that holds the machine's topology, if there is one that this rank can read.
    pub fn topology_file(&self, rank: Rank) -> Option<&String> {
        if self.contained.contains(&rank) {
            return None;
        }
        self.machine.topology_file.as_ref()
    }
}

/// Facts about a machine that only the runtime can find out.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The hardware, if hwloc is there.
    pub topology: Option<Topology>,
    /// A file that holds the same.
    pub topology_file: Option<String>,
    /// The job's temporary directory.
    pub directory: Option<String>,
    /// The CPUs of the launcher, which its ranks inherit unless they are bound.
    pub cpus: Vec<u32>,
}
