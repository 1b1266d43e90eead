//! The node object.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::config::ConfigHandle;
use super::error::{free, guard};
use super::event::{self, EventRecord};
use super::pointer::{self, Strings, c_string, non_null, output, strings, text, timeout};
use crate::error::{ErrorKind, Result, invalid};
use crate::launch::environment::merge;
use crate::{Exit, Node, RankEnvironment};

unsafe extern "C" {
    /// cbindgen:ignore
    static mut environ: *const *mut c_char;
}

/// Serves PMIx, PMI-1 and PMI-2 to the ranks of one job on one machine.
pub struct NodeHandle {
    node: Node,
    /// In the order of the node's ranks. A forked child reads these, so there is no lock.
    environments: Vec<OnceLock<Strings>>,
}

impl NodeHandle {
    /// What rollcall adds to a rank's environment, and the place for the whole of it.
    fn rank(&self, rank: u32) -> Result<(&RankEnvironment, &OnceLock<Strings>)> {
        let additions = self.node.environment(rank)?;
        let index = self.node.ranks().partition_point(|other| *other < rank);
        Ok((additions, &self.environments[index]))
    }

    /// A rank's whole environment, and its PMI descriptor or -1.
    fn prepared(&self, rank: u32) -> Result<(*const *mut c_char, c_int)> {
        let (additions, prepared) = self.rank(rank)?;
        let Some(environment) = prepared.get() else {
            return Err(invalid(format!(
                "rollcall_node_prepare_rank has not been called for rank {rank}"
            )));
        };
        Ok((environment.as_pointer(), additions.descriptor))
    }
}

fn split_variable(entry: &CStr) -> Result<(CString, CString)> {
    let mut halves = entry.to_bytes().splitn(2, |byte| *byte == b'=');
    match (halves.next(), halves.next()) {
        (Some(name), Some(value)) => Ok((c_string(name), c_string(value))),
        _ => Err(invalid(format!("{entry:?} is not of the form NAME=value"))),
    }
}

/// Starts node number `index` of the layout. It blocks until the hub has answered, so a hub in this
/// process needs the setting "thread" left on, or another thread that waits on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_node_new(
    config: Option<&ConfigHandle>,
    contact: *const c_char,
    index: u32,
    node: Option<&mut MaybeUninit<Box<NodeHandle>>>,
) -> c_int {
    let start = || {
        let mut config = non_null(config, "config")?.0.clone();
        config.await_starts();
        // SAFETY: the contact is a C string.
        let node = Node::new(&config, unsafe { text(contact, "contact") }?, index)?;
        Ok(Box::new(NodeHandle {
            environments: node.ranks().iter().map(|_| OnceLock::new()).collect(),
            node,
        }))
    };
    guard(|| output(node, "node", start))
}

/// The ranks that this node is to start, ascending. The array lives as long as the node.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_ranks(
    node: Option<&NodeHandle>,
    ranks: Option<&mut MaybeUninit<*const u32>>,
    count: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard(|| {
        let ours = non_null(node, "node")?.node.ranks();
        let ranks = non_null(ranks, "ranks")?;
        let count = non_null(count, "count")?;
        ranks.write(ours.as_ptr());
        count.write(ours.len());
        Ok(())
    })
}

/// Before fork, once for each rank: builds the rank's whole environment. `inherited` is the job's own,
/// such as `environ`, or NULL for none; the variables of an outer launcher are dropped from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_node_prepare_rank(
    node: Option<&NodeHandle>,
    rank: u32,
    inherited: *const *mut c_char,
) -> c_int {
    // SAFETY: the caller's promise, and NULL is an empty list.
    unsafe { rollcall_node_prepare_spawned_rank(node, rank, inherited, std::ptr::null()) }
}

/// The same for a rank of a spawn. `requested` is its program's `environment`, or NULL. Those variables
/// replace inherited ones, and are kept even if they look like an outer launcher's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_node_prepare_spawned_rank(
    node: Option<&NodeHandle>,
    rank: u32,
    inherited: *const *mut c_char,
    requested: *const *mut c_char,
) -> c_int {
    guard(|| {
        let (additions, prepared) = non_null(node, "node")?.rank(rank)?;
        // SAFETY: each is NULL, or C strings up to a NULL.
        let (inherited, requested) = unsafe { (strings(inherited), strings(requested)) };
        let requested = requested.map(split_variable).collect::<Result<Vec<_>>>()?;
        let mut environment: Vec<_> = inherited.map(CStr::to_owned).collect();
        merge(&mut environment, &requested, additions)?;
        prepared
            .set(Strings::new(environment))
            .map_err(|_| invalid(format!("rank {rank} has already been prepared")))
    })
}

/// In the child of a fork (not of a vfork): makes the prepared environment this process's own, and lets
/// the rank's PMI socket survive exec. Call execv or execvp next. On success it takes no lock and
/// allocates nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_node_become_rank(node: Option<&NodeHandle>, rank: u32) -> c_int {
    guard(|| {
        let (environment, descriptor) = non_null(node, "node")?.prepared(rank)?;
        if descriptor >= 0 {
            // SAFETY: the node holds the descriptor open until the rank has been reported as started.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
            fcntl(socket, FcntlArg::F_SETFD(FdFlag::empty())).map_err(|error| {
                ErrorKind::System.because(format!("cannot pass on the PMI socket: {error}"))
            })?;
        }
        // SAFETY: a forked child has no other thread, and the node's memory lasts until exec.
        unsafe { environ = environment };
        Ok(())
    })
}

/// Instead of rollcall_node_become_rank, for posix_spawn: the prepared environment, which lives as long
/// as the node, and a close-on-exec descriptor that the rank must inherit under the same number. The
/// descriptor is -1 if the setting "pmi" is "port". This call too takes no lock and allocates nothing.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_environment(
    node: Option<&NodeHandle>,
    rank: u32,
    environment: Option<&mut MaybeUninit<*const *mut c_char>>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| {
        let environment = non_null(environment, "environment")?;
        let descriptor = non_null(descriptor, "descriptor")?;
        let (variables, socket) = non_null(node, "node")?.prepared(rank)?;
        environment.write(variables);
        descriptor.write(socket);
        Ok(())
    })
}

/// In the parent, once the child exists and is bound to its CPUs. The node reads that binding, and
/// closes its copy of the rank's PMI socket. Ranks wait up to a second for all of these calls.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_rank_started(
    node: Option<&NodeHandle>,
    rank: u32,
    pid: i32,
) -> c_int {
    guard(|| {
        if pid < 1 {
            return Err(invalid(format!("{pid} is not a process id")));
        }
        let node = &non_null(node, "node")?.node;
        node.rank_started(rank, Some(pid))
    })
}

/// Says that a rank's process has ended. `wait_status` is as waitpid gave it. Call it for every rank,
/// promptly: this is how a job learns that it waits in vain.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_rank_exited(
    node: Option<&NodeHandle>,
    rank: u32,
    wait_status: c_int,
) -> c_int {
    guard(|| {
        let exit = Exit::from_wait_status(wait_status).ok_or_else(|| {
            invalid(format!(
                "{wait_status} is not the wait status of a process that has ended"
            ))
        })?;
        non_null(node, "node")?.node.rank_exited(rank, exit)
    })
}

/// Waits for the node's next event, as rollcall_hub_next_event does for a hub.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_next_event(
    node: Option<&NodeHandle>,
    timeout_ms: c_int,
    event: Option<&mut MaybeUninit<*mut EventRecord>>,
) -> c_int {
    let next = || {
        let next = non_null(node, "node")?
            .node
            .next_event(timeout(timeout_ms))?;
        Ok(event::from_node(event::or_timeout(next)?))
    };
    guard(|| output(event, "event", next))
}

/// Makes a waiting rollcall_node_next_event return, or else the next one.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_wake(node: Option<&NodeHandle>) -> c_int {
    guard(|| {
        non_null(node, "node")?.node.wake();
        Ok(())
    })
}

/// A descriptor to poll, as rollcall_hub_descriptor gives for a hub.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_descriptor(
    node: Option<&NodeHandle>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| pointer::descriptor(descriptor, non_null(node, "node")?.node.descriptor()))
}

/// Counts any remaining ranks as exited, leaves the hub and removes the job's files. It blocks
/// for 5 seconds at most. No other thread may be waiting on the node.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_finish(node: Option<&NodeHandle>) -> c_int {
    guard(|| non_null(node, "node")?.node.finish())
}

/// Finishes a node, if that has not been done, and frees it. It kills no process.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_node_free(node: Option<Box<NodeHandle>>) {
    free(node);
}
