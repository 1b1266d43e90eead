//! A crew on another host, and how the launcher talks to it over the standard input and output of ssh or srun.
//!
//! The agent greets, reads its order, then reads commands and writes `Word`s. The order holds the job's
//! secret and the ranks' arguments, so neither meets a shell. The end of its input ends the ranks.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;

use anyhow::{Context, Result};
use rollcall::limits;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::console::{self, Stream};
use crate::crew::{Command, Crew, Order, Report};

/// The argument that makes this program an agent.
pub const FLAG: &str = "--agent";
/// Marks where a login shell's chatter ends. The version follows.
pub const GREETING: &str = "rollcall agent ";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What an agent tells the launcher.
#[derive(Serialize, Deserialize)]
pub enum Word {
    Report(Report),
    /// Ranks wrote the bytes that follow this word.
    Text {
        stream: Stream,
        length: usize,
    },
}

/// Writes one message, and any bytes that go with it.
pub fn send(descriptor: BorrowedFd, message: &impl Serialize, text: &[&[u8]]) -> io::Result<()> {
    let encoded = postcard::to_stdvec(message).map_err(io::Error::other)?;
    console::write_all(
        descriptor,
        &[&[&(encoded.len() as u32).to_le_bytes(), &encoded[..]], text].concat(),
    )
}

/// Reads one message.
pub fn receive<T: DeserializeOwned>(reader: &mut impl Read) -> Result<T> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    Ok(postcard::from_bytes(&receive_bytes(
        reader,
        u32::from_le_bytes(length) as usize,
    )?)?)
}

/// Reads as many bytes as the other end announced.
pub fn receive_bytes(reader: &mut impl Read, length: usize) -> Result<Vec<u8>> {
    limits::check(
        "bytes in a message from the launch agent",
        length,
        limits::VALUE,
    )?;
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn tell(word: &Word, text: &[&[u8]]) -> io::Result<()> {
    send(io::stdout().lock().as_fd(), word, text)
}

fn forward(stream: Stream, text: &[&[u8]]) -> io::Result<()> {
    tell(
        &Word::Text {
            stream,
            length: text.iter().map(|piece| piece.len()).sum(),
        },
        text,
    )
}

/// Runs one node's ranks for a launcher elsewhere.
pub fn serve() -> Result<i32> {
    console::write(
        Stream::Output,
        &[format!("{GREETING}{VERSION}\n").as_bytes()],
    )?;
    let order: Order = receive(&mut io::stdin()).context("the launcher sent no order")?;
    crate::crew::make_room_for_ranks();
    let (signal_sender, signals) = mpsc::channel();
    crate::signals::catch(move |signal| _ = signal_sender.send(signal))?;
    // Reports queue here, so that a slow reader of the output never keeps the crew from killing its ranks.
    let (report_sender, reports) = mpsc::channel();
    let crew = Crew::start(order, forward, move |report| _ = report_sender.send(report))?;
    let signalled = crew.clone();
    crate::background(move || {
        signals
            .iter()
            .for_each(|signal| signalled.command(Command::Signal(signal as i32)))
    })?;
    crate::background(move || {
        while let Ok(command) = receive(&mut io::stdin()) {
            crew.command(command);
        }
        crew.command(Command::Stop);
    })?;
    for report in reports {
        let done = matches!(report, Report::Done);
        // Even with nobody left to tell, the crew has its files to remove.
        let _ = tell(&Word::Report(report), &[]);
        if done {
            break;
        }
    }
    Ok(0)
}
