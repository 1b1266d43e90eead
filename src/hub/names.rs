//! Published names, through which ranks find each other to connect.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::client::call::{Answer, KeyValue, Name, Reply, RequestId, Wait};
use crate::error::ErrorKind;
use crate::job::{NodeId, Rank};
use crate::limits;
use crate::util::time::{Time, Timers};

#[derive(Debug)]
struct Lookup {
    node: NodeId,
    request: RequestId,
    keys: Vec<Bytes>,
}

#[derive(Debug)]
pub struct Names {
    /// Each with whether it can be read only once.
    published: BTreeMap<Bytes, (Name, bool)>,
    bytes: usize,
    limit: usize,
    lookups: BTreeMap<u64, Lookup>,
    /// The lookups that wait for each key.
    wanted: BTreeMap<Bytes, Vec<u64>>,
    last_lookup: u64,
    timers: Timers<u64>,
    answers: VecDeque<(NodeId, RequestId, Reply)>,
}

fn weight(entry: &KeyValue) -> usize {
    entry.key.len() + entry.value.len() + size_of::<Name>()
}

impl Names {
    pub fn new(limit: usize) -> Self {
        let (published, lookups, wanted, timers, answers) = Default::default();
        Self {
            published,
            bytes: 0,
            limit,
            lookups,
            wanted,
            last_lookup: 0,
            timers,
            answers,
        }
    }

    pub fn publish(
        &mut self,
        publisher: &(String, Rank),
        entries: Vec<KeyValue>,
        once: bool,
    ) -> Reply {
        if entries
            .iter()
            .any(|entry| self.published.contains_key(&entry.key))
        {
            return Err(ErrorKind::Exists.because("the name is already published"));
        }
        limits::check(
            "bytes of published names",
            self.bytes + entries.iter().map(weight).sum::<usize>(),
            self.limit,
        )?;
        let mut woken = Vec::new();
        for entry in entries {
            self.remove(&entry.key);
            self.bytes += weight(&entry);
            woken.extend(self.wanted.remove(&entry.key).unwrap_or_default());
            self.published.insert(
                entry.key.clone(),
                (
                    Name {
                        publisher: publisher.clone(),
                        entry,
                    },
                    once,
                ),
            );
        }
        woken.into_iter().for_each(|id| self.review(id));
        Ok(Answer::Done)
    }

    pub fn unpublish(&mut self, publisher: &(String, Rank), keys: &[Bytes]) -> Reply {
        let is_own = |key: &&Bytes| {
            self.published
                .get(*key)
                .is_some_and(|(name, _)| name.publisher == *publisher)
        };
        let own: Vec<_> = match keys {
            [] => self.published.keys().filter(is_own).cloned().collect(),
            _ => keys.iter().filter(is_own).cloned().collect(),
        };
        own.iter().for_each(|key| self.remove(key));
        if own.len() < keys.len() {
            Err(ErrorKind::NotFound.because("this rank has not published the name"))
        } else {
            Ok(Answer::Done)
        }
    }

    pub fn look_up(
        &mut self,
        node: NodeId,
        request: RequestId,
        keys: Vec<Bytes>,
        wait: Wait,
        now: Time,
    ) {
        let lookup = Lookup {
            node,
            request,
            keys,
        };
        if wait == Wait::No {
            return self.answer(lookup, ErrorKind::NotFound);
        }
        self.last_lookup += 1;
        if let Wait::For(limit) = wait {
            self.timers.set(now.saturating_add(limit), self.last_lookup);
        }
        self.lookups.insert(self.last_lookup, lookup);
        self.review(self.last_lookup);
    }

    pub fn advance(&mut self, now: Time) {
        while let Some(id) = self.timers.due(now) {
            if let Some(lookup) = self.lookups.remove(&id) {
                self.answer(lookup, ErrorKind::Timeout);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn poll_reply(&mut self) -> Option<(NodeId, RequestId, Reply)> {
        self.answers.pop_front()
    }

    /// Answers a lookup once all its names are there.
    fn review(&mut self, id: u64) {
        let Some(lookup) = self.lookups.remove(&id) else {
            return;
        };
        match lookup
            .keys
            .iter()
            .find(|key| !self.published.contains_key(*key))
        {
            Some(missing) => {
                self.wanted.entry(missing.clone()).or_default().push(id);
                self.lookups.insert(id, lookup);
            }
            None => self.answer(lookup, ErrorKind::NotFound),
        }
    }

    fn answer(&mut self, lookup: Lookup, if_none: ErrorKind) {
        let mut names = Vec::new();
        for key in &lookup.keys {
            let Some((name, once)) = self.published.get(key).cloned() else {
                continue;
            };
            names.push(name);
            if once {
                self.remove(key);
            }
        }
        let size = names
            .iter()
            .map(|name| weight(&name.entry) + name.publisher.0.len())
            .sum();
        let reply = match names.is_empty() {
            true => Err(if_none.because("the name is not published")),
            false => limits::check("bytes in a lookup", size, limits::HEAD)
                .map(|()| Answer::Names(names)),
        };
        self.answers.push_back((lookup.node, lookup.request, reply));
    }

    fn remove(&mut self, key: &Bytes) {
        self.bytes -= self
            .published
            .remove(key)
            .map_or(0, |(name, _)| weight(&name.entry));
    }
}
