//! The `rollcall` command.
//!
//! `run` decides where ranks go and watches over the job. `node` runs the ranks of one node: in the launcher on its
//! own machine, and in an `agent` on any other.

mod agent;
mod bench;
mod children;
mod console;
mod doctor;
mod exchange;
mod manual;
mod node;
mod run;
mod settings;
mod signals;
mod threads;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

/// The exit status when the command line, or a file that it names, cannot be used.
const MISUSE: i32 = 2;

const RUN_EXAMPLES: &str = "\
Examples:
  rollcall run -n 4 ./app                      Four ranks on this machine
  rollcall run -H n1:2,n2:2 ./app              Two ranks on each of two hosts
  rollcall run -n 1 ./manager : -n 7 ./worker  Two programs in one job

Inside a Slurm job, the ranks go to the job's nodes. The exit statuses are in `man rollcall-run`.";

/// Start MPI jobs, and find out why they do not start.
#[derive(Parser)]
#[command(name = "rollcall", version)]
enum Command {
    /// Start a job, as mpirun does.
    ///
    /// The program may be built with Open MPI, MPICH or any other library that uses PMIx or PMI. Every flag takes one
    /// dash or two. Separate several programs with a colon. If you call rollcall through a link named mpirun or
    /// mpiexec, leave out the word `run`.
    #[command(
        version,
        override_usage = "rollcall run [OPTIONS] PROGRAM [ARGUMENT]... [: [OPTIONS] PROGRAM ...]",
        after_help = RUN_EXAMPLES
    )]
    Run(Box<run::Usage>),
    /// Check this machine; under srun or `rollcall run`, also the network between the nodes.
    Doctor(doctor::Options),
    /// Measure how fast start-up data travels between nodes. Start it with srun or `rollcall run`.
    Bench(bench::Options),
    /// Print the completions for a shell.
    Completions {
        /// The shell that will read them.
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory.
    Manual {
        /// An existing directory.
        directory: std::path::PathBuf,
    },
}

fn main() {
    std::panic::set_hook(Box::new(console::report_panic));
    let status = match dispatch(std::env::args_os().collect()) {
        Ok(status) => status,
        Err(error) => {
            match error.downcast_ref::<clap::Error>() {
                Some(usage) if is_help(usage) => usage.exit(),
                Some(usage) => console::print_message(&in_one_line(usage)),
                None => console::print_message(&format!("{error:#}")),
            }
            MISUSE
        }
    };
    std::process::exit(status)
}

fn is_help(error: &clap::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::DisplayHelp
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            | ErrorKind::DisplayVersion
    )
}

/// clap's complaint and its tips, without the usage that follows them.
fn in_one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let mut sentences = Vec::new();
    for paragraph in text.trim_start_matches("error: ").split("\n\n") {
        if !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more information") {
            let words: Vec<_> = paragraph.split_whitespace().collect();
            sentences.push(words.join(" "));
        }
    }
    sentences.push("see --help".into());
    sentences.join("; ")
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
            std::io::stdout().write_all(&script)?;
            Ok(0)
        }
        Command::Manual { directory } => {
            manual::write_pages(&directory)?;
            Ok(0)
        }
    }
}
