//! Passing on what ranks write, in whole lines and otherwise unchanged.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::stat::Mode;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::{pipe2, read};

use super::order::{Style, Tags};
use crate::console::{Stream, enlarge_pipe};

/// Takes pieces of text, and writes them with nothing in between.
pub type Sink = fn(Stream, &[&[u8]]) -> io::Result<()>;

/// A longer line is passed on in parts, so that binary output needs no more memory than this.
const LONGEST_LINE: usize = 1 << 20;
/// Large enough to save system calls, small enough to stay in the cache.
const READ_SIZE: usize = 256 << 10;
/// Milliseconds of silence after which an unfinished line counts as a prompt.
const PROMPT_DELAY: u16 = 100;

/// One output of one rank.
pub struct Source {
    descriptor: OwnedFd,
    lines: Lines,
}

impl Source {
    /// Also returns the end that the rank writes to.
    pub fn open(rank: u32, stream: Stream, style: &Style) -> nix::Result<(Self, OwnedFd)> {
        // C's stdio holds output back unless it sees a terminal. Terminals can run out, and then a pipe will do.
        let terminal = (style.terminal && stream == Stream::Output)
            .then(terminal)
            .and_then(Result::ok);
        let (descriptor, writer) = terminal.map_or_else(|| pipe2(OFlag::O_CLOEXEC), Ok)?;
        let other_end = if style.prompts { b'\r' } else { b'\n' };
        let tag = match (style.tags, stream) {
            (Tags::None, _) => String::new(),
            (Tags::Hydra, _) => format!("[{rank}] "),
            (Tags::OpenMpi, Stream::Output) => format!("[{},{rank}]<stdout>:", style.namespace),
            (Tags::OpenMpi, Stream::Error) => format!("[{},{rank}]<stderr>:", style.namespace),
        };
        Ok((
            Self {
                descriptor,
                lines: Lines {
                    stream,
                    tag,
                    other_end,
                    held: Vec::new(),
                    mid_line: false,
                },
            },
            writer,
        ))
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
        let mut mid_line = std::mem::replace(&mut self.mid_line, *last != b'\n');
        let held = std::mem::take(&mut self.held);
        if self.tag.is_empty() {
            return sink(self.stream, &[&held, text]);
        }
        let mut tagged = Vec::with_capacity(2 * (held.len() + text.len()));
        for line in [&held, text]
            .into_iter()
            .flat_map(|piece| piece.split_inclusive(|byte| *byte == b'\n'))
        {
            if !std::mem::replace(&mut mid_line, !line.ends_with(b"\n")) {
                tagged.extend_from_slice(self.tag.as_bytes());
            }
            tagged.extend_from_slice(line);
        }
        sink(self.stream, &[&tagged])
    }

    fn finish(&mut self, sink: Sink) -> io::Result<()> {
        let needs_end = !self.tag.is_empty() && (self.mid_line || !self.held.is_empty());
        self.pass_on(if needs_end { b"\n" } else { b"" }, sink)
    }
}

/// Forwards until every source has ended, or until `leave` is closed and what was written by then is out.
pub fn forward(sources: Vec<Source>, leave: OwnedFd, prompts: bool, sink: Sink) -> io::Result<()> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    for (index, descriptor) in (0..).zip(
        sources
            .iter()
            .map(|source| &source.descriptor)
            .chain([&leave]),
    ) {
        epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, index))?;
    }
    let mut sources: Vec<_> = sources.into_iter().map(Some).collect();
    let mut events = vec![EpollEvent::empty(); sources.len() + 1];
    let mut buffer = vec![0; READ_SIZE];
    let (mut open, mut may_hold_prompt) = (sources.len(), false);
    // A process that left its rank's group may write for ever. This many rounds empty the largest pipe or terminal.
    let mut rounds_left = None;
    while open > 0 && rounds_left != Some(0) {
        let timeout = match rounds_left {
            Some(_) => EpollTimeout::ZERO,
            None => may_hold_prompt.then_some(PROMPT_DELAY).into(),
        };
        let ready = match epoll.wait(&mut events, timeout) {
            Err(Errno::EINTR) => continue,
            ready => ready?,
        };
        rounds_left = rounds_left.map(|rounds: u32| rounds - 1);
        may_hold_prompt = prompts && ready > 0;
        if ready == 0 {
            sources
                .iter_mut()
                .flatten()
                .try_for_each(|source| source.lines.pass_on(b"", sink))?;
        }
        for event in &events[..ready] {
            let Some(slot) = sources.get_mut(event.data() as usize) else {
                epoll.delete(&leave)?;
                rounds_left = Some(64);
                continue;
            };
            let Some(source) = slot else { continue };
            // A terminal ends with an error, a pipe with nothing.
            let length = read(&source.descriptor, &mut buffer).unwrap_or(0);
            if length == 0 {
                source.lines.finish(sink)?;
                epoll.delete(&source.descriptor)?;
                (*slot, open) = (None, open - 1);
                continue;
            }
            enlarge_pipe(source.descriptor.as_fd(), length);
            source.lines.take(&buffer[..length], sink)?;
        }
    }
    sources
        .iter_mut()
        .flatten()
        .try_for_each(|source| source.lines.finish(sink))
}
