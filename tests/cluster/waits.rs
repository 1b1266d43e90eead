//! Every wait ends, or is reported once.

use crate::launch::{command, launchers, passes, run, shared, simulated, srun};
use crate::support::Stack;

cases! {
    [clients_queue_at_one_port] for
    queue_openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")]
    queue_openmpi5 = Stack::OPENMPI5,
}

fn clients_queue_at_one_port(stack: Stack) {
    passes(2, 2, stack, "mpi_port_queue 4");
}

#[test]
fn a_key_that_was_never_put_is_not_found_after_a_fence() {
    passes(2, 2, Stack::PMIX, "pmix_missing unput");
}

#[test]
fn a_child_reads_the_keys_of_nodes_that_have_finished() {
    let program = Stack::PMIX.program("pmix_late_child");
    let in_allocation = format!("salloc -Q -N4 --ntasks-per-node=2 {} -n4", srun(4, 1));
    for launcher in [in_allocation, simulated(4, 1)] {
        run(&format!("{launcher} {program}"))
            .passes()
            .says_nothing();
    }
}

#[test]
fn a_long_wait_is_reported_once_and_goes_on() {
    let cases = [
        (
            "key",
            "a get has lasted for 0.5 s; 1 rank is still waiting for rank 3",
        ),
        (
            "name",
            "has waited 0.5 s for a rank to publish the name \"test.late\"",
        ),
        (
            "fence",
            "has lasted for 5 s; 3 ranks are still waiting for rank 3",
        ),
    ];
    for (what, message) in cases {
        let file = format!("late.{what}");
        let program = command(Stack::PMIX, &format!("pmix_missing {what} {file}"));
        // A slow start would otherwise be reported too.
        let is_reported = |line: &&str| !line.starts_with("start-up has stalled");
        let line = format!("ROLLCALL_STALL_NOTICE=0.5 {} {program}", srun(2, 2));
        let mut job = shared().start(&line);
        job.await_that("the wait is reported", |outcome| {
            outcome.messages().iter().any(is_reported)
        });
        std::fs::write(shared().file(&file), "").unwrap();
        job.wait().passes().says(&[message]);
    }
}

cases! {
    [an_inner_program_is_refused_by_name] for
    inner_openmpi = Stack::OPENMPI,
    inner_mpich = Stack::MPICH,
    #[cfg(feature = "conda-clients")]
    inner_openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")]
    inner_mpich5 = Stack::MPICH5,
}

/// A program of four ranks, one of which runs this line of shell.
fn running(stack: Stack, line: &str) -> String {
    let program = command(stack, &format!("mpi_system 4 '{line}'"));
    if stack == Stack::MPICH {
        // Debian's MPICH hangs now and then over UCX's TCP, under any launcher.
        return format!("env -u UCX_TLS {program}");
    }
    program
}

fn an_inner_program_is_refused_by_name(stack: Stack) {
    let program = running(stack, &command(stack, "mpi_hello 4"));
    let message = ["rank 1 on ", "ran another MPI program, \"mpi_hello\""];
    for (channel, launcher) in ["port", "fd"].into_iter().zip(launchers(2, 2)) {
        let outcome = run(&format!("ROLLCALL_PMI={channel} {launcher} {program}"));
        outcome.says(&message);
        if channel == "fd" && stack.0.starts_with("mpich") {
            // Both programs speak on one descriptor, so the job cannot go on.
            outcome.exits(1);
        } else {
            let has_failed = outcome.stdout.contains("it failed");
            outcome.passes().require(has_failed, "its failure");
        }
    }
}

#[test]
fn an_inner_program_works_as_the_message_advises() {
    for stack in [Stack::OPENMPI, Stack::MPICH] {
        let inner = command(stack, "mpi_hello 1");
        let program = running(stack, &format!("rollcall run -n 1 {inner}"));
        run(&format!("{} {program}", srun(2, 2)))
            .exits(0)
            .has_oks(2)
            .says_nothing();
    }
}

#[test]
fn the_process_pools_of_mpi4py_work() {
    let script = include_str!("../programs/mpi_pool.py");
    std::fs::write(shared().file("mpi_pool.py"), script).unwrap();
    for launcher in launchers(2, 2) {
        for method in ["fork", "spawn", "forkserver"] {
            run(&format!(
                "{launcher} /usr/bin/python3 mpi_pool.py 4 {method}"
            ))
            .passes()
            .says_nothing();
        }
    }
}
