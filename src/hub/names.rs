//! Published names, through which ranks find each other to connect.
//!
//! Several ranks may publish one name if each value can be read only once; lookups then take the values
//! in order. That is how Open MPI's clients queue at a port. Each goes on to look up the server's value,
//! and must get the one that belongs to its own, so they publish in turn.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use super::Caller;
use crate::client::call::{Answer, KeyValue, Name, Reply, Wait};
use crate::error::{ErrorKind, Result};
use crate::job::{Process, Rank};
use crate::limits;
use crate::util::time::{Time, Timers};

/// A rank's namespace name and number, as clients know it.
type Publisher = (String, Rank);

/// A call to publish.
#[derive(Debug)]
pub struct Publication {
    pub caller: Caller,
    pub publisher: Publisher,
    pub entries: Vec<KeyValue>,
    pub is_once: bool,
}

#[derive(Debug)]
struct Published {
    name: Name,
    is_once: bool,
}

#[derive(Debug)]
struct Lookup {
    caller: Caller,
    keys: Vec<Bytes>,
    /// The key that it is listed under in `Names::wanted`.
    missing: Bytes,
}

#[derive(Debug, Default)]
pub struct Names {
    /// No queue is empty.
    published: BTreeMap<Bytes, VecDeque<Published>>,
    lookups: BTreeMap<u64, Lookup>,
    wanted: BTreeSet<(Bytes, u64)>,
    lookups_of: BTreeSet<(Process, u64)>,
    last_lookup: u64,
    /// The ranks whose turn it is, with the key that each has published.
    turns: BTreeMap<Process, (Publisher, Bytes)>,
    /// For each of those keys, who is next.
    next_in_turn: BTreeMap<Bytes, VecDeque<Publication>>,
    /// What names, lookups and waiting publications take together.
    bytes: usize,
    limit: usize,
    timers: Timers<u64>,
    replies: VecDeque<(Caller, Reply)>,
}

fn entry_size(entry: &KeyValue) -> usize {
    entry.key.len() + entry.value.len() + size_of::<Published>()
}

fn lookup_size(keys: &[Bytes]) -> usize {
    let keys = keys.iter().map(|key| key.len() + size_of::<Bytes>());
    size_of::<Lookup>() + keys.sum::<usize>()
}

impl Publication {
    fn size(&self) -> usize {
        self.entries.iter().map(entry_size).sum()
    }
}

impl Names {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn publish(&mut self, publication: Publication) {
        let caller = publication.caller;
        let reply = self.insert(publication).map(|()| Answer::Done);
        self.replies.push_back((caller, reply));
    }

    /// Publishes once every earlier publisher of the same key has had its next lookup answered.
    pub fn publish_in_turn(&mut self, publication: Publication) {
        let process = publication.caller.process;
        let Some(key) = publication.entries.first().map(|entry| entry.key.clone()) else {
            return self.publish(publication);
        };
        self.end_turn(process, true);
        if !self.next_in_turn.contains_key(&key) {
            self.next_in_turn.insert(key.clone(), VecDeque::new());
            return self.begin_turn(key, publication);
        }
        match self.charge(publication.size()) {
            Ok(()) => {
                let queue = self.next_in_turn.entry(key).or_default();
                queue.push_back(publication);
            }
            Err(error) => self.replies.push_back((publication.caller, Err(error))),
        }
    }

    /// Withdraws a publisher's values of these keys, or of all keys if there are none.
    pub fn unpublish(&mut self, caller: Caller, publisher: &Publisher, keys: &[Bytes]) {
        let mut reply = Ok(Answer::Done);
        if keys.is_empty() {
            for key in self.published.keys().cloned().collect::<Vec<_>>() {
                self.withdraw(publisher, &key);
            }
        }
        for key in keys {
            if !self.withdraw(publisher, key) {
                reply = Err(ErrorKind::NotFound.because("this rank has not published the name"));
            }
        }
        self.replies.push_back((caller, reply));
    }

    pub fn look_up(&mut self, caller: Caller, keys: Vec<Bytes>, wait: Wait, now: Time) {
        let missing = self.first_missing(&keys).filter(|_| wait != Wait::No);
        let Some(missing) = missing else {
            return self.answer(caller, &keys, ErrorKind::NotFound);
        };
        if let Err(error) = self.charge(lookup_size(&keys)) {
            return self.replies.push_back((caller, Err(error)));
        }
        self.last_lookup += 1;
        let id = self.last_lookup;
        if let Wait::For(limit) = wait {
            self.timers.set(now.saturating_add(limit), id);
        }
        self.wanted.insert((missing.clone(), id));
        self.lookups_of.insert((caller.process, id));
        let lookup = Lookup {
            caller,
            keys,
            missing,
        };
        self.lookups.insert(id, lookup);
    }

    /// A rank is gone, so it must neither take a value nor hold up others. Its names stay.
    pub fn forget(&mut self, process: Process) {
        let own = (process, 0)..=(process, u64::MAX);
        while let Some(&(_, id)) = self.lookups_of.range(own.clone()).next() {
            self.remove_lookup(id);
        }
        for queue in self.next_in_turn.values_mut() {
            while let Some(index) = queue.iter().position(|next| next.caller.process == process) {
                self.bytes -= queue.remove(index).map_or(0, |next| next.size());
            }
        }
        self.end_turn(process, false);
    }

    pub fn advance(&mut self, now: Time) {
        while let Some(id) = self.timers.due(now) {
            if let Some(lookup) = self.remove_lookup(id) {
                self.answer(lookup.caller, &lookup.keys, ErrorKind::Timeout);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn poll_reply(&mut self) -> Option<(Caller, Reply)> {
        self.replies.pop_front()
    }

    fn insert(&mut self, publication: Publication) -> Result<()> {
        for entry in &publication.entries {
            let first = self.published.get(&entry.key).and_then(VecDeque::front);
            if first.is_some_and(|first| !(first.is_once && publication.is_once)) {
                return Err(ErrorKind::Exists.because("the name is already published"));
            }
        }
        self.charge(publication.size())?;
        let mut keys = Vec::new();
        for entry in publication.entries {
            keys.push(entry.key.clone());
            let queue = self.published.entry(entry.key.clone()).or_default();
            queue.push_back(Published {
                name: Name {
                    publisher: publication.publisher.clone(),
                    entry,
                },
                is_once: publication.is_once,
            });
        }
        for key in keys {
            self.wake_lookups(key);
        }
        Ok(())
    }

    /// Answers the lookups that wait for a key, oldest first, for as long as it has a value.
    fn wake_lookups(&mut self, key: Bytes) {
        let waiting = (key.clone(), 0)..=(key.clone(), u64::MAX);
        while self.published.contains_key(&key)
            && let Some(&(_, id)) = self.wanted.range(waiting.clone()).next()
        {
            if let Some(missing) = self.first_missing(&self.lookups[&id].keys) {
                self.wanted.remove(&(key.clone(), id));
                self.wanted.insert((missing.clone(), id));
                self.lookups
                    .entry(id)
                    .and_modify(|lookup| lookup.missing = missing);
            } else if let Some(lookup) = self.remove_lookup(id) {
                self.answer(lookup.caller, &lookup.keys, ErrorKind::NotFound);
            }
        }
    }

    fn first_missing(&self, keys: &[Bytes]) -> Option<Bytes> {
        let is_missing = |key: &&Bytes| !self.published.contains_key(*key);
        keys.iter().find(is_missing).cloned()
    }

    fn remove_lookup(&mut self, id: u64) -> Option<Lookup> {
        let lookup = self.lookups.remove(&id)?;
        self.wanted.remove(&(lookup.missing.clone(), id));
        self.lookups_of.remove(&(lookup.caller.process, id));
        self.bytes -= lookup_size(&lookup.keys);
        Some(lookup)
    }

    /// Replies with those of the keys that are published.
    fn answer(&mut self, caller: Caller, keys: &[Bytes], if_none: ErrorKind) {
        let names: Vec<_> = keys.iter().filter_map(|key| self.read(key)).collect();
        let is_found = !names.is_empty();
        let size = |name: &Name| entry_size(&name.entry) + name.publisher.0.len();
        let size = names.iter().map(size).sum();
        let reply = if is_found {
            limits::check("bytes in a lookup", size, limits::HEAD).map(|()| Answer::Names(names))
        } else {
            Err(if_none.because("the name is not published"))
        };
        self.replies.push_back((caller, reply));
        self.end_turn(caller.process, is_found);
    }

    fn read(&mut self, key: &Bytes) -> Option<Name> {
        let first = self.published.get(key)?.front()?;
        if first.is_once {
            self.remove(key, 0)
        } else {
            Some(first.name.clone())
        }
    }

    /// Returns whether the publisher had a value of this key.
    fn withdraw(&mut self, publisher: &Publisher, key: &Bytes) -> bool {
        let is_own = |published: &Published| published.name.publisher == *publisher;
        let mut had_one = false;
        while let Some(queue) = self.published.get(key)
            && let Some(index) = queue.iter().position(is_own)
        {
            self.remove(key, index);
            had_one = true;
        }
        had_one
    }

    fn remove(&mut self, key: &Bytes, index: usize) -> Option<Name> {
        let queue = self.published.get_mut(key)?;
        let name = queue.remove(index)?.name;
        if queue.is_empty() {
            self.published.remove(key);
        }
        self.bytes -= entry_size(&name.entry);
        Some(name)
    }

    fn begin_turn(&mut self, key: Bytes, publication: Publication) {
        let caller = publication.caller;
        let turn = (publication.publisher.clone(), key);
        self.turns.insert(caller.process, turn);
        let result = self.insert(publication);
        let has_failed = result.is_err();
        self.replies
            .push_back((caller, result.map(|()| Answer::Done)));
        if has_failed {
            self.end_turn(caller.process, true);
        }
    }

    /// A rank that did not get what it came for takes its own value back, or the next rank would be
    /// mistaken for it.
    fn end_turn(&mut self, process: Process, keeps_value: bool) {
        let Some((publisher, key)) = self.turns.remove(&process) else {
            return;
        };
        if !keeps_value {
            self.withdraw(&publisher, &key);
        }
        match self
            .next_in_turn
            .get_mut(&key)
            .and_then(VecDeque::pop_front)
        {
            Some(next) => {
                self.bytes -= next.size();
                self.begin_turn(key, next);
            }
            None => {
                self.next_in_turn.remove(&key);
            }
        }
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        limits::check("bytes of published names", self.bytes + bytes, self.limit)?;
        self.bytes += bytes;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::NodeId;
    use crate::testing::{process, request, seconds};

    fn caller(rank: u32) -> Caller {
        Caller {
            node: NodeId(0),
            request: request(rank.into(), 0),
            process: process(rank),
        }
    }

    fn publication(rank: u32, key: &'static str, is_once: bool) -> Publication {
        Publication {
            caller: caller(rank),
            publisher: ("job".into(), Rank(rank)),
            entries: vec![KeyValue {
                key: key.into(),
                value: Bytes::new(),
            }],
            is_once,
        }
    }

    fn look_up(names: &mut Names, rank: u32, key: &'static str) {
        let wait = Wait::For(seconds(10));
        names.look_up(caller(rank), vec![key.into()], wait, Time::ZERO);
    }

    /// Each reply as `RANK: OUTCOME`.
    fn replies(names: &mut Names) -> Vec<String> {
        let describe = |(caller, reply): (Caller, Reply)| {
            let outcome = match reply {
                Ok(Answer::Names(found)) => format!("read {}", found[0].publisher.1),
                Ok(_) => "done".into(),
                Err(error) => format!("{:?}", error.kind),
            };
            format!("{}: {outcome}", caller.process.rank)
        };
        names.replies.drain(..).map(describe).collect()
    }

    #[test]
    fn only_names_that_are_read_once_queue() {
        let mut names = Names::new(1 << 20);
        for (rank, key, is_once) in [(1, "a", true), (2, "a", true), (3, "a", false)] {
            names.publish(publication(rank, key, is_once));
        }
        assert_eq!(replies(&mut names), ["1: done", "2: done", "3: Exists"]);
        for _ in 0..3 {
            look_up(&mut names, 0, "a");
        }
        names.advance(seconds(10));
        assert_eq!(
            replies(&mut names),
            ["0: read 1", "0: read 2", "0: Timeout"]
        );
        assert_eq!(names.bytes, 0);
    }

    #[test]
    fn clients_of_one_port_meet_its_server_one_at_a_time() {
        let mut names = Names::new(1 << 20);
        names.publish_in_turn(publication(1, "connect", true));
        names.publish_in_turn(publication(2, "connect", true));
        names.publish_in_turn(publication(0, "accept", true));
        look_up(&mut names, 0, "connect");
        assert_eq!(replies(&mut names), ["1: done", "0: done", "0: read 1"]);
        look_up(&mut names, 1, "accept");
        assert_eq!(replies(&mut names), ["1: read 0", "2: done"]);
    }

    #[test]
    fn a_client_that_dies_or_gives_up_leaves_the_port_to_the_next() {
        let mut names = Names::new(1 << 20);
        for rank in 1..=4 {
            names.publish_in_turn(publication(rank, "connect", true));
        }
        look_up(&mut names, 1, "accept");
        names.forget(process(2));
        names.advance(seconds(10));
        names.forget(process(3));
        look_up(&mut names, 0, "connect");
        let expected = ["1: done", "1: Timeout", "3: done", "4: done", "0: read 4"];
        assert_eq!(replies(&mut names), expected);
        assert_eq!(names.bytes, 0);
    }
}
