//! A job of 4 nodes x 2 ranks that exchanges data until it is told to stop, for faults to strike.

use std::fs;

use nix::unistd::Pid;

use crate::launch::{command, srun};
use crate::support::{Cluster, Job, Outcome, Stack};

pub struct Busy<'a> {
    cluster: &'a Cluster,
    pub job: Job,
}

fn rounds(outcome: &Outcome) -> usize {
    outcome.stdout.matches("round").count()
}

impl<'a> Busy<'a> {
    /// Under srun, with these variables. Returns once the job is exchanging data.
    pub fn start(cluster: &'a Cluster, variables: &str) -> Self {
        Self::under(cluster, &format!("{variables} {}", srun(4, 2)))
    }

    pub fn under(cluster: &'a Cluster, launcher: &str) -> Self {
        let mut busy = Self::held(cluster, launcher);
        busy.release();
        busy
    }

    /// Returns once every rank runs. They join the job only after `release`.
    pub fn held(cluster: &'a Cluster, launcher: &str) -> Self {
        cluster.on("head", "rm -f go stop rank.*");
        let wrapper = r#"sh -c 'echo $$ $PPID >rank.$PMIX_RANK; until [ -e go ]; do sleep 0.05; done; exec "$@"' sh"#;
        let program = command(Stack::PMIX, "pmix_busy stop");
        let mut job = cluster.start(&format!("ROLLCALL_REPORT=1 {launcher} {wrapper} {program}"));
        let written = |rank| {
            cluster
                .file(&format!("rank.{rank}"))
                .metadata()
                .is_ok_and(|file| file.len() > 0)
        };
        job.await_that("all ranks run", |_| (0..8).all(written));
        Self { cluster, job }
    }

    pub fn release(&mut self) {
        fs::write(self.cluster.file("go"), "").unwrap();
        self.advances();
    }

    /// Waits for some more rounds.
    #[track_caller]
    pub fn advances(&mut self) {
        let before = rounds(&self.job.so_far());
        self.job
            .await_that("the job advances", |outcome| rounds(outcome) >= before + 5);
    }

    fn process(&self, rank: u32, field: usize) -> Pid {
        let record = fs::read_to_string(self.cluster.file(&format!("rank.{rank}"))).unwrap();
        Pid::from_raw(
            record
                .split_whitespace()
                .nth(field)
                .unwrap()
                .parse()
                .unwrap(),
        )
    }

    pub fn rank(&self, rank: u32) -> Pid {
        self.process(rank, 0)
    }

    /// The rank's parent, which holds its node: slurmstepd, or the agent of `rollcall run`.
    pub fn daemon(&self, rank: u32) -> Pid {
        self.process(rank, 1)
    }

    /// The job must still work, and end well.
    #[track_caller]
    pub fn survives(mut self) -> Outcome {
        self.advances();
        fs::write(self.cluster.file("stop"), "").unwrap();
        let outcome = self.job.wait();
        outcome.passes();
        outcome
    }
}
