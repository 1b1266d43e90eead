//! From a client's request to a call, or straight to its reply.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::codec::{Integer, Reader};
use super::job_data::{job_keys, rank_keys};
use super::replies::{Pending, QUALIFIED, qualified_key};
use super::value::{Info, QUALIFIER, Value, find, is_set, types};
use super::{Context, LOCAL_NODE, Session, UNDEFINED, WILDCARD, spawn};
use crate::client::call::{
    Call, Cleanup, Collect, Fence, Get, KeyValue, Notification, Operation, Owner, Print, Question,
    Scope, Sweep, Wait,
};
use crate::client::session::{Effect, NodeInfo};
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::job::Rank;
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::limits;
use crate::util::chunks::Chunks;
use crate::util::text::commas;

/// What becomes of a request.
enum Outcome {
    Call(Call, Pending),
    /// Success, and what follows the status.
    Reply(Chunks),
    /// Already dealt with.
    Done,
}

/// Why a request cannot go ahead.
enum Obstacle {
    Error(Error),
    /// It names a namespace that the hub may know.
    Unknown(String),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

type Attempt<T> = std::result::Result<T, Obstacle>;

fn plain(call: Call) -> Attempt<Outcome> {
    Ok(Outcome::Call(call, Pending::Status))
}

impl Session {
    pub(super) fn request(
        &mut self,
        tag: u32,
        body: Bytes,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let size = body.len();
        match self.decode(tag, &mut Reader::new(body.clone(), self.encoding), context) {
            // The store has a limit of its own.
            Ok(Outcome::Call(call @ Call::Commit(_), pending)) => {
                return self.call(tag, call, (pending, 0), context);
            }
            Ok(Outcome::Call(call, pending)) => {
                return self.call(tag, call, (pending, size), context);
            }
            Err(Obstacle::Unknown(name)) => {
                return self.call(
                    tag,
                    Call::Ask(Question::Namespace(name)),
                    (Pending::Retry(body), size),
                    context,
                );
            }
            Ok(Outcome::Reply(rest)) => self.write(tag, context.effects, |writer| {
                rest.iter()
                    .fold(writer.item().status(0), super::Writer::raw)
            }),
            Ok(Outcome::Done) => {}
            Err(Obstacle::Error(error)) => self.refuse(tag, &error, context.effects),
        }
        Ok(())
    }

    fn decode(
        &mut self,
        tag: u32,
        reader: &mut Reader,
        context: &mut Context<'_>,
    ) -> Attempt<Outcome> {
        let here = context.here;
        let command = reader.item()?.byte()?;
        tracing::trace!(rank = ?self.rank, command, "PMIx request");
        if command != 2 {
            limits::check("bytes in a request", reader.rest.len(), limits::HEAD)?;
        }
        match command {
            0 => {
                let job_data = self.job_data(&here.namespace, context);
                self.write(tag, context.effects, |writer| {
                    writer.raw(&job_data);
                    if let (Some(rank), [4, 2, _]) = (self.rank, self.version) {
                        self.job_data
                            .lock()
                            .unwrap_or_else(std::sync::PoisonError::into_inner)
                            .node_ids(writer, rank, here);
                    }
                    writer
                });
                Ok(Outcome::Done)
            }
            1 => plain(Call::Abort {
                status: reader.item()?.status()?,
                message: text(&reader.item()?.string()?),
            }),
            2 => plain(commit(reader)?),
            3 => plain(self.fence(
                Operation::Plain,
                &reader.list(Reader::process)?,
                &reader.infos()?,
                here,
            )?),
            4 => self.get(reader, here),
            5 => plain(Call::Finalize),
            6 => plain(publish(reader)?),
            7 => {
                let (keys, infos) = keys_and_infos(reader)?;
                let wait = find(&infos, "pmix.wait")
                    .filter(|wait| wait.0 != Value::number(types::BOOL, 0).0);
                let wait = wait.map_or(Wait::No, |_| {
                    timeout(&infos).map_or(Wait::Forever, Wait::For)
                });
                Ok(Outcome::Call(
                    Call::Ask(Question::Lookup(keys, wait)),
                    Pending::Status,
                ))
            }
            8 => plain(Call::Ask(Question::Unpublish(keys_and_infos(reader)?.0))),
            9 => Ok(Outcome::Call(
                Call::Ask(Question::Spawn(spawn::decode(reader)?)),
                Pending::Status,
            )),
            10 | 11 => {
                let members = reader.list(Reader::process)?;
                let operation = if command == 10 {
                    Operation::Connect
                } else {
                    Operation::Disconnect
                };
                let call = self.fence(operation, &members, &reader.infos()?, here)?;
                Ok(Outcome::Call(
                    call,
                    if command == 10 {
                        Pending::Connect(members)
                    } else {
                        Pending::Status
                    },
                ))
            }
            12 => plain(self.notify(reader, here)?),
            13 => plain(Call::Subscribe(reader.list(Reader::status)?)),
            14 => {
                let mut codes = Vec::new();
                while let Ok(code) = reader.item().and_then(Reader::status) {
                    codes.push((code != i32::MIN).then_some(code));
                }
                // The client expects no reply, and warns of one.
                context
                    .effects
                    .push(Effect::Call(0, Call::Unsubscribe(codes)));
                Ok(Outcome::Done)
            }
            15 => self.query(reader, here),
            16 => plain(log(reader)?),
            18 => plain(cleanup(reader)?),
            24 => {
                let (name, members, infos) = (
                    reader.item()?.string()?,
                    reader.list(Reader::process)?,
                    reader.infos()?,
                );
                let call = self.fence(
                    Operation::Named("construct", name.clone()),
                    &members,
                    &infos,
                    here,
                )?;
                let shared = find(&infos, "pmix.grp.info")
                    .and_then(|value| value.as_list(types::INFO, Reader::info));
                Ok(Outcome::Call(
                    call,
                    Pending::Group {
                        name: text(&name),
                        members,
                        shared: shared.unwrap_or_default(),
                    },
                ))
            }
            28 => {
                let name = reader.item()?.string()?;
                if self.version >= [4, 2, 4] {
                    reader.list(Reader::process)?;
                }
                let (members, size) = self
                    .groups
                    .remove(&text(&name))
                    .ok_or_else(|| ErrorKind::NotFound.because("no such group"))?;
                self.kept -= size;
                plain(self.fence(
                    Operation::Named("destruct", name),
                    &members,
                    &reader.infos()?,
                    here,
                )?)
            }
            33 => {
                let (name, rank) = (text(&reader.item()?.string()?), reader.item()?.rank()?);
                if rank >= LOCAL_NODE {
                    return Ok(Outcome::Reply(Vec::new()));
                }
                let owner = Owner::Process(namespace(&name, here)?.process(rank));
                let get = Get {
                    owner,
                    key: None,
                    wait: Wait::No,
                    refresh: true,
                    others_since: Some(0),
                };
                Ok(Outcome::Call(Call::Get(get), Pending::Refresh))
            }
            37 => self.resolve_peers(reader, here),
            38 => {
                let hosts = commas(
                    namespace(&text(&reader.item()?.string()?), here)?
                        .layout
                        .hosts()
                        .iter(),
                );
                self.reply(|writer| writer.item().string(hosts))
            }
            _ => Err(ErrorKind::Unsupported
                .because(format!("PMIx command {command} is not served"))
                .into()),
        }
    }

    fn reply(
        &self,
        rest: impl FnOnce(&mut super::Writer) -> &mut super::Writer,
    ) -> Attempt<Outcome> {
        let mut writer = super::Writer::new(self.encoding);
        rest(&mut writer);
        Ok(Outcome::Reply(writer.finish()))
    }

    /// libpmix 4 leaves it to the server to turn a rank in a group into a rank in a namespace.
    fn members<'a>(&'a self, process: &'a (String, Rank)) -> &'a [(String, Rank)] {
        match (
            self.groups.get(&process.0).map(|(members, _)| members),
            process.1.0 as usize,
        ) {
            (Some(members), rank) if rank < members.len() => &members[rank..=rank],
            (Some(members), _) if process.1 == WILDCARD => members,
            _ => std::slice::from_ref(process),
        }
    }

    fn participants(&self, processes: &[(String, Rank)], here: &NodeInfo) -> Attempt<Participants> {
        let mut ranges = Vec::new();
        for (name, rank) in processes.iter().flat_map(|process| self.members(process)) {
            let namespace = namespace(name, here)?;
            match *rank {
                WILDCARD | UNDEFINED => ranges.push((namespace.id, 0..namespace.layout.size())),
                LOCAL_NODE => ranges.extend(
                    namespace
                        .ranks_on(here.node)
                        .map(|rank| (namespace.id, rank.0..rank.0 + 1)),
                ),
                rank => ranges.push((namespace.id, rank.0..rank.0 + 1)),
            }
            limits::check("ranks in a list", ranges.len(), limits::RANKS as usize)?;
        }
        Ok(Participants::new(ranges))
    }

    fn fence(
        &self,
        operation: Operation,
        processes: &[(String, Rank)],
        infos: &[Info],
        here: &NodeInfo,
    ) -> Attempt<Call> {
        let participants = if processes.is_empty() {
            Participants::all(&here.namespace)
        } else {
            self.participants(processes, here)?
        };
        let collect = if is_set(infos, "pmix.collect") {
            Collect::Yes
        } else {
            Collect::No
        };
        Ok(Call::Fence(Fence {
            operation,
            participants,
            collect,
            timeout: timeout(infos),
        }))
    }

    fn get(&self, reader: &mut Reader, here: &NodeInfo) -> Attempt<Outcome> {
        let asked = (text(&reader.item()?.string()?), reader.item()?.rank()?);
        let infos = reader.infos()?;
        let key = if reader.rest.is_empty() {
            None
        } else {
            reader.item()?.optional_string()?
        };
        let (name, rank) = match self.members(&asked) {
            [member] => member,
            _ => &asked,
        };
        let (namespace, rank) = (namespace(name, here)?, *rank);
        let qualifiers: Vec<_> = infos
            .iter()
            .filter(|info| info.flags & QUALIFIER != 0)
            .collect();

        // What follows from the layout needs no store.
        if qualifiers.is_empty()
            && (rank == WILDCARD || key.as_ref().is_some_and(|key| key.starts_with(b"pmix")))
        {
            let keys = if rank >= LOCAL_NODE {
                job_keys(namespace, here)
            } else {
                rank_keys(namespace, rank)
            };
            let is_news = rank >= LOCAL_NODE && namespace.id != here.namespace.id;
            if is_news || keys.iter().any(|info| Some(&info.key) == key.as_ref()) {
                let owner = if rank >= LOCAL_NODE { WILDCARD } else { rank };
                return self.reply(|writer| {
                    writer.values(name, owner, keys.into_iter().map(Info::into_entry))
                });
            }
        }
        if rank == WILDCARD {
            return Err(ErrorKind::NotFound.because("no such job key").into());
        }

        // libpmix marks every reserved key as immediate, also one that a group is about to share.
        let immediate = is_set(&infos, "pmix.immediate") && qualifiers.is_empty();
        let wait = if immediate {
            Wait::No
        } else {
            timeout(&infos).map_or(Wait::Briefly, Wait::For)
        };
        let key = key.map(|key| qualified_key(&key, qualifiers));
        let process = namespace.process(rank);
        // The client answers all of its gets for one rank from this reply, so it needs every key.
        let (owner, others_since) = match rank {
            UNDEFINED => (Owner::Any(namespace.id), None),
            _ => (
                Owner::Process(process),
                Some(self.versions.get(&process).copied().unwrap_or(0)),
            ),
        };
        let others_since = if key.is_none() { Some(0) } else { others_since };
        let get = Get {
            owner,
            key,
            wait,
            refresh: is_set(&infos, "pmix.get.refresh"),
            others_since,
        };
        let alias = (*name != asked.0).then(|| asked.clone());
        Ok(Outcome::Call(
            Call::Get(get),
            Pending::Get {
                whole: others_since.is_some(),
                alias,
            },
        ))
    }

    fn notify(&self, reader: &mut Reader, here: &NodeInfo) -> Attempt<Call> {
        let (code, range, infos) = (
            reader.item()?.status()?,
            reader.item()?.byte()?,
            reader.infos()?,
        );
        let own = |rank| vec![(here.namespace.name.clone(), rank)];
        let audience = match range {
            1 | 7 => Some(Vec::new()),
            2 => Some(own(LOCAL_NODE)),
            3 => Some(own(WILDCARD)),
            6 => Some(
                find(&infos, "pmix.evrange")
                    .and_then(|value| value.as_list(types::PROCESS, Reader::process))
                    .unwrap_or_default(),
            ),
            _ => None,
        };
        Ok(Call::Notify(Notification {
            code,
            source: (here.namespace.name.clone(), self.rank.unwrap_or_default()),
            audience: audience
                .map(|audience| self.participants(&audience, here))
                .transpose()?,
            by_default: !is_set(&infos, "pmix.evnondef"),
            details: infos.into_iter().map(Info::into_entry).collect(),
        }))
    }

    fn query(&self, reader: &mut Reader, here: &NodeInfo) -> Attempt<Outcome> {
        let queries = reader.list(|reader| {
            let keys = reader
                .count(Integer::I32)
                .and_then(|count| reader.repeat(count, Reader::string))?;
            reader
                .count(Integer::SIZE)
                .and_then(|count| reader.repeat(count, Reader::info))?;
            Ok(keys)
        })?;
        let answer = |key: Bytes| {
            // The process sets that MPI defines are the library's own. The launcher adds none.
            let value = match &key[..] {
                b"pmix.qry.psetnum" => Value::number(types::SIZE, 0),
                b"pmix.qry.psets" => Value::string(""),
                b"pmix.qry.ns" => {
                    Value::string(commas(here.world.iter().map(|namespace| &namespace.name)))
                }
                _ => return None,
            };
            Some(Info::new(key, value))
        };
        let answers: Vec<_> = queries.into_iter().flatten().filter_map(answer).collect();
        if answers.is_empty() {
            return Err(ErrorKind::Unsupported
                .because("the query is not served")
                .into());
        }
        self.reply(|writer| writer.infos(&answers))
    }

    fn resolve_peers(&self, reader: &mut Reader, here: &NodeInfo) -> Attempt<Outcome> {
        let (host, name) = (
            text(&reader.item()?.string()?),
            text(&reader.item()?.string()?),
        );
        let namespaces = if name.is_empty() {
            here.world.iter().collect()
        } else {
            vec![namespace(&name, here)?]
        };
        let mut peers = Vec::new();
        for namespace in namespaces {
            let ranks = namespace
                .layout
                .hosts()
                .positions(&host)
                .flat_map(|node| namespace.layout.ranks_on(node));
            peers.extend(ranks.map(|rank| (&namespace.name, Rank(rank))));
        }
        self.reply(|writer| {
            writer.list(&peers, |writer, (name, rank)| {
                _ = writer.process(name, *rank)
            })
        })
    }
}

fn namespace<'a>(name: &str, here: &'a NodeInfo) -> Attempt<&'a Arc<Namespace>> {
    if name.is_empty() {
        Ok(&here.namespace)
    } else {
        here.world
            .named(name)
            .ok_or_else(|| Obstacle::Unknown(name.into()))
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn timeout(infos: &[Info]) -> Option<Duration> {
    let seconds = find(infos, "pmix.timeout")?
        .as_number()
        .filter(|seconds| *seconds > 0)?;
    Some(Duration::from_secs(seconds.min(i32::MAX.into()) as u64))
}

fn commit(reader: &mut Reader) -> Result<Call> {
    let mut entries = Vec::new();
    while !reader.rest.is_empty() {
        let scope = match reader.item()?.byte()? {
            1 => Scope::Local,
            2 => Scope::Remote,
            _ => Scope::Global,
        };
        reader.item()?.byte()?;
        let mut pairs = Reader::new(reader.bytes()?, reader.encoding);
        while !pairs.rest.is_empty() {
            let (mut key, value) = (pairs.item()?.string()?, pairs.value()?);
            if key == QUALIFIED {
                let parts = value.as_list(types::INFO, Reader::info).unwrap_or_default();
                let (first, qualifiers) = parts
                    .split_first()
                    .ok_or_else(|| invalid("an empty qualified value"))?;
                key = qualified_key(&first.key, qualifiers);
            }
            entries.push((
                scope,
                KeyValue {
                    key,
                    value: value.0,
                },
            ));
            limits::check("keys in a commit", entries.len(), limits::NODES as usize)?;
        }
    }
    Ok(Call::Commit(entries))
}

fn publish(reader: &mut Reader) -> Result<Call> {
    reader.item()?.integer(Integer::U32)?;
    let infos = reader.infos()?;
    let once = find(&infos, "pmix.persist").and_then(Value::as_number) == Some(1);
    let entries: Vec<_> = infos
        .into_iter()
        .filter(|info| !info.key.starts_with(b"pmix."))
        .map(Info::into_entry)
        .collect();
    let is_handshake = |key: &[u8]| key.ends_with(b":connect") || key.ends_with(b":accept");
    let exchange = once && entries.iter().any(|entry| is_handshake(&entry.key));
    Ok(Call::Ask(Question::Publish {
        entries,
        once,
        exchange,
    }))
}

fn keys_and_infos(reader: &mut Reader) -> Result<(Vec<Bytes>, Vec<Info>)> {
    reader.item()?.integer(Integer::U32)?;
    let count = reader.item()?.count(Integer::SIZE)?;
    Ok((
        reader.repeat(count, |reader| reader.item()?.string())?,
        reader.infos()?,
    ))
}

fn log(reader: &mut Reader) -> Result<Call> {
    reader.item()?.integer(Integer::U64)?;
    let (data, directives) = (reader.infos()?, reader.infos()?);
    let string = |infos: &[Info], key| find(infos, key).and_then(Value::as_bytes);
    let (to_stdout, text) = match (
        string(&data, "pmix.log.stderr"),
        string(&data, "pmix.log.stdout"),
    ) {
        (Some(text), _) => (false, text),
        (None, Some(text)) => (true, text),
        (None, None) => {
            return Err(ErrorKind::Unsupported.because("only stdout and stderr can be logged to"));
        }
    };
    let topic = string(&directives, "pmix.log.key").zip(string(&directives, "pmix.log.val"));
    let topic = topic
        .filter(|_| is_set(&directives, "pmix.log.agg"))
        .map(|(key, value)| [key, value].join(&0).into());
    Ok(Call::Print(Print {
        to_stdout,
        text,
        topic,
    }))
}

fn cleanup(reader: &mut Reader) -> Result<Call> {
    reader.list(Reader::process)?;
    let infos = reader.infos()?;
    let paths = |key: &str| -> Vec<PathBuf> {
        let lists = infos
            .iter()
            .filter(|info| info.key == key)
            .filter_map(|info| info.value.as_bytes());
        let split = |list: Bytes| {
            list.split(|byte| *byte == b',')
                .map(|path| std::ffi::OsStr::from_bytes(path).into())
                .collect::<Vec<_>>()
        };
        lists.flat_map(split).collect()
    };
    let sweep = Sweep {
        recursive: is_set(&infos, "pmix.clnup.recurse"),
        only_empty: is_set(&infos, "pmix.clnup.empty"),
        keep_top: is_set(&infos, "pmix.clnup.lvtop"),
        ignore: paths("pmix.clnup.ignore"),
    };
    let (files, directories) = (paths("pmix.reg.cleanup"), paths("pmix.reg.cleanupdir"));
    limits::check(
        "paths to keep, times directories",
        directories.len() * sweep.ignore.len(),
        limits::PENDING,
    )?;
    let files = files.into_iter().map(|path| Cleanup {
        path,
        directory: None,
    });
    let all: Vec<_> = files
        .chain(directories.into_iter().map(|path| Cleanup {
            path,
            directory: Some(sweep.clone()),
        }))
        .collect();
    match all.iter().find(|cleanup| !cleanup.path.is_absolute()) {
        _ if all.is_empty() => {
            Err(ErrorKind::Unsupported.because("of job control, only clean-up is served"))
        }
        Some(_) => Err(invalid("a path to clean up must be absolute")),
        None => Ok(Call::Cleanup(all)),
    }
}
