//! Real connections between the hosts of a job. The first rank on each host tries them, and tells rank 0.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Result;
use rollcall::{Config, Peer};
use serde::{Deserialize, Serialize};

use super::{Finding, Level, Options, tcp};
use crate::exchange::Exchange;

/// Up to this many hosts, each tries every other.
pub const ALL_PAIRS: usize = 32;
/// What the library says of an attempt that has neither worked nor failed.
pub const NO_ANSWER: &str = "no answer";

/// What one host saw.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    pub host: String,
    /// How long it waited for the last host to arrive.
    pub waited: Duration,
    /// The addresses that it offers, with their interfaces.
    pub interfaces: Vec<(String, IpAddr)>,
    pub findings: Vec<Finding>,
    /// By the number of the other host.
    pub trials: BTreeMap<usize, Trial>,
}

/// Whether a connection worked, or why not.
pub type Attempt = Result<(), String>;

/// How one host fared with another.
#[derive(Default, Serialize, Deserialize)]
pub struct Trial {
    pub tcp: Vec<(SocketAddr, Attempt)>,
    pub ucx: Option<Attempt>,
    /// The longest that an open connection took to answer.
    pub silence: Duration,
    /// Why an open connection broke, if one did.
    pub broke: Option<String>,
}

/// Rank 0 gets the notes of every host, and other ranks none.
pub fn survey(
    mut exchange: Exchange,
    config: &Config,
    findings: &[Finding],
    options: &Options,
) -> Result<Vec<Notes>> {
    let arrived = Instant::now();
    exchange.barrier()?;
    let waited = arrived.elapsed();
    let hosts = exchange.hosts()?;
    let mut seen = HashSet::new();
    let speakers: Vec<u32> = (0..exchange.size)
        .filter(|rank| seen.insert(&hosts[*rank as usize]))
        .collect();
    let own = speakers
        .binary_search(&exchange.rank)
        .ok()
        .filter(|_| speakers.len() > 1);
    let partners = own.map_or(Vec::new(), |own| partners(own, speakers.len()));

    let interfaces = offered(config)?;
    let addresses: Vec<_> = interfaces.iter().map(|(_, address)| *address).collect();
    let card = own
        .map(|_| tcp::listen(&addresses, config.settings().ports.clone()))
        .transpose()?;
    let cards = exchange.swap(card.as_ref(), partners.iter().map(|host| speakers[*host]))?;
    let mut trials: BTreeMap<_, _> = partners
        .into_iter()
        .zip(tcp::try_all(&cards, &addresses, options))
        .collect();

    // UCX's addresses travel through a hub, which every host must be able to reach.
    let reaches_hub = trials
        .get(&0)
        .is_none_or(|trial| trial.tcp.iter().any(|(_, attempt)| attempt.is_ok()));
    let has_ucx = own.is_some() && rollcall::machine::ucx(config).is_ok();
    let worth_trying = |all: Vec<(bool, bool)>| {
        Ok(all.iter().all(|(reaches, _)| *reaches) && all.iter().any(|(_, has)| *has))
    };
    if exchange.decide(&(reaches_hub, has_ucx), worth_trying)? {
        let mut config = config.clone();
        config.set("transport", "ucx")?;
        let circle = exchange.form_circle(&config, &speakers, &hosts)?;
        exchange.barrier()?;
        circle
            .peer
            .iter()
            .for_each(|peer| try_ucx(peer, &mut trials, options.wait));
        exchange.barrier()?;
        circle.peer.iter().try_for_each(Peer::leave)?;
        exchange.barrier()?;
    }

    let findings = findings
        .iter()
        .filter(|finding| finding.level > Level::Ok)
        .cloned()
        .collect();
    let notes = Notes {
        host: hosts[exchange.rank as usize].clone(),
        waited,
        interfaces,
        findings,
        trials,
    };
    let wanted = if exchange.rank == 0 {
        speakers
    } else {
        Vec::new()
    };
    let notes = exchange.swap(Some(&notes), wanted)?;
    exchange.close().map(|()| notes)
}

/// The addresses that the settings allow. Loopback is one only if there is no other.
fn offered(config: &Config) -> Result<Vec<(String, IpAddr)>> {
    let mut interfaces = rollcall::machine::interfaces()?;
    let is_link_local = |address: &IpAddr| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    interfaces.retain(|(name, address)| {
        config.settings().interfaces.allows(name, *address) && !is_link_local(address)
    });
    let has_network = interfaces.iter().any(|(_, address)| !address.is_loopback());
    interfaces.retain(|(_, address)| address.is_loopback() != has_network);
    Ok(interfaces)
}

/// The hosts that one tries. In a large job they are the first, and those at the distances that a fence uses.
fn partners(own: usize, hosts: usize) -> Vec<usize> {
    let is_partner = |other: &usize| {
        let distance = own.abs_diff(*other);
        let is_step = distance.is_power_of_two() || (hosts - distance).is_power_of_two();
        distance > 0 && (hosts <= ALL_PAIRS || *other == 0 || is_step)
    };
    (0..hosts).filter(is_partner).collect()
}

fn try_ucx(peer: &Peer, trials: &mut BTreeMap<usize, Trial>, wait: Duration) {
    let began = Instant::now();
    trials.keys().for_each(|host| peer.probe(*host as u32));
    for (host, trial) in trials {
        trial.ucx = Some(loop {
            let attempt = peer
                .route(*host as u32)
                .attempts
                .into_iter()
                .find(|(what, _)| what == "ucx");
            match attempt.map(|(_, failure)| failure) {
                Some(None) => break Ok(()),
                Some(Some(reason)) if reason != NO_ANSWER || began.elapsed() > wait => {
                    break Err(reason);
                }
                None if began.elapsed() > wait => {
                    break Err("UCX does not start on one of the two".into());
                }
                // Nothing announces a change of route.
                _ => std::thread::sleep(Duration::from_millis(5)),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_tries_few_pairs_and_each_both_ways() {
        assert_eq!(partners(1, 4), [0, 2, 3]);
        assert_eq!(partners(0, 1000).len(), 20);
        let is_mutual = |own, other| other == 0 || partners(other, 100).contains(&own);
        assert!((0..100).all(|own| {
            partners(own, 100)
                .into_iter()
                .all(|other| is_mutual(own, other))
        }));
    }
}
