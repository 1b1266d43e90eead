//! Counts the memory that a job makes one machine hold, against its `memory_limit`.
//!
//! Whatever is held owns a [`Charge`], which is given back when it is dropped. A buffer's charge
//! lasts until its last slice is dropped, because one slice keeps the whole buffer alive.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use crate::error::{ErrorKind, Result};

/// A limit, and how much of it is in use.
#[derive(Debug)]
pub struct Quota {
    /// Atomic because a program that was given a value may drop it on any thread.
    used: Arc<AtomicUsize>,
    limit: usize,
}

/// Bytes that count against a job's `memory_limit` until this is dropped.
#[derive(Debug)]
pub struct Charge {
    used: Arc<AtomicUsize>,
    bytes: usize,
}

struct ChargedBuffer<B> {
    buffer: B,
    _charge: Charge,
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self {
            used: Arc::default(),
            limit,
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Fails if `bytes` more would pass the limit.
    pub fn check(&self, bytes: usize) -> Result<()> {
        if self.used().saturating_add(bytes) <= self.limit {
            return Ok(());
        }
        Err(ErrorKind::Exhausted.because(format!(
            "the job's keys and values need more than {} MiB on one node; raise the memory_limit setting",
            self.limit >> 20
        )))
    }

    /// Counts `bytes`, whether or not they fit.
    pub fn charge(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        Charge {
            used: self.used.clone(),
            bytes,
        }
    }
}

impl Charge {
    pub(super) fn grow(&mut self, bytes: usize) {
        self.used.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
    }

    /// Makes the charge last as long as any slice of the result.
    pub(super) fn attach(self, buffer: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(ChargedBuffer {
            buffer,
            _charge: self,
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl<B: AsRef<[u8]>> AsRef<[u8]> for ChargedBuffer<B> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_counts_in_full_until_its_last_slice_is_dropped() {
        let quota = Quota::new(100);
        let slice = quota.charge(80).attach(vec![0; 80]).slice(..1);
        assert!(quota.check(20).is_ok() && quota.check(21).is_err());
        drop(slice);
        assert_eq!(quota.used(), 0);
    }
}
