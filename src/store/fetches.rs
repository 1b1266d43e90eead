//! The fetches that this node has sent to others, and the gets that wait for their answers.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::quota::Charge;
use crate::client::call::{Get, RequestId, Wait};
use crate::error::Result;
use crate::job::{NamespaceId, NodeId, Process};
use crate::limits;
use crate::util::time::{Time, Timers};

/// Asks for a rank's changes, once they hold a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    /// The asker's name for it.
    pub id: u64,
    /// The key's owner. A fetch that names no rank goes to every node, and only one that has the key answers.
    pub source: Source,
    /// `None` waits only for the first commit.
    pub key: Option<Bytes>,
    /// The version of the asker's copy.
    pub have: u64,
    /// How long to wait for the key.
    pub wait: Wait,
}

/// Whose key a [`Fetch`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// The key of this process.
    Process(Process),
    /// The key of whichever rank in this namespace has it.
    Any(NamespaceId),
}

/// A get that waits for the answer to a fetch.
#[derive(Debug)]
pub struct WaitingGet {
    pub request: RequestId,
    pub get: Get,
    pub _charge: Charge,
}

/// A fetch that has not been answered.
#[derive(Debug)]
pub struct OpenFetch {
    pub fetch: Fetch,
    pub to: NodeId,
    /// The table's epoch when it was sent.
    pub epoch: u64,
    pub deadline: Option<Time>,
    pub gets: Vec<WaitingGet>,
}

#[derive(Debug, Default)]
pub struct Fetches {
    open: BTreeMap<(Source, u64), OpenFetch>,
    /// An answer names only the id.
    sources: BTreeMap<u64, Source>,
    deadlines: Timers<u64>,
    last_id: u64,
}

impl Fetches {
    /// The id for a new fetch, unless too many are open.
    pub fn next_id(&mut self) -> Result<u64> {
        limits::check("open fetches", self.open.len(), limits::PENDING)?;
        self.last_id += 1;
        Ok(self.last_id)
    }

    pub fn insert(&mut self, open: OpenFetch) {
        let Fetch { id, source, .. } = open.fetch;
        if let Some(deadline) = open.deadline {
            self.deadlines.set(deadline, id);
        }
        self.sources.insert(id, source);
        self.open.insert((source, id), open);
    }

    pub fn remove(&mut self, id: u64) -> Option<OpenFetch> {
        let source = self.sources.remove(&id)?;
        let open = self.open.remove(&(source, id))?;
        if let Some(deadline) = open.deadline {
            self.deadlines.cancel(deadline, id);
        }
        Some(open)
    }

    /// An open fetch whose answer would serve this get too.
    pub fn find_shared(&mut self, source: Source, get: &Get, epoch: u64) -> Option<&mut OpenFetch> {
        // A get with a timeout needs its own deadline, and a refresh needs an answer newer than the call.
        if matches!(get.wait, Wait::For(_)) || get.refresh {
            return None;
        }
        self.open
            .range_mut((source, 0)..=(source, u64::MAX))
            .map(|(_, open)| open)
            .find(|open| {
                open.epoch == epoch && open.fetch.key == get.key && open.fetch.wait == get.wait
            })
    }

    /// The gets that wait for an answer about one source.
    pub fn gets(&self, source: Source) -> impl Iterator<Item = (RequestId, &Get)> {
        self.open
            .range((source, 0)..=(source, u64::MAX))
            .flat_map(|(_, open)| &open.gets)
            .map(|waiting| (waiting.request, &waiting.get))
    }

    /// Returns the fetches that went to a node, which are now the hub's to answer.
    pub fn redirect_to_hub(&mut self, node: NodeId) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        for open in self.open.values_mut().filter(|open| open.to == node) {
            open.to = NodeId::HUB;
            fetches.push(open.fetch.clone());
        }
        fetches
    }

    /// Removes one fetch whose deadline has passed.
    pub fn poll_expired(&mut self, now: Time) -> Option<OpenFetch> {
        let id = self.deadlines.due(now)?;
        self.remove(id)
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.deadlines.next()
    }
}
