//! Builds the programs of `c-tests/` and `examples/` against the header and the shared library, and runs them.

#[path = "support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Job, Outcome};
use tempfile::TempDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-pedantic"];
const C_TESTS: [&str; 6] = ["arguments", "daemon", "launch", "peers", "spawn", "wakeups"];

fn run(command: &mut Command) -> Outcome {
    Job::start(command).wait()
}

/// Cargo builds it beside this test.
fn library() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("librollcall.so")
}

fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// A folder with the library under both its names, and the programs that a test builds.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for name in ["librollcall.so", "librollcall.so.0"] {
            std::os::unix::fs::symlink(library(), folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    fn build(&self, source: impl AsRef<Path>, libraries: &[&str]) -> PathBuf {
        let program = self.0.path().join(source.as_ref().file_stem().unwrap());
        let mut cc = Command::new("cc");
        cc.current_dir(ROOT)
            .args(["-std=c99", "-g", "-pthread", "-Iinclude"])
            .args(STRICT)
            .arg(source.as_ref());
        run(cc
            .arg("-o")
            .arg(&program)
            .arg("-L")
            .arg(self.0.path())
            .args(libraries))
        .exits(0);
        program
    }

    fn c_test(&self, name: &str) -> PathBuf {
        self.build(format!("c-tests/{name}.c"), &["-lrollcall"])
    }

    fn command(&self, program: impl AsRef<Path>, transport: &str) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("LD_LIBRARY_PATH", self.0.path());
        command.env("HOME", self.0.path()).envs([
            ("ROLLCALL_TRANSPORT", transport),
            ("ROLLCALL_INTERFACES", "lo"),
        ]);
        command.envs([("UCX_TLS", "tcp,self"), ("UCX_NET_DEVICES", "lo")]);
        command
    }

    fn launcher(&self, transport: &str) -> Command {
        self.command(self.build("examples/launcher.c", &["-ldl"]), transport)
    }
}

fn passes(name: &str, transport: &str) {
    let folder = Folder::new();
    run(&mut folder.command(folder.c_test(name), transport)).exits(0);
}

#[test]
fn wrong_arguments_give_errors() {
    passes("arguments", "tcp");
}

#[test]
fn peers_exchange_data() {
    passes("peers", "tcp");
    passes("peers", "relay");
}

#[test]
fn a_descriptor_misses_nothing_and_senders_wait_for_a_slow_receiver() {
    passes("wakeups", "tcp");
}

#[test]
fn a_launcher_runs_jobs() {
    passes("launch", "tcp");
}

#[test]
fn a_launcher_answers_spawns() {
    passes("spawn", "tcp");
}

#[test]
fn a_daemon_hosts_a_thousand_jobs_and_leaks_nothing() {
    passes("daemon", "tcp");
}

#[test]
fn the_example_launcher_runs_the_example_peer() {
    let folder = Folder::new();
    let peer = folder.build("examples/peer.c", &["-lrollcall"]);
    let outcome = run(folder.launcher("tcp").args(["--nodes", "2", "3"]).arg(peer));
    let line = "rank 2 of 3 read \"I am 0\", and heard \"hello\" from rank 1\n";
    outcome.exits(0).require(
        outcome.stdout.lines().count() == 3 && outcome.stdout.contains(line),
        line,
    );
}

#[test]
fn the_example_launcher_ends_with_the_first_failure() {
    let script = "[ $PMI_RANK = 1 ] && exit 3; exec sleep 600";
    run(Folder::new()
        .launcher("tcp")
        .args(["2", "sh", "-c", script]))
    .exits(3);
}

#[test]
fn a_hwloc_that_changes_the_environment_stays_loaded() {
    let folder = Folder::new();
    let mut cc = Command::new("cc");
    cc.current_dir(ROOT)
        .args(["-shared", "-fPIC", "c-tests/mock_hwloc.c", "-o"])
        .arg(folder.0.path().join("libhwloc.so.15"));
    run(&mut cc).exits(0);
    let mut doctor = folder.command(env!("CARGO_BIN_EXE_rollcall"), "tcp");
    // These keep the machine's own Slurm and its saved topology out of the test.
    doctor.envs([("PATH", "/nowhere"), ("HWLOC_COMPONENTS", "mock")]);
    let outcome = run(doctor.arg("doctor"));
    let has_scanned = outcome.exits(0).stdout.contains("hardware threads: 3");
    outcome.require(has_scanned, "the mock's topology");
}

#[test]
fn the_c_in_the_docs_runs() {
    let folder = Folder::new();
    for page in ["c-api", "embedding"] {
        let text = read(&format!("docs/{page}.md"));
        let blocks: Vec<_> = text
            .split("```c\n")
            .skip(1)
            .map(|block| block.split("```").next().unwrap())
            .collect();
        let source = folder.0.path().join(format!("{page}.c"));
        std::fs::write(&source, blocks.concat()).unwrap();
        run(&mut folder.command(folder.build(source, &["-lrollcall"]), "tcp")).exits(0);
    }
}

fn functions_in(text: &str) -> BTreeSet<String> {
    let before_parentheses = text
        .split('(')
        .map(|piece| piece.rsplit([' ', '*', '\n', '{']).next().unwrap());
    before_parentheses
        .filter(|word| word.starts_with("rollcall_") && !word.contains(')'))
        .map(String::from)
        .collect()
}

#[test]
fn the_library_exports_what_the_header_declares_and_the_tests_call() {
    let declared = functions_in(&read("include/rollcall.h"));
    let symbols = run(Command::new("nm")
        .args(["--dynamic", "--defined-only"])
        .arg(library()))
    .stdout;
    let exported: BTreeSet<_> = symbols
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap().to_owned())
        .collect();
    assert_eq!(exported, declared);
    let tests = C_TESTS
        .map(|name| read(&format!("c-tests/{name}.c")))
        .concat();
    assert_eq!(functions_in(&tests), declared);
    let page = read("docs/c-api.md");
    assert_eq!(
        declared.iter().find(|name| !page.contains(*name)),
        None,
        "the docs lack a function"
    );
}

#[test]
fn the_library_has_a_soname_and_needs_only_the_c_runtime() {
    let section = run(Command::new("readelf")
        .env("LC_ALL", "C")
        .arg("--dynamic")
        .arg(library()))
    .stdout;
    let names = |tag: &'static str| {
        section
            .lines()
            .filter(move |line| line.contains(tag))
            .map(|line| line.split(['[', ']']).nth(1).unwrap())
    };
    assert_eq!(names("(SONAME)").collect::<Vec<_>>(), ["librollcall.so.0"]);
    let runtime = [
        "libc.",
        "libm.",
        "libdl.",
        "libpthread.",
        "librt.",
        "libgcc_s.",
        "ld-",
    ];
    assert_eq!(
        names("(NEEDED)").find(|name| !runtime.iter().any(|start| name.starts_with(start))),
        None
    );
}

#[cfg(feature = "system-tests")]
mod system {
    use super::support::{MPI_ENVIRONMENT, Stack};
    use super::*;

    #[test]
    fn the_header_serves_cpp() {
        let folder = Folder::new();
        let (source, program) = (
            folder.0.path().join("main.cpp"),
            folder.0.path().join("main"),
        );
        std::fs::write(
            &source,
            "#include <rollcall.h>\nint main() { return !*rollcall_version(); }\n",
        )
        .unwrap();
        let mut compiler = Command::new("c++");
        compiler
            .current_dir(ROOT)
            .args(["-std=c++11", "-Iinclude"])
            .args(STRICT)
            .arg(source)
            .arg(library());
        run(compiler.arg("-o").arg(&program)).exits(0);
        run(&mut folder.command(program, "tcp")).exits(0);
    }

    #[test]
    fn the_c_tests_pass_over_ucx() {
        let folder = Folder::new();
        for name in C_TESTS {
            run(folder
                .command(folder.c_test(name), "ucx")
                .args((name == "daemon").then_some("300")))
            .exits(0);
        }
    }

    #[test]
    fn loading_ucx_leaves_the_host_as_it_was() {
        let folder = Folder::new();
        let program = folder.build("c-tests/guest.c", &["-lrollcall", "-ldl"]);
        let guest = || folder.command(&program, "ucx");
        run(&mut guest()).exits(0);
        run(guest().arg("confined")).exits(0);
        run(guest().env("UCX_HANDLE_ERRORS", "bt")).exits(0);

        let users = tempfile::tempdir().unwrap();
        let log = users.path().join("log");
        let settings = format!("UCX_MEM_EVENTS=y\nUCX_LOG_FILE={}\n", log.display());
        std::fs::write(users.path().join("ucx.conf"), settings).unwrap();
        run(guest().current_dir(users.path())).exits(0);
        assert!(!log.exists(), "UCX read the working directory's ucx.conf");
    }

    #[test]
    fn a_tmpdir_may_be_writable_through_a_supplementary_group_only() {
        let folder = Folder::new();
        let scratch = tempfile::tempdir_in("/tmp").unwrap();
        // The group exists only in a mount namespace of the test's own.
        let script = r#"
            { cat /etc/group; echo scratch:x:54321:nobody; } >"$HOME/group"
            mount --bind "$HOME/group" /etc/group
            chgrp 54321 "$2"
            chmod 770 "$2"
            exec "$1" "$(id -u nobody)" "$2""#;
        let mut command = folder.command("unshare", "tcp");
        command.args(["--mount", "sh", "-ec", script, "sh"]);
        run(command.arg(folder.c_test("groups")).arg(scratch.path())).exits(0);
    }

    fn clean_under_valgrind(transport: &str) {
        let folder = Folder::new();
        for name in C_TESTS {
            let mut valgrind = folder.command("valgrind", transport);
            valgrind.args([
                "--quiet",
                "--error-exitcode=99",
                "--leak-check=full",
                "--fair-sched=yes",
                "--vgdb=no",
            ]);
            run(valgrind
                .arg(folder.c_test(name))
                .args((name == "daemon").then_some("9")))
            .exits(0);
        }
    }

    #[test]
    fn the_c_tests_are_clean_under_valgrind_over_tcp() {
        clean_under_valgrind("tcp");
    }

    #[test]
    fn the_c_tests_are_clean_under_valgrind_over_ucx() {
        clean_under_valgrind("ucx");
    }

    fn launches(stack: Stack, program: &str, arguments: &[&str]) {
        let (folder, program) = (Folder::new(), stack.program(program));
        for transport in ["tcp", "ucx"] {
            let mut launcher = folder.launcher(transport);
            launcher.envs(MPI_ENVIRONMENT).envs([
                ("OMPI_MCA_btl_tcp_if_include", "lo"),
                ("ROLLCALL_REPORT", "1"),
            ]);
            run(launcher
                .args(["--nodes", "3", "6", &program])
                .args(arguments))
            .passes()
            .used_only(transport);
        }
    }

    fn launches_wireup(stack: Stack) {
        for mode in ["barrier", "collect", "direct"] {
            launches(stack, "pmix_wireup", &[mode, "256", "3"]);
        }
    }

    #[test]
    fn the_example_launcher_runs_open_mpi_and_libpmix() {
        launches(Stack::OPENMPI, "mpi_hello", &["6"]);
        launches_wireup(Stack::PMIX);
    }

    #[test]
    #[cfg(feature = "conda-clients")]
    fn the_example_launcher_runs_the_newer_clients() {
        launches(Stack::OPENMPI5, "mpi_hello", &["6"]);
        launches(Stack::MPICH5, "mpi_hello", &["6"]);
        launches_wireup(Stack::PMIX5);
        launches_wireup(Stack::PMIX6);
    }

    #[test]
    fn the_example_peer_runs_under_hydra() {
        let folder = Folder::new();
        let peer = folder.build("examples/peer.c", &["-lrollcall"]);
        let mut hydra = folder.command("mpiexec.hydra", "tcp");
        let outcome = run(hydra
            .args([
                "-launcher",
                "fork",
                "-iface",
                "lo",
                "-hosts",
                "localhost",
                "-n",
                "3",
            ])
            .arg(peer));
        outcome.exits(0).require(
            outcome.stdout.matches(" of 3 read ").count() == 3,
            "three ranks",
        );
    }
}
