//! What a rank finds when it starts.

use crate::{Workdir, run, sorted};

#[test]
fn wrapper_scripts_find_their_variables() {
    let show = "echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_LOCAL_SIZE \
                $PMI_RANK/$PMI_SIZE $MPI_LOCALRANKID/$MPI_LOCALNRANKS";
    let outcome = run(&format!(
        "rollcall run -n 3 --simulate-nodes 2 sh -c '{show}'"
    ));
    assert_eq!(
        sorted(&outcome),
        ["0/3 0/2 0/3 0/2", "1/3 1/2 1/3 1/2", "2/3 0/1 2/3 0/1"]
    );
}

#[test]
fn an_outer_launchers_variables_are_dropped() {
    let outcome = run(
        "PMIX_SERVER_URI9=stale PMI_SPAWNED=stale PMI_RANK=stale ROLLCALL_CONTACT=stale rollcall run -n 1 env",
    );
    outcome
        .exits(0)
        .require(!outcome.stdout.contains("stale"), "no stale variable");
    outcome.require(!outcome.stdout.contains("rollcall1/"), "no secret");
}

#[test]
fn a_job_can_run_inside_a_rank() {
    assert_eq!(
        sorted(&run(
            "rollcall run -n 2 rollcall run -n 2 printenv PMI_RANK"
        )),
        ["0", "0", "1", "1"]
    );
}

#[test]
fn the_users_settings_reach_the_ranks() {
    let show = "printenv ROLLCALL_INTERFACES ROLLCALL_TRANSPORT ROLLCALL_TIMEOUT";
    let outcome = run(&format!(
        "rollcall run -n 1 --transport relay --node-timeout 9 {show}"
    ));
    assert_eq!(outcome.exits(0).stdout, "lo\nrelay\n9\n");
}

#[test]
fn what_the_launcher_chose_for_its_own_job_does_not_reach_a_job_inside_a_rank() {
    let outer = "unset ROLLCALL_INTERFACES; rollcall run -n 1 --simulate-nodes 2";
    let outcome = run(&format!("{outer} env"));
    for setting in rollcall::SETTINGS {
        let assignment = format!("{}=", setting.variable());
        outcome
            .exits(0)
            .require(!outcome.stdout.contains(&assignment), "no setting");
    }
    let show = "sh -c 'echo ${OMPI_MCA_btl_tcp_if_include-unset}'";
    let inner = format!("rollcall run -n 1 {show}");
    assert_eq!(run(&format!("{outer} {show}")).stdout, "lo\n");
    assert_eq!(run(&format!("{outer} {inner}")).stdout, "unset\n");
    let chosen = format!("{outer} -x OMPI_MCA_btl_tcp_if_include=lo {inner}");
    assert_eq!(run(&chosen).stdout, "lo\n");
}

#[test]
fn only_the_pmi_descriptor_is_inherited() {
    let outcome = run(
        "rollcall run -n 4 --simulate-nodes 2 sh -c 'ls /proc/$$/fd -I $PMI_FD; :' 7</dev/null 300</dev/null",
    );
    assert_eq!(sorted(&outcome).concat(), "000011112222");
}

#[test]
fn ranks_start_with_no_signal_blocked_and_with_sigpipe() {
    let outcome = run("rollcall run -n 1 grep -E 'Sig(Blk|Ign)' /proc/self/status");
    let mask = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap();
    let masks: Vec<_> = outcome.exits(0).stdout.lines().map(mask).collect();
    assert_eq!((masks[0], masks[1] & 1 << (libc::SIGPIPE - 1)), (0, 0));
}

#[test]
fn open_mpi_yields_when_ranks_outnumber_cores_unless_the_user_objects() {
    let yields = |start: &str| {
        let mut values = sorted(&run(&format!(
            "{start} sh -c 'echo ${{OMPI_MCA_mpi_yield_when_idle-unset}}'"
        )));
        values.dedup();
        values.concat()
    };
    assert_eq!(yields("rollcall run -n 1"), "unset");
    assert_eq!(
        yields("rollcall run -n $(($(nproc) + 1)) --simulate-nodes 2"),
        "1"
    );
    assert_eq!(
        yields("OMPI_MCA_mpi_yield_when_idle=0 rollcall run -n $(($(nproc) + 1))"),
        "0"
    );
}

#[test]
fn only_rank_zero_reads_standard_input() {
    let outcome =
        run("seq 100000 | rollcall run -n 3 --simulate-nodes 2 sh -c 'echo $PMI_RANK $(wc -l)'");
    assert_eq!(sorted(&outcome), ["0 100000", "1 0", "2 0"]);
}

#[test]
fn a_program_is_found_in_the_path_then_in_its_directory_and_needs_no_first_line() {
    let workdir = Workdir::new();
    workdir.run("mkdir place; echo 'echo here ${PWD##*/}' >place/app; cp place/app place/true; chmod +x place/*").exits(0);
    assert_eq!(
        workdir
            .run("rollcall run -n 1 -wdir place app : -n 1 -wdir place true")
            .exits(0)
            .stdout,
        "here place\n"
    );
}

#[test]
fn what_cannot_start_is_named_once() {
    let workdir = Workdir::new();
    workdir
        .write("data", "")
        .write("script", "#!/bin/sh\r\ntrue\r\n")
        .run("chmod +x script")
        .exits(0);
    let only = |line: &str, status, parts: &[&str]| {
        let outcome = workdir.run(&format!("rollcall run --simulate-nodes 2 -n 4 {line}"));
        outcome
            .exits(status)
            .says(parts)
            .require(outcome.messages().len() == 1, "one message");
        workdir.assert_no_file_is_left();
    };
    only(
        "no-such-program",
        127,
        &["\"no-such-program\"", "not found"],
    );
    only(
        "sleep 1000 : -n 1 ./missing",
        127,
        &["\"./missing\"", "no such file"],
    );
    only("./data", 126, &["\"./data\"", "not an executable"]);
    only("./script", 1, &["\"./script\"", "carriage return"]);
    only("-wdir nowhere true", 1, &["nowhere", "cannot enter"]);
}
