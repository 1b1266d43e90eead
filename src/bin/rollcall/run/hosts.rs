//! Where host lists come from: `--host`, a host file or a Slurm allocation.

use std::io::Read;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rollcall::HostList;
use rollcall::job::hostlist::split_outside_brackets;
use rollcall::limits;
use rollcall::util::text::meaningful_lines;

const LARGEST_FILE: usize = 64 << 20;

/// One mention of a host. A host that is mentioned again has the slots of both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub host: String,
    /// One, if no number was given.
    pub slots: Option<u32>,
    /// The most ranks that it may ever hold.
    pub most: Option<u32>,
}

/// Reads `n1:4,n[2-3]:8,n4`.
pub fn parse_list(text: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for item in split_outside_brackets(text, |character| character == ',') {
        parse_item(item, &mut entries)?;
    }
    ensure!(!entries.is_empty(), "no host is named");
    Ok(entries)
}

/// Reads a host file. Each line is a list.
pub fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let read = || {
        let mut text = String::new();
        let file = std::fs::File::open(path)?.take(LARGEST_FILE as u64 + 1);
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(file)
            .read_to_string(&mut text)?;
        limits::check("bytes", text.len(), LARGEST_FILE)?;
        anyhow::Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    };
    let text = read().with_context(|| format!("cannot read the host file {path:?}"))?;
    let mut entries = Vec::new();
    for (number, line) in meaningful_lines(&text) {
        entries.extend(parse_list(line).with_context(|| format!("{}:{number}", path.display()))?);
        limits::check("hosts", entries.len(), limits::NODES as usize)?;
    }
    ensure!(!entries.is_empty(), "the host file {path:?} names no host");
    Ok(entries)
}

/// Reads `PATTERN[:SLOTS] [slots=N] [max_slots=N]`.
fn parse_item(item: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let tidy = |text: &str, mark| {
        text.split(mark)
            .map(str::trim)
            .collect::<Vec<_>>()
            .join(mark)
    };
    let item = tidy(&tidy(item, "="), ",");
    let item = if item.matches(':').count() == 1 {
        tidy(&item, ":")
    } else {
        item
    };
    let mut words = item.split_whitespace();
    let (pattern, mut slots) = split_slots(words.next().unwrap_or_default())?;
    let mut most = None;
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let field = match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "slot" | "cpu" | "count" => &mut slots,
            "max_slots" | "maxslots" | "slots_max" => &mut most,
            _ => bail!("expected slots=N or max_slots=N, not {word:?}"),
        };
        ensure!(
            field.replace(number(value)?).is_none(),
            "{word:?} repeats a number that was already given"
        );
    }
    ensure!(
        most.is_none() || slots <= most,
        "slots is more than max_slots"
    );
    let hosts = HostList::parse(pattern)?;
    ensure!(!hosts.is_empty(), "no host is named in {item:?}");
    entries.extend(hosts.iter().map(|host| Entry {
        host,
        slots: slots.or(most),
        most,
    }));
    Ok(limits::check(
        "hosts",
        entries.len(),
        limits::NODES as usize,
    )?)
}

/// An IPv6 address is all host, unless it is in brackets: `[fd00::1]:4`.
fn split_slots(word: &str) -> Result<(&str, Option<u32>)> {
    let is_address = |text: &str| {
        text.split('%')
            .next()
            .is_some_and(|text| text.parse::<Ipv6Addr>().is_ok())
    };
    let (host, slots) = match word.rsplit_once(':') {
        Some((host, slots)) if !is_address(word) && !word.ends_with(']') => {
            (host, Some(number(slots)?))
        }
        _ => (word, None),
    };
    let address = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
        .filter(|host| is_address(host));
    ensure!(
        address.is_some() || is_address(host) || !host.contains(':'),
        "expected HOST or HOST:SLOTS, not {word:?}"
    );
    Ok((address.unwrap_or(host), slots))
}

fn number(text: &str) -> Result<u32> {
    let number = text
        .parse()
        .ok()
        .filter(|number| *number as usize <= limits::LOCAL_RANKS);
    number.with_context(|| {
        format!(
            "expected a number of slots up to {}, not {text:?}",
            limits::LOCAL_RANKS
        )
    })
}

/// The nodes of the Slurm allocation that we are in, if any.
pub fn allocation() -> Result<Option<Vec<Entry>>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (Some(_), Some(list)) = (variable("SLURM_JOB_ID"), variable("SLURM_JOB_NODELIST")) else {
        return Ok(None);
    };
    let hosts = HostList::parse(&list).context("SLURM_JOB_NODELIST")?;
    let counts = |name| variable(name).and_then(|text| per_node(&text, hosts.len() as usize));
    let cpus = counts("SLURM_JOB_CPUS_PER_NODE")
        .context("SLURM_JOB_CPUS_PER_NODE does not match SLURM_JOB_NODELIST")?;
    // Inside a step, the tasks are the step's and say nothing of the allocation.
    let tasks = counts("SLURM_TASKS_PER_NODE")
        .filter(|_| variable("SLURM_STEP_NUM_TASKS").is_none())
        .unwrap_or(cpus.clone());
    let entry = |(host, (tasks, cpus)): (String, (u32, u32))| Entry {
        host,
        slots: Some(tasks),
        most: Some(cpus.max(tasks)),
    };
    Ok(Some(
        hosts
            .iter()
            .zip(tasks.into_iter().zip(cpus))
            .map(entry)
            .collect(),
    ))
}

/// Reads Slurm's `4(x2),1`, if it covers exactly this many nodes.
fn per_node(text: &str, nodes: usize) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for item in text.split(',') {
        let (count, times) = item
            .trim_end_matches(')')
            .split_once("(x")
            .unwrap_or((item, "1"));
        let times = times
            .parse()
            .ok()
            .filter(|times| *times <= nodes - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times));
    }
    (counts.len() == nodes).then_some(counts)
}

/// Tells whether a name means this machine, without asking a name server.
pub struct ThisMachine {
    pub name: String,
}

impl ThisMachine {
    pub fn is(&self, host: &str) -> bool {
        if let Ok(address) = host.parse::<IpAddr>() {
            let interfaces = rollcall::machine::interfaces().unwrap_or_default();
            return interfaces.iter().any(|(_, own)| *own == address);
        }
        let short = self.name.split('.').next().unwrap_or_default();
        ["localhost", &self.name, short]
            .iter()
            .any(|own| host.eq_ignore_ascii_case(own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_counts_must_cover_the_nodes() {
        assert_eq!(per_node("4(x2),1", 3), Some(vec![4, 4, 1]));
        assert_eq!(per_node("4(x2)", 3), None);
        assert_eq!(per_node("4(x99999999999)", 3), None);
    }

    #[test]
    fn an_address_is_not_mistaken_for_slots() {
        let entries = parse_list("fd00::1,[fd00::2]:4,[fd00::3],10.0.0.1:2").unwrap();
        let read: Vec<_> = entries
            .iter()
            .map(|entry| (entry.host.as_str(), entry.slots))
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
