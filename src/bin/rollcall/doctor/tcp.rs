//! Plain TCP connections between the nodes. rollcall's own links would hide the faults that we are after.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::report::{NO_ANSWER, Probe};
use crate::threads::background;

const PING_INTERVAL: Duration = Duration::from_millis(50);

/// Where one host's doctor listens.
#[derive(Serialize, Deserialize)]
pub struct ProbeTarget {
    addresses: Vec<SocketAddr>,
    /// A random number that it sends first, so that a caller knows who answered.
    token: u64,
}

/// What this host tries the others with.
pub struct Prober<'a> {
    pub own_addresses: &'a [IpAddr],
    /// How long a connection may take.
    pub wait: Duration,
    /// How long it is then kept busy.
    pub watch: Duration,
}

/// Takes a free port of the range, or any if there is no range.
pub fn bind(address: IpAddr, ports: Option<RangeInclusive<u16>>) -> Option<TcpListener> {
    ports
        .unwrap_or(0..=0)
        .find_map(|port| TcpListener::bind((address, port)).ok())
}

impl ProbeTarget {
    /// Answers on each address, until the process ends.
    pub fn start(addresses: &[IpAddr], ports: Option<RangeInclusive<u16>>) -> Result<Self> {
        let token = getrandom::u64()?;
        let mut bound = Vec::new();
        for address in addresses {
            if let Some(listener) = bind(*address, ports.clone()) {
                bound.push(listener.local_addr()?);
                background(move || accept_all(&listener, token))?;
            }
        }
        Ok(Self {
            addresses: bound,
            token,
        })
    }
}

fn accept_all(listener: &TcpListener, token: u64) {
    while let Ok((caller, _)) = listener.accept() {
        // The caller reports whatever goes wrong with its connection.
        let _ = background(move || {
            let _ = echo(&caller, token);
        });
    }
}

fn echo(mut caller: &TcpStream, token: u64) -> io::Result<()> {
    caller.write_all(&token.to_le_bytes())?;
    let mut reader = caller;
    io::copy(&mut reader, &mut caller)?;
    Ok(())
}

impl Prober<'_> {
    /// Connects to every address of every server at once, and watches the connections that work.
    pub fn probe_all(&self, servers: &[ProbeTarget]) -> Vec<Probe> {
        let mut probes: Vec<_> = servers.iter().map(|_| Probe::default()).collect();
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (index, server) in servers.iter().enumerate() {
                for address in &server.addresses {
                    threads.push((index, scope.spawn(|| self.probe(*address, server.token))));
                }
            }
            for (index, thread) in threads {
                if let Ok(found) = thread.join() {
                    let probe = &mut probes[index];
                    probe.tcp.extend(found.tcp);
                    probe.silence = probe.silence.max(found.silence);
                    probe.reset = probe.reset.take().or(found.reset);
                }
            }
        });
        probes
    }

    fn probe(&self, address: SocketAddr, token: u64) -> Probe {
        let until = Instant::now() + self.watch;
        let mut probe = Probe::default();
        match connect(address, token, self.wait.max(PING_INTERVAL)) {
            Ok(stream) => {
                probe.tcp.push((address, Ok(())));
                if let Err(error) = ping(stream, until, &mut probe.silence)
                    && !is_timeout(&error)
                {
                    probe.reset = Some(error.kind().to_string());
                }
            }
            Err(error) => probe
                .tcp
                .push((address, Err(self.explain(address, &error)))),
        }
        probe
    }

    fn explain(&self, address: SocketAddr, error: &io::Error) -> String {
        if self.own_addresses.contains(&address.ip()) && !address.ip().is_loopback() {
            return "both have the same address".into();
        }
        if is_timeout(error) {
            return NO_ANSWER.into();
        }
        let mut text = error.to_string();
        if let Some(number) = text.find(" (os error") {
            text.truncate(number);
        }
        text
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock)
}

fn connect(address: SocketAddr, token: u64, wait: Duration) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, wait)?;
    stream.set_read_timeout(Some(wait))?;
    let mut answer = [0; 8];
    stream.read_exact(&mut answer)?;
    if answer != token.to_le_bytes() {
        return Err(io::Error::other("something else answered"));
    }
    Ok(stream)
}

/// Sends single bytes, and records the longest that one took to come back.
fn ping(mut stream: TcpStream, until: Instant, longest: &mut Duration) -> io::Result<()> {
    while let Some(left) = until.checked_duration_since(Instant::now()) {
        stream.set_read_timeout(Some(left + PING_INTERVAL))?;
        let sent = Instant::now();
        stream.write_all(&[0])?;
        let echo = stream.read_exact(&mut [0]);
        *longest = sent.elapsed().max(*longest);
        echo?;
        std::thread::sleep(PING_INTERVAL);
    }
    Ok(())
}
