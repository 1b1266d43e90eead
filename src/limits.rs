//! Fixed bounds on what others can make us hold. `docs/security.md` states them for users.

use crate::error::{ErrorKind, Result};

/// One value, or one message between peers.
pub const VALUE: usize = 256 << 20;
/// One request of a client, or one message on a link. A commit holds a global value twice.
pub const MESSAGE: usize = 1 << 30;
/// The part of a message that is decoded: a published value, an event, a spawn or a list of ranks.
pub const HEAD: usize = 32 << 20;
/// Elements in a list of a PMIx request.
pub const LIST: usize = 1 << 22;
/// A key, in bytes.
pub const KEY: usize = 511;
/// Arrays within arrays, in a PMIx value.
pub const NESTING: usize = 32;
/// Nodes in a job, all namespaces together.
pub const NODES: u32 = 1 << 20;
/// Ranks in a namespace.
pub const RANKS: u32 = 1 << 24;
/// Ranks on a node. PMIx numbers them in 16 bits.
pub const LOCAL_RANKS: usize = u16::MAX as usize;
/// Connections that have not yet proved who they are, beyond one for each that is expected.
pub const STRANGERS: usize = 128;
/// Unanswered requests of one client, and open fences or fetches of one node.
pub const PENDING: usize = 1 << 16;

/// Refuses an amount over its limit, and says which.
pub fn check(what: &str, amount: usize, limit: usize) -> Result<()> {
    if amount <= limit {
        return Ok(());
    }
    Err(ErrorKind::Exhausted.because(format!("{what}: {amount} is over the limit of {limit}")))
}

/// Reserves a buffer whose size another process chose, without aborting the host if it cannot.
pub fn reserve(buffer: &mut Vec<u8>, additional: usize) -> Result<()> {
    buffer.try_reserve_exact(additional).map_err(|_| {
        ErrorKind::Exhausted.because(format!(
            "out of memory for a message of {additional} bytes; raise the memory limit (ulimit -v)"
        ))
    })
}
