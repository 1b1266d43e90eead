//! `PMIx_Spawn`, and with it Open MPI's `MPI_Comm_spawn`, whose info keys arrive as directives.

use std::os::unix::ffi::OsStrExt;

use crate::client::call::{Call, Program, Question, Spawn};
use crate::client::environment::is_stale_variable;
use crate::client::session::{Effect, NodeInfo};
use crate::client::spawn_fields::{mapping_policy, os_string, parse_hosts, parse_variable};
use crate::error::Result;
use crate::job::Rank;
use crate::job::world::Namespace;
use crate::limits;
use crate::pmix::codec::{Integer, Reader, Writer};
use crate::pmix::constants::{data_type, rank};
use crate::pmix::hello::Client;
use crate::pmix::job_data::SharedJobData;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Pending, Request};
use crate::pmix::value::{Info, is_set};
use crate::util::text::one_line;

/// Open MPI gives its children this variable, and then waits for all of them to connect.
const PARENT_PORT: &str = "OMPI_PARENT_PORT";

/// Directives that we do not serve, and without which the wrong thing would run.
const REFUSED: &[&str] = &[
    keys::UNSET_ENVAR,
    keys::PREPEND_ENVAR,
    keys::APPEND_ENVAR,
    keys::FIRST_ENVAR,
    keys::COLOCATE_PROCS,
    keys::COSPAWN_APP,
    keys::FORKEXEC_AGENT,
    keys::DO_NOT_LAUNCH,
    keys::DEBUGGER_DAEMONS,
    keys::DEBUG_STOP_ON_EXEC,
    keys::DEBUG_STOP_IN_INIT,
    keys::DEBUG_STOP_IN_APP,
];

/// Directives that we do not serve, and without which the same programs still run.
const IGNORED: &[&str] = &[
    keys::MAPPER,
    keys::CPUS_PER_PROC,
    keys::CPU_LIST,
    keys::NO_PROCS_ON_HEAD,
    keys::PRELOAD_BIN,
    keys::PRELOAD_FILES,
    keys::SET_SESSION_CWD,
    keys::INDEX_ARGV,
    keys::RUNTIME_OPTIONS,
    keys::JOB_TIMEOUT,
    keys::JOB_RECOVERABLE,
    keys::JOB_CONTINUOUS,
    keys::MAX_RESTARTS,
    keys::NOTIFY_COMPLETION,
    keys::NOTIFY_JOB_EVENTS,
    keys::NOTIFY_PROC_TERMINATION,
    keys::NOTIFY_PROC_ABNORMAL_TERMINATION,
    keys::FWD_STDIN,
    keys::SPAWN_PTY,
    keys::OUTPUT_TO_FILE,
    keys::OUTPUT_TO_DIRECTORY,
    keys::IOF_OUTPUT_TO_FILE,
    keys::IOF_OUTPUT_TO_DIRECTORY,
];

/// What we can do about a directive.
enum Support {
    /// It is carried out, asks for what we do anyway, or means nothing to a launcher.
    Served,
    /// The ranks start without it, and the user gets a warning that names it like this.
    Ignored(String),
    /// The spawn fails, with a message that names it like this.
    Refused(String),
}

/// `PMIx_Spawn`: directives for all programs, then the programs, each with directives of its own.
pub fn handle_spawn(request: &mut Request<'_>) -> Handled {
    let size = request.reader.rest.len();
    let for_all = request.reader.infos()?;
    let shared_size = size - request.reader.rest.len();
    let programs = request.reader.list(read_program)?;
    // Each program gets its own copy of what the shared directives hold.
    let copies = shared_size.saturating_mul(programs.len());
    limits::check("bytes in a spawn", copies, limits::HEAD)?;

    let (spawn, ignored) = build_spawn(&for_all, programs);
    if let Some(ignored) = ignored {
        let text = format!("asked to spawn with {ignored}, which is not supported and was ignored");
        request.effects.push(Effect::Warn {
            topic: "spawn directive",
            text,
        });
    }
    Ok(Outcome::Call(
        Call::Ask(Question::Spawn(spawn)),
        Pending::Spawn,
    ))
}

/// The reply to a spawn: the new namespace's name and job data.
pub fn encode_namespace(
    client: Client,
    spawned: &Namespace,
    job_data: &SharedJobData,
    here: &NodeInfo,
) -> Writer {
    let mut reply = client.success();
    reply.raw(&job_data.encoded(spawned, client, here));
    reply
}

fn read_program(reader: &mut Reader) -> Result<(Program, Vec<Info>)> {
    let executable = reader.string()?;
    let arguments = reader.counted(Integer::INT, Reader::string)?;
    let variables = reader.counted(Integer::I32, Reader::string)?;
    let directory = reader.optional_string()?;
    let ranks = reader.integer(Integer::INT)?;
    let directives = reader.counted(Integer::SIZE, Reader::info)?;

    let mut program = Program {
        command: vec![os_string(&executable)],
        directory: directory.as_deref().map(os_string),
        ranks: u32::try_from(ranks).unwrap_or(0),
        ..Program::default()
    };
    // The first argument is the program's own name.
    for argument in arguments.iter().skip(1) {
        program.command.push(os_string(argument));
    }
    for assignment in variables {
        if let Some((name, value)) = parse_variable(&assignment)
            && !describes_the_parent(name.as_bytes())
        {
            program.environment.push((name, value));
        }
    }
    Ok((program, directives))
}

/// Open MPI copies all of its `OMPI_MCA_*` variables into the request, also those about itself.
fn describes_the_parent(name: &[u8]) -> bool {
    name.starts_with(b"OMPI_MCA_") && is_stale_variable(name)
}

/// Returns the spawn, and one of the directives that it ignores, if there are any.
fn build_spawn(for_all: &[Info], programs: Vec<(Program, Vec<Info>)>) -> (Spawn, Option<String>) {
    let mut spawn = Spawn::default();
    let mut ignored = None;
    for (mut program, own) in programs {
        // A program's own directives come last, and so win.
        for info in for_all.iter().chain(&own) {
            apply(info, &mut program);
        }
        for info in for_all.iter().chain(&own) {
            match support(info, &program) {
                Support::Served => {}
                Support::Ignored(name) => ignored = Some(name),
                Support::Refused(name) => spawn.refusal = Some(format!("{name} is not supported")),
            }
        }
        let has_port = program
            .environment
            .iter()
            .any(|(name, _)| name == PARENT_PORT);
        if has_port && !is_set(for_all, keys::NON_PMI) && !is_set(&own, keys::NON_PMI) {
            spawn.awaits_children = true;
        }
        spawn.programs.push(program);
    }
    (spawn, ignored)
}

/// Carries out a directive, if it is one of those that we serve.
fn apply(info: &Info, program: &mut Program) {
    if (info.key == keys::SET_ENVAR || info.key == keys::ADD_ENVAR)
        && let Some((data_type::ENVAR, mut reader)) = info.value.open()
        && let (Ok(name), Ok(value)) = (reader.string(), reader.string())
    {
        program
            .environment
            .push((os_string(&name), os_string(&value)));
    }
    let Some(value) = info.value.as_bytes() else {
        return;
    };
    match str::from_utf8(&info.key).unwrap_or_default() {
        keys::WDIR => program.directory = Some(os_string(&value)),
        keys::HOST => program.hosts = parse_hosts(&value),
        keys::HOSTFILE => program.hostfile = Some(os_string(&value)),
        keys::ADD_HOST => program.added_hosts.extend(parse_hosts(&value)),
        keys::ADD_HOSTFILE => program.added_hostfile = Some(os_string(&value)),
        keys::PREFIX => program.prefix = Some(os_string(&value)),
        keys::MAPBY | keys::PPR => program.map_by = Some(mapping_policy(&value)),
        _ => {}
    }
}

fn support(info: &Info, program: &Program) -> Support {
    let key = String::from_utf8_lossy(&info.key);
    let value = info.value.as_bytes().unwrap_or_default();
    let value = one_line(&String::from_utf8_lossy(&value)).to_lowercase();
    let policy = value.split(':').next().unwrap_or_default();
    let name = match &*key {
        keys::WDIR
        | keys::HOST
        | keys::HOSTFILE
        | keys::ADD_HOST
        | keys::ADD_HOSTFILE
        | keys::PREFIX
        | keys::MAPBY
        | keys::PPR
        | keys::SET_ENVAR
        | keys::ADD_ENVAR
        | keys::NON_PMI => return Support::Served,
        keys::BINDTO if policy == "none" => return Support::Served,
        keys::BINDTO => format!("the info key bind_to={value}"),
        // Ranks are numbered in the order in which they are placed.
        keys::RANKBY if policy == program.map_by.as_deref().unwrap_or("slot") => {
            return Support::Served;
        }
        keys::RANKBY => format!("the info key rank_by={value}"),
        keys::STDIN_TGT if names_no_rank(info) => return Support::Served,
        keys::STDIN_TGT => "standard input for spawned ranks".into(),
        key => {
            let is_known = REFUSED.contains(&key) || IGNORED.contains(&key);
            let matters = if is_known {
                info.value.is_true()
            } else {
                info.is_required()
            };
            if !matters {
                return Support::Served;
            }
            format!("the PMIx directive {}", one_line(key))
        }
    };
    if info.is_required() || REFUSED.contains(&&*key) {
        Support::Refused(name)
    } else {
        Support::Ignored(name)
    }
}

fn names_no_rank(info: &Info) -> bool {
    let target = info.value.as_number().map(|number| Rank(number as u32));
    target.is_some_and(|target| target >= rank::VALID && target != rank::WILDCARD)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pmix::constants::info_flag;
    use crate::pmix::value::Value;

    fn text(key: &'static str, value: &str) -> Info {
        Info::new(key, Value::string(value))
    }

    fn spawn_with(for_all: &[Info], own: &[Info]) -> Spawn {
        build(for_all, own).0
    }

    fn build(for_all: &[Info], own: &[Info]) -> (Spawn, Option<String>) {
        let program = Program {
            command: vec!["child".into()],
            environment: vec![(PARENT_PORT.into(), "port".into())],
            ..Program::default()
        };
        build_spawn(for_all, vec![(program, own.to_vec())])
    }

    #[test]
    fn placement_directives_reach_the_launcher() {
        let for_all = [text(keys::PREFIX, "/opt/mpi"), text(keys::HOST, "n9")];
        let own = [
            text(keys::HOST, "n1:2, n2"),
            text(keys::HOSTFILE, "hosts"),
            text(keys::ADD_HOST, "n3:4"),
            text(keys::ADD_HOSTFILE, "more"),
        ];
        let spawn = spawn_with(&for_all, &own);
        assert_eq!(spawn.refusal, None);
        let program = &spawn.programs[0];
        assert_eq!(program.command, ["child"]);
        assert_eq!(program.prefix, Some("/opt/mpi".into()));
        assert_eq!(program.hosts, ["n1:2", "n2"]);
        assert_eq!(program.hostfile, Some("hosts".into()));
        assert_eq!(program.added_hosts, ["n3:4"]);
        assert_eq!(program.added_hostfile, Some("more".into()));
    }

    #[test]
    fn both_open_mpis_spellings_give_one_policy() {
        for (key, sent, policy) in [
            (keys::PPR, "2:n", "ppr:2:node"),
            (keys::PPR, "1:socket", "ppr:1:socket"),
            (keys::MAPBY, "PPR:2:NODE", "ppr:2:node"),
            (keys::MAPBY, "node:OVERSUBSCRIBE", "node:oversubscribe"),
            (keys::MAPBY, "seq:FILE=/Hosts", "seq:file=/Hosts"),
        ] {
            let spawn = spawn_with(&[text(key, sent)], &[]);
            assert_eq!(spawn.programs[0].map_by.as_deref(), Some(policy));
        }
    }

    #[test]
    fn what_is_not_served_is_named_and_refused_if_required() {
        let flag = |key, on: bool| Info::new(key, Value::number(data_type::BOOL, on));
        let stdin = |rank: u32| Info::new(keys::STDIN_TGT, Value::number(data_type::UINT32, rank));
        for (mut directive, named) in [
            (text(keys::BINDTO, "core"), "bind_to=core"),
            (text(keys::RANKBY, "node"), "rank_by=node"),
            (flag(keys::NOTIFY_COMPLETION, true), keys::NOTIFY_COMPLETION),
            (stdin(0), "standard input"),
        ] {
            let (spawn, ignored) = build(&[directive.clone()], &[]);
            assert_eq!(spawn.refusal, None);
            assert!(ignored.unwrap().contains(named));
            directive.flags = info_flag::REQD;
            let refusal = spawn_with(&[directive], &[]).refusal.unwrap();
            assert!(refusal.contains(named), "{refusal}");
        }
        let harmless = [
            text(keys::BINDTO, "NONE"),
            text(keys::RANKBY, "slot"),
            flag(keys::PRELOAD_BIN, false),
            stdin(u32::MAX),
            text("a.hint", "ignored"),
        ];
        let (spawn, ignored) = build(&harmless, &[]);
        assert_eq!((spawn.refusal, ignored), (None, None));
        let dry_run = flag(keys::DO_NOT_LAUNCH, true);
        assert!(spawn_with(&[dry_run], &[]).refusal.is_some());
    }

    #[test]
    fn a_parent_awaits_only_mpi_children() {
        assert!(spawn_with(&[], &[]).awaits_children);
        let not_mpi = Info::new(keys::NON_PMI, Value::number(data_type::BOOL, true));
        assert!(!spawn_with(&[not_mpi], &[]).awaits_children);
    }
}
