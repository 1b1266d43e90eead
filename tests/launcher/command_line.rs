//! Command lines as people type them.

use crate::{Workdir, run, sorted};

#[test]
fn every_spelling_of_the_rank_count_works() {
    for flags in [
        "-n 3",
        "--n 3",
        "-np 3",
        "--np 3",
        "--np=3",
        "-np=3",
        "-n3",
        "-c 3",
        "-n 1 -n 3",
        "-ppn 3",
        "-n 3 --",
    ] {
        assert_eq!(
            sorted(&run(&format!("rollcall run {flags} printenv PMI_RANK"))),
            ["0", "1", "2"],
            "{flags}"
        );
    }
}

#[test]
fn variables_are_set_in_open_mpis_and_hydras_ways() {
    let flags = "--allow-run-as-root -oversubscribe -bind-to NONE -map-by slot -x A=1=2 -x B -x UNSET -genv C -3 -genv D=4 \
                 --mca btl ^openib -mca pml ob1";
    let outcome = run(&format!(
        "B=b rollcall run -n 1 {flags} printenv A B C D OMPI_MCA_btl OMPI_MCA_pml"
    ));
    assert_eq!(outcome.exits(0).stdout, "1=2\nb\n-3\n4\n^openib\nob1\n");
}

#[test]
fn programs_have_their_own_flags_and_share_the_jobs() {
    let show = "sh -c 'echo $PMI_RANK $0 $OWN $ALL'";
    let outcome = run(&format!(
        "rollcall run -n 2 -env OWN a {show} -n : -x ALL=z -n 1 {show} --help"
    ));
    assert_eq!(sorted(&outcome), ["0 -n a z", "1 -n a z", "2 --help z"]);
}

#[test]
fn a_link_named_mpirun_or_mpiexec_runs_jobs() {
    for name in ["mpirun", "mpiexec"] {
        assert_eq!(
            sorted(&run(&format!(
                "ln -s $(command -v rollcall) {name}; ./{name} -np 2 echo hi"
            ))),
            ["hi", "hi"]
        );
    }
}

#[test]
fn mistakes_are_refused_by_name_before_anything_runs() {
    let workdir = Workdir::new();
    for (words, named) in [
        ("-frobnicate touch ran", "\"-frobnicate\""),
        (
            "-n 1 touch ran : --report-bindings true",
            "\"--report-bindings\"",
        ),
        ("-n 0 touch ran", "'0'"),
        ("-n 99999999999 touch ran", "'99999999999'"),
        ("-n 70000 touch ran", "no room for 70000 ranks"),
        ("-map-by seq touch ran", "ppr:N:node"),
        ("-map-by socket -bind-to core touch ran", "--map-by socket"),
        (
            "-map-by socket,pe=1 -bind-to core touch ran",
            "--map-by socket",
        ),
        ("--report=perhaps touch ran", "\"perhaps\""),
        ("-l --tag-output touch ran", "--tag-output"),
        ("--oversubscribe=2 touch ran", "--oversubscribe"),
        ("-bind-to board touch ran", "'board'"),
        ("--transport pigeon touch ran", "--transport"),
        ("--timeout soon touch ran", "'soon'"),
        ("-H 'a;b' touch ran", "not a host name"),
        ("-H a --simulate-nodes 2 touch ran", "--simulate-nodes"),
        ("-f absent touch ran", "\"absent\""),
        ("-x =1 touch ran", "needs a name"),
        ("touch ran :", "no program"),
        ("-n", "\"-n\" needs a value"),
        ("", "no program"),
    ] {
        let outcome = workdir.run(&format!("rollcall run {words}"));
        outcome.exits(2).says(&[named]);
        outcome.require(outcome.stderr.lines().count() == 1, "one line");
        assert!(!workdir.file("ran").exists(), "{words}");
    }
}

#[test]
fn every_subcommands_errors_are_one_line_that_starts_with_our_name() {
    for (words, named) in [
        ("frobnicate", "'frobnicate'"),
        ("doctor --frobnicate", "'--frobnicate'"),
        ("bench --time soon", "'soon'"),
        ("completions", "<SHELL>"),
        ("manual absent", "absent/rollcall.1"),
    ] {
        let outcome = run(&format!("rollcall {words}"));
        outcome.exits(2).says(&[named]);
        outcome.require(outcome.stderr.lines().count() == 1, "one line");
    }
}

#[test]
fn a_switch_takes_its_value_from_the_next_word() {
    let switches = rollcall::SETTINGS
        .iter()
        .filter(|setting| matches!(setting.default, "yes" | "no"));
    for setting in switches {
        let flag = setting.name.replace('_', "-");
        let show = format!("printenv {}", setting.variable());
        for (words, value) in [
            (format!("-n 1 --{flag} no"), "no\n"),
            (format!("-{flag} OFF -n 1"), "OFF\n"),
            (format!("-n 1 --{flag} false --"), "false\n"),
            (format!("-n 1 --{flag}"), "yes\n"),
        ] {
            let outcome = run(&format!("rollcall run {words} {show}"));
            assert_eq!(outcome.exits(0).stdout, value, "{words}");
        }
    }
    // With nothing after it, the word is the program.
    run("rollcall run -n 1 --kill-on-bad-exit false").exits(1);
}

#[test]
fn every_setting_is_a_flag() {
    let help = run("rollcall run -help");
    for setting in rollcall::SETTINGS {
        help.exits(0)
            .require(help.stdout.contains(&setting.variable()), setting.name);
        let flag = if setting.name == "timeout" {
            "node-timeout"
        } else {
            &setting.name.replace('_', "-")
        };
        run(&format!(
            "rollcall run --dry-run --{flag}={} true",
            setting.default
        ))
        .exits(0);
    }
    let outcome = run("rollcall run -n 2 --simulate-nodes 2 --report true");
    outcome
        .exits(0)
        .require(outcome.stderr.contains("links: "), "a report");
}
