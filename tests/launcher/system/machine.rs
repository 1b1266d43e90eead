//! Real clients on one machine.

use crate::support::{Cluster, Stack};
use crate::{mpi_stacks, sorted};

#[test]
fn mpi_programs_run_on_one_node_and_on_simulated_ones_and_leave_nothing() {
    const LEFT: &str = "find /tmp /dev/shm -mindepth 1";
    let cluster = Cluster::hosts(1);
    for stack in mpi_stacks() {
        let [hello, shared, appnum, abort] =
            ["mpi_hello", "mpi_shared", "mpi_appnum", "mpi_abort"].map(|name| stack.program(name));
        cluster
            .run(&format!("rollcall run -n 4 {shared} 4"))
            .passes()
            .says_nothing();
        cluster
            .run(&format!(
                "rollcall run -n 6 --simulate-nodes 3 --report {hello} 6"
            ))
            .passes()
            .used_only("tcp");
        cluster
            .run(&format!(
                "rollcall run -n 1 {appnum} 3 0 : -n 2 {appnum} 3 1"
            ))
            .passes();
        assert_eq!(cluster.on("head", LEFT), "");
        cluster
            .run(&format!("rollcall run -n 4 --simulate-nodes 2 {abort} 4 7"))
            .exits(7)
            .has_oks(1);
        cluster
            .run(&format!("rollcall run -n 2 {abort} 2 0"))
            .passes();
        // MPICH 5 tells no launcher of these, so an abort leaves them under Hydra too.
        cluster.on("head", "rm -f /dev/shm/mpich_shm_*");
    }
    cluster
        .run(&format!(
            "env -u UCX_TLS rollcall run -n 3 {} 3",
            Stack::MPICH.program("mpi_hello")
        ))
        .passes();
    assert_eq!(cluster.on("head", LEFT), "");
}

#[test]
fn pmix_wires_up_over_each_path() {
    let (cluster, wireup) = (Cluster::hosts(1), Stack::PMIX.program("pmix_wireup"));
    for path in ["tcp", "ucx", "relay"] {
        for mode in ["collect", "direct", "barrier"] {
            let line = format!(
                "rollcall run -n 6 --simulate-nodes 3 --transport {path} --report {wireup} {mode} 256 50"
            );
            let outcome = cluster.run(&line);
            outcome.passes().require(outcome.links(path) > 0, path);
        }
    }
    let outcome = cluster.run("rollcall run -n 2 rollcall bench --sizes 8 --time 0.01 --paths ucx");
    outcome.exits(0).require(
        outcome.stdout.starts_with("ucx, between"),
        "figures for UCX",
    );
}

#[test]
fn one_machine_listens_on_loopback_only() {
    let outcome = Cluster::hosts(1)
        .run("rollcall run --simulate-nodes 2 ss --no-header --listening --tcp --numeric");
    let addresses: Vec<_> = outcome
        .exits(0)
        .stdout
        .lines()
        .filter_map(|line| line.split_whitespace().nth(3))
        .collect();
    let is_loopback = |address: &&str| address.starts_with("127.") || address.starts_with("[::1]");
    outcome.require(
        !addresses.is_empty() && addresses.iter().all(is_loopback),
        "only loopback listeners",
    );
}

#[test]
fn a_line_that_a_rank_never_flushed_survives_its_crash_and_its_being_killed() {
    let cluster = Cluster::hosts(1);
    for stack in mpi_stacks() {
        let crash = stack.program("mpi_crash");
        let piped = format!("set -o pipefail; rollcall run -n 2 {crash} 2 | cat");
        let outcome = cluster.run(&piped);
        outcome.exits(139).has_oks(2);
        assert_eq!(outcome.stdout.matches("starting").count(), 2, "{outcome}");
    }
}

#[test]
fn a_wrapper_saves_its_logs_after_an_mpi_program_has_crashed() {
    let cluster = Cluster::hosts(1);
    for stack in mpi_stacks() {
        let outcome = cluster.run(&format!(
            "rollcall run -n 2 sh -c '{} 2; sleep 2; echo saved; exit 42'",
            stack.program("mpi_crash")
        ));
        outcome.exits(42).says(&["rank 1"]);
        outcome.require(outcome.stdout.contains("saved"), "the wrapper's work");
    }
}

#[test]
fn a_rank_of_a_job_on_one_machine_can_launch_on_other_hosts() {
    let cluster = Cluster::hosts(2);
    let outcome = cluster.run(&format!(
        "rollcall run -n 1 --simulate-nodes 2 rollcall run --launch-agent '{}' -H n1,n2 {} 2",
        cluster.launch_agent(),
        Stack::OPENMPI.program("mpi_hello")
    ));
    outcome.passes().says_nothing();
}

#[cfg(feature = "conda-clients")]
#[test]
fn fault_tolerant_mpi_shrinks_and_goes_on() {
    let line = format!(
        "rollcall run -n 4 --simulate-nodes 2 -mca mpi_ft_enable 1 {} 4",
        Stack::OPENMPI5.program("mpi_ulfm")
    );
    Cluster::hosts(1).run(&line).exits(137).has_oks(1);
}

#[test]
fn ranks_are_bound_as_asked() {
    let cluster = Cluster::hosts(1);
    for (place, object) in [
        ("hwthread", "pu"),
        ("core", "core"),
        ("socket", "package"),
        ("numa", "numa"),
    ] {
        let count: usize = cluster
            .on(
                "head",
                &format!("hwloc-calc --restrict binding --number-of {object} all"),
            )
            .parse()
            .unwrap();
        let expected = |rank| {
            cluster.on(
                "head",
                &format!(
                    "echo {rank} $(hwloc-calc --restrict binding {object}:{})",
                    rank % count
                ),
            )
        };
        let line = format!(
            "rollcall run -n 3 --simulate-nodes 2 -bind-to {place} sh -c 'echo $PMI_RANK $(hwloc-bind --get)'"
        );
        assert_eq!(
            sorted(&cluster.run(&line)),
            [0, 1, 2].map(expected),
            "{place}"
        );
    }
    let unbound = cluster.on("head", "hwloc-bind --get");
    assert_eq!(
        sorted(&cluster.run("rollcall run -n 2 hwloc-bind --get")),
        [&unbound, &unbound]
    );
    cluster
        .run(&format!(
            "rollcall run -n 4 -bind-to core {} 4",
            Stack::OPENMPI.program("mpi_shared")
        ))
        .passes();
}

#[test]
fn a_terminal_gets_line_buffering_input_and_progress() {
    let cluster = Cluster::hosts(2);
    let on_terminal = |line: &str| {
        std::fs::write(cluster.file("line"), line).unwrap();
        cluster.on(
            "head",
            "echo typed | script --quiet --return --command 'bash line' /dev/null",
        )
    };
    let shown = on_terminal("rollcall run -n 1 sh -c 'test -t 1 && read word && echo got $word'");
    assert!(shown.ends_with("got typed"), "{shown}");
    std::fs::write(
        cluster.file("slow"),
        format!(
            "[ $1 = n1 ] || sleep 4; exec {} \"$@\"",
            cluster.launch_agent()
        ),
    )
    .unwrap();
    let line = "rollcall run --launch-agent 'sh slow' -H n1,n2 true";
    let shown = on_terminal(line);
    assert!(
        shown.contains("1 of 2 hosts have started; waiting for n2") && shown.ends_with("\x1b[K"),
        "{shown:?}"
    );
    assert_eq!(cluster.run(line).exits(0).stderr, "");
}
