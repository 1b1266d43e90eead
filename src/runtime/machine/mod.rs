//! Facts about this machine: its hardware, its interfaces and its UCX.

mod cache;
mod hwloc;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use self::cache::Cache;
use super::Config;
use crate::error::Result;
use crate::topology::Topology;
pub use crate::transport::listen::interfaces;
use crate::transport::ucx::Ucx;

/// What this process found, so that its nodes look only once.
static FOUND: Mutex<Option<Found>> = Mutex::new(None);

#[derive(Clone, Default)]
struct Found {
    topology: Option<Topology>,
    /// Where its XML is, if it could be saved.
    file: Option<PathBuf>,
}

/// Starts UCX as a node would, and returns its version and the transports and devices that it uses.
pub fn ucx(config: &Config) -> Result<String> {
    Ok(Ucx::start(config.settings())?.describe())
}

/// The whole machine's hardware, if hwloc 2 is installed.
///
/// A scan is kept in `/run/rollcall` or, for a user, in `$XDG_RUNTIME_DIR/rollcall`. It is used until
/// the machine boots again, or its CPUs, devices or drivers change.
pub fn topology() -> Option<Topology> {
    find().topology
}

/// Scans the hardware again, and replaces the scan that [`topology`] keeps. A daemon calls this as it
/// starts, so that restarting it is enough to notice any change.
pub fn refresh_topology() -> Option<Topology> {
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    found.insert(scan(&Cache::new())).topology.clone()
}

pub(super) fn topology_and_file() -> (Option<Topology>, Option<String>) {
    let Found { topology, file } = find();
    let file = file.and_then(|file| file.into_os_string().into_string().ok());
    (topology, file)
}

fn find() -> Found {
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    // A newer scan, by any process, removes the file of the one that we remember.
    if let Some(found) = &*found
        && found.file.as_ref().is_none_or(|file| file.exists())
    {
        return found.clone();
    }
    let cache = Cache::new();
    let fresh = match cache.load() {
        Some((topology, file)) => Found {
            topology: Some(topology),
            file: Some(file),
        },
        None => scan(&cache),
    };
    found.insert(fresh).clone()
}

fn scan(cache: &Cache) -> Found {
    let Some(topology) = hwloc::scan().and_then(Topology::parse) else {
        return Found::default();
    };
    Found {
        file: cache.save(topology.xml()),
        topology: Some(topology),
    }
}
