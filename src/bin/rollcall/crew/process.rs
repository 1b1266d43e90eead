//! Starting a rank's process, and making sure that it does not outlive us.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, LazyLock};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, pipe2, setpgid};
use rollcall::{Exit, RankEnvironment};

use super::program::Program;

/// The user's soft and hard limits on open files, read just before we raise our own.
static USER_FILE_LIMITS: LazyLock<Option<(rlim_t, rlim_t)>> = LazyLock::new(|| {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
        .ok()
        .map(|()| (soft, hard))
});

/// Each rank costs us several descriptors. Ranks still get the limit that the user set.
///
/// Call it before any thread starts. Once there is one, the kernel takes milliseconds to grow the table of
/// descriptors, so we have it grown now.
pub fn make_room_for_ranks() {
    let limit = USER_FILE_LIMITS.map_or(1024, |(_, hard)| hard.min(4096));
    if let Ok(copy) = fcntl(
        std::io::stderr(),
        FcntlArg::F_DUPFD_CLOEXEC(limit as RawFd - 1),
    ) {
        let _ = nix::unistd::close(copy);
    }
}

/// A process that is about to start.
pub struct Image {
    pub program: Arc<Program>,
    pub own: RankEnvironment,
    pub stdin: Arc<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub cpus: Option<CpuSet>,
}

impl Image {
    /// Starts it, leading a process group of its own. It dies with the calling thread.
    ///
    /// This is posix_spawn's method, which copies no memory, with the steps that posix_spawn lacks.
    pub fn start(self) -> nix::Result<Pid> {
        let arguments = pointers(self.program.arguments.iter().map(CString::as_c_str));
        let environment = self.program.environment(&self.own);
        let environment = pointers(environment.iter().map(AsRef::as_ref));
        let file_limits = *USER_FILE_LIMITS;
        // For a script with no #! line, execvpe copies the argument pointers to the stack.
        let mut stack = vec![0; (64 << 10) + size_of_val(&arguments[..])];
        let mut failure = None;
        let child = Box::new(|| {
            failure = self
                .become_rank(&arguments, &environment, file_limits)
                .err();
            127
        });
        // SAFETY: this thread is suspended until the child has called exec or exited, so what the child borrows
        // stays alive and unshared. The child only makes system calls: it takes no lock and allocates nothing.
        let pid = unsafe {
            nix::sched::clone(
                child,
                &mut stack,
                CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK,
                Some(libc::SIGCHLD),
            )
        }?;
        failure.map_or(Ok(pid), |error| {
            wait(pid);
            Err(error)
        })
    }

    fn become_rank(
        &self,
        arguments: &[*const c_char],
        environment: &[*const c_char],
        file_limits: Option<(rlim_t, rlim_t)>,
    ) -> nix::Result<Infallible> {
        let this = Pid::from_raw(0);
        setpgid(this, this)?;
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        dup2_stdin(&*self.stdin)?;
        dup2_stdout(&self.stdout)?;
        dup2_stderr(&self.stderr)?;
        chdir(&*self.program.directory)?;
        self.cpus
            .map_or(Ok(()), |cpus| sched_setaffinity(this, &cpus))?;
        file_limits.map_or(Ok(()), |(soft, hard)| {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)
        })?;
        // SAFETY: the child has its own descriptor table and signal actions. Both lists end in a null pointer, and
        // point at strings that outlive the call.
        unsafe {
            // UCX, and whoever started us, leave descriptors open across exec. Linux before 5.11 needs the loop.
            if libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            ) != 0
            {
                (3..self.stderr.as_raw_fd() + 1024)
                    .for_each(|number| _ = libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC));
            }
            Errno::result(libc::fcntl(self.own.descriptor, libc::F_SETFD, 0))?;
            signal(Signal::SIGPIPE, SigHandler::SigDfl)?;
            SigSet::empty().thread_set_mask()?;
            libc::execvpe(
                self.program.path.as_ptr(),
                arguments.as_ptr(),
                environment.as_ptr(),
            );
        }
        Err(Errno::last())
    }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CStr>) -> Vec<*const c_char> {
    strings
        .map(CStr::as_ptr)
        .chain([std::ptr::null()])
        .collect()
}

/// Waits for a child to end.
pub fn wait(pid: Pid) -> Exit {
    let mut status = 0;
    // SAFETY: `status` outlives the call. nix's wrapper would lose a death by a real-time signal.
    match Errno::result(unsafe { libc::waitpid(pid.as_raw(), &mut status, 0) }) {
        Ok(_) => Exit::from_wait_status(status).unwrap_or(Exit::Unknown),
        Err(Errno::EINTR) => wait(pid),
        Err(_) => Exit::Unknown,
    }
}

/// Kills a process group when dropped, and also when we are killed and can run no code.
///
/// It is a pipe of which we hold both ends. Each is told to raise SIGKILL in the group, in place of SIGIO,
/// when the other closes. That reaches the children of wrapper scripts, and costs no watchdog process.
pub struct Tether {
    _ends: [OwnedFd; 2],
}

impl Tether {
    pub fn new(group: Pid) -> nix::Result<Self> {
        /// Linux's number, which the libc crate leaves out.
        const F_SETSIG: i32 = 10;
        let ends: [OwnedFd; 2] = pipe2(OFlag::O_CLOEXEC)?.into();
        for end in &ends {
            for (command, value) in [
                (libc::F_SETOWN, -group.as_raw()),
                (F_SETSIG, libc::SIGKILL),
                (libc::F_SETFL, libc::O_ASYNC),
            ] {
                // SAFETY: the descriptor is ours, and each of these commands takes one integer.
                Errno::result(unsafe { libc::fcntl(end.as_raw_fd(), command, value) })?;
            }
        }
        Ok(Self { _ends: ends })
    }
}
