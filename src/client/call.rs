//! What a rank can ask of its node, and the answers, whichever protocol it speaks.
//!
//! PMIx, PMI-1, PMI-2 and the C ABI all translate to these, which is how they share one store and
//! one fence. Values are opaque here; by convention they are PMIx values in the newer encoding.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, Process, Rank};

/// Names a call until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId {
    /// The client that made it.
    pub client: u64,
    /// The client's own name for it.
    pub tag: u32,
}

/// A request of a rank.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// The rank begins to use the service.
    Join(Rank),
    /// Adds or overwrites the rank's own keys.
    Commit(Vec<(Scope, KeyValue)>),
    /// Waits for a set of ranks.
    Fence(Fence),
    /// Reads a key.
    Get(Get),
    /// Something that the hub answers.
    Ask(Question),
    /// The rank has undone a connect by other means than [`Operation::Disconnect`].
    Disconnected,
    /// Raises an event.
    Notify(Notification),
    /// Asks for events with these codes, or with any code if there are none.
    Subscribe(Vec<i32>),
    /// Stops asking for these; `None` stands for any code.
    Unsubscribe(Vec<Option<i32>>),
    /// Shows text to the user.
    Print(Print),
    /// Has files removed when the node finishes.
    Cleanup(Vec<Cleanup>),
    /// Ends the job.
    Abort {
        /// The launcher's exit status.
        status: i32,
        /// The rank's own words.
        message: String,
    },
    /// The rank is done with the service. It may join again.
    Finalize,
}

/// The successful result of a [`Call`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// There is nothing to add.
    Done,
    /// A fence is over. The number is the same for all participants, and unique in the job.
    Fenced(u64),
    /// The key that was asked for comes first.
    Values {
        /// Whose they are.
        owner: Process,
        /// The owner's version that they are current to.
        version: u64,
        /// Keys and values.
        entries: Vec<KeyValue>,
    },
    /// The published names that were found.
    Names(Vec<Name>),
    /// The namespace that was spawned or asked about.
    Namespace(Arc<Namespace>),
}

/// An answer or the reason why there is none.
pub type Reply = Result<Answer>;

/// A key and its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyValue {
    /// Any bytes.
    pub key: Bytes,
    /// Never decoded on its way between nodes.
    pub value: Bytes,
}

/// Who may read a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Ranks of the same node.
    Local,
    /// Ranks of other nodes.
    Remote,
    /// Both.
    Global,
}

/// One rank's entry into a fence.
#[derive(Clone, Debug, PartialEq)]
pub struct Fence {
    /// Fences with different operations never match.
    pub operation: Operation,
    /// Who must enter, the caller included.
    pub participants: Participants,
    /// Whether the participants' data is wanted.
    pub collect: Collect,
    /// After this the caller leaves again.
    pub timeout: Option<Duration>,
}

/// What a fence is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Operation {
    /// A fence or barrier of any protocol.
    Plain,
    /// The participants' namespaces become connected, so that a failure in one ends the others.
    Connect,
    /// Undoes one [`Self::Connect`].
    Disconnect,
    /// Another collective, by its command and the name that the caller gave it.
    Named(&'static str, Bytes),
}

/// How much a rank wants the participants' data, in ascending order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Collect {
    /// It will fetch what it needs.
    #[default]
    No,
    /// As far as the budget allows.
    Yes,
    /// At any size: PMI's gets name no rank, so there is nobody to fetch from.
    Always,
}

/// A read.
#[derive(Clone, Debug, PartialEq)]
pub struct Get {
    /// Whose key.
    pub owner: Owner,
    /// `None` asks for all of the owner's keys.
    pub key: Option<Bytes>,
    /// What to do while the key is missing.
    pub wait: Wait,
    /// Asks the owner even if this node has a current copy.
    pub refresh: bool,
    /// Also wants the owner's other keys that changed after this version.
    pub others_since: Option<u64>,
}

/// Whose key a [`Get`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// This process's.
    Process(Process),
    /// Any rank's in a namespace.
    Any(NamespaceId),
    /// Any rank's on this node.
    Neighbour,
}

/// How long a missing key or name is waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Wait {
    /// Not at all.
    No,
    /// Until the owner's first commit, and then briefly.
    Briefly,
    /// For the caller's timeout.
    For(Duration),
    /// Without limit.
    Forever,
}

/// A call that only the hub can answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Publishes names. With `once`, the first lookup removes each.
    Publish {
        /// Names and values.
        entries: Vec<KeyValue>,
        /// Whether they can be read only once.
        once: bool,
        /// Whether the caller will now look up another rank's name in return. Callers that publish
        /// the same name then take turns, so that each reads the name that was meant for it.
        exchange: bool,
    },
    /// Looks names up.
    Lookup(Vec<Bytes>, Wait),
    /// Withdraws these names, or all of the caller's if there are none.
    Unpublish(Vec<Bytes>),
    /// Starts a further namespace.
    Spawn(Spawn),
    /// Describes the namespace with this name.
    Namespace(String),
}

/// A published name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Name {
    /// The namespace name and rank of its publisher.
    pub publisher: (String, Rank),
    /// The name and its value.
    pub entry: KeyValue,
}

/// A request to start more ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spawn {
    /// What to run, in rank order.
    pub programs: Vec<Program>,
    /// Keys that the new ranks can read over PMI.
    pub preset: Vec<(Bytes, Bytes)>,
    /// Whether this is `MPI_Comm_spawn`, whose caller goes on to wait for every new rank to join.
    pub awaits_children: bool,
    /// Why no launcher can serve it, such as an info key that we lack. The hub prints it.
    pub refusal: Option<String>,
}

/// One program of a spawn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The executable, then its arguments.
    pub command: Vec<OsString>,
    /// Variables to set, on top of those that the job was launched with.
    pub environment: Vec<(OsString, OsString)>,
    /// The working directory, if the parent chose one.
    pub directory: Option<OsString>,
    /// The hosts that it may run on, each as `n1` or with its slots as `n1:2`. Any, if empty.
    pub hosts: Vec<String>,
    /// A host file that lists the hosts that it may run on.
    pub hostfile: Option<OsString>,
    /// Hosts to add to the job's first, in the same form as `hosts`.
    pub added_hosts: Vec<String>,
    /// A host file that lists hosts to add.
    pub added_hostfile: Option<OsString>,
    /// How its ranks are dealt to hosts, in the words of mpirun's `--map-by`, such as `ppr:1:node`.
    pub map_by: Option<String>,
    /// An installation whose `bin` and `lib` go first in `PATH` and `LD_LIBRARY_PATH`.
    pub prefix: Option<OsString>,
    /// The number of ranks.
    pub ranks: u32,
}

/// An event for the ranks that subscribed to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    /// A PMIx status.
    pub code: i32,
    /// The namespace name and rank that it comes from.
    pub source: (String, Rank),
    /// Who receives it; everybody, if `None`.
    pub audience: Option<Participants>,
    /// Whether ranks that subscribed to any code receive it too.
    pub by_default: bool,
    /// Its attributes.
    pub details: Vec<KeyValue>,
}

/// Text that a rank wants the user to see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Print {
    /// Standard output, or else standard error.
    pub to_stdout: bool,
    /// Printed as it is.
    pub text: Bytes,
    /// Of all texts with one topic, only the first is printed.
    pub topic: Option<Bytes>,
}

/// A path to remove, with the job user's rights.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cleanup {
    /// An absolute path.
    pub path: PathBuf,
    /// `None` for a file.
    pub directory: Option<Sweep>,
}

/// How much of a directory to remove.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sweep {
    /// Its subdirectories too.
    pub recursive: bool,
    /// Only empty directories, and no file.
    pub only_empty: bool,
    /// Not the directory itself.
    pub keep_top: bool,
    /// Names and paths to leave.
    pub ignore: Vec<PathBuf>,
}
