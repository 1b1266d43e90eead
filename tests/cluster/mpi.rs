//! What MPI programs ask of a launcher. Each program of `tests/programs/` says what it checks.

use crate::launch::{SRUN, across, command, launchers, passes, run, shared, simulated, srun};
use crate::support::{Outcome, Stack};

cases! {
    [
        hello, abort_sets_the_exit_status, shared_memory_in_any_layout, several_programs, spawn, spawn_multiple,
        spawn_from_a_spawned_job, spawn_with_no_room, spawn_with_info_keys,
        connect_and_accept, twice_in_one_shell,
    ] for
    openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")] mpich5 = Stack::MPICH5,
}

#[cfg(feature = "conda-clients")]
cases! { [hello, abort_sets_the_exit_status, connect_and_accept] for openmpi4_pmix3 = Stack::OPENMPI4_PMIX3 }

cases! {
    [info_env, affinity, a_child_fails_after_it_has_disconnected] for
    openmpi4_extras = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] openmpi5_extras = Stack::OPENMPI5,
}

fn info_env(stack: Stack) {
    let [first, second] =
        ["first", "second"].map(|word| command(stack, &format!("mpi_info_env 4 {word}")));
    for line in [
        format!("{SRUN} -w n1 -n1 {first} : -w n2 -n3 {second}"),
        format!("rollcall run --simulate-nodes 2 --oversubscribe -n 1 {first} : -n 3 {second}"),
    ] {
        run(&line).passes();
    }
}

fn affinity(stack: Stack) {
    let program = command(stack, "mpi_affinity 2");
    run(&format!("rollcall run -n 2 -bind-to hwthread {program}")).passes();
}

fn a_child_fails_after_it_has_disconnected(stack: Stack) {
    let program = command(stack, "mpi_spawn 2 fail-late");
    let step = format!("salloc -Q -N2 --ntasks-per-node=2 {SRUN} -N1 -n2");
    for launcher in [step, across(shared(), "n1:2,n2:2 -n 2")] {
        let outcome = run(&format!("{launcher} {program}"));
        outcome.says(&["had disconnected"]);
        // Open MPI 5's TCP transport itself aborts a rank whose peer has closed a socket.
        if stack == Stack::OPENMPI {
            outcome.has_oks(1);
        }
    }
}

fn hello(stack: Stack) {
    passes(2, 2, stack, "mpi_hello 4");
}

fn abort_sets_the_exit_status(stack: Stack) {
    for status in [7, 0] {
        for launcher in launchers(2, 2) {
            run(&format!(
                "{launcher} {} 4 {status}",
                stack.program("mpi_abort")
            ))
            .exits(status)
            .has_oks(1);
        }
    }
}

fn shared_memory_in_any_layout(stack: Stack) {
    let hosts = format!("hosts.{}", stack.0);
    std::fs::write(shared().file(&hosts), "n1\nn3\nn3\nn2\nn1\nn3\n").unwrap();
    for (launcher, layout) in [
        (format!("{} -m cyclic", srun(3, 2)), "n1 n2 n3 n1 n2 n3"),
        (format!("{} -m plane=2", srun(2, 3)), "n1 n1 n2 n2 n1 n1"),
        (
            format!("SLURM_HOSTFILE={hosts} {SRUN} -n6 -m arbitrary"),
            "n1 n3 n3 n2 n1 n3",
        ),
        (
            format!("{} -map-by node", across(shared(), "n1:2,n2:2,n3:2")),
            "n1 n2 n3 n1 n2 n3",
        ),
    ] {
        let outcome = run(&format!("{launcher} {}", command(stack, "mpi_shared 6")));
        outcome
            .passes()
            .require(outcome.stdout.contains(layout), layout);
    }
}

fn several_programs(stack: Stack) {
    let [first, second] = [0, 1].map(|number| command(stack, &format!("mpi_appnum 4 {number}")));
    let programs = format!("programs.{}", stack.0);
    std::fs::write(
        shared().file(&programs),
        format!("0-1 {first}\n2-3 {second}\n"),
    )
    .unwrap();
    for line in [
        format!("{} --multi-prog {programs}", srun(2, 2)),
        format!("{SRUN} -w n1 -n2 {first} : -w n2 -n2 {second}"),
        format!("salloc -Q -N2 --ntasks-per-node=2 {SRUN} -N1 -n2 {first} : -N1 -n2 {second}"),
        format!("rollcall run --simulate-nodes 2 --oversubscribe -n 2 {first} : -n 2 {second}"),
    ] {
        run(&line).passes();
    }
}

/// Four parents, with room for four more ranks.
fn spawning(stack: Stack, mode: &str) -> [Outcome; 2] {
    let program = command(stack, &format!("mpi_spawn 4 {mode}"));
    let srun = format!("salloc -Q -N2 --ntasks-per-node=4 {SRUN} -N2 -n4 --ntasks-per-node=2");
    let outcomes = [srun, across(shared(), "n1:4,n2:4 -n 4")]
        .map(|launcher| run(&format!("{launcher} {program}")));
    outcomes.iter().for_each(|outcome| _ = outcome.passes());
    outcomes
}

fn spawn(stack: Stack) {
    spawning(stack, "once");
    run(&format!(
        "{} {}",
        simulated(2, 2),
        command(stack, "mpi_spawn 4")
    ))
    .passes();
}

fn spawn_multiple(stack: Stack) {
    spawning(stack, "multiple");
}

fn spawn_from_a_spawned_job(stack: Stack) {
    spawning(stack, "nested");
}

fn spawn_with_no_room(stack: Stack) {
    // One parent, since the libraries do not all tell the others that the call has failed.
    for launcher in [srun(1, 1), across(shared(), "n1:1")] {
        run(&format!(
            "{launcher} {}",
            command(stack, "mpi_spawn 1 no-room")
        ))
        .has_oks(1)
        .says(&["spawn", "5000"]);
    }
}

fn spawn_with_info_keys(stack: Stack) {
    let hostfile = shared().file(&format!("spawn-hosts.{}", stack.0));
    std::fs::write(&hostfile, "n2 slots=2\n").unwrap();
    let program = command(stack, "mpi_spawn_info 1");
    let step = format!("salloc -Q -w n1,n2 -N2 --ntasks-per-node=3 {SRUN} -N1 -n1 -w n1");
    for case in [
        "host n2:2 n2 n2",
        "map_by node n1 n2",
        "npernode 1 n1 n2",
        &format!("hostfile {} n2 n2", hostfile.display()),
    ] {
        for launcher in [&step, &across(shared(), "n1:3,n2:3 -n 1")] {
            run(&format!("{launcher} {program} {case}")).passes();
        }
    }
    run(&format!(
        "{} {program} add-host n3:2 n3 n3",
        across(shared(), "n1:1")
    ))
    .passes();
}

fn connect_and_accept(stack: Stack) {
    passes(2, 2, stack, "mpi_connect 4 both");
}

fn twice_in_one_shell(stack: Stack) {
    for launcher in launchers(2, 2) {
        run(&format!(
            r#"{launcher} sh -c '"$0" 4 && "$0" 4' {}"#,
            stack.program("mpi_hello")
        ))
        .exits(0)
        .has_oks(2);
    }
}

#[test]
fn topology_reordering() {
    for stack in [Stack::OPENMPI]
        .into_iter()
        .chain(cfg!(feature = "conda-clients").then_some(Stack::OPENMPI5))
    {
        run(&format!(
            "{} {}",
            srun(3, 2),
            command(stack, "mpi_reorder 6")
        ))
        .passes();
    }
}

#[test]
fn a_job_too_large_to_tell_every_rank_the_layout() {
    for launcher in launchers(4, 2) {
        run(&format!(
            "ROLLCALL_LAYOUT_RANKS=4 {launcher} {}",
            command(Stack::OPENMPI, "mpi_reorder 8")
        ))
        .passes();
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn sessions() {
    for stack in [Stack::OPENMPI5, Stack::MPICH5] {
        passes(2, 2, stack, "mpi_sessions 4 world");
        passes(2, 2, stack, "mpi_sessions 4 subset");
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn survivors_shrink_and_finalize() {
    let program = command(Stack::OPENMPI5, "mpi_ulfm 4");
    // One rank is killed by design, and srun reports that.
    run(&format!(
        "OMPI_MCA_mpi_ft_enable=1 {} -K0 {program}",
        srun(2, 2)
    ))
    .exits(137)
    .has_oks(1);
    run(&format!(
        "OMPI_MCA_mpi_ft_enable=1 {} {program}",
        simulated(2, 2)
    ))
    .has_oks(1);
}
