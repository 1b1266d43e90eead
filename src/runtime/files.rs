//! The job's files. Users choose their paths, so root touches them only with the user's rights.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getgroups, mkdtemp, setfsgid, setfsuid};

use crate::client::call::{Cleanup, Sweep};
use crate::error::Result;
use crate::transport::system;

/// The group of a user that the machine does not know.
const NO_GROUP: u32 = 65534;
/// A deeper tree is left alone, rather than risk the host's stack.
const DEEPEST: usize = 64;

/// Does file work with a user's rights. Only this thread changes: the host's others stay root.
pub fn as_user<T>(user: Option<u32>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(uid) = user.map(Uid::from_raw).filter(|uid| *uid != geteuid()) else {
        return work();
    };
    let gid = User::from_uid(uid)
        .ok()
        .flatten()
        .map_or(Gid::from_raw(NO_GROUP), |user| user.gid);
    let (groups, dumpable) = (getgroups()?, prctl::get_dumpable());
    set_thread_groups(&[])?;
    let _own = Own {
        groups,
        gid: setfsgid(gid),
        uid: setfsuid(uid),
        dumpable: dumpable.ok(),
    };
    // These calls report no errors, only what was in force before.
    if (setfsuid(uid), setfsgid(gid)) != (uid, gid) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    work()
}

/// Our own rights, which come back when this is dropped.
struct Own {
    groups: Vec<Gid>,
    gid: Gid,
    uid: Uid,
    /// The kernel resets it on any change of identity.
    dumpable: Option<bool>,
}

impl Drop for Own {
    fn drop(&mut self) {
        let _ = (
            setfsuid(self.uid),
            setfsgid(self.gid),
            set_thread_groups(&self.groups),
            self.dumpable.map(prctl::set_dumpable),
        );
    }
}

/// libc's `setgroups` would change every thread.
fn set_thread_groups(groups: &[Gid]) -> io::Result<()> {
    let groups: Vec<_> = groups.iter().map(|group| group.as_raw()).collect();
    // SAFETY: the kernel reads that many group ids from the vector.
    let result = unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Makes a private directory for one node of a job.
pub fn make_directory(user: Option<u32>, parent: Option<&Path>) -> io::Result<PathBuf> {
    // Not the crate tempfile: its names cost a host's main thread a block that Valgrind reports as lost.
    as_user(user, || {
        Ok(mkdtemp(
            &parent.unwrap_or("/tmp".as_ref()).join("rollcall.XXXXXX"),
        )?)
    })
}

/// Removes what ranks asked to have removed, and then the job's directory. What is gone already, or
/// is not the user's to remove, is passed over.
pub fn remove(
    user: Option<u32>,
    cleanups: &BTreeSet<Cleanup>,
    directory: Option<&Path>,
) -> Result<()> {
    let removed = as_user(user, || {
        // Backwards, so that files go before their directories.
        for Cleanup { path, directory } in cleanups.iter().rev() {
            let _ = directory
                .as_ref()
                .map_or_else(|| fs::remove_file(path), |how| sweep(path, how, 0));
        }
        directory.map(fs::remove_dir_all);
        Ok(())
    });
    removed.map_err(|error| system::error("cannot take the job user's rights to clean up", error))
}

fn sweep(directory: &Path, how: &Sweep, depth: usize) -> io::Result<()> {
    if depth == DEEPEST || directory.is_symlink() {
        return Ok(());
    }
    for entry in fs::read_dir(directory)?.flatten() {
        let path = entry.path();
        let _ = match entry.file_type()?.is_dir() {
            _ if how
                .ignore
                .iter()
                .any(|ignored| path.ends_with(ignored) && !ignored.as_os_str().is_empty()) =>
            {
                Ok(())
            }
            true if how.recursive => sweep(&path, how, depth + 1),
            false if !how.only_empty => fs::remove_file(path),
            _ => Ok(()),
        };
    }
    if depth == 0 && how.keep_top {
        Ok(())
    } else {
        fs::remove_dir(directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_spares_what_it_is_told_to_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        ["job/deep", "outside"]
            .iter()
            .for_each(|name| fs::create_dir_all(path(name)).unwrap());
        ["job/deep/a", "job/keep", "outside/b"]
            .iter()
            .for_each(|name| fs::write(path(name), "").unwrap());
        std::os::unix::fs::symlink(path("outside"), path("job/link")).unwrap();
        let how = Sweep {
            recursive: true,
            ignore: vec!["keep".into()],
            ..Sweep::default()
        };
        remove(
            None,
            &[Cleanup {
                path: path("job"),
                directory: Some(how),
            }]
            .into(),
            None,
        )
        .unwrap();
        assert_eq!(
            ["job/deep", "job/link", "job/keep", "outside/b"].map(|name| path(name).exists()),
            [false, false, true, true]
        );
    }
}
