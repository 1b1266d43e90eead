//! PMI-1, and PMI-2 through Slurm's libpmi2.

use crate::launch::{SRUN, across, command, launchers, passes, run, shared, srun};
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
fn every_client_starts_on_a_descriptor_and_on_a_port() {
    let mut programs = vec![
        command(Stack::PMI, "pmi1_wireup 4"),
        command(Stack::PMI, "pmi2_wireup 4"),
        format!("env -u UCX_TLS {}", command(Stack::MPICH, "mpi_hello 4")),
        command(Stack::OPENMPI, "mpi_hello 4"),
    ];
    if cfg!(feature = "conda-clients") {
        programs.push(command(Stack::MPICH5, "mpi_hello 4"));
        programs.push(command(Stack::OPENMPI5, "mpi_hello 4"));
    }
    let on_port =
        r#"sh -c 'test -z "$PMI_FD$PMI_RANK$PMI_SIZE$OMPI_COMM_WORLD_SIZE" && exec "$@"' sh"#;
    let on_descriptor = r#"sh -c 'test -z "$PMI_PORT" && exec "$@"' sh"#;
    for program in programs {
        for (channel, check) in [("port", on_port), ("fd", on_descriptor)] {
            run(&format!(
                "ROLLCALL_PMI={channel} {} {check} {program}",
                srun(2, 2)
            ))
            .passes()
            .says_nothing();
        }
    }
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
fn a_child_reads_its_parents_keys() {
    let step = format!("salloc -Q -N3 --ntasks-per-node=2 {SRUN} -N2 -n4 --ntasks-per-node=2");
    for launcher in [step, across(shared(), "n1:2,n2:2,n3:2 -n 4")] {
        run(&format!("{launcher} {}", Stack::PMI.program("pmi2_spawn"))).passes();
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn mpich_learns_which_rank_has_died() {
    let program = command(Stack::MPICH5, "mpi_failed 3");
    for launcher in launchers(3, 1) {
        run(&format!(
            "SLURM_KILL_BAD_EXIT=0 ROLLCALL_ON_FAILURE=continue {launcher} {program}"
        ))
        .has_oks(2);
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn mpich_in_a_container_is_not_sent_to_the_machines_topology_file() {
    let container = r#"unshare -m sh -c 'mount -t tmpfs none /run && exec "$@"' sh"#;
    let program = command(Stack::MPICH5, "mpi_hello 4");
    let outcome = run(&format!("{} {container} {program}", srun(2, 2)));
    outcome
        .passes()
        .require(!outcome.stderr.contains("hwloc"), "no word from hwloc");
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
