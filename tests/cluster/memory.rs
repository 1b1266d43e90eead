//! What a job can make slurmstepd hold.

use crate::launch::{command, srun};
use crate::support::{Cluster, Stack};

const LIMIT_MIB: u32 = 32;

#[test]
fn overwritten_values_do_not_pile_up_behind_small_keys() {
    let setting = format!("RollcallMemoryLimit={LIMIT_MIB}M");
    let cluster = Cluster::slurm(4, &["--mpi-conf", &setting]);
    for mode in ["collect", "direct"] {
        let program = command(Stack::PMIX, &format!("pmix_overwrites {mode} {LIMIT_MIB}"));
        cluster.run(&format!("{} {program}", srun(4, 1))).passes();
    }
}
