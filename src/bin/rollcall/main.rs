//! The `rollcall` command. It uses only the library's public API.
//!
//! `run` decides where ranks go and watches over the job. A `crew` is the ranks of one node: threads of
//! the launcher on its own machine, and of an `agent` on any other.

mod agent;
mod bench;
mod console;
mod crew;
mod doctor;
mod exchange;
mod run;
mod settings;
mod signals;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// The exit status when the command line, or a file that it names, cannot be used.
const MISUSE: i32 = 2;

/// Start MPI jobs, and find out why they do not start.
#[derive(Parser)]
#[command(name = "rollcall", version)]
enum Command {
    /// Start a job, as mpirun does.
    ///
    /// Every flag takes one dash or two. Separate several programs with a colon. Linked as mpirun or mpiexec,
    /// rollcall acts as this command.
    #[command(
        version,
        override_usage = "rollcall run [OPTIONS] PROGRAM [ARGUMENT]... [: [OPTIONS] PROGRAM ...]"
    )]
    Run(Box<run::Usage>),
    /// Check this machine; under srun or `rollcall run`, also the network between the nodes.
    Doctor(doctor::Options),
    /// Measure latency, bandwidth and fences on each path. Start it with srun or `rollcall run`.
    Bench(bench::Options),
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory.
    Manual { directory: std::path::PathBuf },
}

fn main() {
    let status = dispatch(std::env::args_os().collect()).unwrap_or_else(|error| match error
        .downcast::<clap::Error>(
    ) {
        Ok(usage) => usage.exit(),
        Err(error) => {
            console::say(&format!("{error:#}"));
            MISUSE
        }
    });
    std::process::exit(status)
}

fn dispatch(words: Vec<OsString>) -> Result<i32> {
    let name = words
        .first()
        .and_then(|path| Path::new(path).file_stem()?.to_str());
    match (name, words.get(1).and_then(|word| word.to_str())) {
        (_, Some(agent::FLAG)) => return agent::serve(),
        (Some("mpirun" | "mpiexec"), _) => return run::run(&words[1..]),
        // clap alone cannot read mpirun's spellings.
        (_, Some("run")) => return run::run(&words[2..]),
        _ => {}
    }
    match Command::try_parse_from(&words)? {
        Command::Run(_) => run::run(&words[2..]),
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Bench(options) => bench::bench(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rollcall", &mut script);
            Ok(std::io::stdout().write_all(&script).map(|()| 0)?)
        }
        Command::Manual { directory } => {
            Ok(clap_mangen::generate_to(Command::command(), directory).map(|()| 0)?)
        }
    }
}

/// Starts a thread that nobody joins: it ends with its work, or with the process.
fn background(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = std::thread::Builder::new().spawn(work);
    started.map(drop).map_err(|error| {
        anyhow::anyhow!("cannot start a thread: {error}; raise the limit (ulimit -u)")
    })
}

/// This machine's name.
fn host_name() -> String {
    nix::unistd::gethostname()
        .ok()
        .and_then(|name| name.into_string().ok())
        .unwrap_or_else(|| "localhost".into())
}
