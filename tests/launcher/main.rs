//! The `rollcall` command on one machine. These need only Rust, a C compiler and a shell.

#[path = "../support/mod.rs"]
mod support;

mod agents;
mod command_line;
mod endings;
mod filters;
mod limits;
mod output;
mod placement;
mod ranks;
mod tools;

use std::path::PathBuf;
use std::process::Command;

use support::{Job, Outcome};
use tempfile::TempDir;

/// A directory to run commands in, with `rollcall` on the `PATH` and a `TMPDIR` of its own.
struct Workdir(TempDir);

impl Workdir {
    fn new() -> Self {
        let workdir = Self(TempDir::new().unwrap());
        std::fs::create_dir(workdir.file("tmp")).unwrap();
        workdir
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.file(name), content).unwrap();
        self
    }

    fn start(&self, line: &str) -> Job {
        let folder = support::rollcall().trim_end_matches("/rollcall");
        let mut command = Command::new("bash");
        command
            .args(["-c", line])
            .current_dir(&self.0)
            .env_clear()
            .env("PATH", format!("{folder}:/usr/bin:/bin"));
        command
            .env("TMPDIR", self.file("tmp"))
            .env("ROLLCALL_INTERFACES", "lo");
        Job::start(
            command
                .env("UCX_NET_DEVICES", "lo")
                .env("UCX_TLS", "tcp,self"),
        )
    }

    #[track_caller]
    fn run(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    #[track_caller]
    fn assert_no_file_is_left(&self) {
        let names = std::fs::read_dir(self.file("tmp"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        assert_eq!(names.collect::<Vec<_>>(), [] as [&str; 0]);
    }
}

#[track_caller]
fn run(line: &str) -> Outcome {
    Workdir::new().run(line)
}

/// The lines of a job that succeeded, in an order that does not depend on which rank was first.
#[track_caller]
fn sorted(outcome: &Outcome) -> Vec<String> {
    let mut lines: Vec<_> = outcome.exits(0).stdout.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Waits for `count` lines, each of which names processes, and returns those.
#[track_caller]
fn await_processes(job: &mut Job, count: usize) -> Vec<String> {
    job.await_that("the ranks run", |outcome| {
        outcome.stdout.lines().count() >= count
    });
    job.so_far()
        .stdout
        .split_whitespace()
        .map(String::from)
        .collect()
}

/// The letter for a process's state; `None` once it is dead.
fn state(pid: &str) -> Option<char> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    status
        .rsplit_once(") ")?
        .1
        .chars()
        .next()
        .filter(|state| !"ZX".contains(*state))
}

#[track_caller]
fn await_death(processes: &[String]) {
    support::await_that("no process is left", || {
        processes.iter().all(|pid| state(pid).is_none())
    });
}

/// A rank that names itself and a child, and then waits for ever.
const WRAPPER: &str = "sh -c 'sleep 1000 & echo $$ $!; wait'";
