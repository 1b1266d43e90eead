//! `doctor`, `bench` and the generated files, as far as one machine goes.

use serde_json::Value;

use crate::support::Outcome;
use crate::{Workdir, run};

#[track_caller]
fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}\n{outcome}"))
}

/// Hides any Slurm of this machine, whose health is not the test's business.
const DOCTOR: &str = "env PATH=/nowhere $(command -v rollcall) doctor";

#[test]
fn doctor_shows_each_setting_with_its_origin() {
    let outcome = run(&format!("ROLLCALL_TIMEOUT=7 {DOCTOR} --json"));
    let settings = &json(outcome.exits(0))["settings"];
    let origin = |name: &str| {
        let setting = settings
            .as_array()
            .unwrap()
            .iter()
            .find(|setting| setting["name"] == name)
            .unwrap();
        format!("{} {}", setting["value"], setting["origin"]).replace('"', "")
    };
    assert_eq!(origin("ROLLCALL_TIMEOUT"), "7 ROLLCALL_TIMEOUT");
    assert_eq!(origin("ROLLCALL_UCX_TLS"), "tcp,self UCX_TLS");
    assert_eq!(origin("ROLLCALL_TRANSPORT"), "tcp default");
}

#[test]
fn doctor_fails_a_machine_on_which_jobs_would_not_start() {
    for (variables, subject) in [
        ("ROLLCALL_TRANSPORT=pigeon", "settings"),
        ("ROLLCALL_INTERFACES=absent0", "interfaces"),
        ("ROLLCALL_TMPDIR=/absent", "tmpdir"),
        (
            "ROLLCALL_TRANSPORT=ucx ROLLCALL_UCX_NET_DEVICES=absent0 ROLLCALL_UCX_TLS=tcp",
            "ucx",
        ),
    ] {
        let outcome = run(&format!("{variables} {DOCTOR}"));
        outcome.exits(1).require(
            outcome.stdout.contains(&format!("FAIL  {subject}"))
                && outcome.stdout.contains("remedy: "),
            subject,
        );
    }
}

#[test]
fn doctor_lets_a_warning_pass_unless_it_is_strict() {
    let outcome = run(&format!("ulimit -n 200; {DOCTOR}"));
    outcome
        .exits(0)
        .require(outcome.stdout.contains("WARN  open files"), "a warning");
    run(&format!("ulimit -n 200; {DOCTOR} --strict")).exits(1);
}

#[test]
fn doctor_tries_every_pair_of_nodes_both_ways() {
    let outcome = run(&format!(
        "rollcall run -n 6 --simulate-nodes 3 {DOCTOR} --json"
    ));
    let rows = serde_json::json!([{"node2": "ok", "node3": "ok"}, {"node1": "ok", "node3": "ok"}, {"node1": "ok", "node2": "ok"}]);
    assert_eq!(json(outcome.exits(0))["matrices"][0]["rows"], rows);
}

#[test]
fn bench_measures_each_path_between_two_nodes() {
    let outcome = run(
        "rollcall run -n 4 --simulate-nodes 2 rollcall bench --json --paths tcp,relay --sizes 8,100000 --time 0.01",
    );
    let figures = json(outcome.exits(0));
    for (index, path) in ["tcp", "relay"].into_iter().enumerate() {
        let figures = &figures[index];
        assert_eq!(
            (&figures["path"], &figures["between"]),
            (&path.into(), &serde_json::json!(["node1", "node2"]))
        );
        assert_eq!(figures["messages"][1]["bytes"], 100000);
        let measured = [
            &figures["messages"][0]["latency_us"],
            &figures["messages"][1]["bandwidth_mb_per_s"],
            &figures["fences"][2]["median_us"],
        ];
        assert!(
            measured.iter().all(|figure| figure.as_f64() > Some(0.0)),
            "{outcome}"
        );
    }
}

#[test]
fn bench_never_passes_a_fallback_off_as_the_path() {
    let outcome = run("rollcall run -n 2 --allow-ucx=no rollcall bench --paths ucx");
    outcome.exits(1).require(
        outcome.stdout.starts_with("ucx is not available"),
        "no figures",
    );
    run("rollcall bench").exits(2).says(&["two ranks"]);
}

#[test]
fn completions_and_man_pages_cover_the_flags() {
    run(
        "rollcall completions bash >script && bash -n script && grep -q -e --simulate-nodes script",
    )
    .exits(0);
    run(r"rollcall manual . && grep -qF 'simulate\-nodes' rollcall-run.1 && grep -q doctor rollcall.1").exits(0);
}

#[test]
fn every_man_page_has_examples_and_exit_statuses() {
    let workdir = Workdir::new();
    let pages = workdir.run("rollcall manual . && ls rollcall*");
    assert_eq!(pages.exits(0).stdout.lines().count(), 7);
    for name in pages.stdout.lines() {
        let page = std::fs::read_to_string(workdir.file(name)).unwrap();
        for heading in [".SH EXAMPLES", ".SH \"EXIT STATUS\""] {
            assert!(page.contains(heading), "{name} lacks {heading}");
        }
    }
}

#[test]
fn the_plugins_man_page_has_a_working_key_for_every_setting() {
    let keys = run(r"rollcall manual . && grep -oP '^\\fB\KRollcall\w+' rollcall-slurm.7");
    let named = |key| rollcall::Setting::named(key).map(|setting| setting.name);
    let documented: Vec<_> = keys.exits(0).stdout.lines().map(named).collect();
    let settings = rollcall::SETTINGS.iter().map(|setting| Some(setting.name));
    assert_eq!(documented, settings.collect::<Vec<_>>());
    run(r"rollcall manual . && grep -qxF '\fBRollcallAllowUCX\fR=\fIno\fR' rollcall-slurm.7")
        .exits(0);
}
