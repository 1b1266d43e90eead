//! Exit statuses, signals, and leaving nothing behind.

use nix::sys::signal::Signal;

use crate::support::await_that;
use crate::{WRAPPER, Workdir, await_death, await_processes, run, sorted, state};

#[test]
fn the_first_failure_ends_the_others_and_sets_the_status() {
    let workdir = Workdir::new();
    let outcome =
        workdir.run("rollcall run --simulate-nodes 2 -n 3 sleep 1000 : -n 1 sh -c 'exit 3'");
    outcome
        .exits(3)
        .says(&["rank 3", "node2"])
        .require(outcome.messages().len() == 1, "one message");
    workdir.assert_no_file_is_left();
}

#[test]
fn a_crash_is_named_even_if_nobody_is_left_to_end() {
    run("rollcall run -n 1 sh -c 'kill -SEGV $$'")
        .exits(139)
        .says(&["rank 0"]);
}

#[test]
fn survivors_go_on_when_asked_to() {
    for flags in [
        "--on-failure continue",
        "-mca mpi_ft_enable 1",
        "--kill-on-bad-exit=no",
        "--kill-on-bad-exit no",
    ] {
        let outcome = run(&format!(
            "rollcall run {flags} -n 1 sh -c 'exit 4' : -n 1 sh -c 'sleep 1; echo alive; exit 5'"
        ));
        assert_eq!(outcome.exits(4).stdout, "alive\n", "{flags}");
    }
}

#[test]
fn the_time_limit_also_ends_ranks_that_ignore_sigterm() {
    run("rollcall run -n 2 --timeout 0.5 sh -c 'trap \"\" TERM; sleep 1000'")
        .exits(110)
        .says(&["time limit"]);
}

#[test]
fn signals_reach_every_rank() {
    let workdir = Workdir::new();
    let rank = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo $$; while :; do sleep 0.05 & wait; done";
    let mut job = workdir
        .write("rank", rank)
        .start("exec rollcall run -n 2 --simulate-nodes 2 sh rank");
    await_processes(&mut job, 2);
    job.signal(Signal::SIGUSR1);
    job.await_that("both have the signal", |outcome| {
        outcome.stdout.matches("usr1").count() == 2
    });
    job.signal(Signal::SIGTERM);
    assert_eq!(sorted(&job.wait())[2..], ["term", "term", "usr1", "usr1"]);
}

#[test]
fn an_interrupted_job_leaves_nothing_behind() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let workdir = Workdir::new();
        let mut job = workdir.start(&format!(
            "exec env --default-signal rollcall run -n 3 --simulate-nodes 2 {WRAPPER}"
        ));
        let processes = await_processes(&mut job, 3);
        job.signal(signal);
        job.wait().exits(128 + signal as i32).says_nothing();
        await_death(&processes);
        workdir.assert_no_file_is_left();
    }
}

#[test]
fn ranks_that_ignore_a_signal_are_killed() {
    let workdir = Workdir::new();
    let mut job =
        workdir.start("exec rollcall run -n 2 sh -c 'trap \"\" TERM; echo $$; sleep 1000'");
    let processes = await_processes(&mut job, 2);
    job.signal(Signal::SIGTERM);
    job.wait().exits(143);
    await_death(&processes);
}

#[test]
fn ranks_and_their_children_die_with_a_launcher_that_is_killed() {
    let workdir = Workdir::new();
    for ranks in [3, 40] {
        let mut job = workdir.start(&format!(
            "exec rollcall run -n {ranks} --simulate-nodes 2 {WRAPPER}"
        ));
        let processes = await_processes(&mut job, ranks);
        job.signal(Signal::SIGKILL);
        await_death(&processes);
    }
}

#[test]
fn a_wrapper_finishes_its_work_after_its_program_has_crashed_and_gives_the_status() {
    // A program that joins over PMI-1, waits for the others, and then crashes if it is rank 1.
    let program = r#"
        ask() { echo "$1" >&$PMI_FD; read -r <&$PMI_FD; }
        ask 'cmd=init pmi_version=1 pmi_subversion=1'; ask cmd=barrier_in
        [ $PMI_RANK = 0 ] || kill -SEGV $$
        ask cmd=barrier_in"#;
    let workdir = Workdir::new();
    workdir.write("program", program);
    let outcome = workdir.run(
        "rollcall run -n 2 --simulate-nodes 2 sh -c 'bash program; sleep 2; echo saved; exit 42'",
    );
    assert_eq!(outcome.exits(42).stdout, "saved\n");
    outcome.says(&["rank 1"]);
}

#[test]
fn what_a_rank_leaves_running_ends_with_the_job() {
    let workdir = Workdir::new();
    let silent = workdir.run("rollcall run -n 2 sh -c 'sleep 1000 >/dev/null 2>&1 & echo $!'");
    await_death(&sorted(silent.says_nothing()));
    let writer = workdir.run("rollcall run -n 2 sh -c 'sleep 1000 & echo $!'");
    await_death(&sorted(writer.says(&["killed sleep", "held its output"])));
    workdir.assert_no_file_is_left();
}

#[test]
fn control_z_stops_the_ranks_and_the_launcher() {
    let workdir = Workdir::new();
    let mut job = workdir
        .start("exec env --default-signal rollcall run -n 2 sh -c 'echo $$; exec sleep 1000'");
    let mut processes = await_processes(&mut job, 2);
    processes.push(job.pid().to_string());
    job.signal(Signal::SIGTSTP);
    await_that("all have stopped", || {
        processes.iter().all(|pid| state(pid) == Some('T'))
    });
    job.signal(Signal::SIGCONT);
    await_that("all run again", || {
        processes.iter().all(|pid| state(pid) == Some('S'))
    });
}

#[test]
fn nohup_is_respected() {
    let outcome = run("nohup rollcall run -n 1 sh -c 'kill -HUP $PPID; sleep 0.3; echo alive'");
    assert_eq!(outcome.exits(0).stdout, "alive\n");
}

#[test]
fn a_reader_that_has_stopped_cannot_hold_off_a_signal() {
    let workdir = Workdir::new();
    // Its lines fill our pipe, but fit in that and its own together.
    let rank = "sh -c 'seq 20000; touch written; sleep 1000'";
    let job = workdir.start(&format!(
        "mkfifo pipe; exec 3<>pipe; exec rollcall run -n 1 {rank} >pipe"
    ));
    await_that("the pipe is full", || workdir.file("written").exists());
    job.signal(Signal::SIGTERM);
    job.wait().exits(143);
    workdir.assert_no_file_is_left();
}
