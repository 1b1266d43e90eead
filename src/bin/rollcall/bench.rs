//! `rollcall bench`: what the links between a job's nodes can do.
//!
//! Each path gets a job of its own, whose hub lives in rank 0 and whose contact travels through the launcher.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rollcall::Path;
use rollcall::{Config, Peer};
use serde::Serialize;

use crate::console::{self, Stream};
use crate::exchange::Exchange;

#[derive(clap::Args)]
pub struct Options {
    /// The paths to measure.
    #[arg(long, value_delimiter = ',', default_value = "tcp,ucx,relay", value_parser = ["tcp", "ucx", "relay"], ignore_case = true)]
    paths: Vec<String>,
    /// The sizes of messages, in bytes.
    #[arg(long, value_delimiter = ',', default_value = "8,1024,65536,1048576,16777216", value_parser = clap::value_parser!(u32).range(..=256 << 20))]
    sizes: Vec<u32>,
    /// How long each figure is measured for.
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = crate::run::seconds)]
    time: Duration,
    /// Print one JSON array.
    #[arg(long)]
    json: bool,
}

/// What each rank contributes to a fence. Nothing makes it a barrier.
const FENCE_SIZES: [usize; 3] = [0, 256, 16 << 10];
/// How long a link may take to settle on its path.
const SETTLING: Duration = Duration::from_secs(3);

/// Tags of messages: the partner returns it, drops it, or has no more to do.
const ECHO: u32 = 0;
const DROP: u32 = 1;
const DONE: u32 = 2;

#[derive(Default, Serialize)]
struct Figures {
    path: String,
    /// The hosts that exchanged the messages.
    between: [String; 2],
    ranks: u32,
    /// Why there are no figures.
    unavailable: Option<String>,
    messages: Vec<Messages>,
    fences: Vec<Fences>,
}

#[derive(Serialize)]
struct Messages {
    bytes: u32,
    /// Half the median round trip.
    latency_us: f64,
    /// One way, with messages sent back to back.
    bandwidth_mb_per_s: f64,
}

#[derive(Serialize)]
struct Fences {
    bytes_per_rank: usize,
    median_us: f64,
}

/// Rank 0 prints. It returns 1 if no path could be measured.
pub fn bench(options: &Options) -> Result<i32> {
    let config = Config::from_environment()?;
    const USAGE: &str = "bench needs two ranks or more: start it with `srun --mpi=pmix_rollcall -N2` or `rollcall run -n 2`";
    let mut exchange = Exchange::open()?
        .filter(|exchange| exchange.size > 1)
        .context(USAGE)?;
    let (rank, hosts) = (exchange.rank, exchange.hosts()?);
    let figures = options
        .paths
        .iter()
        .map(|path| measure(&mut exchange, &hosts, config.clone(), path, options));
    let figures = figures.collect::<Result<Vec<_>>>()?;
    exchange.close()?;
    if rank > 0 {
        return Ok(0);
    }
    let text = if options.json {
        serde_json::to_string_pretty(&figures)? + "\n"
    } else {
        render(&figures)?
    };
    console::write(Stream::Output, &[text.as_bytes()])?;
    Ok(figures.iter().all(|path| path.unavailable.is_some()).into())
}

fn measure(
    exchange: &mut Exchange,
    hosts: &[String],
    mut config: Config,
    path: &str,
    options: &Options,
) -> Result<Figures> {
    config.set("transport", path)?;
    let path = config.settings().transport;
    let partner = hosts.iter().position(|host| *host != hosts[0]).unwrap_or(1);
    let between = [hosts[0].clone(), hosts[partner].clone()];
    let mut figures = Figures {
        path: path.to_string(),
        between,
        ranks: exchange.size,
        ..Figures::default()
    };
    let partner = partner as u32;

    let circle = exchange.form_circle(&config, &Vec::from_iter(0..exchange.size), hosts)?;
    let peer = circle.peer.as_ref().context("every rank is a member")?;
    exchange.barrier()?;
    if peer.rank() == 0 {
        figures.unavailable = settle(peer, partner, path)?;
        for bytes in options
            .sizes
            .iter()
            .filter(|_| figures.unavailable.is_none())
        {
            figures
                .messages
                .push(messages(peer, partner, *bytes, options.time)?);
        }
        peer.send(partner, DONE, &[], None)?;
    } else if peer.rank() == partner {
        answer(peer)?;
    }
    if exchange.decide(&figures.unavailable.is_none(), |all| Ok(all[0]))? {
        figures.fences = FENCE_SIZES
            .into_iter()
            .map(|bytes| fences(exchange, peer, bytes, options.time))
            .collect::<Result<_>>()?;
    }
    peer.leave()?;
    exchange.barrier()?;
    Ok(figures)
}

fn round_trip(peer: &Peer, partner: u32, message: &[u8]) -> Result<()> {
    peer.send(partner, ECHO, message, None)?;
    ensure!(
        peer.receive(None)?.data.len() == message.len(),
        "a message came back with another length"
    );
    Ok(())
}

fn answer(peer: &Peer) -> Result<()> {
    loop {
        let letter = peer.receive(None)?;
        match letter.tag {
            ECHO => peer.send(letter.from, ECHO, &letter.data, None)?,
            DONE => return Ok(()),
            _ => {}
        }
    }
}

/// Waits for the link to take the path, or says why it does not. A fallback's figures would mislead.
fn settle(peer: &Peer, partner: u32, path: Path) -> Result<Option<String>> {
    let began = Instant::now();
    loop {
        round_trip(peer, partner, &[])?;
        let route = peer.route(partner);
        if route.path == Some(path) {
            return Ok(None);
        }
        if began.elapsed() > SETTLING {
            let failures = route
                .attempts
                .into_iter()
                .filter_map(|(what, failure)| Some(format!("{what}: {}; ", failure?)));
            return Ok(Some(failures.collect::<String>() + "see rollcall doctor"));
        }
    }
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let began = Instant::now();
    work().map(|()| began.elapsed())
}

fn messages(peer: &Peer, partner: u32, bytes: u32, time: Duration) -> Result<Messages> {
    let message = vec![0xa5; bytes as usize];
    round_trip(peer, partner, &message)?;
    let (began, mut trips) = (Instant::now(), Vec::new());
    while trips.len() < 3 || began.elapsed() < time {
        trips.push(timed(|| round_trip(peer, partner, &message))?);
    }
    let (began, mut sent) = (Instant::now(), 0.0);
    while sent < 3.0 || began.elapsed() < time {
        peer.send(partner, DROP, &message, None)?;
        sent += 1.0;
    }
    round_trip(peer, partner, &[])?;
    let bandwidth_mb_per_s = sent * f64::from(bytes) / 1e6 / began.elapsed().as_secs_f64();
    Ok(Messages {
        bytes,
        latency_us: median_us(trips) / 2.0,
        bandwidth_mb_per_s,
    })
}

fn fences(
    exchange: &mut Exchange,
    peer: &Peer,
    bytes_per_rank: usize,
    time: Duration,
) -> Result<Fences> {
    let round = |number: u32| {
        // A value that has not changed need not travel.
        let value = vec![number as u8; bytes_per_rank];
        timed(|| {
            if bytes_per_rank > 0 {
                peer.put(b"card", &value)?;
            }
            Ok(peer.fence(bytes_per_rank > 0, None)?)
        })
    };
    round(0)?;
    // Every rank must make the same number of rounds, so rank 0's clock decides.
    let rounds = time.div_duration_f64(round(1)?).clamp(5.0, 100_000.0) as u32;
    let rounds = exchange.decide(&rounds, |all| Ok(all[0]))?;
    Ok(Fences {
        bytes_per_rank,
        median_us: median_us((2..2 + rounds).map(round).collect::<Result<_>>()?),
    })
}

fn render(figures: &[Figures]) -> Result<String> {
    let mut text = String::new();
    for Figures {
        path,
        between: [one, other],
        ranks,
        unavailable,
        messages,
        fences,
    } in figures
    {
        if let Some(reason) = unavailable {
            writeln!(
                text,
                "{path} is not available between {one} and {other}: {reason}\n"
            )?;
            continue;
        }
        writeln!(
            text,
            "{path}, between {one} and {other}\n{:>12} {:>14} {:>14}",
            "bytes", "latency, us", "stream, MB/s"
        )?;
        for Messages {
            bytes,
            latency_us,
            bandwidth_mb_per_s,
        } in messages
        {
            writeln!(
                text,
                "{bytes:12} {latency_us:14.1} {bandwidth_mb_per_s:14.1}"
            )?;
        }
        writeln!(
            text,
            "{path}, fences of {ranks} ranks\n{:>12} {:>14}",
            "bytes a rank", "median, us"
        )?;
        for Fences {
            bytes_per_rank,
            median_us,
        } in fences
        {
            writeln!(text, "{bytes_per_rank:12} {median_us:14.1}")?;
        }
        text.push('\n');
    }
    Ok(text)
}
