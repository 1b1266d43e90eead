//! Jobs that go well, and one that fails among others.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rollcall::internals::Contact;
use rollcall::{ErrorKind, Exit, Node, Path, Peer};

use crate::{PATIENCE, await_that, config, hub, peers, printed, wire_up};

#[test]
fn the_asked_for_path_carries_the_data() {
    for (setting, links) in [
        (("interfaces", "127.0.0.1"), "links: ucx=0 tcp=2 relay=0"),
        (("interfaces", "::1"), "links: ucx=0 tcp=2 relay=0"),
        (("transport", "relay"), "links: ucx=0 tcp=0 relay=2"),
    ] {
        let config = config(&[setting, ("report", "1")]);
        let hub = hub(&config, 3, 3);
        peers(&config, &hub, 3, |peer| {
            wire_up(peer);
            // On a busy machine the first messages may take the relay while a dial is under way.
            if setting.1 != "relay" && peer.rank() > 0 {
                await_that("TCP reaches rank 0", || {
                    peer.route(0).path == Some(Path::Tcp)
                });
            }
            for _ in 0..2 {
                peer.fence(false, PATIENCE).unwrap();
            }
        });
        let report = printed(&hub);
        assert!(report.lines().any(|line| line == links), "{report}");
    }
}

#[test]
fn a_rank_that_has_left_can_still_be_read() {
    let config = config(&[]);
    let hub = hub(&config, 2, 2);
    let first = Peer::join(&config, hub.contact(), 0).unwrap();
    first.put(b"will", &[7; 100_000]).unwrap();
    first.send(1, 9, b"last words", PATIENCE).unwrap();
    first.leave().unwrap();
    let second = Peer::join(&config, hub.contact(), 1).unwrap();
    assert_eq!(
        second.get(0, b"will", PATIENCE).unwrap(),
        [7; 100_000].as_slice()
    );
    assert_eq!(
        second.get(0, b"other", PATIENCE).unwrap_err().kind,
        ErrorKind::NotFound
    );
    assert_eq!(second.receive(PATIENCE).unwrap().data, "last words");
    assert_eq!(
        second.send(0, 0, b"", PATIENCE).unwrap_err().kind,
        ErrorKind::Gone
    );
}

/// The hub's goodbye may arrive as a reset. The node then calls again, and must not find a hub that is merely silent.
#[test]
fn a_hub_that_all_have_left_takes_no_more_calls() {
    let config = config(&[]);
    let hub = hub(&config, 2, 2);
    let address = Contact::parse(hub.contact()).unwrap().addresses[0];
    peers(&config, &hub, 2, wire_up);
    assert_eq!(printed(&hub), "");
    assert_eq!(
        TcpStream::connect(address).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionRefused
    );
}

#[test]
fn an_overwritten_value_is_fresh_after_any_fence() {
    let config = config(&[("collect_budget", "100K")]);
    peers(&config, &hub(&config, 3, 3), 3, |peer| {
        for (round, (size, collect)) in (0..).zip([
            (10, true),
            (20_000, true),
            (20_000, false),
            (90_000, true),
            (10, false),
        ]) {
            peer.put(b"key", &vec![round; size]).unwrap();
            peer.fence(collect, PATIENCE).unwrap();
            for rank in 0..3 {
                assert_eq!(peer.get(rank, b"key", PATIENCE).unwrap(), vec![round; size]);
            }
            peer.fence(false, PATIENCE).unwrap();
        }
    });
}

#[test]
fn a_rank_that_exits_early_is_named_with_those_who_wait() {
    let config = config(&[]);
    let hub = hub(&config, 3, 3);
    let waiting = [0, 1].map(|rank| Peer::join(&config, hub.contact(), rank).unwrap());
    for peer in &waiting {
        assert_eq!(
            peer.fence(true, Some(Duration::ZERO)).unwrap_err().kind,
            ErrorKind::Timeout
        );
    }
    Node::new(&config, hub.contact(), 2)
        .unwrap()
        .rank_exited(2, Exit::Code(0))
        .unwrap();
    let verdict = printed(&hub);
    assert!(
        verdict.starts_with("rank 2 on n3 exited before it joined; ")
            && verdict.ends_with(" waiting for it"),
        "{verdict}"
    );
    assert_eq!(
        waiting[0].fence(true, PATIENCE).unwrap_err().message,
        verdict
    );
}

#[test]
fn a_panic_ends_its_own_job_alone_and_is_the_cause_that_is_reported() {
    let healthy = config(&[]);
    let mut faulty = config(&[("log", "debug")]);
    faulty.set_log(|_, line| {
        assert!(
            !line.contains("peer=0"),
            "the host's log callback is broken"
        )
    });
    let (wired_up, failures) = (AtomicU32::new(0), AtomicU32::new(0));
    std::thread::scope(|scope| {
        for _ in 0..5 {
            scope.spawn(|| {
                peers(&healthy, &hub(&healthy, 2, 2), 2, |peer| {
                    wire_up(peer);
                    wired_up.fetch_add(1, SeqCst);
                    await_that("the faulty job has failed", || failures.load(SeqCst) == 1);
                    wire_up(peer);
                });
            });
        }
        await_that("the healthy jobs run", || wired_up.load(SeqCst) == 10);
        let hub = hub(&healthy, 2, 2);
        let victim = Peer::join(&faulty, hub.contact(), 1).unwrap();
        let _other = Peer::join(&healthy, hub.contact(), 0).unwrap();
        let outcome = victim.fence(false, PATIENCE);
        failures.fetch_add(1, SeqCst);
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Internal);
        assert_eq!(
            printed(&hub),
            "n2: internal error, please report it: the host's log callback is broken"
        );
    });
}

#[test]
fn the_trace_has_a_row_for_each_node() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("trace.json");
    let config = config(&[("trace", file.to_str().unwrap())]);
    let hub = hub(&config, 2, 2);
    peers(&config, &hub, 2, wire_up);
    printed(&hub);
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let row = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["tid"] == 2);
    let names: Vec<_> = row
        .map(|event| {
            event["args"]["name"]
                .as_str()
                .or(event["name"].as_str())
                .unwrap()
        })
        .collect();
    assert_eq!(names, ["n2", "launch", "connect", "fence 1"]);
}

#[test]
fn a_job_without_a_log_does_not_silence_one_that_has_it() {
    crate::alone(|| {
        let (mut logged, (lines, log)) = (config(&[("log", "debug")]), std::sync::mpsc::channel());
        logged.set_log(move |_, line| _ = lines.send(line.to_owned()));
        let (first, plain) = (hub(&logged, 1, 1), config(&[]));
        peers(&plain, &hub(&plain, 1, 1), 1, wire_up);
        peers(&plain, &first, 1, wire_up);
        assert!(log.try_iter().any(|line| line.contains("link is up")));
    });
}
