//! What `/proc` says of a rank's processes. A process that is gone or hidden yields nothing.
//!
//! Links are read and never followed: they lead to files of the job's choosing, and we may be root.

use std::fs;

/// A rank with more processes than this is not searched further.
const MOST_PROCESSES: usize = 4096;

/// A process and its descendants, parents before their children.
pub fn walk(root: i32) -> Vec<i32> {
    let mut all = vec![root];
    let mut next = 0;
    while next < all.len() && all.len() < MOST_PROCESSES {
        all.extend(children(all[next]));
        next += 1;
    }
    all
}

pub fn children(pid: i32) -> Vec<i32> {
    let mut children = Vec::new();
    for thread in entries(&format!("/proc/{pid}/task")) {
        let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().flat_map(str::parse::<i32>));
    }
    children
}

/// The inodes of the sockets that a process holds.
pub fn sockets(pid: i32) -> impl Iterator<Item = u32> {
    entries(&format!("/proc/{pid}/fd")).filter_map(|entry| {
        let target = fs::read_link(entry.path()).ok()?;
        let inode = target.to_str()?.strip_prefix("socket:[")?;
        inode.strip_suffix(']')?.parse().ok()
    })
}

/// Whether a process sees the same files as we do.
pub fn shares_our_files(pid: i32) -> bool {
    ["ns/mnt", "root"].iter().all(|link| {
        let theirs = fs::read_link(format!("/proc/{pid}/{link}"));
        let ours = fs::read_link(format!("/proc/thread-self/{link}"));
        matches!((theirs, ours), (Ok(theirs), Ok(ours)) if theirs == ours)
    })
}

/// A process's arguments, each followed by a NUL.
pub fn command_line(pid: i32) -> String {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn entries(directory: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}
