//! Those who do not belong to a job get nothing from it, and hold up nobody.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use rollcall::internals::{Contact, Secret};
use rollcall::support::limits;
use rollcall::{ErrorKind, Node, Peer};

use crate::{PATIENCE, config, hub, peers, printed, wire_up};

/// What the other end says before it hangs up.
pub fn answer(mut stream: &TcpStream) -> Vec<u8> {
    let mut answer = Vec::new();
    stream.set_read_timeout(PATIENCE).unwrap();
    let outcome = stream.read_to_end(&mut answer);
    assert!(
        outcome.is_ok()
            || outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
    );
    answer
}

pub fn pmix_port(node: &Node) -> TcpStream {
    let variables = &node.environment(node.ranks()[0]).unwrap().variables;
    let (_, uri) = variables
        .iter()
        .find(|(name, _)| name.as_bytes() == b"PMIX_SERVER_URI41")
        .unwrap();
    TcpStream::connect(uri.to_str().unwrap().split("//").last().unwrap()).unwrap()
}

#[test]
fn probes_hear_nothing_and_silent_connections_are_crowded_out() {
    let config = config(&[]);
    let hub = hub(&config, 3, 3);
    let connect =
        || TcpStream::connect(Contact::parse(hub.contact()).unwrap().addresses[0]).unwrap();
    let mut probe = connect();
    probe.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(answer(&probe), b"");
    let silent: Vec<_> = (0..2 * limits::STRANGERS).map(|_| connect()).collect();
    peers(&config, &hub, 3, wire_up);
    assert_eq!(answer(&silent[0]), b"");
    assert_eq!(printed(&hub), "");
}

#[test]
fn a_wrong_secret_a_taken_index_and_a_missing_one_are_refused() {
    let config = config(&[]);
    let hub = hub(&config, 1, 1);
    let wrong = Contact {
        secret: Secret([0; 32]),
        ..Contact::parse(hub.contact()).unwrap()
    }
    .encode();
    let refusal = |contact, index| Node::new(&config, contact, index).err().unwrap().kind;
    assert_eq!(refusal(&wrong, 0), ErrorKind::Unreachable);
    let peer = Peer::join(&config, hub.contact(), 0).unwrap();
    assert_eq!(
        [refusal(hub.contact(), 0), refusal(hub.contact(), 1)],
        [ErrorKind::Unreachable; 2]
    );
    wire_up(&peer);
    peer.leave().unwrap();
    assert_eq!(printed(&hub), "");
}

#[test]
fn the_secret_is_in_no_log_and_no_environment() {
    let (mut config, log) = (
        config(&[("log", "trace")]),
        Arc::new(Mutex::new(String::new())),
    );
    let sink = log.clone();
    config.set_log(move |_, line| sink.lock().unwrap().push_str(line));
    let hub = hub(&config, 1, 1);
    let node = Node::new(&config, hub.contact(), 0).unwrap();
    let secret = hub.contact().split('/').nth(1).unwrap();
    let seen = format!("{:?} {}", node.environment(0).unwrap(), log.lock().unwrap());
    assert!(
        seen.contains("link is up") && seen.contains("PMIX_RANK") && !seen.contains(&secret[..16])
    );
}

#[test]
fn the_pmix_port_serves_only_the_job_user() {
    let mut config = config(&[]);
    config.set_user(nix::unistd::geteuid().as_raw() + 1);
    let hub = hub(&config, 1, 1);
    let node = Node::new(&config, hub.contact(), 0).unwrap();
    let mut client = pmix_port(&node);
    let _ = client.write_all(&crate::exhaustion::hello());
    assert_eq!(answer(&client), b"");
}
