//! What a rank sends its node.

use rollcall::Rank;
use rollcall::internals::{ConnectionId, Phase};

use super::job::{Job, NAME};
use super::messages;

/// libpmix keeps the tags below this for itself.
const FIRST_TAG: u32 = 101;

pub fn pmix_hello(input: &[u8]) {
    let mut job = Job::new();
    let client = job.node.pmix_client(job.now);
    send(&mut job, client, input);
    job.finish();
}

pub fn pmix_v3(input: &[u8]) {
    pmix_requests("v3", input);
}

pub fn pmix_v4(input: &[u8]) {
    pmix_requests("v41", input);
}

pub fn pmi_descriptor(input: &[u8]) {
    let mut job = Job::new();
    let client = job.node.pmi_client(Rank(0));
    send(&mut job, client, b"cmd=init pmi_version=1\n");
    assert_joined(&job);
    send(&mut job, client, input);
    job.finish();
}

pub fn pmi_port(input: &[u8]) {
    let mut job = Job::new();
    let client = job.node.pmi_port_client(Rank(0), job.now);
    send(&mut job, client, b"cmd=initack pmiid=0\n");
    send(&mut job, client, input);
    job.finish();
}

/// Joins as rank 0 with this encoding of values, and sends each message of the input as a request.
fn pmix_requests(encoding: &str, input: &[u8]) {
    let mut job = Job::new();
    let client = job.node.pmix_client(job.now);
    // No credential, a plain client, its namespace and rank, its version, and undescribed buffers.
    let hello = format!("none\0\0\0\0\0\0{NAME}\0\0\0\0\x005.0.8\0{encoding}\0\x01");
    let header = [u32::MAX, u32::MAX, hello.len() as u32, 0].map(u32::to_ne_bytes);
    send(&mut job, client, header.as_flattened());
    send(&mut job, client, hello.as_bytes());
    assert_joined(&job);
    for (body, tag) in messages(input).zip(FIRST_TAG..) {
        let header = [0, tag, body.len() as u32, 0].map(u32::to_be_bytes);
        send(&mut job, client, &[header.as_flattened(), body].concat());
    }
    job.finish();
}

/// If the greeting were refused, the input would never reach its parser.
fn assert_joined(job: &Job) {
    assert_eq!(job.node.phase(), Phase::Open);
}

fn send(job: &mut Job, client: ConnectionId, bytes: &[u8]) {
    job.node.handle_bytes(client, bytes, job.now);
    job.run();
}
