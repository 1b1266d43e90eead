//! What else lives in the ranks' process groups, and what it is doing there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use nix::unistd::{Pid, getpgid, getsid};
use rollcall::Rank;
use rollcall::process::ProcessEntry;
use rollcall::support::one_line;

/// A file's device and inode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn of(descriptor: BorrowedFd) -> Option<Self> {
        let status = nix::sys::stat::fstat(descriptor).ok()?;
        Some(Self(status.st_dev, status.st_ino))
    }
}

/// The process group that a rank leads.
#[derive(Clone, Copy)]
pub struct ProcessGroup {
    pub rank: Rank,
    pub has_exited: bool,
    /// What the rank was started with.
    pub input: Option<FileId>,
    pub outputs: [Option<FileId>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessRole {
    /// It reads a pipe, as the `gzip` of `app > >(gzip >out)` does, or it was started by one that does.
    /// It has work to finish once the rank has exited.
    Filter,
    /// It can still write to the rank's output.
    Writer,
    /// It is no filter, and cannot write to the rank's output.
    Other,
}

/// A live process in a rank's group.
pub struct GroupProcess {
    pub pid: Pid,
    pub group: Pid,
    pub role: ProcessRole,
    rank: Rank,
    parent: Pid,
    name: String,
}

impl fmt::Display for GroupProcess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = one_line(&self.name);
        write!(
            formatter,
            "{name} (pid {}, of rank {})",
            self.pid, self.rank
        )
    }
}

/// The members of these groups, by ascending id. This makes a system call for every process of the machine.
pub fn members(groups: &BTreeMap<Pid, ProcessGroup>) -> Vec<GroupProcess> {
    let mut members = Vec::new();
    if groups.is_empty() {
        return members;
    }
    let session = getsid(None).map_or(0, Pid::as_raw);
    let mut reused = BTreeSet::new();
    for pid in all_processes() {
        let Some((&id, group)) = getpgid(Some(pid))
            .ok()
            .and_then(|id| groups.get_key_value(&id))
        else {
            continue;
        };
        let Some(process) = ProcessEntry::read(pid.as_raw()) else {
            continue;
        };
        // Once a group is empty, a stranger can get its number.
        if process.session != session || (pid == id && group.has_exited) {
            reused.insert(id);
        }
        members.push(GroupProcess {
            pid,
            group: id,
            role: if pid == id {
                ProcessRole::Writer
            } else {
                role_of(pid, group)
            },
            rank: group.rank,
            parent: Pid::from_raw(process.parent),
            name: process.name,
        });
    }
    members.retain(|member| !reused.contains(&member.group));
    mark_descendants_of_filters(&mut members);
    members
}

fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

fn role_of(pid: Pid, group: &ProcessGroup) -> ProcessRole {
    let mut role = ProcessRole::Other;
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd"));
    for entry in descriptors.into_iter().flatten().flatten() {
        let link = entry.path();
        let Ok(file) = link.metadata() else {
            continue;
        };
        let id = Some(FileId(file.dev(), file.ino()));
        if group.outputs.contains(&id) {
            role = ProcessRole::Writer;
        } else if file.file_type().is_fifo() && id != group.input && is_filter_input(&link) {
            return ProcessRole::Filter;
        }
    }
    role
}

/// Whether a pipe is standard input or has a name. Programs keep other pipes for their own use.
fn is_filter_input(link: &Path) -> bool {
    // The link's mode says how the pipe was opened. Whoever also writes to it never sees its end.
    let is_read_only = link
        .symlink_metadata()
        .is_ok_and(|link| link.mode() & libc::S_IWUSR == 0);
    let has_name = link.read_link().is_ok_and(|target| target.is_absolute());
    is_read_only && (link.ends_with("0") || has_name)
}

fn mark_descendants_of_filters(members: &mut [GroupProcess]) {
    let mut parents: BTreeSet<_> = members
        .iter()
        .filter(|member| member.role == ProcessRole::Filter)
        .map(|member| member.pid)
        .collect();
    while !parents.is_empty() {
        let mut children = BTreeSet::new();
        for member in members.iter_mut() {
            if member.role != ProcessRole::Filter && parents.contains(&member.parent) {
                member.role = ProcessRole::Filter;
                children.insert(member.pid);
            }
        }
        parents = children;
    }
}
