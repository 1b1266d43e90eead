//! The programs that a spawn event lists.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use super::pointer::{Backed, Strings, c_string};
use crate::Program;
use crate::error::{ErrorKind, Result};
use crate::launch::{environment, hosts};

/// One program of a spawn. Only the library makes one, so later versions may add fields.
#[repr(C)]
pub struct ProgramRecord {
    /// The number of ranks.
    pub ranks: u32,
    /// The executable and its arguments, up to a NULL.
    pub command: *const *mut c_char,
    /// NAME=value strings up to a NULL, for rollcall_node_prepare_spawned_rank. If the spawn names an
    /// installation prefix, they include this process's PATH and LD_LIBRARY_PATH with that put first.
    pub environment: *const *mut c_char,
    /// The working directory, or NULL.
    pub directory: *const c_char,
    /// The names of the hosts that it may run on, up to a NULL; any host if there is none.
    pub hosts: *const *mut c_char,
}

/// What the pointers of a [`ProgramRecord`] lead into.
pub(super) struct ProgramBacking {
    command: Strings,
    environment: Strings,
    directory: Option<CString>,
    hosts: Strings,
    /// Empty if there is none.
    mapping: CString,
    is_mapping_read: bool,
}

pub(super) type BackedProgram = Backed<ProgramRecord, ProgramBacking>;

impl BackedProgram {
    /// Fails if the program asks for hosts in a way that the record cannot show. The launcher would
    /// otherwise start it in the wrong place, and report success.
    pub(super) fn from_program(program: &Program) -> Result<Self> {
        let unsupported = |key| {
            Err(ErrorKind::Unsupported.because(format!(
                "this launcher does not support the info key {key}; name hosts of the job with the key host"
            )))
        };
        if program.hostfile.is_some() {
            return unsupported("hostfile");
        }
        if !program.added_hosts.is_empty() {
            return unsupported("add-host");
        }
        if program.added_hostfile.is_some() {
            return unsupported("add-hostfile");
        }

        let mut names = Vec::new();
        for entry in &program.hosts {
            names.extend(hosts::parse_list(entry)?.into_iter().map(|host| host.name));
        }
        let mut variables = Vec::new();
        for (name, value) in environment::spawn_variables(program, |name| std::env::var_os(name)) {
            variables.push([name.as_bytes(), b"=", value.as_bytes()].concat());
        }
        let directory = program.directory.as_ref();
        let backing = ProgramBacking {
            command: Strings::new(program.command.iter().map(|word| word.as_bytes())),
            environment: Strings::new(variables),
            directory: directory.map(|directory| c_string(directory.as_bytes())),
            hosts: Strings::new(names),
            mapping: c_string(program.map_by.as_deref().unwrap_or_default()),
            is_mapping_read: false,
        };
        let record = ProgramRecord {
            ranks: program.ranks,
            command: backing.command.as_pointer(),
            environment: backing.environment.as_pointer(),
            directory: backing.directory.as_deref().map_or(null(), CStr::as_ptr),
            hosts: backing.hosts.as_pointer(),
        };
        Ok(Self { record, backing })
    }

    /// The mapping, which from now on is the launcher's to follow.
    pub(super) fn read_mapping(&mut self) -> &CStr {
        self.backing.is_mapping_read = true;
        &self.backing.mapping
    }

    /// A mapping that the launcher has not seen, and so cannot have followed.
    pub(super) fn unread_mapping(&self) -> Option<&CStr> {
        let mapping = self.backing.mapping.as_c_str();
        (!self.backing.is_mapping_read && !mapping.is_empty()).then_some(mapping)
    }
}

#[cfg(test)]
mod tests {
    use super::super::pointer::strings;
    use super::*;

    #[test]
    fn c_sees_bare_host_names_and_the_prefix() {
        let program = Program {
            hosts: vec!["n1:2".into(), "n2".into()],
            environment: vec![("PATH".into(), "/bin".into())],
            prefix: Some("/opt/mpi".into()),
            ..Program::default()
        };
        let backed = BackedProgram::from_program(&program).unwrap();
        // SAFETY: the record's pointers lead into its backing, which is alive.
        unsafe {
            assert!(strings(backed.record.hosts).eq([c"n1", c"n2"]));
            assert!(strings(backed.record.environment).any(|set| set == c"PATH=/opt/mpi/bin:/bin"));
        }
    }

    #[test]
    fn hosts_that_c_would_not_see_are_refused_by_their_key() {
        let refusal = |change: fn(&mut Program)| {
            let mut program = Program::default();
            change(&mut program);
            BackedProgram::from_program(&program).err().unwrap().message
        };
        assert!(refusal(|program| program.hostfile = Some("f".into())).contains("key hostfile;"));
        assert!(refusal(|program| program.added_hosts.push("n9".into())).contains("key add-host;"));
        assert!(
            refusal(|program| program.added_hostfile = Some("f".into())).contains("add-hostfile")
        );
    }
}
