//! The numbers of the protocol, under OpenPMIx's names without their prefix.
//!
//! `status::ERR_TIMEOUT` is its `PMIX_ERR_TIMEOUT`, and `range::LOCAL` its `PMIX_RANGE_LOCAL`.

use crate::error::{Error, ErrorKind};

/// Declares [`Command`] and its conversion from a byte, so that each number is written once.
macro_rules! commands {
    ($($name:ident = $number:literal,)+) => {
        /// The first item of every request. `Req` asks for the job's data.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each is named after the PMIx call that sends it")]
        pub enum Command {
            $($name = $number,)+
        }

        impl TryFrom<u8> for Command {
            type Error = Error;

            fn try_from(number: u8) -> Result<Self, Error> {
                match number {
                    $($number => Ok(Self::$name),)+
                    _ => Err(ErrorKind::Unsupported
                        .because(format!("PMIx command {number} is not known"))),
                }
            }
        }
    };
}

commands! {
    Req = 0,
    Abort = 1,
    Commit = 2,
    Fence = 3,
    Get = 4,
    Finalize = 5,
    Publish = 6,
    Lookup = 7,
    Unpublish = 8,
    Spawn = 9,
    Connect = 10,
    Disconnect = 11,
    Notify = 12,
    RegisterEvents = 13,
    DeregisterEvents = 14,
    Query = 15,
    Log = 16,
    Allocate = 17,
    JobControl = 18,
    Monitor = 19,
    GetCredential = 20,
    ValidateCredential = 21,
    IofPull = 22,
    IofPush = 23,
    GroupConstruct = 24,
    GroupJoin = 25,
    GroupInvite = 26,
    GroupLeave = 27,
    GroupDestruct = 28,
    IofDeregister = 29,
    FabricRegister = 30,
    FabricUpdate = 31,
    ComputeDeviceDistances = 32,
    RefreshCache = 33,
    ResourceBlock = 34,
    SessionControl = 35,
    RequestSystemInfo = 36,
    ResolvePeers = 37,
    ResolveNodes = 38,
}

/// The types of values.
pub mod data_type {
    pub const UNDEF: u16 = 0;
    pub const BOOL: u16 = 1;
    pub const BYTE: u16 = 2;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const PID: u16 = 5;
    pub const INT: u16 = 6;
    pub const INT8: u16 = 7;
    pub const INT16: u16 = 8;
    pub const INT32: u16 = 9;
    pub const INT64: u16 = 10;
    pub const UINT: u16 = 11;
    pub const UINT8: u16 = 12;
    pub const UINT16: u16 = 13;
    pub const UINT32: u16 = 14;
    pub const UINT64: u16 = 15;
    pub const FLOAT: u16 = 16;
    pub const DOUBLE: u16 = 17;
    pub const TIMEVAL: u16 = 18;
    pub const TIME: u16 = 19;
    pub const STATUS: u16 = 20;
    pub const VALUE: u16 = 21;
    pub const PROC: u16 = 22;
    pub const APP: u16 = 23;
    pub const INFO: u16 = 24;
    pub const PDATA: u16 = 25;
    pub const BUFFER: u16 = 26;
    pub const BYTE_OBJECT: u16 = 27;
    pub const KVAL: u16 = 28;
    pub const PERSIST: u16 = 30;
    pub const POINTER: u16 = 31;
    pub const SCOPE: u16 = 32;
    pub const DATA_RANGE: u16 = 33;
    pub const COMMAND: u16 = 34;
    pub const INFO_DIRECTIVES: u16 = 35;
    pub const DATA_TYPE: u16 = 36;
    pub const PROC_STATE: u16 = 37;
    pub const PROC_INFO: u16 = 38;
    pub const DATA_ARRAY: u16 = 39;
    pub const PROC_RANK: u16 = 40;
    pub const QUERY: u16 = 41;
    pub const COMPRESSED_STRING: u16 = 42;
    pub const ALLOC_DIRECTIVE: u16 = 43;
    pub const IOF_CHANNEL: u16 = 45;
    pub const ENVAR: u16 = 46;
    pub const COORD: u16 = 47;
    pub const REGATTR: u16 = 48;
    pub const REGEX: u16 = 49;
    pub const JOB_STATE: u16 = 50;
    pub const LINK_STATE: u16 = 51;
    pub const PROC_CPUSET: u16 = 52;
    pub const GEOMETRY: u16 = 53;
    pub const DEVICE_DIST: u16 = 54;
    pub const ENDPOINT: u16 = 55;
    pub const TOPO: u16 = 56;
    pub const DEVTYPE: u16 = 57;
    pub const LOCTYPE: u16 = 58;
    pub const COMPRESSED_BYTE_OBJECT: u16 = 59;
    pub const PROC_NSPACE: u16 = 60;
    pub const DATA_BUFFER: u16 = 65;
    pub const STOR_MEDIUM: u16 = 66;
    pub const STOR_ACCESS: u16 = 67;
    pub const STOR_PERSIST: u16 = 68;
    pub const STOR_ACCESS_TYPE: u16 = 69;
    pub const DEVICE: u16 = 70;
    pub const RESBLOCK_DIRECTIVE: u16 = 71;
    pub const RESOURCE_UNIT: u16 = 72;
    pub const NODE_PID: u16 = 73;
}

/// The results of calls, and the codes of events.
pub mod status {
    use crate::error::ErrorKind;

    pub const SUCCESS: i32 = 0;
    pub const ERROR: i32 = -1;
    pub const ERR_TIMEOUT: i32 = -24;
    pub const ERR_UNREACH: i32 = -25;
    pub const ERR_BAD_PARAM: i32 = -27;
    pub const ERR_OUT_OF_RESOURCE: i32 = -29;
    pub const ERR_NOT_FOUND: i32 = -46;
    pub const ERR_NOT_SUPPORTED: i32 = -47;
    pub const ERR_PARTIAL_SUCCESS: i32 = -52;
    pub const ERR_DUPLICATE_KEY: i32 = -53;
    pub const GROUP_INVITED: i32 = -159;
    pub const GROUP_INVITE_ACCEPTED: i32 = -161;
    pub const GROUP_INVITE_DECLINED: i32 = -162;
    pub const ERR_PROC_TERM_WO_SYNC: i32 = -200;
    /// Stands for the default handler when events are deregistered.
    pub const MAX_ERR_CONSTANT: i32 = i32::MIN;

    /// The status that a client gets for one of our errors.
    pub fn of(kind: ErrorKind) -> i32 {
        match kind {
            ErrorKind::Timeout => ERR_TIMEOUT,
            ErrorKind::Unreachable | ErrorKind::Ended => ERR_UNREACH,
            ErrorKind::Invalid => ERR_BAD_PARAM,
            ErrorKind::Exhausted => ERR_OUT_OF_RESOURCE,
            ErrorKind::NotFound => ERR_NOT_FOUND,
            ErrorKind::Unsupported => ERR_NOT_SUPPORTED,
            ErrorKind::Gone => ERR_PARTIAL_SUCCESS,
            ErrorKind::Exists => ERR_DUPLICATE_KEY,
            ErrorKind::WouldBlock | ErrorKind::System | ErrorKind::Internal => ERROR,
        }
    }
}

/// Ranks with a special meaning.
pub mod rank {
    use crate::job::Rank;

    /// No rank in particular.
    pub const UNDEF: Rank = Rank(u32::MAX);
    /// All ranks of a namespace, or the namespace itself.
    pub const WILDCARD: Rank = Rank(u32::MAX - 1);
    /// The ranks on the caller's node.
    pub const LOCAL_NODE: Rank = Rank(u32::MAX - 2);
    /// Every real rank is below this.
    pub const VALID: Rank = Rank(u32::MAX - 50);
}

/// Who receives an event. Any other range means the whole job.
pub mod range {
    pub const RM: u8 = 1;
    pub const LOCAL: u8 = 2;
    pub const NAMESPACE: u8 = 3;
    pub const CUSTOM: u8 = 6;
    pub const PROC_LOCAL: u8 = 7;
}

/// Who may read a key. Any other scope means everybody.
pub mod scope {
    pub const LOCAL: u8 = 1;
    pub const REMOTE: u8 = 2;
}

/// How long a published name lasts.
pub mod persistence {
    pub const FIRST_READ: i64 = 1;
}

/// The flags of an info.
pub mod info_flag {
    /// The call must fail if the directive is not understood.
    pub const REQD: u32 = 0x1;
    /// The client's library has already carried the required directive out.
    pub const REQD_PROCESSED: u32 = 0x4;
    /// The info tells apart values that have the same key.
    pub const QUALIFIER: u32 = 0x8;
}

/// Whether the items of a buffer carry type tags.
pub mod buffer_type {
    pub const NON_DESC: u8 = 1;
}

/// What kind of process says hello.
pub mod peer_type {
    pub const SIMPLE_CLIENT: u8 = 0;
}

/// The tags of messages that are neither requests nor replies.
pub mod tag {
    /// An event, from us to the client.
    pub const NOTIFY: u32 = 0;
    /// The client's first message.
    pub const HELLO: u32 = u32::MAX;
}
