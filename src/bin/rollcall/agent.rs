//! `rollcall --agent`: runs one node's ranks for a launcher on another host.
//!
//! `rollcall::launch::agent` describes what the two say. The end of the agent's input ends its ranks.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc;

use anyhow::{Context, Result};
use rollcall::launch::agent::{self, AgentMessage, NodeCommand, NodeReport};

use crate::console::{self, Stream};
use crate::node::{self, LocalNode};
use crate::signals;
use crate::threads::background_io;

/// The argument that makes this program an agent.
pub const FLAG: &str = "--agent";

/// Returns when the node is done.
pub fn serve() -> Result<i32> {
    console::write(Stream::Output, &[agent::greeting().as_bytes()])?;
    let spec = agent::read_spec(&mut io::stdin()).context("the launcher sent nothing to run")?;
    let signals = node::prepare_process()?;
    // Reports queue here, so that a slow reader of the output never keeps the node from killing its ranks.
    let (report_sender, reports) = mpsc::channel();
    let node = LocalNode::start(spec, send_output, move |report| {
        let _ = report_sender.send(report);
    })?;
    let signalled = node.clone();
    signals::forward(signals, move |signal| {
        signalled.command(NodeCommand::Signal(signal as i32));
    })?;
    background_io(move || {
        while let Ok(command) = agent::read_command(&mut io::stdin()) {
            node.command(command);
        }
        node.command(NodeCommand::Stop);
    })?;
    for report in reports {
        let is_last = report == NodeReport::Done;
        // Even if the launcher is gone, the node has its files to remove.
        let _ = send(&AgentMessage::Report(report), &[]);
        if is_last {
            break;
        }
    }
    Ok(0)
}

fn send_output(stream: Stream, pieces: &[&[u8]]) -> io::Result<()> {
    let length = pieces.iter().map(|piece| piece.len()).sum();
    send(&AgentMessage::Output { stream, length }, pieces)
}

fn send(message: &AgentMessage, output: &[&[u8]]) -> io::Result<()> {
    let encoded = agent::encode(message)?;
    let pieces = [&[&encoded[..]], output].concat();
    console::write_all(io::stdout().lock().as_fd(), &pieces)
}
