//! The names of commands and of their fields.

use super::wire::Dialect;

/// What a request asks for, in either dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    InitAck,
    Init,
    FullInit,
    Finalize,
    Abort,
    GetMaxes,
    GetUniverseSize,
    GetAppnum,
    GetKvsName,
    GetJobId,
    Put,
    Get,
    GetJobAttribute,
    PutNodeAttribute,
    GetNodeAttribute,
    Barrier,
    Ring,
    Publish,
    Lookup,
    Unpublish,
    Spawn,
    Connect,
    Disconnect,
}

/// PMI-1's requests, each with the name of its reply.
const PMI1: [(&str, Command, &str); 15] = [
    ("initack", Command::InitAck, "initack"),
    ("init", Command::Init, "response_to_init"),
    ("finalize", Command::Finalize, "finalize_ack"),
    ("abort", Command::Abort, "abort_result"),
    ("get_maxes", Command::GetMaxes, "maxes"),
    (
        "get_universe_size",
        Command::GetUniverseSize,
        "universe_size",
    ),
    ("get_appnum", Command::GetAppnum, "appnum"),
    ("get_my_kvsname", Command::GetKvsName, "my_kvsname"),
    ("put", Command::Put, "put_result"),
    ("get", Command::Get, "get_result"),
    ("barrier_in", Command::Barrier, "barrier_out"),
    ("publish_name", Command::Publish, "publish_result"),
    ("lookup_name", Command::Lookup, "lookup_result"),
    ("unpublish_name", Command::Unpublish, "unpublish_result"),
    ("spawn", Command::Spawn, "spawn_result"),
];

/// PMI-2's requests. The name of a reply is that of its request and `-response`.
const PMI2: [(&str, Command); 17] = [
    ("fullinit", Command::FullInit),
    ("finalize", Command::Finalize),
    ("abort", Command::Abort),
    ("job-getid", Command::GetJobId),
    ("kvs-put", Command::Put),
    ("kvs-get", Command::Get),
    ("info-getjobattr", Command::GetJobAttribute),
    ("info-putnodeattr", Command::PutNodeAttribute),
    ("info-getnodeattr", Command::GetNodeAttribute),
    ("kvs-fence", Command::Barrier),
    ("ring", Command::Ring),
    ("name-publish", Command::Publish),
    ("name-lookup", Command::Lookup),
    ("name-unpublish", Command::Unpublish),
    ("spawn", Command::Spawn),
    ("job-connect", Command::Connect),
    ("job-disconnect", Command::Disconnect),
];

/// What follows the reply to PMI-1's `initack`, once for each setting.
pub const SET: &str = "set";

impl Command {
    /// The command with this name in either dialect.
    pub fn named(name: &str) -> Option<Self> {
        if let Some((_, command, _)) = PMI1.iter().find(|(known, ..)| *known == name) {
            return Some(*command);
        }
        let (_, command) = PMI2.iter().find(|(known, _)| *known == name)?;
        Some(*command)
    }
}

/// The name of the reply to a request, which need not be one that we know.
pub fn reply_name(dialect: Dialect, request: &str) -> String {
    if dialect == Dialect::Two {
        return format!("{request}-response");
    }
    match PMI1.iter().find(|(known, ..)| *known == request) {
        Some((_, _, reply)) => (*reply).into(),
        None => format!("{request}_result"),
    }
}

/// The keys of a message's fields. A `PMI1_` or `PMI2_` one has another name in the other dialect.
pub mod field {
    // Any message
    pub const COMMAND: &str = "cmd";
    pub const THREAD: &str = "thrid";
    pub const STATUS: &str = "rc";
    pub const PMI1_ERROR: &str = "msg";
    pub const PMI2_ERROR: &str = "errmsg";

    // Start and end
    pub const PMI1_VERSION: &str = "pmi_version";
    pub const PMI1_SUBVERSION: &str = "pmi_subversion";
    pub const PMI2_VERSION: &str = "pmi-version";
    pub const PMI2_SUBVERSION: &str = "pmi-subversion";
    pub const RANK: &str = "rank";
    pub const SIZE: &str = "size";
    pub const APPNUM: &str = "appnum";
    pub const PMI1_DEBUG: &str = "debug";
    pub const PMI2_DEBUG: &str = "debugged";
    pub const VERBOSE: &str = "pmiverbose";
    pub const PARENT_JOB: &str = "spawner-jobid";
    pub const EXIT_STATUS: &str = "exitcode";
    pub const PMI1_ABORT_MESSAGE: &str = "message";
    pub const PMI2_ABORT_MESSAGE: &str = "msg";

    // Keys and values
    pub const LONGEST_JOB_NAME: &str = "kvsname_max";
    pub const LONGEST_KEY: &str = "keylen_max";
    pub const LONGEST_VALUE: &str = "vallen_max";
    pub const PMI1_JOB: &str = "kvsname";
    pub const PMI2_JOB: &str = "jobid";
    pub const KEY: &str = "key";
    pub const VALUE: &str = "value";
    pub const FOUND: &str = "found";
    pub const WAIT: &str = "wait";
    pub const MUST_COPY_KEYS: &str = "kvscopy";

    // Collectives
    pub const GROUP: &str = "group";
    pub const TAG: &str = "tag";
    pub const RING_PLACE: &str = "ring-count";
    pub const RING_LEFT: &str = "ring-left";
    pub const RING_RIGHT: &str = "ring-right";

    // Published names
    pub const PMI1_SERVICE: &str = "service";
    pub const PMI2_SERVICE: &str = "name";
    pub const PORT: &str = "port";

    // Spawn. A field that can repeat is followed by its number, as in `arg1` or `info_key_0`.
    pub const PMI1_PROGRAM: &str = "mcmd";
    pub const PMI2_PROGRAM: &str = "subcmd";
    pub const EXECUTABLE: &str = "execname";
    pub const PROGRAMS_SO_FAR: &str = "spawnssofar";
    pub const PROGRAMS_IN_ALL: &str = "totspawns";
    pub const PMI1_ARGUMENT: &str = "arg";
    pub const PMI2_ARGUMENT: &str = "argv";
    pub const PMI1_RANKS: &str = "nprocs";
    pub const PMI2_RANKS: &str = "maxprocs";
    pub const PMI1_PRESET_KEY: &str = "preput_key";
    pub const PMI2_PRESET_KEY: &str = "ppkey";
    pub const PMI1_PRESET_VALUE: &str = "preput_val";
    pub const PMI2_PRESET_VALUE: &str = "ppval";
    pub const PMI1_INFO_KEY: &str = "info_key";
    pub const PMI2_INFO_KEY: &str = "infokey";
    pub const PMI1_INFO_VALUE: &str = "info_val";
    pub const PMI2_INFO_VALUE: &str = "infoval";
}

/// The values of a status field.
pub mod status {
    pub const SUCCESS: &str = "0";
    pub const FAIL: &str = "-1";
}

/// PMI-2's true.
pub const TRUE: &str = "TRUE";
/// PMI-2's false.
pub const FALSE: &str = "FALSE";
