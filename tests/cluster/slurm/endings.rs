//! A step that fails has the culprit's status, and leaves no process behind.

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::launch::{AS_NOBODY, command, srun};
use crate::support::{Cluster, Kernel, Stack, await_that, preload};

cases! {
    [the_status_is_the_culprits, the_status_is_known_when_slurm_reaps_first] for
    running_kernel = Kernel::Running,
    before_6_15 = Kernel::Before6_15,
    before_5_3 = Kernel::Before5_3,
}

cases! {
    [wrapped_ranks_die_with_the_step] for
    linuxproc = ("linuxproc", Kernel::Running),
    linuxproc_before_5_3 = ("linuxproc", Kernel::Before5_3),
    pgid = ("pgid", Kernel::Running),
    cgroup = ("cgroup", Kernel::Running),
}

pub fn check_statuses(cluster: &Cluster) {
    let step = |how| {
        let program = command(Stack::OPENMPI, &format!("mpi_last_rank 4 {how}"));
        cluster.run(&format!("{} {program}", srun(2, 2)))
    };
    step("segv").exits(139).says(&["rank 3 on n2", "signal 11"]);
    step("exit")
        .exits(3)
        .says(&["rank 3 on n2", "status was 3"]);
    step("abort")
        .exits(7)
        .says(&["rank 3 on n2", "with status 7"]);
    let script = "sh -c '[ $SLURM_PROCID != 3 ] || exit 42; exec sleep 600'";
    cluster
        .run(&format!(
            "ROLLCALL_KILL_ON_BAD_EXIT=yes {} {script}",
            srun(2, 2)
        ))
        .exits(42)
        .says(&["rank 3 on n2", "42"]);
}

fn the_status_is_the_culprits(kernel: Kernel) {
    check_statuses(&Cluster::slurm(2, &["--wrap-slurmd", &kernel.wrapper()]));
}

fn the_status_is_known_when_slurm_reaps_first(kernel: Kernel) {
    let wrapper = format!("{} {}", kernel.wrapper(), preload("late_waitid"));
    check_statuses(&Cluster::slurm(2, &["--wrap-slurmd", &wrapper]));
}

fn wrapped_ranks_die_with_the_step((proctrack, kernel): (&str, Kernel)) {
    let options = ["--proctrack", proctrack, "--wrap-slurmd", &kernel.wrapper()];
    let cluster = Cluster::slurm(2, &options);
    // Each rank has a wrapper, a program two levels down, an orphan, and an orphan in a new session.
    let wrapper = r#"
        record='echo $$ >>pids; exec "$@"'
        echo $$ >>pids
        (sh -c "$record" sh sleep 600 &)
        setsid --fork sh -c "$record" sh sleep 600
        until [ "$(wc -l <pids)" -ge 12 ]; do sleep 0.05; done
        sh -c '"$@"; sleep "$0"' "$AFTER" sh -c "$record" sh "$@" || exit
        exit 3
    "#;
    std::fs::write(cluster.file("wrapper"), wrapper).unwrap();
    for (how, after, status) in [("abort", 600, 7), ("exit", 0, 3)] {
        let program = command(Stack::OPENMPI, &format!("mpi_last_rank 4 {how}"));
        let launcher = format!("AFTER={after} {AS_NOBODY} {}", srun(2, 2));
        cluster
            .run(&format!("rm -f pids; {launcher} sh wrapper {program}"))
            .exits(status);
        let pids = std::fs::read_to_string(cluster.file("pids")).unwrap();
        assert_eq!(pids.lines().count(), 16);
        for pid in pids.lines() {
            let pid = Pid::from_raw(pid.parse().unwrap());
            await_that(&format!("process {pid} is gone"), || {
                kill(pid, None).is_err()
            });
        }
    }
}

#[test]
fn a_node_that_cannot_start_ends_the_step_before_fini() {
    let cluster = Cluster::slurm(2, &["--wrap-slurmd", &preload("locked_fini")]);
    // The tasks on n1 would not end by themselves.
    cluster
        .run(&format!("{} sleep 600", srun(2, 2)))
        .exits(137)
        .says(&["cannot start the step on n2", "whose step this is"]);
    await_that("n2's slurmstepd has ended in good order", || {
        cluster.log("n2").contains("done with job")
    });
}

#[test]
fn a_step_that_only_computes_outlasts_an_outage_of_sruns_host() {
    let cluster = Cluster::slurm(2, &[]);
    let program = command(Stack::OPENMPI, "mpi_last_rank 4 none");
    let mut job = cluster.start(&format!("ROLLCALL_TIMEOUT=2 {} {program}", srun(2, 2)));
    job.await_that("all ranks have joined", |outcome| {
        outcome.stdout.contains("computing")
    });
    let nodes = ["n1", "n2"];
    cluster.filter(
        &nodes,
        &format!("ip saddr {} counter drop", cluster.address("head")),
    );
    // Long enough for the connections to time out, and then for ROLLCALL_TIMEOUT.
    std::thread::sleep(std::time::Duration::from_secs(9));
    assert!(cluster.has_filtered("n2"));
    cluster.unfilter(&nodes);
    std::fs::write(cluster.file("stop"), "").unwrap();
    job.wait().passes();
}
