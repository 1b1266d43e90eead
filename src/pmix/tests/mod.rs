//! Tests of whole sessions.

#[cfg(feature = "conda-clients")]
mod library;
#[cfg(feature = "conda-clients")]
mod placement;
mod recorded;

use super::codec::{Encoding, Writer};
use super::constants::{Command, rank, status, tag};
use super::value::{Info, Value};
use super::{EncodingCache, Session, death_notification, framing, keys, may_be_cached};
use crate::client::call::{Answer, Call};
use crate::client::testing::{Harness, child, first_node_of, job};
use crate::error::ErrorKind;
use crate::job::Rank;
use crate::pmix::constants::{data_type, scope};

fn new_shared() -> EncodingCache {
    EncodingCache::new(&crate::Settings::default())
}

/// The hello of rank 0 of `job`, which ends with these bytes.
fn hello(tail: &[u8]) -> Vec<u8> {
    let body = [b"native\0\0\0\0\0\0job\0\0\0\0\0", tail].concat();
    let header = [u32::MAX, tag::HELLO, body.len() as u32, 0].map(u32::to_ne_bytes);
    [header.concat(), body].concat()
}

/// A libpmix 5 that has joined a job of two ranks.
fn joined(shared: &EncodingCache) -> Harness {
    let mut client = Harness::new(Session::new(shared), job(&[0, 1]));
    client.send(&hello(b"5.0.8\0v41\0\x01")).unwrap();
    client.answer(Ok(Answer::Done));
    client
}

/// Sends a request, and returns what is sent back at once.
fn request(client: &mut Harness, command: Command, items: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut body = Writer::new(Encoding::V41);
    body.item().byte(command as u8);
    items(&mut body);
    client.written.clear();
    client.send(&framing::encode(101, body).concat()).unwrap();
    client.written.clone()
}

fn reply_with(status: i32) -> Vec<u8> {
    let mut body = Writer::new(Encoding::V41);
    body.item().status(status);
    framing::encode(101, body).concat()
}

#[test]
fn libpmix_2_is_refused_in_words_for_the_user() {
    for tail in [b"2.0.3\0".as_slice(), b"2.1.4\0v20\0\x01hash\0"] {
        let mut client = Harness::new(Session::new(&new_shared()), job(&[0]));
        let error = client.send(&hello(tail)).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Unsupported);
        assert!(error.message.contains("is too old"), "{error}");
        assert!(
            client.written.is_empty(),
            "libpmix 4.2 would take any answer for yes"
        );
    }
}

#[test]
fn an_isolated_session_neither_reads_nor_changes_the_shared_job_data() {
    let shared = new_shared();
    let job_data = |client: &mut Harness| request(client, Command::Req, |_| {});
    let real = job_data(&mut joined(&shared));
    let mut worker = joined(&shared);
    worker.session.isolate();
    worker.here = first_node_of(job(&[0, 0]));
    assert_ne!(job_data(&mut worker), real);
    assert_eq!(job_data(&mut joined(&shared)), real);
}

#[test]
fn a_group_that_we_cannot_form_fails_at_once_and_is_named() {
    for (key, named) in [
        (keys::GROUP_BOOTSTRAP, "bootstrap"),
        (keys::GROUP_ADD_MEMBERS, "added"),
    ] {
        let mut client = joined(&new_shared());
        let reply = request(&mut client, Command::GroupConstruct, |body| {
            body.item().string("group");
            body.processes(&[("job".into(), Rank(0))]);
            body.infos(&[Info::new(key, Value::number(data_type::SIZE, 2))]);
        });
        assert_eq!(reply, reply_with(status::ERR_NOT_SUPPORTED));
        assert!(client.warnings[0].contains(named));
    }
}

#[test]
fn open_mpis_fence_after_a_connect_is_a_disconnect_and_anothers_is_not() {
    for (key, expected) in [("btl.tcp.5.0", 1), ("address", 0)] {
        let mut client = joined(&new_shared());
        client.here.world.insert(child().into()).unwrap();
        request(&mut client, Command::Commit, |body| {
            body.item().byte(scope::REMOTE);
            body.item().byte(1).nested(|buffer| {
                buffer.key_value(key, &Value::string("x"));
            });
        });
        client.answer(Ok(Answer::Done));
        let mut disconnects = 0;
        for command in [Command::Connect, Command::Fence, Command::Fence] {
            request(&mut client, command, |body| {
                body.processes(&[("job".into(), Rank(0)), ("job@1".into(), rank::WILDCARD)]);
                body.infos(&[]);
            });
            client.answer(Ok(Answer::Fenced(1)));
            if let Some((_, call)) = client.calls.pop_front() {
                assert_eq!(call, Call::Disconnected);
                disconnects += 1;
            }
        }
        assert_eq!(disconnects, expected);
    }
}

#[test]
fn an_event_is_cached_unless_its_source_forbids_it() {
    let with_flag = |on: bool| {
        let mut event = death_notification("job", Rank(1));
        let flag = Info::new(keys::EVENT_DO_NOT_CACHE, Value::number(data_type::BOOL, on));
        event.details.push(flag.into_key_value());
        event
    };
    assert!(may_be_cached(&death_notification("job", Rank(1))));
    assert!(may_be_cached(&with_flag(false)));
    assert!(!may_be_cached(&with_flag(true)));
}
