//! `PMIx_Job_control`. We serve only its clean-up requests, with which Open MPI has its shared
//! memory removed after a crash.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::client::call::{Call, Cleanup, Sweep};
use crate::error::invalid;
use crate::limits;
use crate::pmix::codec::Reader;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Request, unsupported};
use crate::pmix::value::{Info, is_set};

/// `PMIx_Job_control`: the processes to act on, then directives.
pub fn handle_job_control(request: &mut Request<'_>) -> Handled {
    let _targets = request.reader.list(Reader::process)?;
    let directives = request.directives(&[
        keys::JOB_CTRL_ID,
        keys::REGISTER_CLEANUP,
        keys::REGISTER_CLEANUP_DIR,
        keys::CLEANUP_RECURSIVE,
        keys::CLEANUP_EMPTY,
        keys::CLEANUP_LEAVE_TOPDIR,
        keys::CLEANUP_IGNORE,
    ])?;
    let files = paths(&directives, keys::REGISTER_CLEANUP);
    let directories = paths(&directives, keys::REGISTER_CLEANUP_DIR);
    if directives.iter().any(is_other_action) || (files.is_empty() && directories.is_empty()) {
        return Err(unsupported("of job control, only clean-up is served"));
    }
    if !files
        .iter()
        .chain(&directories)
        .all(|path| path.is_absolute())
    {
        return Err(invalid("a path to clean up must be absolute").into());
    }

    let sweep = Sweep {
        recursive: is_set(&directives, keys::CLEANUP_RECURSIVE),
        only_empty: is_set(&directives, keys::CLEANUP_EMPTY),
        keep_top: is_set(&directives, keys::CLEANUP_LEAVE_TOPDIR),
        ignore: paths(&directives, keys::CLEANUP_IGNORE),
    };
    let copies = directories.len() * sweep.ignore.len();
    limits::check("paths to keep, times directories", copies, limits::PENDING)?;
    let mut cleanups = Vec::new();
    for path in files {
        cleanups.push(Cleanup {
            path,
            directory: None,
        });
    }
    for path in directories {
        cleanups.push(Cleanup {
            path,
            directory: Some(sweep.clone()),
        });
    }
    Ok(Outcome::call(Call::Cleanup(cleanups)))
}

/// Whether a directive asks to pause, signal, kill or checkpoint ranks, or the like.
fn is_other_action(info: &Info) -> bool {
    info.key.starts_with(keys::JOB_CTRL_PREFIX.as_bytes()) && info.key != keys::JOB_CTRL_ID
}

/// The paths under a key, which may come many times, each with a comma-separated list.
fn paths(directives: &[Info], key: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for info in directives {
        if info.key == key
            && let Some(list) = info.value.as_bytes()
        {
            for path in list.split(|byte| *byte == b',') {
                paths.push(OsStr::from_bytes(path).into());
            }
        }
    }
    paths
}
