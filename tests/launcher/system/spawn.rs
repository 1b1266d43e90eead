//! `MPI_Comm_spawn` and `PMIx_Spawn` under `rollcall run`.

use crate::support::{Cluster, Outcome, Stack};
use crate::{mpi_stacks, sorted};

/// Runs one parent on `n1`, in a job whose hosts `n1` to `n3` have two slots each.
fn run_parent(cluster: &Cluster, parent: &str) -> Outcome {
    let agent = cluster.launch_agent();
    cluster.run(&format!(
        "rollcall run --launch-agent '{agent}' -H n[1-3]:2 -n 1 {parent}"
    ))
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

#[test]
fn a_spawns_keys_choose_its_hosts() {
    let cluster = Cluster::hosts(4);
    let parent = Stack::PMIX.program("pmix_spawn_command");
    std::fs::write(cluster.file("hosts"), "n3 slots=1\r\nn2 slots=2\r\n").unwrap();
    for (keys, hosts) in [
        ("", ["n1", "n2", "n2"]),
        ("pmix.mapby=node", ["n1", "n2", "n3"]),
        ("pmix.mapby=ppr:1:node", ["n1", "n2", "n3"]),
        ("pmix.hostfile=hosts", ["n2", "n2", "n3"]),
        ("pmix.addhost=n4:3 pmix.host=n4", ["n4", "n4", "n4"]),
    ] {
        let outcome = run_parent(&cluster, &format!("{parent} {keys} 3 hostname"));
        assert_eq!(sorted(&outcome), hosts, "{keys}");
    }
    for (keys, reason) in [
        ("pmix.mapby=seq", "cannot map by \"seq\""),
        ("pmix.hostfile=absent", "cannot read the host file"),
        ("pmix.host=n4", "n4 is not among"),
    ] {
        let outcome = run_parent(&cluster, &format!("{parent} {keys} 3 hostname"));
        assert_eq!(sorted(outcome.says(&[reason])), ["refused"]);
    }
}

#[test]
fn a_spawn_keeps_its_own_variables_and_finds_its_program_under_its_prefix() {
    let cluster = Cluster::hosts(3);
    let parent = Stack::PMIX.program("pmix_spawn_command");
    cluster.on(
        "head",
        "mkdir -p own/bin; cp /usr/bin/printenv own/bin/show",
    );
    let prefix = cluster.file("own").display().to_string();
    let request = format!("pmix.prefix={prefix} PMIX_OWN=kept 1");
    let show = format!("{parent} {request} show PMIX_OWN LD_LIBRARY_PATH");
    assert_eq!(
        run_parent(&cluster, &show).exits(0).stdout,
        format!("kept\n{prefix}/lib\n")
    );
    let outside = run_parent(&cluster, &format!("{parent} {request} /bin/echo found"));
    assert_eq!(outside.exits(0).stdout, "found\n");
}

#[test]
fn a_host_has_one_node_id_in_every_namespace() {
    let cluster = Cluster::hosts(3);
    let program = Stack::PMIX.program("pmix_spawn_command");
    let parent = format!("{program} pmix.host=n2:1,n1:1 2 {program}");
    assert_eq!(
        sorted(&run_parent(&cluster, &parent)),
        ["n1 is node 0", "n2 is node 1"]
    );
}

#[test]
fn open_mpis_npernode_spreads_the_children() {
    let cluster = Cluster::hosts(3);
    let parent = Stack::OPENMPI.program("mpi_spawn_rounds");
    let outcome = run_parent(&cluster, &format!("{parent} 1 spread"));
    assert_eq!(sorted(&outcome), ["n1", "n2", "n3", "ok rounds"]);
}

#[test]
fn a_spawn_waits_for_the_slots_of_children_that_are_still_exiting() {
    let cluster = Cluster::hosts(1);
    std::fs::write(cluster.file("hosts"), "localhost slots=4 max_slots=4").unwrap();
    for stack in mpi_stacks() {
        let parent = stack.program("mpi_spawn_rounds");
        cluster
            .run(&format!("rollcall run -f hosts -n 1 {parent} 1 again"))
            .passes()
            .says_nothing();
    }
}

#[test]
fn a_missing_program_fails_the_call_and_not_the_job_on_any_host() {
    let cluster = Cluster::hosts(3);
    for stack in mpi_stacks() {
        let parent = format!("{} 1 missing", stack.program("mpi_spawn_rounds"));
        let here = cluster.run(&format!("rollcall run -n 1 {parent}"));
        for outcome in [here, run_parent(&cluster, &parent)] {
            outcome.passes().says(&["could not spawn", "no such file"]);
        }
    }
}

#[test]
fn a_child_that_fails_after_it_has_disconnected_sets_the_status_and_spares_its_parent() {
    let cluster = Cluster::hosts(1);
    for stack in mpi_stacks() {
        let parent = stack.program("mpi_spawn_rounds");
        // PMI-1 has no message for a disconnect, so a child of MPICH is free only once it has finalized.
        let modes: &[_] = if stack == Stack::MPICH5 {
            &["late"]
        } else {
            &["late", "failing"]
        };
        for mode in modes {
            cluster
                .run(&format!("rollcall run -n 1 {parent} 1 {mode}"))
                .exits(9)
                .has_oks(1);
        }
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn mpich_over_libfabric_merges_with_its_children_on_simulated_nodes() {
    let cluster = Cluster::hosts(1);
    let spawn = Stack::MPICH5.program("mpi_spawn");
    for mode in ["once", "multiple", "nested"] {
        let outcome = cluster.run(&format!(
            "MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp rollcall run -n 2 --simulate-nodes 2 {spawn} 2 {mode}"
        ));
        outcome.passes();
    }
}
