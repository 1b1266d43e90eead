//! The saved scan of the hardware: when it is renewed, and which ranks are told where it is.

use crate::launch::new_cluster;
use crate::support::await_that;

const SCAN: &str = "/run/rollcall/topology-*.xml";

#[test]
fn a_restart_of_slurmd_replaces_a_scan_that_is_out_of_date() {
    let cluster = new_cluster();
    let is_outdated = || {
        cluster
            .on("n1", &format!("cat {SCAN}"))
            .contains("outdated")
    };
    cluster.on("n1", &format!("echo '<!-- outdated -->' | tee -a {SCAN}"));
    assert!(is_outdated());

    let pid_file = cluster.directory().join("slurmd-n1.pid");
    let pid = cluster.on("n1", &format!("cat {}", pid_file.display()));
    cluster.on("n1", &format!("kill {pid}"));
    await_that("slurmd has stopped", || {
        cluster
            .on("n1", &format!("ls /proc/{pid}/fd 2>/dev/null || true"))
            .is_empty()
    });
    cluster.on("n1", "slurmd");
    await_that("slurmd has scanned again", || !is_outdated());
}

#[test]
#[cfg(feature = "conda-clients")]
fn mpich_in_a_container_is_not_sent_to_a_file_that_it_cannot_see() {
    use crate::launch::{command, launchers, run};
    use crate::support::Stack;

    let container = r#"unshare --mount sh -c 'mount -t tmpfs none /run && exec "$@"' sh"#;
    let hello = command(Stack::MPICH5, "mpi_hello 4");
    for launcher in launchers(2, 2) {
        let outcome = run(&format!("{launcher} {container} {hello}"));
        let is_quiet = !outcome.passes().stderr.contains("hwloc");
        outcome.require(is_quiet, "no complaint from hwloc");
    }
}
