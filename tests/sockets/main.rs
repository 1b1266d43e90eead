//! Hubs, nodes and peers on real loopback sockets, through the public API.

mod documents;
mod exhaustion;
mod jobs;
mod messages;
mod pmi_port;
mod resets;
mod strangers;
mod waits;

use std::process::Command;
use std::time::{Duration, Instant};

use rollcall::{Config, HostList, Hub, HubEvent, Launch, Layout, Peer};

/// Only there so that a test which hangs fails instead.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

fn config(settings: &[(&str, &str)]) -> Config {
    let mut config = Config::new();
    config.set("interfaces", "127.0.0.1").unwrap();
    for (name, value) in settings {
        config.set(name, value).unwrap();
    }
    config
}

fn hub(config: &Config, nodes: u32, ranks: u32) -> Hub {
    let layout = Layout::blocks(HostList::parse(&format!("n[1-{nodes}]")).unwrap(), ranks).unwrap();
    Hub::new(
        config,
        Launch {
            name: "test".into(),
            layout,
            universe: 0,
        },
    )
    .unwrap()
}

/// Runs one peer for each rank, side by side.
fn peers(config: &Config, hub: &Hub, size: u32, program: impl Fn(&Peer) + Sync) {
    std::thread::scope(|scope| {
        for rank in 0..size {
            let program = &program;
            scope.spawn(move || {
                let peer = Peer::join(config, hub.contact(), rank).unwrap();
                program(&peer);
                peer.leave().unwrap();
            });
        }
    });
}

/// Waits for something that no event announces.
fn await_that(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            Some(began.elapsed()) < PATIENCE,
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Puts, fences, and checks every rank's value.
fn wire_up(peer: &Peer) {
    peer.put(b"address", &peer.rank().to_le_bytes()).unwrap();
    peer.fence(true, PATIENCE).unwrap();
    for rank in 0..peer.size() {
        let value = peer.get(rank, b"address", PATIENCE).unwrap();
        assert_eq!(value, rank.to_le_bytes().as_slice());
    }
}

/// All that the hub prints until the job is over or ended.
fn printed(hub: &Hub) -> String {
    let mut text = String::new();
    loop {
        match hub.next_event(PATIENCE).unwrap().expect("the job ends") {
            HubEvent::Message(line) => text += &format!("{line}\n"),
            HubEvent::Output { text: output, .. } => text += &String::from_utf8_lossy(&output),
            HubEvent::End { message, .. } => return text + &message,
            HubEvent::Finished => return text,
            HubEvent::Spawn { .. } | HubEvent::SpawnEnded { .. } => panic!("nobody spawns"),
        }
    }
}

/// The current test again, in a process of its own, where [`in_child`] is then true.
fn child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ])
        .env("TEST_CHILD", "1");
    command
}

fn in_child() -> bool {
    std::env::var_os("TEST_CHILD").is_some()
}

fn assert_passed(output: &std::process::Output) {
    let text = [&output.stdout, &output.stderr]
        .map(|text| String::from_utf8_lossy(text).into_owned())
        .concat();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}"
    );
}

/// Runs a test that changes the whole process in one of its own.
fn alone(test: impl FnOnce()) {
    if in_child() {
        test()
    } else {
        assert_passed(&child().output().unwrap())
    }
}

/// A figure of this process's memory, in bytes.
fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit())
        .parse::<usize>()
        .unwrap()
        << 10
}
