//! Other hosts, through a launch agent that runs its command here, as a fresh login would.

use nix::sys::signal::Signal;

use crate::support::await_that;
use crate::{WRAPPER, Workdir, await_death, await_processes, sorted};

const RUN: &str = "rollcall run --launch-agent 'sh login'";

fn with_login(prelude: &str) -> Workdir {
    let workdir = Workdir::new();
    workdir.write(
        "login",
        format!("{prelude}\ncd / && exec env -i PATH=/usr/bin:/bin LOGIN=$1 sh -c \"$2\""),
    );
    workdir
}

#[test]
fn arguments_environment_and_directory_arrive_unchanged() {
    let workdir = with_login("");
    let script = r#"
        odd=$'a b\n\'"$(touch ran) `x` \\ * ; \xff é'
        mkdir "$odd"; cp login "$odd"; cd "$odd"
        show=(sh -c 'printf "%s|" "$@" "$ODD" "$PWD" "$(pwd)"' - "$odd" '' -n)
        export ODD=$odd
        cmp <("${show[@]}") <(rollcall run --launch-agent 'sh login' -H far "${show[@]}") && test ! -e ran"#;
    workdir.run(script).exits(0);
}

#[test]
fn each_host_is_logged_into_once_and_sees_no_secret_on_a_command_line() {
    let workdir = with_login("echo \"$@\" >>calls; env >>environments");
    let outcome = workdir.run(&format!(
        "{RUN} -H a:2,localhost,b sh -c 'echo $PMI_RANK$LOGIN'"
    ));
    assert_eq!(sorted(&outcome), ["0a", "1a", "2", "3b"]);
    assert_eq!(
        workdir
            .run("wc -l <calls; cat calls environments | grep -c rollcall1/")
            .stdout,
        "2\n0\n"
    );
    workdir.assert_no_file_is_left();
}

#[test]
fn more_hosts_than_connect_at_once_all_start() {
    assert_eq!(
        sorted(&with_login("").run(&format!("{RUN} -H n[1-70] printenv LOGIN"))).len(),
        70
    );
}

#[test]
fn input_and_output_cross_unchanged_despite_a_chatty_login() {
    let workdir = with_login("echo Welcome; printf 'no newline'; echo warning >&2");
    let outcome = workdir.run(&format!(
        "head -c 5000000 /dev/urandom >data; {RUN} -H a,b cat <data | cmp - data"
    ));
    outcome.exits(0).require(
        outcome.stderr.contains("Welcome") && outcome.stderr.contains("warning"),
        "the chatter",
    );
}

#[test]
fn a_filter_on_another_host_finishes_too() {
    let outcome = with_login("").run(&format!(
        "{RUN} -H a bash -c 'exec seq 1000 > >(sleep 2; wc -l)'"
    ));
    assert_eq!(outcome.exits(0).stdout, "1000\n");
}

#[test]
fn a_host_that_fails_is_named_with_the_agents_reason() {
    let workdir = with_login(
        "case $1 in bad) echo 'no route to it' >&2; exit 255;; slow) exec sleep 1000;; old) echo rollcall agent 0.0;; esac",
    );
    let outcome = workdir.run(&format!("{RUN} -H a,slow,bad sleep 1000"));
    outcome
        .exits(1)
        .says(&["bad: ", "no route to it"])
        .require(outcome.messages().len() == 1, "one message");
    workdir
        .run(&format!("{RUN} -H old true"))
        .exits(1)
        .says(&["old: ", "rollcall 0.0"]);
    workdir
        .run(&format!("{RUN} -H slow --node-timeout 1 true"))
        .exits(1)
        .says(&["slow"]);
    workdir
        .run("rollcall run --launch-agent absent -H a true")
        .exits(1)
        .says(&["cannot run absent"]);
    workdir
        .run(&format!("{RUN} -H a absent"))
        .exits(127)
        .says(&["a: ", "\"absent\""]);
}

#[test]
fn a_failure_on_one_host_ends_the_others() {
    with_login("")
        .run(&format!(
            "{RUN} -H a -n 2 sleep 1000 : -H b -n 1 sh -c 'exit 9'"
        ))
        .exits(9)
        .says(&["rank 2 on b"]);
}

#[test]
fn ranks_elsewhere_end_with_the_launcher_however_it_ends() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let workdir = with_login("");
        // Rank 0 never reads, and endless input must not hold up the signal.
        let mut job = workdir.start(&format!("exec {RUN} -H a:2,b {WRAPPER} </dev/zero"));
        let processes = await_processes(&mut job, 3);
        job.signal(signal);
        job.wait().exits(128 + signal as i32);
        await_death(&processes);
        await_that("the agents have tidied up", || {
            workdir.file("tmp").read_dir().unwrap().count() == 0
        });
    }
}

#[test]
fn an_agent_that_is_killed_ends_the_job_by_name() {
    let workdir = with_login("");
    let outcome = workdir.run(&format!(
        "{RUN} -H a -n 1 sleep 1000 : -H doomed -n 1 sh -c 'kill -KILL $PPID; sleep 1000'"
    ));
    outcome.fails().says(&["doomed"]);
}
