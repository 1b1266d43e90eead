//! Loads UCX into somebody else's process, and keeps it from changing that process.
//!
//! As it loads, UCX takes over five signals and patches `mmap`, unless its settings say otherwise.
//! Changing the environment would race with the host's threads. But since 1.12 UCX also reads
//! `ucx.conf` from the working directory, and a thread can have a working directory of its own.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::os::unix::Library;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, fchdir, geteuid, mkdtemp};

use super::bindings::Api;
use crate::error::{Error, ErrorKind, Result};
use crate::util::text::one_line;

const SONAME: &str = "libucp.so.0";
/// The library, loaded with the other, whose constructor reads the settings.
const SERVICES_SONAME: &str = "libucs.so.0";

const SETTINGS_FILE: &str = "ucx.conf";
/// No signal handlers, no hooks in `mmap` and `malloc`, and no thread that serves a file system.
const SETTINGS: &str = "\
UCX_HANDLE_ERRORS=none
UCX_DEBUG_SIGNO=0
UCX_MEM_EVENTS=n
UCX_MEM_MALLOC_HOOKS=n
UCX_MEM_MALLOC_RELOC=n
UCX_VFS_ENABLE=n
";
/// The settings go under the first of these that we may write.
const SETTINGS_PARENTS: [&str; 3] = ["/run", "/dev/shm", "/tmp"];

const UCS_LOG_LEVEL_WARN: c_int = 2;
const UCS_LOG_FUNC_RC_STOP: c_int = 0;

/// UCX's last warning or error, which usually says more than its status.
static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);

type LogHandler = unsafe extern "C" fn(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: c_int,
    component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_int;

unsafe extern "C" {
    /// A `va_list` is passed as a pointer on the machines that UCX runs on.
    fn vsnprintf(
        buffer: *mut c_char,
        size: usize,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int;
}

/// UCX's functions. The library is loaded once and never unloaded, which it does not survive.
/// Make the first call on a thread of its own, whose working directory it changes.
pub fn load() -> Result<&'static Api> {
    static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
    let loaded = API.get_or_init(|| {
        open().map_err(|error| match std::error::Error::source(&error) {
            Some(source) => source.to_string(),
            None => error.to_string(),
        })
    });
    loaded.as_ref().map_err(|reason| {
        ErrorKind::Unsupported.because(format!(
            "{reason}; install UCX, or set ROLLCALL_TRANSPORT=tcp"
        ))
    })
}

/// An error with UCX's last warning added.
pub fn error_with_warning(message: String) -> Error {
    let mut warning = LAST_WARNING.lock().unwrap_or_else(PoisonError::into_inner);
    match warning.take() {
        Some(warning) => ErrorKind::System.because(format!("{message}: {warning}")),
        None => ErrorKind::System.because(message),
    }
}

fn open() -> std::result::Result<Api, libloading::Error> {
    // If the host uses UCX itself, its choices stand.
    if let Some(library) = already_loaded(SONAME) {
        // SAFETY: this is UCX's soname, whose functions have the signatures in the bindings.
        return unsafe { Api::from_library(library) };
    }
    let host_has_services = already_loaded(SERVICES_SONAME).is_some();
    let settings = SettingsDirectory::enter();
    // SAFETY: as above, and the two functions are declared so in UCX's headers. The log handler
    // stays valid because our own library is never unloaded.
    unsafe {
        let library = Library::open(Some(SONAME), libc::RTLD_LAZY | libc::RTLD_NODELETE)?;
        drop(settings);
        if !host_has_services {
            // UCX has taken the signals after all if it is older than 1.12, if the settings could not
            // be put in place, or if the host's environment overrides them.
            library.get::<unsafe extern "C" fn()>("ucs_debug_disable_signals")?();
        }
        library.get::<unsafe extern "C" fn(LogHandler)>("ucs_log_push_handler")?(log);
        Api::from_library(library)
    }
}

fn already_loaded(soname: &str) -> Option<Library> {
    // SAFETY: with RTLD_NOLOAD, no code of the library runs.
    unsafe { Library::open(Some(soname), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// A private directory that holds [`SETTINGS`], and is this thread's working directory until dropped.
struct SettingsDirectory(PathBuf);

impl SettingsDirectory {
    /// `None` if the kernel refuses the thread its own working directory, or nothing is writable.
    fn enter() -> Option<Self> {
        unshare(CloneFlags::CLONE_FS).ok()?;
        // Whatever fails below, UCX must not read a user's ucx.conf.
        chdir("/").ok()?;
        SETTINGS_PARENTS
            .iter()
            .find_map(|parent| Self::enter_under(Path::new(parent)).ok())
    }

    fn enter_under(parent: &Path) -> io::Result<Self> {
        let path = mkdtemp(&parent.join("rollcall-ucx.XXXXXX"))?;
        // The parent may be a job's private /tmp, whose owner could put something else at that path.
        let directory = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(&path)?;
        let metadata = directory.metadata()?;
        if metadata.uid() != geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        fchdir(&directory)?;
        let entered = Self(path);
        File::create_new(SETTINGS_FILE)?.write_all(SETTINGS.as_bytes())?;
        Ok(entered)
    }
}

impl Drop for SettingsDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_file(SETTINGS_FILE);
        let _ = chdir("/");
        let _ = fs::remove_dir(&self.0);
    }
}

/// Takes UCX's log, which would otherwise go to the host's standard output.
unsafe extern "C" fn log(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_int,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_int {
    if level > UCS_LOG_LEVEL_WARN {
        return UCS_LOG_FUNC_RC_STOP;
    }
    let mut buffer = [0u8; 400];
    // SAFETY: UCX passes a format and its arguments, and the size is the buffer's.
    unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    let text = one_line(&text.to_string_lossy());
    // We give these settings in the spellings of all versions, and UCX warns of the ones it lacks.
    let is_expected = text.contains("CONN_NB") || text.contains("TX_SEG_SIZE");
    if !is_expected && let Ok(mut warning) = LAST_WARNING.lock() {
        *warning = Some(text);
    }
    UCS_LOG_FUNC_RC_STOP
}
