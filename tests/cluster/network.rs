//! Faults in a test cluster's network, and what its hosts listen on.

use std::net::SocketAddr;

use nix::unistd::Pid;

use crate::launch::NODES;
use crate::support::Cluster;

const SLURMD_PORT: u16 = 6818;

impl Cluster {
    /// Applies nftables rules to what the hosts receive from others.
    pub fn filter(&self, hosts: &[&str], rules: &str) {
        let chain =
            format!("chain input {{ type filter hook input priority 0; iif lo accept; {rules}; }}");
        for host in hosts {
            self.on(host, &format!("nft 'table inet faults {{ {chain}; }}'"));
        }
    }

    pub fn unfilter(&self, hosts: &[&str]) {
        for host in hosts {
            self.on(host, "nft delete table inet faults");
        }
    }

    /// Whether a rule with a counter has matched on the host.
    pub fn has_filtered(&self, host: &str) -> bool {
        self.on(host, "nft list table inet faults")
            .split("packets ")
            .skip(1)
            .any(|count| !count.starts_with('0'))
    }

    /// Matches what other nodes send, apart from Slurm's own traffic.
    pub fn between_nodes(&self) -> String {
        format!(
            "ip saddr != {} tcp sport != {SLURMD_PORT} tcp dport != {SLURMD_PORT}",
            self.address("head")
        )
    }

    /// A firewall: applies a rule to connections that are opened to the hosts, unless they are to slurmd.
    pub fn firewall(&self, hosts: &[&str], rule: &str) {
        self.filter(
            hosts,
            &format!("ct direction reply accept; tcp dport {SLURMD_PORT} accept; {rule}"),
        );
    }

    /// Drops all that the host sends or is sent, until `reconnect`.
    pub fn disconnect(&self, host: &str) {
        let address = self.address(host);
        self.filter(
            &everyone(),
            &format!("ip daddr {address} counter drop; ip saddr {address} drop"),
        );
    }

    pub fn reconnect(&self) {
        self.unfilter(&everyone());
    }

    /// Resets the host's connections with the given hosts, apart from slurmd's, and counts them.
    pub fn reset_connections(&self, host: &str, others: &[&str]) -> usize {
        let others = others
            .iter()
            .filter(|other| **other != host)
            .map(|other| format!("dst {}", self.address(other)));
        let others = others.collect::<Vec<_>>().join(" or ");
        let links = format!("( {others} ) and sport != :{SLURMD_PORT} and dport != :{SLURMD_PORT}");
        self.on(
            host,
            &format!("ss --kill --tcp --numeric --no-header state established '{links}'"),
        )
        .lines()
        .count()
    }

    /// Where a process on the host listens.
    pub fn listeners(&self, host: &str, process: Pid) -> Vec<SocketAddr> {
        let sockets = self.on(
            host,
            "ss --listening --tcp --numeric --no-header --processes",
        );
        let owned = sockets
            .lines()
            .filter(|line| line.contains(&format!("pid={process},")));
        let addresses = owned.map(|line| line.split_whitespace().nth(3).unwrap());
        addresses
            .map(|address| {
                address
                    .replace('*', "[::]")
                    .replace("%eth0", "")
                    .parse()
                    .unwrap()
            })
            .collect()
    }
}

pub fn everyone() -> Vec<&'static str> {
    [&["head"], &NODES[..]].concat()
}
