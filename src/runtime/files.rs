//! The job's files. Users choose their paths, so root uses them only with the user's rights.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, getgroups, mkdtemp, setfsgid, setfsuid};

use crate::client::call::{Cleanup, Sweep};
use crate::error::Result;
use crate::transport::system;

/// The group of a user that the machine does not know.
const NO_GROUP: u32 = 65534;
/// A deeper tree is left alone, rather than risk the host's stack.
const MAX_DEPTH: usize = 64;

/// Does file work with a user's rights. Only this thread changes: the host's others stay root.
pub fn as_user<T>(user: Option<u32>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(account) = Account::unless_ours(user) else {
        return work();
    };
    let _rights = account.assume(&account.groups())?;
    work()
}

/// Like [`as_user`], for the work of every step. Listing a user's groups can mean a query to a
/// directory server, so `work` first runs with the primary group alone, and again if it is denied.
fn as_user_retrying<T>(user: Option<u32>, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let Some(account) = Account::unless_ours(user) else {
        return work();
    };
    let rights = account.assume(&[])?;
    let result = work();
    drop(rights);
    if !is_denied(&result) {
        return result;
    }
    let _rights = account.assume(&account.groups())?;
    work()
}

fn is_denied<T>(result: &io::Result<T>) -> bool {
    matches!(result, Err(error) if error.kind() == io::ErrorKind::PermissionDenied)
}

/// A user other than the one that we run as.
struct Account {
    uid: Uid,
    gid: Gid,
    /// `None` if the machine does not know the user.
    name: Option<CString>,
}

impl Account {
    fn unless_ours(user: Option<u32>) -> Option<Self> {
        let uid = Uid::from_raw(user?);
        if uid == geteuid() {
            return None;
        }
        let (gid, name) = match User::from_uid(uid) {
            Ok(Some(user)) => (user.gid, CString::new(user.name).ok()),
            _ => (Gid::from_raw(NO_GROUP), None),
        };
        Some(Self { uid, gid, name })
    }

    fn groups(&self) -> Vec<Gid> {
        match &self.name {
            Some(name) => getgrouplist(name, self.gid).unwrap_or_default(),
            None => Vec::new(),
        }
    }

    /// Gives this thread the user's rights to files, until the result is dropped.
    fn assume(&self, groups: &[Gid]) -> io::Result<SavedRights> {
        let own_groups = getgroups()?;
        let dumpable = prctl::get_dumpable().ok();
        set_thread_groups(groups)?;
        let saved = SavedRights {
            groups: own_groups,
            gid: setfsgid(self.gid),
            uid: setfsuid(self.uid),
            dumpable,
        };
        // These calls report no errors, only what was in force before, so a second call checks the first.
        if setfsuid(self.uid) != self.uid || setfsgid(self.gid) != self.gid {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(saved)
    }
}

/// Our own rights, which come back when this is dropped.
struct SavedRights {
    groups: Vec<Gid>,
    gid: Gid,
    uid: Uid,
    /// The kernel resets it on any change of identity.
    dumpable: Option<bool>,
}

impl Drop for SavedRights {
    fn drop(&mut self) {
        setfsuid(self.uid);
        setfsgid(self.gid);
        let _ = set_thread_groups(&self.groups);
        if let Some(dumpable) = self.dumpable {
            let _ = prctl::set_dumpable(dumpable);
        }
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

/// Makes a private directory for one node of a job. It is called `name` if that is a plain file name
/// that nothing has yet, and otherwise has a random name.
pub fn make_directory(user: Option<u32>, parent: &Path, name: Option<&str>) -> io::Result<PathBuf> {
    as_user_retrying(user, || {
        if let Some(name) = name
            && !name.contains('/')
        {
            let path = parent.join(name);
            if fs::DirBuilder::new().mode(0o700).create(&path).is_ok() {
                return Ok(path);
            }
        }
        // Not the crate tempfile: its names cost a host's main thread a block that Valgrind reports as lost.
        Ok(mkdtemp(&parent.join("rollcall.XXXXXX"))?)
    })
}

/// Removes what ranks asked to have removed, and then the job's directory. What is gone already, or
/// is not the user's to remove, is passed over.
pub fn remove(
    user: Option<u32>,
    cleanups: &BTreeSet<Cleanup>,
    directory: Option<&Path>,
) -> Result<()> {
    let has_run = Cell::new(false);
    let result = as_user_retrying(user, || {
        has_run.set(true);
        let mut removal = Removal::default();
        // Backwards, so that files go before their directories.
        for cleanup in cleanups.iter().rev() {
            match &cleanup.directory {
                Some(options) => removal.sweep(&cleanup.path, options, 0),
                None => removal.record(fs::remove_file(&cleanup.path)),
            }
        }
        if let Some(directory) = directory {
            removal.record(fs::remove_dir_all(directory));
        }
        if removal.was_denied {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(())
    });
    match result {
        Err(error) if !has_run.get() => Err(system::error(
            "cannot take the job user's rights to clean up",
            error,
        )),
        _ => Ok(()),
    }
}

/// One pass over the files to remove, which goes on past any that it cannot.
#[derive(Default)]
struct Removal {
    was_denied: bool,
}

impl Removal {
    fn record<T>(&mut self, result: io::Result<T>) {
        self.was_denied |= is_denied(&result);
    }

    fn sweep(&mut self, directory: &Path, options: &Sweep, depth: usize) {
        if depth == MAX_DEPTH || directory.is_symlink() {
            return;
        }
        let entries = match fs::read_dir(directory) {
            Ok(entries) => entries,
            failed => return self.record(failed),
        };
        for entry in entries.flatten() {
            let path = entry.path();
            let is_ignored = |name: &PathBuf| !name.as_os_str().is_empty() && path.ends_with(name);
            if options.ignore.iter().any(is_ignored) {
                continue;
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                if options.recursive {
                    self.sweep(&path, options, depth + 1);
                }
            } else if !options.only_empty {
                self.record(fs::remove_file(path));
            }
        }
        if depth > 0 || !options.keep_top {
            self.record(fs::remove_dir(directory));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_sweep_keeps_what_is_ignored_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for name in ["job/deep", "outside"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        for name in ["job/deep/a", "job/keep", "outside/b"] {
            fs::write(path(name), "").unwrap();
        }
        symlink(path("outside"), path("job/link")).unwrap();
        let cleanup = Cleanup {
            path: path("job"),
            directory: Some(Sweep {
                recursive: true,
                ignore: vec!["keep".into()],
                ..Sweep::default()
            }),
        };
        remove(None, &[cleanup].into(), None).unwrap();
        assert_eq!(
            ["job/deep", "job/link", "job/keep", "outside/b"].map(|name| path(name).exists()),
            [false, false, true, true]
        );
    }

    #[test]
    fn a_directory_gets_the_wanted_name_only_if_that_is_plain_and_free() {
        let root = tempfile::tempdir().unwrap();
        let make = |name| make_directory(None, root.path(), Some(name)).unwrap();
        let first = make("wanted");
        assert_eq!(first, root.path().join("wanted"));
        assert_eq!(
            first.metadata().unwrap().permissions().mode() & 0o777,
            0o700
        );
        for name in ["wanted", "wanted/inner", "..", ""] {
            let made = make(name);
            assert_eq!(made.parent(), Some(root.path()));
            let made = made.file_name().unwrap().to_string_lossy();
            assert!(made.starts_with("rollcall."), "{name:?} became {made}");
        }
    }
}
