//! Every setting, declared once. Each is a variable, a flag of `rollcall run`, a key of Slurm's
//! `mpi.conf` and an option of the C ABI.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};

/// The declaration of a setting.
#[derive(Debug)]
pub struct Setting {
    /// In lower case, with underscores.
    pub name: &'static str,
    /// As a user would type it.
    pub default: &'static str,
    /// One or two sentences.
    pub help: &'static str,
    /// Under Slurm only `mpi.conf` may set it, because it decides what root does.
    pub site_only: bool,
    apply: fn(&mut Settings, &str) -> Result<()>,
}

macro_rules! settings {
    ($(#[doc = $help:literal] $name:ident: $type:ty = $default:literal, $parse:expr, $who:ident;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug)]
        pub struct Settings { $(#[doc = $help] pub $name: $type,)* }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $parse($default).expect("defaults are valid"),)* }
            }
        }

        /// All settings.
        pub const SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            default: $default,
            help: $help.trim_ascii(),
            site_only: $who,
            apply: |settings, text| $parse(text).map(|value| settings.$name = value),
        },)*];
    };
}

const ANYONE: bool = false;
const SITE: bool = true;

settings! {
    /// The path to prefer between nodes: `tcp`, `ucx` or `relay` (through the hub).
    transport: Path = "tcp", path, ANYONE;
    /// UCX transports for rollcall's own links. Defaults to `UCX_TLS`.
    ucx_tls: String = "", ucx_list, ANYONE;
    /// UCX devices for rollcall's own links. Defaults to `UCX_NET_DEVICES`.
    ucx_net_devices: String = "", ucx_list, ANYONE;
    /// Seconds that an unreachable node is waited for.
    timeout: Duration = "300", seconds, ANYONE;
    /// Interfaces or subnets to use, or with `^` to avoid: `ib0,10.1.0.0/16` or `^docker*`.
    interfaces: Interfaces = "", Interfaces::parse, ANYONE;
    /// The ports to listen on, such as `60001-63000`. Any, if empty.
    ports: Option<RangeInclusive<u16>> = "", ports, ANYONE;
    /// When a rank dies: `abort` the job, or `continue` and tell the survivors.
    on_failure: OnFailure = "abort", on_failure, ANYONE;
    /// Also ends the job when a rank that nobody waits for exits with an error. On in `rollcall run`.
    kill_on_bad_exit: bool = "no", switch, ANYONE;
    /// Seconds that start-up may stall before one message lists the missing ranks.
    stall_notice: Duration = "30", seconds, ANYONE;
    /// Prints where the time went, and which paths carried the data, at the end of the job.
    report: bool = "no", switch, ANYONE;
    /// Writes a timeline of the start-up to this file, for Perfetto.
    trace: Option<PathBuf> = "", file, ANYONE;
    /// What to log, such as `debug` or `rollcall::link=trace`.
    log: String = "", log_filter, ANYONE;
    /// The most data that a fence brings to every node. Beyond it, values are fetched on demand.
    collect_budget: usize = "64M", size, ANYONE;
    /// Up to this many ranks, every rank is told every other rank's host when it starts.
    layout_ranks: usize = "8192", size, ANYONE;
    /// Where the job's temporary directory is made. Defaults to `TMPDIR` or Slurm's `TmpFS`.
    tmpdir: Option<PathBuf> = "", file, ANYONE;
    /// The most keys and values that a job can make a node hold.
    memory_limit: usize = "2G", size, SITE;
    /// Whether UCX may be loaded. Inside slurmstepd the default is `no`.
    allow_ucx: bool = "yes", switch, SITE;
    /// Whether a hub, node or peer has a thread that works while the host is not waiting on it.
    thread: bool = "yes", switch, SITE;
}

impl Setting {
    /// Finds a setting by any spelling: `ROLLCALL_ON_FAILURE`, `on-failure` or `RollcallOnFailure`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let fold = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
        let name = fold(name);
        SETTINGS
            .iter()
            .find(|setting| fold(setting.name) == name.strip_prefix("rollcall").unwrap_or(&name))
    }

    /// Its environment variable.
    pub fn variable(&self) -> String {
        format!("ROLLCALL_{}", self.name.to_ascii_uppercase())
    }

    /// Sets it from text. An empty value means the default.
    pub fn apply(&self, settings: &mut Settings, value: &str) -> Result<()> {
        let value = value.trim_start_matches('\u{feff}').trim();
        (self.apply)(
            settings,
            if value.is_empty() {
                self.default
            } else {
                value
            },
        )
    }
}

/// A way for bytes to travel between two nodes, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Path {
    /// Through the hub.
    Relay,
    /// A TCP connection.
    Tcp,
    /// UCX active messages.
    Ucx,
}

impl std::fmt::Display for Path {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(["relay", "tcp", "ucx"][*self as usize])
    }
}

/// What becomes of a job when one of its ranks dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnFailure {
    /// It ends.
    Abort,
    /// The survivors are told, and go on.
    Continue,
}

/// A choice among a machine's addresses.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    wanted: Vec<Pattern>,
    avoided: Vec<Pattern>,
}

#[derive(Clone, Debug)]
enum Pattern {
    Name(String),
    Subnet(IpNet),
}

impl Interfaces {
    fn parse(text: &str) -> Result<Self> {
        let mut choice = Self::default();
        // As in Open MPI, a leading ^ covers the rest of the list.
        let mut avoiding = false;
        for item in text.split([',', ' ', '\t']).filter(|item| !item.is_empty()) {
            avoiding |= item.starts_with('^');
            let item = item.trim_start_matches('^');
            let pattern = match item
                .parse()
                .or_else(|_| item.parse::<IpAddr>().map(IpNet::from))
            {
                Ok(subnet) => Pattern::Subnet(subnet),
                Err(_) if item.contains('/') => {
                    return Err(invalid("expected a subnet such as 10.1.0.0/16"));
                }
                Err(_) => Pattern::Name(item.into()),
            };
            if avoiding {
                &mut choice.avoided
            } else {
                &mut choice.wanted
            }
            .push(pattern);
        }
        Ok(choice)
    }

    /// Whether every interface will do.
    pub fn is_any(&self) -> bool {
        self.wanted.is_empty() && self.avoided.is_empty()
    }

    /// Whether an address of the named interface may be used.
    pub fn allows(&self, name: &str, address: IpAddr) -> bool {
        let matches = |pattern: &Pattern| match pattern {
            Pattern::Subnet(subnet) => subnet.contains(&address),
            Pattern::Name(pattern) => match pattern.strip_suffix('*') {
                Some(prefix) => name
                    .to_ascii_lowercase()
                    .starts_with(&prefix.to_ascii_lowercase()),
                None => name.eq_ignore_ascii_case(pattern),
            },
        };
        (self.wanted.is_empty() || self.wanted.iter().any(matches))
            && !self.avoided.iter().any(matches)
    }
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let choice = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    choice.map(|(_, value)| *value).ok_or_else(|| {
        invalid(format!(
            "expected one of {}",
            choices
                .iter()
                .map(|(name, _)| *name)
                .collect::<Vec<_>>()
                .join(", ")
        ))
    })
}

fn path(text: &str) -> Result<Path> {
    one_of(
        text,
        &[
            ("tcp", Path::Tcp),
            ("ucx", Path::Ucx),
            ("relay", Path::Relay),
        ],
    )
}

fn on_failure(text: &str) -> Result<OnFailure> {
    one_of(
        text,
        &[
            ("abort", OnFailure::Abort),
            ("continue", OnFailure::Continue),
        ],
    )
}

/// Reads yes or no, in their usual spellings.
pub fn switch(text: &str) -> Result<bool> {
    let yes = ["yes", "true", "on", "1"].map(|word| (word, true));
    let no = ["no", "false", "off", "0"].map(|word| (word, false));
    one_of(text.trim(), &[yes, no].concat())
}

fn seconds(text: &str) -> Result<Duration> {
    let number = text.trim_end_matches(['s', 'S']).trim().parse::<f64>().ok();
    let number = number.filter(|number| (0.001..=1e9).contains(number));
    number
        .map(Duration::from_secs_f64)
        .ok_or_else(|| invalid("expected a positive number of seconds"))
}

fn size(text: &str) -> Result<usize> {
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit = unit
        .trim()
        .trim_end_matches(['b', 'B'])
        .trim_end_matches(['i', 'I']);
    let factor = one_of(
        unit,
        &[("", 1), ("k", 1 << 10), ("m", 1 << 20), ("g", 1 << 30)],
    )
    .ok();
    let size = digits
        .parse::<usize>()
        .ok()
        .zip(factor)
        .and_then(|(number, factor)| number.checked_mul(factor));
    size.ok_or_else(|| invalid("expected a whole number, perhaps with K, M or G"))
}

fn ports(text: &str) -> Result<Option<RangeInclusive<u16>>> {
    if text.is_empty() {
        return Ok(None);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    // Root must not take a privileged port on a user's word.
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1024..), Ok(last)) if first <= last => Ok(Some(first..=last)),
        _ => Err(invalid(
            "expected a range within 1024-65535, such as 60001-63000",
        )),
    }
}

fn ucx_list(text: &str) -> Result<String> {
    let list: String = text.split_whitespace().collect();
    match list
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-.:,^\\".contains(c))
    {
        true => Ok(list),
        false => Err(invalid("expected names separated by commas")),
    }
}

fn file(text: &str) -> Result<Option<PathBuf>> {
    Ok((!text.is_empty()).then(|| text.into()))
}

fn log_filter(text: &str) -> Result<String> {
    if !text.is_empty() {
        text.parse::<tracing_subscriber::filter::Targets>()
            .map_err(|error| invalid(error.to_string()))?;
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        Setting::named(name)
            .unwrap()
            .apply(&mut settings, value)
            .map(|()| settings)
    }

    #[test]
    fn names_and_values_are_read_as_people_type_them() {
        assert_eq!(
            with("ROLLCALL_TRANSPORT", " UCX\r\n").unwrap().transport,
            Path::Ucx
        );
        assert!(!with("RollcallAllowUCX", "\u{feff}No").unwrap().allow_ucx);
        assert_eq!(
            with("collect-budget", "2 MiB").unwrap().collect_budget,
            2 << 20
        );
        assert_eq!(
            with("ports", "5000 - 5001").unwrap().ports,
            Some(5000..=5001)
        );
        assert_eq!(
            with("timeout", "1.5s").unwrap().timeout,
            Duration::from_millis(1500)
        );
        assert_eq!(
            with("timeout", "").unwrap().timeout,
            Duration::from_secs(300)
        );
    }

    #[test]
    fn bad_values_are_refused() {
        for (name, value) in [
            ("timeout", "-1"),
            ("timeout", "NaN"),
            ("ports", "22"),
            ("ucx_tls", "../x"),
            ("interfaces", "10.0.0.0/99"),
            ("memory_limit", "99999999999999999G"),
        ] {
            assert!(with(name, value).is_err(), "{name}={value}");
        }
    }

    #[test]
    fn interfaces_are_chosen_by_name_or_subnet() {
        let allows = |choice, name, address: &str| {
            with("interfaces", choice)
                .unwrap()
                .interfaces
                .allows(name, address.parse().unwrap())
        };
        assert!(allows("ib0,10.1.0.0/16", "eth0", "10.1.2.3"));
        assert!(!allows("ib0,10.1.0.0/16", "eth0", "10.2.2.3"));
        assert!(!allows("^docker*,virbr0", "virbr0", "10.2.2.3"));
        assert!(allows("^docker*", "eth0", "10.2.2.3"));
    }
}
