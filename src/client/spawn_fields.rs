//! The fields of a spawn request that PMIx and PMI spell the same way.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::job::hostlist::split_outside_brackets;

/// A path, an argument or a variable, which may be any bytes.
pub fn os_string(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).into()
}

/// The name and the value in `NAME=VALUE`.
pub fn parse_variable(assignment: &[u8]) -> Option<(OsString, OsString)> {
    let equals = assignment.iter().position(|byte| *byte == b'=')?;
    let name = os_string(&assignment[..equals]);
    let value = os_string(&assignment[equals + 1..]);
    Some((name, value))
}

/// The hosts in MPI's `host` info key, such as `n1:2,n2`. Each keeps its slots.
pub fn parse_hosts(list: &[u8]) -> Vec<String> {
    let list = String::from_utf8_lossy(list);
    split_outside_brackets(&list, |character| character == ',')
        .map(str::trim)
        .filter(|host| !host.is_empty())
        .map(String::from)
        .collect()
}

/// A policy in the words of `--map-by`. For the info key `npernode=2`, Open MPI 4 sends `2:n` as
/// `PMIX_PPR`, and Open MPI 5 sends `PPR:2:NODE` as `PMIX_MAPBY`. Both become `ppr:2:node`.
pub fn mapping_policy(value: &[u8]) -> String {
    let text = String::from_utf8_lossy(value);
    let mut words = Vec::new();
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        words.push("ppr".to_owned());
    }
    for word in text.split(':') {
        words.push(match word.split_once('=') {
            Some((name, value)) => format!("{}={value}", name.to_lowercase()),
            None if word.eq_ignore_ascii_case("n") => "node".to_owned(),
            None => word.to_lowercase(),
        });
    }
    words.join(":")
}
