//! The table of which host can connect to which.

use std::collections::BTreeMap;
use std::fmt;

use rollcall::Path;
use serde::Serialize;

use super::report::{HostReport, MAX_HOSTS_FOR_ALL_PAIRS, Reach};

/// The results on one path.
#[derive(Serialize)]
pub struct Matrix {
    path: String,
    hosts: Vec<String>,
    /// A row for each host that connected, with a result for each host that it tried.
    rows: Vec<BTreeMap<String, Reach>>,
}

impl Matrix {
    /// `None` if the path was not tried.
    pub fn new(reports: &[HostReport], path: Path) -> Option<Self> {
        let mut rows = Vec::new();
        for report in reports {
            let mut row = BTreeMap::new();
            for (to, probe) in &report.probes {
                if let Some((reach, _)) = probe.reach(path) {
                    row.insert(reports[*to].host.clone(), reach);
                }
            }
            rows.push(row);
        }
        if rows.iter().all(BTreeMap::is_empty) {
            return None;
        }
        Some(Self {
            path: path.to_string(),
            hosts: reports.iter().map(|report| report.host.clone()).collect(),
            rows,
        })
    }
}

fn symbol(reach: Option<&Reach>) -> char {
    match reach {
        Some(Reach::Ok) => '+',
        Some(Reach::Silent) => '?',
        Some(Reach::Refused) => 'R',
        Some(Reach::Unroutable) => 'U',
        Some(Reach::Failed) => 'X',
        None => '.',
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LEGEND: &str = "+ works, ? no answer, R refused, U no route, X failed";
        let path = &self.path;
        if self.hosts.len() > MAX_HOSTS_FOR_ALL_PAIRS {
            return writeln!(
                out,
                "{path}: too many nodes for a table; --json has every result"
            );
        }
        writeln!(out, "{path}, from row to column ({LEGEND})")?;
        let width = self.hosts.iter().map(String::len).max().unwrap_or(0);
        write!(out, "    {:width$}", "")?;
        for number in 1..=self.hosts.len() {
            write!(out, "{number:3}")?;
        }
        writeln!(out)?;
        for (index, (host, row)) in self.hosts.iter().zip(&self.rows).enumerate() {
            write!(out, "{:3} {host:width$}", index + 1)?;
            for to in &self.hosts {
                write!(out, "{:>3}", symbol(row.get(to)))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
