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
    /// How nodes send each other the ranks' addresses: `tcp`, `ucx`, or `relay` through the launcher.
    transport: Path = "tcp", path, ANYONE;
    /// The UCX transports that rollcall itself uses. Defaults to `UCX_TLS`.
    ucx_tls: String = "", ucx_list, ANYONE;
    /// The UCX devices that rollcall itself uses. Defaults to `UCX_NET_DEVICES`.
    ucx_net_devices: String = "", ucx_list, ANYONE;
    /// How many seconds to wait for a node that is out of reach, or for a crashed rank's wrapper script.
    timeout: Duration = "300", positive_seconds, ANYONE;
    /// The interfaces or subnets to use, or with `^` to avoid: `ib0,10.1.0.0/16` or `^docker*`.
    interfaces: Interfaces = "", Interfaces::parse, ANYONE;
    /// The ports to listen on, such as `60001-63000`. Any port, if empty.
    ports: Option<RangeInclusive<u16>> = "", ports, ANYONE;
    /// What happens when a rank dies: `abort` the job, or `continue` and tell the other ranks.
    on_failure: OnFailure = "abort", on_failure, ANYONE;
    /// Whether any rank that exits with an error ends the job, even if none waits for it. `yes` in `rollcall run`.
    kill_on_bad_exit: bool = "no", switch, ANYONE;
    /// Seconds before a stalled start-up or call is reported. A fence after start-up is reported after ten times as long.
    stall_notice: Duration = "30", positive_seconds, ANYONE;
    /// Whether to print, at the end of the job, where its start-up time went and how the nodes were connected.
    report: bool = "no", switch, ANYONE;
    /// A file to write a timeline of the start-up to, which Perfetto can show.
    trace: Option<PathBuf> = "", file, ANYONE;
    /// What to log, such as `debug` or `rollcall::link=trace`.
    log: String = "", log_filter, ANYONE;
    /// The most data that a fence copies to every node. Beyond it, a value is fetched when a rank reads it.
    collect_budget: usize = "64M", size, ANYONE;
    /// Which keys a rank may be sent before it asks: those that its library is `known` to write once, `all` if no key is ever overwritten, or `no`.
    read_ahead: ReadAhead = "known", read_ahead, ANYONE;
    /// Up to this many ranks, every rank is told every other rank's host when it starts.
    layout_ranks: usize = "65536", size, ANYONE;
    /// Where the job's temporary directory is made. Defaults to `TMPDIR` or Slurm's `TmpFS`.
    tmpdir: Option<PathBuf> = "", file, ANYONE;
    /// How MPICH and other PMI-1 or PMI-2 libraries connect: `fd` sets `PMI_FD` and `PMI_SIZE`, and `port` sets `PMI_PORT`. `port` under srun.
    pmi: PmiChannel = "fd", pmi_channel, ANYONE;
    /// The most memory that a job's keys and values may take on a node, and in the launcher.
    memory_limit: usize = "2G", size, SITE;
    /// Whether rollcall may load UCX. `no` under srun, unless the site allows it.
    allow_ucx: bool = "yes", switch, SITE;
    /// For programs that link the library: whether it starts a thread, so that it works between their calls. The plugin and `rollcall run` ignore it.
    thread: bool = "yes", switch, SITE;
}

/// The settings that the hub applies for the whole job.
pub const JOB_WIDE: [&str; 7] = [
    "timeout",
    "on_failure",
    "kill_on_bad_exit",
    "stall_notice",
    "report",
    "trace",
    "memory_limit",
];

impl Settings {
    /// When a wait is reported that is no part of start-up, and may well be the program's intent.
    pub(crate) fn long_wait_notice(&self) -> Duration {
        self.stall_notice * 10
    }
}

impl Setting {
    /// Finds a setting by any spelling: `ROLLCALL_ON_FAILURE`, `on-failure` or `RollcallOnFailure`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let fold = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
        let name = fold(name);
        let name = name.strip_prefix("rollcall").unwrap_or(&name);
        SETTINGS.iter().find(|setting| fold(setting.name) == name)
    }

    /// Its environment variable.
    pub fn variable(&self) -> String {
        format!("ROLLCALL_{}", self.name.to_ascii_uppercase())
    }

    /// Sets it from text. An empty value means the default.
    pub fn apply(&self, settings: &mut Settings, value: &str) -> Result<()> {
        let value = value.trim_start_matches('\u{feff}').trim();
        if value.is_empty() {
            return (self.apply)(settings, self.default);
        }
        (self.apply)(settings, value)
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
        formatter.pad(match self {
            Self::Relay => "relay",
            Self::Tcp => "tcp",
            Self::Ucx => "ucx",
        })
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

/// Which keys a PMIx client may be sent before it asks for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadAhead {
    /// None.
    No,
    /// Those that their library is known never to overwrite.
    Known,
    /// Any. The user promises that the job overwrites no key, or refreshes what it reads.
    All,
}

/// How a rank's PMI-1 or PMI-2 library reaches its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PmiChannel {
    /// Through a descriptor that it inherits.
    Descriptor,
    /// Through a loopback port.
    Port,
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
                choice.avoided.push(pattern);
            } else {
                choice.wanted.push(pattern);
            }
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
    for (name, value) in choices {
        if name.eq_ignore_ascii_case(text) {
            return Ok(*value);
        }
    }
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    Err(invalid(format!("expected one of {}", names.join(", "))))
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

fn read_ahead(text: &str) -> Result<ReadAhead> {
    let choices = [
        ("known", ReadAhead::Known),
        ("all", ReadAhead::All),
        ("no", ReadAhead::No),
    ];
    one_of(text, &choices)
}

fn pmi_channel(text: &str) -> Result<PmiChannel> {
    let choices = [("fd", PmiChannel::Descriptor), ("port", PmiChannel::Port)];
    one_of(text, &choices)
}

/// Reads yes or no, in their usual spellings.
pub fn switch(text: &str) -> Result<bool> {
    let yes = ["yes", "true", "on", "1"].map(|word| (word, true));
    let no = ["no", "false", "off", "0"].map(|word| (word, false));
    one_of(text.trim(), &[yes, no].concat())
}

/// Reads a time such as `30`, `0.5` or `30s`. It may be zero, and is short enough to be added to the clock.
pub fn seconds(text: &str) -> Result<Duration> {
    let digits = text.trim().trim_end_matches(['s', 'S']).trim();
    match digits.parse() {
        Ok(number) if (0.0..=1e9).contains(&number) => Ok(Duration::from_secs_f64(number)),
        _ => Err(invalid("expected a number of seconds")),
    }
}

fn positive_seconds(text: &str) -> Result<Duration> {
    match seconds(text) {
        Ok(time) if time >= Duration::from_millis(1) => Ok(time),
        _ => Err(invalid("expected a positive number of seconds")),
    }
}

fn size(text: &str) -> Result<usize> {
    const UNITS: [(&str, usize); 4] = [("", 1), ("k", 1 << 10), ("m", 1 << 20), ("g", 1 << 30)];
    let malformed = || invalid("expected a whole number, perhaps with K, M or G");
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &text[..text.len() - unit.len()];
    let number: usize = digits.parse().map_err(|_| malformed())?;
    let unit = unit.trim().trim_end_matches(['b', 'B']);
    let factor = one_of(unit.trim_end_matches(['i', 'I']), &UNITS).map_err(|_| malformed())?;
    number.checked_mul(factor).ok_or_else(malformed)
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
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.:,^\\".contains(c);
    if !list.chars().all(is_allowed) {
        return Err(invalid("expected names separated by commas"));
    }
    Ok(list)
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
