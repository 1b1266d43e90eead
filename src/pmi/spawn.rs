//! A PMI spawn request. The dialects differ only in the names of its fields.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;

use super::wire::{Dialect, Message};
use crate::client::call::{Program, Spawn};
use crate::error::{ErrorKind, Result};

/// Adds a message's programs to a spawn. PMI-1 sends a message for each, PMI-2 one for all.
pub fn extend(spawn: &mut Spawn, message: &Message) -> Result<()> {
    let mut key = Bytes::new();
    for (name, value) in &message.fields {
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        if name
            == if message.dialect == Dialect::One {
                "mcmd"
            } else {
                "subcmd"
            }
        {
            spawn.programs.push(Program {
                command: vec![OsStr::from_bytes(value).into()],
                ..Program::default()
            });
        }
        match (name, spawn.programs.last_mut()) {
            ("preput_key" | "ppkey" | "info_key" | "infokey", _) => key = value.clone(),
            ("preput_val" | "ppval", _) => spawn.preset.push((key.clone(), value.clone())),
            ("execname", Some(program)) => program.command[0] = OsStr::from_bytes(value).into(),
            ("arg" | "argv", Some(program)) => {
                program.command.push(OsStr::from_bytes(value).into())
            }
            ("nprocs" | "maxprocs", Some(program)) => {
                program.ranks = String::from_utf8_lossy(value).parse().unwrap_or(0)
            }
            ("info_val" | "infoval", Some(program)) => apply(program, &key, value)?,
            _ => {}
        }
    }
    Ok(())
}

/// MPI lets an implementation ignore info keys, but not place ranks where the user did not ask.
fn apply(program: &mut Program, key: &[u8], value: &[u8]) -> Result<()> {
    match key {
        b"wdir" => program.directory = Some(OsStr::from_bytes(value).into()),
        b"host" | b"hosts" => program.set_hosts(value),
        b"env" => value
            .split(|byte| *byte == b'\n')
            .for_each(|variable| program.set_variable(variable)),
        b"path" => {
            program.command[0] = Path::new(OsStr::from_bytes(value))
                .join(&program.command[0])
                .into()
        }
        b"hostfile" => {
            return Err(
                ErrorKind::Unsupported.because("the hostfile info key is not served; use host")
            );
        }
        _ => {}
    }
    Ok(())
}
