//! A spawn is a further srun in the same allocation, whose nodes join our hub.
//!
//! The new srun inherits a socket. Our plugin in it sends the step's layout, gets the contact back,
//! and kills its step if the socket closes.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::SigSet;
use rollcall::error::invalid;
use rollcall::process::spawn_thread;
use rollcall::{ErrorKind, Hub, Layout, Program, Result, Spawn};

use super::room::{Room, job_options};
use crate::host::{Component, Host, failed};

const SOCKET: &str = "ROLLCALL_SLURM_PARENT";
/// The ranks' commands and variables travel in the environment, where other users cannot read them.
const SCRIPT: &str = "ROLLCALL_SLURM_SCRIPT";
/// Linux allows no longer argument or variable.
const LONGEST_WORD: usize = (128 << 10) - 64;
/// Beginnings of the variables that srun would take as options, though they describe the first step.
const FIRST_STEP_ONLY: [&str; 16] = [
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_HET_SIZE",
    "SLURM_HOSTFILE",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_MEM_BIND",
    "SLURM_NNODES",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_PACK_SIZE",
    "SLURM_PTY",
    "SLURM_SRUN_MULTI",
    "SLURM_STEP",
];

/// Starts and follows the spawned steps of a job.
#[derive(Clone)]
pub struct Spawner(Arc<Shared>);

struct Shared {
    hub: Arc<Hub>,
    job: u32,
    first_step: Layout,
    /// Looked up at the first spawn, so that other jobs do not pay for it.
    allocation: OnceLock<Allocation>,
    steps: Mutex<Steps>,
}

struct Allocation {
    options: Vec<String>,
    room: Mutex<Room>,
}

#[derive(Default)]
struct Steps {
    running: usize,
    sockets: Vec<Weak<UnixStream>>,
    killed: bool,
    failure: Option<i32>,
}

impl Spawner {
    /// For a job whose first step has this layout.
    pub fn new(hub: Arc<Hub>, job: u32, first_step: Layout) -> Self {
        Self(Arc::new(Shared {
            hub,
            job,
            first_step,
            allocation: OnceLock::new(),
            steps: Mutex::default(),
        }))
    }

    fn steps(&self) -> MutexGuard<'_, Steps> {
        self.0.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether any spawned step has yet to end. The hub is woken when one does.
    pub fn is_busy(&self) -> bool {
        self.steps().running > 0
    }

    /// The status of the first spawned step that failed.
    pub fn failure(&self) -> Option<i32> {
        self.steps().failure
    }

    /// Has every spawned step killed.
    pub fn kill(&self) {
        let mut steps = self.steps();
        steps.killed = true;
        steps
            .sockets
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Write)));
    }

    /// Answers the hub's request, from a thread that lasts as long as the new step.
    pub fn spawn(&self, id: u64, request: Spawn) {
        self.steps().running += 1;
        let spawner = self.clone();
        let work = move || spawner.conclude(id, spawner.run(id, &request.programs));
        if let Err(error) = spawn_thread("rollcall-spawn", work) {
            self.conclude(id, Err(error));
        }
    }

    fn conclude(&self, id: u64, outcome: Result<i32>) {
        let status = outcome
            .inspect_err(|error| self.0.hub.spawn_failed(id, &error.message))
            .unwrap_or(0);
        let mut steps = self.steps();
        steps.running -= 1;
        steps.failure = steps.failure.or((status != 0).then_some(status));
        steps.sockets.retain(|socket| socket.strong_count() > 0);
        drop(steps);
        self.0.hub.wake();
    }

    fn allocation(&self) -> Result<&Allocation> {
        if let Some(allocation) = self.0.allocation.get() {
            return Ok(allocation);
        }
        let mut scontrol = Command::new(srun_path().with_file_name("scontrol"));
        scontrol
            .args(["--details", "show", "job", &self.0.job.to_string()])
            .stderr(Stdio::inherit());
        let details = scontrol
            .output()
            .map_err(failed("cannot run scontrol"))?
            .stdout;
        let details = String::from_utf8_lossy(&details);
        let room = Mutex::new(Room::new(&details, &self.0.first_step)?);
        Ok(self.0.allocation.get_or_init(|| Allocation {
            options: job_options(&details, self.0.job),
            room,
        }))
    }

    /// Gives the step's exit status. An error means that the hub has had no answer.
    fn run(&self, id: u64, programs: &[Program]) -> Result<i32> {
        let Allocation { options, room } = self.allocation()?;
        let room = || room.lock().unwrap_or_else(PoisonError::into_inner);
        let placement = room().take(programs)?;
        let status = self.run_placed(id, options, programs, &placement);
        room().give_back(&placement);
        status
    }

    fn run_placed(
        &self,
        id: u64,
        options: &[String],
        programs: &[Program],
        placement: &[String],
    ) -> Result<i32> {
        let (ours, theirs) = UnixStream::pair().map_err(failed("cannot open a socket"))?;
        let mut srun = srun(options, programs, placement, theirs)?
            .spawn()
            .map_err(failed("cannot run srun"))?;
        let ours = Arc::new(ours);
        let admit = || {
            let line = read_line(&ours)
                .ok_or_else(|| ErrorKind::System.because("Slurm did not start the step"))?;
            let layout: Layout =
                serde_json::from_str(&line).map_err(failed("the new srun sent no layout"))?;
            layout.check()?;
            let sizes: Vec<_> = programs.iter().map(|program| program.ranks).collect();
            let mut steps = self.steps();
            if steps.killed {
                return Err(ErrorKind::Ended.because("the job has ended"));
            }
            steps.sockets.push(Arc::downgrade(&ours));
            drop(steps);
            self.0.hub.spawned(id, layout.with_programs(&sizes)?)
        };
        let admitted = admit();
        let _ = match &admitted {
            Ok(contact) => writeln!(&*ours, "{contact}"),
            Err(_) => ours.shutdown(Shutdown::Write),
        };
        let status = srun.wait().map_or(1, |status| {
            status.code().unwrap_or(128 + status.signal().unwrap_or(0))
        });
        admitted.map(|_| status)
    }
}

fn srun_path() -> std::path::PathBuf {
    // The file that we run from may have been replaced by an upgrade.
    std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or_else(|| "srun".into())
}

fn srun(
    options: &[String],
    programs: &[Program],
    placement: &[String],
    socket: UnixStream,
) -> Result<Command> {
    let (script, hosts) = (script(programs)?, placement.join(","));
    rollcall::limits::check(
        "bytes of arguments and variables in a spawn",
        script.len(),
        LONGEST_WORD,
    )?;
    rollcall::limits::check(
        "bytes in the host names of a spawn's ranks",
        hosts.len(),
        LONGEST_WORD,
    )?;
    let mut command = Command::new(srun_path());
    for (name, _) in std::env::vars_os() {
        if FIRST_STEP_ONLY
            .iter()
            .any(|start| name.as_bytes().starts_with(start.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    // No --mpi: srun has put the name that we were loaded under in SLURM_MPI_TYPE.
    command
        .args(options)
        .args([
            format!("--ntasks={}", placement.len()),
            format!("--nodelist={hosts}"),
        ])
        .args([
            "--distribution=arbitrary",
            "--overlap",
            "--whole",
            "--cpu-bind=none",
            "--immediate=5",
            "--quiet",
        ])
        .args([
            "--input=none",
            "--export=ALL",
            "--job-name=spawned",
            "/bin/sh",
            "-c",
            &format!("eval \"${SCRIPT}\""),
        ])
        .env(SCRIPT, script)
        .env(SOCKET, socket.as_raw_fd().to_string())
        .stdin(Stdio::null());
    let inherit = move || {
        fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(inherit) };
    Ok(command)
}

/// A shell script that turns each rank into its program. srun alone gives all ranks one directory and
/// one environment, and takes an argument `:` for the start of another component.
fn script(programs: &[Program]) -> Result<OsString> {
    fn line<'a>(script: &mut Vec<u8>, command: &str, words: impl IntoIterator<Item = &'a OsStr>) {
        script.extend(command.bytes());
        for word in words {
            let pieces: Vec<_> = word.as_bytes().split(|byte| *byte == b'\'').collect();
            script.extend([b" '", pieces.join(&br"'\''"[..]).as_slice(), b"'"].concat());
        }
        script.extend(b" || exit\n");
    }
    let is_name = |name: &[u8]| {
        name.first().is_some_and(|first| !first.is_ascii_digit())
            && name
                .iter()
                .all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
    };
    let mut script = format!("unset {SCRIPT} {SOCKET}\n").into_bytes();
    let mut end = 0;
    for program in programs {
        end += u64::from(program.ranks);
        script.extend(format!("if [ \"$PMI_RANK\" -lt {end} ]; then\n").bytes());
        if let Some(directory) = &program.directory {
            line(&mut script, "CDPATH= cd --", [directory.as_os_str()]);
        }
        // MPICH passes the parent's whole environment on, with the variables that name the parent.
        let is_own = |name: &[u8]| rollcall::is_stale_variable(name) || name.starts_with(b"SLURM");
        for (name, value) in &program.environment {
            if is_name(name.as_bytes()) && !is_own(name.as_bytes()) {
                line(
                    &mut script,
                    "export",
                    [[name.as_os_str(), value].join(OsStr::new("=")).as_os_str()],
                );
            }
        }
        // As srun does, find a program in the working directory too.
        let executable = program
            .command
            .first()
            .ok_or_else(|| invalid("a spawn names no program"))?;
        if !executable.as_bytes().contains(&b'/') {
            script.extend(b"PATH=$PATH:.\n");
        }
        line(
            &mut script,
            "exec",
            program.command.iter().map(OsString::as_os_str),
        );
        script.extend(b"fi\n");
    }
    Ok(OsString::from_vec(script))
}

fn read_line(socket: &UnixStream) -> Option<String> {
    BufReader::new(socket).lines().next()?.ok()
}

/// The srun that spawned this one.
pub struct Parent(UnixStream);

impl Parent {
    /// `None` in an srun that a user started.
    pub fn inherited() -> Option<Self> {
        let number = std::env::var(SOCKET)
            .ok()?
            .parse()
            .ok()
            .filter(|number| *number > 2)?;
        // SAFETY: the parent srun set the variable, and left this socket open for us alone.
        Some(Self(unsafe { UnixStream::from_raw_fd(number) }))
    }

    /// Has the parent's hub admit this step. Gives the contact for its nodes.
    pub fn join(self, host: &'static Host, step: &Component) -> Result<String> {
        let Self(socket) = self;
        let layout =
            serde_json::to_string(&step.layout).map_err(failed("cannot describe the step"))?;
        writeln!(&socket, "{layout}").map_err(failed("the srun that spawned this step is gone"))?;
        let contact = read_line(&socket)
            .ok_or_else(|| ErrorKind::Ended.because("the spawn was called off"))?;
        let id = step.id;
        spawn_thread("rollcall-parent", move || {
            read_line(&socket);
            host.kill(&id, true);
        })?;
        Ok(contact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_gets_its_programs_words_unchanged() {
        let hostile = "a'b \"$(exit 9)\" `x` \\ *\n: %t";
        let program = |words: &[&str], directory: &str| Program {
            command: words.iter().map(OsString::from).collect(),
            environment: [("TEXT", hostile), ("PMI_RANK", "9"), ("$(exit 9)", "")]
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            directory: Some(directory.into()),
            hosts: Vec::new(),
            ranks: 2,
            ..Program::default()
        };
        let programs = [
            program(&["printf", "%s|", hostile, ""], "/"),
            program(&["sh", "-c", "printf %s \"$PMI_RANK$PWD$TEXT\""], "/dev"),
        ];
        let output = |rank| {
            let mut shell = Command::new("/bin/sh");
            String::from_utf8(
                shell
                    .arg("-c")
                    .arg(script(&programs).unwrap())
                    .env("PMI_RANK", rank)
                    .output()
                    .unwrap()
                    .stdout,
            )
            .unwrap()
        };
        assert_eq!(output("1"), format!("{hostile}||"));
        assert_eq!(output("2"), format!("2/dev{hostile}"));
    }
}
