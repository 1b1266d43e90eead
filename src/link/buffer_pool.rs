//! Large buffers that are used again. The page faults of a fresh one cost more than filling it.

use std::ops::RangeInclusive;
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
    /// Whether it has lent a buffer since `expires` was set.
    has_lent: bool,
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
            && let Some(buffer) = self.reuse(length..=length + 2 * slack)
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
        self.has_lent = true;
        let stack = Arc::downgrade(self.stack.get_or_insert_default());
        Bytes::from_owner(Loan { buffer, stack })
    }

    /// The newest buffer with one of these capacities. If there is none, the oldest makes way for the
    /// one that has to be allocated.
    fn reuse(&self, capacities: RangeInclusive<usize>) -> Option<Vec<u8>> {
        let mut stack = self.stack.as_ref()?.lock().ok()?;
        let fits = |buffer: &Vec<u8>| capacities.contains(&buffer.capacity());
        if let Some(index) = stack.iter().rposition(fits) {
            return Some(stack.remove(index));
        }
        if !stack.is_empty() {
            stack.remove(0);
        }
        None
    }

    /// A pool in use does not expire. malloc would keep its buffers for the thread that made them, and
    /// the caller's thread and ours would each come to hold a whole backlog.
    pub(super) fn advance(&mut self, now: Time) {
        if std::mem::take(&mut self.has_lent) {
            self.expires = Some(now + LIFETIME);
        } else if self.expires.is_some_and(|expires| expires <= now) {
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
        self.buffer.clear();
        if let Some(stack) = self.stack.upgrade()
            && let Ok(mut stack) = stack.lock()
            && total_capacity(&stack) + self.buffer.capacity() <= MAX_BYTES
        {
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
    fn a_buffer_of_another_size_makes_way_only_if_none_fits() {
        let mut pool = BufferPool::default();
        drop([LARGE, 4 * LARGE].map(|size| pool.lend(vec![0; size])));
        pool.take(LARGE).unwrap();
        assert_eq!(held(&pool), 4 * LARGE);
        pool.take(LARGE).unwrap();
        assert_eq!(held(&pool), 0);
    }

    #[test]
    fn a_pool_in_use_does_not_expire() {
        let mut pool = BufferPool::default();
        for round in 0..3 {
            drop(pool.lend(vec![0; LARGE]));
            pool.advance(Time::ZERO + round * LIFETIME);
        }
        assert_eq!(held(&pool), 3 * LARGE);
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
