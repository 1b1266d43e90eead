//! The Slurm program that has loaded us. Its functions are found at run time, so that one file serves
//! every release.

mod environment;
mod records;
mod release;

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::OnceLock;

use rollcall::{Error, ErrorKind, Result};

pub use environment::Environment;
pub use records::{Component, StepId, Task, task};
use release::Release;

/// Which of Slurm's programs we are in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// It runs with the user's rights, on the user's terminal.
    Srun,
    /// The node's long-lived daemon.
    Slurmd,
    /// slurmstepd or slurmctld.
    OtherDaemon,
}

/// Slurm, as far as we use it.
pub struct Host {
    pub program: Program,
    pub release: Release,
    set_variable:
        unsafe extern "C" fn(*mut *mut *mut c_char, *const c_char, *const c_char) -> c_int,
    unset_variable: unsafe extern "C" fn(*mut *mut c_char, *const c_char),
    free: unsafe extern "C" fn(*mut *mut c_char),
    configuration_path: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    temporary_directory: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    port_range: unsafe extern "C" fn() -> *const [u16; 2],
    connect_to_step:
        unsafe extern "C" fn(*const c_char, *const c_char, *const c_void, *mut u16) -> c_int,
    user_of_step: unsafe extern "C" fn(c_int, u16) -> libc::uid_t,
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

impl Host {
    /// Fails in a release that we do not know. Takes no lock once the plugin is loaded.
    pub fn get() -> Result<&'static Self> {
        static HOST: OnceLock<Result<Host>> = OnceLock::new();
        HOST.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let release = Release::running()?;
        // Sites rename srun in order to wrap it; the daemons' names are fixed.
        let executable = std::env::current_exe().unwrap_or_else(|_| "slurm".into());
        let program = match executable.file_name().unwrap_or_default().as_bytes() {
            // Debian's is slurmd-wlm.
            name if name.split(|byte| *byte == b'-').next() == Some(b"slurmd") => Program::Slurmd,
            name if name.starts_with(b"slurm") => Program::OtherDaemon,
            _ => Program::Srun,
        };
        // SAFETY: each has the signature of its field in every release that we know.
        unsafe {
            Ok(Self {
                program,
                release,
                set_variable: function(c"slurm_env_array_overwrite")?,
                unset_variable: function(c"slurm_unsetenvp")?,
                free: function(c"slurm_xfree")?,
                configuration_path: function(c"slurm_get_extra_conf_path")?,
                temporary_directory: function(c"slurm_get_tmp_fs")?,
                port_range: function(c"slurm_get_srun_port_range")?,
                connect_to_step: function(c"slurm_stepd_connect")?,
                user_of_step: function(c"slurm_stepd_get_uid")?,
            })
        }
    }

    /// Copies and frees a path that Slurm allocated.
    unsafe fn take_path(&self, mut text: *mut c_char) -> Option<PathBuf> {
        // SAFETY: the caller passes null, or a string from Slurm's allocator that is ours to free.
        unsafe {
            let path = (!text.is_null())
                .then(|| OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).into());
            (self.free)(&mut text);
            path
        }
    }

    /// Where `mpi.conf` would be.
    pub fn mpi_conf(&self) -> Option<PathBuf> {
        // SAFETY: it takes a C string and returns a new one.
        unsafe { self.take_path((self.configuration_path)(c"mpi.conf".as_ptr())) }
    }

    /// `TmpFS` on that node.
    pub fn tmp_fs(&self, node: &CStr) -> Option<PathBuf> {
        // SAFETY: it takes a C string and returns a new one.
        unsafe { self.take_path((self.temporary_directory)(node.as_ptr())) }
    }

    /// `SrunPortRange`.
    pub fn srun_ports(&self) -> Option<RangeInclusive<u16>> {
        // SAFETY: it returns null, or two numbers that live as long as the configuration.
        unsafe { (self.port_range)().as_ref() }
            .map(|[first, last]| *first..=*last)
            .filter(|ports| *ports.end() > 0)
    }

    /// The uid that a step of this node runs as, and `SlurmdSpoolDir`. Both come from slurmstepd's own
    /// socket, and so not from anything that the user controls.
    pub fn owner_and_spool(&self, node: &CStr, step: &StepId) -> Result<(u32, Option<PathBuf>)> {
        let mut protocol = 0;
        // SAFETY: the id has this release's shape, and the descriptor that comes back is ours.
        let (user, socket) = unsafe {
            let socket =
                (self.connect_to_step)(null(), node.as_ptr(), step.as_pointer(), &mut protocol);
            if socket < 0 {
                return Err(failed("cannot ask slurmstepd whose step this is")(
                    std::io::Error::last_os_error(),
                ));
            }
            (
                (self.user_of_step)(socket, protocol),
                UnixStream::from_raw_fd(socket),
            )
        };
        if user == libc::uid_t::MAX {
            return Err(ErrorKind::System.because("slurmstepd did not say whose step this is"));
        }
        Ok((
            user,
            socket
                .peer_addr()
                .ok()
                .and_then(|address| address.as_pathname()?.parent().map(Path::to_owned)),
        ))
    }
}

/// Turns a system's error into ours, led by what we were doing.
pub fn failed<E: std::fmt::Display>(attempt: &str) -> impl FnOnce(E) -> Error {
    move |error| ErrorKind::System.because(format!("{attempt}: {error}"))
}

fn log(level: &CStr, text: &str) {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    // SAFETY: Slurm's log functions are like printf, and the format consumes one C string.
    unsafe {
        if let Ok(log) = function::<unsafe extern "C" fn(*const c_char, ...)>(level) {
            log(c"rollcall: %s".as_ptr(), text.as_ptr());
        }
    }
}

/// Writes to Slurm's log. In srun and in a running step, the user sees it too.
pub fn log_error(text: &str) {
    log(c"slurm_error", text);
}

/// Writes to Slurm's log.
pub fn log_info(text: &str) {
    log(c"slurm_info", text);
}
