//! What each real libpmix answers about the hosts, node ids and programs of a job's ranks.

use super::library::Program;
use crate::client::call::{Answer, Call, KeyValue, Owner};
use crate::client::testing::{Harness, job};
use crate::error::ErrorKind;
use crate::job::{NodeId, Rank};
use crate::pmix::value::Value;
use crate::pmix::{EncodingCache, Session};
use crate::settings::Settings;

const STACKS: [(&str, &str); 4] = [
    ("3", "pmix3"),
    ("4", "pmix"),
    ("5", "pmix5"),
    ("6", "pmix6"),
];

/// Runs `pmix_placement` as each of `ranks` in turn. They are all on the second node.
fn check(settings: &Settings, nodes: u32, size: u32, ranks: &[u32], how: &str) {
    let placement: Vec<_> = (0..size).map(|rank| rank % nodes).collect();
    let mut namespace = job(&placement);
    namespace.layout = namespace.layout.with_programs(&[size / 2; 2]).unwrap();
    let shared = EncodingCache::new(settings);
    for (release, stack) in STACKS {
        for rank in ranks {
            let mut client = Harness::new(Session::new(&shared), namespace.clone());
            client.here.node = NodeId(1);
            let arguments = [release, &nodes.to_string(), how];
            let program = Program::new(
                stack,
                "pmix_placement",
                &arguments,
                Rank(*rank),
                &client.here,
            );
            let passed = program.run(|bytes| exchange(&mut client, bytes));
            assert!(passed, "rank {rank} on libpmix {release}");
        }
    }
}

/// Stands in for a node at which every rank has a key `card`, but only even ranks when refreshed.
fn exchange(client: &mut Harness, bytes: &[u8]) -> Vec<u8> {
    client.send(bytes).unwrap();
    while let Some((_, call)) = client.calls.front() {
        let reply = match call {
            Call::Get(get) => match get.owner {
                Owner::Process(owner) if !get.refresh || owner.rank.0 % 2 == 0 => {
                    Ok(Answer::Values {
                        owner,
                        version: 1,
                        entries: vec![KeyValue {
                            key: "card".into(),
                            value: Value::string("text").0,
                        }],
                    })
                }
                _ => Err(ErrorKind::NotFound.because("no such key")),
            },
            _ => Ok(Answer::Done),
        };
        client.answer(reply);
    }
    std::mem::take(&mut client.written)
}

fn with_no_table() -> Settings {
    Settings {
        layout_ranks: 0,
        ..Settings::default()
    }
}

#[test]
fn by_default_a_rank_of_a_large_job_knows_every_other() {
    check(&Settings::default(), 100, 8400, &[1], "optional");
}

#[test]
fn ranks_that_share_job_data_each_get_right_answers() {
    // The first two ranks take one byte on the wire, and the third takes two.
    check(&Settings::default(), 4, 160, &[1, 5, 157], "optional");
}

#[test]
fn above_layout_ranks_a_refresh_finds_any_rank() {
    check(&with_no_table(), 4, 16, &[5], "refresh");
}

#[test]
fn above_layout_ranks_a_rank_is_known_once_it_has_been_read() {
    check(&with_no_table(), 4, 16, &[5], "read");
}
