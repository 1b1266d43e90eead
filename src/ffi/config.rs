//! The config object.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use tracing::Level;

use super::error::{free, guard};
use super::pointer::{c_string, non_null, output, text};
use crate::Config;

/// Settings. A hub, node or peer takes a copy when it is made. Only one thread may use a config while
/// it is being changed.
pub struct ConfigHandle(pub(super) Config);

/// Takes one line of the log, without a newline. Levels run from 1 (error) to 5 (trace). It is called
/// on any thread, and must not call rollcall.
pub type LogCallback =
    Option<unsafe extern "C" fn(context: *mut c_void, level: c_int, line: *const c_char)>;

/// Makes a config from the defaults and this process's ROLLCALL_ variables.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_config_new(
    config: Option<&mut MaybeUninit<Box<ConfigHandle>>>,
) -> c_int {
    guard(|| {
        output(config, "config", || {
            Ok(Box::new(ConfigHandle(Config::from_environment()?)))
        })
    })
}

/// Changes a setting, such as "transport" to "ucx". An empty value means the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_config_set(
    config: Option<&mut ConfigHandle>,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: both are C strings.
    guard(|| unsafe {
        non_null(config, "config")?
            .0
            .set(text(name, "name")?, text(value, "value")?)
    })
}

/// Sends the log to a callback instead of stderr. The setting "log" says what is logged. `context` may
/// be NULL, and must outlive all objects that are made from this config.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_config_set_log(
    config: Option<&mut ConfigHandle>,
    callback: LogCallback,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let callback = non_null(callback, "callback")?;
        // As a number, it may be shared between threads.
        let context = context.expose_provenance();
        non_null(config, "config")?.0.set_log(move |level, line| {
            let level = match level {
                Level::ERROR => 1,
                Level::WARN => 2,
                Level::INFO => 3,
                Level::DEBUG => 4,
                Level::TRACE => 5,
            };
            let context = std::ptr::with_exposed_provenance_mut(context);
            // SAFETY: the caller has promised that the callback takes this context on any thread.
            unsafe { callback(context, level, c_string(line).as_ptr()) };
        });
        Ok(())
    })
}

/// Names the job's user, for a launcher that runs as root. Only that uid may connect to a node, and
/// the job's files are made and removed with its rights. The default is the effective uid.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_config_set_user(config: Option<&mut ConfigHandle>, uid: u32) -> c_int {
    guard(|| {
        non_null(config, "config")?.0.set_user(uid);
        Ok(())
    })
}

/// Frees a config. What was made from it lives on.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_config_free(config: Option<Box<ConfigHandle>>) {
    free(config);
}
