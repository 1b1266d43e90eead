//! Facts about this machine: its hardware, its interfaces and its UCX.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use super::Config;
use crate::error::Result;
use crate::topology::Topology;
pub use crate::transport::listen::interfaces;
use crate::transport::system;
use crate::transport::ucx::Ucx;

const ROOT_CACHE: &str = "/run/rollcall";

/// Starts UCX as a node would, and returns its version and the transports and devices that it uses.
pub fn ucx(config: &Config) -> Result<String> {
    Ok(Ucx::start(config.settings())?.describe())
}

/// The whole machine's hardware, if hwloc 2 is installed. It is scanned once per boot and kept in
/// `/run/rollcall` or, for a user, in `$XDG_RUNTIME_DIR/rollcall`.
pub fn topology() -> Option<Topology> {
    topology_and_file().0
}

pub(super) fn topology_and_file() -> (Option<Topology>, Option<String>) {
    static FOUND: OnceLock<(Option<Topology>, Option<PathBuf>)> = OnceLock::new();
    let (topology, file) = FOUND.get_or_init(|| {
        let files = cache_files();
        let read = |file: &PathBuf| {
            Some((
                Some(Topology::parse(fs::read_to_string(file).ok()?)?),
                Some(file.clone()),
            ))
        };
        files.iter().find_map(read).unwrap_or_else(|| {
            let topology = system::aside(|| Ok(scan()))
                .ok()
                .flatten()
                .and_then(Topology::parse);
            let file = topology.as_ref().and_then(|topology| {
                files
                    .into_iter()
                    .find(|file| save(file, topology.xml()).is_ok())
            });
            (topology, file)
        })
    });
    (
        topology.clone(),
        file.as_ref()
            .and_then(|file| file.to_str())
            .map(String::from),
    )
}

/// There is none for a process that hwloc's own variables give a different view.
fn cache_files() -> Vec<PathBuf> {
    let is_overridden = ["XMLFILE", "SYNTHETIC", "FSROOT", "COMPONENTS"]
        .iter()
        .any(|name| std::env::var_os(format!("HWLOC_{name}")).is_some());
    let Some(boot) = fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .ok()
        .filter(|_| !is_overridden)
    else {
        return Vec::new();
    };
    let own = std::env::var_os("XDG_RUNTIME_DIR")
        .filter(|_| !nix::unistd::getuid().is_root())
        .map(|home| Path::new(&home).join("rollcall"));
    let directories = [ROOT_CACHE.into()].into_iter().chain(own);
    directories
        .map(|directory: PathBuf| directory.join(format!("topology-{}.xml", boot.trim())))
        .collect()
}

fn save(file: &Path, xml: &[u8]) -> std::io::Result<()> {
    let directory = file.parent().unwrap_or(file);
    if fs::create_dir(directory).is_ok() {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
    }
    let mut temporary = tempfile::NamedTempFile::new_in(directory)?;
    temporary.write_all(xml)?;
    temporary
        .as_file()
        .set_permissions(fs::Permissions::from_mode(0o644))?;
    Ok(temporary.persist(file).map(drop)?)
}

/// hwloc moves its thread from CPU to CPU while it scans.
fn scan() -> Option<String> {
    const INCLUDE_DISALLOWED: c_ulong = 1;
    const KEEP_IMPORTANT: c_int = 3;
    type Handle = *mut c_void;
    // SAFETY: these are the signatures of hwloc 2, whose soname this is. The topology is used only
    // between its init and its destroy, and the XML is copied before it is freed.
    unsafe {
        let library = Library::new("libhwloc.so.15").ok()?;
        let init = library
            .get::<unsafe extern "C" fn(*mut Handle) -> c_int>("hwloc_topology_init")
            .ok()?;
        let set_flags = library
            .get::<unsafe extern "C" fn(Handle, c_ulong) -> c_int>("hwloc_topology_set_flags")
            .ok()?;
        let keep_devices = library
            .get::<unsafe extern "C" fn(Handle, c_int) -> c_int>(
                "hwloc_topology_set_io_types_filter",
            )
            .ok()?;
        let load = library
            .get::<unsafe extern "C" fn(Handle) -> c_int>("hwloc_topology_load")
            .ok()?;
        let export = library
            .get::<unsafe extern "C" fn(Handle, *mut *mut c_char, *mut c_int, c_ulong) -> c_int>(
                "hwloc_topology_export_xmlbuffer",
            )
            .ok()?;
        let free = library
            .get::<unsafe extern "C" fn(Handle, *mut c_char)>("hwloc_free_xmlbuffer")
            .ok()?;
        let destroy = library
            .get::<unsafe extern "C" fn(Handle)>("hwloc_topology_destroy")
            .ok()?;

        let (mut topology, mut buffer, mut length) = (null_mut(), null_mut(), 0);
        if init(&mut topology) != 0 {
            return None;
        }
        set_flags(topology, INCLUDE_DISALLOWED);
        keep_devices(topology, KEEP_IMPORTANT);
        let xml = (load(topology) == 0 && export(topology, &mut buffer, &mut length, 0) == 0).then(
            || {
                let xml = CStr::from_ptr(buffer).to_string_lossy().into_owned();
                free(topology, buffer);
                xml
            },
        );
        destroy(topology);
        xml
    }
}
