//! rollcall as Slurm's `mpi/pmix_rollcall` plugin. This file is what Slurm sees.
//!
//! | Module | Its job |
//! |---|---|
//! | `api` | Slurm's functions, records, releases and log; nearly all of the `unsafe` code |
//! | `settings` | the configuration of a step |
//! | `srun` | the hub, and the steps that it spawns |
//! | `stepd` | the node, and the processes of its tasks |
//!
//! What needs none of Slurm's symbols is in `rollcall::launch`, such as the ticket that srun sends to the nodes.

mod api;
mod settings;
mod srun;
mod stepd;

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use api::{Environment, Slurm, SlurmProgram, Task};
use rollcall::Result;
use rollcall::process::catch_panic;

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
        guarded(|slurm| {
            plugin_version.store(slurm.release.version, Ordering::Relaxed);
            Ok(())
        });
    }
    adopt_version
};

/// Runs a hook. A failure or a panic goes to Slurm's log, and no further.
fn guarded<T>(hook: impl FnOnce(&'static Slurm) -> Result<T>) -> Option<T> {
    match catch_panic(|| hook(Slurm::get()?)) {
        Ok(value) => Some(value),
        Err(error) => {
            api::log_error(&error.message);
            None
        }
    }
}

/// Called by every program that loads us, once for each name that we are installed under.
#[unsafe(no_mangle)]
pub extern "C" fn init() -> c_int {
    guarded(|slurm| {
        if slurm.program == SlurmProgram::Slurmd {
            // Steps then need not scan the hardware, and a restart notices a driver that loaded late.
            rollcall::machine::refresh_topology();
            // An admin learns of a bad mpi.conf now, not from the first job.
            settings::check_site(slurm)?;
        }
        Ok(())
    });
    0
}

/// Called in slurmstepd when its tasks have ended, and in the other daemons as they stop.
#[unsafe(no_mangle)]
pub extern "C" fn fini() {
    guarded(|_| stepd::finish());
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
    let started = guarded(|slurm| {
        // SAFETY: Slurm passes its step information.
        let component = unsafe { slurm.component(step) }?;
        // SAFETY: Slurm passes an environment array.
        let mut environment = unsafe { Environment::new(slurm, variables) };
        srun::start(slurm, component, &mut environment)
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
    let started = guarded(|slurm| {
        // SAFETY: Slurm passes its step record.
        let id = unsafe { slurm.step_of_record(record) };
        // SAFETY: Slurm passes an environment array.
        let mut environment = unsafe { Environment::new(slurm, variables) };
        stepd::start(slurm, id, &mut environment)?;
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
    let prepared = guarded(|slurm| {
        // SAFETY: Slurm passes its task information.
        let task = unsafe { Task::read(task) };
        // SAFETY: Slurm passes an environment array.
        let mut environment = unsafe { Environment::new(slurm, variables) };
        stepd::prepare_task(task, &mut environment)?;
        Ok(0)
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
