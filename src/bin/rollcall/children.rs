//! One thread that waits for all children of this process: ranks and launch agents.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use rollcall::Exit;

use crate::threads::background_io;

type ExitHandler = Box<dyn FnOnce(Exit) + Send>;

struct Children {
    handlers: BTreeMap<Pid, ExitHandler>,
    /// Calls of [`start`] that are under way. Their children may have exited, and not be among `handlers` yet.
    starting: usize,
}

static CHILDREN: Mutex<Children> = Mutex::new(Children {
    handlers: BTreeMap::new(),
    starting: 0,
});
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, Children> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the thread. Call it once.
pub fn watch() -> Result<()> {
    background_io(|| {
        loop {
            reap_next();
        }
    })
}

/// Starts a child with `create`, and later calls `on_exit`, which must not block.
///
/// The child is not reaped while `create` runs, so its id stays its own, and `create` may wait for it if it fails.
pub fn start<T, E>(
    create: impl FnOnce() -> Result<(Pid, T), E>,
    on_exit: impl FnOnce(Exit) + Send + 'static,
) -> Result<(Pid, T), E> {
    lock().starting += 1;
    let created = create();
    let mut children = lock();
    children.starting -= 1;
    if let Ok((pid, _)) = &created {
        children.handlers.insert(*pid, Box::new(on_exit));
    }
    CHANGED.notify_one();
    created
}

fn reap_next() {
    drop(CHANGED.wait_while(lock(), |children| children.handlers.is_empty()));
    let Some(pid) = await_any_exit() else {
        return;
    };
    let is_unclaimed =
        |children: &mut Children| children.starting > 0 && !children.handlers.contains_key(&pid);
    let mut children = CHANGED
        .wait_while(lock(), is_unclaimed)
        .unwrap_or_else(PoisonError::into_inner);
    // A child with no handler was left to us by the shell that became this process.
    let exit = reap(pid);
    if let Some(handler) = children.handlers.remove(&pid) {
        drop(children);
        handler(exit);
    }
}

/// Leaves the child to be reaped. nix's wrappers would lose a death by a real-time signal.
fn await_any_exit() -> Option<Pid> {
    // SAFETY: all zeros is a valid `siginfo_t`, and a call that succeeds fills in a child's id.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let result = libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOWAIT);
        (result == 0).then(|| Pid::from_raw(info.si_pid()))
    }
}

/// Waits for one child to end.
pub fn reap(pid: Pid) -> Exit {
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call.
        match Errno::result(unsafe { libc::waitpid(pid.as_raw(), &mut status, 0) }) {
            Ok(_) => return Exit::from_wait_status(status).unwrap_or(Exit::Unknown),
            Err(Errno::EINTR) => {}
            Err(_) => return Exit::Unknown,
        }
    }
}
