//! What each host saw when it tried the others. Rank 0 draws its findings from these reports.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rollcall::Path;
use serde::{Deserialize, Serialize};

use super::finding::Finding;

/// Up to this many hosts, each tries every other.
pub const MAX_HOSTS_FOR_ALL_PAIRS: usize = 32;
/// What the library says of an attempt that has neither worked nor failed.
pub const NO_ANSWER: &str = "no answer";

#[derive(Serialize, Deserialize)]
pub struct HostReport {
    pub host: String,
    /// How long it waited for the last host to arrive.
    pub waited: Duration,
    /// The addresses that it offers, with their interfaces.
    pub interfaces: Vec<(String, IpAddr)>,
    /// What it found wrong with itself.
    pub findings: Vec<Finding>,
    /// By the number of the other host.
    pub probes: BTreeMap<usize, Probe>,
}

/// Whether a connection worked, or why not.
pub type Attempt = Result<(), String>;

/// How one host fared with another.
#[derive(Default, Serialize, Deserialize)]
pub struct Probe {
    pub tcp: Vec<(SocketAddr, Attempt)>,
    pub ucx: Option<Attempt>,
    /// The longest that an open connection took to answer.
    pub silence: Duration,
    /// Why an open connection broke, if one did.
    pub reset: Option<String>,
}

/// The result of connecting. Of several addresses' results, the earliest here says the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    Ok,
    Silent,
    Refused,
    Unroutable,
    Failed,
}

impl Probe {
    /// The result on a path, with its reason. `None` if the path was not tried.
    pub fn reach(&self, path: Path) -> Option<(Reach, &str)> {
        if path == Path::Ucx {
            return self.ucx.as_ref().map(classify);
        }
        let best = self.tcp.iter().map(|(_, attempt)| classify(attempt)).min();
        best.or(Some((
            Reach::Failed,
            "it has no address and port to listen on",
        )))
    }

    pub fn works(&self, path: Path) -> bool {
        matches!(self.reach(path), Some((Reach::Ok, _)))
    }
}

fn classify(attempt: &Attempt) -> (Reach, &str) {
    let Err(reason) = attempt else {
        return (Reach::Ok, "");
    };
    let words = reason.to_ascii_lowercase();
    let reach = if words.contains(NO_ANSWER) || words.contains("timed out") {
        Reach::Silent
    } else if words.contains("refused") {
        Reach::Refused
    } else if words.contains("unreachable") || words.contains("no route") {
        Reach::Unroutable
    } else {
        Reach::Failed
    };
    (reach, reason)
}
