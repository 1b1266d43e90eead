//! Real MPI and PMIx clients, under a real multi-node Slurm and under `rollcall run`.

#[path = "../support/mod.rs"]
mod support;

use support::{Cluster, Stack};

#[test]
fn the_cluster_runs_a_step_on_separate_hosts() {
    let program = Stack::PMI.program("pmi2_wireup");
    let cluster = Cluster::with_options(2, &[]);
    assert_eq!(cluster.on("head", "srun -N2 hostname | sort"), "n1\nn2");
    cluster.run(&format!("srun --mpi=pmi2 -N2 {program} 2")).passes();
}
