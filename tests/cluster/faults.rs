//! Faults that a job must survive, whichever path it prefers.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::busy::Busy;
use crate::launch::{NODES, across, command, new_cluster, shared, srun, wireup};
use crate::network::everyone;
use crate::support::{Cluster, Job, Outcome, Stack, await_that};

cases! {
    [
        connections_reset, connections_reset_in_mid_message, a_node_unreachable_for_a_while, a_firewall_that_drops,
        a_firewall_that_rejects, a_one_way_firewall, a_node_behind_nat, one_address_on_every_host, a_late_node,
        strangers_on_every_port, a_crowd_of_steps,
    ] for
    tcp = "ROLLCALL_TRANSPORT=tcp",
    // Over TCP, so that the faults reach it.
    ucx = "ROLLCALL_TRANSPORT=ucx ROLLCALL_UCX_TLS=tcp",
}

fn reset_repeatedly(cluster: &Cluster, mut busy: Busy) {
    // The links stall before the first reset, so that it surely loses a message in flight.
    cluster.filter(
        &["n3"],
        &format!("{} counter drop", cluster.between_nodes()),
    );
    await_that("a message is dropped", || cluster.has_filtered("n3"));
    assert!(cluster.reset_connections("n3", &NODES) > 0);
    cluster.unfilter(&["n3"]);
    for host in ["n1", "n2", "n4", "n3", "n1"] {
        busy.advances();
        cluster.reset_connections(host, &NODES);
    }
    busy.survives();
}

fn connections_reset(preference: &str) {
    let cluster = new_cluster();
    reset_repeatedly(&cluster, Busy::start(&cluster, preference));
}

#[test]
fn connections_reset_under_rollcall_run() {
    let cluster = Cluster::hosts(4);
    reset_repeatedly(
        &cluster,
        Busy::under(&cluster, &across(&cluster, "n1:2,n2:2,n3:2,n4:2")),
    );
}

fn connections_reset_in_mid_message(preference: &str) {
    let cluster = new_cluster();
    cluster.filter(
        &["n1"],
        &format!(
            "{} quota over 5 mbytes counter drop",
            cluster.between_nodes()
        ),
    );
    let mut job = cluster.start(&format!(
        "{preference} {} {}",
        srun(4, 2),
        command(Stack::PMIX, "pmix_large collect")
    ));
    job.await_that("a quarter of the value has arrived", |_| {
        cluster.has_filtered("n1")
    });
    assert!(cluster.reset_connections("n1", &NODES) > 0);
    cluster.unfilter(&["n1"]);
    job.wait().passes();
}

#[test]
fn a_gigabyte_through_resets_takes_little_more_memory_than_the_data() {
    // Four nodes each get three other nodes' values, and must hold those and their own.
    const VALUE: usize = 84_000_000;
    let cluster = new_cluster();
    let program = command(Stack::PMIX, &format!("pmix_wireup collect {VALUE} 1"));
    let measured = format!(
        "sh -c 'echo $PPID >daemon.$PMIX_RANK; {program} && grep VmHWM /proc/$PPID/status'"
    );
    cluster.filter(
        &["n3"],
        &format!("{} quota over 10 mbytes counter", cluster.between_nodes()),
    );
    let mut job = cluster.start(&format!(
        "ROLLCALL_COLLECT_BUDGET=1G {} {measured}",
        srun(4, 1)
    ));
    job.await_that("the values flow", |_| cluster.has_filtered("n3"));
    let mut resets = 0;
    for host in NODES {
        // The third node is a slow reader.
        cluster.on("n3", "kill -STOP $(<daemon.2)");
        resets += cluster.reset_connections(host, &NODES);
        cluster.on("n3", "sleep 0.3; kill -CONT $(<daemon.2)");
    }
    let outcome = job.wait();
    outcome.passes().require(resets > 0, "resets");
    let peaks = outcome
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let within = peaks.filter(|peak| {
        peak.trim().parse::<usize>().unwrap() * 1024 <= 4 * VALUE * 3 / 2 + (32 << 20)
    });
    outcome.require(
        within.count() == 4,
        "each node within 1.5 times the data and 32 MB",
    );
}

#[test]
fn the_hub_connection_resets() {
    let cluster = new_cluster();
    let mut busy = Busy::start(
        &cluster,
        "ROLLCALL_TRANSPORT=relay ROLLCALL_PORTS=40000-40099",
    );
    for host in NODES {
        let reset = cluster.on(
            host,
            "ss -KHtn state established 'dst head and dport >= :40000 and dport <= :40099'",
        );
        assert!(!reset.is_empty(), "{host} has no connection to the hub");
        busy.advances();
    }
    busy.survives().used_only("relay");
}

fn a_node_unreachable_for_a_while(preference: &str) {
    let cluster = new_cluster();
    let busy = Busy::start(&cluster, preference);
    cluster.disconnect("n3");
    await_that("a message is dropped", || cluster.has_filtered("n3"));
    std::thread::sleep(std::time::Duration::from_secs(3));
    cluster.reconnect();
    busy.survives();
}

fn behind_firewall(preference: &str, hosts: &[&str], rule: impl Fn(&Cluster) -> String) -> Outcome {
    let cluster = new_cluster();
    cluster.firewall(hosts, &rule(&cluster));
    // A probe proves that the wall stands, even if no node ever dials this way.
    cluster
        .start_on("n1", "timeout 0.2 bash -c ': </dev/tcp/n3/9'")
        .wait()
        .fails();
    assert!(cluster.has_filtered("n3"));
    Busy::start(&cluster, preference).survives()
}

fn a_firewall_that_drops(preference: &str) {
    behind_firewall(preference, &NODES, |cluster| {
        format!("{} counter drop", cluster.between_nodes())
    })
    .used_only("relay");
}

fn a_firewall_that_rejects(preference: &str) {
    behind_firewall(preference, &NODES, |cluster| {
        format!("{} counter reject", cluster.between_nodes())
    })
    .used_only("relay");
}

fn a_one_way_firewall(preference: &str) {
    let outcome = behind_firewall(preference, &["n3"], |_| "counter drop".into());
    outcome.require(outcome.links("relay") == 0, "n3 to dial back");
}

fn a_node_behind_nat(preference: &str) {
    let outcome = behind_firewall(preference, &["n3"], |cluster| {
        let translate =
            "chain out { type nat hook postrouting priority 100; oif eth0 snat to 10.77.9.9; }";
        cluster.on(
            "n3",
            &format!("ip address add 10.77.9.9/32 dev lo && nft 'table ip nat {{ {translate}; }}'"),
        );
        "counter reject".into()
    });
    outcome.require(outcome.links("relay") == 0, "n3 to dial out");
}

fn one_address_on_every_host(preference: &str) {
    let cluster = new_cluster();
    for host in everyone() {
        cluster.on(
            host,
            "ip link add docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0",
        );
    }
    let outcome = Busy::start(&cluster, preference).survives();
    outcome.require(outcome.links("relay") == 0, "direct links");
}

#[test]
fn names_that_resolve_to_loopback() {
    let cluster = new_cluster();
    for host in NODES {
        let own = format!("{{ echo 127.0.1.1 {host}; grep -vw {host} /etc/hosts; }} >/tmp/hosts");
        cluster.on(
            host,
            &format!("{own} && mount --bind /tmp/hosts /etc/hosts"),
        );
    }
    Busy::start(&cluster, "").survives().used_only("tcp");
}

fn a_late_node(preference: &str) {
    let cluster = new_cluster();
    // The last node, which forwards the launch to no other.
    let slurmd = std::fs::read_to_string(cluster.directory().join("slurmd-n4.pid")).unwrap();
    let slurmd = Pid::from_raw(slurmd.trim().parse().unwrap());
    kill(slurmd, Signal::SIGSTOP).unwrap();
    let announce = r#"sh -c 'echo started; exec "$@"' sh"#;
    let mut job = cluster.start(&format!(
        "{preference} {} {announce} {}",
        srun(4, 2),
        wireup()
    ));
    job.await_that("other ranks run", |outcome| {
        outcome.stdout.contains("started")
    });
    std::thread::sleep(std::time::Duration::from_secs(1));
    kill(slurmd, Signal::SIGCONT).unwrap();
    job.wait().passes().says_nothing();
}

/// Four probes for each port: one says nothing and one speaks HTTP, and of each one leaves and one stays.
fn probe(cluster: &Cluster, host: &str, process: Pid) -> Vec<Job> {
    let listeners = cluster.listeners(host, process);
    assert!(!listeners.is_empty());
    let probes = listeners.iter().map(|listener| {
        let address = if listener.ip().is_unspecified() { cluster.address(host) } else { listener.ip().to_string() };
        let line = format!(
            r#"trap '' PIPE; to=/dev/tcp/{address}/{}; get() {{ printf 'GET / HTTP/1.0\r\n\r\n' || echo hung up on >&2; }}
               : <>$to && get 1<>$to && exec 3<>$to 4<>$to && get >&3 && echo in && exec sleep 100"#,
            listener.port()
        );
        let mut probe = cluster.start_on(host, &line);
        probe.await_that("the probes are in", |outcome| !outcome.stdout.is_empty());
        probe
    });
    probes.collect()
}

fn strangers_on_every_port(preference: &str) {
    let cluster = new_cluster();
    let mut busy = Busy::held(&cluster, &format!("{preference} {}", srun(4, 2)));
    let _before_ranks_join = probe(&cluster, "n3", busy.daemon(5));
    busy.release();
    let _while_they_work = probe(&cluster, "n3", busy.daemon(5));
    busy.survives();
}

#[test]
fn strangers_at_the_hub() {
    let cluster = Cluster::hosts(4);
    let mut busy = Busy::held(&cluster, &across(&cluster, "n1:2,n2:2,n3:2,n4:2"));
    let _probes = probe(&cluster, "head", busy.job.pid());
    busy.release();
    busy.survives();
}

fn a_crowd_of_steps(preference: &str) {
    let gate = shared().file(&format!("gate {preference}"));
    let held = format!(
        r#"sh -c 'echo held; flock --shared "$0" true; exec "$@"' '{}'"#,
        gate.display()
    );
    let gate = std::fs::File::create(gate).unwrap();
    gate.lock().unwrap();
    let line = format!("{preference} {} {held} {}", srun(4, 2), wireup());
    // They are launched in turn and then all join at once. Launched at once, they corrupt the heap of
    // Slurm 22.05.8's slurmd now and then, with no plugin too.
    let mut jobs = Vec::new();
    for _ in 0..20 {
        let mut job = shared().start(&line);
        job.await_that("its ranks run", |outcome| {
            outcome.stdout.lines().count() == 8
        });
        jobs.push(job);
    }
    gate.unlock().unwrap();
    for job in jobs {
        job.wait().passes();
    }
}
