//! A job that cannot go on ends, and one message says whose fault it is.

use nix::sys::signal::{Signal, kill};

use crate::busy::Busy;
use crate::launch::{across, first_in_rank, launchers, new_cluster, run, simulated, srun, wireup};
use crate::support::{Cluster, await_that};

cases! {
    [a_rank_that_never_joins, a_rank_that_crashes, a_daemon_that_dies, a_node_that_stays_unreachable] for
    tcp = "ROLLCALL_TRANSPORT=tcp",
    ucx = "ROLLCALL_TRANSPORT=ucx ROLLCALL_UCX_TLS=tcp",
}

fn a_rank_that_never_joins(preference: &str) {
    for status in [0, 1] {
        let program = format!(
            "{} {}",
            first_in_rank(5, &format!("exit {status}")),
            wireup()
        );
        let [srun, simulated] = launchers(4, 2);
        run(&format!("{preference} {srun} {program}"))
            .fails()
            .says(&["rank 5 on n3", "before it joined"]);
        run(&format!("{preference} {simulated} {program}"))
            .fails()
            .says(&["rank 5 "]);
    }
}

fn a_rank_that_crashes(preference: &str) {
    let cluster = new_cluster();
    for (launcher, culprit) in [(srun(4, 2), "rank 5 on n3"), (simulated(4, 2), "rank 5 ")] {
        let busy = Busy::under(&cluster, &format!("{preference} {launcher}"));
        let ranks: Vec<_> = (0..8).map(|rank| busy.rank(rank)).collect();
        kill(ranks[5], Signal::SIGKILL).unwrap();
        busy.job.wait().fails().says(&[culprit]);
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
        outcome.fails().require(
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
    // Slurm keeps srun until it has heard from the node.
    cluster.reconnect();
    busy.job.wait().fails().says(&["n3", "ROLLCALL_TIMEOUT"]);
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
    busy.job.wait().fails().says(&["n3", "ROLLCALL_TIMEOUT"]);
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
