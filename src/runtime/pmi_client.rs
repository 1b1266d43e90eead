//! A rank's end of PMI-1, which every launcher speaks, and which works before any network does.

use bytes::Bytes;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::error::{ErrorKind, Result, invalid};
use crate::pmi::wire::{Decoder, Dialect, Message};
use crate::transport::system;
use crate::util::text::one_line;

/// Talks to the launcher on `PMI_FD`. The descriptor stays open, since the rank's next program may want it.
pub struct PmiClient {
    descriptor: i32,
    job: Bytes,
    /// Our rank.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
}

pub(super) fn number(variable: &str) -> Result<u32> {
    let value = std::env::var(variable)
        .ok()
        .and_then(|value| value.trim().parse().ok());
    value.ok_or_else(|| invalid(format!("{variable} is not set to a number")))
}

fn command(name: &str) -> Message {
    Message::new(Dialect::One, name)
}

impl PmiClient {
    /// `None` if no launcher that speaks PMI started us.
    pub fn open() -> Result<Option<Self>> {
        if std::env::var_os("PMI_FD").is_none() {
            return Ok(None);
        }
        let (descriptor, rank, size) = (
            number("PMI_FD")? as i32,
            number("PMI_RANK")?,
            number("PMI_SIZE")?,
        );
        let this = Self {
            descriptor,
            job: Bytes::new(),
            rank,
            size,
        };
        this.ask(
            command("init")
                .with("pmi_version", "1")
                .with("pmi_subversion", "1"),
        )?;
        Ok(Some(Self {
            job: this.ask(command("get_my_kvsname"))?.require("kvsname")?,
            ..this
        }))
    }

    /// Sets a key for all ranks to read after the next barrier. The value has no spaces.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.ask(
            command("put")
                .with("kvsname", &self.job)
                .with("key", key)
                .with("value", value),
        )
        .map(drop)
    }

    /// Waits for every rank.
    pub fn barrier(&self) -> Result<()> {
        self.ask(command("barrier_in")).map(drop)
    }

    /// Reads any rank's key.
    pub fn get(&self, key: &str) -> Result<String> {
        let value = self
            .ask(command("get").with("kvsname", &self.job).with("key", key))?
            .require("value")?;
        Ok(String::from_utf8_lossy(&value).into_owned())
    }

    /// Has the launcher end the job.
    pub fn abort(&self, status: i32, message: &str) -> Result<()> {
        let words: String = one_line(message).chars().take(200).collect();
        self.tell(
            &command("abort")
                .with("exitcode", status.to_string())
                .with("message", words.replace(' ', "_")),
        )
    }

    /// Without this, a launcher takes our exit for a crash.
    pub fn finalize(&self) -> Result<()> {
        self.ask(command("finalize")).map(drop)
    }

    fn tell(&self, message: &Message) -> Result<()> {
        let mut bytes = message.encode();
        while !bytes.is_empty() {
            bytes = bytes
                .slice(uninterrupted(|| send(self.descriptor, &bytes, MsgFlags::MSG_NOSIGNAL))?..);
        }
        Ok(())
    }

    fn ask(&self, request: Message) -> Result<Message> {
        self.tell(&request)?;
        let refused = || {
            ErrorKind::Unreachable
                .because(format!("the launcher refused PMI's {}", request.command()))
        };
        let (mut decoder, mut buffer) = (Decoder::default(), [0; 2048]);
        loop {
            let length = uninterrupted(|| recv(self.descriptor, &mut buffer, MsgFlags::empty()))?;
            match decoder.next(&mut &buffer[..length])? {
                Some(reply) if reply.number("rc").unwrap_or(0) == 0 => return Ok(reply),
                None if length > 0 => {}
                _ => return Err(refused()),
            }
        }
    }
}

fn uninterrupted(mut call: impl FnMut() -> nix::Result<usize>) -> Result<usize> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => {
                return result.map_err(|error| {
                    system::error("cannot talk to the launcher on PMI_FD", error)
                });
            }
        }
    }
}
