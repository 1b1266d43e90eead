//! What the launcher is told: each kind of trouble once, and no warning after the job's end.

use std::collections::{BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hasher};

use super::HubEvent;
use crate::client::call::Print;
use crate::limits;
use crate::util::text::one_line;

#[derive(Debug, Default)]
pub struct EventQueue {
    queue: VecDeque<HubEvent>,
    /// Hashes of the topics that have had their one message. Ranks choose some, at any length.
    topics: BTreeSet<u64>,
    has_ended: bool,
    is_finished: bool,
}

impl EventQueue {
    pub fn push(&mut self, event: HubEvent) {
        self.queue.push_back(event);
    }

    pub fn message(&mut self, text: &str) {
        if !self.has_ended {
            self.push(HubEvent::Message(one_line(text)));
        }
    }

    /// Prints a line, unless one with the same topic was printed.
    pub fn warn(&mut self, topic: &str, text: &str) {
        if self.is_new(topic.as_bytes()) {
            self.message(text);
        }
    }

    pub fn print(&mut self, print: Print) {
        if print.topic.is_none_or(|topic| self.is_new(&topic)) {
            self.push(HubEvent::Output {
                to_stdout: print.to_stdout,
                text: print.text,
            });
        }
    }

    /// Returns whether the job was still running.
    pub fn end(&mut self, status: i32, message: &str) -> bool {
        if self.has_ended || self.is_finished {
            return false;
        }
        self.has_ended = true;
        let message = message.into();
        self.push(HubEvent::End { status, message });
        true
    }

    pub fn finish(&mut self) {
        self.is_finished = true;
        self.push(HubEvent::Finished);
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn has_events(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn poll_event(&mut self) -> Option<HubEvent> {
        self.queue.pop_front()
    }

    fn is_new(&mut self, topic: &[u8]) -> bool {
        let mut hasher = DefaultHasher::new();
        hasher.write(topic);
        let hash = hasher.finish();
        if self.topics.len() < limits::PENDING {
            self.topics.insert(hash)
        } else {
            !self.topics.contains(&hash)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_is_printed_once_and_nothing_after_the_end() {
        let mut events = EventQueue::default();
        events.warn("tcp", "first");
        events.warn("tcp", "second");
        assert!(events.end(3, "over") && !events.end(4, "again"));
        events.warn("ucx", "late");
        let end = HubEvent::End {
            status: 3,
            message: "over".into(),
        };
        assert_eq!(events.queue, [HubEvent::Message("first".into()), end]);
    }
}
