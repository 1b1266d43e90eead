//! When UCX will not start or cannot reach a peer, the job goes on over TCP and one line says why.

use crate::busy::Busy;
use crate::launch::{NODES, command, launchers, new_cluster, run, srun, wireup};
use crate::support::{Cluster, Outcome, Stack};

const UCX: &str = "ROLLCALL_TRANSPORT=ucx ROLLCALL_REPORT=1";

fn job(cluster: &Cluster) -> Outcome {
    cluster.run(&format!("{UCX} {} {}", srun(4, 2), wireup()))
}

fn hide_library(cluster: &Cluster, host: &str) {
    cluster.on(host, "mount --bind /dev/null /usr/lib/*/libucp.so.0");
}

#[test]
fn no_library() {
    let cluster = new_cluster();
    NODES.iter().for_each(|node| hide_library(&cluster, node));
    job(&cluster)
        .passes()
        .used_only("tcp")
        .says(&["UCX", "libucp", "ROLLCALL_"]);
}

#[test]
fn a_library_on_only_some_nodes() {
    let cluster = new_cluster();
    hide_library(&cluster, "n3");
    let outcome = job(&cluster);
    outcome.passes().says(&["UCX", "n3", "libucp"]);
    outcome.require(
        outcome.links("ucx") > 0 && outcome.links("tcp") > 0,
        "a choice link by link",
    );
}

#[test]
fn no_such_device() {
    for launcher in launchers(4, 2) {
        run(&format!(
            "{UCX} ROLLCALL_UCX_TLS=tcp ROLLCALL_UCX_NET_DEVICES=none_9:1 {launcher} {}",
            wireup()
        ))
        .passes()
        .used_only("tcp")
        .says(&["UCX", "ROLLCALL_UCX_NET_DEVICES"]);
    }
}

#[test]
fn a_site_that_has_not_allowed_it() {
    let cluster = Cluster::slurm(4, &[]);
    let busy = Busy::start(&cluster, &format!("{UCX} ROLLCALL_ALLOW_UCX=yes"));
    let mapped = std::fs::read_to_string(format!("/proc/{}/maps", busy.daemon(5))).unwrap();
    assert!(!mapped.contains("libucp"), "a user made root load UCX");
    busy.survives()
        .used_only("tcp")
        .says(&["UCX", "RollcallAllowUCX"]);
}

#[test]
fn a_site_that_allowed_it_for_the_stock_plugin() {
    job(&Cluster::slurm(
        4,
        &["--mpi-conf", "PMIxDirectConnUCX=true"],
    ))
    .passes()
    .used_only("ucx");
}

/// Only rollcall's own TCP ports are open between the nodes, and UCX picks others.
fn with_ucx_ports_closed(verdict: &str) {
    let cluster = new_cluster();
    cluster.firewall(
        &NODES,
        &format!(
            "{} tcp dport != 20000-20009 counter {verdict}",
            cluster.between_nodes()
        ),
    );
    let mut busy = Busy::start(&cluster, &format!("{UCX} ROLLCALL_PORTS=20000-20009"));
    busy.job.await_that("the fallback is explained", |outcome| {
        !outcome.messages().is_empty()
    });
    assert!(NODES.iter().any(|node| cluster.has_filtered(node)));
    busy.survives().used_only("tcp").says(&["UCX", "ROLLCALL_"]);
}

#[test]
fn an_endpoint_that_fails() {
    with_ucx_ports_closed("reject with tcp reset");
}

#[test]
fn an_endpoint_that_never_answers() {
    with_ucx_ports_closed("drop");
}

#[test]
fn a_failure_in_mid_message() {
    let cluster = new_cluster();
    let ucx = format!(
        "{} tcp dport != 20000-20009 tcp sport != 20000-20009",
        cluster.between_nodes()
    );
    cluster.filter(
        &["n1"],
        &format!("{ucx} quota over 5 mbytes counter reject with tcp reset"),
    );
    let program = command(Stack::PMIX, "pmix_large collect");
    let outcome = cluster.run(&format!(
        "{UCX} ROLLCALL_PORTS=20000-20009 {} {program}",
        srun(2, 2)
    ));
    outcome
        .passes()
        .require(cluster.has_filtered("n1"), "UCX to be cut off")
        .says(&["UCX", "ROLLCALL_"]);
}

#[test]
fn a_node_holds_as_much_of_ucx_for_four_ranks_as_for_one() {
    let cluster = new_cluster();
    let ports = |launcher: String| {
        // With descriptors, no rank adds a port for PMI.
        let busy = Busy::under(&cluster, &format!("{UCX} ROLLCALL_PMI=fd {launcher}"));
        // Each UCX worker listens on ports of its own.
        let ports = cluster.listeners("n1", busy.daemon(0)).len();
        busy.survives().used_only("ucx");
        ports
    };
    std::fs::write(cluster.file("hosts"), "n1\nn2\nn2\nn2\nn2\nn2\nn2\nn2\n").unwrap();
    assert_eq!(
        ports(srun(2, 4)),
        ports("SLURM_HOSTFILE=hosts srun --mpi=pmix_rollcall -n8 -m arbitrary".into())
    );
}
