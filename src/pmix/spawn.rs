//! A PMIx spawn request.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::codec::{Integer, Reader};
use super::value::{Info, Value, find, types};
use crate::client::call::{Program, Spawn};
use crate::error::{ErrorKind, Result};

/// Reads the request after its command.
pub fn decode(reader: &mut Reader) -> Result<Spawn> {
    let for_all = reader.infos()?;
    let programs = reader.list(|reader| program(reader, &for_all))?;
    let mut variables = programs.iter().flat_map(|program| &program.environment);
    Ok(Spawn {
        awaits_children: variables.any(|(name, _)| name == "OMPI_PARENT_PORT"),
        programs,
        ..Spawn::default()
    })
}

fn program(reader: &mut Reader, for_all: &[Info]) -> Result<Program> {
    let strings = |reader: &mut Reader, count| {
        reader
            .count(count)
            .and_then(|count| reader.repeat(count, Reader::string))
    };
    let (executable, arguments) = (reader.string()?, strings(reader, Integer::INT)?);
    let (variables, directory) = (strings(reader, Integer::I32)?, reader.optional_string()?);
    let ranks = u32::try_from(reader.integer(Integer::INT)?).unwrap_or(0);
    let own = reader
        .count(Integer::SIZE)
        .and_then(|count| reader.repeat(count, Reader::info))?;
    let string = |key| {
        find(&own, key)
            .or(find(for_all, key))
            .and_then(Value::as_bytes)
    };

    let mut program = Program {
        ranks,
        directory: string("pmix.wdir").or(directory).as_deref().map(os),
        ..Program::default()
    };
    program.command.push(match string("pmix.prefix") {
        Some(prefix) => Path::new(&os(&prefix)).join(os(&executable)).into(),
        None => os(&executable),
    });
    program
        .command
        .extend(arguments.iter().skip(1).map(|argument| os(argument)));
    program.set_hosts(&string("pmix.host").unwrap_or_default());
    variables
        .iter()
        .for_each(|variable| program.set_variable(variable));
    for info in for_all.iter().chain(&own) {
        match (&info.key[..], info.value.open()) {
            (
                b"pmix.hostfile" | b"pmix.addhost" | b"pmix.addhostfile" | b"pmix.envar.prepnd"
                | b"pmix.envar.appnd" | b"pmix.envar.unset",
                _,
            ) => {
                return Err(ErrorKind::Unsupported.because(format!(
                    "{} is not served",
                    String::from_utf8_lossy(&info.key)
                )));
            }
            (_, Some((types::VARIABLE, mut reader))) => program
                .environment
                .push((os(&reader.string()?), os(&reader.string()?))),
            _ => {}
        }
    }
    Ok(program)
}

fn os(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).into()
}
