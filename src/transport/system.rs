//! Small dealings with the operating system, made as a guest in somebody else's process.

use std::io;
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
pub fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    spawn("rollcall-aside", work)?
        .join()
        .map_err(|panic| internal(&*panic))?
}

/// The error that a caught panic becomes.
pub fn internal(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic
        .downcast_ref::<&str>()
        .copied()
        .or(panic.downcast_ref::<String>().map(String::as_str));
    ErrorKind::Internal.because(format!(
        "internal error, please report it: {}",
        text.unwrap_or("a panic")
    ))
}
