//! Four hosts, each with a real sshd.

use crate::support::{self, Cluster, Stack, await_that};
use crate::{build_app, commands_of, mpi_stacks, sorted};

/// Hosts on which plain `ssh n1` works, with keys of their own. They see none of this machine's ssh settings.
fn cluster() -> Cluster {
    let cluster = Cluster::hosts(4);
    let setup = r#"set -e; mkdir ssh; cd ssh
        ssh-keygen -q -t ed25519 -N '' -f host; ssh-keygen -q -t ed25519 -N '' -f user
        echo "* $(cat host.pub)" >known
        printf '%s\n' "IdentityFile $PWD/user" "UserKnownHostsFile $PWD/known" 'KexAlgorithms curve25519-sha256' >ssh_config
        printf '%s\n' "HostKey $PWD/host" "AuthorizedKeysFile $PWD/user.pub" 'StrictModes no' 'UsePAM no' 'PidFile none' \
            'PasswordAuthentication no' 'KbdInteractiveAuthentication no' 'SetEnv HOME=/tmp' >sshd_config
        mount --bind . /etc/ssh
        [ ! -d ~root/.ssh ] || mount -t tmpfs tmpfs ~root/.ssh"#;
    cluster.on("head", setup);
    for host in ["n1", "n2", "n3", "n4"] {
        cluster.on(
            host,
            "mkdir /run/sshd && /usr/sbin/sshd -f $PWD/ssh/sshd_config",
        );
    }
    await_that("every sshd listens", || {
        cluster
            .run("set -e; for n in 1 2 3 4; do : </dev/tcp/n$n/22; done")
            .status
            == Some(0)
    });
    cluster
}

#[test]
fn open_mpi_and_mpich_run_across_four_hosts() {
    let cluster = cluster();
    std::fs::write(
        cluster.file("hosts"),
        "n1 slots=2\r\nn2:2\r\nn[3-4] slots=2\r\n",
    )
    .unwrap();
    for stack in mpi_stacks() {
        cluster
            .run(&format!(
                "rollcall run -hostfile hosts {} 8",
                stack.program("mpi_shared")
            ))
            .passes()
            .says_nothing();
        cluster
            .run(&format!(
                "rollcall run -hostfile hosts -n 3 {} 3",
                stack.program("mpi_spawn")
            ))
            .passes();
    }
    // Debian's MPICH hangs now and then over UCX's TCP, under any launcher.
    cluster
        .run(&format!(
            "env -u UCX_TLS rollcall run -hostfile hosts {} 8",
            Stack::MPICH.program("mpi_hello")
        ))
        .passes();
    assert_eq!(
        sorted(&cluster.run("rollcall run -H n2,head,n1:2 -l hostname")),
        ["[0] n2", "[1] head", "[2] n1", "[3] n1"]
    );
}

#[test]
fn odd_text_arrives_unchanged_and_the_secret_is_in_no_process_listing() {
    let cluster = cluster();
    let script = r#"set -e
        export ODD=$'a b\n\'"$(touch ran) `x` \\ * ; \xff'
        mkdir "$ODD"; cd "$ODD"; cp "$(command -v rollcall)" .
        show=(sh -c 'printf "%s|" "$@" "$ODD" "$(pwd)"' - "$ODD" '')
        cmp <("${show[@]}") <(./rollcall run -H n1 "${show[@]}")"#;
    cluster.run(script).exits(0);
    let listing = cluster.on("head", "rollcall run -H n1 sh -c 'cat /proc/$PPID/cmdline /proc/$PPID/environ /proc/$$/environ; ps -C ssh,sshd -ww -o args'");
    assert!(
        listing.contains("--agent") && !listing.contains("rollcall1/"),
        "{listing}"
    );
}

#[test]
fn a_host_that_cannot_be_used_is_named_with_the_reason_that_ssh_gave() {
    let cluster = cluster();
    let fails = |hosts: &str, parts: &[&str]| {
        _ = cluster
            .run(&format!("rollcall run -H {hosts} sleep 1000"))
            .exits(1)
            .says(parts)
    };
    cluster.on("n2", "nft 'table inet wall { chain in { type filter hook input priority 0; tcp dport 22 reject with tcp reset; }; }'");
    fails("n1,n2", &["n2: ", "Connection refused"]);
    fails(
        "n1,nowhere.invalid",
        &["nowhere.invalid: ", "Could not resolve"],
    );
    fails("n1,nobody-here@n3", &["n3: ", "Permission denied"]);
    let folder = support::rollcall().trim_end_matches("/rollcall");
    cluster.on(
        "n4",
        &format!("mount -t tmpfs tmpfs {folder}; mount -t tmpfs tmpfs /usr/local/bin"),
    );
    fails("n1,n4", &["n4: ", "rollcall: not found"]);
}

#[test]
fn a_host_that_cannot_connect_back_is_named_and_its_agent_goes_with_the_job() {
    let cluster = cluster();
    let rule = format!("ip saddr {} ct state new drop", cluster.address("n2"));
    cluster.on(
        "head",
        &format!(
            "nft 'table inet wall {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
        ),
    );
    let mut job = cluster.start("exec rollcall run --stall-notice 5 -H n2 true");
    job.await_that("it says why it waits", |outcome| {
        outcome.stderr.contains("still waiting for n2")
    });
    let agents = cluster.on(
        "n2",
        "ss --no-header --tcp --processes state syn-sent | grep -oP 'pid=\\K[0-9]+' | sort -u",
    );
    job.signal(nix::sys::signal::Signal::SIGTERM);
    job.wait()
        .exits(143)
        .says(&["n2", "not connected back", "firewall"]);
    assert_eq!(
        cluster
            .run(&format!(
                "ps -o stat= -p {} | grep -v Z",
                agents.parse::<u32>().unwrap()
            ))
            .stdout,
        ""
    );
}

#[test]
fn ranks_go_when_the_launcher_is_killed() {
    let cluster = cluster();
    let mut job =
        cluster.start("exec rollcall run -H n1:2,n2 sh -c 'sleep 1000 & echo $$ $! $PPID; wait'");
    job.await_that("the ranks run", |outcome| {
        outcome.stdout.lines().count() == 3
    });
    job.signal(nix::sys::signal::Signal::SIGKILL);
    let processes = job
        .wait()
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(",");
    await_that("ranks and agents are gone", || {
        cluster
            .run(&format!("ps -o stat= -p {processes} | grep -v Z"))
            .stdout
            .is_empty()
    });
    assert_eq!(cluster.on("n1", "find /tmp -mindepth 1"), "");
}

#[test]
fn the_manual_is_right() {
    let cluster = cluster();
    build_app(&cluster);
    let mut scripts = commands_of("launcher.md");
    scripts.retain(|script| !script.contains("sbatch"));
    for script in scripts {
        cluster.run(&script).exits(0);
    }
}
