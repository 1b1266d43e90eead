//! A task made ready on this machine: its file found, and its environment put together.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{AccessFlags, access};
use rollcall::RankEnvironment;

use super::order::{Task, Variables};

/// A program that cannot be started, with the status that a shell would give.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {name:?}: {reason}")]
pub struct Unrunnable {
    pub name: OsString,
    pub reason: String,
    pub status: i32,
}

/// What all ranks of one program on one node share.
pub struct Program {
    pub path: CString,
    pub arguments: Vec<CString>,
    pub directory: CString,
    /// `NAME=value`, by name.
    environment: BTreeMap<Vec<u8>, CString>,
}

impl Program {
    /// The environment is `defaults`, then ours, then the launcher's, then the task's, with the last word winning.
    pub fn prepare(task: &Task, inherited: &Variables, defaults: &Variables) -> Result<Self> {
        let directory = Path::new(&task.directory);
        let entered = access(&directory.join("."), AccessFlags::X_OK).map_err(std::io::Error::from);
        entered.with_context(|| format!("cannot enter the directory {directory:?}"))?;
        let inherited = std::env::vars_os().chain(inherited.iter().cloned());
        let mut variables: BTreeMap<_, _> = defaults.iter().cloned().collect();
        variables
            .extend(inherited.filter(|(name, _)| !rollcall::is_stale_variable(name.as_bytes())));
        variables.extend(task.variables.iter().cloned());
        // A PWD that names the directory through links is left as the user's shell had it.
        if variables
            .get(OsStr::new("PWD"))
            .and_then(|known| Path::new(known).canonicalize().ok())
            .as_deref()
            != Some(directory)
        {
            variables.insert("PWD".into(), task.directory.clone());
        }
        let name = task.command.first().context("no program was given")?;
        let path = find(name, variables.get(OsStr::new("PATH")), directory)?;
        let entry = |(name, value): (&OsString, &OsString)| {
            Ok((
                name.as_bytes().into(),
                assignment(name.as_bytes(), value.as_bytes())?,
            ))
        };
        Ok(Self {
            path: CString::new(path.as_os_str().as_bytes())?,
            arguments: task
                .command
                .iter()
                .map(|word| CString::new(word.as_bytes()))
                .collect::<Result<_, _>>()?,
            directory: CString::new(task.directory.as_bytes())?,
            environment: variables.iter().map(entry).collect::<Result<_>>()?,
        })
    }

    /// The whole environment of one rank.
    pub fn environment(&self, rank: &RankEnvironment) -> Vec<Cow<'_, CStr>> {
        let defaults = rank
            .defaults
            .iter()
            .filter(|(name, _)| !self.environment.contains_key(name.to_bytes()));
        let own: BTreeMap<_, _> = defaults
            .chain(&rank.variables)
            .map(|(name, value)| (name.to_bytes(), value))
            .collect();
        let shared = self
            .environment
            .iter()
            .filter(|(name, _)| !own.contains_key(&name[..]));
        let own = own
            .iter()
            .flat_map(|(name, value)| assignment(name, value.to_bytes()));
        shared
            .map(|(_, entry)| entry.into())
            .chain(own.map(Cow::Owned))
            .collect()
    }
}

/// Open MPI 4 names its files in /dev/shm by host name and local rank, which simulated nodes have in common.
pub fn separate_shared_memory(rank: &mut RankEnvironment) {
    const PLACES: [&CStr; 3] = [
        c"OMPI_MCA_btl_vader_backing_directory",
        c"OMPI_MCA_osc_sm_backing_directory",
        c"OMPI_MCA_osc_rdma_backing_directory",
    ];
    if let Some((_, directory)) = rank
        .variables
        .iter()
        .find(|(name, _)| **name == *c"PMIX_SERVER_TMPDIR")
    {
        rank.defaults
            .extend(PLACES.map(|name| (name.into(), directory.clone())));
    }
}

fn assignment(name: &[u8], value: &[u8]) -> Result<CString> {
    Ok(CString::new([name, b"=", value].concat())?)
}

/// Looks in `PATH` and then, as mpirun does, in the working directory.
fn find(name: &OsStr, search: Option<&OsString>, directory: &Path) -> Result<PathBuf> {
    let refusal = |reason: &str, status| Unrunnable {
        name: name.into(),
        reason: reason.into(),
        status,
    };
    ensure!(!name.is_empty(), refusal("the name is empty", 127));
    let is_bare = !name.as_bytes().contains(&b'/');
    let search = std::env::split_paths(search.map_or(OsStr::new("/usr/bin:/bin"), |search| search));
    let folders = search.filter(|_| is_bare).chain([PathBuf::new()]);
    let mut exists = false;
    for candidate in folders.map(|folder| directory.join(folder).join(name)) {
        if candidate.is_file() && access(&candidate, AccessFlags::X_OK).is_ok() {
            return Ok(candidate);
        }
        exists |= candidate.exists();
    }
    bail!(match (exists, is_bare) {
        (true, _) => refusal("it is not an executable file", 126),
        (false, true) => refusal("not found in PATH or the working directory", 127),
        (false, false) => refusal("no such file", 127),
    })
}
