//! From what each host saw to causes and remedies. A cause is stated once, however many pairs it touches.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use rollcall::Path;
use serde::Serialize;

use super::survey::{ALL_PAIRS, NO_ANSWER, Notes, Trial};
use super::{Finding, Level};

const OPEN_PORTS: &str = "open a range of TCP ports between the nodes and name it in ROLLCALL_PORTS, or choose \
                              another network with ROLLCALL_INTERFACES";
/// A longer wait than this is worth a finding.
const NOTICEABLE: Duration = Duration::from_secs(1);

/// The result of dialling, most telling first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Cell {
    Ok,
    Silent,
    Refused,
    Unroutable,
    Failed,
    Untried,
}

impl Cell {
    fn of(failure: Option<&str>) -> Self {
        match failure.map(str::to_ascii_lowercase) {
            None => Self::Ok,
            Some(reason) if reason.contains(NO_ANSWER) || reason.contains("timed out") => {
                Self::Silent
            }
            Some(reason) if reason.contains("refused") => Self::Refused,
            Some(reason) if reason.contains("unreachable") || reason.contains("no route") => {
                Self::Unroutable
            }
            Some(_) => Self::Failed,
        }
    }

    fn symbol(self) -> char {
        ['+', '?', 'R', 'U', 'X', '.'][self as usize]
    }
}

/// The most telling attempt on a path: one that worked, if any did.
fn best(trial: Option<&Trial>, path: Path) -> (Cell, &str) {
    let Some(trial) = trial else {
        return (Cell::Untried, "");
    };
    let attempts: Vec<_> = match path {
        Path::Ucx => trial.ucx.iter().collect(),
        _ if trial.tcp.is_empty() => {
            return (Cell::Failed, "it has no address and port to listen on");
        }
        _ => trial.tcp.iter().map(|(_, attempt)| attempt).collect(),
    };
    let failures = attempts
        .into_iter()
        .map(|attempt| attempt.as_ref().err().map(String::as_str));
    let judged = failures.map(|failure| (Cell::of(failure), failure.unwrap_or_default()));
    judged.min().unwrap_or((Cell::Untried, ""))
}

/// How each host fared when it dialled each other on one path.
#[derive(Serialize)]
pub struct Matrix {
    path: String,
    hosts: Vec<String>,
    /// A row for each host that dialled, with a result for each host that it tried.
    rows: Vec<BTreeMap<String, Cell>>,
}

pub fn matrices(notes: &[Notes]) -> Vec<Matrix> {
    let matrix = |path: Path| {
        let row = |from: &Notes| {
            let cells = from
                .trials
                .iter()
                .map(|(to, trial)| (notes[*to].host.clone(), best(Some(trial), path).0));
            cells.filter(|(_, cell)| *cell != Cell::Untried).collect()
        };
        let hosts = notes.iter().map(|notes| notes.host.clone()).collect();
        Matrix {
            path: path.to_string(),
            hosts,
            rows: notes.iter().map(row).collect(),
        }
    };
    [Path::Tcp, Path::Ucx]
        .into_iter()
        .map(matrix)
        .filter(|matrix| matrix.rows.iter().any(|row| !row.is_empty()))
        .collect()
}

impl fmt::Display for Matrix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.hosts.len() > ALL_PAIRS {
            return writeln!(
                formatter,
                "{}: too many hosts for a matrix; --json has every result",
                self.path
            );
        }
        writeln!(
            formatter,
            "{}, from row to column (+ works, ? no answer, R refused, U no route, X failed)",
            self.path
        )?;
        let width = self.hosts.iter().map(String::len).max().unwrap_or(0);
        let numbers: String = (1..=self.hosts.len())
            .map(|number| format!("{number:3}"))
            .collect();
        writeln!(formatter, "    {:width$}{numbers}", "")?;
        for (number, (host, row)) in (1..).zip(self.hosts.iter().zip(&self.rows)) {
            let cell = |to| format!("{:>3}", row.get(to).unwrap_or(&Cell::Untried).symbol());
            writeln!(
                formatter,
                "{number:3} {host:width$}{}",
                self.hosts.iter().map(cell).collect::<String>()
            )?;
        }
        Ok(())
    }
}

/// Pairs of hosts, as (who dialled or listened, the other).
type Pairs = BTreeSet<(usize, usize)>;

fn pairs(notes: &[Notes]) -> impl Iterator<Item = ((usize, usize), &Trial)> {
    notes.iter().enumerate().flat_map(|(from, notes)| {
        notes
            .trials
            .iter()
            .map(move |(to, trial)| ((from, *to), trial))
    })
}

fn names(notes: &[Notes], hosts: impl IntoIterator<Item = usize>) -> String {
    const MOST: usize = 8;
    let hosts: BTreeSet<_> = hosts.into_iter().collect();
    let listed =
        rollcall::util::text::commas(hosts.iter().take(MOST).map(|host| &notes[*host].host));
    if hosts.len() > MOST {
        format!("{listed} and {} more", hosts.len() - MOST)
    } else {
        listed
    }
}

/// `between n3 and n1,n2` if one host is in every pair.
fn between(notes: &[Notes], pairs: &Pairs) -> String {
    let hosts = || pairs.iter().flat_map(|(from, to)| [*from, *to]);
    match hosts()
        .take(2)
        .find(|host| pairs.iter().all(|(from, to)| from == host || to == host))
    {
        Some(common) => {
            format!(
                "between {} and {}",
                notes[common].host,
                names(notes, hosts().filter(|host| *host != common))
            )
        }
        None => format!("among {}", names(notes, hosts())),
    }
}

/// `preferred` is the path that the settings ask for. Failures of a better one are only warnings.
pub fn diagnose(notes: &[Notes], preferred: Path) -> Vec<Finding> {
    let mut findings = of_machines(notes);
    findings.extend(late(notes));
    for path in [Path::Tcp, Path::Ucx] {
        findings.extend(connections(
            notes,
            path,
            if path <= preferred {
                Level::Failure
            } else {
                Level::Warning
            },
        ));
    }
    findings.extend(shared_addresses(notes));
    findings.extend(breaks(notes));
    findings.extend(outages(notes));
    findings
}

/// What other hosts found wrong with themselves. The first host's findings are shown anyway.
fn of_machines(notes: &[Notes]) -> Vec<Finding> {
    let mut hosts = BTreeMap::<_, (&Finding, Vec<_>)>::new();
    for (host, notes) in notes.iter().enumerate().skip(1) {
        for finding in &notes.findings {
            hosts
                .entry((&finding.subject, &finding.text))
                .or_insert((finding, Vec::new()))
                .1
                .push(host);
        }
    }
    let merge = |(finding, hosts): (&Finding, Vec<_>)| Finding {
        text: format!("on {}: {}", names(notes, hosts), finding.text),
        ..finding.clone()
    };
    hosts.into_values().map(merge).collect()
}

/// The host that comes last waits least. That needs no common clock.
fn late(notes: &[Notes]) -> Option<Finding> {
    let longest = notes.iter().map(|notes| notes.waited).max()?;
    let lateness = |host: &usize| longest - notes[*host].waited;
    let hosts: Vec<_> = (0..notes.len())
        .filter(|host| lateness(host) > NOTICEABLE)
        .collect();
    let worst = hosts.iter().map(lateness).max()?;
    let text = format!(
        "{} started {:.1} s late, and every job waits for its slowest node",
        names(notes, hosts),
        worst.as_secs_f64()
    );
    Some(
        Level::Warning
            .about("start", text)
            .remedy("look there for a stalled slurmd or sshd, a slow prolog or a slow file system"),
    )
}

fn connections(notes: &[Notes], path: Path, level: Level) -> Vec<Finding> {
    let subject = path.to_string();
    let mut causes = BTreeMap::<_, (Pairs, &str)>::new();
    let mut working = 0;
    for ((from, to), trial) in pairs(notes) {
        let (cell, reason) = best(Some(trial), path);
        let one_way = best(notes[to].trials.get(&from), path).0 == Cell::Ok;
        match cell {
            Cell::Ok => working += 1,
            Cell::Untried => {}
            _ => {
                _ = causes
                    .entry((cell, one_way))
                    .or_insert((Pairs::new(), reason))
                    .0
                    .insert((from, to))
            }
        }
    }
    if causes.is_empty() && working > 0 {
        return vec![Level::Ok.about(&subject, format!("all {working} connections work"))];
    }
    let finding = |((cell, one_way), (pairs, reason)): ((Cell, bool), (Pairs, &str))| {
        let cause = match (path, cell) {
            (Path::Ucx, _) => "UCX cannot connect",
            (_, Cell::Silent) => "a firewall drops connections",
            (_, Cell::Refused) => "a firewall rejects connections",
            (_, Cell::Unroutable) => "a missing route, or a firewall, stops connections",
            _ => "connections fail",
        };
        let (from, to): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let place = match one_way {
            true => format!(
                "one way, to {} from {}",
                names(notes, to),
                names(notes, from)
            ),
            false => between(notes, &pairs),
        };
        let (meanwhile, remedy) = match (path, one_way) {
            (Path::Ucx, _) => (
                "links fall back to TCP",
                "name a device that joins these nodes in ROLLCALL_UCX_NET_DEVICES",
            ),
            (_, true) => (
                "rollcall dials the other way, but an MPI library may not",
                OPEN_PORTS,
            ),
            (_, false) => (
                "rollcall relays through its hub, but an MPI library cannot",
                OPEN_PORTS,
            ),
        };
        level
            .about(&subject, format!("{cause} {place} ({reason}); {meanwhile}"))
            .remedy(remedy)
    };
    causes.into_iter().map(finding).collect()
}

/// An address that several hosts have leads each of them to itself.
fn shared_addresses(notes: &[Notes]) -> Vec<Finding> {
    let works = |address| {
        pairs(notes)
            .flat_map(|(_, trial)| &trial.tcp)
            .any(|(tried, attempt)| tried.ip() == address && attempt.is_ok())
    };
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for (host, notes) in notes.iter().enumerate() {
        for interface in notes
            .interfaces
            .iter()
            .filter(|(_, address)| !address.is_loopback())
        {
            owners.entry(interface).or_default().push(host);
        }
    }
    let finding = |((name, address), hosts): (&(String, _), Vec<_>)| {
        let text = format!(
            "{name} has the same address, {address}, on {}; rollcall copes, but an MPI library may dial it",
            names(notes, hosts)
        );
        let remedy = format!(
            "set ROLLCALL_INTERFACES=^{name}, and keep MPI off it too (OMPI_MCA_btl_tcp_if_exclude, UCX_NET_DEVICES)"
        );
        Level::Warning.about("addresses", text).remedy(remedy)
    };
    // Where dialling it works, the hosts are one machine.
    owners
        .into_iter()
        .filter(|((_, address), hosts)| hosts.len() > 1 && !works(*address))
        .map(finding)
        .collect()
}

fn breaks(notes: &[Notes]) -> Option<Finding> {
    let broken: Vec<_> = pairs(notes)
        .filter_map(|(pair, trial)| Some((pair, trial.broke.as_ref()?)))
        .collect();
    let (_, reason) = broken
        .iter()
        .max_by_key(|(_, reason)| reason.contains("reset"))?;
    let place = between(notes, &broken.iter().map(|(pair, _)| *pair).collect());
    let text = format!(
        "open connections were reset {place} ({reason}); rollcall reconnects, but an MPI library does not"
    );
    Some(
        Level::Failure
            .about("resets", text)
            .remedy("look for a firewall, NAT or full connection table that forgets connections"),
    )
}

fn outages(notes: &[Notes]) -> Option<Finding> {
    let silent: Vec<_> = pairs(notes)
        .filter(|(_, trial)| trial.silence > NOTICEABLE)
        .collect();
    let longest = silent.iter().map(|(_, trial)| trial.silence).max()?;
    let place = between(notes, &silent.iter().map(|(pair, _)| *pair).collect());
    let text = format!(
        "nothing got through for {:.1} s {place}",
        longest.as_secs_f64()
    );
    Some(Level::Failure.about("outage", text).remedy(
        "check the node's cable, switch port and load; rollcall waits ROLLCALL_TIMEOUT for it",
    ))
}
