//! Passing on what ranks write, in whole lines and otherwise unchanged.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::stat::Mode;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::{pipe2, read};

use rollcall::Rank;
use rollcall::launch::agent::{NodeSpec, Tags};

use crate::console::{Stream, enlarge_pipe};

/// Takes pieces of text, and writes them with nothing in between.
pub type Sink = fn(Stream, &[&[u8]]) -> io::Result<()>;

/// A longer line is passed on in pieces, so that binary output needs no more memory than this.
const LONGEST_LINE: usize = 1 << 20;
/// Large enough to save system calls, small enough to stay in the cache.
const READ_SIZE: usize = 256 << 10;
/// Milliseconds of silence after which an unfinished line counts as a prompt.
const PROMPT_DELAY: u16 = 100;

/// Reads of each source after [`forward`] is told to finish. They empty the largest pipe or terminal, and no more are
/// made because a process that left its rank's group may write for ever.
const LAST_ROUNDS: u32 = 64;

/// One output of one rank.
pub struct RankOutput {
    descriptor: OwnedFd,
    lines: Lines,
}

impl RankOutput {
    /// Also returns the end that the rank writes to.
    pub fn open(rank: Rank, stream: Stream, spec: &NodeSpec) -> nix::Result<(Self, OwnedFd)> {
        let options = &spec.options;
        // Programs colour and flush their output if they see a terminal. Terminals can run out, and then a pipe will do.
        let (descriptor, writer) = if options.terminal && stream == Stream::Output {
            terminal().or_else(|_| pipe2(OFlag::O_CLOEXEC))?
        } else {
            pipe2(OFlag::O_CLOEXEC)?
        };
        let tag = match (options.tags, stream) {
            (Tags::None, _) => String::new(),
            (Tags::Hydra, _) => format!("[{rank}] "),
            (Tags::OpenMpi, Stream::Output) => format!("[{},{rank}]<stdout>:", spec.namespace),
            (Tags::OpenMpi, Stream::Error) => format!("[{},{rank}]<stderr>:", spec.namespace),
        };
        let lines = Lines {
            stream,
            tag,
            other_end: if options.prompts { b'\r' } else { b'\n' },
            held: Vec::new(),
            mid_line: false,
        };
        Ok((Self { descriptor, lines }, writer))
    }
}

fn terminal() -> nix::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let ours = posix_openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = open(ptsname_r(&ours)?.as_str(), flags, Mode::empty())?;
    let mut modes = tcgetattr(&theirs)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&theirs, SetArg::TCSANOW, &modes)?;
    Ok((ours.into(), theirs))
}

struct Lines {
    stream: Stream,
    tag: String,
    /// What ends a line besides a newline. A progress bar ends its lines with a carriage return.
    other_end: u8,
    /// The start of a line whose end has not come.
    held: Vec<u8>,
    /// Whether the start of the current line, with its tag, has been passed on.
    mid_line: bool,
}

impl Lines {
    fn take(&mut self, text: &[u8], sink: Sink) -> io::Result<()> {
        let whole = match memchr::memrchr2(b'\n', self.other_end, text) {
            Some(last) => last + 1,
            // Once a line has been broken, holding the rest of it back gains nothing.
            None if self.mid_line || self.held.len() + text.len() > LONGEST_LINE => text.len(),
            None => 0,
        };
        if whole > 0 {
            self.pass_on(&text[..whole], sink)?;
        }
        self.held.extend_from_slice(&text[whole..]);
        Ok(())
    }

    /// Writes what is held, and then `text`.
    fn pass_on(&mut self, text: &[u8], sink: Sink) -> io::Result<()> {
        let Some(last) = text.last().or(self.held.last()) else {
            return Ok(());
        };
        let mut needs_tag = !self.mid_line;
        self.mid_line = *last != b'\n';
        let held = std::mem::take(&mut self.held);
        if self.tag.is_empty() {
            return sink(self.stream, &[&held, text]);
        }
        let mut tagged = Vec::with_capacity(2 * (held.len() + text.len()));
        for line in [&held, text]
            .into_iter()
            .flat_map(|piece| piece.split_inclusive(|byte| *byte == b'\n'))
        {
            if needs_tag {
                tagged.extend_from_slice(self.tag.as_bytes());
            }
            tagged.extend_from_slice(line);
            needs_tag = line.ends_with(b"\n");
        }
        sink(self.stream, &[&tagged])
    }

    fn finish(&mut self, sink: Sink) -> io::Result<()> {
        let needs_end = !self.tag.is_empty() && (self.mid_line || !self.held.is_empty());
        self.pass_on(if needs_end { b"\n" } else { b"" }, sink)
    }
}

/// Why [`forward`] returned.
pub enum Ending {
    /// Every source has ended.
    Complete,
    /// It was told to finish while some process could still write.
    CutOff,
}

/// Forwards until every source has ended, or until the other end of `finish` is closed and what was written by then
/// is out.
pub fn forward(
    sources: Vec<RankOutput>,
    finish: OwnedFd,
    prompts: bool,
    sink: Sink,
) -> io::Result<Ending> {
    const FINISH: u64 = u64::MAX;
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(&finish, EpollEvent::new(EpollFlags::EPOLLIN, FINISH))?;
    let mut open = BTreeMap::new();
    for (token, source) in (0..).zip(sources) {
        epoll.add(
            &source.descriptor,
            EpollEvent::new(EpollFlags::EPOLLIN, token),
        )?;
        open.insert(token, source);
    }
    let mut events = vec![EpollEvent::empty(); open.len() + 1];
    let mut buffer = vec![0; READ_SIZE];
    let mut may_hold_prompt = false;
    let mut rounds_left = None;
    while !open.is_empty() && rounds_left != Some(0) {
        let timeout = if rounds_left.is_some() {
            EpollTimeout::ZERO
        } else if may_hold_prompt {
            PROMPT_DELAY.into()
        } else {
            EpollTimeout::NONE
        };
        let ready = match epoll.wait(&mut events, timeout) {
            Err(Errno::EINTR) => continue,
            ready => ready?,
        };
        if let Some(rounds) = &mut rounds_left {
            *rounds -= 1;
        }
        may_hold_prompt = prompts && ready > 0;
        if ready == 0 {
            for source in open.values_mut() {
                source.lines.pass_on(b"", sink)?;
            }
        }
        for event in &events[..ready] {
            if event.data() == FINISH {
                epoll.delete(&finish)?;
                rounds_left = Some(LAST_ROUNDS);
            }
            let Some(source) = open.get_mut(&event.data()) else {
                continue;
            };
            // A terminal ends with an error, a pipe with nothing.
            let length = read(&source.descriptor, &mut buffer).unwrap_or(0);
            if length == 0 {
                source.lines.finish(sink)?;
                epoll.delete(&source.descriptor)?;
                open.remove(&event.data());
            } else {
                enlarge_pipe(source.descriptor.as_fd(), length);
                source.lines.take(&buffer[..length], sink)?;
            }
        }
    }
    for source in open.values_mut() {
        source.lines.finish(sink)?;
    }
    Ok(if open.is_empty() {
        Ending::Complete
    } else {
        Ending::CutOff
    })
}
