//! What a site has configured holds, and no job can harm the site.

use std::fs;

use crate::busy::Busy;
use crate::launch::{AS_NOBODY, SRUN, command, run, srun, wireup};
use crate::support::{Cluster, Stack, preload};

/// The site's share of slurmd's log for one step, and some lines of Slurm's own.
const LOG_LIMIT: usize = 80 << 10;

#[test]
fn a_configless_srun_follows_the_nodes_mpi_conf() {
    let options = [
        ["--slurm-conf", "SlurmctldParameters=enable_configless"],
        ["--mpi-conf", "RollcallKillOnBadExit=yes"],
        ["--mpi-conf", "RollcallReport=yes"],
    ];
    let cluster = Cluster::slurm(2, options.as_flattened());
    let login = "unset SLURM_CONF; export SLURM_CONF_SERVER=head;";
    let fails = "sh -c '[ $SLURM_PROCID != 3 ] || exit 42; sleep 3; echo survived'";
    cluster
        .run(&format!("{login} {} {fails}", srun(2, 2)))
        .exits(42)
        .prints("");
    cluster
        .run(&format!(
            "{login} ROLLCALL_KILL_ON_BAD_EXIT=no {} {fails}",
            srun(2, 2)
        ))
        .exits(42)
        .prints(&"survived\n".repeat(3));
    cluster
        .run(&format!("{login} {} {}", srun(2, 2), wireup()))
        .passes()
        .used_only("tcp");
    let parent = command(Stack::OPENMPI, "mpi_spawn_request 1 2");
    cluster
        .run(&format!(
            "{login} salloc -Q -N2 --ntasks-per-node=2 {SRUN} -N1 -n1 {parent}"
        ))
        .passes();
}

#[test]
fn a_job_cannot_fill_slurmds_log() {
    let cluster = Cluster::slurm(1, &[]);
    let program = command(Stack::PMIX, "pmix_wireup barrier 0 1000");
    let step = format!("{} {program}", srun(1, 4));
    let growth = |line: &str| {
        let before = cluster.log("n1").len();
        let outcome = cluster.run(line);
        outcome.passes();
        (cluster.log("n1").len() - before, outcome.stderr.len())
    };
    // The log that a user asks for is the user's to keep.
    let (in_log, in_stderr) = growth(&format!("ROLLCALL_LOG=trace {AS_NOBODY} {step}"));
    assert!(
        in_log < 4096 && in_stderr > LOG_LIMIT,
        "{in_log} and {in_stderr} bytes"
    );

    fs::write(cluster.directory().join("mpi.conf"), "RollcallLog=trace").unwrap();
    let (in_log, _) = growth(&format!("{AS_NOBODY} {step}"));
    assert!(in_log < LOG_LIMIT, "{in_log} bytes");
    assert_eq!(cluster.log("n1").matches("the rest is dropped").count(), 1);
}

#[test]
fn sallocs_shell_does_not_hold_the_secret() {
    let options = [
        ["--slurm-conf", "MpiDefault=pmix_rollcall"],
        ["--slurm-conf", "LaunchParameters=use_interactive_step"],
        [
            "--slurm-conf",
            "InteractiveStepOptions=\"--interactive --preserve-env sh shell\"",
        ],
    ];
    let cluster = Cluster::slurm(2, options.as_flattened());
    let shell = format!("env; srun {}", wireup());
    fs::write(cluster.file("shell"), shell).unwrap();
    let outcome = cluster.run("salloc -Q -N2");
    outcome
        .passes()
        .require(
            outcome.stdout.contains("SLURM_STEP_ID=4294967290"),
            "the interactive step",
        )
        .require(!outcome.stdout.contains("ROLLCALL_"), "no variable of ours");
}

#[test]
fn nodes_listen_in_sruns_port_range_even_if_slurmstepd_lacks_it() {
    let options = [
        ["--slurm-conf", "SrunPortRange=60001-60100"],
        ["--wrap-slurmd", &preload("no_port_range")],
    ];
    let cluster = Cluster::slurm(4, options.as_flattened());
    let busy = Busy::start(&cluster, "");
    let mut listeners = cluster.listeners("n3", busy.daemon(5));
    listeners.retain(|address| !address.ip().is_loopback());
    let is_in_range = |address: &std::net::SocketAddr| (60001..=60100).contains(&address.port());
    assert!(
        !listeners.is_empty() && listeners.iter().all(is_in_range),
        "{listeners:?}"
    );
    busy.survives();
}

#[test]
fn an_unusable_tmpdir_is_named() {
    let step = format!("ROLLCALL_TMPDIR=/no/such {}", srun(2, 1));
    run(&format!("{step} {}", wireup()))
        .passes()
        .says(&["/no/such"]);
    run(&format!("{step} true")).exits(0).says_nothing();
}

#[test]
fn a_tmpdir_can_belong_to_a_supplementary_group() {
    let cluster = Cluster::slurm(1, &[]);
    cluster.on(
        "n1",
        "{ cat /etc/group; echo project:x:4242:nobody; } >/tmp/group && mount --bind /tmp/group /etc/group \
         && install -d -g project -m 770 /tmp/project",
    );
    let look = r#"sh -c 'echo $PMIX_SERVER_TMPDIR; exec "$@"' sh"#;
    let outcome = cluster.run(&format!(
        "ROLLCALL_TMPDIR=/tmp/project {AS_NOBODY} {SRUN} {look} {}",
        wireup()
    ));
    outcome.passes().says_nothing().require(
        outcome.stdout.starts_with("/tmp/project/"),
        "a directory there",
    );
}
