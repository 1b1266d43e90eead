//! From what each host saw to causes and remedies. A cause is stated once, however many pairs it affects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use rollcall::Path;
use rollcall::support::commas;

use super::finding::{Finding, Level};
use super::report::{HostReport, Probe, Reach};

const OPEN_PORTS: &str = "open a range of TCP ports between the nodes and name it in ROLLCALL_PORTS, or choose \
                              another network with ROLLCALL_INTERFACES";
/// A longer wait than this is worth a finding.
const NOTICEABLE: Duration = Duration::from_secs(1);
const MAX_HOSTS_NAMED: usize = 8;

/// The numbers of the host that connected, and of the other.
type Pair = (usize, usize);

/// `preferred` is the path that the settings ask for. Failures of a better one are only warnings.
pub fn diagnose(reports: &[HostReport], preferred: Path) -> Vec<Finding> {
    let mut findings = other_machines(reports);
    findings.extend(late_starts(reports));
    for path in [Path::Tcp, Path::Ucx] {
        let level = if path <= preferred {
            Level::Failure
        } else {
            Level::Warning
        };
        findings.extend(connections(reports, path, level));
    }
    findings.extend(shared_addresses(reports));
    findings.extend(resets(reports));
    findings.extend(outages(reports));
    findings
}

/// What other hosts found wrong with themselves. The first host's findings are shown anyway.
fn other_machines(reports: &[HostReport]) -> Vec<Finding> {
    let mut alike = BTreeMap::new();
    for (host, report) in reports.iter().enumerate().skip(1) {
        for finding in &report.findings {
            let key = (&finding.subject, &finding.text);
            let (_, hosts) = alike.entry(key).or_insert((finding, Vec::new()));
            hosts.push(host);
        }
    }
    let merge = |(finding, hosts): (&Finding, Vec<usize>)| Finding {
        text: format!("on {}: {}", names(reports, hosts), finding.text),
        ..finding.clone()
    };
    alike.into_values().map(merge).collect()
}

/// The host that comes last waits least, so this needs no common clock.
fn late_starts(reports: &[HostReport]) -> Option<Finding> {
    let longest_wait = reports.iter().map(|report| report.waited).max()?;
    let lateness = |host: &usize| longest_wait - reports[*host].waited;
    let hosts: Vec<_> = (0..reports.len())
        .filter(|host| lateness(host) > NOTICEABLE)
        .collect();
    let seconds = hosts.iter().map(lateness).max()?.as_secs_f64();
    let hosts = names(reports, hosts);
    let text =
        format!("{hosts} started {seconds:.1} s late, and every job waits for its slowest node");
    let remedy = "look there for a stalled slurmd or sshd, a slow prolog or a slow file system";
    Some(Level::Warning.about("start", text).remedy(remedy))
}

/// Connections that fail alike.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Symptom {
    reach: Reach,
    /// Whether the other direction works.
    is_one_way: bool,
}

fn connections(reports: &[HostReport], path: Path, level: Level) -> Vec<Finding> {
    let subject = path.to_string();
    let mut failures = BTreeMap::new();
    let mut working = 0;
    for ((from, to), probe) in probes(reports) {
        match probe.reach(path) {
            None => {}
            Some((Reach::Ok, _)) => working += 1,
            Some((reach, reason)) => {
                let reverse = reports[to].probes.get(&from);
                let is_one_way = reverse.is_some_and(|reverse| reverse.works(path));
                let symptom = Symptom { reach, is_one_way };
                let (_, pairs) = failures.entry(symptom).or_insert((reason, Vec::new()));
                pairs.push((from, to));
            }
        }
    }
    if failures.is_empty() && working > 0 {
        return vec![Level::Ok.about(&subject, format!("all {working} connections work"))];
    }
    let mut findings = Vec::new();
    for (symptom, (reason, pairs)) in failures {
        let place = if symptom.is_one_way {
            let from = names(reports, pairs.iter().map(|(from, _)| *from));
            let to = names(reports, pairs.iter().map(|(_, to)| *to));
            format!("one way, to {to} from {from}")
        } else {
            between(reports, &pairs)
        };
        let cause = symptom.cause(path);
        let (effect, remedy) = symptom.effect_and_remedy(path);
        let text = format!("{cause} {place} ({reason}); {effect}");
        findings.push(level.about(&subject, text).remedy(remedy));
    }
    findings
}

impl Symptom {
    fn cause(&self, path: Path) -> &'static str {
        if path == Path::Ucx {
            return "UCX cannot connect";
        }
        match self.reach {
            Reach::Silent => "a firewall drops connections",
            Reach::Refused => "a firewall rejects connections",
            Reach::Unroutable => "a missing route, or a firewall, stops connections",
            Reach::Ok | Reach::Failed => "connections fail",
        }
    }

    fn effect_and_remedy(&self, path: Path) -> (&'static str, &'static str) {
        if path == Path::Ucx {
            let remedy = "name a device that joins these nodes in ROLLCALL_UCX_NET_DEVICES";
            ("rollcall uses TCP instead", remedy)
        } else if self.is_one_way {
            let effect = "rollcall connects the other way, but an MPI library may not";
            (effect, OPEN_PORTS)
        } else {
            let effect = "rollcall sends its own data through srun or rollcall run, but an MPI library cannot";
            (effect, OPEN_PORTS)
        }
    }
}

/// An address that several hosts have leads each of them to itself.
fn shared_addresses(reports: &[HostReport]) -> Vec<Finding> {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for (host, report) in reports.iter().enumerate() {
        for (name, address) in &report.interfaces {
            owners.entry((name, *address)).or_default().push(host);
        }
    }
    let mut findings = Vec::new();
    for ((name, address), hosts) in owners {
        // Where connecting to it works, the hosts are one machine.
        if hosts.len() < 2 || address.is_loopback() || was_reached(reports, address) {
            continue;
        }
        let hosts = names(reports, hosts);
        let text = format!(
            "{name} has the same address, {address}, on {hosts}; rollcall is not misled, but an MPI library may connect to it"
        );
        let remedy = format!(
            "set ROLLCALL_INTERFACES=^{name}, and keep MPI off it too (OMPI_MCA_btl_tcp_if_exclude, UCX_NET_DEVICES)"
        );
        findings.push(Level::Warning.about("addresses", text).remedy(remedy));
    }
    findings
}

fn was_reached(reports: &[HostReport], address: IpAddr) -> bool {
    probes(reports)
        .flat_map(|(_, probe)| &probe.tcp)
        .any(|(tried, attempt)| tried.ip() == address && attempt.is_ok())
}

fn resets(reports: &[HostReport]) -> Option<Finding> {
    let (mut pairs, mut reasons) = (Vec::new(), Vec::new());
    for (pair, probe) in probes(reports) {
        if let Some(reason) = &probe.reset {
            pairs.push(pair);
            reasons.push(reason);
        }
    }
    // The end that made the reset sees a less helpful error than the other.
    let reason = reasons
        .iter()
        .max_by_key(|reason| reason.contains("reset"))?;
    let place = between(reports, &pairs);
    let text = format!(
        "open connections were reset {place} ({reason}); rollcall reconnects, but an MPI library does not"
    );
    let remedy = "look for a firewall, NAT or full connection table that forgets connections";
    Some(Level::Failure.about("resets", text).remedy(remedy))
}

fn outages(reports: &[HostReport]) -> Option<Finding> {
    let (mut pairs, mut longest) = (Vec::new(), Duration::ZERO);
    for (pair, probe) in probes(reports) {
        if probe.silence > NOTICEABLE {
            pairs.push(pair);
            longest = longest.max(probe.silence);
        }
    }
    if pairs.is_empty() {
        return None;
    }
    let (seconds, place) = (longest.as_secs_f64(), between(reports, &pairs));
    let text = format!("nothing got through for {seconds:.1} s {place}");
    let remedy = "check the node's cable, switch port and load; ROLLCALL_TIMEOUT sets how long a job waits for it";
    Some(Level::Failure.about("outage", text).remedy(remedy))
}

fn probes(reports: &[HostReport]) -> impl Iterator<Item = (Pair, &Probe)> {
    reports.iter().enumerate().flat_map(|(from, report)| {
        let probes = report.probes.iter();
        probes.map(move |(to, probe)| ((from, *to), probe))
    })
}

fn names(reports: &[HostReport], hosts: impl IntoIterator<Item = usize>) -> String {
    let hosts: BTreeSet<_> = hosts.into_iter().collect();
    let named = hosts.iter().take(MAX_HOSTS_NAMED);
    let named = commas(named.map(|host| &reports[*host].host));
    if hosts.len() > MAX_HOSTS_NAMED {
        format!("{named} and {} more", hosts.len() - MAX_HOSTS_NAMED)
    } else {
        named
    }
}

/// `between n3 and n1,n2` if one host is in every pair, and otherwise `among n1,n2,n3`.
fn between(reports: &[HostReport], pairs: &[Pair]) -> String {
    let hosts: Vec<_> = pairs.iter().flat_map(|(from, to)| [*from, *to]).collect();
    let is_in_all = |host: &usize| pairs.iter().all(|(from, to)| from == host || to == host);
    // Such a host is one of the first pair.
    match hosts.iter().copied().take(2).find(is_in_all) {
        Some(common) => {
            let others = names(reports, hosts.into_iter().filter(|host| *host != common));
            format!("between {} and {others}", reports[common].host)
        }
        None => format!("among {}", names(reports, hosts)),
    }
}
