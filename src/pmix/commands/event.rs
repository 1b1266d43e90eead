//! Events: `PMIx_Notify_event`, the registration of handlers, and delivery to a client.

use super::fence::participants;
use super::group::{Groups, refuse_invitation};
use crate::client::call::{Call, Notification};
use crate::client::session::{Effect, UNANSWERED};
use crate::job::Rank;
use crate::pmix::codec::{Reader, Writer};
use crate::pmix::constants::{Command, range, rank, status};
use crate::pmix::hello::Client;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Request};
use crate::pmix::value::{Info, Value, find, is_set};

/// `PMIx_Notify_event`: a code, a range, then the event's attributes.
pub fn handle_notify(request: &mut Request<'_>, groups: &Groups) -> Handled {
    let code = request.reader.item()?.status()?;
    let range = request.reader.item()?.byte()?;
    let attributes = request.reader.infos()?;

    // `PMIx_Group_invite` and `PMIx_Group_join` send these. Passed on, they would make the calls
    // succeed with a group that no later call could use.
    if let status::GROUP_INVITED | status::GROUP_INVITE_ACCEPTED | status::GROUP_INVITE_DECLINED =
        code
    {
        return Err(refuse_invitation(request));
    }

    let own_namespace = &request.here.namespace.name;
    let receivers = match range {
        range::RM | range::PROC_LOCAL => Some(Vec::new()),
        range::LOCAL => Some(vec![(own_namespace.clone(), rank::LOCAL_NODE)]),
        range::NAMESPACE => Some(vec![(own_namespace.clone(), rank::WILDCARD)]),
        range::CUSTOM => {
            let listed = find(&attributes, keys::EVENT_CUSTOM_RANGE).and_then(Value::as_processes);
            Some(listed.unwrap_or_default())
        }
        _ => None,
    };
    let audience = match receivers {
        Some(receivers) => Some(participants(request, &receivers, groups)?),
        None => None,
    };
    Ok(Outcome::call(Call::Notify(Notification {
        code,
        source: request.caller(),
        audience,
        by_default: !is_set(&attributes, keys::EVENT_NON_DEFAULT),
        details: attributes.into_iter().map(Info::into_key_value).collect(),
    })))
}

/// `PMIx_Register_event_handler`: the codes, or none for a default handler.
pub fn handle_register(request: &mut Request<'_>) -> Handled {
    let codes = request.reader.list(Reader::status)?;
    Ok(Outcome::call(Call::Subscribe(codes)))
}

/// `PMIx_Deregister_event_handler`: any number of codes. The client warns if it gets a reply.
pub fn handle_deregister(request: &mut Request<'_>) -> Handled {
    let mut codes = Vec::new();
    while let Ok(code) = request.reader.item().and_then(Reader::status) {
        codes.push((code != status::MAX_ERR_CONSTANT).then_some(code));
    }
    let call = Call::Unsubscribe(codes);
    request.effects.push(Effect::Call(UNANSWERED, call));
    Ok(Outcome::NoReply)
}

/// The message that brings an event to a client.
pub fn encode(client: Client, notification: &Notification) -> Writer {
    let (namespace, rank) = &notification.source;
    let mut attributes = Vec::new();
    for detail in &notification.details {
        attributes.push(Info::new(detail.key.clone(), Value(detail.value.clone())));
    }
    let mut message = client.writer();
    message.item().byte(Command::Notify as u8);
    message.item().status(notification.code);
    message.item().process(namespace, *rank);
    message.infos(&attributes);
    message
}

/// The event from which fault-tolerant MPI learns that a rank has died.
pub fn death_notification(namespace: &str, rank: Rank) -> Notification {
    let affected = Info::new(keys::EVENT_AFFECTED_PROC, Value::process(namespace, rank));
    Notification {
        code: status::ERR_PROC_TERM_WO_SYNC,
        source: (namespace.into(), rank),
        audience: None,
        by_default: true,
        details: vec![affected.into_key_value()],
    }
}

/// Whether an event may be kept for ranks that register a handler later.
pub fn may_be_cached(notification: &Notification) -> bool {
    !notification.details.iter().any(|detail| {
        detail.key == keys::EVENT_DO_NOT_CACHE && Value(detail.value.clone()).is_true()
    })
}
