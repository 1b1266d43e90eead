//! Real clients on one machine.

use crate::sorted;
use crate::support::{Cluster, Stack};

fn mpi_stacks() -> Vec<Stack> {
    let newer = [Stack::OPENMPI5, Stack::MPICH5]
        .into_iter()
        .filter(|_| cfg!(feature = "conda-clients"));
    [Stack::OPENMPI].into_iter().chain(newer).collect()
}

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
fn spawns_start_with_their_own_arguments_or_fail_with_the_reason() {
    let cluster = Cluster::hosts(1);
    for spawn in mpi_stacks()
        .into_iter()
        .map(|stack| stack.program("mpi_spawn"))
    {
        for mode in ["once", "multiple", "nested"] {
            cluster
                .run(&format!(
                    "rollcall run -n 2 --simulate-nodes 2 {spawn} 2 {mode}"
                ))
                .passes();
        }
        cluster
            .run(&format!("rollcall run -n 2 {spawn} 2"))
            .passes();
        cluster
            .run(&format!("rollcall run -n 1 {spawn} 1 no-room"))
            .says(&["no room for 5000"])
            .passes();
    }
}

#[test]
fn a_pmi_spawn_gets_its_hosts_and_the_job_waits_for_it() {
    let cluster = Cluster::hosts(2);
    // PMI-1's own words, so that the parent can exit while its child runs.
    let parent = r#"
        ask() { printf "$1" >&$PMI_FD; read -r answer <&$PMI_FD; }
        spawn() {
            ask "mcmd=spawn\nnprocs=1\nexecname=$1\ntotspawns=1\nspawnssofar=1\narg1=child\nargcnt=1\npreput_num=0\n\
info_num=1\ninfo_key_0=host\ninfo_val_0=$2\nendcmd\n"
            case $answer in *rc=0*) echo "$1 on $2 started";; *) echo "$1 on $2 refused";; esac
        }
        ask 'cmd=init pmi_version=1 pmi_subversion=1\n'
        spawn sh n9; spawn absent head; spawn sh n2
        ask 'cmd=finalize\n'"#;
    std::fs::write(cluster.file("parent"), parent).unwrap();
    std::fs::write(
        cluster.file("child"),
        "sleep 1; echo child on $(hostname) with $GIFT",
    )
    .unwrap();
    let outcome = cluster.run(&format!(
        "rollcall run --launch-agent '{}' -H head,n1,n2 -n 1 -x GIFT=love bash parent",
        cluster.launch_agent()
    ));
    assert_eq!(
        sorted(&outcome),
        [
            "absent on head refused",
            "child on n2 with love",
            "sh on n2 started",
            "sh on n9 refused"
        ]
    );
    outcome
        .says(&["n9 is not among"])
        .says(&["\"absent\"", "not found"]);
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
