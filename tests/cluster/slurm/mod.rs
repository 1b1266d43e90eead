//! The plugin as a site's default, or in the stock plugin's place.

mod containers;
pub mod endings;
mod plain_steps;
mod site;
mod spawn;

use crate::launch::{NODES, SRUN, command, first_in_rank, new_cluster, srun, wireup};
use crate::support::{Cluster, Stack, await_that, plugin};

#[test]
fn as_the_default_it_serves_batch_jobs() {
    let cluster = Cluster::slurm(2, &["--slurm-conf", "MpiDefault=pmix_rollcall"]);
    let steps = format!(
        "srun hostname && srun {}",
        command(Stack::OPENMPI, "mpi_hello 4")
    );
    cluster
        .run(&format!(
            "sbatch -Q -N2 --ntasks-per-node=2 -o output --wrap '{steps}; touch done'"
        ))
        .exits(0);
    await_that("the batch job ends", || cluster.file("done").exists());
    cluster.run("cat output").passes().says_nothing();
}

#[test]
fn a_symlink_takes_over_from_the_stock_plugin() {
    let folder = tempfile::tempdir_in(crate::support::stage()).unwrap();
    std::os::unix::fs::symlink(plugin(), folder.path().join("mpi_pmix.so")).unwrap();
    let mut options = vec!["--plugins", folder.path().to_str().unwrap()];
    for line in [
        "PMIxDirectConn=false",
        "PMIxTimeout=60",
        "PMIxDebug=0",
        "PMIxCollFence=tree",
        "PMIxDirectSameArch=true",
    ] {
        options.extend(["--mpi-conf", line]);
    }
    let variables = "ROLLCALL_REPORT=1 SLURM_PMIX_FENCE=ring SLURM_PMIX_DIRECT_CONN_EARLY=true SLURM_PMIX_TIMEOUT=20";
    Cluster::with_options(2, &options)
        .run(&format!(
            "{variables} srun --mpi=pmix -N2 {}",
            command(Stack::OPENMPI, "mpi_hello 2")
        ))
        .passes()
        .used_only("relay");
}

#[test]
fn bound_ranks_learn_their_true_locality() {
    let cluster = Cluster::slurm(1, &["--slurm-conf", "TaskPlugin=task/affinity"]);
    let program = Stack::PMIX.program("pmix_locality");
    let outcome = cluster.run(&format!(
        "{SRUN} --exclusive -n3 --cpu-bind=map_cpu:0,1,0 {program}"
    ));
    outcome.passes().require(
        outcome.stdout.contains("apart=1"),
        "one rank on another CPU",
    );
    cluster
        .run(&format!(
            "rollcall run -n 3 --oversubscribe -bind-to core {program}"
        ))
        .passes();
}

#[test]
fn steps_leave_no_files_or_processes() {
    let cluster = new_cluster();
    let files = || {
        NODES.map(|node| {
            cluster.on(
                node,
                &format!(
                    "find /tmp /dev/shm ../spool/{node} ! -name '*topo*' ! -name 'cred_state*'"
                ),
            )
        })
    };
    let before = files();
    cluster
        .run(&format!(
            "{} {}",
            srun(4, 2),
            command(Stack::OPENMPI, "mpi_hello 8")
        ))
        .passes();
    cluster
        .run(&format!(
            "{} {}",
            srun(4, 2),
            command(Stack::OPENMPI, "mpi_abort 8 7")
        ))
        .exits(7);
    cluster
        .run(&format!(
            "{} {} {}",
            srun(4, 2),
            first_in_rank(5, "exit"),
            wireup()
        ))
        .fails();
    let stepds =
        |node: &&str| cluster.on(node, "pgrep --ns $$ --nslist net slurmstepd | wc -l") != "0";
    await_that("every slurmstepd has ended", || !NODES.iter().any(stepds));
    assert_eq!(files(), before);
}

#[test]
fn slurmd_scans_the_hardware_before_the_first_step() {
    let cluster = new_cluster();
    cluster.on("n1", "test -s /run/rollcall/topology-*.xml");
}
