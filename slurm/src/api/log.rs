//! Slurm's log, and the quota that a step has in it.

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicUsize, Ordering};

use rollcall::support::one_line;

use super::function;

/// What one step may add to a daemon's log.
const QUOTA: usize = 64 << 10;
/// About what Slurm puts before a line: the time, the step and our name.
const LINE_OVERHEAD: usize = 64;

fn write(level: &CStr, text: &str) {
    let text = CString::new(one_line(text)).unwrap_or_default();
    // SAFETY: Slurm's log functions are like printf, and the format consumes one C string.
    unsafe {
        if let Ok(log) = function::<unsafe extern "C" fn(*const c_char, ...)>(level) {
            log(c"rollcall: %s".as_ptr(), text.as_ptr());
        }
    }
}

/// Writes one line of bounded length to Slurm's log. In srun and in a running step, the user sees it
/// too. This is for what happens once to a step or a task; all else goes through a [`StepLog`].
pub fn log_error(text: &str) {
    write(c"slurm_error", text);
}

/// One step's share of a daemon's log, so that no job can fill the disk.
#[derive(Default)]
pub struct StepLog {
    used: AtomicUsize,
}

impl StepLog {
    /// Writes a line, unless the quota is used up.
    pub fn write(&self, text: &str) {
        if self.used.load(Ordering::Relaxed) > QUOTA {
            return;
        }
        let size = text.len() + LINE_OVERHEAD;
        let before = self.used.fetch_add(size, Ordering::Relaxed);
        if before + size <= QUOTA {
            write(c"slurm_info", text);
        } else if before <= QUOTA {
            let last_line = "this step has logged 64 KiB, and the rest is dropped; \
                          with ROLLCALL_LOG a job gets its whole log on its standard error";
            write(c"slurm_info", last_line);
        }
    }
}
