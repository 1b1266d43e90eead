//! Real connections between the hosts of a job. The first rank on each host, its leader, tries them
//! and reports to rank 0.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use anyhow::Result;
use rollcall::{Config, Path, Peer, PmiClient};
use serde::{Deserialize, Serialize};

use super::finding::{Finding, Level};
use super::report::{Attempt, HostReport, MAX_HOSTS_FOR_ALL_PAIRS, NO_ANSWER, Probe};
use super::tcp;
use crate::exchange::PmiCollectives;

/// No event announces a change of route, so it is read this often.
const ROUTE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// One rank's view of the survey.
pub struct Survey<'a> {
    pub config: &'a Config,
    /// How long a connection may take.
    pub wait: Duration,
    /// How long TCP connections are kept busy.
    pub watch: Duration,
}

/// The ranks that act for the hosts.
struct Leaders {
    /// In the order of their hosts' numbers.
    ranks: Vec<u32>,
    /// This host's number, if this rank leads it and there are others to try.
    own: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct UcxReadiness {
    /// UCX's addresses travel through rank 0, over TCP.
    reaches_rank_0: bool,
    has_ucx: bool,
}

impl Survey<'_> {
    /// Rank 0 gets the report of every host, and other ranks none. `findings` are this machine's.
    pub fn run(&self, launcher: PmiClient, findings: &[Finding]) -> Result<Vec<HostReport>> {
        let arrived = Instant::now();
        launcher.barrier()?;
        let waited = arrived.elapsed();
        let mut exchange = PmiCollectives::new(launcher)?;
        let placement = exchange.placement()?;
        let leaders = Leaders::new(&placement.hosts, exchange.rank);

        let interfaces = self.interfaces(placement.is_one_machine)?;
        let addresses: Vec<_> = interfaces.iter().map(|(_, address)| *address).collect();
        let mut probes = self.probe_tcp(&mut exchange, &leaders, &addresses)?;
        self.probe_ucx(&mut exchange, &leaders, &mut probes)?;

        let problems = findings.iter().filter(|finding| finding.level > Level::Ok);
        let report = HostReport {
            host: placement.hosts[exchange.rank as usize].clone(),
            waited,
            interfaces,
            findings: problems.cloned().collect(),
            probes,
        };
        let wanted = if exchange.rank == 0 {
            leaders.ranks
        } else {
            Vec::new()
        };
        let reports = exchange.gather(Some(&report), wanted)?;
        exchange.close()?;
        Ok(reports)
    }

    /// The addresses that a job would listen on.
    fn interfaces(&self, is_one_machine: bool) -> Result<Vec<(String, IpAddr)>> {
        let allowed = &self.config.settings().interfaces;
        if is_one_machine && allowed.is_any() {
            return Ok(vec![("lo".into(), Ipv4Addr::LOCALHOST.into())]);
        }
        let mut interfaces = rollcall::machine::interfaces()?;
        interfaces.retain(|(name, address)| allowed.allows(name, *address));
        if interfaces.iter().any(|(_, address)| !address.is_loopback()) {
            interfaces.retain(|(_, address)| !address.is_loopback());
        }
        Ok(interfaces)
    }

    fn probe_tcp(
        &self,
        exchange: &mut PmiCollectives,
        leaders: &Leaders,
        own_addresses: &[IpAddr],
    ) -> Result<BTreeMap<usize, Probe>> {
        let (mut server, mut hosts) = (None, Vec::new());
        if let Some(own) = leaders.own {
            let ports = self.config.settings().ports.clone();
            server = Some(tcp::ProbeTarget::start(own_addresses, ports)?);
            hosts = partners(own, leaders.ranks.len());
        }
        let ranks = hosts.iter().map(|host| leaders.ranks[*host]);
        let servers = exchange.gather(server.as_ref(), ranks)?;
        let client = tcp::Prober {
            own_addresses,
            wait: self.wait,
            watch: self.watch,
        };
        Ok(hosts.into_iter().zip(client.probe_all(&servers)).collect())
    }

    fn probe_ucx(
        &self,
        exchange: &mut PmiCollectives,
        leaders: &Leaders,
        probes: &mut BTreeMap<usize, Probe>,
    ) -> Result<()> {
        let to_rank_0 = probes.get(&0);
        let readiness = UcxReadiness {
            reaches_rank_0: to_rank_0.is_none_or(|probe| probe.works(Path::Tcp)),
            has_ucx: leaders.own.is_some() && rollcall::machine::ucx(self.config).is_ok(),
        };
        let is_worth_trying = exchange.agree(&readiness, |all| {
            all.iter().all(|rank| rank.reaches_rank_0) && all.iter().any(|rank| rank.has_ucx)
        })?;
        if !is_worth_trying {
            return Ok(());
        }
        let mut config = self.config.clone();
        config.set("transport", "ucx")?;
        let group = exchange.join_peers(&config, &leaders.ranks)?;
        exchange.barrier()?;
        if let Some(peer) = &group.peer {
            let began = Instant::now();
            for host in probes.keys() {
                peer.probe(*host as u32);
            }
            for (host, probe) in probes {
                probe.ucx = Some(self.await_ucx(peer, *host as u32, began));
            }
        }
        // Nobody may leave while others still try it, and the hub must outlast them all.
        exchange.barrier()?;
        if let Some(peer) = &group.peer {
            peer.leave()?;
        }
        exchange.barrier()
    }

    fn await_ucx(&self, peer: &Peer, host: u32, began: Instant) -> Attempt {
        loop {
            let is_time_up = began.elapsed() > self.wait;
            let attempts = peer.route(host).attempts;
            match attempts.into_iter().find(|(address, _)| address == "ucx") {
                Some((_, None)) => return Ok(()),
                Some((_, Some(reason))) if reason != NO_ANSWER || is_time_up => return Err(reason),
                None if is_time_up => return Err("UCX does not start on one of the two".into()),
                _ => std::thread::sleep(ROUTE_POLL_INTERVAL),
            }
        }
    }
}

impl Leaders {
    /// `hosts` has each rank's host.
    fn new(hosts: &[String], own_rank: u32) -> Self {
        let (mut seen, mut ranks) = (HashSet::new(), Vec::new());
        for (rank, host) in hosts.iter().enumerate() {
            if seen.insert(host) {
                ranks.push(rank as u32);
            }
        }
        let own = ranks.binary_search(&own_rank).ok();
        Self {
            own: own.filter(|_| ranks.len() > 1),
            ranks,
        }
    }
}

/// The hosts that one tries. In a large job they are the first, and those at the distances that a fence uses.
fn partners(own: usize, hosts: usize) -> Vec<usize> {
    let is_partner = |other: &usize| {
        let distance = own.abs_diff(*other);
        let is_step = distance.is_power_of_two() || (hosts - distance).is_power_of_two();
        distance > 0 && (hosts <= MAX_HOSTS_FOR_ALL_PAIRS || *other == 0 || is_step)
    };
    (0..hosts).filter(is_partner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_tries_few_pairs_and_each_both_ways() {
        assert_eq!(partners(1, 4), [0, 2, 3]);
        assert_eq!(partners(0, 1000).len(), 20);
        for own in 0..100 {
            for other in partners(own, 100) {
                assert!(other == 0 || partners(other, 100).contains(&own));
            }
        }
    }
}
