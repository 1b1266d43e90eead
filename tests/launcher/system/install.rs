//! Each way of installing, by the manual's own commands, from a copy of the tree on a host whose changes are thrown away.

use std::path::Path;
use std::process::Command;

use crate::commands_of;
use crate::support::{self, Cluster, Stack, stage};

const TREE: &str = env!("CARGO_MANIFEST_DIR");
/// Dependencies stay built between runs. Cargo would take our own crate for unchanged too, wherever it came from.
const CLEAN: &str = "rm -rf target/release/.fingerprint/rollcall-pmix-* target/package";

struct Site {
    cluster: Cluster,
}

impl Site {
    /// `rollcall` is on no host's `PATH` until it is installed.
    fn new(cluster: Cluster) -> Self {
        support::plugin();
        // From outside, since the hosts cannot see a checkout in /tmp.
        let copy = r#"mkdir source built; cp "$2"/{rollcall,librollcall.so,libmpi_pmix_rollcall.so} built
            tar -C "$1" --exclude=./target --exclude=./.git --exclude=./fuzz -c . | tar -x --no-same-owner -C source"#;
        let built = Path::new(env!("CARGO_BIN_EXE_rollcall")).parent().unwrap();
        let mut command = Command::new("bash");
        command
            .args(["-ec", copy, "copy", TREE])
            .arg(built)
            .current_dir(cluster.file(""));
        support::Job::start(&mut command).wait().exits(0);
        // The hosts share one writable layer, as nodes share an image.
        let overlay = "for top in usr etc var/lib/dpkg; do
            mkdir -p /run/layers/$top/{upper,work}
            mount -t overlay overlay -o lowerdir=/$top,upperdir=/run/layers/$top/upper,workdir=/run/layers/$top/work /$top
        done";
        let hosts = cluster.directory().join("hosts");
        cluster.on("head", &format!("set -e; {overlay}; cp {} /etc/hosts; mount -t tmpfs tmpfs /var/log; rm -f /usr/{{,local/}}bin/rollcall", hosts.display()));
        Self { cluster }
    }

    /// Runs a script in the copy. `make` takes the binaries under test, and builds no others.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let built = self.cluster.file("built");
        let prelude = format!(
            "set -e; cd source; export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin; sudo() {{ \"$@\"; }}
             make() {{ command make --silent --old-file=build BUILT='{}' \"$@\"; }}",
            built.display()
        );
        self.cluster.on("head", &format!("{prelude}\n{script}"))
    }

    #[track_caller]
    fn runs_an_mpi_job(&self, rollcall: &str) {
        let hello = Stack::OPENMPI.program("mpi_hello");
        assert_eq!(
            self.run(&format!(
                "cd /; {rollcall} run -n 4 --simulate-nodes 2 {hello} 4"
            )),
            "ok hello"
        );
    }
}

/// The blocks of the manual, of which each test below runs its share.
fn manual() -> [String; 9] {
    commands_of("install.md")
        .try_into()
        .expect("a test for each block")
}

#[test]
fn the_debian_package_puts_the_plugin_where_slurm_finds_it() {
    let [install, remove, ..] = manual();
    let site = Site::new(Cluster::with_options(1, &[]));
    site.run(&install);
    site.runs_an_mpi_job("/usr/bin/rollcall");
    assert!(
        site.run("rollcall doctor")
            .contains("slurm-wlm/mpi_pmix_rollcall.so loads")
    );
    assert!(
        site.run("dpkg-query --show --showformat '${Depends}' rollcall")
            .contains("libc6")
    );
    site.run("cc examples/peer.c -o peer $(pkg-config --cflags --libs rollcall); rollcall run -n 2 ./peer");
    site.run(&remove);
    assert_eq!(
        site.run("find /run/layers/usr/upper ! -type d ! -type c"),
        ""
    );
}

#[test]
fn make_install_serves_users_and_c_programs_and_uninstall_removes_it_all() {
    let [_, _, install, build_peer, uninstall, stage, unstage, ..] = manual();
    let site = Site::new(Cluster::hosts(1));
    site.run(&install);
    site.runs_an_mpi_job("/usr/local/bin/rollcall");
    site.run(&build_peer);
    assert!(
        site.run("ldd peer")
            .contains("librollcall.so.0 => /usr/local/lib/librollcall.so.0")
    );
    let launch = format!(
        "cc examples/launcher.c -o launcher $(pkg-config --cflags rollcall) -ldl; ./launcher 2 {} 2",
        Stack::OPENMPI.program("mpi_hello")
    );
    assert_eq!(site.run(&launch), "ok hello");
    site.run(&stage);
    site.run(&uninstall);
    assert_eq!(
        site.run("find /run/layers/usr/upper ! -type d ! -type c"),
        ""
    );
    let staged = site.run(
        "cd staged/opt/rollcall; find . ! -type d -perm -444; head -n 1 lib/pkgconfig/rollcall.pc",
    );
    for part in [
        "/slurm/mpi_pmix_rollcall.so",
        "/man1/rollcall-run.1",
        "/man7/rollcall-slurm.7",
        "/completions/rollcall",
        "/_rollcall",
        "/rollcall.fish",
        "prefix=/opt/rollcall",
    ] {
        assert!(
            staged.lines().any(|line| line.ends_with(part)),
            "{part} in {staged}"
        );
    }
    site.run(&unstage);
    assert_eq!(site.run("find staged ! -type d"), "");
    site.run("make install PREFIX='/tmp/a b'; eval \"cc examples/peer.c -o peer $(PKG_CONFIG_PATH='/tmp/a b/lib/pkgconfig' pkg-config --cflags --libs rollcall)\"");
}

#[test]
fn cargo_installs_a_working_command_from_git_and_from_the_package() {
    let [.., from_git, from_package] = manual();
    let site = Site::new(Cluster::hosts(1));
    site.run(
        "git init --quiet; git add .; git -c user.name=test -c user.email=test@localhost commit --quiet --message=tree",
    );
    // Cargo's home keeps the user's downloads and settings, but gets no clone of this repository.
    let users = std::env::var("CARGO_HOME")
        .unwrap_or_else(|_| format!("{}/.cargo", std::env::var("HOME").unwrap()));
    let (home, source) = (stage().join("cargo"), site.cluster.file("source"));
    let prelude = format!(
        "mkdir -p \"$CARGO_HOME\"; rm -rf \"$CARGO_HOME/git\"; ln -sf '{users}'/{{registry,config.toml}} \"$CARGO_HOME\""
    );
    for (script, root) in [(from_git, "from-git"), (from_package, "from-package")] {
        // Outside the namespaces, where the registry is, and unoptimised, which takes a fraction of the time.
        let mut command = Command::new("bash");
        command
            .args(["-c", &format!("{prelude}\n{CLEAN}\n{script}")])
            .current_dir(&source)
            .env("URL", format!("file://{}", source.display()));
        command
            .env("CARGO_HOME", &home)
            .env("CARGO_INSTALL_ROOT", site.cluster.file(root));
        command
            .env_remove("CARGO_TARGET_DIR")
            .env("CARGO_BUILD_TARGET_DIR", "target");
        command.envs(
            [("OPT_LEVEL", "0"), ("LTO", "off"), ("CODEGEN_UNITS", "16")]
                .map(|(name, value)| (format!("CARGO_PROFILE_RELEASE_{name}"), value)),
        );
        if !source.join("target").exists() {
            std::fs::create_dir_all(stage().join("target")).unwrap();
            std::os::unix::fs::symlink(stage().join("target"), source.join("target")).unwrap();
        }
        let output = command.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && log.contains("Compiling rollcall-pmix"),
            "{script}\n{log}"
        );
        site.runs_an_mpi_job(&format!(
            "{}/bin/rollcall",
            site.cluster.file(root).display()
        ));
    }
}
