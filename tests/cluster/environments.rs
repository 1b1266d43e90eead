//! Ranks in containers, under other launchers and under other users.

use crate::launch::{AS_NOBODY, SRUN, command, launchers, run, srun};
use crate::support::Stack;

cases! {
    [as_an_ordinary_user, in_a_user_namespace, in_bubblewrap, with_an_outer_launchers_variables] for
    openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")] mpich5 = Stack::MPICH5,
}

fn hello_as_nobody(stack: Stack, wrapper: &str) {
    for launcher in launchers(2, 2) {
        run(&format!(
            "{AS_NOBODY} {launcher} {wrapper} {}",
            command(stack, "mpi_hello 4")
        ))
        .passes()
        .says_nothing();
    }
}

fn as_an_ordinary_user(stack: Stack) {
    hello_as_nobody(stack, "");
}

fn in_a_user_namespace(stack: Stack) {
    // Open MPI believes that it is root there, and would collide with the real root's folder in /tmp.
    hello_as_nobody(
        stack,
        r#"sh -c 'TMPDIR=$(mktemp -d) exec unshare --user --map-root-user "$@"' sh"#,
    );
}

fn in_bubblewrap(stack: Stack) {
    // The private /run hides munge.
    hello_as_nobody(
        stack,
        "bwrap --unshare-user --ro-bind / / --dev-bind /dev /dev --tmpfs /tmp --tmpfs /run",
    );
}

fn with_an_outer_launchers_variables(stack: Stack) {
    let mut stale =
        "PMIX_NAMESPACE=old PMIX_RANK=9 PMIX_GDS_MODULE=ds21 PMIX_SECURITY_MODE=munge PMI_FD=99 PMI_RANK=9 \
                     PMI_SIZE=10 PMI_PORT=127.0.0.1:9 PMI_SPAWNED=1"
            .to_string();
    for version in ["2", "21", "3", "4", "41", "51", "61"] {
        stale += &format!(" PMIX_SERVER_URI{version}='old.0;tcp4://127.0.0.1:9'");
    }
    for launcher in launchers(2, 2) {
        run(&format!(
            "{stale} {launcher} {}",
            command(stack, "mpi_hello 4")
        ))
        .passes();
    }
}

fn inside_a_step(mpirun: &str, stack: Stack) {
    run(&format!(
        "{SRUN} -n1 -c4 {mpirun} -n 2 {}",
        command(stack, "mpi_hello 2")
    ))
    .passes();
}

#[test]
fn mpirun_inside_a_step() {
    inside_a_step(
        "mpirun.openmpi --oversubscribe --bind-to none",
        Stack::OPENMPI,
    );
    inside_a_step("rollcall run --oversubscribe", Stack::OPENMPI);
}

#[cfg(feature = "conda-clients")]
#[test]
fn newer_mpirun_inside_a_step() {
    inside_a_step(
        "/opt/rollcall-clients/openmpi5/bin/mpirun --oversubscribe --bind-to none",
        Stack::OPENMPI5,
    );
    inside_a_step(
        "/opt/rollcall-clients/mpich5/bin/mpiexec -launcher fork",
        Stack::MPICH5,
    );
}

#[test]
fn a_step_inside_a_step() {
    let inner = format!(
        "{} --overlap -n4 {}",
        srun(2, 2),
        command(Stack::OPENMPI, "mpi_hello 4")
    );
    run(&format!(
        "salloc -Q -w n1,n2 -N2 --ntasks-per-node=2 {SRUN} -N1 -n1 --ntasks-per-node=1 {inner}"
    ))
    .passes();
}
