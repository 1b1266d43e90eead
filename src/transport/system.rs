//! Errors, threads and panics, handled so that the process that hosts us is never harmed.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::error::{Error, ErrorKind, Result};

/// A failed system call.
pub fn error(what: &str, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let kind = if exhausted(&error).is_some() {
        ErrorKind::Exhausted
    } else {
        ErrorKind::System
    };
    kind.because(format!("{what}: {}", cause(error)))
}

/// Why a system call failed. If a resource ran out, this names it, its limit and the remedy.
pub fn cause(error: io::Error) -> String {
    exhausted(&error).unwrap_or_else(|| error.to_string())
}

fn exhausted(error: &io::Error) -> Option<String> {
    let limit = |resource| getrlimit(resource).map_or(0, |(soft, _)| soft);
    Some(match error.raw_os_error()? {
        libc::EMFILE => format!(
            "out of file descriptors (the limit is {}); raise it with ulimit -n",
            limit(Resource::RLIMIT_NOFILE)
        ),
        libc::ENFILE => "the machine is out of file descriptors; raise fs.file-max".into(),
        libc::ENOMEM | libc::ENOBUFS => {
            "out of memory; raise the memory limit (ulimit -v) or run fewer ranks here".into()
        }
        libc::EADDRNOTAVAIL | libc::EADDRINUSE => {
            "no local port or address is free; widen net.ipv4.ip_local_port_range".into()
        }
        libc::EAGAIN => format!(
            "out of threads or memory (the limit is {} processes); raise it with ulimit -u",
            limit(Resource::RLIMIT_NPROC)
        ),
        _ => return None,
    })
}

/// Bytes from the kernel's generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| ErrorKind::System.because(format!("no random numbers: {error}")))?;
    Ok(bytes)
}

/// Starts a thread that never takes a signal meant for the host.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let before = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|cause| error("cannot block signals", cause))?;
    let thread = Builder::new().name(name.into()).spawn(work);
    let _ = before.thread_set_mask();
    thread.map_err(|cause| error("cannot start a thread", cause))
}

/// Work on a thread of its own, which can be waited for with a limit. Dropping it lets it run on.
pub struct Task<T> {
    thread: JoinHandle<Result<T>>,
    is_done: Arc<(Mutex<bool>, Condvar)>,
}

impl<T: Send + 'static> Task<T> {
    pub fn start(name: &str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let is_done = Arc::new((Mutex::new(false), Condvar::new()));
        let theirs = is_done.clone();
        let thread = spawn(name, move || {
            let result = catch_panic(work);
            let (flag, changed) = &*theirs;
            *flag.lock().unwrap_or_else(PoisonError::into_inner) = true;
            changed.notify_all();
            result
        })?;
        Ok(Self { thread, is_done })
    }

    /// Returns whether the work is done within `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        // Waiting in steps keeps the time that a process spends suspended from counting.
        const STEP: Duration = Duration::from_secs(1);
        let (flag, changed) = &*self.is_done;
        let mut is_done = flag.lock().unwrap_or_else(PoisonError::into_inner);
        let mut left = limit;
        while !*is_done && !left.is_zero() {
            let step = left.min(STEP);
            let waited = changed.wait_timeout_while(is_done, step, |is_done| !*is_done);
            (is_done, _) = waited.unwrap_or_else(PoisonError::into_inner);
            left -= step;
        }
        *is_done
    }

    /// Waits for the result, however long it takes.
    pub fn join(self) -> Result<T> {
        match self.thread.join() {
            Ok(result) => result,
            Err(panic) => Err(panic_error(&*panic)),
        }
    }
}

/// Calls a C library on a thread of its own, since it may change its thread or start others. A
/// faulty driver can make it hang, so it is given up after `limit`.
pub fn call_library<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let task = Task::start("rollcall-load", work)?;
    if !task.wait(limit) {
        return Err(ErrorKind::Timeout.because(format!(
            "it did not finish within {} s; check the machine's device drivers",
            limit.as_secs()
        )));
    }
    task.join()
}

/// Runs `work`, and turns a panic in it into an error of kind [`ErrorKind::Internal`].
///
/// Whatever `work` was changing may be left half done, so stop using it after such an error.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result,
        Err(panic) => Err(panic_error(&*panic)),
    }
}

#[cold]
fn panic_error(panic: &(dyn Any + Send)) -> Error {
    let text = if let Some(text) = panic.downcast_ref::<&str>() {
        text
    } else if let Some(text) = panic.downcast_ref::<String>() {
        text.as_str()
    } else {
        "a panic"
    };
    ErrorKind::Internal.because(format!("internal error, please report it: {text}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_that_hangs_is_given_up() {
        let (_release, released) = std::sync::mpsc::channel::<()>();
        let hang = move || Ok(released.recv());
        let error = call_library(Duration::from_millis(1), hang).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Timeout);
        assert_eq!(call_library(Duration::MAX, || Ok(7)), Ok(7));
    }

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        assert_eq!(catch_panic(|| Ok(7)), Ok(7));
        let rank = std::hint::black_box(3);
        let error = catch_panic::<()>(|| panic!("no rank {rank}")).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Internal);
        assert!(error.message.ends_with("no rank 3"), "{error}");
    }
}
