//! rollcall as Slurm's `mpi/pmix_rollcall` plugin. This file is what Slurm sees.
//!
//! | Module | Its job |
//! |---|---|
//! | `host` | Slurm's functions, records and releases; nearly all of the `unsafe` code |
//! | `settings` | the configuration of a step |
//! | `ticket` | what srun tells the nodes |
//! | `srun` | the hub, and the steps that it spawns |
//! | `stepd` | the node, and its ranks |

mod host;
mod settings;
mod srun;
mod stepd;
mod ticket;

use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};

use host::{Environment, Host, Program};
use rollcall::{ErrorKind, Result};

std::arch::global_asm!(include_str!(concat!(env!("OUT_DIR"), "/hidden.s")));

const FAILURE: c_int = -1;

/// For Slurm's log.
#[unsafe(no_mangle)]
pub static plugin_name: [u8; 9] = *b"rollcall\0";

/// Container hooks look for a name that starts with `pmix`.
#[unsafe(no_mangle)]
pub static plugin_type: [u8; 18] = *b"mpi/pmix_rollcall\0";

/// How srun names us to slurmd. Slurm's own plugins count up from 101.
#[unsafe(no_mangle)]
pub static plugin_id: u32 = u32::from_be_bytes(*b"Roll");

/// Slurm loads only plugins of exactly its own version, and reads this after `dlopen`. It stays 0,
/// which Slurm refuses without harm, in a release whose records we do not know.
#[unsafe(no_mangle)]
pub static plugin_version: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn adopt_version() {
        guarded(|host| {
            plugin_version.store(host.release.version, Ordering::Relaxed);
            Ok(())
        });
    }
    adopt_version
};

/// Runs a hook. A failure or a panic goes to Slurm's log, and no further.
fn guarded<T>(hook: impl FnOnce(&'static Host) -> Result<T>) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(|| hook(Host::get()?)));
    let outcome = outcome
        .unwrap_or_else(|_| Err(ErrorKind::Internal.because("internal error in the Slurm plugin")));
    outcome
        .inspect_err(|error| host::log_error(&error.message))
        .ok()
}

/// Called by every program that loads us, once for each name that we are installed under.
#[unsafe(no_mangle)]
pub extern "C" fn init() -> c_int {
    static PREPARED: Once = Once::new();
    guarded(|host| {
        if host.program == Program::Slurmd {
            // Fills the cache, so that no step has to scan the hardware.
            PREPARED.call_once(|| drop(rollcall::machine::topology()));
            // An admin learns of a bad mpi.conf now, not from the first job.
            settings::for_step(host, &settings::site(host)?, None, |_| None)?;
        }
        Ok(())
    });
    0
}

/// Called in slurmstepd when its tasks have ended, and in the other daemons as they stop.
#[unsafe(no_mangle)]
pub extern "C" fn fini() {
    guarded(stepd::finish);
}

/// Starts the hub, once for all components of a step.
///
/// # Safety
/// The arguments are those that Slurm passes to this hook.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_client_prelaunch(
    step: *const c_void,
    variables: *mut *mut *mut c_char,
) -> *mut c_void {
    let started = guarded(|host| {
        // SAFETY: Slurm passes its step information and an environment array.
        let (component, mut environment) =
            unsafe { (host.component(step)?, Environment::new(host, variables)) };
        srun::start(host, component, &mut environment)
    });
    started.map_or(null_mut(), |step| Arc::into_raw(step).cast_mut().cast())
}

/// Ends the hub. A positive result becomes srun's exit status.
///
/// # Safety
/// `state` is a result of [`mpi_p_client_prelaunch`], passed once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_client_fini(state: *mut c_void) -> c_int {
    if state.is_null() {
        return 0;
    }
    // SAFETY: the pointer came from `Arc::into_raw` above.
    let step = unsafe { Arc::from_raw(state.cast::<srun::Step>()) };
    guarded(|_| Ok(Arc::into_inner(step).map_or(0, srun::Step::finish))).unwrap_or(1)
}

/// Starts the node, before slurmstepd forks its tasks.
///
/// # Safety
/// The arguments are those that Slurm passes to this hook.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_slurmstepd_prefork(
    record: *const c_void,
    variables: *mut *mut *mut c_char,
) -> c_int {
    let started = guarded(|host| {
        // SAFETY: Slurm passes its step record and an environment array.
        let (id, mut environment) = unsafe {
            (
                host.step_of_record(record),
                Environment::new(host, variables),
            )
        };
        stepd::start(host, id, &mut environment);
        Ok(0)
    });
    started.unwrap_or(FAILURE)
}

/// Makes a forked task a rank.
///
/// # Safety
/// The arguments are those that Slurm passes to this hook.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_slurmstepd_task(
    task: *const c_void,
    variables: *mut *mut *mut c_char,
) -> c_int {
    let prepared = guarded(|host| {
        // SAFETY: Slurm passes its task information and an environment array.
        let (task, mut environment) =
            unsafe { (host::task(task), Environment::new(host, variables)) };
        stepd::prepare_task(task, &mut environment).map(|()| 0)
    });
    prepared.unwrap_or(FAILURE)
}

// The next four hooks must exist. Their types are private to Slurm, so we read mpi.conf ourselves.

/// Declares no keys.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_options(_options: *mut c_void, _count: *mut c_int) {}

/// Takes no values.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_set(_table: *mut c_void) {}

/// Has nothing for slurmd to pass on.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_get() -> *mut c_void {
    null_mut()
}

/// Adds nothing to `scontrol show config`.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_get_printable() -> *mut c_void {
    null_mut()
}
