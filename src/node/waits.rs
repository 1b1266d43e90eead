//! The calls that have no reply yet, so that none of them waits for ever in silence.
//!
//! The hub reports slow fences, and gets that wait for a rank's first commit, since only it can say
//! who is missing. The node reports the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::client::call::{Call, Owner, Question, RequestId, Wait};
use crate::job::world::World;
use crate::util::time::{Time, earliest};

/// What a call without a timeout waits for.
#[derive(Debug, PartialEq)]
pub enum Subject {
    /// A key, or any key of its owner.
    Key(Owner, Option<Bytes>),
    /// A published name.
    Name(Bytes),
    /// Its turn to publish a name that other ranks publish too.
    Turn(Bytes),
    /// The start of the ranks that it spawned.
    Spawn,
}

impl Subject {
    /// `None` for a call that ends by itself, or that the hub reports.
    pub fn of(call: &Call) -> Option<Self> {
        match call {
            Call::Get(get) if !matches!(get.wait, Wait::For(_)) => {
                Some(Self::Key(get.owner, get.key.clone()))
            }
            Call::Ask(Question::Lookup(names, Wait::Briefly | Wait::Forever)) => {
                Some(Self::Name(names.first()?.clone()))
            }
            Call::Ask(Question::Publish { entries, .. }) => {
                Some(Self::Turn(entries.first()?.key.clone()))
            }
            Call::Ask(Question::Spawn(_)) => Some(Self::Spawn),
            _ => None,
        }
    }

    /// Waits with one topic are reported once in a job.
    pub fn topic(&self) -> &'static str {
        match self {
            Self::Key(..) => "wait for a key",
            Self::Name(_) | Self::Turn(_) => "wait for a name",
            Self::Spawn => "wait for a spawn",
        }
    }

    /// The end of a sentence that begins `rank 0 on n1 has waited 30 s`.
    pub fn describe(&self, world: &World) -> String {
        let quote = |text: &Bytes| format!("{:?}", String::from_utf8_lossy(text));
        match self {
            Self::Key(owner, key) => {
                let owner = match owner {
                    Owner::Process(process) => world.describe(*process),
                    Owner::Any(_) => "any rank".into(),
                    Owner::Neighbour => "a rank on its node".into(),
                };
                match key {
                    Some(key) => format!("for the key {} of {owner}", quote(key)),
                    None => format!("for the keys of {owner}"),
                }
            }
            Self::Name(name) => format!("for a rank to publish the name {}", quote(name)),
            Self::Turn(name) => format!("behind other ranks to publish the name {}", quote(name)),
            Self::Spawn => "for the ranks that it spawned to start".into(),
        }
    }
}

#[derive(Debug)]
struct OpenCall {
    since: Time,
    /// `None` if there is nothing, or nothing more, to report.
    subject: Option<Subject>,
}

#[derive(Debug)]
pub struct PendingCalls {
    calls: BTreeMap<RequestId, OpenCall>,
    patience: Duration,
    /// No call is overdue before this.
    check_at: Option<Time>,
}

impl PendingCalls {
    /// Calls are overdue after `patience`.
    pub fn new(patience: Duration) -> Self {
        Self {
            calls: BTreeMap::new(),
            patience,
            check_at: None,
        }
    }

    pub fn begin(&mut self, request: RequestId, subject: Option<Subject>, now: Time) {
        if subject.is_some() {
            self.check_at.get_or_insert(now + self.patience);
        }
        let since = now;
        self.calls.insert(request, OpenCall { since, subject });
    }

    pub fn end(&mut self, request: RequestId) {
        self.calls.remove(&request);
    }

    /// Ends all calls of a client that is gone.
    pub fn forget(&mut self, client: u64) {
        let own = RequestId { client, tag: 0 }..=RequestId {
            client,
            tag: u32::MAX,
        };
        while let Some((&request, _)) = self.calls.range(own.clone()).next() {
            self.calls.remove(&request);
        }
    }

    /// The hub knows of this call, and will report it.
    pub fn leave_to_hub(&mut self, request: RequestId) {
        if let Some(call) = self.calls.get_mut(&request) {
            call.subject = None;
        }
    }

    /// When the oldest call was made.
    pub fn oldest(&self) -> Option<Time> {
        self.calls.values().map(|call| call.since).min()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.check_at.filter(|_| !self.calls.is_empty())
    }

    /// One overdue call for each topic, with its client. No call is given twice.
    pub fn take_overdue(&mut self, now: Time) -> Vec<(u64, Subject)> {
        let mut overdue = BTreeMap::new();
        self.check_at = None;
        for (request, call) in &mut self.calls {
            let due = call.since + self.patience;
            if let Some(subject) = call.subject.take_if(|_| due <= now) {
                overdue
                    .entry(subject.topic())
                    .or_insert((request.client, subject));
            } else if call.subject.is_some() {
                self.check_at = earliest([self.check_at, Some(due)]);
            }
        }
        overdue.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{request, seconds};

    #[test]
    fn a_call_is_reported_once_and_only_if_it_is_still_open() {
        let mut waits = PendingCalls::new(seconds(30));
        waits.begin(request(1, 0), Some(Subject::Spawn), seconds(0));
        waits.begin(request(2, 0), Some(Subject::Spawn), seconds(10));
        waits.begin(request(3, 0), None, seconds(5));
        waits.end(request(1, 0));
        assert_eq!(waits.take_overdue(seconds(30)), []);
        assert_eq!(waits.poll_timeout(), Some(seconds(40)));
        assert_eq!(waits.take_overdue(seconds(40)), [(2, Subject::Spawn)]);
        assert_eq!(waits.poll_timeout(), None);
        assert_eq!(waits.oldest(), Some(seconds(5)));
        waits.forget(3);
        assert_eq!(waits.oldest(), Some(seconds(10)));
    }
}
