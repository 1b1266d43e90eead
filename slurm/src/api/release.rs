//! Which release of Slurm this is, and how its records differ from those of the others.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rollcall::{ErrorKind, Result};

/// Year and month of each series whose records we have compared.
const KNOWN: [Series; 8] = [
    (22, 5),
    (23, 2),
    (23, 11),
    (24, 5),
    (24, 11),
    (25, 5),
    (25, 11),
    (26, 5),
];

type Series = (u8, u8);

/// A release that we know.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    /// Year, month and patch level, a byte each.
    pub version: u32,
    series: Series,
}

impl Release {
    /// No function of Slurm's gives the patch level, but each of its plugins carries it.
    pub fn running() -> Result<Self> {
        let loaded = loaded_objects();
        for path in &loaded {
            if let Some(version) = plugin_version(path, libc::RTLD_NOLOAD) {
                return Self::new(version);
            }
        }
        // No plugin is loaded yet, so we open one that lies beside Slurm's library.
        for library in loaded
            .iter()
            .filter(|path| path.ends_with("libslurmfull.so"))
        {
            for name in ["hash_k12.so", "mpi_pmi2.so"] {
                if let Some(version) =
                    plugin_version(&library.with_file_name(name), libc::RTLD_LOCAL)
                {
                    return Self::new(version);
                }
            }
        }
        Err(ErrorKind::Unsupported.because("cannot find out which release of Slurm this is"))
    }

    fn new(version: u32) -> Result<Self> {
        let [_, year, month, _] = version.to_be_bytes();
        if KNOWN.contains(&(year, month)) {
            return Ok(Self {
                version,
                series: (year, month),
            });
        }
        let name = |(year, month): Series| format!("{year}.{month:02}");
        let this = name((year, month));
        let first = name(KNOWN[0]);
        let last = name(KNOWN[KNOWN.len() - 1]);
        Err(ErrorKind::Unsupported.because(format!(
            "this build knows Slurm {first} to {last}, not {this}; it stays off"
        )))
    }

    /// Whether this is that series or a later one.
    pub fn since(&self, year: u8, month: u8) -> bool {
        self.series >= (year, month)
    }
}

fn loaded_objects() -> Vec<PathBuf> {
    unsafe extern "C" fn collect(
        object: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and our vector.
        unsafe {
            let name = (*object).dlpi_name;
            if !name.is_null() {
                let path = OsStr::from_bytes(CStr::from_ptr(name).to_bytes());
                (*paths.cast::<Vec<PathBuf>>()).push(path.into());
            }
        }
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: the callback matches the pointer that it is given.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
}

/// The version of one of Slurm's plugins. SPANK plugins do not count: theirs need not be exact.
fn plugin_version(path: &Path, flags: c_int) -> Option<u32> {
    if path.extension()? != "so" {
        return None;
    }
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: in an object that has both symbols, they are a C string and a 32-bit number.
    unsafe {
        let handle =
            std::ptr::NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags))?.as_ptr();
        let kind = libc::dlsym(handle, c"plugin_type".as_ptr()).cast::<c_char>();
        let version = libc::dlsym(handle, c"plugin_version".as_ptr())
            .cast::<u32>()
            .as_ref()
            .copied();
        let exact = !kind.is_null() && CStr::from_ptr(kind).to_bytes().contains(&b'/');
        libc::dlclose(handle);
        version.filter(|version| exact && *version != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_series_are_accepted() {
        let release = Release::new(0x18_0b_05).unwrap();
        assert!(release.since(24, 11) && release.since(23, 11) && !release.since(25, 5));
        assert!(
            Release::new(0x1a_0b_00)
                .unwrap_err()
                .message
                .contains("22.05 to 26.05, not 26.11")
        );
        assert!(Release::new(0x15_08_08).is_err());
    }
}
