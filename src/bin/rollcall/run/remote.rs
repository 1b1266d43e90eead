//! Starting an agent on another host, and listening to it.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{self, ChildStderr, ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use rollcall::util::text::one_line;

use crate::agent::{self, Word};
use crate::background;
use crate::console::{self, Stream};
use crate::crew::{Command, Order, Report};

/// Many hosts start at once, so none may ask a question.
const SSH: &str = "ssh -x -T -o BatchMode=yes -o ConnectTimeout=20";
/// One task that shares all that the job has on the node, with its bytes passed on as they are.
const SRUN: &str = "--nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap --whole --cpu-bind=none --mpi=none --export=ALL \
                    --unbuffered --quiet --input=all --job-name=rollcall";
/// Variables that describe the machine or the login, and would be wrong on another.
const LOCAL_VARIABLES: [&str; 6] = [
    "HOSTNAME",
    "HOST",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
];
const LONGEST_LINE: u64 = 64 << 10;

/// How other hosts are reached.
pub enum Reach {
    /// These words, then the host, then a command for its shell.
    Shell(Vec<String>),
    Slurm,
}

impl Reach {
    pub fn choose(launch_agent: Option<&str>, in_allocation: bool) -> Result<Self> {
        if launch_agent.is_none() && in_allocation {
            return Ok(Self::Slurm);
        }
        let words = shlex::split(launch_agent.unwrap_or(SSH)).filter(|words| !words.is_empty());
        Ok(Self::Shell(words.context(
            "--launch-agent: expected a command, with its quotes closed",
        )?))
    }

    fn command(&self, host: &str) -> Result<process::Command> {
        let program = std::env::current_exe().context("cannot tell where rollcall is")?;
        // The same file if the host has it, else the one in its PATH. The login shell need not be a Bourne shell.
        let script = format!(
            r#"test -x "$0" && exec "$0" {0}; exec rollcall {0}"#,
            agent::FLAG
        );
        let start = [
            OsStr::new("sh"),
            "-c".as_ref(),
            script.as_ref(),
            program.as_ref(),
        ];
        let mut command;
        match self {
            Self::Shell(words) => {
                command = process::Command::new(&words[0]);
                let line = shlex::bytes::try_join(start.map(OsStr::as_bytes))?;
                command
                    .args(&words[1..])
                    .arg(host)
                    .arg(OsString::from_vec(line));
            }
            Self::Slurm => {
                command = process::Command::new("srun");
                command
                    .args(SRUN.split_whitespace())
                    .arg(format!("--nodelist={host}"))
                    .args(start);
                // These would have srun rewrite or redirect what the agent says.
                for name in [
                    "SLURM_LABELIO",
                    "SLURM_STDOUTMODE",
                    "SLURM_STDERRMODE",
                    "SLURM_HOSTFILE",
                    "SLURM_DISTRIBUTION",
                ] {
                    command.env_remove(name);
                }
            }
        }
        Ok(command)
    }
}

/// A handle on a crew that runs elsewhere.
pub struct Remote {
    commands: Sender<Command>,
    process: Pid,
    greeted: Arc<AtomicBool>,
}

impl Remote {
    /// Whatever happens to the agent, the last report is `Done`.
    pub fn start(
        reach: &Reach,
        host: &str,
        mut order: Order,
        report: impl Fn(Report) + Send + 'static,
    ) -> Result<Self> {
        if let Reach::Shell(_) = reach {
            order.inherited = std::env::vars_os()
                .filter(|(name, _)| !LOCAL_VARIABLES.iter().any(|local| name == local))
                .collect();
        }
        let mut command = reach.command(host)?;
        // In a group of its own it does not hear the terminal's signals, which we forward ourselves.
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        // SAFETY: setting the signal mask is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        let name = command.get_program().to_string_lossy().into_owned();
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {name}"))?;
        let process = Pid::from_raw(child.id() as i32);
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        let (commands, queued) = mpsc::channel();
        let (complaint, complaints) = mpsc::channel();
        let greeted = Arc::new(AtomicBool::new(false));
        let (remote, has_greeted) = (
            Self {
                commands,
                process,
                greeted: greeted.clone(),
            },
            greeted.clone(),
        );
        background(move || _ = instruct(&stdin, order, &queued))?;
        background(move || overhear(stderr, &has_greeted, &complaint))?;
        background(move || {
            let outcome = listen(stdout, &greeted, &complaints, &report);
            if let Err(error) = outcome {
                // Its reason may still be on the way. A process that it left behind may hold the pipe for ever.
                let said: Vec<_> =
                    std::iter::from_fn(|| complaints.recv_timeout(Duration::from_millis(500)).ok())
                        .take(100)
                        .collect();
                let _ = killpg(process, Signal::SIGKILL);
                let status = child
                    .wait()
                    .map_or_else(|error| error.to_string(), |status| status.to_string());
                let message = match (
                    error.downcast_ref::<std::io::Error>(),
                    greeted.load(Ordering::SeqCst),
                ) {
                    (None, _) => format!("{error:#}"),
                    (_, true) => format!("lost the agent ({name}: {status})"),
                    (_, false) if said.is_empty() => {
                        format!("cannot start rollcall there ({name}: {status})")
                    }
                    (_, false) => format!(
                        "cannot start rollcall there: {}",
                        one_line(&said.join("\n"))
                    ),
                };
                report(Report::Trouble { status: 1, message });
            }
            let _ = child.wait();
            report(Report::Done);
        })?;
        Ok(remote)
    }

    pub fn command(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// Whether the agent is running. Until then, nothing there needs to be cleaned up.
    pub fn has_greeted(&self) -> bool {
        self.greeted.load(Ordering::SeqCst)
    }

    /// Cuts the connection. An agent that is still alive then ends its ranks.
    pub fn abandon(&self) {
        let _ = killpg(self.process, Signal::SIGKILL);
    }
}

fn instruct(stdin: &ChildStdin, order: Order, commands: &Receiver<Command>) -> std::io::Result<()> {
    agent::send(stdin.as_fd(), &order, &[])?;
    drop(order);
    commands
        .iter()
        .try_for_each(|command| agent::send(stdin.as_fd(), &command, &[]))
}

fn next_line(reader: &mut impl BufRead) -> Option<String> {
    let mut line = Vec::new();
    reader
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)
        .ok()
        .filter(|length| *length > 0)?;
    Some(String::from_utf8_lossy(&line).trim_end().into())
}

fn pass_on(line: &str) {
    // srun says this of our --cpu-bind=none, at sites that bind nothing anyway.
    if !line.ends_with("lacks support for cpu binding") {
        let _ = console::write(Stream::Error, &[line.as_bytes(), b"\n"]);
    }
}

/// Until the agent has greeted, what ssh says is kept as the reason why it may never.
fn overhear(stderr: ChildStderr, greeted: &AtomicBool, complaints: &Sender<String>) {
    let mut stderr = BufReader::new(stderr);
    while let Some(line) = next_line(&mut stderr) {
        if greeted.load(Ordering::SeqCst) {
            pass_on(&line)
        } else {
            _ = complaints.send(line)
        }
    }
}

/// Returns once the agent is done.
fn listen(
    stdout: ChildStdout,
    greeted: &AtomicBool,
    complaints: &Receiver<String>,
    report: &dyn Fn(Report),
) -> Result<()> {
    let mut stdout = BufReader::new(stdout);
    loop {
        let Some(line) = next_line(&mut stdout) else {
            bail!(std::io::Error::from(std::io::ErrorKind::UnexpectedEof))
        };
        let Some((_, version)) = line.split_once(agent::GREETING) else {
            pass_on(&line);
            continue;
        };
        ensure!(
            version == agent::VERSION,
            "it has rollcall {}, and this is {}",
            one_line(version),
            agent::VERSION
        );
        break;
    }
    greeted.store(true, Ordering::SeqCst);
    complaints.try_iter().for_each(|line| pass_on(&line));
    loop {
        match agent::receive(&mut stdout)? {
            Word::Report(Report::Done) => return Ok(()),
            Word::Report(other) => report(other),
            Word::Text { stream, length } => {
                if let Err(error) =
                    console::write(stream, &[&agent::receive_bytes(&mut stdout, length)?])
                {
                    let (status, message) = console::explain(&error);
                    report(Report::Trouble { status, message });
                }
            }
        }
    }
}
