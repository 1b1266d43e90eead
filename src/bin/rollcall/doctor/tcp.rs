//! Plain TCP connections between two doctors. rollcall's own links would hide the faults that we are after.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Options;
use super::survey::{NO_ANSWER, Trial};
use crate::background;

const PULSE: Duration = Duration::from_millis(50);

/// Where a doctor listens, and the word by which a caller knows that it was this one that answered.
#[derive(Serialize, Deserialize)]
pub struct Endpoints {
    addresses: Vec<SocketAddr>,
    word: u64,
}

/// Takes a free port of the range, or any if there is no range.
pub fn bind(address: IpAddr, ports: Option<RangeInclusive<u16>>) -> Option<TcpListener> {
    ports
        .unwrap_or(0..=0)
        .find_map(|port| TcpListener::bind((address, port)).ok())
}

/// Answers on each address from now on.
pub fn listen(addresses: &[IpAddr], ports: Option<RangeInclusive<u16>>) -> Result<Endpoints> {
    let mut card = Endpoints {
        addresses: Vec::new(),
        word: getrandom::u64()?,
    };
    for listener in addresses
        .iter()
        .filter_map(|address| bind(*address, ports.clone()))
    {
        card.addresses.push(listener.local_addr()?);
        let answer = move |mut caller: TcpStream| {
            caller.write_all(&card.word.to_le_bytes())?;
            io::copy(&mut &caller, &mut &caller)
        };
        background(move || {
            listener
                .incoming()
                .map_while(Result::ok)
                .for_each(|caller| _ = background(move || _ = answer(caller)))
        })?;
    }
    Ok(card)
}

/// Dials every address of every card at once, and watches the connections that work.
pub fn try_all(cards: &[Endpoints], own: &[IpAddr], options: &Options) -> Vec<Trial> {
    std::thread::scope(|scope| {
        let start = |card: &Endpoints| {
            let word = card.word;
            card.addresses
                .iter()
                .copied()
                .map(|address| scope.spawn(move || try_one(address, word, own, options)))
                .collect()
        };
        let merge = |all: Trial, one: Trial| Trial {
            tcp: [all.tcp, one.tcp].concat(),
            silence: all.silence.max(one.silence),
            broke: all.broke.or(one.broke),
            ucx: None,
        };
        let threads: Vec<Vec<_>> = cards.iter().map(start).collect();
        threads
            .into_iter()
            .map(|threads| {
                threads
                    .into_iter()
                    .flat_map(|thread| thread.join())
                    .fold(Trial::default(), merge)
            })
            .collect()
    })
}

fn try_one(address: SocketAddr, word: u64, own: &[IpAddr], options: &Options) -> Trial {
    let until = Instant::now() + options.watch;
    let mut trial = Trial::default();
    let outcome = match dial(address, word, options.wait.max(PULSE)) {
        Ok(stream) => {
            trial.broke = watch(stream, until, &mut trial.silence)
                .err()
                .filter(|error| !is_silence(error))
                .map(|error| error.kind().to_string());
            Ok(())
        }
        Err(_) if own.contains(&address.ip()) && !address.ip().is_loopback() => {
            Err("both have the same address".into())
        }
        Err(error) if is_silence(&error) => Err(NO_ANSWER.into()),
        Err(error) => Err(error
            .to_string()
            .split(" (os error")
            .next()
            .unwrap_or_default()
            .into()),
    };
    trial.tcp.push((address, outcome));
    trial
}

fn is_silence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock)
}

fn dial(address: SocketAddr, word: u64, wait: Duration) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, wait)?;
    stream.set_read_timeout(Some(wait))?;
    let mut answer = [0; 8];
    stream.read_exact(&mut answer)?;
    if answer == word.to_le_bytes() {
        Ok(stream)
    } else {
        Err(io::Error::other("something else answered"))
    }
}

/// Sends pulses, and notes the longest that one took to come back.
fn watch(mut stream: TcpStream, until: Instant, longest: &mut Duration) -> io::Result<()> {
    while let Some(left) = until.checked_duration_since(Instant::now()) {
        stream.set_read_timeout(Some(left + PULSE))?;
        let sent = Instant::now();
        let echo = stream
            .write_all(&[0])
            .and_then(|()| stream.read_exact(&mut [0]));
        *longest = sent.elapsed().max(*longest);
        echo?;
        std::thread::sleep(PULSE);
    }
    Ok(())
}
