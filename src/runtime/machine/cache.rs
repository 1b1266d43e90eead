//! Keeps hwloc's XML in a file, whose name changes whenever a new scan could give something else.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::topology::Topology;

const ROOT_DIRECTORY: &str = "/run/rollcall";
const FILE_PREFIX: &str = "topology-";
/// These give hwloc a view that is not the machine's.
const HWLOC_OVERRIDES: [&str; 4] = [
    "HWLOC_XMLFILE",
    "HWLOC_SYNTHETIC",
    "HWLOC_FSROOT",
    "HWLOC_COMPONENTS",
];
const BOOT_ID: &str = "proc/sys/kernel/random/boot_id";
/// Files whose contents change when CPUs or memory come online.
const WATCHED_FILES: [&str; 2] = [
    "sys/devices/system/cpu/online",
    "sys/devices/system/node/online",
];
/// Directories whose entries change when a device or its driver appears. The lists of all modules and
/// of network interfaces would also change whenever a container starts.
const WATCHED_DIRECTORIES: [&str; 6] = [
    "sys/bus/pci/devices",
    "sys/bus/pci/drivers",
    "sys/class/accel",
    "sys/class/drm",
    "sys/class/infiniband",
    "proc/driver/nvidia/gpus",
];

/// Where the scan of the machine as it is now would be.
pub struct Cache {
    /// In order of preference. Empty if this process must not share a scan.
    files: Vec<PathBuf>,
}

impl Cache {
    pub fn new() -> Self {
        let is_overridden = HWLOC_OVERRIDES
            .iter()
            .any(|name| env::var_os(name).is_some());
        let mut files = Vec::new();
        if !is_overridden && let Some(name) = file_name(Path::new("/")) {
            files.push(Path::new(ROOT_DIRECTORY).join(&name));
            if !nix::unistd::getuid().is_root()
                && let Some(directory) = env::var_os("XDG_RUNTIME_DIR")
            {
                files.push(Path::new(&directory).join("rollcall").join(&name));
            }
        }
        Self { files }
    }

    /// The saved scan and its file.
    pub fn load(&self) -> Option<(Topology, PathBuf)> {
        self.files.iter().find_map(|file| {
            let topology = Topology::parse(fs::read_to_string(file).ok()?)?;
            Some((topology, file.clone()))
        })
    }

    /// Replaces all earlier scans in the first directory that we may write, and returns the file.
    pub fn save(&self, xml: &[u8]) -> Option<PathBuf> {
        self.files
            .iter()
            .find(|file| replace(file, xml).is_ok())
            .cloned()
    }
}

/// Names the state of the machine whose `/proc` and `/sys` are under `root`.
fn file_name(root: &Path) -> Option<String> {
    let mut hash = Sha256::new();
    hash.update(fs::read(root.join(BOOT_ID)).ok()?);
    for file in WATCHED_FILES {
        hash.update(fs::read(root.join(file)).unwrap_or_default());
    }
    for directory in WATCHED_DIRECTORIES {
        let Ok(entries) = fs::read_dir(root.join(directory)) else {
            continue;
        };
        let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        names.sort_unstable();
        for name in names {
            hash.update(name.as_encoded_bytes());
            hash.update("/");
        }
    }
    let fingerprint = hex::encode(&hash.finalize()[..8]);
    Some(format!("{FILE_PREFIX}{fingerprint}.xml"))
}

fn replace(file: &Path, xml: &[u8]) -> io::Result<()> {
    let directory = file.parent().unwrap_or(file);
    if fs::create_dir(directory).is_ok() {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
    }
    let mut temporary = tempfile::NamedTempFile::new_in(directory)?;
    temporary.write_all(xml)?;
    let readable = fs::Permissions::from_mode(0o644);
    temporary.as_file().set_permissions(readable)?;
    temporary.persist(file)?;

    for entry in fs::read_dir(directory)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(FILE_PREFIX) && entry.path() != file {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_name_changes_with_boots_cpus_and_drivers_only() {
        let root = tempfile::tempdir().unwrap();
        let name_after = |file: &str, text: &str| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            file_name(root.path()).unwrap()
        };
        let mut names = BTreeSet::new();
        assert!(names.insert(name_after(BOOT_ID, "one")));
        assert!(names.insert(name_after(BOOT_ID, "two")));
        assert!(names.insert(name_after("sys/devices/system/cpu/online", "0-3")));
        assert!(names.insert(name_after("sys/devices/system/cpu/online", "0-7")));
        assert!(names.insert(name_after("sys/bus/pci/drivers/nvidia", "")));
        assert!(names.contains(&name_after("sys/class/net/veth0", "")));
    }

    #[test]
    fn a_new_scan_replaces_the_old_ones() {
        let directory = tempfile::tempdir().unwrap();
        let cache = |name: &str| Cache {
            files: vec![directory.path().join(name)],
        };
        let xml = |mask: &str| format!(r#"<object type="PU" cpuset="{mask}"/>"#);
        let other = directory.path().join("other");
        fs::write(&other, "").unwrap();
        let (old, new) = (cache("topology-old.xml"), cache("topology-new.xml"));
        old.save(xml("0x1").as_bytes()).unwrap();
        new.save(xml("0x2").as_bytes()).unwrap();
        new.save(xml("0x4").as_bytes()).unwrap();
        assert_eq!(new.load().unwrap().0.objects("PU"), [vec![2]]);
        assert!(old.load().is_none());
        assert!(other.exists());
    }
}
