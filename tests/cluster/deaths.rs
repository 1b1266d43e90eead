//! A job that cannot go on ends, and one message says whose fault it is.

use nix::sys::signal::{Signal, kill};

use crate::busy::Busy;
use crate::launch::{ALLOW_UCX, across, first_in_rank, new_cluster, simulated, srun, wireup};
use crate::support::{Cluster, Kernel, await_that};

const TCP: &str = "ROLLCALL_TRANSPORT=tcp";
const UCX: &str = "ROLLCALL_TRANSPORT=ucx ROLLCALL_UCX_TLS=tcp";

cases! {
    [a_rank_that_never_joins, a_rank_that_crashes] for
    tcp = (TCP, Kernel::Running),
    ucx = (UCX, Kernel::Running),
    before_6_15 = (TCP, Kernel::Before6_15),
    before_5_3 = (TCP, Kernel::Before5_3),
}

cases! { [a_daemon_that_dies, a_node_that_stays_unreachable] for over_tcp = TCP, over_ucx = UCX }

/// A cluster on that kernel, and both launchers, each with the words by which it names rank 5.
fn on_kernel(preference: &str, kernel: Kernel) -> (Cluster, [(String, &'static str); 2]) {
    let wrapper = kernel.wrapper();
    let cluster = Cluster::slurm(4, [ALLOW_UCX, ["--wrap-slurmd", &wrapper]].as_flattened());
    let launchers = [(srun(4, 2), "rank 5 on n3"), (simulated(4, 2), "rank 5 ")]
        .map(|(launcher, culprit)| (format!("{preference} {wrapper} {launcher}"), culprit));
    (cluster, launchers)
}

fn a_rank_that_never_joins((preference, kernel): (&str, Kernel)) {
    let (cluster, launchers) = on_kernel(preference, kernel);
    for (launcher, culprit) in launchers {
        // A job that was cut short has failed, even if the culprit thinks otherwise.
        for (own_status, job_status, note) in [(0, 1, "exited"), (9, 9, "status was 9")] {
            let exit = first_in_rank(5, &format!("exit {own_status}"));
            cluster
                .run(&format!("{launcher} {exit} {}", wireup()))
                .exits(job_status)
                .says(&[culprit, note, "before it joined"]);
        }
    }
}

fn a_rank_that_crashes((preference, kernel): (&str, Kernel)) {
    let (cluster, launchers) = on_kernel(preference, kernel);
    for (launcher, culprit) in launchers {
        // Not SIGKILL, of which the other ranks die.
        let busy = Busy::under(&cluster, &launcher);
        let ranks: Vec<_> = (0..8).map(|rank| busy.rank(rank)).collect();
        kill(ranks[5], Signal::SIGSEGV).unwrap();
        busy.job.wait().exits(139).says(&[culprit, "signal 11"]);
        await_that("no rank is left", || {
            ranks.iter().all(|rank| kill(*rank, None).is_err())
        });
    }
}

fn a_daemon_that_dies(preference: &str) {
    let cluster = new_cluster();
    for launcher in [srun(4, 2), across(&cluster, "n1:2,n2:2,n3:2,n4:2")] {
        let busy = Busy::under(&cluster, &format!("{preference} {launcher}"));
        kill(busy.daemon(5), Signal::SIGKILL).unwrap();
        let outcome = busy.job.wait();
        outcome.exits(1).require(
            outcome
                .messages()
                .first()
                .is_some_and(|first| first.contains("n3")),
            "n3 named",
        );
    }
}

fn a_node_that_stays_unreachable(preference: &str) {
    let cluster = new_cluster();
    let mut busy = Busy::start(&cluster, &format!("{preference} ROLLCALL_TIMEOUT=2"));
    cluster.disconnect("n3");
    busy.job.await_that("n3 is given up", |outcome| {
        outcome.stderr.contains("ROLLCALL_TIMEOUT")
    });
    // Slurm keeps srun until it has an answer from the node.
    cluster.reconnect();
    busy.job.wait().exits(1).says(&["n3", "ROLLCALL_TIMEOUT"]);
}

#[test]
fn a_host_that_stays_unreachable_under_rollcall_run() {
    let cluster = Cluster::hosts(4);
    let busy = Busy::under(
        &cluster,
        &format!(
            "ROLLCALL_TIMEOUT=2 {}",
            across(&cluster, "n1:2,n2:2,n3:2,n4:2")
        ),
    );
    cluster.disconnect("n3");
    busy.job.wait().exits(1).says(&["n3", "ROLLCALL_TIMEOUT"]);
}

#[test]
fn ranks_end_when_srun_is_killed() {
    let cluster = new_cluster();
    let busy = Busy::start(&cluster, "ROLLCALL_TIMEOUT=2");
    busy.job.signal(Signal::SIGKILL);
    await_that("no rank is left", || {
        (0..8).all(|rank| kill(busy.rank(rank), None).is_err())
    });
    cluster
        .run(&format!("{} {}", srun(4, 2), wireup()))
        .passes();
}
