//! The path, interfaces and ports that were asked for are the ones used.

use std::ops::RangeInclusive;

use crate::busy::Busy;
use crate::launch::{NODES, command, launchers, new_cluster, run, shared, simulated, srun, wireup};
use crate::network::everyone;
use crate::support::{Cluster, Stack};

cases! { [carries_pmix, carries_mpi] for tcp = "tcp", ucx = "ucx", relay = "relay" }

fn carries(path: &str, commands: impl IntoIterator<Item = String>) {
    for command in commands {
        for launcher in launchers(4, 2) {
            run(&format!(
                "ROLLCALL_TRANSPORT={path} ROLLCALL_REPORT=1 {launcher} {command}"
            ))
            .passes()
            .used_only(path);
        }
    }
}

fn carries_pmix(path: &str) {
    let newer = if cfg!(feature = "conda-clients") {
        &[Stack::PMIX5, Stack::PMIX6][..]
    } else {
        &[]
    };
    for &stack in [Stack::PMIX].iter().chain(newer) {
        let modes = ["barrier 0 10", "collect 256 5", "direct 256 5"];
        carries(
            path,
            modes.map(|mode| command(stack, &format!("pmix_wireup {mode}"))),
        );
    }
}

fn carries_mpi(path: &str) {
    let newer = cfg!(feature = "conda-clients").then_some(Stack::OPENMPI5);
    carries(
        path,
        [Stack::OPENMPI]
            .into_iter()
            .chain(newer)
            .map(|stack| command(stack, "mpi_hello 8")),
    );
}

#[test]
fn ucx_with_its_own_choice_of_transports() {
    let program = command(Stack::PMIX, "pmix_wireup collect 65536 5");
    run(&format!(
        "env -u UCX_TLS ROLLCALL_TRANSPORT=ucx ROLLCALL_REPORT=1 {} {program}",
        srun(4, 2)
    ))
    .passes()
    .used_only("ucx");
}

#[test]
fn the_stock_plugins_variables_choose_the_path() {
    for (variable, path) in [
        ("SLURM_PMIX_DIRECT_CONN=false", "relay"),
        ("SLURM_PMIX_DIRECT_CONN_UCX=true", "ucx"),
    ] {
        run(&format!(
            "{variable} ROLLCALL_REPORT=1 {} {}",
            srun(4, 2),
            wireup()
        ))
        .passes()
        .used_only(path);
    }
}

/// Runs a job on hosts that each have a second address, which alone may carry links.
fn only_second_addresses(address: impl Fn(usize) -> String, choices: &[&str]) {
    let cluster = new_cluster();
    for (index, host) in everyone().into_iter().enumerate() {
        let device = "ip link add ib0 link eth0 up type macvlan mode bridge";
        cluster.on(
            host,
            &format!("{device} && ip address add {} dev ib0", address(index + 1)),
        );
    }
    cluster.filter(
        &NODES,
        &format!(
            "ip daddr 10.77.0.0/16 {} counter drop",
            cluster.between_nodes()
        ),
    );
    for choice in choices {
        Busy::start(&cluster, &format!("ROLLCALL_INTERFACES='{choice}'"))
            .survives()
            .used_only("tcp");
    }
    assert!(
        !NODES.iter().any(|node| cluster.has_filtered(node)),
        "a node dialed an address that was not chosen"
    );
}

#[test]
fn interfaces_are_chosen_by_name_or_subnet() {
    only_second_addresses(
        |index| format!("10.88.0.{index}/24"),
        &["ib0", "10.88.0.0/24", "^eth*"],
    );
}

#[test]
fn links_work_over_ipv6() {
    only_second_addresses(|index| format!("fd77::{index}/64 nodad"), &["fd77::/64"]);
}

#[test]
fn a_dead_interface_is_passed_over() {
    let cluster = new_cluster();
    for (index, host) in everyone().into_iter().enumerate() {
        let device = "ip link add dead0 up type veth peer name dead1 && ip link set dead1 up";
        cluster.on(
            host,
            &format!(
                "{device} && ip address add 10.1.0.{}/24 dev dead0",
                index + 1
            ),
        );
    }
    Busy::start(&cluster, "").survives().used_only("tcp");
}

/// Runs a job behind a firewall that leaves only these ports open.
fn stays_within(cluster: &Cluster, variables: &str, ports: RangeInclusive<u16>) {
    cluster.firewall(
        &NODES,
        &format!(
            "tcp dport != {}-{} counter drop",
            ports.start(),
            ports.end()
        ),
    );
    let busy = Busy::start(cluster, variables);
    let mut public = cluster.listeners("n3", busy.daemon(5));
    public.retain(|listener| !listener.ip().is_loopback());
    assert!(
        !public.is_empty()
            && public
                .iter()
                .all(|listener| ports.contains(&listener.port())),
        "{public:?}"
    );
    busy.survives().used_only("tcp");
}

#[test]
fn rollcall_ports_is_obeyed() {
    stays_within(&new_cluster(), "ROLLCALL_PORTS=20000-20009", 20000..=20009);
}

#[test]
fn srun_port_range_is_obeyed() {
    let cluster = Cluster::slurm(4, &["--slurm-conf", "SrunPortRange=21000-21099"]);
    cluster.firewall(&["head"], "tcp dport != { 6817, 21000-21099 } drop");
    stays_within(&cluster, "", 21000..=21099);
}

#[test]
fn running_out_of_ports_is_explained() {
    let cluster = new_cluster();
    let holder = Busy::start(&cluster, "ROLLCALL_PORTS=20000");
    let outcome = cluster.run(&format!("ROLLCALL_PORTS=20000 {} {}", srun(4, 2), wireup()));
    outcome.fails().require(
        outcome.stderr.contains("20000") && outcome.stderr.contains("ROLLCALL_PORTS"),
        "a remedy",
    );
    holder.survives();
}

#[test]
fn running_out_of_descriptors_is_explained() {
    let outcome = shared().run(&format!("ulimit -n 48; {} {}", simulated(1, 64), wireup()));
    outcome.fails().require(
        outcome
            .messages()
            .iter()
            .any(|line| line.contains("ulimit -n")),
        "a remedy",
    );
}
