//! The same plugin file in another Debian release, with that release's Slurm, Open MPI, MPICH and UCX.
//!
//! That is Debian 13, unless `DEBIAN_RELEASE` names another.

use std::process::Command;
use std::sync::LazyLock;

use crate::launch::{ALLOW_UCX, AS_NOBODY, SRUN, command, first_in_rank, srun, wireup};
use crate::slurm::endings::check_statuses;
use crate::support::{Cluster, Kernel, Outcome, Stack, preload, script};

/// Four nodes of that release, with further options of `scripts/cluster`.
fn new_cluster(options: &[&str]) -> Cluster {
    static ROOT: LazyLock<String> = LazyLock::new(|| {
        let release = std::env::var("DEBIAN_RELEASE").unwrap_or("trixie".into());
        let made = Command::new(script("debian-root"))
            .arg(release)
            .output()
            .unwrap();
        assert!(
            made.status.success(),
            "{}",
            String::from_utf8_lossy(&made.stderr)
        );
        str::from_utf8(&made.stdout).unwrap().trim().into()
    });
    Cluster::slurm(4, &[&ALLOW_UCX, &["--root", &ROOT], options].concat())
}

#[track_caller]
fn run(line: &str) -> Outcome {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| new_cluster(&[]));
    CLUSTER.run(line)
}

#[test]
fn statuses_are_known_when_slurm_reaps_first() {
    let wrapper = format!(
        "{} {}",
        Kernel::Before6_15.wrapper(),
        preload("late_waitid")
    );
    check_statuses(&new_cluster(&["--wrap-slurmd", &wrapper]));
}

#[test]
fn its_own_mpi_libraries_start() {
    run(&format!(
        "{AS_NOBODY} {} {}",
        srun(4, 2),
        command(Stack::OPENMPI, "mpi_hello 8")
    ))
    .passes();
    run(&format!(
        "env -u UCX_TLS {} {}",
        srun(2, 2),
        command(Stack::MPICH, "mpi_hello 4")
    ))
    .passes();
}

#[test]
fn each_path_carries_data() {
    for path in ["tcp", "ucx", "relay"] {
        run(&format!(
            "ROLLCALL_TRANSPORT={path} ROLLCALL_REPORT=1 {} {}",
            srun(4, 2),
            wireup()
        ))
        .passes()
        .used_only(path);
    }
}

#[test]
fn layouts_are_true() {
    run(&format!(
        "{} -m cyclic {}",
        srun(3, 2),
        Stack::PMIX.program("pmix_layout")
    ))
    .passes();
    let [first, second] =
        [0, 1].map(|number| command(Stack::OPENMPI, &format!("mpi_appnum 4 {number}")));
    run(&format!("{SRUN} -w n1 -n2 {first} : -w n2 -n2 {second}")).passes();
    run(&format!(
        "printf '0-1 {first}\n2-3 {second}\n' >programs; {} --multi-prog programs",
        srun(2, 2)
    ))
    .passes();
}

#[test]
fn abort_sets_the_exit_status() {
    run(&format!(
        "{} {}",
        srun(2, 2),
        command(Stack::OPENMPI, "mpi_abort 4 7")
    ))
    .exits(7);
}

#[test]
fn a_rank_that_never_joins_is_named() {
    run(&format!(
        "{} {} {}",
        srun(4, 2),
        first_in_rank(5, "exit"),
        wireup()
    ))
    .exits(1)
    .says(&["rank 5 on n3"]);
}

#[test]
fn spawn_is_a_further_step() {
    let srun = format!("salloc -Q -N2 --ntasks-per-node=4 {SRUN} -N2 -n4 --ntasks-per-node=2");
    run(&format!(
        "{srun} {}",
        command(Stack::OPENMPI, "mpi_spawn 4")
    ))
    .passes();
}

#[test]
fn a_step_without_mpi_keeps_its_status() {
    run(&format!("{} sh -c 'exit 3'", srun(2, 2)))
        .exits(3)
        .says_nothing();
}
