//! Errors, threads and panics, handled so that the process that hosts us is never harmed.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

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

/// Does work on a thread of its own, for C libraries that change their thread or start others.
pub fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match spawn("rollcall-load", work)?.join() {
        Ok(result) => result,
        Err(panic) => Err(panic_error(&*panic)),
    }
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
    fn a_panic_becomes_an_error_with_its_text() {
        assert_eq!(catch_panic(|| Ok(7)), Ok(7));
        let rank = std::hint::black_box(3);
        let error = catch_panic::<()>(|| panic!("no rank {rank}")).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Internal);
        assert!(error.message.ends_with("no rank 3"), "{error}");
    }
}
