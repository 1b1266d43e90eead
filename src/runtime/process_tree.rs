//! What `/proc` says of a rank's processes. A process that is gone or hidden yields nothing.
//!
//! Links are read and never followed: they lead to files of the job's choosing, and we may be root.

use std::fs;

/// A rank with more processes than this is not searched further.
const MOST_PROCESSES: usize = 4096;

/// A process and its descendants, parents before their children. Children are looked for only once
/// all that were found before have been taken, so a caller that stops at `root` reads nothing.
pub fn walk(root: i32) -> impl Iterator<Item = i32> {
    let mut all = vec![root];
    let (mut taken, mut searched) = (0, 0);
    std::iter::from_fn(move || {
        while taken == all.len() && searched < taken && taken < MOST_PROCESSES {
            all.extend(children(all[searched]));
            searched += 1;
        }
        let pid = *all.get(taken)?;
        taken += 1;
        Some(pid)
    })
}

/// Those of [`walk`] that have no children.
pub fn leaves(root: i32) -> Vec<i32> {
    let (mut all, mut leaves) = (vec![root], Vec::new());
    let mut next = 0;
    while let Some(&pid) = all.get(next) {
        let children = children(pid);
        if children.is_empty() {
            leaves.push(pid);
        } else if all.len() < MOST_PROCESSES {
            all.extend(children);
        }
        next += 1;
    }
    leaves
}

fn children(pid: i32) -> Vec<i32> {
    let mut children = Vec::new();
    for thread in entries(&format!("/proc/{pid}/task")) {
        let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().flat_map(str::parse::<i32>));
    }
    children
}

/// The inodes of the sockets that a process holds. The highest descriptor is first, as it is the
/// likeliest to be a new connection.
pub fn sockets(pid: i32) -> impl Iterator<Item = u32> {
    let descriptors: Vec<_> = entries(&format!("/proc/{pid}/fd")).collect();
    descriptors.into_iter().rev().filter_map(|entry| {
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

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn parents_come_before_their_children_and_are_no_leaves() {
        let mut shell = Command::new("sh")
            .args(["-c", r#"sh -c 'sh -c "echo \$PPID \$\$; read _"; :'; :"#])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        let mut output = BufReader::new(shell.stdout.take().unwrap());
        output.read_line(&mut line).unwrap();
        let mut family = vec![shell.id() as i32];
        family.extend(line.split_whitespace().flat_map(str::parse::<i32>));
        assert_eq!(walk(family[0]).collect::<Vec<_>>(), family);
        assert_eq!(leaves(family[0]), [family[2]]);
        shell.wait().unwrap();
    }
}
