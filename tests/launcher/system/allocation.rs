//! `rollcall run` inside a Slurm allocation, at a site that has no plugin.

use crate::support::{Cluster, Stack, await_that};
use crate::{build_app, commands_of, sorted};

#[test]
fn the_allocations_nodes_are_used_through_srun() {
    let cluster = Cluster::with_options(3, &[]);
    let run = |line: &str| {
        cluster.run(&format!(
            "salloc --quiet -w n2,n3 --ntasks-per-node=2 rollcall run {line}"
        ))
    };
    let placed = run("sh -c 'echo $PMI_RANK $(hostname) $SLURMD_NODENAME'");
    assert_eq!(
        sorted(&placed),
        ["0 n2 n2", "1 n2 n2", "2 n3 n3", "3 n3 n3"]
    );
    assert_eq!(placed.stderr, "");
    run(&format!("{} 4", Stack::OPENMPI.program("mpi_shared")))
        .passes()
        .says_nothing();
    run(&format!("-n 2 {} 2", Stack::OPENMPI.program("mpi_spawn"))).passes();
    run(&format!("{} 4 7", Stack::OPENMPI.program("mpi_abort"))).exits(7);
    cluster.on("head", "head -c 3000000 /dev/urandom >data");
    run("cat <data | cmp - data").exits(0);
}

#[test]
fn ranks_on_other_nodes_see_the_jobs_slurm_variables_and_not_those_of_the_agents_step() {
    let cluster = Cluster::with_options(2, &[]);
    let script = r#"
        show() { env | grep -E '^(SLURM|SRUN)_' | grep -vE '^SLURM_(NODEID|CPUS_ON_NODE|TOPOLOGY_\w+)=' | sort; }
        if [ -z "$PMI_RANK" ]; then show >job; exec rollcall run sh script; fi
        show | diff job - && echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_NNODES"#;
    std::fs::write(cluster.file("script"), script).unwrap();
    let outcome = cluster.run("salloc --quiet -N2 --ntasks-per-node=2 sh script");
    assert_eq!(sorted(&outcome), ["n1 0 2", "n1 0 2", "n2 1 2", "n2 1 2"]);
}

#[test]
fn the_manuals_batch_job_runs() {
    let cluster = Cluster::with_options(2, &[]);
    build_app(&cluster);
    let scripts = commands_of("launcher.md");
    let batch = scripts.iter().find(|script| script.contains("sbatch"));
    cluster.run(batch.unwrap()).exits(0);
}

#[test]
fn no_step_outlives_a_launcher_that_fails_or_is_killed() {
    let cluster = Cluster::with_options(2, &[]);
    let job = cluster.on(
        "head",
        "salloc --no-shell -N2 2>/dev/null; squeue --noheader --format %i",
    );
    let run = format!(
        "env SLURM_JOB_ID={job} SLURM_JOB_NODELIST=n[1-2] 'SLURM_JOB_CPUS_PER_NODE=1(x2)' rollcall run"
    );
    let await_no_step = || {
        await_that("no step is left", || {
            cluster.on("head", "squeue --steps --noheader").is_empty()
        })
    };
    let mut killed = cluster.start(&format!("exec {run} sh -c 'echo; sleep 1000'"));
    killed.await_that("the ranks run", |outcome| outcome.stdout.len() == 2);
    killed.signal(nix::sys::signal::Signal::SIGKILL);
    await_no_step();
    // These end the job while srun is still starting its step.
    for limit in ["0.01", "0.03", "0.06"] {
        cluster
            .run(&format!("{run} --timeout {limit} sleep 1000"))
            .exits(110);
        await_no_step();
    }
}

#[test]
fn open_mpi_4_is_one_job_in_a_batch_script_and_in_a_step() {
    let (cluster, hello) = (
        Cluster::with_options(2, &[]),
        Stack::OPENMPI.program("mpi_hello"),
    );
    let batch = format!(
        "sbatch --quiet --wait -N2 --ntasks-per-node=2 -o log --wrap 'rollcall run {hello} 4'; status=$?; cat log; exit $status"
    );
    cluster.run(&batch).passes();
    cluster
        .run(&format!("srun --mpi=pmi2 -n1 -c3 rollcall run {hello} 3"))
        .passes();
}
