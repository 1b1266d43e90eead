//! `MPI_Comm_spawn` and `PMIx_Spawn` under `rollcall run`.

use crate::support::{Cluster, Stack};
use crate::{mpi_stacks, sorted};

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
