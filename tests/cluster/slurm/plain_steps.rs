//! A step that uses no MPI runs as it would with no plugin, whatever would keep MPI from starting.

use crate::launch::{SRUN, command, run, srun, wireup};
use crate::support::{Cluster, Stack, await_that};

const PORTS: &str = "61000-61010";

#[test]
fn its_status_and_output_are_the_same() {
    for step in [
        "true",
        "sh -c 'exit 3'",
        "no-such-program",
        "cat",
        "sh -c 'kill -TERM $$'",
        // The others must outlive a rank that fails.
        "sh -c '[ $SLURM_PROCID != 1 ] || exit 3; sleep 1.5; echo $SLURM_PROCID'",
        "grep -E 'Sig(Blk|Ign)|Umask' /proc/self/status",
        "ls /proc/self/fd",
    ] {
        let [ours, none] = ["pmix_rollcall", "none"].map(|plugin| {
            let srun = format!("srun --mpi={plugin} -N2 --ntasks-per-node=2");
            run(&format!(
                "set -o pipefail; echo input | ROLLCALL_STALL_NOTICE=1 {srun} {step} | sort"
            ))
        });
        ours.says_nothing().require(
            ours.status == none.status && ours.stdout == none.stdout,
            &none.to_string(),
        );
    }
}

#[test]
fn no_variable_says_that_its_tasks_are_one_mpi_job() {
    // Hugging Face Accelerate looks for these.
    let sizes = "PMI_SIZE=9 OMPI_COMM_WORLD_SIZE=9";
    let step = format!(
        "{} sh -c 'echo $PMI_SIZE,$OMPI_COMM_WORLD_SIZE'",
        srun(1, 2)
    );
    run(&format!("{sizes} {step}")).exits(0).prints(",\n,\n");
    run(&format!("ROLLCALL_PMI=fd {step}"))
        .exits(0)
        .prints("2,2\n2,2\n");
}

#[test]
fn pmi_clients_start_over_a_port_or_a_descriptor() {
    for access in ["port", "fd"] {
        let program = command(Stack::MPICH, "mpi_hello 4");
        run(&format!(
            "ROLLCALL_PMI={access} env -u UCX_TLS {} {program}",
            srun(2, 2)
        ))
        .passes();
    }
}

#[test]
fn a_bad_setting_stops_only_mpi() {
    let launcher = format!("ROLLCALL_TRANSPORT=pigeon {}", srun(2, 1));
    run(&format!("{launcher} echo ran"))
        .exits(0)
        .prints("ran\nran\n")
        .says(&["ROLLCALL_TRANSPORT", "pigeon"]);
    run(&format!("{launcher} {}", wireup()))
        .fails()
        .says(&["ROLLCALL_TRANSPORT", "pigeon"]);
    // Only the nodes see this one.
    let launcher = format!("{} --export=ALL,ROLLCALL_TRANSPORT=pigeon", srun(2, 1));
    run(&format!("{launcher} echo ran"))
        .exits(0)
        .prints("ran\nran\n");
    run(&format!("{launcher} {}", wireup()))
        .fails()
        .says(&["ROLLCALL_TRANSPORT", "pigeon"]);
    run(&format!("{} {}", srun(2, 1), wireup())).passes();
}

#[test]
fn only_some_nodes_have_the_sites_interface() {
    let cluster = Cluster::slurm(3, &["--mpi-conf", "RollcallInterfaces=ib0"]);
    cluster.on(
        "n1",
        "ip link add ib0 up type veth peer name ib0 netns $(<../n2.pid) && ip address add 10.88.0.1/24 dev ib0",
    );
    cluster.on(
        "n2",
        "ip link set ib0 up && ip address add 10.88.0.2/24 dev ib0",
    );
    cluster
        .run(&format!("{} echo ran", srun(3, 1)))
        .exits(0)
        .prints("ran\nran\nran\n")
        .says_nothing();
    // srun's host has no ib0, and MPI still starts. The nodes may use nothing else between them.
    cluster.filter(
        &["n1", "n2"],
        &format!("iif eth0 {} drop", cluster.between_nodes()),
    );
    cluster
        .run(&format!("ROLLCALL_REPORT=1 {} {}", srun(2, 2), wireup()))
        .passes()
        .used_only("tcp");
}

#[test]
fn sruns_port_is_filtered() {
    let cluster = Cluster::slurm(2, &["--mpi-conf", &format!("RollcallPorts={PORTS}")]);
    cluster.filter(&["head"], &format!("tcp dport {PORTS} counter drop"));
    cluster
        .run(&format!("{} echo ran", srun(2, 1)))
        .exits(0)
        .prints("ran\nran\n")
        .says_nothing();
    assert!(cluster.has_filtered("head"));

    // scancel frees the nodes of a step whose ranks wait for srun.
    let announce = r#"sh -c 'echo started; exec "$@"' sh"#;
    let mut job = cluster.start(&format!("{} {announce} {}", srun(2, 1), wireup()));
    job.await_that("both tasks run", |outcome| {
        outcome.stdout.lines().count() == 2
    });
    cluster.on("head", "scancel --user=root");
    job.wait().fails();
    await_that("the nodes are free", || {
        cluster.on("head", "squeue --noheader").is_empty()
    });

    let outcome = cluster.run(&format!("ROLLCALL_TIMEOUT=2 {SRUN} -N2 {}", wireup()));
    outcome
        .fails()
        .require(outcome.stderr.contains("firewall"), "the likely cause");
}

#[test]
fn every_port_is_taken() {
    let cluster = Cluster::slurm(1, &["--mpi-conf", "RollcallPorts=61000-61000"]);
    let mut first = cluster.start(&format!("{SRUN} sh -c 'echo started; exec sleep 600'"));
    first.await_that("it runs", |outcome| !outcome.stdout.is_empty());
    cluster
        .run(&format!("{SRUN} echo ran"))
        .exits(0)
        .prints("ran\n");
}
