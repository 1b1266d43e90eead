//! The `rollcall` command with real MPI libraries, ssh, Slurm and firewalls, and each way of installing it.

#[path = "../../support/mod.rs"]
mod support;

mod allocation;
mod doctor;
mod install;
mod machine;
mod spawn;
mod ssh;

use support::{Cluster, Outcome, Stack};

/// The MPI libraries that can spawn.
fn mpi_stacks() -> Vec<Stack> {
    let mut stacks = vec![Stack::OPENMPI];
    if cfg!(feature = "conda-clients") {
        stacks.extend([Stack::OPENMPI5, Stack::MPICH5]);
    }
    stacks
}

/// The `sh` blocks of a page of the manual, each as one script that stops at its first failure.
fn commands_of(page: &str) -> Vec<String> {
    let text =
        std::fs::read_to_string(format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let blocks: Vec<_> = text
        .split("```sh\n")
        .skip(1)
        .map(|rest| format!("set -e\n{}", rest.split("```").next().unwrap()))
        .collect();
    assert!(!blocks.is_empty(), "{page} has no commands");
    blocks
}

/// Builds the example MPI program as `./app`.
fn build_app(cluster: &Cluster) {
    std::fs::write(
        cluster.file("app.c"),
        include_str!("../../../examples/mpi_hello.c"),
    )
    .unwrap();
    cluster.on("head", "mpicc.openmpi app.c -o app");
}

#[track_caller]
fn sorted(outcome: &Outcome) -> Vec<&str> {
    let mut lines: Vec<_> = outcome.exits(0).stdout.lines().collect();
    lines.sort();
    lines
}
