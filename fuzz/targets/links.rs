//! What arrives over a link: from a stranger, or from a holder of the job's secret.

use std::time::Duration;

use rollcall::{Path, Rank};

use super::job::{Job, identity};
use super::messages;
use rollcall::internals::{Action, Links, NodeId};

const NODE: NodeId = NodeId(0);
const PEER: NodeId = NodeId(1);

pub fn handshake(input: &[u8]) {
    let mut links = Links::new(identity(NODE));
    let id = links.handle_accepted(Path::Tcp, None, Duration::ZERO);
    links.handle_bytes(id, input, Duration::ZERO);
    links.advance(Duration::ZERO);
    while let Some(action) = links.poll_action() {
        assert!(
            matches!(action, Action::Close(_)),
            "a stranger was answered"
        );
    }
}

pub fn frames(input: &[u8]) {
    send_during_fence(input, |job, frame| {
        job.node.links().handle_relayed(PEER, frame, job.now);
    });
}

pub fn to_hub(input: &[u8]) {
    send_during_fence(input, |job, message| {
        let chunks = vec![message.to_vec().into()];
        job.node.links().send(NodeId::HUB, chunks, job.now);
    });
}

pub fn to_node(input: &[u8]) {
    send_during_fence(input, |job, message| {
        let chunks = vec![message.to_vec().into()];
        job.hub.links().send(NODE, chunks, job.now);
    });
}

/// Puts each message into a valid frame.
pub fn to_peer(input: &[u8]) {
    let mut offset = 0u64;
    send_during_fence(input, |job, message| {
        let stream = [&(message.len() as u32).to_le_bytes(), message].concat();
        let acknowledged = 0u64;
        let frame = [
            &offset.to_le_bytes()[..],
            &acknowledged.to_le_bytes(),
            &(stream.len() as u32).to_le_bytes(),
            &stream,
        ];
        offset += stream.len() as u64;
        job.node
            .links()
            .handle_relayed(PEER, &frame.concat(), job.now);
    });
}

/// Sends the input's messages while both ranks of the node are in a fence.
fn send_during_fence(input: &[u8], mut send: impl FnMut(&mut Job, &[u8])) {
    let mut job = Job::new();
    for rank in 0..2 {
        let client = job.node.pmi_client(Rank(rank));
        let commands =
            "cmd=init pmi_version=1\ncmd=put key=k value=v\ncmd=barrier_in\ncmd=get key=k\n";
        job.node.handle_bytes(client, commands.as_bytes(), job.now);
    }
    job.run();
    for message in messages(input) {
        send(&mut job, message);
        job.run();
    }
    job.finish();
}
