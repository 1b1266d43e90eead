//! Large buffers that are used again. The page faults of a fresh one cost more than filling it.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;

use crate::error::Result;
use crate::limits;
use crate::util::time::Time;

/// The allocator keeps smaller ones by itself.
const LARGE: usize = 128 << 10;
const MAX_BYTES: usize = 64 << 20;
/// A job that has stopped sending holds none after this long.
const LIFETIME: Duration = Duration::from_secs(1);

type Stack = Mutex<Vec<Vec<u8>>>;

/// The buffers that have come back.
#[derive(Debug, Default)]
pub struct BufferPool {
    stack: Option<Arc<Stack>>,
    expires: Option<Time>,
}

/// Any thread may drop it, also after its lender has gone.
struct Loan {
    buffer: Vec<u8>,
    stack: Weak<Stack>,
}

impl BufferPool {
    /// An empty buffer that can hold `length` bytes.
    pub fn take(&self, length: usize) -> Result<Vec<u8>> {
        // A little slack lets messages of nearly one size share buffers. More would be memory that
        // no quota counts.
        let slack = if length < LARGE { 0 } else { length / 16 };
        if slack > 0
            && let Some(buffer) = self.pop()
            && (length..=length + 2 * slack).contains(&buffer.capacity())
        {
            return Ok(buffer);
        }
        let mut buffer = Vec::new();
        limits::reserve(&mut buffer, length + slack)?;
        Ok(buffer)
    }

    /// Shares a buffer, which comes back when its last reader is done.
    pub fn lend(&mut self, buffer: Vec<u8>) -> Bytes {
        if buffer.len() < LARGE {
            return buffer.into();
        }
        let stack = Arc::downgrade(self.stack.get_or_insert_default());
        Bytes::from_owner(Loan { buffer, stack })
    }

    fn pop(&self) -> Option<Vec<u8>> {
        self.stack.as_ref()?.lock().ok()?.pop()
    }

    pub(super) fn advance(&mut self, now: Time) {
        if self.stack.is_some() && *self.expires.get_or_insert(now + LIFETIME) <= now {
            *self = Self::default();
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Time> {
        self.expires
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(stack) = self.stack.upgrade()
            && let Ok(mut stack) = stack.lock()
            && total_capacity(&stack) + self.buffer.capacity() <= MAX_BYTES
        {
            self.buffer.clear();
            stack.push(std::mem::take(&mut self.buffer));
        }
    }
}

fn total_capacity(buffers: &[Vec<u8>]) -> usize {
    buffers.iter().map(Vec::capacity).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(pool: &BufferPool) -> usize {
        let stack = pool.stack.as_ref();
        stack.map_or(0, |stack| total_capacity(&stack.lock().unwrap()))
    }

    #[test]
    fn a_buffer_comes_back_empty_once_nobody_reads_it() {
        let mut pool = BufferPool::default();
        let mut buffer = pool.take(LARGE).unwrap();
        buffer.resize(LARGE, 7);
        let bytes = pool.lend(buffer);
        let (address, tail) = (bytes.as_ptr(), bytes.slice(5..));
        drop(bytes);
        assert_eq!(held(&pool), 0);
        drop(tail);
        let again = pool.take(LARGE + 20).unwrap();
        assert_eq!((again.as_ptr(), again.len()), (address, 0));
    }

    #[test]
    fn what_is_kept_is_bounded_in_size_and_time() {
        let mut pool = BufferPool::default();
        drop([(); 3].map(|()| pool.lend(vec![0; MAX_BYTES / 2])));
        assert_eq!(held(&pool), MAX_BYTES);
        assert!(pool.take(LARGE).unwrap().capacity() < 2 * LARGE);
        let late = pool.lend(vec![0; LARGE]);
        pool.advance(Time::ZERO);
        pool.advance(pool.poll_timeout().unwrap());
        drop(late);
        assert_eq!((held(&pool), pool.poll_timeout()), (0, None));
    }
}
