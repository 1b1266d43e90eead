//! Hosts `head` and `n1`..`nN` in network namespaces, from `scripts/cluster`. Needs root.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Job, MPI_ENVIRONMENT, Outcome, plugin, rollcall, script};

/// A running cluster. It goes, with every process on it, when this is dropped or the test process dies.
pub struct Cluster {
    name: String,
    script: String,
    /// `scripts/cluster hold`, which takes the cluster down when its input closes.
    owner: Child,
}

impl Cluster {
    /// Hosts with no Slurm.
    pub fn hosts(nodes: u32) -> Self {
        Self::with_options(nodes, &["--no-slurm"])
    }

    /// Hosts with Slurm and rollcall's plugin, and further options of `scripts/cluster`.
    pub fn slurm(nodes: u32, options: &[&str]) -> Self {
        let plugins = plugin().parent().unwrap().to_str().unwrap();
        Self::with_options(nodes, &[&["--plugins", plugins], options].concat())
    }

    /// With exactly these options of `scripts/cluster`.
    pub fn with_options(nodes: u32, options: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "test{}_{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let script = script("cluster");
        let mut command = clean(&script);
        command
            .args([&name, "hold", &nodes.to_string()])
            .args(options);
        // In its own group, so that it survives Ctrl-C and cleans up.
        let mut owner = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let answer = BufReader::new(owner.stdout.take().unwrap()).lines().next();
        let cluster = Self {
            name,
            script,
            owner,
        };
        assert!(answer.is_some(), "the cluster did not start");
        cluster
    }

    /// Holds `slurm.conf`, `mpi.conf`, `hosts`, `log/`, `spool/` and `work/`.
    pub fn directory(&self) -> PathBuf {
        format!("/var/tmp/rollcall-cluster-{}", self.name).into()
    }

    /// A file in the folder that all hosts and users share, where commands start.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory().join("work").join(name)
    }

    /// What a node's slurmd and slurmstepds have logged.
    pub fn log(&self, node: &str) -> String {
        fs::read_to_string(self.directory().join(format!("log/{node}.log"))).unwrap()
    }

    /// A host's IPv4 address, on its `eth0`.
    pub fn address(&self, host: &str) -> String {
        let hosts = fs::read_to_string(self.directory().join("hosts")).unwrap();
        hosts
            .lines()
            .find_map(|line| line.strip_suffix(host)?.strip_suffix(' '))
            .expect("no such host")
            .into()
    }

    /// A command line that works like ssh when a host and a shell line are added.
    pub fn launch_agent(&self) -> String {
        format!("{} {} shell", self.script, self.name)
    }

    /// A command on a host, to which the caller adds a program and its arguments.
    pub fn command(&self, host: &str) -> Command {
        let mut command = clean(&self.script);
        command.args([&self.name, "on", host]).envs(MPI_ENVIRONMENT);
        command
    }

    /// Starts a line of bash on a host. `rollcall` is on its `PATH`.
    pub fn start_on(&self, host: &str, line: &str) -> Job {
        Job::start(self.command(host).args(["bash", "-c", line]))
    }

    /// Starts a line of bash on `head`.
    pub fn start(&self, line: &str) -> Job {
        self.start_on("head", line)
    }

    /// Runs a line of bash on `head`.
    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    /// Runs a line of bash that must succeed on a host, and returns its output.
    #[track_caller]
    pub fn on(&self, host: &str, line: &str) -> String {
        self.start_on(host, line)
            .wait()
            .exits(0)
            .stdout
            .trim()
            .into()
    }
}

/// The caller's own Slurm, MPI and rollcall variables must not reach a test.
fn clean(program: &str) -> Command {
    let mut command = Command::new(program);
    let folder = rollcall().trim_end_matches("/rollcall");
    command
        .env_clear()
        .env("HOME", "/tmp")
        .env("PATH", format!("{folder}:/usr/sbin:/usr/bin:/sbin:/bin"));
    command
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Closes the owner's input first.
        let _ = self.owner.wait();
    }
}
