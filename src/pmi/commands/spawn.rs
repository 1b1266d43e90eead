//! Spawn. PMI-1 sends a message for each program, and PMI-2 one for all.

use std::path::Path;

use bytes::Bytes;

use crate::client::call::{Answer, Call, Program, Question, Spawn};
use crate::client::spawn_fields::{mapping_policy, os_string, parse_hosts, parse_variable};
use crate::error::Result;
use crate::limits;
use crate::pmi::names::field;
use crate::pmi::request::{Outcome, Pending, Request};
use crate::pmi::wire::{Dialect, PmiMessage};

/// A spawn whose last message has not come yet.
#[derive(Debug, Default)]
pub struct PartialSpawn {
    spawn: Spawn,
    bytes: usize,
}

impl PartialSpawn {
    pub fn held_bytes(&self) -> usize {
        self.bytes
    }
}

/// Takes one message of a spawn. Only the last is answered.
pub fn handle_spawn(request: &mut Request<'_>, partial: &mut PartialSpawn) -> Result<Outcome> {
    let message = request.message;
    let PartialSpawn {
        mut spawn,
        mut bytes,
    } = std::mem::take(partial);
    bytes += message.held_bytes();
    limits::check("bytes in a spawn", bytes, limits::HEAD)?;
    add_programs(&mut spawn, message);
    if message.number(field::PROGRAMS_SO_FAR) < message.number(field::PROGRAMS_IN_ALL) {
        *partial = PartialSpawn { spawn, bytes };
        return Ok(Outcome::NoReply);
    }
    // `MPI_Comm_spawn` leaves its children the port on which it then waits for them.
    spawn.awaits_children = !spawn.preset.is_empty();
    Ok(Outcome::Call(
        Call::Ask(Question::Spawn(spawn)),
        Pending::Spawn,
    ))
}

/// Replies to a spawn with the new job's name.
pub fn handle_spawned(request: &mut Request<'_>, answer: Answer) -> Result<Outcome> {
    let mut reply = request.success();
    if let Answer::Namespace(spawned) = answer {
        reply = reply.with(field::PMI2_JOB, &spawned.name);
    }
    Ok(Outcome::Reply(reply))
}

fn add_programs(spawn: &mut Spawn, message: &PmiMessage) {
    let begins_program = match message.dialect {
        Dialect::One => field::PMI1_PROGRAM,
        Dialect::Two => field::PMI2_PROGRAM,
    };
    // A key and its value are two fields, one after the other.
    let mut key = Bytes::new();
    for (numbered, value) in &message.fields {
        let name = numbered.trim_end_matches(|last: char| last.is_ascii_digit() || last == '_');
        match name {
            _ if name == begins_program => spawn.programs.push(Program {
                command: vec![os_string(value)],
                ..Program::default()
            }),
            field::PMI1_PRESET_KEY | field::PMI2_PRESET_KEY => key = value.clone(),
            field::PMI1_INFO_KEY | field::PMI2_INFO_KEY => key = value.clone(),
            field::PMI1_PRESET_VALUE | field::PMI2_PRESET_VALUE => {
                spawn.preset.push((key.clone(), value.clone()));
            }
            _ => {
                if let Some(program) = spawn.programs.last_mut() {
                    apply_field(program, name, &key, value);
                }
            }
        }
    }
}

fn apply_field(program: &mut Program, name: &str, info_key: &[u8], value: &[u8]) {
    match name {
        field::EXECUTABLE => program.command[0] = os_string(value),
        field::PMI1_ARGUMENT | field::PMI2_ARGUMENT => program.command.push(os_string(value)),
        field::PMI1_RANKS | field::PMI2_RANKS => {
            program.ranks = String::from_utf8_lossy(value).parse().unwrap_or(0);
        }
        field::PMI1_INFO_VALUE | field::PMI2_INFO_VALUE => apply_info(program, info_key, value),
        _ => {}
    }
}

/// Carries out one of `MPI_Comm_spawn`'s info keys. MPI lets us ignore those that we do not know.
fn apply_info(program: &mut Program, key: &[u8], value: &[u8]) {
    match key {
        b"wdir" => program.directory = Some(os_string(value)),
        b"host" | b"hosts" => program.hosts = parse_hosts(value),
        b"hostfile" => program.hostfile = Some(os_string(value)),
        b"add-host" => program.added_hosts.extend(parse_hosts(value)),
        b"add-hostfile" => program.added_hostfile = Some(os_string(value)),
        b"map_by" => program.map_by = Some(mapping_policy(value)),
        b"npernode" => program.map_by = Some(mapping_policy(&[value, b":node"].concat())),
        b"env" => {
            let lines = value.split(|byte| *byte == b'\n');
            program.environment.extend(lines.filter_map(parse_variable));
        }
        b"path" => {
            let executable = Path::new(&os_string(value)).join(&program.command[0]);
            program.command[0] = executable.into();
        }
        _ => {}
    }
}
