//! `rollcall bench`: what the links between a job's nodes can do.
//!
//! Each path gets a job of its own, whose hub lives in rank 0 and whose contact travels through the launcher.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rollcall::{Config, Path, Peer, PmiClient};
use serde::Serialize;

use crate::console::{self, Stream};
use crate::exchange::PmiCollectives;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure: TCP or UCX between the nodes, or relaying through rank 0.
    #[arg(long, value_delimiter = ',', default_value = "tcp,ucx,relay", value_parser = ["tcp", "ucx", "relay"], ignore_case = true)]
    paths: Vec<String>,
    /// The sizes of messages, in bytes.
    #[arg(long, value_delimiter = ',', default_value = "8,1024,65536,1048576,16777216", value_parser = clap::value_parser!(u32).range(..=256 << 20))]
    sizes: Vec<u32>,
    /// How long each figure is measured for.
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = rollcall::support::seconds)]
    time: Duration,
    /// Print one JSON array.
    #[arg(long)]
    json: bool,
}

const USAGE: &str = "bench needs two ranks or more: start it with `srun --mpi=pmix_rollcall -N2` or `rollcall run -n 2`";
/// The bytes that each rank contributes to a fence. With none, it is a barrier.
const FENCE_SIZES: [usize; 3] = [0, 256, 16 << 10];
/// How long a link may take to move to the path that is to be measured.
const PATH_TIMEOUT: Duration = Duration::from_secs(3);
/// A rank that has stopped ends the measurement after this long.
const CALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(300));
const MIN_MESSAGES: usize = 3;
const MIN_FENCES: u32 = 5;
const MAX_FENCES: u32 = 100_000;

/// Tags of messages: the partner returns it, discards it, or has no more to do.
const ECHO: u32 = 0;
const DISCARD: u32 = 1;
const DONE: u32 = 2;

#[derive(Default, Serialize)]
struct PathFigures {
    path: String,
    /// The hosts that exchanged the messages.
    between: [String; 2],
    ranks: u32,
    /// Why there are no figures.
    unavailable: Option<String>,
    messages: Vec<MessageFigures>,
    fences: Vec<FenceFigures>,
}

#[derive(Serialize)]
struct MessageFigures {
    bytes: u32,
    /// Half the median round trip.
    latency_us: f64,
    /// One way, with messages sent back to back.
    bandwidth_mb_per_s: f64,
}

#[derive(Serialize)]
struct FenceFigures {
    bytes_per_rank: usize,
    median_us: f64,
}

/// Rank 0 prints. It returns 1 if no path could be measured.
pub fn bench(options: &Options) -> Result<i32> {
    let config = Config::from_environment()?;
    let launcher = PmiClient::open()?.filter(|launcher| launcher.size > 1);
    let mut exchange = PmiCollectives::new(launcher.context(USAGE)?)?;
    let rank = exchange.rank;
    let hosts = exchange.placement()?.hosts;
    let mut figures = Vec::new();
    for path in &options.paths {
        let mut config = config.clone();
        config.set("transport", path)?;
        figures.push(measure_path(&mut exchange, &hosts, &config, options)?);
    }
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

fn measure_path(
    exchange: &mut PmiCollectives,
    hosts: &[String],
    config: &Config,
    options: &Options,
) -> Result<PathFigures> {
    let path = config.settings().transport;
    let partner = hosts.iter().position(|host| *host != hosts[0]).unwrap_or(1);
    let mut figures = PathFigures {
        path: path.to_string(),
        between: [hosts[0].clone(), hosts[partner].clone()],
        ranks: exchange.size,
        ..PathFigures::default()
    };
    let partner = partner as u32;

    let all_ranks: Vec<_> = (0..exchange.size).collect();
    let group = exchange.join_peers(config, &all_ranks)?;
    let peer = group.peer.as_ref().context("every rank is a member")?;
    exchange.barrier()?;
    if peer.rank() == 0 {
        figures.unavailable = await_path(peer, partner, path)?;
        if figures.unavailable.is_none() {
            for bytes in &options.sizes {
                let measured = measure_messages(peer, partner, *bytes, options.time)?;
                figures.messages.push(measured);
            }
        }
        peer.send(partner, DONE, &[], CALL_TIMEOUT)?;
    } else if peer.rank() == partner {
        answer_messages(peer)?;
    }
    if exchange.broadcast(&figures.unavailable.is_none())? {
        for bytes in FENCE_SIZES {
            let measured = measure_fences(exchange, peer, bytes, options.time)?;
            figures.fences.push(measured);
        }
    }
    peer.leave()?;
    exchange.barrier()?;
    Ok(figures)
}

fn round_trip(peer: &Peer, partner: u32, message: &[u8]) -> Result<()> {
    peer.send(partner, ECHO, message, CALL_TIMEOUT)?;
    ensure!(
        peer.receive(CALL_TIMEOUT)?.data.len() == message.len(),
        "a message came back with another length"
    );
    Ok(())
}

fn answer_messages(peer: &Peer) -> Result<()> {
    loop {
        let message = peer.receive(CALL_TIMEOUT)?;
        match message.tag {
            ECHO => peer.send(message.from, ECHO, &message.data, CALL_TIMEOUT)?,
            DONE => return Ok(()),
            _ => {}
        }
    }
}

/// Waits for the link to take the path, or says why it does not. A fallback's figures would mislead.
fn await_path(peer: &Peer, partner: u32, path: Path) -> Result<Option<String>> {
    let began = Instant::now();
    while began.elapsed() < PATH_TIMEOUT {
        round_trip(peer, partner, &[])?;
        if peer.route(partner).path == Some(path) {
            return Ok(None);
        }
    }
    let mut reason = String::new();
    for (address, failure) in peer.route(partner).attempts {
        if let Some(failure) = failure {
            write!(reason, "{address}: {failure}; ")?;
        }
    }
    Ok(Some(reason + "see rollcall doctor"))
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn measure_messages(
    peer: &Peer,
    partner: u32,
    bytes: u32,
    time: Duration,
) -> Result<MessageFigures> {
    let message = vec![0xa5; bytes as usize];
    round_trip(peer, partner, &message)?;

    let began = Instant::now();
    let mut trips = Vec::new();
    while trips.len() < MIN_MESSAGES || began.elapsed() < time {
        let trip_began = Instant::now();
        round_trip(peer, partner, &message)?;
        trips.push(trip_began.elapsed());
    }

    let began = Instant::now();
    let mut sent = 0;
    while sent < MIN_MESSAGES || began.elapsed() < time {
        peer.send(partner, DISCARD, &message, CALL_TIMEOUT)?;
        sent += 1;
    }
    // Messages keep their order, so the answer to this one means that all have arrived.
    round_trip(peer, partner, &[])?;
    let seconds = began.elapsed().as_secs_f64();
    Ok(MessageFigures {
        bytes,
        latency_us: median_us(trips) / 2.0,
        bandwidth_mb_per_s: sent as f64 * f64::from(bytes) / 1e6 / seconds,
    })
}

fn measure_fences(
    exchange: &mut PmiCollectives,
    peer: &Peer,
    bytes_per_rank: usize,
    time: Duration,
) -> Result<FenceFigures> {
    // The first fence opens the links, and the second shows how many will fit in the time.
    time_fence(peer, bytes_per_rank, 0)?;
    let fitting = time.div_duration_f64(time_fence(peer, bytes_per_rank, 1)?) as u32;
    // Every rank must make the same number, so rank 0's clock decides.
    let rounds = exchange.broadcast(&fitting.clamp(MIN_FENCES, MAX_FENCES))?;
    let mut times = Vec::new();
    for round in 2..2 + rounds {
        times.push(time_fence(peer, bytes_per_rank, round)?);
    }
    Ok(FenceFigures {
        bytes_per_rank,
        median_us: median_us(times),
    })
}

fn time_fence(peer: &Peer, bytes: usize, round: u32) -> Result<Duration> {
    // It differs each round, because a value that has not changed need not travel.
    let value = vec![round as u8; bytes];
    let began = Instant::now();
    if bytes > 0 {
        peer.put(b"data", &value)?;
    }
    peer.fence(bytes > 0, CALL_TIMEOUT)?;
    Ok(began.elapsed())
}

fn render(all_figures: &[PathFigures]) -> Result<String> {
    let mut text = String::new();
    for figures in all_figures {
        let path = &figures.path;
        let hosts = figures.between.join(" and ");
        if let Some(reason) = &figures.unavailable {
            writeln!(text, "{path} is not available between {hosts}: {reason}\n")?;
            continue;
        }
        writeln!(text, "{path}, between {hosts}")?;
        writeln!(text, "       bytes    latency, us   stream, MB/s")?;
        for row in &figures.messages {
            let (latency, bandwidth) = (row.latency_us, row.bandwidth_mb_per_s);
            writeln!(text, "{:12} {latency:14.1} {bandwidth:14.1}", row.bytes)?;
        }
        writeln!(text, "{path}, fences of {} ranks", figures.ranks)?;
        writeln!(text, "bytes a rank     median, us")?;
        for row in &figures.fences {
            writeln!(text, "{:12} {:14.1}", row.bytes_per_rank, row.median_us)?;
        }
        text.push('\n');
    }
    Ok(text)
}
