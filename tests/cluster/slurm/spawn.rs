//! A spawn is a further step. `mpi_spawn_request.c` says what the parent takes and prints.

use std::fs;

use crate::launch::{SRUN, command, run, shared};
use crate::support::{Outcome, Stack};

cases! {
    [
        a_spawn_waits_for_children_that_are_exiting, a_missing_program_is_an_error,
        children_get_what_the_parent_was_exported, a_child_that_has_finalized_fails_alone,
    ] for
    openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")] mpich5 = Stack::MPICH5,
}

cases! {
    [
        children_go_where_the_keys_say, a_host_outside_the_allocation_is_refused, a_request_sets_variables,
        a_child_that_has_disconnected_fails_alone,
    ] for
    over_pmix4 = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] over_pmix5 = Stack::OPENMPI5,
}

/// Three nodes with two slots each.
const ALLOCATION: &str = "salloc -Q -N3 -w 'n[1-3]' --ntasks-per-node=2";

/// Runs one parent on n1, with further options of srun.
#[track_caller]
fn spawn(stack: Stack, options: &str, arguments: &str) -> Outcome {
    let parent = command(stack, &format!("mpi_spawn_request {arguments}"));
    run(&format!(
        "{ALLOCATION} {SRUN} -N1 -n1 -w n1 {options} {parent}"
    ))
}

#[derive(Clone, Copy)]
enum Column {
    Host = 2,
    Directory,
    Probe,
    PmixProbe,
}

/// The job succeeded, and these are the children's values in one column.
#[track_caller]
fn require_children(outcome: &Outcome, column: Column, expected: &str) {
    let children = outcome
        .stdout
        .lines()
        .filter(|line| line.starts_with("child "));
    let values: Vec<_> = children
        .filter_map(|line| line.split(' ').nth(column as usize))
        .collect();
    outcome
        .passes()
        .require(values.join(" ") == expected, expected);
}

fn a_spawn_waits_for_children_that_are_exiting(stack: Stack) {
    let outcome = spawn(stack, "", "2 5 then=linger");
    require_children(&outcome, Column::Host, "n1 n2 n2 n3 n3 n1 n2 n2 n3 n3");
}

fn a_missing_program_is_an_error(stack: Stack) {
    spawn(stack, "", "1 1 command=/no/such/program")
        .exits(0)
        .prints("error\nok spawned\n")
        .says(&["/no/such/program"])
        .says(&["could not spawn"]);
}

fn children_get_what_the_parent_was_exported(stack: Stack) {
    let outcome = spawn(stack, "--export=ALL,PROBE=1 --chdir=/usr", "1 2");
    require_children(&outcome, Column::Probe, "1 1");
    require_children(&outcome, Column::Directory, "/usr /usr");
    let kept = "PATH,HOME,UCX_TLS,OMPI_MCA_pml,OMPI_MCA_btl,OMPI_MCA_mpi_yield_when_idle";
    let parent = command(stack, "mpi_spawn_request 1 2");
    let outcome = run(&format!(
        "PROBE=1 {ALLOCATION} {SRUN} -N1 -n1 --export={kept} {parent}"
    ));
    require_children(&outcome, Column::Probe, "- -");
}

fn a_child_that_has_finalized_fails_alone(stack: Stack) {
    spawn(stack, "", "1 1 then=fail-late").exits(5).has_oks(1);
}

/// MPICH does not report a disconnect to its launcher.
fn a_child_that_has_disconnected_fails_alone(stack: Stack) {
    spawn(stack, "", "1 1 then=fail").exits(5).has_oks(1);
}

fn children_go_where_the_keys_say(stack: Stack) {
    let hostfile = format!("spawn-hosts.{}", stack.0);
    fs::write(
        shared().file(&hostfile),
        "n3 slots=1\r\n\r\nn2\tslots=1\r\n",
    )
    .unwrap();
    for (request, hosts) in [
        ("3", "n1 n2 n2"),
        ("2 host=n3", "n3 n3"),
        ("4 map_by=node", "n1 n2 n3 n2"),
        ("3 map_by=ppr:1:node", "n1 n2 n3"),
        ("3 npernode=1", "n1 n2 n3"),
        (&format!("2 hostfile={hostfile}"), "n3 n2"),
        ("2 add-host=n3 host=n3", "n3 n3"),
    ] {
        require_children(
            &spawn(stack, "", &format!("1 {request}")),
            Column::Host,
            hosts,
        );
    }
}

fn a_host_outside_the_allocation_is_refused(stack: Stack) {
    for key in ["host", "add-host"] {
        spawn(stack, "", &format!("1 1 {key}=n4"))
            .prints("error\nok spawned\n")
            .says(&["spawn", "n4"]);
    }
}

fn a_request_sets_variables(stack: Stack) {
    require_children(
        &spawn(stack, "", "1 2 env=PMIX_PROBE=1"),
        Column::PmixProbe,
        "1 1",
    );
}

#[test]
fn a_prefix_is_where_the_program_is_looked_for() {
    let program = Stack::OPENMPI.program("mpi_spawn_request");
    shared().on("head", &format!("install -D {program} prefix/bin/child"));
    for child in ["child", &program] {
        let request = format!("1 1 ompi_prefix=$PWD/prefix command={child}");
        require_children(&spawn(Stack::OPENMPI, "", &request), Column::Host, "n1");
    }
}

#[test]
fn a_spawned_step_ignores_the_variables_that_describe_the_first() {
    let parent = command(Stack::OPENMPI, "mpi_spawn_request 1 3");
    let script = format!("#!/bin/sh\necho before; echo before >&2; sleep 1; exec {parent}\n");
    fs::write(shared().file("parent"), script).unwrap();
    fs::write(
        shared().file("prolog"),
        "#!/bin/sh\necho ran >>prolog.runs\n",
    )
    .unwrap();
    shared().on("head", "chmod +x parent prolog");
    let variables = "SLURM_STDOUTMODE=parent.out SLURM_STDERRMODE=parent.err SLURM_OPEN_MODE=truncate \
                     SLURM_PROLOG=$PWD/prolog SLURM_BCAST=/tmp/parent SLURM_CPUS_PER_TASK=1 SLURM_EXACT=1 \
                     SLURM_DISTRIBUTION=cyclic SLURM_WAIT=1 SLURM_DEBUG=1";
    run(&format!(
        "{ALLOCATION} env {variables} {SRUN} -N1 -n1 -w n1 ./parent"
    ))
    .exits(0);
    let output = run("cat parent.out");
    require_children(&output, Column::Host, "n1 n2 n2");
    output.require(output.stdout.starts_with("before\n"), "the first line");
    run("head -n1 parent.err; cat prolog.runs").prints("before\nran\n");
}
