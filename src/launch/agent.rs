//! What the launcher and the runner of one node's ranks say to each other, and how that travels to another host.
//!
//! There the runner is an agent, reached through the standard input and output of ssh or srun. The agent writes a
//! greeting line, reads its [`NodeSpec`], and then reads [`NodeCommand`]s and writes [`AgentMessage`]s. Each is a
//! length of 4 bytes and that much postcard. The spec holds the job's secret and the ranks' arguments, so neither
//! meets a shell. Every length is bounded, and memory is taken only as the bytes arrive.

use std::ffi::OsString;
use std::io::{self, BufRead, ErrorKind, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::{CommandLine, Exit, Rank};
use crate::limits;
use crate::util::text::one_line;

/// Marks where a login shell's own output ends. The version follows.
const GREETING: &str = "rollcall agent ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

const LONGEST_LINE: u64 = 64 << 10;
const LARGEST_SPEC: usize = 64 << 20;
/// A command, or a message without the output that follows it.
const LARGEST_MESSAGE: usize = 1 << 20;
/// One piece of output. A read of 256 KiB grows to under 8 MiB if every byte is a line that gets a tag.
const LARGEST_OUTPUT: usize = 16 << 20;

/// Environment variables. A later one replaces an earlier one.
pub type Variables = Vec<(OsString, OsString)>;

/// All that one node needs in order to start its ranks. It holds the job's secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSpec {
    /// How to reach the hub.
    pub contact: String,
    /// The number of the namespace, from 1.
    pub namespace: u32,
    /// The node's number in its namespace.
    pub index: u32,
    /// Every program of the namespace, in order.
    pub programs: Vec<ProgramSpec>,
    /// How many of the job's ranks are on this machine already, on other simulated nodes or from earlier spawns.
    pub ranks_before: usize,
    /// How many the machine has once this namespace has started.
    pub ranks_on_machine: usize,
    /// The launcher's environment, where it does not arrive by itself.
    pub inherited: Variables,
    /// Whether the `SLURM_*` variables among those take the place of the agent's own.
    pub replaces_slurm_variables: bool,
    /// What the node's first rank reads. All others read nothing.
    pub input: Input,
    /// The rest.
    pub options: NodeOptions,
}

/// One program, and its ranks on one node.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramSpec {
    /// What to run, and where.
    pub command_line: CommandLine,
    /// What flags or a spawn set for it.
    pub variables: Variables,
    /// Empty if all its ranks are on other nodes.
    pub ranks: Vec<Rank>,
}

/// What is the same for every node of a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeOptions {
    /// The library's settings, by name.
    pub settings: Vec<(String, String)>,
    /// Variables to set unless the user has.
    pub defaults: Variables,
    /// Whether other nodes of the job are on the same machine.
    pub simulated: bool,
    /// What each rank is confined to.
    pub binding: Binding,
    /// What starts each line of output.
    pub tags: Tags,
    /// Whether the launcher's standard output is a terminal.
    pub terminal: bool,
    /// Whether an unfinished line, such as a prompt, is passed on once its rank falls silent.
    pub prompts: bool,
}

/// What each rank is confined to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binding {
    /// Nothing.
    None,
    /// One hardware thread.
    Hwthread,
    /// One core.
    Core,
    /// One package.
    Socket,
    /// One NUMA domain.
    Numa,
}

/// What starts each line of output.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Tags {
    /// Nothing.
    None,
    /// `[1,2]<stdout>:`
    OpenMpi,
    /// `[2] `
    Hydra,
}

/// Where a rank's standard input comes from.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    /// `/dev/null`.
    Nothing,
    /// The launcher's own standard input.
    Shared,
    /// What [`NodeCommand::Input`] brings.
    Forwarded,
}

/// One of a process's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Output,
    /// Standard error.
    Error,
}

/// From the launcher.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeCommand {
    /// Send this signal to every rank.
    Signal(i32),
    /// End the ranks: with SIGTERM, then with SIGKILL.
    Stop,
    /// For the first rank to read. Empty at the end.
    Input(Vec<u8>),
}

/// To the launcher.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeReport {
    /// The agent on another host has greeted.
    Connected,
    /// The ranks are running, or never will be.
    Started,
    /// One [`NodeCommand::Input`] was delivered.
    InputTaken,
    /// A rank failed of its own accord.
    RankFailed {
        /// Which.
        rank: Rank,
        /// How.
        exit: Exit,
    },
    /// The ranks have exited, and what is described here has been reading their output for `stall_notice`.
    WaitingForFilter(String),
    /// This signal ended the wait for such a process.
    Interrupted(i32),
    /// A line for the user.
    Warning(String),
    /// The node cannot go on. The launcher answers with [`NodeCommand::Stop`].
    Error {
        /// For the job.
        status: i32,
        /// One line, or nothing.
        message: String,
    },
    /// The last report: ranks, output and files are all gone.
    Done,
}

/// What an agent writes.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AgentMessage {
    /// From its node.
    Report(NodeReport),
    /// Ranks wrote the bytes that follow this message.
    Output {
        /// To where.
        stream: Stream,
        /// How many.
        length: usize,
    },
}

/// The line that an agent writes first.
pub fn greeting() -> String {
    format!("{GREETING}{VERSION}\n")
}

/// One spec, command or message as it travels.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let encoded = postcard::to_stdvec(message).map_err(malformed)?;
    let length = u32::try_from(encoded.len()).map_err(malformed)?;
    Ok([&length.to_le_bytes(), &encoded[..]].concat())
}

/// Reads one line, or the first 64 KiB of it. `None` at the end of the stream.
pub fn read_line(reader: &mut impl BufRead) -> Option<String> {
    let mut line = Vec::new();
    match reader.take(LONGEST_LINE).read_until(b'\n', &mut line) {
        Ok(0) | Err(_) => None,
        Ok(_) => Some(String::from_utf8_lossy(&line).trim_end().into()),
    }
}

/// Reads up to an agent's greeting, and hands each line before it to `other_line`.
///
/// Here and below, an error of kind `InvalidData` has a message for the user. Any other means that the stream ended.
pub fn read_greeting(
    reader: &mut impl BufRead,
    mut other_line: impl FnMut(&str),
) -> io::Result<()> {
    while let Some(line) = read_line(reader) {
        match line.split_once(GREETING) {
            None => other_line(&line),
            Some((_, VERSION)) => return Ok(()),
            Some((_, version)) => {
                let version = one_line(version);
                return Err(malformed(format!(
                    "it has rollcall {version}, and this is {VERSION}"
                )));
            }
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

/// Reads what an agent wrote next. The bytes that go with it replace those in `output`.
pub fn read_message(reader: &mut impl Read, output: &mut Vec<u8>) -> io::Result<AgentMessage> {
    let message = read_encoded(reader, LARGEST_MESSAGE)?;
    output.clear();
    if let AgentMessage::Output { length, .. } = message {
        read_bytes(reader, length, LARGEST_OUTPUT, output)?;
    }
    Ok(message)
}

/// Reads what the launcher writes first.
pub fn read_spec(reader: &mut impl Read) -> io::Result<NodeSpec> {
    read_encoded(reader, LARGEST_SPEC)
}

/// Reads what the launcher wrote next.
pub fn read_command(reader: &mut impl Read) -> io::Result<NodeCommand> {
    read_encoded(reader, LARGEST_MESSAGE)
}

fn read_encoded<T: DeserializeOwned>(reader: &mut impl Read, limit: usize) -> io::Result<T> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let mut bytes = Vec::new();
    read_bytes(
        reader,
        u32::from_le_bytes(length) as usize,
        limit,
        &mut bytes,
    )?;
    postcard::from_bytes(&bytes).map_err(|error| {
        malformed(format!(
            "malformed message to or from the launch agent: {error}"
        ))
    })
}

fn read_bytes(
    reader: &mut impl Read,
    length: usize,
    limit: usize,
    bytes: &mut Vec<u8>,
) -> io::Result<()> {
    const STEP: usize = 1 << 20;
    limits::check(
        "bytes in a message to or from the launch agent",
        length,
        limit,
    )
    .map_err(malformed)?;
    while bytes.len() < length {
        let start = bytes.len();
        bytes.resize(length.min(start + STEP), 0);
        reader.read_exact(&mut bytes[start..])?;
    }
    Ok(())
}

fn malformed(error: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_follows_a_logins_own_lines_and_the_greeting() {
        let message = AgentMessage::Output {
            stream: Stream::Error,
            length: 2,
        };
        let encoded = encode(&message).unwrap();
        let stream = [b"Welcome\n$ ", greeting().as_bytes(), &encoded, b"hi"].concat();
        let mut reader = &stream[..];
        let mut lines = Vec::new();
        read_greeting(&mut reader, |line| lines.push(line.to_owned())).unwrap();
        assert_eq!(lines, ["Welcome"]);
        let mut output = Vec::new();
        assert_eq!(read_message(&mut reader, &mut output).unwrap(), message);
        assert_eq!(output, b"hi");
    }

    #[test]
    fn a_length_alone_takes_little_memory() {
        let announce = |length| {
            let stream = Stream::Output;
            let encoded = encode(&AgentMessage::Output { stream, length }).unwrap();
            let mut output = Vec::new();
            let error = read_message(&mut &encoded[..], &mut output).unwrap_err();
            assert!(output.capacity() <= 1 << 20);
            error.kind()
        };
        assert_eq!(announce(LARGEST_OUTPUT), ErrorKind::UnexpectedEof);
        assert_eq!(announce(LARGEST_OUTPUT + 1), ErrorKind::InvalidData);
    }
}
