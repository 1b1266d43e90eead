//! What the store has to say, in order.
//!
//! An answer can hold all of a rank's keys, and one commit can end thousands of waits. So answers
//! are read from the table only as they are polled, one at a time.

use std::collections::VecDeque;

use super::current::PROGRAM_ENDED;
use super::fetches::Fetch;
use super::table::{KeyTable, View};
use crate::client::call::{Answer, Get, Reply, RequestId, Wait};
use crate::error::{Error, ErrorKind};
use crate::job::{NodeId, Process};
use crate::util::chunks::Chunks;

/// Work for the node.
#[derive(Debug)]
pub enum Output {
    /// The end of a get.
    Answer(RequestId, Reply),
    /// A message for another node, or for the hub.
    Fetch(NodeId, Fetch),
    /// The answer to a fetch: a block, or nothing if the asker is up to date.
    Fetched(NodeId, u64, Chunks),
    /// For the hub: these clients have long waited for a rank's first commit. None do, if empty.
    Waiting(Process, Vec<RequestId>),
}

#[derive(Debug)]
enum Queued {
    Ready(Output),
    GetAnswer(RequestId, Get, Process, View),
    FetchAnswer(NodeId, Fetch, Process),
}

#[derive(Debug, Default)]
pub struct Outputs(VecDeque<Queued>);

impl Outputs {
    pub fn push(&mut self, output: Output) {
        self.0.push_back(Queued::Ready(output));
    }

    /// Ends a get with what the table has of this rank, which may lack the key.
    pub fn answer_get(&mut self, request: RequestId, get: Get, owner: Process, view: View) {
        self.0
            .push_back(Queued::GetAnswer(request, get, owner, view));
    }

    /// Ends a get whose key was not found.
    pub fn fail_get(&mut self, request: RequestId, get: &Get) {
        self.push(Output::Answer(request, Err(missing(get.wait))));
    }

    /// Sends a node the changes of one of our ranks that it lacks.
    pub fn answer_fetch(&mut self, asker: NodeId, fetch: Fetch, owner: Process) {
        self.0.push_back(Queued::FetchAnswer(asker, fetch, owner));
    }

    pub fn poll(&mut self, us: NodeId, table: &KeyTable) -> Option<Output> {
        Some(match self.0.pop_front()? {
            Queued::Ready(output) => output,
            Queued::GetAnswer(request, get, owner, view) => {
                let answer = read(table, owner, view, &get);
                Output::Answer(request, answer.ok_or_else(|| missing(get.wait)))
            }
            Queued::FetchAnswer(asker, fetch, owner) => {
                let block = table.changes(us, [owner].into_iter(), fetch.have);
                Output::Fetched(asker, fetch.id, block.unwrap_or_default())
            }
        })
    }
}

/// The key that was asked for, then the others that the get wants. `None` if the key is missing.
fn read(table: &KeyTable, owner: Process, view: View, get: &Get) -> Option<Answer> {
    let record = table.record(owner, view)?;
    let mut entries = Vec::new();
    if let Some(key) = &get.key {
        entries.push(record.get(key)?.clone());
    }
    if let Some(version) = get.others_since {
        for (_, entry) in record.since(version) {
            if Some(&entry.key) != get.key.as_ref() && entry.key != PROGRAM_ENDED {
                entries.push(entry.clone());
            }
        }
    }
    Some(Answer::Values {
        owner,
        version: record.version(),
        entries,
    })
}

/// A missing key is a timeout to a caller that gave one.
fn missing(wait: Wait) -> Error {
    if matches!(wait, Wait::For(_)) {
        ErrorKind::Timeout.because("the key did not come in time")
    } else {
        ErrorKind::NotFound.because("the key was not found")
    }
}
