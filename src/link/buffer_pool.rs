//! Large buffers that are used again. The page faults of a fresh one cost more than filling it.
//!
//! A buffer that the pool gives up returns its pages to the kernel. malloc would keep them for the
//! thread that allocated it, and the caller's thread and ours take turns at allocating, so each would
//! come to hold a whole backlog.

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
/// So much is kept even if it does not fit, since sizes alternate: a relayed message comes in smaller frames.
const MISFIT_BYTES: usize = 2 << 20;
/// Requests and their replies use fewer buffers than this.
const BACKLOG_BUFFERS: usize = 5;
/// A job that has stopped sending holds none after this long.
const LIFETIME: Duration = Duration::from_secs(1);
/// A multiple of every page size in use.
const PAGE_BYTES: usize = 64 << 10;

type Stack = Mutex<Vec<Spare>>;

/// An empty buffer, whose pages go back to the kernel if it is dropped.
#[derive(Debug)]
struct Spare(Vec<u8>);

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

    /// The newest spare with one of these capacities. If there is none, the oldest make way for the
    /// buffer that has to be allocated.
    fn reuse(&self, capacities: RangeInclusive<usize>) -> Option<Vec<u8>> {
        let loans = Arc::weak_count(self.stack.as_ref()?);
        let mut stack = self.stack.as_ref()?.lock().ok()?;
        let fits = |spare: &Spare| capacities.contains(&spare.0.capacity());
        if let Some(index) = stack.iter().rposition(fits) {
            return Some(std::mem::take(&mut stack.remove(index).0));
        }
        if loans + stack.len() < BACKLOG_BUFFERS {
            // malloc may keep these pages, and so spares messages of varying size their page faults.
            drop(std::mem::take(&mut stack.pop()?.0));
            return None;
        }
        let mut held = total_capacity(&stack);
        let to_keep = held.saturating_sub(*capacities.start()).max(MISFIT_BYTES);
        while held > to_keep {
            held -= stack.remove(0).0.capacity();
        }
        None
    }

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
        let spare = Spare(std::mem::take(&mut self.buffer));
        if let Some(stack) = self.stack.upgrade()
            && let Ok(mut stack) = stack.lock()
            && total_capacity(&stack) + spare.0.capacity() <= MAX_BYTES
        {
            stack.push(spare);
        }
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        let unused = self.0.spare_capacity_mut();
        let before = unused.as_ptr().align_offset(PAGE_BYTES).min(unused.len());
        let pages = &mut unused[before..];
        let length = pages.len() - pages.len() % PAGE_BYTES;
        if length > 0 {
            // SAFETY: these whole pages lie within our own allocation, and nothing reads them again.
            unsafe { libc::madvise(pages.as_mut_ptr().cast(), length, libc::MADV_DONTNEED) };
        }
    }
}

fn total_capacity(buffers: &[Spare]) -> usize {
    buffers.iter().map(|spare| spare.0.capacity()).sum()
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
    fn a_backlog_keeps_a_buffer_of_another_size_only_if_it_is_small() {
        for (size, kept) in [(MISFIT_BYTES, MISFIT_BYTES), (MISFIT_BYTES + 1, 0)] {
            let mut pool = BufferPool::default();
            let _backlog = [(); BACKLOG_BUFFERS].map(|()| pool.lend(vec![0; LARGE]));
            drop(pool.lend(vec![0; size]));
            pool.take(LARGE).unwrap();
            assert_eq!(held(&pool), kept);
        }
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
