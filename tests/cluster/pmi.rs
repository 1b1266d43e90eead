//! PMI-1, and PMI-2 through Slurm's libpmi2.

use crate::launch::{command, launchers, passes, run};
use crate::support::Stack;

#[test]
fn pmi1_put_barrier_and_get() {
    passes(4, 2, Stack::PMI, "pmi1_wireup 8 3");
}

#[test]
fn pmi2_put_fence_and_get() {
    passes(4, 2, Stack::PMI, "pmi2_wireup 8 3");
}

#[test]
fn ring() {
    passes(3, 2, Stack::PMI, "pmi2_calls ring 2");
}

#[test]
fn node_and_job_attributes() {
    passes(3, 2, Stack::PMI, "pmi2_calls attributes 2");
}

#[test]
fn names() {
    passes(3, 2, Stack::PMI, "pmi2_calls names 2");
}

#[test]
fn abort() {
    for launcher in launchers(2, 2) {
        run(&format!(
            "{launcher} {}",
            command(Stack::PMI, "pmi2_calls abort 2")
        ))
        .fails()
        .says(&["rank 3", "cheese"]);
    }
}

/// Only this, since Debian 12's MPICH cannot spawn, and hangs now and then with `UCX_TLS` set, under any launcher.
#[test]
fn debians_mpich() {
    for launcher in launchers(2, 2) {
        run(&format!(
            "env -u UCX_TLS {launcher} {}",
            command(Stack::MPICH, "mpi_hello 4")
        ))
        .passes();
    }
}
