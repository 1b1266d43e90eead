//! The Slurm program that has loaded us. Its functions are found at run time, so that one file serves
//! every release.

mod environment;
mod log;
mod records;
mod release;
mod stepd_socket;

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use rollcall::{Error, ErrorKind, Result};

pub use environment::Environment;
pub use log::{StepLog, log_error};
pub use records::{Component, StepId, Task};
use release::Release;
pub use stepd_socket::{StepdConnection, StepdSocket};

/// Which of Slurm's programs we are in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlurmProgram {
    /// It runs with the user's rights, on the user's terminal.
    Srun,
    /// The node's long-lived daemon.
    Slurmd,
    /// slurmstepd or slurmctld.
    OtherDaemon,
}

impl SlurmProgram {
    /// Sites rename srun in order to wrap it, but the daemons' names are fixed.
    fn of_this_process() -> Self {
        let executable = std::env::current_exe().unwrap_or_else(|_| "slurm".into());
        let name = executable.file_name().unwrap_or_default().as_bytes();
        // Debian's is slurmd-wlm.
        if name == b"slurmd" || name.starts_with(b"slurmd-") {
            Self::Slurmd
        } else if name.starts_with(b"slurm") {
            Self::OtherDaemon
        } else {
            Self::Srun
        }
    }
}

/// Slurm, as far as we use it.
pub struct Slurm {
    pub program: SlurmProgram,
    pub release: Release,
    set_variable:
        unsafe extern "C" fn(*mut *mut *mut c_char, *const c_char, *const c_char) -> c_int,
    unset_variable: unsafe extern "C" fn(*mut *mut c_char, *const c_char),
    free: unsafe extern "C" fn(*mut *mut c_void),
    configuration_path: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    temporary_directory: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    port_range: unsafe extern "C" fn() -> *const [u16; 2],
}

/// Finds one of Slurm's functions.
///
/// # Safety
/// `F` is a pointer to a function with that one's signature.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        return Err(ErrorKind::Unsupported.because(format!("this Slurm has no function {name:?}")));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

impl Slurm {
    /// Fails in a release that we do not know. Takes no lock once the plugin is loaded.
    pub fn get() -> Result<&'static Self> {
        static SLURM: OnceLock<Result<Slurm>> = OnceLock::new();
        SLURM.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let release = Release::running()?;
        // SAFETY: each has the signature of its field in every release that we know.
        unsafe {
            Ok(Self {
                program: SlurmProgram::of_this_process(),
                release,
                set_variable: function(c"slurm_env_array_overwrite")?,
                unset_variable: function(c"slurm_unsetenvp")?,
                free: function(c"slurm_xfree")?,
                configuration_path: function(c"slurm_get_extra_conf_path")?,
                temporary_directory: function(c"slurm_get_tmp_fs")?,
                port_range: function(c"slurm_get_srun_port_range")?,
            })
        }
    }

    /// Copies and frees a path.
    ///
    /// # Safety
    /// `text` is null, or a string from Slurm's allocator that is ours to free.
    unsafe fn take_path(&self, mut text: *mut c_char) -> Option<PathBuf> {
        if text.is_null() {
            return None;
        }
        // SAFETY: the caller vouches for the string, which is not used after it is freed.
        unsafe {
            let path = OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).into();
            (self.free)((&raw mut text).cast());
            Some(path)
        }
    }

    /// Where `mpi.conf` would be.
    pub fn mpi_conf(&self) -> Option<PathBuf> {
        // SAFETY: it takes a C string and returns a new one.
        unsafe { self.take_path((self.configuration_path)(c"mpi.conf".as_ptr())) }
    }

    /// `TmpFS` on that node.
    pub fn tmp_fs(&self, node: &str) -> Option<String> {
        let node = CString::new(node).ok()?;
        // SAFETY: it takes a C string and returns a new one.
        let path = unsafe { self.take_path((self.temporary_directory)(node.as_ptr())) }?;
        path.into_os_string().into_string().ok()
    }

    /// `SrunPortRange`.
    pub fn srun_ports(&self) -> Option<RangeInclusive<u16>> {
        // SAFETY: it returns null, or two numbers that live as long as the configuration.
        let [first, last] = *unsafe { (self.port_range)().as_ref() }?;
        (last > 0).then_some(first..=last)
    }
}

/// Turns a system's error into ours, led by what we were doing.
pub fn failed<E: std::fmt::Display>(attempt: &str) -> impl FnOnce(E) -> Error {
    move |error| ErrorKind::System.because(format!("{attempt}: {error}"))
}
