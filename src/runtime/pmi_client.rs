//! A rank's end of PMI-1, which every launcher speaks, and which works before any network does.

use std::env;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv, send};

use super::Config;
use crate::error::{ErrorKind, Result, invalid};
use crate::pmi::wire::{Decoder, Dialect, PmiMessage};
use crate::transport::system;
use crate::util::text::one_line;

/// Launchers read a request into a buffer of about 1 kB.
const MAX_ABORT_CHARACTERS: usize = 200;

/// Talks to the launcher, on the descriptor in `PMI_FD` or else at the address in `PMI_PORT`.
pub struct PmiClient {
    connection: Connection,
    job: Bytes,
    /// Our rank.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
}

/// The number in an environment variable.
pub(super) fn number(variable: &str) -> Result<u32> {
    let value = env::var(variable).unwrap_or_default();
    let number = value.trim().parse();
    number.map_err(|_| invalid(format!("{variable} is not set to a number")))
}

/// How long a wait lasts before a rank reports it. A launcher that can name the cause does so first.
pub(super) fn report_delay() -> Duration {
    let config = Config::from_environment().unwrap_or_default();
    config.settings().stall_notice.saturating_mul(2)
}

/// Prints a message for the user, in one write so that other ranks' lines do not split it.
pub(super) fn print_line(message: &str) {
    let _ = std::io::stderr().write_all(format!("rollcall: {message}\n").as_bytes());
}

fn command(name: &str) -> PmiMessage {
    PmiMessage::new(Dialect::One, name)
}

impl PmiClient {
    /// `None` if no launcher that speaks PMI started us.
    pub fn open() -> Result<Option<Self>> {
        if env::var_os("PMI_FD").is_some() {
            let socket = Socket::Inherited(number("PMI_FD")? as RawFd);
            let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
            return Self::initialize(Connection::new(socket), rank, size).map(Some);
        }
        match env::var("PMI_PORT") {
            Ok(address) => Self::connect(&address, number("PMI_ID")?).map(Some),
            Err(_) => Ok(None),
        }
    }

    /// On a port, the launcher answers `initack` with its own and then three `set` lines.
    fn connect(address: &str, id: u32) -> Result<Self> {
        let stream = TcpStream::connect(address).map_err(|error| {
            ErrorKind::Unreachable.because(format!(
                "cannot reach the launcher at PMI_PORT={address}: {}",
                system::cause(error)
            ))
        })?;
        let _ = stream.set_nodelay(true);
        let connection = Connection::new(Socket::Connected(stream));
        connection.request(command("initack").with("pmiid", id.to_string()))?;
        let setting = |name: &str| {
            let value = connection.receive("initack")?.number(name);
            let value = value.and_then(|value| u32::try_from(value).ok());
            value.ok_or_else(|| invalid(format!("the launcher did not set PMI's {name}")))
        };
        let size = setting("size")?;
        let rank = setting("rank")?;
        setting("debug")?;
        Self::initialize(connection, rank, size)
    }

    fn initialize(connection: Connection, rank: u32, size: u32) -> Result<Self> {
        let init = command("init")
            .with("pmi_version", "1")
            .with("pmi_subversion", "1");
        connection.request(init)?;
        let reply = connection.request(command("get_my_kvsname"))?;
        // From here on all ranks wait together. Two report it, since one may be the cause.
        connection.may_report.fetch_and(rank < 2, Ordering::Relaxed);
        Ok(Self {
            connection,
            job: reply.require("kvsname")?,
            rank,
            size,
        })
    }

    /// Sets a key for all ranks to read after the next barrier. The value has no spaces.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let put = command("put")
            .with("kvsname", &self.job)
            .with("key", key)
            .with("value", value);
        self.connection.request(put)?;
        Ok(())
    }

    /// Waits for every rank.
    pub fn barrier(&self) -> Result<()> {
        self.connection.request(command("barrier_in"))?;
        Ok(())
    }

    /// Reads any rank's key.
    pub fn get(&self, key: &str) -> Result<String> {
        let get = command("get").with("kvsname", &self.job).with("key", key);
        let value = self.connection.request(get)?.require("value")?;
        Ok(String::from_utf8_lossy(&value).into_owned())
    }

    /// Has the launcher end the job.
    pub fn abort(&self, status: i32, message: &str) -> Result<()> {
        let message = one_line(message).replace(' ', "_");
        let message: String = message.chars().take(MAX_ABORT_CHARACTERS).collect();
        let abort = command("abort")
            .with("exitcode", status.to_string())
            .with("message", message);
        self.connection.send(&abort)
    }

    /// Without this, a launcher takes our exit for a crash.
    pub fn finalize(&self) -> Result<()> {
        self.connection.request(command("finalize"))?;
        Ok(())
    }
}

enum Socket {
    /// Never closed, since the rank's next program may want it.
    Inherited(RawFd),
    Connected(TcpStream),
}

struct Connection {
    socket: Socket,
    /// The start of the next reply, and bytes that were read beyond the last one.
    input: Mutex<(Decoder, Bytes)>,
    report_delay: Duration,
    /// Only the first long wait is reported.
    may_report: AtomicBool,
}

impl Connection {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: Mutex::default(),
            report_delay: report_delay(),
            may_report: AtomicBool::new(true),
        }
    }

    fn request(&self, request: PmiMessage) -> Result<PmiMessage> {
        self.send(&request)?;
        self.receive(request.command())
    }

    fn send(&self, message: &PmiMessage) -> Result<()> {
        let bytes = message.encode();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let sent = self.retry(|socket| send(socket, rest, MsgFlags::MSG_NOSIGNAL))?;
            rest = &rest[sent..];
        }
        Ok(())
    }

    /// The next line from the launcher, if it reports success.
    fn receive(&self, command: &str) -> Result<PmiMessage> {
        let refused =
            || ErrorKind::Unreachable.because(format!("the launcher refused PMI's {command}"));
        let mut input = self.input.lock().unwrap_or_else(PoisonError::into_inner);
        let (decoder, unread) = &mut *input;
        loop {
            let mut rest = &unread[..];
            let reply = decoder.next(&mut rest)?;
            *unread = unread.slice_ref(rest);
            match reply {
                Some(reply) if reply.number("rc").unwrap_or(0) == 0 => return Ok(reply),
                Some(_) => return Err(refused()),
                None => {}
            }
            self.report_if_slow(command);
            let mut buffer = [0; 2048];
            let length = self.retry(|socket| recv(socket, &mut buffer, MsgFlags::empty()))?;
            if length == 0 {
                return Err(refused());
            }
            *unread = Bytes::copy_from_slice(&buffer[..length]);
        }
    }

    /// Waits for a reply to begin, but only until it is time to tell the user.
    fn report_if_slow(&self, command: &str) {
        if !self.may_report.load(Ordering::Relaxed) {
            return;
        }
        let began = Instant::now();
        let ready = self.retry(|descriptor| {
            let left = self.report_delay.saturating_sub(began.elapsed());
            let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            // SAFETY: the request has just been sent on this descriptor, and we never close it.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
            let count = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], timeout)?;
            Ok(count as usize)
        });
        if ready == Ok(0) {
            self.may_report.store(false, Ordering::Relaxed);
            let seconds = self.report_delay.as_secs_f64();
            print_line(&format!(
                "the launcher has not answered PMI's {command} for {seconds} s; it, or another rank, \
                 may be stopped or late"
            ));
        }
    }

    /// Makes a system call on the socket, again whenever a signal interrupts it.
    fn retry(&self, mut call: impl FnMut(RawFd) -> nix::Result<usize>) -> Result<usize> {
        let (descriptor, variable) = match &self.socket {
            Socket::Inherited(descriptor) => (*descriptor, "PMI_FD"),
            Socket::Connected(stream) => (stream.as_raw_fd(), "PMI_PORT"),
        };
        loop {
            match call(descriptor) {
                Ok(length) => return Ok(length),
                Err(Errno::EINTR) => {}
                Err(error) => {
                    let what = format!("cannot talk to the launcher on {variable}");
                    return Err(system::error(&what, error));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn on_a_port_the_launcher_gives_the_rank_and_the_size() {
        let script = [
            (
                "cmd=initack pmiid=7",
                "cmd=initack\ncmd=set size=4\ncmd=set rank=2\ncmd=set debug=0\n",
            ),
            (
                "cmd=init pmi_version=1 pmi_subversion=1",
                "cmd=response_to_init rc=0\n",
            ),
            ("cmd=get_my_kvsname", "cmd=my_kvsname kvsname=job\n"),
            ("cmd=get kvsname=job key=a", "cmd=get_result rc=0 value=b\n"),
            ("cmd=get kvsname=job key=c", "cmd=get_result rc=-1\n"),
        ];
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let launcher = std::thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            let mut lines = BufReader::new(&stream).lines();
            for (request, reply) in script {
                assert_eq!(lines.next().unwrap().unwrap(), request);
                (&stream).write_all(reply.as_bytes()).unwrap();
            }
        });
        let client = PmiClient::connect(&address, 7).unwrap();
        assert_eq!((client.rank, client.size), (2, 4));
        assert_eq!(client.get("a").unwrap(), "b");
        assert_eq!(client.get("c").unwrap_err().kind, ErrorKind::Unreachable);
        launcher.join().unwrap();
    }
}
