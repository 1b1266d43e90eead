//! Finds the received buffers that are mostly waste.
//!
//! Keys and values stay in the message that brought them, so nothing is copied as they arrive. But
//! once the large values of a message are overwritten, one small key would keep all of it alive.
//! The table therefore takes a [`Census`] now and then, and copies what is left in such buffers.

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::quota::Quota;
use crate::error::Result;
use crate::limits;

/// Roughly what a buffer costs beyond its bytes.
pub const BUFFER_OVERHEAD: usize = 128;

/// Names a message whose slices the table holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId {
    /// The table's clock when it arrived.
    pub arrival: u64,
    pub length: usize,
}

/// For each buffer, what it would cost to copy the slices that are still in use.
#[derive(Debug, Default)]
pub struct Census(FxHashMap<BufferId, usize>);

impl Census {
    /// Notes that `length` bytes of a buffer are in use.
    pub fn count(&mut self, buffer: BufferId, length: usize) {
        *self.0.entry(buffer).or_default() += length + BUFFER_OVERHEAD;
    }

    /// Whether copies would save at least a quarter of the buffer.
    pub fn is_wasteful(&self, buffer: BufferId) -> bool {
        self.0
            .get(&buffer)
            .is_some_and(|copies| *copies <= buffer.length / 4 * 3)
    }
}

/// Copies pieces, end to end, into a buffer that counts against the quota while it lives.
pub fn copy(pieces: &[&[u8]], quota: &Quota) -> Result<Bytes> {
    let length = pieces.iter().map(|piece| piece.len()).sum();
    let mut buffer = Vec::new();
    limits::reserve(&mut buffer, length)?;
    for piece in pieces {
        buffer.extend_from_slice(piece);
    }
    Ok(quota.charge(length + BUFFER_OVERHEAD).attach(buffer))
}
