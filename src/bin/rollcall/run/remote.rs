//! Starting an agent on another host, and passing on what it says.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use rollcall::Exit;
use rollcall::launch::agent::{self, AgentMessage, NodeCommand, NodeReport, NodeSpec, Variables};
use rollcall::launch::slurm::FurtherStep;
use rollcall::support::one_line;

use crate::children;
use crate::console::{self, Stream};
use crate::node::is_slurm_variable;
use crate::threads::background_io;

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

/// How other hosts are reached.
pub enum LaunchAgent {
    /// These words, then the host, then a command for its shell.
    Shell(Vec<String>),
    Srun,
}

impl LaunchAgent {
    pub fn choose(command: Option<&str>, in_allocation: bool) -> Result<Self> {
        if command.is_none() && in_allocation {
            return Ok(Self::Srun);
        }
        let words = shlex::split(command.unwrap_or(SSH))
            .filter(|words| !words.is_empty())
            .context("--launch-agent: expected a command, with its quotes closed")?;
        Ok(Self::Shell(words))
    }

    /// Those of our variables that the ranks on another host need, and that would not arrive by themselves.
    pub fn variables_to_send(&self) -> Variables {
        let is_needed = |name: &OsStr| match self {
            Self::Shell(_) => !LOCAL_VARIABLES.iter().any(|local| name == *local),
            Self::Srun => is_slurm_variable(name),
        };
        std::env::vars_os()
            .filter(|(name, _)| is_needed(name))
            .collect()
    }

    fn command(&self, host: &str) -> Result<Command> {
        let program = std::env::current_exe().context("cannot find where rollcall is")?;
        // The same file if the host has it, else the one in its PATH. The login shell need not be a Bourne shell.
        let flag = crate::agent::FLAG;
        let script = format!(r#"test -x "$0" && exec "$0" {flag}; exec rollcall {flag}"#);
        let start = [
            OsStr::new("sh"),
            "-c".as_ref(),
            script.as_ref(),
            program.as_ref(),
        ];
        match self {
            Self::Shell(words) => {
                let line = shlex::bytes::try_join(start.map(OsStr::as_bytes))?;
                let mut shell = Command::new(&words[0]);
                shell
                    .args(&words[1..])
                    .arg(host)
                    .arg(OsString::from_vec(line));
                Ok(shell)
            }
            Self::Srun => {
                let mut srun = Command::new("srun");
                srun.args(SRUN.split_whitespace())
                    .arg(format!("--nodelist={host}"))
                    .args(start);
                FurtherStep::Agent.remove_variables(&mut srun);
                Ok(srun)
            }
        }
    }
}

/// A handle on a node that an agent runs.
pub struct RemoteNode {
    commands: Sender<NodeCommand>,
    /// Of ssh or srun, which leads a process group.
    pid: Pid,
}

impl RemoteNode {
    /// Whatever happens to the agent, the last report is `Done`.
    pub fn start(
        launch_agent: &LaunchAgent,
        host: &str,
        spec: &NodeSpec,
        report: impl Fn(NodeReport) + Send + 'static,
    ) -> Result<Self> {
        let spec = agent::encode(spec)?;
        let mut command = launch_agent.command(host)?;
        // In a group of its own it does not get the terminal's signals, which we forward ourselves.
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        // SAFETY: setting the signal mask is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        let program = command.get_program().to_string_lossy().into_owned();
        let (exit_sender, exit) = mpsc::channel();
        let create = || {
            let child = command.spawn()?;
            io::Result::Ok((Pid::from_raw(child.id() as i32), child))
        };
        let on_exit = move |exit| {
            let _ = exit_sender.send(exit);
        };
        let (pid, child) =
            children::start(create, on_exit).with_context(|| format!("cannot run {program}"))?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin, child.stdout, child.stderr)
        else {
            unreachable!("all three are piped")
        };

        let (commands, queued) = mpsc::channel();
        background_io(move || {
            // The reader notices an agent that is gone.
            let _ = write_commands(&stdin, spec, &queued);
        })?;
        let (early_sender, early_errors) = mpsc::channel();
        let has_greeted = Arc::new(AtomicBool::new(false));
        let process = AgentProcess {
            program,
            pid,
            exit,
            has_greeted: has_greeted.clone(),
            early_errors,
        };
        background_io(move || read_errors(stderr, &has_greeted, &early_sender))?;
        background_io(move || process.follow(stdout, &report))?;
        Ok(Self { commands, pid })
    }

    pub fn command(&self, command: NodeCommand) {
        let _ = self.commands.send(command);
    }

    /// Cuts the connection. An agent that is still alive then ends its ranks.
    pub fn disconnect(&self) {
        let _ = killpg(self.pid, Signal::SIGKILL);
    }
}

fn write_commands(
    stdin: &ChildStdin,
    spec: Vec<u8>,
    commands: &Receiver<NodeCommand>,
) -> io::Result<()> {
    console::write_all(stdin.as_fd(), &[&spec])?;
    drop(spec);
    for command in commands {
        console::write_all(stdin.as_fd(), &[&agent::encode(&command)?])?;
    }
    Ok(())
}

/// Until the agent has greeted, what ssh says is kept as the reason why it may never.
fn read_errors(stderr: ChildStderr, has_greeted: &AtomicBool, early_errors: &Sender<String>) {
    let mut stderr = BufReader::new(stderr);
    while let Some(line) = agent::read_line(&mut stderr) {
        if has_greeted.load(Ordering::SeqCst) {
            print_line(&line);
        } else {
            let _ = early_errors.send(line);
        }
    }
}

/// Prints what ssh, srun or a login shell said.
fn print_line(line: &str) {
    // srun says this of our --cpu-bind=none, at sites that bind nothing anyway.
    if !line.ends_with("lacks support for cpu binding") {
        let _ = console::write(Stream::Error, &[line.as_bytes(), b"\n"]);
    }
}

/// The process of ssh or srun through which an agent runs.
struct AgentProcess {
    program: String,
    pid: Pid,
    exit: Receiver<Exit>,
    has_greeted: Arc<AtomicBool>,
    early_errors: Receiver<String>,
}

impl AgentProcess {
    fn follow(self, stdout: ChildStdout, report: &dyn Fn(NodeReport)) {
        match self.read_messages(stdout, report) {
            Ok(()) => {
                let _ = self.exit.recv();
            }
            Err(error) => {
                let message = self.kill_and_explain(&error);
                report(NodeReport::Error { status: 1, message });
            }
        }
        report(NodeReport::Done);
    }

    /// Returns once the agent is done.
    fn read_messages(&self, stdout: ChildStdout, report: &dyn Fn(NodeReport)) -> io::Result<()> {
        let mut stdout = BufReader::new(stdout);
        agent::read_greeting(&mut stdout, print_line)?;
        self.has_greeted.store(true, Ordering::SeqCst);
        report(NodeReport::Connected);
        for line in self.early_errors.try_iter() {
            print_line(&line);
        }
        loop {
            let mut output = Vec::new();
            match agent::read_message(&mut stdout, &mut output)? {
                AgentMessage::Report(NodeReport::Done) => return Ok(()),
                AgentMessage::Report(other) => report(other),
                AgentMessage::Output { stream, .. } => {
                    if let Err(error) = console::write(stream, &[&output]) {
                        let (status, message) = console::explain(&error);
                        report(NodeReport::Error { status, message });
                    }
                }
            }
        }
    }

    fn kill_and_explain(&self, error: &io::Error) -> String {
        const MOST_LINES: usize = 100;
        // The reason may still be on its way. A process that ssh left behind may hold the pipe for ever.
        let next_line = || {
            self.early_errors
                .recv_timeout(Duration::from_millis(500))
                .ok()
        };
        let lines: Vec<_> = std::iter::from_fn(next_line).take(MOST_LINES).collect();
        let _ = killpg(self.pid, Signal::SIGKILL);
        let program = &self.program;
        let ending = match self.exit.recv() {
            Ok(Exit::Code(code)) => format!("{program} exited with status {code}"),
            Ok(Exit::Signal(signal)) => format!("{program} was killed by signal {signal}"),
            _ => format!("{program} is gone"),
        };
        if error.kind() == ErrorKind::InvalidData {
            error.to_string()
        } else if self.has_greeted.load(Ordering::SeqCst) {
            format!("lost the agent ({ending})")
        } else if lines.is_empty() {
            format!("cannot start rollcall there ({ending})")
        } else {
            format!(
                "cannot start rollcall there: {}",
                one_line(&lines.join("\n"))
            )
        }
    }
}
