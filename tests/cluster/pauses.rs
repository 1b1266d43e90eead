//! The slow and the suspended are not dead. Each pause here outlasts `ROLLCALL_TIMEOUT`.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::busy::Busy;
use crate::launch::{command, first_in_rank, launchers, new_cluster, run, shared, wireup};
use crate::support::Stack;

const SHORT_TIMEOUT: &str = "ROLLCALL_TIMEOUT=2";
const PAUSE: Duration = Duration::from_secs(4);

#[test]
fn a_stalled_start_is_reported_once_and_goes_on() {
    for (index, launcher) in launchers(4, 2).iter().enumerate() {
        let slow = first_in_rank(
            5,
            &format!("until [ -e noticed.{index} ]; do sleep 0.1; done"),
        );
        let mut job = shared().start(&format!(
            "{SHORT_TIMEOUT} ROLLCALL_STALL_NOTICE=2 {launcher} {slow} {}",
            wireup()
        ));
        job.await_that("the stall is noticed", |outcome| {
            !outcome.messages().is_empty()
        });
        sleep(PAUSE);
        std::fs::write(shared().file(&format!("noticed.{index}")), "").unwrap();
        let outcome = job.wait();
        outcome
            .passes()
            .require(outcome.messages().len() == 1, "one message");
        outcome.require(
            outcome.stderr.contains("rank 5") && (index > 0 || outcome.stderr.contains("n3")),
            "a name",
        );
    }
}

#[test]
fn a_long_final_fence_is_no_stall() {
    let [srun, _] = launchers(2, 2);
    let program = command(Stack::PMIX, "pmix_timeout none");
    run(&format!(
        "{SHORT_TIMEOUT} ROLLCALL_STALL_NOTICE=2 {srun} {program}"
    ))
    .passes()
    .says_nothing();
}

#[test]
fn a_stopped_srun_is_waited_for() {
    let cluster = new_cluster();
    for path in ["tcp", "relay"] {
        let busy = Busy::start(
            &cluster,
            &format!("{SHORT_TIMEOUT} ROLLCALL_TRANSPORT={path}"),
        );
        // Ctrl-Z. With no terminal, the kernel might discard SIGTSTP.
        busy.job.signal(Signal::SIGSTOP);
        sleep(PAUSE);
        busy.job.signal(Signal::SIGCONT);
        busy.survives();
    }
}

#[test]
fn a_suspended_job_resumes() {
    let cluster = new_cluster();
    let busy = Busy::start(&cluster, SHORT_TIMEOUT);
    cluster.on("head", "scontrol suspend $(squeue --noheader --format %i)");
    sleep(PAUSE);
    assert_eq!(
        cluster.on("head", &format!("ps -o state= -p {}", busy.rank(5))),
        "T"
    );
    cluster.on("head", "scontrol resume $(squeue --noheader --format %i)");
    busy.survives();
}
