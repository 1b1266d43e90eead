//! From a node's answer to the reply that this client's library expects.

use bytes::Bytes;

use super::codec::{Encoding, Writer};
use super::value::{Info, QUALIFIER, Value, types};
use super::{Context, Session};
use crate::client::call::{Answer, Call, KeyValue, Notification, Reply, Scope};
use crate::client::session::Effect;
use crate::error::{Error, ErrorKind, Result};
use crate::job::Rank;

/// The key under which a value travels together with its qualifiers.
pub const QUALIFIED: &str = "pmix.qual.val";

/// What has to be remembered of a request in order to answer it.
#[derive(Debug)]
pub enum Pending {
    Hello,
    /// The answer says it all.
    Status,
    /// The request is read again once its namespace is known.
    Retry(Bytes),
    /// `whole` if the reply brings the client's copy of the rank up to date; `alias` if the client
    /// knows that rank as a member of a group.
    Get {
        whole: bool,
        alias: Option<(String, Rank)>,
    },
    Refresh,
    Connect(Vec<(String, Rank)>),
    Group {
        name: String,
        members: Vec<(String, Rank)>,
        shared: Vec<Info>,
    },
}

/// Values that differ only in their qualifiers are stored apart: after the key come a NUL, which no
/// key has, and the qualifiers.
pub fn qualified_key<'a>(key: &Bytes, qualifiers: impl IntoIterator<Item = &'a Info>) -> Bytes {
    let mut qualifiers: Vec<_> = qualifiers.into_iter().collect();
    if qualifiers.is_empty() {
        return key.clone();
    }
    qualifiers.sort_by_key(|info| &info.key);
    let mut writer = Writer::new(Encoding::V41);
    qualifiers
        .into_iter()
        .fold(writer.copy(key).byte(0), |writer, info| {
            writer.string(&info.key).value(&info.value)
        });
    writer.into_bytes()
}

/// The event that tells fault-tolerant MPI of a death.
pub fn death_notice(namespace: &str, rank: Rank) -> Notification {
    const TERMINATED_WITHOUT_SYNC: i32 = -200;
    let details = vec![Info::new("pmix.evproc", Value::process(namespace, rank)).into_entry()];
    Notification {
        code: TERMINATED_WITHOUT_SYNC,
        source: (namespace.into(), rank),
        audience: None,
        by_default: true,
        details,
    }
}

/// The answer to a hello has no header: a status and, on success, an index that we do not use.
pub fn greeting(error: Option<&Error>) -> Effect {
    const INVALID_CREDENTIAL: i32 = -12;
    let words = if error.is_some() {
        INVALID_CREDENTIAL.to_be_bytes().to_vec()
    } else {
        vec![0; 8]
    };
    Effect::Write(vec![words.into()])
}

fn status(error: &Error) -> i32 {
    match error.kind {
        ErrorKind::Timeout => -24,
        ErrorKind::Unreachable | ErrorKind::Ended => -25,
        ErrorKind::Invalid => -27,
        ErrorKind::Exhausted => -29,
        ErrorKind::NotFound => -46,
        ErrorKind::Unsupported => -47,
        ErrorKind::Gone => -52,
        ErrorKind::Exists => -53,
        ErrorKind::WouldBlock | ErrorKind::System | ErrorKind::Internal => -1,
    }
}

impl Writer {
    fn entry(&mut self, KeyValue { key, value }: KeyValue) -> &mut Self {
        self.pair(
            if key.contains(&0) {
                QUALIFIED.as_bytes()
            } else {
                &key
            },
            &Value(value),
        )
    }

    /// One rank's keys, as a get's reply holds them.
    pub(super) fn values(
        &mut self,
        namespace: &str,
        rank: Rank,
        entries: impl IntoIterator<Item = KeyValue>,
    ) -> &mut Self {
        self.item().nested(|blob| {
            _ = entries
                .into_iter()
                .fold(blob.item().process(namespace, rank), Self::entry)
        })
    }
}

impl Session {
    /// Takes the node's answer to a call.
    pub fn answer(&mut self, tag: u32, reply: Reply, context: &mut Context<'_>) -> Result<()> {
        let Some((pending, size)) = self.pending.remove(&tag) else {
            return Ok(());
        };
        self.kept -= size;
        let here = context.here;
        let mut rest = Writer::new(self.encoding);
        match (pending, reply) {
            (Pending::Hello, reply) => {
                context.effects.push(greeting(reply.as_ref().err()));
                return reply.map(drop);
            }
            (Pending::Retry(body), Ok(_)) => return self.request(tag, body, context),
            (
                Pending::Refresh,
                Err(Error {
                    kind: ErrorKind::NotFound,
                    ..
                }),
            ) => {}
            (_, Err(error)) => {
                self.refuse(tag, &error, context.effects);
                return Ok(());
            }
            (
                Pending::Get { whole, alias },
                Ok(Answer::Values {
                    owner,
                    version,
                    entries,
                }),
            ) => {
                if whole && alias.is_none() {
                    self.versions.insert(owner, version);
                }
                let name = here
                    .world
                    .get(owner.namespace)
                    .map_or("", |namespace| &namespace.name);
                let (name, rank) = alias
                    .as_ref()
                    .map_or((name, owner.rank), |(group, rank)| (group, *rank));
                rest.values(name, rank, entries);
            }
            (Pending::Refresh, Ok(Answer::Values { entries, .. })) => {
                _ = entries.into_iter().fold(&mut rest, Writer::entry)
            }
            (Pending::Connect(members), Ok(_)) => {
                for namespace in members
                    .iter()
                    .filter_map(|(name, _)| here.world.named(name))
                {
                    if namespace.id != here.namespace.id && self.told.insert(namespace.id) {
                        let job_data = self.job_data(namespace, context);
                        rest.item().size(job_data.len()).raw(&job_data);
                    }
                }
            }
            (
                Pending::Group {
                    name,
                    members,
                    shared,
                },
                Ok(Answer::Fenced(context_id)),
            ) => {
                share(shared, context_id, context.effects);
                self.group(&mut rest, &members, context_id);
                crate::limits::check("groups", self.groups.len(), crate::limits::PENDING)?;
                self.kept += size;
                self.kept -= self
                    .groups
                    .insert(name, (members, size))
                    .map_or(0, |(_, size)| size);
            }
            (_, Ok(Answer::Names(names))) => {
                rest.list(&names, |writer, name| {
                    let (KeyValue { key, value }, (namespace, rank)) =
                        (&name.entry, &name.publisher);
                    writer
                        .process(namespace, *rank)
                        .string(key)
                        .value(&Value(value.clone()));
                });
            }
            (_, Ok(Answer::Namespace(spawned))) => {
                self.told.insert(spawned.id);
                rest.raw(&self.job_data(&spawned, context));
            }
            (_, Ok(_)) => {}
        }
        self.write(tag, context.effects, |writer| {
            rest.finish()
                .iter()
                .fold(writer.item().status(0), Writer::raw)
        });
        Ok(())
    }

    /// Sends an event that the client subscribed to.
    pub fn notification(&self, notification: &Notification, effects: &mut Vec<Effect>) {
        const NOTIFY: u8 = 12;
        let infos: Vec<_> = notification
            .details
            .iter()
            .map(|entry| Info::new(entry.key.clone(), Value(entry.value.clone())))
            .collect();
        let (namespace, rank) = &notification.source;
        self.write(0, effects, |writer| {
            writer
                .item()
                .byte(NOTIFY)
                .item()
                .status(notification.code)
                .item()
                .process(namespace, *rank)
                .infos(&infos)
        });
    }

    pub(super) fn refuse(&self, tag: u32, error: &Error, effects: &mut Vec<Effect>) {
        tracing::debug!(rank = ?self.rank, %error, "refused a PMIx request");
        self.write(tag, effects, |writer| writer.item().status(status(error)));
    }

    /// The reply to a group's construction has changed twice, once in a patch release.
    fn group(&self, writer: &mut Writer, members: &[(String, Rank)], context_id: u64) {
        if self.version >= [4, 2, 4] {
            writer.list(members, |writer, (name, rank)| {
                _ = writer.process(name, *rank)
            });
        }
        if self.version >= [6, 0, 0] {
            writer.item().byte(1);
        }
        writer.item().size(context_id as usize);
    }
}

/// Commits what a member shares with its group, qualified by the group's context id.
fn share(shared: Vec<Info>, context_id: u64, effects: &mut Vec<Effect>) {
    let qualifier = Info {
        flags: QUALIFIER,
        ..Info::new(
            "pmix.grp.ctxid",
            Value::number(types::SIZE, context_id as i64),
        )
    };
    let entry = |info: Info| {
        let key = qualified_key(&info.key, [&qualifier]);
        (
            Scope::Global,
            KeyValue {
                key,
                value: Value::infos(&[info, qualifier.clone()]).0,
            },
        )
    };
    let entries: Vec<_> = shared
        .into_iter()
        .filter(|info| info.key != "pmix.procid")
        .map(entry)
        .collect();
    if !entries.is_empty() {
        effects.push(Effect::Call(0, Call::Commit(entries)));
    }
}
