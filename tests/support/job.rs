//! A command that cannot hang a test or outlive it, and what became of it.

use std::fmt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// Only a hang takes this long, even on a crowded machine. `TEST_TIMEOUT` sets other seconds.
fn timeout() -> Duration {
    Duration::from_secs(
        std::env::var("TEST_TIMEOUT").map_or(60, |seconds| seconds.parse().unwrap()),
    )
}

fn eventually(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Waits until the condition holds.
#[track_caller]
pub fn await_that(what: &str, condition: impl FnMut() -> bool) {
    assert!(
        eventually(timeout(), condition),
        "gave up waiting until {what}"
    );
}

/// A running command. Dropping it kills its process group.
pub struct Job {
    child: Child,
    command: String,
    // Files, since a stray grandchild would keep a pipe open.
    outputs: [NamedTempFile; 2],
}

impl Job {
    /// Starts a command with no input.
    pub fn start(command: &mut Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::Builder::new().append(true).tempfile().unwrap());
        let [stdout, stderr] = outputs
            .each_ref()
            .map(|file| file.as_file().try_clone().unwrap());
        let child = command
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0)
            .spawn();
        let words: Vec<_> = command
            .get_args()
            .map(|word| word.to_string_lossy())
            .collect();
        let command = format!("{} {}", command.get_program().display(), words.join(" "));
        Self {
            child: child.unwrap_or_else(|error| panic!("{command}: {error}")),
            command,
            outputs,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// What it has printed, and its status if it has ended.
    pub fn so_far(&mut self) -> Outcome {
        let status = self.child.try_wait().unwrap();
        let status =
            status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        let [stdout, stderr] = self
            .outputs
            .each_ref()
            .map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned());
        Outcome {
            command: self.command.clone(),
            status,
            stdout,
            stderr,
        }
    }

    /// Waits until the condition holds, which must be before the command ends.
    #[track_caller]
    pub fn await_that(&mut self, what: &str, mut condition: impl FnMut(&Outcome) -> bool) {
        let mut held = false;
        eventually(timeout(), || {
            let outcome = self.so_far();
            held = condition(&outcome);
            held || outcome.status.is_some()
        });
        assert!(held, "gave up waiting until {what}\n{}", self.so_far());
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        self.await_that("it ends", |outcome| outcome.status.is_some());
        self.so_far()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // Gently first, so that a launcher takes its ranks along.
            let _ = killpg(self.pid(), Signal::SIGTERM);
            eventually(Duration::from_secs(2), || {
                !matches!(self.child.try_wait(), Ok(None))
            });
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

/// A command's status and output. The checks show all of it when they fail, and can be chained.
pub struct Outcome {
    command: String,
    /// As a shell gives it: 128 and the number for a signal. `None` while it runs.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn require(&self, holds: bool, expected: &str) -> &Self {
        assert!(holds, "expected {expected}\n{self}");
        self
    }

    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        self.require(self.status == Some(status), &format!("status {status}"))
    }

    #[track_caller]
    pub fn fails(&self) -> &Self {
        self.require(self.status.is_some_and(|status| status != 0), "a failure")
    }

    /// This is all of its standard output.
    #[track_caller]
    pub fn prints(&self, stdout: &str) -> &Self {
        self.require(self.stdout == stdout, &format!("the output {stdout:?}"))
    }

    /// This many of the test programs said `ok`, and none said `FAIL`.
    #[track_caller]
    pub fn has_oks(&self, count: usize) -> &Self {
        let oks = self
            .stdout
            .lines()
            .filter(|line| line.starts_with("ok"))
            .count();
        self.require(
            oks == count && !self.stderr.contains("FAIL"),
            &format!("{count} ok and no FAIL"),
        )
    }

    /// A test program found everything right.
    #[track_caller]
    pub fn passes(&self) -> &Self {
        self.exits(0).has_oks(1)
    }

    /// The lines that rollcall printed for the user.
    pub fn messages(&self) -> Vec<&str> {
        self.stderr
            .lines()
            .filter_map(|line| line.strip_prefix("rollcall: "))
            .collect()
    }

    /// Exactly one of rollcall's messages has all these texts.
    #[track_caller]
    pub fn says(&self, texts: &[&str]) -> &Self {
        let matching = self
            .messages()
            .into_iter()
            .filter(|line| texts.iter().all(|text| line.contains(text)));
        self.require(
            matching.count() == 1,
            &format!("one message with {texts:?}"),
        )
    }

    #[track_caller]
    pub fn says_nothing(&self) -> &Self {
        self.require(self.messages().is_empty(), "no message")
    }

    /// How many links a path carried, by the report that `ROLLCALL_REPORT=1` asks for.
    #[track_caller]
    pub fn links(&self, path: &str) -> u32 {
        let counts = self
            .stderr
            .lines()
            .find_map(|line| line.split_once("links: ucx"))
            .map(|(_, rest)| rest);
        let counts = format!("ucx{}", counts.unwrap_or_default());
        let count = counts
            .split_whitespace()
            .find_map(|count| count.strip_prefix(path)?.strip_prefix('='));
        count
            .and_then(|count| count.parse().ok())
            .unwrap_or_else(|| panic!("expected a report\n{self}"))
    }

    /// This path, and no other, carried the data.
    #[track_caller]
    pub fn used_only(&self, path: &str) -> &Self {
        let only = ["ucx", "tcp", "relay"]
            .into_iter()
            .all(|other| (self.links(other) > 0) == (other == path));
        self.require(only, &format!("only {path} links"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            command,
            status,
            stdout,
            stderr,
        } = self;
        write!(
            formatter,
            "$ {command}\nstatus: {status:?}\n--- stdout\n{stdout:.6000}--- stderr\n{stderr:.6000}"
        )
    }
}
