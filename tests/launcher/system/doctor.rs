//! `rollcall doctor` names each fault of a network or a site.

use crate::commands_of;
use crate::support::{Cluster, Outcome, await_that};

const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
const DOCTOR: &str = "srun --mpi=pmix_rollcall -N4 --ntasks-per-node=2 rollcall doctor";

fn filter(cluster: &Cluster, hosts: &[&str], rules: &str) {
    for host in hosts {
        cluster.on(host, &format!("nft 'table inet fault {{ chain in {{ type filter hook input priority 0; iif lo accept; {rules}; }}; }}'"));
    }
}

fn unfilter(cluster: &Cluster, hosts: &[&str]) {
    hosts
        .iter()
        .for_each(|host| _ = cluster.on(host, "nft delete table inet fault"));
}

/// One finding has all these parts, and a remedy unless all is well.
#[track_caller]
fn finds(outcome: &Outcome, parts: &[&str]) {
    let lines: Vec<_> = outcome.stdout.lines().chain([""]).collect();
    let mut found = lines
        .windows(2)
        .filter(|pair| parts.iter().all(|part| pair[0].contains(part)));
    let is_complete = found
        .next()
        .is_some_and(|pair| pair[0].starts_with("ok") || pair[1].contains("remedy: "));
    outcome.require(
        is_complete && found.next().is_none(),
        &format!("one finding with {parts:?}"),
    );
}

#[test]
fn firewalls_are_told_apart() {
    let cluster = Cluster::slurm(4, &[]);
    let head = cluster.address("head");
    let behind = |hosts: &[&str], rule: &str| {
        filter(
            &cluster,
            hosts,
            &format!("ct state established,related accept; tcp dport 6818 accept; {rule}"),
        );
        let outcome = cluster.run(DOCTOR);
        unfilter(&cluster, hosts);
        outcome
    };
    finds(
        behind(&NODES, &format!("ip saddr != {head} drop")).exits(1),
        &["FAIL  tcp", "firewall drops", "among n1,n2,n3,n4"],
    );
    finds(
        behind(&NODES, &format!("ip saddr != {head} reject")).exits(1),
        &["FAIL  tcp", "firewall rejects", "among n1,n2,n3,n4"],
    );
    let outcome = behind(&["n3"], "drop");
    finds(
        outcome.exits(1),
        &[
            "FAIL  tcp",
            "firewall drops",
            "one way, to n3 from n1,n2,n4",
        ],
    );
    outcome.require(
        outcome
            .stdout
            .contains("  2 n2  +  .  ?  +\n  3 n3  +  +  .  +\n"),
        "the matrix",
    );
}

#[test]
fn a_shared_address_a_loopback_name_and_a_late_node_are_warnings() {
    let cluster = Cluster::slurm(4, &[]);
    for host in NODES {
        cluster.on(
            host,
            "ip link add docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0",
        );
    }
    cluster.on(
        "n2",
        "sed 's/.* n2$/127.0.1.1 n2/' /etc/hosts >/tmp/hosts && mount --bind /tmp/hosts /etc/hosts",
    );
    let outcome =
        cluster.run("srun --mpi=pmix_rollcall -N4 sh -c '[ $SLURMD_NODENAME != n3 ] || sleep 4; exec rollcall doctor'");
    finds(outcome.exits(0), &["ok    tcp", "all 12 connections"]);
    finds(
        &outcome,
        &[
            "WARN",
            "docker0 has the same address, 172.17.0.1, on n1,n2,n3,n4",
        ],
    );
    finds(&outcome, &["WARN", "on n2", "loopback address 127.0.1.1"]);
    finds(&outcome, &["WARN", "n3", "late"]);
    let cured = cluster.run(&format!("ROLLCALL_INTERFACES=^docker0 {DOCTOR}"));
    cured
        .exits(0)
        .require(!cured.stdout.contains("same address"), "the remedy to work");
}

#[test]
fn watching_catches_resets_and_outages() {
    let cluster = Cluster::slurm(4, &[]);
    let (n3, n4) = (cluster.address("n3"), cluster.address("n4"));
    let watch = || {
        let job = cluster.start(&format!("{DOCTOR} --watch 7"));
        // Pulses between two nodes that have nothing else to say to each other.
        let busy =
            format!("ss -Hti state established dst {n4} | grep -qE 'data_segs_in:[0-9]{{2}}'");
        await_that("the links are busy", || {
            cluster.start_on("n3", &busy).wait().status == Some(0)
        });
        job
    };
    let job = watch();
    let others = ["n1", "n2", "n4"]
        .map(|host| format!("dst {}", cluster.address(host)))
        .join(" or ");
    cluster.on(
        "n3",
        &format!("ss --kill --tcp state established '( {others} ) and sport != :6818'"),
    );
    finds(
        job.wait().exits(1),
        &["FAIL  resets", "between n3 and n1,n2,n4"],
    );

    let job = watch();
    filter(&cluster, &["n3"], "drop");
    filter(
        &cluster,
        &["n1", "n2", "n4"],
        &format!("ip saddr {n3} drop"),
    );
    std::thread::sleep(std::time::Duration::from_secs(2));
    unfilter(&cluster, &NODES);
    finds(
        job.wait().exits(1),
        &["FAIL  outage", "between n3 and n1,n2,n4"],
    );
}

#[test]
fn the_site_its_plugin_and_both_paths_are_shown_as_the_manual_says() {
    let options = [
        "--mpi-conf",
        "RollcallAllowUCX=yes",
        "--slurm-conf",
        "SrunPortRange=60001-60400",
    ];
    let cluster = Cluster::slurm(4, &options);
    let outcome = cluster.run(&format!("{DOCTOR} --strict"));
    for parts in [
        ["ok    slurm", "slurm-wlm"],
        ["ok    plugin", "loads"],
        ["ok    tcp", "all 12"],
        ["ok    ucx", "all 12"],
    ] {
        finds(outcome.exits(0), &parts);
    }
    let origin = |name: &str| {
        outcome
            .stdout
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap_or_default()
    };
    outcome.require(
        origin("ROLLCALL_ALLOW_UCX=yes").ends_with("mpi.conf line 1"),
        "the line of mpi.conf",
    );
    outcome.require(
        origin("ROLLCALL_PORTS=60001-60400").ends_with("SrunPortRange"),
        "the ports",
    );
    for script in commands_of("doctor.md") {
        cluster.run(&script).exits(0);
    }

    let plugin = crate::support::plugin();
    cluster.on(
        "head",
        &format!("mount --bind /etc/hosts {}", plugin.display()),
    );
    finds(
        cluster.run("rollcall doctor").exits(1),
        &["FAIL  plugin", "does not load"],
    );
    cluster.on(
        "head",
        &format!(
            "mount -t tmpfs tmpfs {}",
            plugin.parent().unwrap().display()
        ),
    );
    finds(
        cluster.run("rollcall doctor").exits(0),
        &["WARN  plugin", "not in PluginDir"],
    );
    cluster.on("head", "kill $(cat ../slurmctld.pid)");
    await_that("doctor misses the controller", || {
        cluster
            .run("rollcall doctor")
            .stdout
            .contains("FAIL  slurm")
    });
}
