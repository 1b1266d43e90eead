//! Limits, ours and the system's: each is met with a fallback, or an error that names it.

use std::io::{Read, Write};
use std::net::TcpListener;

use nix::sys::resource::{Resource, setrlimit};
use rollcall::{ErrorKind, Node, Peer};

use crate::strangers::{answer, pmix_port};
use crate::{PATIENCE, alone, config, hub, memory, printed, wire_up};

/// What libpmix 5 opens with, as rank 0.
pub fn hello() -> Vec<u8> {
    let body = b"none\0\0\0\0\0\0test\0\0\0\0\x005.0.8\0v41\0\x01hash\0";
    [u32::MAX, u32::MAX, body.len() as u32, 0]
        .iter()
        .flat_map(|word| word.to_ne_bytes())
        .chain(*body)
        .collect()
}

fn header(length: usize) -> Vec<u8> {
    [0, 101, length as u32, 0]
        .iter()
        .flat_map(|word| word.to_be_bytes())
        .collect()
}

fn joined_client(node: &Node) -> std::net::TcpStream {
    let (mut client, mut greeting) = (pmix_port(node), [1; 8]);
    client.write_all(&hello()).unwrap();
    client.read_exact(&mut greeting).unwrap();
    assert_eq!(greeting, [0; 8]);
    client
}

#[test]
fn a_request_too_large_for_the_limit_or_for_memory_drops_only_its_client() {
    alone(|| {
        for (length, cause) in [
            (u32::MAX as usize, "is over the limit of 1073741824"),
            (1 << 30, "out of memory for a message"),
        ] {
            let config = config(&[]);
            let hub = hub(&config, 1, 1);
            let node = Node::new(&config, hub.contact(), 0).unwrap();
            let mut client = joined_client(&node);
            setrlimit(
                Resource::RLIMIT_AS,
                (memory("VmSize") + (400 << 20)) as u64,
                u64::MAX,
            )
            .unwrap();
            client.write_all(&header(length)).unwrap();
            assert_eq!(answer(&client), b"");
            node.finish().unwrap();
            let message = printed(&hub);
            assert!(
                message.starts_with("rank 0 on n1 was disconnected: ") && message.contains(cause),
                "{message}"
            );
        }
    });
}

#[test]
fn unknown_commands_and_endless_nesting_get_an_error_and_the_client_goes_on() {
    let config = config(&[]);
    let hub = hub(&config, 1, 1);
    let node = Node::new(&config, hub.contact(), 0).unwrap();
    let mut client = joined_client(&node);
    let mut status = |body: &[u8]| {
        let mut reply = [0; 18];
        client
            .write_all(&[&header(body.len()), body].concat())
            .unwrap();
        client.read_exact(&mut reply).unwrap();
        i32::from(reply[17] >> 1) ^ -i32::from(reply[17] & 1)
    };
    assert_eq!(status(&[2, 200]), -47, "not supported");
    // A fence with one info, whose value is a value whose value is...
    assert_eq!(
        status(&[&[2, 3, 2, 0, 2, 1, 2, 0, 0], [21; 1 << 20].as_slice()].concat()),
        -29,
        "out of resource"
    );
    assert_eq!(
        status(&[2, 3, 2, 0xff, 0xff, 0xff, 0x7f]),
        -27,
        "bad parameter"
    );
    assert_eq!(status(&[2, 5]), 0, "finalize");
}

#[test]
fn a_job_that_passes_its_memory_limit_ends_with_the_remedy() {
    let config = config(&[("memory_limit", "8M")]);
    let hub = hub(&config, 1, 1);
    let peer = Peer::join(&config, hub.contact(), 0).unwrap();
    // Overwriting holds nothing more.
    (0..50).for_each(|round| peer.put(b"same", &[round; 1 << 20]).unwrap());
    let error = (0..50)
        .find_map(|round| peer.put(&[b'a' + round], &[0; 1 << 20]).err())
        .unwrap();
    assert_eq!(error.kind, ErrorKind::Exhausted);
    assert_eq!(
        printed(&hub),
        "n1: the job's keys and values need more than 8 MiB on one node; raise the memory_limit setting"
    );
}

#[test]
fn a_value_over_the_limit_is_refused_and_the_job_goes_on() {
    let config = config(&[]);
    let hub = hub(&config, 1, 1);
    let (peer, huge) = (
        Peer::join(&config, hub.contact(), 0).unwrap(),
        vec![0; rollcall::support::limits::VALUE + 1],
    );
    assert_eq!(
        peer.put(b"key", &huge).unwrap_err().kind,
        ErrorKind::Exhausted
    );
    assert_eq!(
        peer.send(0, 0, &huge, PATIENCE).unwrap_err().kind,
        ErrorKind::Exhausted
    );
    wire_up(&peer);
}

#[test]
fn running_out_of_descriptors_names_the_limit() {
    alone(|| {
        setrlimit(Resource::RLIMIT_NOFILE, 100, 100).unwrap();
        let config = config(&[]);
        let hub = hub(&config, 1, 100);
        let error = Node::new(&config, hub.contact(), 0).err().unwrap();
        assert!(
            error
                .message
                .ends_with("out of file descriptors (the limit is 100); raise it with ulimit -n"),
            "{error}"
        );
        assert_eq!(printed(&hub), format!("n1: {error}"));
    });
}

#[test]
fn a_node_with_no_free_port_still_takes_part() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let portless = config(&[("ports", &taken.local_addr().unwrap().port().to_string())]);
    let hub = hub(&config(&[]), 2, 2);
    crate::peers(&portless, &hub, 2, wire_up);
    let message = printed(&hub);
    assert!(
        message.contains("out of ports")
            && message.contains("ROLLCALL_PORTS")
            && message.lines().count() == 1,
        "{message}"
    );
}
