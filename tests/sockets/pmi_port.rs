//! Whose a connection to a PMI port is, when it comes before the launcher has named the ranks' processes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use rollcall::{Exit, Node};

use crate::{PATIENCE, config, hub};

/// Connects to rank 0's port, does what the launcher would, and returns the rank that we are given.
fn rank_after(launcher: impl FnOnce(&Node, i32)) -> String {
    let mut config = config(&[("pmi", "port")]);
    config.await_starts();
    let hub = hub(&config, 1, 3);
    let node = Node::new(&config, hub.contact(), 0).unwrap();
    let mut variables = node.environment(0).unwrap().variables.iter();
    let (_, port) = variables.find(|(name, _)| **name == *c"PMI_PORT").unwrap();
    let mut client = TcpStream::connect(port.to_str().unwrap()).unwrap();
    client.set_read_timeout(PATIENCE).unwrap();
    client.write_all(b"cmd=initack pmiid=0\n").unwrap();
    // One turn of the loop takes the connection.
    node.next_event(Some(std::time::Duration::ZERO)).unwrap();
    launcher(&node, std::process::id() as i32);
    let mut lines = BufReader::new(client).lines().map(Result::unwrap);
    lines
        .find_map(|line| Some(line.strip_prefix("cmd=set rank=")?.trim().into()))
        .unwrap()
}

#[test]
fn an_early_connection_goes_to_the_rank_that_holds_it_in_any_order_of_starts() {
    for order in [[0, 1, 2], [1, 0, 2], [2, 1, 0]] {
        for holder in 0..3 {
            let rank = rank_after(|node, pid| {
                for rank in order {
                    let pid = (rank == holder).then_some(pid);
                    node.rank_started(rank, pid).unwrap();
                }
            });
            assert_eq!(rank, holder.to_string(), "{order:?}");
        }
    }
}

#[test]
fn an_early_connection_finds_its_holder_if_the_ports_rank_never_starts() {
    let rank = rank_after(|node, pid| {
        node.rank_started(1, Some(pid)).unwrap();
        node.rank_exited(0, Exit::Code(0)).unwrap();
    });
    assert_eq!(rank, "1");
}
