//! `PMIx_Get`, which reaches us only for a key that is not in the client's cache, and the refresh
//! of that cache.
//!
//! The client stores all that the reply holds, and then looks for its key again.

use bytes::Bytes;

use super::commit::{qualified_key, wire_key};
use super::group::Groups;
use crate::client::call::{Call, Get, KeyValue, Owner, Wait};
use crate::client::session::NodeInfo;
use crate::error::ErrorKind;
use crate::job::world::Namespace;
use crate::job::{Process, Rank};
use crate::pmix::cache::ClientCache;
use crate::pmix::codec::{ProcessName, Writer};
use crate::pmix::constants::rank;
use crate::pmix::hello::Client;
use crate::pmix::request::{Handled, Outcome, Pending, Request, timeout};
use crate::pmix::value::{Info, Value, find, find_string, is_set};
use crate::pmix::{job_data, keys};

/// A get that waits for the store.
#[derive(Debug)]
pub struct PendingGet {
    /// Whether the client named a rank. It is then sent all of that rank's keys, and else one key.
    names_rank: bool,
    /// The group and rank by which the client knows the owner, if it named a group.
    alias: Option<ProcessName>,
    is_refresh: bool,
}

/// `PMIx_Get`: a namespace, a rank, directives and, unless all keys are wanted, a key.
pub fn handle_get(request: &mut Request<'_>, groups: &Groups, cache: &ClientCache) -> Handled {
    let reader = &mut request.reader;
    let asked = (reader.item()?.text()?, reader.item()?.rank()?);
    // `Request::directives` needs a list of the keys that are served, and a get has none: its infos
    // include qualifiers, whose keys the caller chooses, and directives that libpmix serves itself.
    let directives = reader.infos()?;
    let mut key = None;
    if !reader.rest.is_empty() {
        key = reader.item()?.optional_string()?;
    }

    let (name, rank) = match groups.expand(&asked) {
        [member] => member,
        _ => &asked,
    };
    let alias = (*name != asked.0).then(|| asked.clone());
    let namespace = request.namespace(name)?;
    let qualifiers: Vec<_> = directives
        .iter()
        .filter(|info| info.is_qualifier())
        .collect();

    if qualifiers.is_empty()
        && let Some(reply) = reply_from_layout(request, namespace, *rank, key.as_ref(), &directives)
    {
        return Ok(Outcome::Reply(reply));
    }
    if *rank == rank::WILDCARD {
        return Err(ErrorKind::NotFound.because("no such job key").into());
    }

    // libpmix marks every reserved key as immediate, also one that a group is about to share.
    let wait = if is_set(&directives, keys::IMMEDIATE) && qualifiers.is_empty() {
        Wait::No
    } else {
        timeout(&directives).map_or(Wait::Briefly, Wait::For)
    };
    let names_rank = *rank != rank::UNDEF;
    let process = namespace.process(*rank);
    // libpmix answers all of its pending gets for a rank from one reply, so that needs every key.
    let others_since = if key.is_none() {
        Some(0)
    } else if names_rank {
        Some(cache.version(process, alias.as_ref()))
    } else {
        None
    };
    let get = Get {
        owner: if names_rank {
            Owner::Process(process)
        } else {
            Owner::Any(namespace.id)
        },
        key: key.map(|key| qualified_key(&key, qualifiers)),
        wait,
        refresh: is_set(&directives, keys::GET_REFRESH_CACHE),
        others_since,
    };
    let pending = PendingGet {
        names_rank,
        alias,
        is_refresh: get.refresh,
    };
    Ok(Outcome::Call(Call::Get(get), Pending::Get(pending)))
}

/// The reply to a get that the store has answered, with the `others` that were read ahead.
pub fn encode_values(
    client: Client,
    pending: &PendingGet,
    owner: Process,
    entries: Vec<KeyValue>,
    others: Option<Writer>,
    here: &NodeInfo,
) -> Writer {
    let mut reply = client.success();
    if let Some((group, rank)) = &pending.alias {
        write_blob(&mut reply, group, *rank, entries);
    } else if let Some(namespace) = here.world.get(owner.namespace) {
        write_blob(&mut reply, &namespace.name, owner.rank, entries);
    }
    for chunk in others.map(Writer::finish).unwrap_or_default() {
        reply.raw(&chunk);
    }
    reply
}

impl PendingGet {
    /// Whether the reply may hold other ranks too. A client that refreshes expects values to change.
    pub fn may_read_ahead(&self) -> bool {
        self.names_rank && self.alias.is_none() && !self.is_refresh
    }

    /// Notes what the reply will leave in the client's cache.
    pub fn record(
        &self,
        client: Client,
        owner: Process,
        version: u64,
        entries: &[KeyValue],
        cache: &mut ClientCache,
        here: &NodeInfo,
    ) {
        if self.alias.is_some() {
            cache.record_rank(owner, self.alias.as_ref(), version);
        } else if self.names_rank {
            record_refresh(client, owner, version, cache, here);
        } else if owner != here.namespace.process(client.rank) {
            for entry in entries {
                cache.record_key(owner, &entry.key, version);
            }
        }
    }
}

/// What libpmix 5 and 6 send before a get with `PMIX_GET_REFRESH_CACHE`: a namespace and a rank.
/// libpmix 4 sends the get itself, with that directive.
pub fn handle_refresh(request: &mut Request<'_>) -> Handled {
    let name = request.reader.item()?.text()?;
    let rank = request.reader.item()?.rank()?;
    // The keys of a namespace as a whole never change.
    if rank >= rank::VALID {
        return Ok(Outcome::Reply(request.client.success()));
    }
    let process = request.namespace(&name)?.process(rank);
    let get = Get {
        owner: Owner::Process(process),
        key: None,
        wait: Wait::No,
        refresh: true,
        others_since: Some(0),
    };
    Ok(Outcome::Call(Call::Get(get), Pending::Refresh(process)))
}

/// The reply to a refresh: the rank's keys and values.
pub fn encode_refreshed(client: Client, entries: Vec<KeyValue>) -> Writer {
    let mut reply = client.success();
    write_entries(&mut reply, entries);
    reply
}

/// Notes that the client has all of `owner`'s keys. Its own puts keep its copy of itself current.
pub fn record_refresh(
    client: Client,
    owner: Process,
    version: u64,
    cache: &mut ClientCache,
    here: &NodeInfo,
) {
    if owner != here.namespace.process(client.rank) {
        cache.record_rank(owner, None, version);
    }
}

/// The reply to a get of a key that follows from the layout, and so needs no store.
fn reply_from_layout(
    request: &Request<'_>,
    namespace: &Namespace,
    rank: Rank,
    key: Option<&Bytes>,
    directives: &[Info],
) -> Option<Writer> {
    let is_reserved = key.is_some_and(|key| key.starts_with(keys::RESERVED_PREFIX.as_bytes()));
    if rank != rank::WILDCARD && !is_reserved {
        return None;
    }
    let here = request.here;
    let is_asked = |info: &Info| Some(&info.key) == key;
    let mut reply = request.client.success();
    let mut write = |rank: Rank, infos: Vec<Info>| {
        let entries = infos.into_iter().map(Info::into_key_value);
        write_blob(&mut reply, &namespace.name, rank, entries);
    };

    if rank < rank::VALID {
        let mut infos = job_data::rank_keys(namespace, rank);
        // For a rank on its own host, libpmix 4.2 looks for a key of the node among that rank's.
        if !infos.iter().any(is_asked) && namespace.ranks_on(here.node).any(|local| local == rank) {
            infos = job_data::local_node_keys(namespace, here);
            infos.retain(is_asked);
        }
        if !infos.iter().any(is_asked) {
            return None;
        }
        write(rank, infos);
        return Some(reply);
    }

    // From 5.0.7 on, job data may leave out other hosts.
    if let Some(host) = find_string(directives, keys::HOSTNAME) {
        let infos = job_data::named_node_keys(namespace, &String::from_utf8_lossy(&host), here);
        if rank == rank::UNDEF && infos.iter().any(is_asked) {
            let node = Info::new(keys::NODE_INFO_ARRAY, Value::infos(&infos));
            write(rank::WILDCARD, vec![node]);
            return Some(reply);
        }
    }

    let mut infos = job_data::job_keys(namespace, here);
    // libpmix 4.2 finds no node for a null host name, as in `PMIx_Resolve_peers(NULL)`. It then asks
    // us, and looks for the key among those of the namespace.
    if rank == rank::WILDCARD && !names_a_node(directives) {
        let local = job_data::local_node_keys(namespace, here);
        infos.extend(local.into_iter().filter(is_asked));
    }
    let is_found = infos.iter().any(is_asked);
    if !is_found && namespace.id == here.namespace.id {
        return None;
    }
    write(rank::WILDCARD, infos);

    // For a reserved key of a rank in another namespace, libpmix 4.2 asks for the wildcard rank. We
    // cannot know which rank it means, so it gets that key of each.
    if !is_found && request.client.version < [5, 0, 0] {
        for (rank, mut infos) in job_data::keys_of_each_rank(namespace) {
            infos.retain(is_asked);
            if infos.is_empty() {
                break;
            }
            write(rank, infos);
        }
    }
    Some(reply)
}

fn names_a_node(directives: &[Info]) -> bool {
    let host = find_string(directives, keys::HOSTNAME).unwrap_or_default();
    !host.is_empty() || find(directives, keys::NODEID).is_some()
}

/// One rank's keys, as the reply to a get holds them.
pub fn write_blob(
    reply: &mut Writer,
    namespace: &str,
    rank: Rank,
    entries: impl IntoIterator<Item = KeyValue>,
) {
    reply.item().nested(|blob| {
        blob.item().process(namespace, rank);
        write_entries(blob, entries);
    });
}

fn write_entries(writer: &mut Writer, entries: impl IntoIterator<Item = KeyValue>) {
    for KeyValue { key, value } in entries {
        writer.key_value(wire_key(&key), &Value(value));
    }
}
