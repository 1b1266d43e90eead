//! The gets and fetches that wait for a key which one of our own ranks has yet to commit.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::fetches::{Fetch, Source};
use super::quota::Charge;
use super::records::View;
use crate::client::call::{Get, RequestId};
use crate::job::NodeId;
use crate::util::time::{Time, Timers};

/// Who wants a key, and what they asked.
#[derive(Debug)]
pub enum Asker {
    /// A rank of this node.
    Client(RequestId, Get),
    /// Another node.
    Node(NodeId, Fetch),
    /// This node's own fetch that names no rank, which the hub has passed back to it.
    Ourselves(Fetch),
}

impl Asker {
    pub fn key(&self) -> Option<&Bytes> {
        match self {
            Self::Client(_, get) => get.key.as_ref(),
            Self::Node(_, fetch) | Self::Ourselves(fetch) => fetch.key.as_ref(),
        }
    }

    /// Which of our ranks' keys it may see.
    pub fn view(&self) -> View {
        match self {
            Self::Client(..) | Self::Ourselves(_) => View::Local,
            Self::Node(..) => View::Remote,
        }
    }
}

/// Whose key a waiter wants, and its place in the queue.
pub type WaiterId = (Source, u64);

#[derive(Debug)]
struct Waiter {
    asker: Asker,
    deadline: Option<Time>,
    _charge: Charge,
}

#[derive(Debug, Default)]
pub struct Waiters {
    waiters: BTreeMap<WaiterId, Waiter>,
    deadlines: Timers<WaiterId>,
    last_number: u64,
}

impl Waiters {
    /// Adds a waiter that has no deadline yet.
    pub fn insert(&mut self, source: Source, asker: Asker, charge: Charge) -> WaiterId {
        self.last_number += 1;
        let id = (source, self.last_number);
        self.waiters.insert(
            id,
            Waiter {
                asker,
                deadline: None,
                _charge: charge,
            },
        );
        id
    }

    /// Gives a waiter a deadline, unless it has one.
    pub fn set_deadline(&mut self, id: WaiterId, deadline: Time) {
        if let Some(waiter) = self.waiters.get_mut(&id)
            && waiter.deadline.is_none()
        {
            waiter.deadline = Some(deadline);
            self.deadlines.set(deadline, id);
        }
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<Asker> {
        let waiter = self.waiters.remove(&id)?;
        if let Some(deadline) = waiter.deadline {
            self.deadlines.cancel(deadline, id);
        }
        Some(waiter.asker)
    }

    /// Those that wait for one source, oldest first.
    pub fn of(&self, source: Source) -> impl Iterator<Item = (WaiterId, &Asker)> {
        self.waiters
            .range((source, 0)..=(source, u64::MAX))
            .map(|(id, waiter)| (*id, &waiter.asker))
    }

    pub fn iter(&self) -> impl Iterator<Item = (WaiterId, &Asker)> {
        self.waiters.iter().map(|(id, waiter)| (*id, &waiter.asker))
    }

    /// Removes one waiter whose deadline has passed.
    pub fn poll_expired(&mut self, now: Time) -> Option<(Source, Asker)> {
        let id @ (source, _) = self.deadlines.due(now)?;
        Some((source, self.remove(id)?))
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.deadlines.next()
    }
}
