//! Checks the server against the bytes of each libpmix release.
//!
//! `tests/programs/pmix_tour.c` makes most PMIx calls as rank 0 of a scripted job, and checks their
//! results. `recordings/` holds its conversation under each release, in hex: `>` marks what the
//! library sent, and `<` what we answered and it accepted. A replay must lead to the same calls and
//! the same answers, and needs no library.
//!
//! The feature `conda-clients` adds tests that run the real libraries. After a change to what we
//! send, have those write the files anew:
//!
//! ```sh
//! RECORD=1 cargo test --lib --features conda-clients recorded::live
//! ```

use std::sync::Arc;
use std::time::Duration;

use super::new_shared;
use crate::client::call::{Answer, Call, Collect, KeyValue, Name, Question, Reply};
use crate::client::testing::{Harness, child, job};
use crate::error::ErrorKind;
use crate::job::Rank;
use crate::pmix::value::Value;
use crate::pmix::{Session, death_notification};

/// A session, and a stand-in for its node that checks each call and answers at once.
struct Tour {
    client: Harness,
    /// The kinds of call so far.
    seen: Vec<String>,
}

impl Tour {
    fn new() -> Self {
        let client = Harness::new(Session::new(&new_shared()), job(&[0, 1]));
        Self {
            client,
            seen: Vec::new(),
        }
    }

    /// Takes bytes from the library, and returns those for it.
    fn exchange(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.client.send(bytes).unwrap();
        while let Some((_, call)) = self.client.calls.front().cloned() {
            let reply = self.handle_call(&call);
            self.client.answer(reply);
            if matches!(call, Call::Notify(_)) {
                let death = death_notification("job", Rank(1));
                self.client
                    .run(|session, context| session.handle_notification(&death, context));
            }
        }
        std::mem::take(&mut self.client.written)
    }

    fn handle_call(&mut self, call: &Call) -> Reply {
        let mut answer = Answer::Done;
        let kind = match call {
            Call::Join(Rank(0)) => "join".into(),
            Call::Commit(entries) => {
                assert!(
                    entries
                        .iter()
                        .any(|(_, sent)| *sent == entry("mine", "text"))
                );
                "commit".into()
            }
            Call::Fence(fence) => {
                if fence.collect == Collect::Yes {
                    assert_eq!(fence.timeout, Some(Duration::from_secs(30)));
                }
                answer = Answer::Fenced(7);
                format!(
                    "{:?} of {}",
                    fence.operation,
                    fence.participants.iter().count()
                )
            }
            Call::Get(get) if get.key.as_ref().is_some_and(|key| key != "theirs") => {
                return Err(ErrorKind::NotFound.because("no such key"));
            }
            Call::Get(get) => {
                let text = if get.refresh { "new" } else { "old" };
                answer = Answer::Values {
                    owner: self.client.here.namespace.process(Rank(1)),
                    version: 1,
                    entries: vec![entry("theirs", text)],
                };
                format!("get {text}")
            }
            Call::Ask(question) => self.handle_question(question, &mut answer).into(),
            Call::Notify(notification) => format!("notify {}", notification.code),
            Call::Cleanup(paths) => format!("clean {}", paths[0].path.display()),
            Call::Abort { status, message } => format!("abort {status} {message}"),
            Call::Finalize => "finalize".into(),
            // The libraries subscribe to events of their own, which differ.
            Call::Subscribe(_) | Call::Unsubscribe(_) => return Ok(answer),
            other => panic!("the tour makes no such call: {other:?}"),
        };
        self.seen.push(kind);
        Ok(answer)
    }

    fn handle_question(&mut self, question: &Question, answer: &mut Answer) -> &'static str {
        match question {
            Question::Publish { entries, .. } => {
                assert_eq!(*entries, [entry("service", "port")]);
                "publish"
            }
            Question::Lookup(names, _) => {
                assert_eq!(*names, ["service"]);
                let publisher = ("job".into(), Rank(1));
                *answer = Answer::Names(vec![Name {
                    publisher,
                    entry: entry("service", "port"),
                }]);
                "lookup"
            }
            Question::Unpublish(names) => {
                assert_eq!(*names, ["service"]);
                "unpublish"
            }
            Question::Spawn(spawn) => {
                let program = &spawn.programs[0];
                assert_eq!(program.command, ["child", "argument"]);
                assert_eq!(program.hosts, ["n2"]);
                assert!(
                    program
                        .environment
                        .contains(&("PMIX_OWN".into(), "1".into()))
                );
                assert_eq!((program.ranks, &spawn.refusal), (2, &None));
                let child = Arc::new(child());
                self.client.here.world.insert(child.clone()).unwrap();
                *answer = Answer::Namespace(child);
                "spawn"
            }
            Question::Namespace(name) => panic!("the tour names no namespace {name}"),
        }
    }

    fn assert_complete(&self, release: u32) {
        let mut expected = vec!["join", "commit", "Plain of 2", "get old"];
        if release >= 4 {
            expected.push("get new");
            expected.push(r#"Named("construct", b"group") of 2"#);
            expected.push(r#"Named("destruct", b"group") of 2"#);
        }
        expected.extend([
            "publish",
            "lookup",
            "unpublish",
            "notify -4000",
            "clean /dev/shm/segment",
        ]);
        expected.extend([
            "spawn",
            "Connect of 3",
            "Disconnect of 3",
            "abort 7 why",
            "finalize",
        ]);
        assert_eq!(self.seen, expected);
        assert!(
            self.client.warnings.is_empty(),
            "{:?}",
            self.client.warnings
        );
    }
}

fn entry(key: &'static str, text: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Value::string(text).0,
    }
}

fn replay(release: u32, recording: &str) {
    // The stream may reach us in pieces of any size.
    for piece in [usize::MAX, 1] {
        let (mut tour, mut answered) = (Tour::new(), Vec::new());
        for (number, line) in (1..).zip(recording.lines()) {
            let (direction, digits) = line.split_at(1);
            let bytes = hex::decode(digits.trim()).unwrap();
            if direction == ">" {
                for piece in bytes.chunks(piece) {
                    answered.extend(tour.exchange(piece));
                }
            } else {
                let answered = hex::encode(std::mem::take(&mut answered));
                assert_eq!(answered, digits.trim(), "line {number}");
            }
        }
        assert!(answered.is_empty());
        tour.assert_complete(release);
    }
}

#[test]
fn libpmix_3() {
    replay(3, include_str!("recordings/libpmix3.hex"));
}

#[test]
fn libpmix_4() {
    replay(4, include_str!("recordings/libpmix4.hex"));
}

#[test]
fn libpmix_5() {
    replay(5, include_str!("recordings/libpmix5.hex"));
}

#[test]
fn libpmix_6() {
    replay(6, include_str!("recordings/libpmix6.hex"));
}

#[cfg(feature = "conda-clients")]
mod live {
    use super::*;
    use crate::pmix::tests::library::{Program, ROOT};

    /// Runs the tour on a stack of `tests/programs/Makefile`.
    fn run(release: u32, stack: &str) {
        let mut tour = Tour::new();
        let arguments = [&*release.to_string()];
        let program = Program::new(stack, "pmix_tour", &arguments, Rank(0), &tour.client.here);
        let (mut recording, mut unanswered) = (String::new(), Vec::new());
        let passed = program.run(|bytes| {
            unanswered.extend(bytes);
            let answer = tour.exchange(bytes);
            if !answer.is_empty() {
                let request = hex::encode(std::mem::take(&mut unanswered));
                recording += &format!("> {request}\n< {}\n", hex::encode(&answer));
            }
            answer
        });
        assert!(passed, "after {:?}", tour.seen);
        tour.assert_complete(release);
        if std::env::var_os("RECORD").is_some() {
            let file = format!("{ROOT}/src/pmix/tests/recordings/libpmix{release}.hex");
            std::fs::write(file, recording).unwrap();
        }
    }

    #[test]
    fn libpmix_3() {
        run(3, "pmix3");
    }

    #[test]
    fn libpmix_4() {
        run(4, "pmix");
    }

    #[test]
    fn libpmix_5() {
        run(5, "pmix5");
    }

    #[test]
    fn libpmix_6() {
        run(6, "pmix6");
    }
}
