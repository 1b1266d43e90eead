//! The srun that starts a spawn's ranks, and the script that they run.
//!
//! srun alone gives all ranks one directory and one environment, and takes an argument `:` for the
//! start of another component. So each task is a shell, which turns itself into its rank's program.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::SigSet;
use rollcall::launch::environment::spawn_variables;
use rollcall::launch::slurm::FurtherStep;
use rollcall::launch::slurm::command::SrunCommand;
use rollcall::support::invalid;
use rollcall::support::limits;
use rollcall::{Layout, Program, Result};

/// The number of the socket that the new srun inherits.
pub const SOCKET_VARIABLE: &str = "ROLLCALL_SLURM_PARENT";
/// The ranks' commands and variables travel in the environment, where other users cannot read them.
pub const SCRIPT_VARIABLE: &str = "ROLLCALL_SLURM_SCRIPT";
/// Stands for `--export`, whose values should not be on a command line either.
const EXPORT_VARIABLE: &str = "SRUN_EXPORT_ENV";
/// srun must not see it, but programs choose their number of threads by it.
const CPUS_VARIABLE: &str = "SLURM_CPUS_PER_TASK";
const CONF_VARIABLE: &str = "SLURM_CONF";
/// Linux allows no longer argument or variable.
const MAX_WORD: usize = (128 << 10) - 64;
/// There is no `--mpi`: srun has put the name that we were loaded under in `SLURM_MPI_TYPE`.
const OPTIONS: [&str; 8] = [
    "--distribution=arbitrary",
    "--overlap",
    "--whole",
    "--cpu-bind=none",
    "--immediate=5",
    "--quiet",
    "--input=none",
    "--job-name=spawned",
];

/// The srun that we run in.
pub fn srun_path() -> PathBuf {
    match std::env::current_exe() {
        // The file may have been replaced by an upgrade.
        Ok(path) if path.exists() => path,
        _ => "srun".into(),
    }
}

/// One of Slurm's commands, which finds the configuration as our srun did.
pub fn slurm_command(path: PathBuf) -> Command {
    let mut command = Command::new(path);
    // On a configless cluster, srun has printed a null pointer into this variable.
    if std::env::var_os(CONF_VARIABLE).is_some_and(|value| value == "(null)") {
        command.env_remove(CONF_VARIABLE);
    }
    command
}

/// An srun that runs `programs` where `layout` says, with the `--export` and `--chdir` of the job's
/// `first` srun. It inherits `socket`.
pub fn srun(
    job_options: &[String],
    first: &SrunCommand,
    programs: &[Program],
    layout: &Layout,
    socket: UnixStream,
) -> Result<Command> {
    let script = script(programs)?;
    limits::check(
        "bytes of arguments and variables in a spawn",
        script.len(),
        MAX_WORD,
    )?;
    let host_of = |rank| layout.hosts().get(layout.node_of(rank)?);
    let hosts: Vec<_> = (0..layout.size()).filter_map(host_of).collect();
    let hosts = hosts.join(",");
    limits::check(
        "bytes in the host names of a spawn's ranks",
        hosts.len(),
        MAX_WORD,
    )?;

    let mut command = slurm_command(srun_path());
    FurtherStep::Spawn.remove_variables(&mut command);
    if let Some(export) = &first.export {
        command.env(EXPORT_VARIABLE, export);
    }
    if first.directory.is_absolute() {
        command.arg("--chdir").arg(&first.directory);
    }
    command
        .args(job_options)
        .args(OPTIONS)
        .arg(format!("--ntasks={}", layout.size()))
        .arg(format!("--nodelist={hosts}"))
        .args(["/bin/sh", "-c", &format!("eval \"${SCRIPT_VARIABLE}\"")])
        // The shell starts its error messages with this word.
        .arg("rollcall")
        .env(SCRIPT_VARIABLE, script)
        .env(SOCKET_VARIABLE, socket.as_raw_fd().to_string())
        .stdin(Stdio::null());
    let inherit_socket = move || {
        fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(inherit_socket) };
    Ok(command)
}

fn script(programs: &[Program]) -> Result<OsString> {
    let mut script = Script::default();
    script.push(&format!(
        "unset {SCRIPT_VARIABLE} {SOCKET_VARIABLE} {EXPORT_VARIABLE}\n"
    ));
    if let Some(cpus) = std::env::var_os(CPUS_VARIABLE) {
        script.export(CPUS_VARIABLE, &cpus);
    }
    let mut end = 0;
    for program in programs {
        end += u64::from(program.ranks);
        script.push(&format!("if [ \"$PMIX_RANK\" -lt {end} ]; then\n"));
        script.start_program(program)?;
        script.push("fi\n");
    }
    Ok(OsString::from_vec(script.0))
}

#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    fn push(&mut self, text: &str) {
        self.0.extend(text.bytes());
    }

    /// Adds a command with quoted words. The script exits if it fails.
    fn command(&mut self, command: &str, words: &[impl AsRef<OsStr>]) {
        self.push(command);
        for word in words {
            self.push(" '");
            for byte in word.as_ref().as_bytes() {
                match byte {
                    b'\'' => self.push(r"'\''"),
                    _ => self.0.push(*byte),
                }
            }
            self.push("'");
        }
        self.push(" || exit\n");
    }

    fn export(&mut self, name: &str, value: &OsStr) {
        let mut assignment = OsString::from(format!("{name}="));
        assignment.push(value);
        self.command("export", &[assignment]);
    }

    fn start_program(&mut self, program: &Program) -> Result<()> {
        let Some(executable) = program.command.first() else {
            return Err(invalid("a spawn names no program"));
        };
        if let Some(directory) = &program.directory {
            self.command("CDPATH= cd --", &[directory]);
        }
        // MPICH passes the parent's whole environment on, with the variables that describe the parent.
        // So Slurm's variables are dropped, and none replaces one that the node has set for this rank.
        for (name, value) in spawn_variables(program, |name| std::env::var_os(name)) {
            let Some(name) = name.to_str().filter(|name| is_shell_name(name)) else {
                continue;
            };
            if name.starts_with("SLURM") {
                continue;
            }
            if rollcall::is_stale_variable(name.as_bytes()) {
                self.push(&format!("[ \"${{{name}+set}}\" ] || "));
            }
            self.export(name, &value);
        }
        // As srun does, find a program in the working directory too.
        if !executable.as_bytes().contains(&b'/') {
            self.push("PATH=$PATH:.\n");
        }
        self.command("exec", &program.command);
        Ok(())
    }
}

fn is_shell_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(words: &[&str], variables: &[(&str, &str)]) -> Program {
        Program {
            command: words.iter().map(OsString::from).collect(),
            environment: variables
                .iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            ranks: 2,
            ..Program::default()
        }
    }

    fn output(programs: &[Program], rank: &str) -> String {
        let mut shell = Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(script(programs).unwrap())
            .env("PMIX_RANK", rank);
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    }

    #[test]
    fn each_rank_gets_its_programs_words_unchanged() {
        let hostile = "a'b \"$(exit 9)\" `x` \\ *\n: %t";
        let variables = [("TEXT", hostile), ("$(exit 9)", "")];
        let mut programs = [
            program(&["printf", "%s|", hostile, ""], &variables),
            program(&["sh", "-c", "printf %s \"$PWD$TEXT\""], &variables),
        ];
        programs[1].directory = Some("/dev".into());
        assert_eq!(output(&programs, "1"), format!("{hostile}||"));
        assert_eq!(output(&programs, "2"), format!("/dev{hostile}"));
    }

    #[test]
    fn a_requested_variable_arrives_unless_the_node_has_set_it() {
        let variables = [("PMIX_RANK", "9"), ("PMIX_OWN", "x"), ("PATH", "/bin")];
        let mut program = program(&["sh", "-c", "echo $PMIX_RANK $PMIX_OWN $PATH"], &variables);
        program.prefix = Some("/opt/mpi".into());
        assert_eq!(output(&[program], "1"), "1 x /opt/mpi/bin:/bin:.\n");
    }
}
