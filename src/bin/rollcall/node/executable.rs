//! A program made ready on this machine: its file found, and its environment put together.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use rollcall::RankEnvironment;
use rollcall::launch::agent::ProgramSpec;
use rollcall::launch::environment;

use super::variables::{self, Inherited};

/// The statuses that a shell gives.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

/// A program that cannot be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {name:?}: {reason}")]
pub struct Unrunnable {
    name: OsString,
    reason: &'static str,
    pub status: i32,
}

/// What all ranks of one program on one node share.
pub struct Executable {
    pub path: CString,
    pub arguments: Vec<CString>,
    pub directory: CString,
    /// As `NAME=value`.
    inherited: Vec<CString>,
    /// What flags or a spawn set.
    requested: Vec<(CString, CString)>,
}

impl Executable {
    pub fn prepare(program: &ProgramSpec, inherited: &Inherited) -> Result<Self> {
        let words = &program.command_line.words;
        let directory = Path::new(&program.command_line.directory);
        access(&directory.join("."), AccessFlags::X_OK)
            .map_err(std::io::Error::from)
            .with_context(|| format!("cannot enter the directory {directory:?}"))?;
        let lookup = |name: &str| match program.variables.iter().rfind(|(known, _)| known == name) {
            Some((_, value)) => Some(value),
            None => inherited.get(OsStr::new(name)),
        };
        let mut requested = Vec::new();
        for (name, value) in &program.variables {
            requested.push((c_string(name)?, c_string(value)?));
        }
        // A PWD that names the directory through links is left as the user's shell had it.
        let known_directory = lookup("PWD").and_then(|path| Path::new(path).canonicalize().ok());
        if known_directory.as_deref() != Some(directory) {
            requested.push((c"PWD".into(), c_string(directory)?));
        }
        let name = words.first().context("no program was given")?;
        let assignment = |(name, value): (&OsString, &OsString)| {
            c_string([name.as_os_str(), value].join(OsStr::new("=")))
        };
        Ok(Self {
            path: c_string(find(name, lookup("PATH"), directory)?)?,
            arguments: words.iter().map(c_string).collect::<Result<_>>()?,
            directory: c_string(directory)?,
            inherited: inherited.iter().map(assignment).collect::<Result<_>>()?,
            requested,
        })
    }

    /// The whole environment of one rank.
    pub fn environment(&self, rank: &RankEnvironment) -> rollcall::Result<Vec<CString>> {
        let mut entries = self.inherited.clone();
        environment::merge(&mut entries, &self.requested, rank)?;
        variables::record_defaults(&mut entries, &self.inherited, &self.requested, rank)?;
        Ok(entries)
    }
}

pub fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// Looks in `PATH` and then, as mpirun does, in the working directory.
fn find(name: &OsStr, search: Option<&OsString>, directory: &Path) -> Result<PathBuf, Unrunnable> {
    let refuse = |reason, status| {
        Err(Unrunnable {
            name: name.into(),
            reason,
            status,
        })
    };
    if name.is_empty() {
        return refuse("the name is empty", NOT_FOUND);
    }
    let is_bare = !name.as_bytes().contains(&b'/');
    let mut folders = Vec::new();
    if is_bare {
        let search = search.map_or(OsStr::new("/usr/bin:/bin"), OsString::as_os_str);
        folders.extend(std::env::split_paths(search));
    }
    folders.push(PathBuf::new());
    let mut exists = false;
    for folder in folders {
        let candidate = directory.join(folder).join(name);
        if candidate.is_file() && access(&candidate, AccessFlags::X_OK).is_ok() {
            return Ok(candidate);
        }
        exists |= candidate.exists();
    }
    if exists {
        refuse("it is not an executable file", NOT_EXECUTABLE)
    } else if is_bare {
        refuse("not found in PATH or the working directory", NOT_FOUND)
    } else {
        refuse("no such file", NOT_FOUND)
    }
}
