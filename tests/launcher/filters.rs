//! Processes such as `gzip` or `tee`, which read what a rank wrote and outlive it.

use nix::sys::signal::Signal;

use crate::{Workdir, await_death, await_processes, run};

#[test]
fn a_slow_filter_finishes_however_it_is_connected() {
    let workdir = Workdir::new();
    let ranks = [
        "exec seq 1000 > >(sleep 2; cat >kept)",
        "exec >/dev/null 2>&1; exec seq 1000 > >(sleep 2; gzip | gunzip >kept)",
        "exec 2> >(sleep 2; tee kept >/dev/null); seq 1000 >&2",
        "mkfifo named; { sleep 2; cat <&3 >kept; } 3<named >/dev/null 2>&1 & seq 1000 >named",
    ];
    for rank in ranks {
        let outcome = workdir
            .write("rank", rank)
            .run("rm -f kept; rollcall run -n 1 bash rank && seq 1000 | cmp - kept");
        outcome.exits(0).says_nothing();
    }
}

#[test]
fn a_filter_is_waited_for_beyond_the_limit_for_other_processes_and_is_named_once() {
    let outcome =
        run("rollcall run -n 2 --stall-notice 1 bash -c 'exec seq 1000 > >(sleep 12; wc -l)'");
    assert_eq!(outcome.exits(0).stdout, "1000\n1000\n");
    outcome.says(&["still waiting for", "reading a pipe"]);
}

#[test]
fn a_filter_drains_when_its_rank_is_killed_for_anothers_failure() {
    let workdir = Workdir::new();
    workdir
        .write(
            "writer",
            "exec > >(gzip >kept.gz); seq 1000; touch written; sleep 1000",
        )
        .write(
            "failer",
            "until [ -e written ]; do sleep 0.05; done; exit 3",
        );
    workdir
        .run("rollcall run -n 1 bash writer : -n 1 bash failer")
        .exits(3);
    workdir.run("seq 1000 | cmp - <(gunzip <kept.gz)").exits(0);
}

#[test]
fn a_filter_that_never_ends_gives_way_to_the_time_limit_and_to_a_signal() {
    let rank = "bash -c 'exec true > >(echo $BASHPID; exec sleep 1000)'";
    run(&format!("rollcall run -n 1 --timeout 1 {rank}")).exits(110);

    let workdir = Workdir::new();
    let mut job = workdir.start(&format!("exec rollcall run -n 1 --stall-notice 1 {rank}"));
    let filter = await_processes(&mut job, 1);
    job.await_that("the filter is named", |outcome| {
        outcome.stderr.contains("still waiting for sleep")
    });
    job.signal(Signal::SIGTERM);
    job.wait().exits(143);
    await_death(&filter);
}

#[test]
fn output_from_outside_a_ranks_process_group_is_kept_for_a_while_and_never_lost_in_silence() {
    let slow = run("rollcall run -n 1 bash -c 'set -m; seq 3 | { sleep 2; cat; } &'");
    assert_eq!(slow.exits(0).says_nothing().stdout, "1\n2\n3\n");
    let endless = run("rollcall run -n 1 bash -c 'set -m; while echo; do sleep 0.1; done &'");
    endless.exits(0).says(&["still held", "is lost"]);
}
