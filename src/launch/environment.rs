//! The environment that a rank starts with.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::path::Path;

use crate::client::call::Program;
use crate::client::environment::is_stale_variable;
use crate::error::{Result, invalid};
use crate::runtime::RankEnvironment;

/// An environment that can be changed in place, wherever it is kept.
pub trait EditableEnvironment {
    /// Whether a variable is set, even to nothing.
    fn contains(&self, name: &CStr) -> bool;
    /// Sets or replaces a variable.
    fn set(&mut self, name: &CStr, value: &CStr) -> Result<()>;
    /// Removes the variables whose names match.
    fn remove_matching(&mut self, matches: fn(&[u8]) -> bool);
}

/// Turns an inherited environment into a rank's.
///
/// What describes an outer job is dropped. Then come the variables that were `requested` for this program, the
/// rank's defaults where nothing is set, and last the variables through which the rank finds its node. This takes
/// no lock and allocates nothing by itself, so a forked child may call it.
pub fn merge(
    environment: &mut impl EditableEnvironment,
    requested: &[(CString, CString)],
    rank: &RankEnvironment,
) -> Result<()> {
    environment.remove_matching(is_stale_variable);
    for (name, value) in requested {
        environment.set(name, value)?;
    }
    for (name, value) in &rank.defaults {
        if !environment.contains(name) {
            environment.set(name, value)?;
        }
    }
    for (name, value) in &rank.variables {
        environment.set(name, value)?;
    }
    Ok(())
}

/// Strings of the form `NAME=value`, as `execve` takes them.
impl EditableEnvironment for Vec<CString> {
    fn contains(&self, name: &CStr) -> bool {
        self.iter().any(|entry| is_named(entry, name))
    }

    fn set(&mut self, name: &CStr, value: &CStr) -> Result<()> {
        let entry = [name.to_bytes(), b"=", value.to_bytes()].concat();
        let entry = CString::new(entry).map_err(|error| invalid(error.to_string()))?;
        self.retain(|entry| !is_named(entry, name));
        self.push(entry);
        Ok(())
    }

    fn remove_matching(&mut self, matches: fn(&[u8]) -> bool) {
        self.retain(|entry| {
            let mut halves = entry.to_bytes().split(|byte| *byte == b'=');
            !matches(halves.next().unwrap_or_default())
        });
    }
}

fn is_named(entry: &CStr, name: &CStr) -> bool {
    let (entry, name) = (entry.to_bytes(), name.to_bytes());
    entry.get(name.len()) == Some(&b'=') && entry.starts_with(name)
}

/// The variables that a spawn sets for a program, with its prefix applied: `bin` and `lib` go first in `PATH` and
/// `LD_LIBRARY_PATH`. `inherited` gives the value that a variable has if the spawn does not set it.
pub fn spawn_variables(
    program: &Program,
    inherited: impl Fn(&str) -> Option<OsString>,
) -> Vec<(OsString, OsString)> {
    let mut variables = program.environment.clone();
    let Some(prefix) = &program.prefix else {
        return variables;
    };
    for (name, folder) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
        let rest = match variables.iter().rfind(|(known, _)| known == name) {
            Some((_, value)) => value.clone(),
            None => inherited(name).unwrap_or_default(),
        };
        let mut value = Path::new(prefix).join(folder).into_os_string();
        // An empty element would mean the working directory.
        if !rest.is_empty() {
            value.extend([OsStr::new(":"), &rest]);
        }
        variables.retain(|(known, _)| known != name);
        variables.push((name.into(), value));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_overrides_defaults_but_not_the_ranks_identity() {
        let pair = |name: &CStr, value: &CStr| (name.to_owned(), value.to_owned());
        let rank = RankEnvironment {
            variables: vec![pair(c"PMI_RANK", c"3")],
            defaults: vec![pair(c"A", c"default"), pair(c"AB", c"default")],
            descriptor: -1,
        };
        let requested = [pair(c"PMIX_OWN", c"1"), pair(c"PMI_RANK", c"9")];
        let mut environment = vec![c"PMIX_OUTER=1".to_owned(), c"AB=".to_owned()];
        merge(&mut environment, &requested, &rank).unwrap();
        assert_eq!(
            environment,
            [c"AB=", c"PMIX_OWN=1", c"A=default", c"PMI_RANK=3"].map(CStr::to_owned)
        );
    }

    #[test]
    fn a_prefix_goes_first_in_both_paths() {
        let program = Program {
            prefix: Some("/opt/mpi".into()),
            ..Program::default()
        };
        let inherited = |name: &str| (name == "PATH").then(|| "/bin".into());
        assert_eq!(
            spawn_variables(&program, inherited),
            [
                ("PATH".into(), "/opt/mpi/bin:/bin".into()),
                ("LD_LIBRARY_PATH".into(), "/opt/mpi/lib".into())
            ]
        );
    }
}
