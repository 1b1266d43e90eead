//! One end's links against a handshake that the test plays. The simulation tests whole jobs.

use super::handshake::{Greeting, Handshake, Step, WIRE_VERSION};
use super::*;
use crate::job::contact::Secret;

const SECRET: Secret = Secret([1; 32]);
const NOW: Time = Time::ZERO;
const NODE: NodeId = NodeId(0);

fn links(node: NodeId) -> Links {
    Links::new(Identity {
        node,
        secret: SECRET,
        instance: 1,
        prefer: Path::Tcp,
        timeout: Duration::from_secs(300),
        memory_limit: 1 << 20,
    })
}

fn greeting(from: NodeId, to: NodeId, wire_version: u32) -> Step {
    Step::Greeting(Greeting {
        wire_version,
        from,
        to,
        instance: 2,
        serial: 1,
        epoch: 1,
        ucx_address: None,
    })
}

/// Takes the next step that `links` sends.
fn next_step(links: &mut Links, other_end: &mut Handshake) -> (ConnectionId, Step) {
    loop {
        if let Action::Write(id, bytes) = links.poll_action().expect("a step was sent") {
            let step = other_end.verify(&mut &bytes.concat()[..]);
            return (id, step.unwrap().unwrap());
        }
    }
}

/// A hub that a node of this wire version has called.
fn hub_called_by(wire_version: u32) -> Links {
    let (mut hub, mut node) = (links(NodeId::HUB), Handshake::new(&SECRET));
    let id = hub.handle_accepted(Path::Tcp, None, NOW);
    let hello = node.sign(greeting(NODE, NodeId::HUB, wire_version));
    hub.handle_bytes(id, &hello, NOW);
    next_step(&mut hub, &mut node);
    assert!(!hub.has_events(), "the hello may be a recording");
    hub.handle_bytes(id, &node.sign(Step::Proof), NOW);
    hub
}

/// A node that has called a hub of this wire version.
fn node_calling(wire_version: u32) -> Links {
    let (mut node, mut hub) = (links(NODE), Handshake::new(&SECRET));
    let endpoints = Endpoints {
        addresses: vec![([127, 0, 0, 1], 1).into()],
        ucx: None,
    };
    node.set_endpoints(NodeId::HUB, endpoints, NOW);
    node.advance(NOW);
    let (id, _) = next_step(&mut node, &mut hub);
    let challenge = hub.sign(greeting(NodeId::HUB, NODE, wire_version));
    node.handle_bytes(id, &challenge, NOW);
    assert_eq!(next_step(&mut node, &mut hub).1, Step::Proof);
    node
}

#[test]
fn ends_of_one_wire_version_are_linked() {
    let route = hub_called_by(WIRE_VERSION).route(NODE);
    assert_eq!((route.path, route.dialed_by_us), (Some(Path::Tcp), false));
    let route = node_calling(WIRE_VERSION).route(NodeId::HUB);
    assert_eq!((route.path, route.dialed_by_us), (Some(Path::Tcp), true));
}

#[test]
fn each_end_reports_another_wire_version_once_and_stops_dialing() {
    for (sent, named) in [(0, 1), (WIRE_VERSION + 1, WIRE_VERSION + 1)] {
        for mut links in [hub_called_by(sent), node_calling(sent)] {
            let Some(Event::Broken(_, error)) = links.poll_event() else {
                panic!("the difference was not reported");
            };
            let versions = format!("(wire version {named}, not {WIRE_VERSION})");
            assert!(error.message.contains(&versions), "{error}");
            assert!(matches!(links.poll_action(), Some(Action::Close(_))));
            links.advance(Duration::from_secs(1000));
            assert!(links.poll_action().is_none() && !links.has_events());
        }
    }
}

#[test]
fn a_node_that_is_cut_off_and_closes_the_hubs_dial_is_not_taken_for_dead() {
    let mut hub = hub_called_by(WIRE_VERSION);
    let endpoints = Endpoints {
        addresses: vec![([127, 0, 0, 1], 1).into()],
        ucx: None,
    };
    hub.set_endpoints(NODE, endpoints, NOW);
    let first = ConnectionId(1);
    hub.handle_closed(first, Cause::Failed("timed out".into()), NOW);
    hub.advance(NOW);
    let dial = std::iter::from_fn(|| hub.poll_action()).find_map(|action| match action {
        Action::Dial(id, _) => Some(id),
        _ => None,
    });
    hub.handle_closed(dial.unwrap(), Cause::Closed, NOW);
    hub.advance(Duration::from_secs(2));
    let event = hub.poll_event();
    let is_refused = matches!(&event, Some(Event::Unreachable(NODE, outage)) if outage.is_refused);
    assert!(is_refused, "{event:?}");
}
