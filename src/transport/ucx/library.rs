//! Loading UCX into somebody else's process, without what it does to a process by default.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::Library;

use super::bindings::Api;
use crate::error::{Error, ErrorKind, Result};
use crate::util::text::one_line;

const NAME: &str = "libucp.so.0";

/// UCX reads these while it is being loaded, so nothing but the environment can set them. They keep
/// it from taking over signals, patching `mmap` and `malloc`, and serving a file system.
const MANNERS: [&CStr; 6] = [
    c"UCX_HANDLE_ERRORS=none",
    c"UCX_DEBUG_SIGNO=0",
    c"UCX_MEM_EVENTS=n",
    c"UCX_MEM_MALLOC_HOOKS=n",
    c"UCX_MEM_MALLOC_RELOC=n",
    c"UCX_VFS_ENABLE=n",
];

/// UCX's last warning or error, which usually says more than its status.
static COMPLAINT: Mutex<String> = Mutex::new(String::new());

type LogHandler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_int,
    *const c_void,
    *const c_char,
    *mut c_void,
) -> c_int;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
    /// A `va_list` is passed as a pointer on the machines that UCX runs on.
    fn vsnprintf(
        buffer: *mut c_char,
        size: usize,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int;
}

/// UCX's functions. The library is loaded once and never unloaded, which it does not survive.
/// Call this on a thread of its own, whose working directory it changes.
pub fn load() -> Result<&'static Api> {
    static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
    let loaded = API.get_or_init(|| {
        let describe = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        // SAFETY: this is UCX's soname, whose functions have the signatures in the bindings.
        unsafe { open().and_then(|library| Api::from_library(library)) }.map_err(describe)
    });
    loaded.as_ref().map_err(|reason| {
        ErrorKind::Unsupported.because(format!(
            "{reason}; install UCX, or set ROLLCALL_TRANSPORT=tcp"
        ))
    })
}

/// An error with what UCX last said about it.
pub fn complain(message: String) -> Error {
    match COMPLAINT
        .lock()
        .map(|mut complaint| std::mem::take(&mut *complaint))
        .unwrap_or_default()
    {
        complaint if complaint.is_empty() => ErrorKind::System.because(message),
        complaint => ErrorKind::System.because(format!("{message}: {complaint}")),
    }
}

unsafe fn open() -> std::result::Result<Library, libloading::Error> {
    // SAFETY: nothing is loaded. If the host uses UCX itself, its choices stand.
    if let Ok(library) = unsafe { Library::open(Some(NAME), libc::RTLD_LAZY | libc::RTLD_NOLOAD) } {
        return Ok(library);
    }
    // UCX reads ucx.conf from the working directory, which may be a user's.
    if nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).is_ok() {
        let _ = std::env::set_current_dir("/");
    }
    // SAFETY: with these variables, UCX's constructors touch nothing of the host's.
    let library = with_manners(|| unsafe { Library::open(Some(NAME), libc::RTLD_LAZY) })?;
    // SAFETY: this is the function's signature, and our library is never unloaded.
    unsafe { library.get::<unsafe extern "C" fn(LogHandler)>(b"ucs_log_push_handler\0")?(log) };
    Ok(library)
}

/// Runs `work` with [`MANNERS`] in the environment. `setenv` could free what another thread is
/// reading, so a second array takes the place of the first, and neither is ever freed.
fn with_manners<T>(work: impl FnOnce() -> T) -> T {
    let name = |variable: &CStr| {
        variable
            .to_bytes()
            .split(|byte| *byte == b'=')
            .next()
            .map(<[u8]>::to_vec)
    };
    let own = std::env::vars_os().filter_map(|(name, value)| {
        CString::new([name.into_vec(), value.into_vec()].join(&b'=')).ok()
    });
    let own = own.filter(|variable| MANNERS.iter().all(|manner| name(manner) != name(variable)));
    let all = own
        .map(|variable| variable.into_raw().cast_const())
        .chain(MANNERS.map(CStr::as_ptr))
        .chain([std::ptr::null()]);
    static REPLACEMENT: AtomicPtr<*const c_char> = AtomicPtr::new(std::ptr::null_mut());
    let replacement = all.collect::<Vec<_>>().leak().as_mut_ptr();
    // Kept in reach, so that leak checkers do not report it.
    REPLACEMENT.store(std::hint::black_box(replacement), Ordering::Relaxed);
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let environment = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = environment.swap(REPLACEMENT.load(Ordering::Relaxed), Ordering::SeqCst);
    let result = work();
    // If the host has set a variable meanwhile, its array is the one to keep.
    let _ = environment.compare_exchange(replacement, original, Ordering::SeqCst, Ordering::SeqCst);
    result
}

/// Takes UCX's log, which would otherwise go to the host's standard output.
unsafe extern "C" fn log(
    _: *const c_char,
    _: c_uint,
    _: *const c_char,
    level: c_int,
    _: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_int {
    const WARNING: c_int = 2;
    const STOP: c_int = 0;
    let mut text = [0u8; 400];
    // SAFETY: UCX passes a format and its arguments, and the size is the buffer's.
    unsafe { vsnprintf(text.as_mut_ptr().cast(), text.len(), format, arguments) };
    let text = one_line(
        &CStr::from_bytes_until_nul(&text)
            .unwrap_or_default()
            .to_string_lossy(),
    );
    // UCX warns of the spelling of a setting that is meant for its other versions.
    let is_ours = ["CONN_NB", "TX_SEG_SIZE"]
        .iter()
        .any(|name| text.contains(name));
    if let (..=WARNING, false, Ok(mut complaint)) = (level, is_ours, COMPLAINT.lock()) {
        *complaint = text;
    }
    STOP
}
