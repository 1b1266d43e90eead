//! Hosts and their slots, as `--host`, a host file or a spawn's info keys name them.

use std::collections::HashMap;
use std::io::Read;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use crate::error::{Result, invalid};
use crate::job::hostlist::{HostList, split_outside_brackets};
use crate::limits;
use crate::util::text::meaningful_lines;

const LARGEST_FILE: usize = 64 << 20;

/// One mention of a host. A host that is mentioned again has the slots of both mentions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostSlots {
    /// The host's name or address.
    pub name: String,
    /// How many ranks it takes before others are preferred. One, if no number was given.
    pub slots: Option<u32>,
    /// The most ranks that it may ever hold.
    pub max_slots: Option<u32>,
}

impl HostSlots {
    /// A host that may hold more ranks than it has slots.
    pub fn new(name: impl Into<String>, slots: u32) -> Self {
        Self {
            name: name.into(),
            slots: Some(slots),
            max_slots: None,
        }
    }

    /// A host that never holds more ranks than it has slots.
    pub fn capped(name: impl Into<String>, slots: u32) -> Self {
        Self {
            max_slots: Some(slots),
            ..Self::new(name, slots)
        }
    }
}

/// Reads `n1:4,n[2-3]:8,n4`.
pub fn parse_list(text: &str) -> Result<Vec<HostSlots>> {
    let mut hosts = Vec::new();
    for item in split_outside_brackets(text, |character| character == ',') {
        hosts.extend(parse_item(item)?);
        limits::check("hosts", hosts.len(), limits::NODES as usize)?;
    }
    if hosts.is_empty() {
        return Err(invalid("no host is named"));
    }
    Ok(hosts)
}

/// Reads a host file, in which each line is a list.
pub fn read_file(path: &Path) -> Result<Vec<HostSlots>> {
    let text = read_text(path)
        .map_err(|error| invalid(format!("cannot read the host file {path:?}: {error}")))?;
    let mut hosts = Vec::new();
    for (number, line) in meaningful_lines(&text) {
        let listed = parse_list(line)
            .map_err(|error| invalid(format!("{}:{number}: {error}", path.display())))?;
        hosts.extend(listed);
        limits::check("hosts", hosts.len(), limits::NODES as usize)?;
    }
    if hosts.is_empty() {
        return Err(invalid(format!("the host file {path:?} names no host")));
    }
    Ok(hosts)
}

/// Accepts the encodings and line ends of every common editor.
fn read_text(path: &Path) -> std::io::Result<String> {
    let file = std::fs::File::open(path)?.take(LARGEST_FILE as u64 + 1);
    let mut text = String::new();
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(file)
        .read_to_string(&mut text)?;
    limits::check("bytes", text.len(), LARGEST_FILE).map_err(std::io::Error::other)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads `PATTERN[:SLOTS] [slots=N] [max_slots=N]`.
fn parse_item(item: &str) -> Result<Vec<HostSlots>> {
    let mut item = trim_around(&trim_around(item, "="), ",");
    if item.matches(':').count() == 1 {
        item = trim_around(&item, ":");
    }
    let mut words = item.split_whitespace();
    let (pattern, mut slots) = split_slots(words.next().unwrap_or_default())?;
    let mut max_slots = None;
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let field = match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "slot" | "cpu" | "count" => &mut slots,
            "max_slots" | "maxslots" | "slots_max" => &mut max_slots,
            _ => {
                return Err(invalid(format!(
                    "expected slots=N or max_slots=N, not {word:?}"
                )));
            }
        };
        if field.is_some() {
            return Err(invalid(format!(
                "{word:?} repeats a number that was already given"
            )));
        }
        *field = Some(parse_slots(value)?);
    }
    if max_slots.is_some() && slots > max_slots {
        return Err(invalid("slots is more than max_slots"));
    }
    let names = HostList::parse(pattern)?;
    if names.is_empty() {
        return Err(invalid(format!("no host is named in {item:?}")));
    }
    let with_slots = |name| HostSlots {
        name,
        slots: slots.or(max_slots),
        max_slots,
    };
    Ok(names.iter().map(with_slots).collect())
}

fn trim_around(text: &str, separator: &str) -> String {
    let pieces: Vec<_> = text.split(separator).map(str::trim).collect();
    pieces.join(separator)
}

/// An IPv6 address is all host, unless it is in brackets: `[fd00::1]:4`.
fn split_slots(word: &str) -> Result<(&str, Option<u32>)> {
    let (host, slots) = match word.rsplit_once(':') {
        Some((host, slots)) if !is_ipv6(word) && !word.ends_with(']') => {
            (host, Some(parse_slots(slots)?))
        }
        _ => (word, None),
    };
    if let Some(address) = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
        && is_ipv6(address)
    {
        return Ok((address, slots));
    }
    if host.contains(':') && !is_ipv6(host) {
        return Err(invalid(format!(
            "expected HOST or HOST:SLOTS, not {word:?}"
        )));
    }
    Ok((host, slots))
}

fn is_ipv6(text: &str) -> bool {
    let (address, _zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok()
}

fn parse_slots(text: &str) -> Result<u32> {
    match text.parse::<u32>() {
        Ok(slots) if slots as usize <= limits::LOCAL_RANKS => Ok(slots),
        _ => Err(invalid(format!(
            "expected a number of slots up to {}, not {text:?}",
            limits::LOCAL_RANKS
        ))),
    }
}

/// The mentions of each host.
pub fn by_name(hosts: &[HostSlots]) -> HashMap<&str, Vec<&HostSlots>> {
    let mut mentions = HashMap::<_, Vec<_>>::new();
    for host in hosts {
        mentions.entry(host.name.as_str()).or_default().push(host);
    }
    mentions
}

/// Chooses the `named` hosts among the `known` ones, which errors call `source`. They keep the ceilings that they
/// have there, and a host that is named once and without slots also keeps its slots.
pub fn select(named: &[HostSlots], known: &[HostSlots], source: &str) -> Result<Vec<HostSlots>> {
    let known = by_name(known);
    let mentions = by_name(named);
    let mut selected = Vec::new();
    for host in named {
        let Some(definitions) = known.get(host.name.as_str()) else {
            return Err(invalid(format!(
                "{} is not among the hosts of {source}",
                host.name
            )));
        };
        let mentions = &mentions[host.name.as_str()];
        if mentions.len() == 1 && host.slots.is_none() {
            selected.extend(definitions.iter().copied().cloned());
            continue;
        }
        // Mentions add up, so only the first carries the ceiling.
        let max_slots = if std::ptr::eq(mentions[0], host) {
            definitions.iter().map(|known| known.max_slots).sum()
        } else {
            Some(0)
        };
        selected.push(HostSlots {
            max_slots,
            ..host.clone()
        });
    }
    Ok(selected)
}

/// A name without its domain. An address stays whole.
pub fn short_name(host: &str) -> &str {
    match host.split_once('.') {
        Some((short, _domain)) if host.parse::<IpAddr>().is_err() => short,
        _ => host,
    }
}

/// This machine's name.
pub fn local_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    match name.into_string() {
        Ok(name) if !name.is_empty() => name,
        _ => "localhost".into(),
    }
}

/// Whether `host` means this machine, whose name is `local_name`. No name server is asked.
pub fn is_local(host: &str, local_name: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        let interfaces = crate::machine::interfaces().unwrap_or_default();
        return interfaces.iter().any(|(_, own)| *own == address);
    }
    ["localhost", local_name, short_name(local_name)]
        .iter()
        .any(|own| host.eq_ignore_ascii_case(own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_not_mistaken_for_slots() {
        let hosts = parse_list("fd00::1,[fd00::2]:4,[fd00::3],10.0.0.1:2").unwrap();
        let read: Vec<_> = hosts
            .iter()
            .map(|host| (host.name.as_str(), host.slots))
            .collect();
        assert_eq!(
            read,
            [
                ("fd00::1", None),
                ("fd00::2", Some(4)),
                ("fd00::3", None),
                ("10.0.0.1", Some(2))
            ]
        );
    }
}
