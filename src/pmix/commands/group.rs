//! `PMIx_Group_construct` and `PMIx_Group_destruct`, on which Open MPI builds MPI Sessions.
//!
//! Both are fences, so every member must list all members. The other ways to form a group fail.

use std::collections::BTreeMap;

use super::commit::qualified_key;
use super::fence::{new_fence, participants};
use crate::client::call::{Call, KeyValue, Operation, Scope};
use crate::client::session::{Effect, UNANSWERED};
use crate::error::{ErrorKind, Result};
use crate::limits;
use crate::pmix::cache::ClientCache;
use crate::pmix::codec::{ProcessName, Reader, Writer};
use crate::pmix::constants::{data_type, info_flag, rank};
use crate::pmix::hello::{Client, Version};
use crate::pmix::keys;
use crate::pmix::request::{Failure, Handled, Outcome, Pending, Request};
use crate::pmix::value::{Info, Value, find};

/// From this release on, a destruct and the reply to a construct list the members.
const LISTS_MEMBERS: Version = [4, 2, 4];
/// From this release on, the reply to a construct says whether a context id follows.
const FLAGS_CONTEXT_ID: Version = [6, 0, 0];

/// A group whose members have not all arrived.
#[derive(Debug)]
pub struct PendingGroup {
    name: String,
    members: Vec<ProcessName>,
    /// What this member gives the others to read.
    shared: Vec<Info>,
}

/// `PMIx_Group_construct`: the group's name, its members, then directives.
pub fn handle_construct(request: &mut Request<'_>, groups: &Groups) -> Handled {
    let name = request.reader.item()?.text()?;
    let members = request.reader.list(Reader::process)?;
    let directives = request.directives(&[
        keys::COLLECT_DATA,
        keys::GROUP_ASSIGN_CONTEXT_ID,
        keys::GROUP_INFO,
        keys::TIMEOUT,
    ])?;

    if find(&directives, keys::GROUP_BOOTSTRAP).is_some() {
        return Err(request.unserved("group", "a PMIx group bootstrap"));
    }
    // A member that another one adds lists nobody.
    if members.is_empty() || find(&directives, keys::GROUP_ADD_MEMBERS).is_some() {
        return Err(request.unserved("group", "a PMIx group with added members"));
    }
    if let Some(order) = find(&directives, keys::GROUP_FINAL_MEMBERSHIP_ORDER)
        && order.as_processes().as_ref() != Some(&members)
    {
        return Err(request.unserved("group", "a PMIx group with reordered members"));
    }

    let operation = Operation::Named("construct", name.clone().into());
    let fence = new_fence(
        operation,
        participants(request, &members, groups)?,
        &directives,
    );
    let shared = find(&directives, keys::GROUP_INFO).and_then(Value::as_infos);
    let pending = PendingGroup {
        name,
        members,
        shared: shared.unwrap_or_default(),
    };
    Ok(Outcome::Call(
        Call::Fence(fence),
        Pending::GroupConstruct(pending),
    ))
}

/// The reply to a construct. The number of its fence serves as the group's context id.
pub fn encode_constructed(client: Client, group: &PendingGroup, context_id: u64) -> Writer {
    let mut reply = client.success();
    if client.version >= LISTS_MEMBERS {
        reply.processes(&group.members);
    }
    if client.version >= FLAGS_CONTEXT_ID {
        reply.item().byte(true.into());
    }
    reply.item().size(context_id as usize);
    reply
}

/// `PMIx_Group_destruct`: the group's name, in later releases its members, then directives.
pub fn handle_destruct(
    request: &mut Request<'_>,
    groups: &mut Groups,
    cache: &mut ClientCache,
) -> Handled {
    let name = request.reader.item()?.text()?;
    if request.client.version >= LISTS_MEMBERS {
        request.reader.list(Reader::process)?;
    }
    let directives = request.directives(&[keys::TIMEOUT])?;
    let Some(members) = groups.members.get(&name) else {
        return Err(ErrorKind::NotFound.because("no such group").into());
    };
    let participants = participants(request, members, groups)?;
    groups.remove(&name);
    cache.forget_group(&name);
    let operation = Operation::Named("destruct", name.into());
    Ok(Outcome::call(Call::Fence(new_fence(
        operation,
        participants,
        &directives,
    ))))
}

/// Fails `PMIx_Group_invite` or `PMIx_Group_join`.
pub fn refuse_invitation(request: &mut Request<'_>) -> Failure {
    request.unserved("group invitation", "a PMIx group by invitation")
}

/// The groups that a client is a member of.
#[derive(Debug, Default)]
pub struct Groups {
    /// In the order of their ranks in the group.
    members: BTreeMap<String, Vec<ProcessName>>,
    bytes: usize,
}

impl Groups {
    /// Notes a group that has formed, and commits what the client shares with it.
    pub fn add(
        &mut self,
        group: PendingGroup,
        context_id: u64,
        effects: &mut Vec<Effect>,
    ) -> Result<()> {
        let shared = qualify(group.shared, context_id);
        if !shared.is_empty() {
            effects.push(Effect::Call(UNANSWERED, Call::Commit(shared)));
        }
        limits::check("groups", self.members.len(), limits::PENDING)?;
        self.remove(&group.name);
        self.bytes += weight(&group.name, &group.members);
        self.members.insert(group.name, group.members);
        Ok(())
    }

    /// The members that a group's name and a rank in it stand for, or else the process itself.
    /// libpmix 4 leaves this translation to the server.
    pub fn expand<'a>(&'a self, process: &'a ProcessName) -> &'a [ProcessName] {
        let (name, rank) = process;
        if let Some(members) = self.members.get(name) {
            if *rank == rank::WILDCARD {
                return members;
            }
            if let Some(member) = members.get(rank.0 as usize) {
                return std::slice::from_ref(member);
            }
        }
        std::slice::from_ref(process)
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes
    }

    fn remove(&mut self, name: &str) {
        if let Some(members) = self.members.remove(name) {
            self.bytes -= weight(name, &members);
        }
    }
}

/// About the size of the request that made a group.
fn weight(name: &str, members: &[ProcessName]) -> usize {
    let sizes = members
        .iter()
        .map(|(name, rank)| name.len() + size_of_val(rank));
    name.len() + sizes.sum::<usize>()
}

/// Members read what another shares with the group's context id as a qualifier.
fn qualify(shared: Vec<Info>, context_id: u64) -> Vec<(Scope, KeyValue)> {
    let qualifier = Info {
        key: keys::GROUP_CONTEXT_ID.into(),
        flags: info_flag::QUALIFIER,
        value: Value::number(data_type::SIZE, context_id as i64),
    };
    let mut entries = Vec::new();
    for info in shared {
        // libpmix 6 puts the member's own name first.
        if info.key != keys::PROCID {
            let key = qualified_key(&info.key, [&qualifier]);
            let value = Value::infos(&[info, qualifier.clone()]).0;
            entries.push((Scope::Global, KeyValue { key, value }));
        }
    }
    entries
}
