//! The keys that no rank has put, because the launcher provides them.

use bytes::Bytes;

use super::request::Request;
use super::wire::Dialect;
use crate::job::world::Namespace;
use crate::util::text::{commas, ranges};

const PROCESS_MAPPING: &[u8] = b"PMI_process_mapping";
const DEAD_PROCESSES: &[u8] = b"PMI_dead_processes";
const TOPOLOGY_FILE: &[u8] = b"PMI_hwloc_xmlfile";
const UNIVERSE_SIZE: &[u8] = b"universeSize";

/// The sizes of the buffers that we tell clients to use. Each includes a NUL.
pub const JOB_NAME_BUFFER: usize = 256;
pub const KEY_BUFFER: usize = 64;
pub const VALUE_BUFFER: usize = 1024;

/// Up to 4.1, MPICH shrinks its buffer for a PMI-1 value until a line of 1024 bytes can hold a job's
/// name, a key, a value and 30 bytes more. It cuts a longer value short, and crashes on what is left.
const PMI1_VALUE_BUFFER: usize = 1024 - JOB_NAME_BUFFER - KEY_BUFFER - 30;

/// The value of one of a namespace's attributes, if `key` names one and it has a value.
pub fn get(request: &Request<'_>, namespace: &Namespace, key: &[u8]) -> Option<Bytes> {
    let buffer = match request.message.dialect {
        Dialect::One => PMI1_VALUE_BUFFER,
        Dialect::Two => VALUE_BUFFER,
    };
    let value = match key {
        PROCESS_MAPPING => namespace.layout.process_mapping(),
        DEAD_PROCESSES => dead_ranks(request, namespace, buffer),
        TOPOLOGY_FILE => request.here.topology_file(request.rank)?.clone(),
        UNIVERSE_SIZE => namespace.universe.to_string(),
        _ => {
            let (_, value) = namespace.preset.iter().find(|(name, _)| name == key)?;
            return Some(value.clone());
        }
    };
    // Without a mapping, MPICH finds its neighbours by their host names.
    (value.len() < buffer).then(|| value.into())
}

/// The ranks that have died, as `1,4,5`. Only some of MPICH's readers know ranges such as `4-5`, so
/// those are the second choice. If they do not fit either, the list is cut short.
fn dead_ranks(request: &Request<'_>, namespace: &Namespace, buffer: usize) -> String {
    let dead = request.here.dead.iter();
    let ranks = dead
        .filter(|process| process.namespace == namespace.id)
        .map(|process| process.rank.0);
    let list = commas(ranks.clone());
    if list.len() < buffer {
        return list;
    }
    let mut list = ranges(ranks);
    if list.len() >= buffer {
        list.truncate(list[..buffer].rfind(',').unwrap_or(0));
    }
    list
}
