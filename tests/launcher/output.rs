//! What becomes of what ranks write.

use crate::{Workdir, run, sorted};

#[test]
fn lines_arrive_whole_and_on_their_own_stream() {
    let outcome = run(
        "rollcall run -n 3 sh -c 'printf a$PMI_RANK; printf c >&2; sleep 0.3; echo b; echo d >&2'",
    );
    assert_eq!(sorted(&outcome), ["a0b", "a1b", "a2b"]);
    assert_eq!(outcome.stderr, "cd\n".repeat(3));
}

#[test]
fn long_lines_from_many_nodes_do_not_mix_in_a_pipe() {
    let rank = r#"sh -c 'yes "$(head -c 100000 /dev/zero | tr "\0" $PMI_RANK)" | head -n 50'"#;
    let outcome = run(&format!(
        "rollcall run -n 4 --simulate-nodes 2 {rank} | tr -s 0-3 | sort | uniq -c | tr -d ' '"
    ));
    assert_eq!(sorted(&outcome), ["500", "501", "502", "503"]);
}

#[test]
fn binary_output_is_unchanged() {
    let workdir = Workdir::new();
    workdir
        .run("{ head -c 3000000 /dev/urandom; head -c 3000000 /dev/zero; } >data")
        .exits(0);
    workdir
        .run("rollcall run -n 1 cat data : -n 1 true | cmp - data")
        .exits(0);
}

#[test]
fn tags_follow_open_mpi_or_hydra() {
    let outcome =
        run("rollcall run -n 2 --tag-output sh -c 'echo one; printf two; echo three >&2'");
    assert_eq!(
        sorted(&outcome),
        [
            "[1,0]<stdout>:one",
            "[1,0]<stdout>:two",
            "[1,1]<stdout>:one",
            "[1,1]<stdout>:two"
        ]
    );
    outcome.require(
        outcome.stderr.contains("[1,1]<stderr>:three\n"),
        "a tagged error",
    );
    assert_eq!(
        sorted(&run("rollcall run -l -n 2 echo hello")),
        ["[0] hello", "[1] hello"]
    );
}

#[test]
fn a_lone_ranks_prompt_is_shown_before_its_line_ends() {
    let workdir = Workdir::new();
    let mut job = workdir.start("exec rollcall run -l -n 1 sh -c 'printf Name:; sleep 1000'");
    job.await_that("the prompt shows", |outcome| outcome.stdout == "[0] Name:");
}

#[test]
fn a_lone_ranks_progress_bar_is_shown_while_it_moves() {
    let workdir = Workdir::new();
    let mut job = workdir
        .start(r#"exec rollcall run -n 1 sh -c 'while :; do printf "\r#"; sleep 0.01; done'"#);
    job.await_that("the bar shows", |outcome| {
        outcome.stdout.starts_with("\r#\r")
    });
}

#[test]
fn a_slow_reader_loses_nothing_even_of_a_failed_job() {
    let outcome =
        run("rollcall run -n 1 sh -c 'seq 20000; exit 3' : -n 1 sleep 1000 | { sleep 7; wc -l; }");
    assert_eq!(outcome.stdout, "20000\n");
}

#[test]
fn a_closed_pipe_ends_the_job_in_silence_and_a_full_disk_with_the_reason() {
    run("set -o pipefail; rollcall run -n 2 yes | head -n 1")
        .exits(141)
        .says_nothing();
    run("rollcall run -n 2 yes >/dev/full")
        .exits(1)
        .says(&["cannot write", "No space left"]);
}

#[test]
fn output_that_a_ranks_child_writes_a_moment_later_is_kept() {
    assert_eq!(
        run("rollcall run -n 1 sh -c '(sleep 0.1; echo late) &'")
            .exits(0)
            .stdout,
        "late\n"
    );
}
