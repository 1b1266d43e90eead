//! `rollcall run` inside a Slurm allocation, at a site that has no plugin.

use crate::sorted;
use crate::support::{Cluster, Stack};

#[test]
fn the_allocations_nodes_are_used_through_srun() {
    let cluster = Cluster::with_options(3, &[]);
    let run = |line: &str| cluster.run(&format!("salloc --quiet -w n2,n3 --ntasks-per-node=2 rollcall run {line}"));
    let placed = run("sh -c 'echo $PMI_RANK $(hostname) $SLURMD_NODENAME'");
    assert_eq!(sorted(&placed), ["0 n2 n2", "1 n2 n2", "2 n3 n3", "3 n3 n3"]);
    run(&format!("{} 4", Stack::OPENMPI.program("mpi_shared"))).passes().says_nothing();
    run(&format!("-n 2 {} 2", Stack::OPENMPI.program("mpi_spawn"))).passes();
    run(&format!("{} 4 7", Stack::OPENMPI.program("mpi_abort"))).exits(7);
    cluster.on("head", "head -c 3000000 /dev/urandom >data");
    run("cat <data | cmp - data").exits(0);
}

#[test]
fn open_mpi_4_is_one_job_in_a_batch_script_and_in_a_step() {
    let (cluster, hello) = (Cluster::with_options(2, &[]), Stack::OPENMPI.program("mpi_hello"));
    let batch = format!(
        "sbatch --quiet --wait -N2 --ntasks-per-node=2 -o log --wrap 'rollcall run {hello} 4'; status=$?; cat log; exit $status"
    );
    cluster.run(&batch).passes();
    cluster.run(&format!("srun --mpi=pmi2 -n1 -c3 rollcall run {hello} 3")).passes();
}
