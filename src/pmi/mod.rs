//! The server side of PMI-1 and PMI-2, on the descriptor that a rank inherits.
//!
//! Their gets name no rank, so every barrier collects. The descriptor outlives a program: after
//! `finalize`, the next one in the rank's shell may `init` again.

mod spawn;
pub mod wire;

use std::collections::BTreeMap;

use bytes::Bytes;

use self::wire::{Decoder, Dialect, Message};
use crate::client::call::{
    Answer, Call, Collect, Fence, Get, KeyValue, Operation, Owner, Question, Reply, Scope, Spawn,
    Wait,
};
use crate::client::session::{self, Context, Effect, NodeInfo};
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::job::Rank;
use crate::job::participants::Participants;
use crate::limits;
use crate::pmix::value::Value;

/// Clients size their buffers by these, and older ones cannot read a longer line.
const LONGEST_VALUE: usize = 1024;
const LONGEST_KEY: usize = 64;
const LONGEST_NAME: usize = 256;

/// A reply that waits for the node's answer.
#[derive(Debug)]
struct Pending {
    reply: Message,
    then: Then,
}

#[derive(Debug)]
enum Then {
    Nothing,
    /// Adds the value that was read.
    Value,
    /// The ring: after its fence, reads the left neighbour, then the right.
    Ring {
        round: u32,
        step: usize,
    },
}

/// One rank's descriptor.
#[derive(Debug)]
pub struct Session {
    rank: Rank,
    decoder: Decoder,
    pending: BTreeMap<u32, Pending>,
    last_tag: u32,
    spawn: Spawn,
    spawn_bytes: usize,
    rings: u32,
}

impl session::Session for Session {
    fn handle_bytes(&mut self, bytes: &[u8], context: &mut Context<'_>) -> Result<()> {
        self.receive(bytes, context.here, context.effects)
    }

    fn handle_reply(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()> {
        self.answer(tag, reply, context.here, context.effects);
        Ok(())
    }
}

impl Session {
    /// The descriptor is the rank's own, so the client need not say who it is.
    pub fn new(rank: Rank) -> Self {
        Self {
            rank,
            decoder: Decoder::default(),
            pending: BTreeMap::new(),
            last_tag: 0,
            spawn: Spawn::default(),
            spawn_bytes: 0,
            rings: 0,
        }
    }

    /// Takes bytes from the client. After an error the connection is of no more use.
    pub fn receive(
        &mut self,
        mut bytes: &[u8],
        here: &NodeInfo,
        effects: &mut Vec<Effect>,
    ) -> Result<()> {
        while let Some(request) = self.decoder.next(&mut bytes)? {
            tracing::trace!(
                rank = self.rank.0,
                command = request.command(),
                "PMI request"
            );
            limits::check("unanswered requests", self.pending.len(), limits::PENDING)?;
            if let Err(error) = self.request(&request, here, effects) {
                send(failed(reply_to(&request), &error), effects);
            }
        }
        Ok(())
    }

    /// Takes the node's answer to a call.
    pub fn answer(&mut self, tag: u32, answer: Reply, here: &NodeInfo, effects: &mut Vec<Effect>) {
        let Some(Pending { reply, then }) = self.pending.remove(&tag) else {
            return;
        };
        let text = |entry: Option<&KeyValue>| {
            entry.and_then(|entry| Value(entry.value.clone()).as_bytes())
        };
        let value = match &answer {
            Ok(Answer::Values { entries, .. }) => text(entries.first()),
            Ok(Answer::Names(names)) => text(names.first().map(|name| &name.entry)),
            _ => None,
        };
        let reply = match (then, answer) {
            (
                Then::Value,
                Ok(_)
                | Err(Error {
                    kind: ErrorKind::NotFound,
                    ..
                }),
            ) => found(reply, value),
            (_, Err(error)) => failed(reply, &error),
            (Then::Ring { round, step }, Ok(_)) => {
                let sides = ["ring-left", "ring-right"];
                let reply = step.checked_sub(1).into_iter().fold(reply, |reply, side| {
                    reply.with(sides[side], value.clone().unwrap_or_default())
                });
                let size = here.namespace.layout.size();
                let Some(neighbour) = [self.rank.0 + size - 1, self.rank.0 + 1]
                    .get(step)
                    .map(|rank| Rank(rank % size))
                else {
                    return send(reply, effects);
                };
                // Our left is what that neighbour offers to its right.
                let get = read(
                    Owner::Process(here.namespace.process(neighbour)),
                    ring_key(round, sides[1 - step]),
                    Wait::Briefly,
                );
                return self.call(
                    get,
                    reply,
                    Then::Ring {
                        round,
                        step: step + 1,
                    },
                    effects,
                );
            }
            // libpmi2 and MPICH look for a port under different names.
            (_, Ok(Answer::Names(_))) if reply.dialect == Dialect::Two => {
                let port = value.unwrap_or_default();
                reply
                    .with("found", "TRUE")
                    .with("value", &port)
                    .with("port", &port)
            }
            (_, Ok(Answer::Names(_))) => reply.with("port", value.unwrap_or_default()),
            (_, Ok(Answer::Namespace(spawned))) => reply.with("jobid", &spawned.name),
            (_, Ok(_)) => reply,
        };
        send(reply, effects);
    }

    fn call(&mut self, call: Call, reply: Message, then: Then, effects: &mut Vec<Effect>) {
        self.last_tag = self.last_tag.checked_add(1).unwrap_or(1);
        self.pending.insert(self.last_tag, Pending { reply, then });
        effects.push(Effect::Call(self.last_tag, call));
    }

    fn request(
        &mut self,
        request: &Message,
        here: &NodeInfo,
        effects: &mut Vec<Effect>,
    ) -> Result<()> {
        let (mut reply, mut then) = (reply_to(request), Then::Nothing);
        let namespace = &here.namespace;
        let name = || {
            request.require(if request.dialect == Dialect::One {
                "service"
            } else {
                "name"
            })
        };
        let call = match request.command() {
            "init" => {
                // 1.2 adds barriers over subsets.
                let (version, subversion) = match (
                    request.number("pmi_version"),
                    request.number("pmi_subversion"),
                ) {
                    (Some(1), Some(2..)) => ("1", "2"),
                    (Some(1), _) => ("1", "1"),
                    _ => ("2", "0"),
                };
                reply = reply
                    .with("pmi_version", version)
                    .with("pmi_subversion", subversion);
                Call::Join(self.rank)
            }
            "initack" => {
                let settings = [
                    ("size", namespace.layout.size()),
                    ("rank", self.rank.0),
                    ("debug", 0),
                ];
                send(Message::new(Dialect::One, "initack"), effects);
                for (name, value) in settings {
                    let set = Message::new(Dialect::One, "set").with(name, value.to_string());
                    send(set, effects);
                }
                return Ok(());
            }
            "finalize" => Call::Finalize,
            "abort" => {
                let status = request.number("exitcode").unwrap_or(1) as i32;
                let message = request
                    .get("message")
                    .or(request.get("msg"))
                    .cloned()
                    .unwrap_or_default();
                effects.push(Effect::Call(
                    0,
                    Call::Abort {
                        status,
                        message: String::from_utf8_lossy(&message).into(),
                    },
                ));
                return Ok(());
            }
            "put" | "kvs-put" => write(
                Scope::Global,
                request.require("key")?,
                &request.require("value")?,
            ),
            "info-putnodeattr" => write(
                Scope::Local,
                node_key(&request.require("key")?),
                &request.require("value")?,
            ),
            "info-getnodeattr" => {
                let waits = request
                    .get("wait")
                    .is_some_and(|wait| wait.eq_ignore_ascii_case(b"true"));
                then = Then::Value;
                read(
                    Owner::Neighbour,
                    node_key(&request.require("key")?),
                    if waits { Wait::Forever } else { Wait::No },
                )
            }
            "get" | "kvs-get" | "info-getjobattr" => {
                let key = request.require("key")?;
                let job = request
                    .get("kvsname")
                    .or(request.get("jobid"))
                    .map(|job| String::from_utf8_lossy(job));
                let job = job
                    .and_then(|job| here.world.named(&job))
                    .unwrap_or(namespace);
                if let Some(value) = attribute(&key, self.rank, here) {
                    send(found(reply, Some(value)), effects);
                    return Ok(());
                }
                then = Then::Value;
                read(Owner::Any(job.id), key, Wait::No)
            }
            "barrier_in" | "kvs-fence" => match request.get("group") {
                Some(group) => {
                    let (participants, tag) = self.group(group, here)?;
                    reply = reply.with("tag", &tag);
                    fence(
                        Operation::Named("barrier", tag),
                        participants,
                        Collect::Always,
                    )
                }
                None => fence(
                    Operation::Plain,
                    Participants::all(namespace),
                    Collect::Always,
                ),
            },
            "ring" => {
                self.rings += 1;
                for side in ["ring-left", "ring-right"] {
                    effects.push(Effect::Call(
                        0,
                        write(
                            Scope::Global,
                            ring_key(self.rings, side),
                            &request.require(side)?,
                        ),
                    ));
                }
                (reply, then) = (
                    reply.with("ring-count", self.rank.to_string()),
                    Then::Ring {
                        round: self.rings,
                        step: 0,
                    },
                );
                fence(
                    Operation::Named("ring", Bytes::new()),
                    Participants::all(namespace),
                    Collect::No,
                )
            }
            "publish_name" | "name-publish" => {
                let entry = KeyValue {
                    key: name()?,
                    value: Value::string(request.require("port")?).0,
                };
                Call::Ask(Question::Publish {
                    entries: vec![entry],
                    once: false,
                    exchange: false,
                })
            }
            "unpublish_name" | "name-unpublish" => Call::Ask(Question::Unpublish(vec![name()?])),
            "lookup_name" | "name-lookup" => Call::Ask(Question::Lookup(vec![name()?], Wait::No)),
            "spawn" => match self.gather_spawn(request)? {
                Some(spawn) => Call::Ask(Question::Spawn(spawn)),
                None => return Ok(()),
            },
            "job-connect" => {
                reply = reply.with("kvscopy", "FALSE");
                let job = String::from_utf8_lossy(&request.require("jobid")?).into_owned();
                Call::Ask(Question::Namespace(job))
            }
            command => {
                send(self.describe(command, reply, here)?, effects);
                return Ok(());
            }
        };
        self.call(call, reply, then, effects);
        Ok(())
    }

    /// Answers the commands that only ask about the job.
    fn describe(&self, command: &str, reply: Message, here: &NodeInfo) -> Result<Message> {
        let namespace = &here.namespace;
        let program = namespace.layout.program_of(self.rank.0).0.to_string();
        Ok(match command {
            "get_maxes" => {
                let maxes = [
                    ("kvsname_max", LONGEST_NAME),
                    ("keylen_max", LONGEST_KEY),
                    ("vallen_max", LONGEST_VALUE),
                ];
                maxes.into_iter().fold(reply, |reply, (key, most)| {
                    reply.with(key, most.to_string())
                })
            }
            "get_universe_size" => reply.with("size", namespace.universe.to_string()),
            "get_appnum" => reply.with("appnum", program),
            "get_my_kvsname" => reply.with("kvsname", &namespace.name),
            "job-getid" => reply.with("jobid", &namespace.name),
            "job-disconnect" => reply,
            "fullinit" => {
                let reply = reply
                    .with("pmi-version", "2")
                    .with("pmi-subversion", "0")
                    .with("appnum", program);
                let reply = reply
                    .with("rank", self.rank.to_string())
                    .with("size", namespace.layout.size().to_string());
                let reply = reply.with("debugged", "FALSE").with("pmiverbose", "FALSE");
                namespace.parent.iter().fold(reply, |reply, (parent, _)| {
                    reply.with("spawner-jobid", parent)
                })
            }
            _ => return Err(ErrorKind::Unsupported.because("the command is not served")),
        })
    }

    /// Reads `WORLD:tag`, `NODE:tag` or `0,2,4:tag`.
    fn group(&self, group: &Bytes, here: &NodeInfo) -> Result<(Participants, Bytes)> {
        let text = String::from_utf8_lossy(group);
        let (members, tag) = text.split_once(':').unwrap_or((&text, "0"));
        let ranks: Vec<Rank> = match members {
            "WORLD" => return Ok((Participants::all(&here.namespace), tag.to_owned().into())),
            "NODE" => here.namespace.ranks_on(here.node).collect(),
            _ => members
                .split(',')
                .map(|rank| {
                    rank.parse()
                        .map(Rank)
                        .map_err(|_| invalid("a malformed group"))
                })
                .collect::<Result<_>>()?,
        };
        Ok((
            Participants::of(ranks.into_iter().map(|rank| here.namespace.process(rank))),
            tag.to_owned().into(),
        ))
    }

    /// Returns the spawn once its last message is in. Only that one is answered.
    fn gather_spawn(&mut self, request: &Message) -> Result<Option<Spawn>> {
        let mut spawn = std::mem::take(&mut self.spawn);
        let bytes = std::mem::take(&mut self.spawn_bytes)
            + request
                .fields
                .iter()
                .map(|(_, value)| 64 + value.len())
                .sum::<usize>();
        limits::check("bytes in a spawn", bytes, limits::VALUE)?;
        spawn::extend(&mut spawn, request)?;
        if request.number("spawnssofar") >= request.number("totspawns") {
            spawn.awaits_children = !spawn.preset.is_empty();
            return Ok(Some(spawn));
        }
        (self.spawn, self.spawn_bytes) = (spawn, bytes);
        Ok(None)
    }
}

/// The keys that the launcher provides.
fn attribute(key: &[u8], rank: Rank, here: &NodeInfo) -> Option<Bytes> {
    let namespace = &here.namespace;
    match key {
        // Without a mapping, MPICH finds its neighbours by host name.
        b"PMI_process_mapping" => Some(namespace.layout.process_mapping())
            .filter(|mapping| mapping.len() < LONGEST_VALUE)
            .map(Bytes::from),
        b"PMI_hwloc_xmlfile" => here.topology_file(rank).cloned().map(Bytes::from),
        b"universeSize" => Some(namespace.universe.to_string().into()),
        _ => namespace
            .preset
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.clone()),
    }
}

fn write(scope: Scope, key: Bytes, value: &[u8]) -> Call {
    Call::Commit(vec![(
        scope,
        KeyValue {
            key,
            value: Value::string(value).0,
        },
    )])
}

fn read(owner: Owner, key: Bytes, wait: Wait) -> Call {
    Call::Get(Get {
        owner,
        key: Some(key),
        wait,
        refresh: false,
        others_since: None,
    })
}

fn fence(operation: Operation, participants: Participants, collect: Collect) -> Call {
    Call::Fence(Fence {
        operation,
        participants,
        collect,
        timeout: None,
    })
}

fn node_key(key: &[u8]) -> Bytes {
    [b"pmi node attribute ", key].concat().into()
}

fn ring_key(round: u32, side: &str) -> Bytes {
    format!("pmi {side} {round}").into()
}

/// The start of a request's reply.
fn reply_to(request: &Message) -> Message {
    let command = match (request.dialect, request.command()) {
        (Dialect::Two, command) => format!("{command}-response"),
        (_, "init") => "response_to_init".into(),
        (_, "finalize") => "finalize_ack".into(),
        (_, "barrier_in") => "barrier_out".into(),
        (_, command) => match command.strip_prefix("get_") {
            Some(subject) => subject.into(),
            None => format!("{}_result", command.trim_end_matches("_name")),
        },
    };
    let reply = Message::new(request.dialect, &command).with("rc", "0");
    request
        .get("thrid")
        .into_iter()
        .fold(reply, |reply, thread| reply.with("thrid", thread))
}

fn found(reply: Message, value: Option<Bytes>) -> Message {
    match (reply.dialect, value) {
        (Dialect::One, Some(value)) => reply.with("value", value),
        (Dialect::One, None) => failed(reply, &ErrorKind::NotFound.because("key not found")),
        (Dialect::Two, Some(value)) => reply.with("found", "TRUE").with("value", value),
        (Dialect::Two, None) => reply.with("found", "FALSE"),
    }
}

fn failed(mut reply: Message, error: &Error) -> Message {
    reply.fields[1].1 = "-1".into();
    let message: String = error.message.chars().take(200).collect();
    match reply.dialect {
        Dialect::One => reply.with("msg", message.replace([' ', '='], "_")),
        Dialect::Two => reply.with("errmsg", message),
    }
}

fn send(reply: Message, effects: &mut Vec<Effect>) {
    effects.push(Effect::Write(vec![reply.encode()]));
}
