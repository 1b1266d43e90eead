//! Starting a rank's process.

use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, setpgid};

use super::executable::Executable;
use crate::children;
use crate::threads::background_io;

/// Ranks that are being started at once. Each start blocks its thread until the program has been loaded.
pub const STARTER_THREADS: usize = 16;

/// The user's soft and hard limits on open files, read just before we raise our own.
pub static USER_FILE_LIMITS: LazyLock<Option<(rlim_t, rlim_t)>> = LazyLock::new(|| {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok()?;
    Some((soft, hard))
});

/// Each rank costs us four descriptors. Ranks still get the limit that the user set.
///
/// Call it before any thread starts. Once there is one, the kernel takes milliseconds to grow the table of
/// descriptors, so we have it grown now.
pub fn raise_file_limit() {
    let limit = USER_FILE_LIMITS.map_or(1024, |(_, hard)| hard.min(4096));
    let highest = FcntlArg::F_DUPFD_CLOEXEC(limit as RawFd - 1);
    if let Ok(copy) = fcntl(std::io::stderr(), highest) {
        let _ = nix::unistd::close(copy);
    }
}

type Work = Box<dyn FnOnce() + Send>;

/// The threads that start ranks. They never end, because a rank is killed when the thread that started it does.
struct Starters {
    threads: usize,
    sender: Sender<Work>,
    queue: Arc<Mutex<Receiver<Work>>>,
}

static STARTERS: LazyLock<Mutex<Starters>> = LazyLock::new(|| {
    let (sender, queue) = mpsc::channel();
    Mutex::new(Starters {
        threads: 0,
        sender,
        queue: Arc::new(Mutex::new(queue)),
    })
});

/// Runs `work` on a thread that may call [`RankCommand::start`].
pub fn on_starter_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut starters = STARTERS.lock().unwrap_or_else(PoisonError::into_inner);
    if starters.threads < STARTER_THREADS {
        let queue = starters.queue.clone();
        let next = move || queue.lock().ok()?.recv().ok();
        let started = background_io(move || {
            while let Some(work) = next() {
                work();
            }
        });
        match started {
            Ok(()) => starters.threads += 1,
            Err(error) if starters.threads == 0 => return Err(error),
            Err(_) => {}
        }
    }
    let _ = starters.sender.send(Box::new(work));
    Ok(())
}

/// A process that is about to start.
pub struct RankCommand {
    pub executable: Arc<Executable>,
    pub environment: Vec<CString>,
    pub stdin: Arc<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// What `PMI_FD` names, or -1.
    pub pmi: RawFd,
    pub cpus: Option<CpuSet>,
}

impl RankCommand {
    /// Starts it, leading a process group of its own. It dies with the calling thread.
    ///
    /// This is posix_spawn's method, which copies no memory, with the steps that posix_spawn lacks.
    pub fn start(self) -> nix::Result<Pid> {
        let arguments = pointers(&self.executable.arguments);
        let environment = pointers(&self.environment);
        let file_limits = *USER_FILE_LIMITS;
        // For a script with no #! line, execvpe copies the argument pointers to the stack.
        let mut stack = vec![0; (64 << 10) + size_of_val(&arguments[..])];
        let mut failure = None;
        let child = Box::new(|| {
            failure = self.exec(&arguments, &environment, file_limits).err();
            127
        });
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
        // SAFETY: this thread is suspended until the child has called exec or exited, so what the child borrows
        // stays alive and unshared. The child only makes system calls: it takes no lock and allocates nothing.
        let pid = unsafe { nix::sched::clone(child, &mut stack, flags, Some(libc::SIGCHLD)) }?;
        if let Some(error) = failure {
            children::reap(pid);
            return Err(error);
        }
        Ok(pid)
    }

    /// Runs in the child.
    fn exec(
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
        chdir(&*self.executable.directory)?;
        if let Some(cpus) = &self.cpus {
            sched_setaffinity(this, cpus)?;
        }
        if let Some((soft, hard)) = file_limits {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        self.keep_only_pmi_descriptor()?;
        // SAFETY: the child has its own signal actions, and the default one runs no code of ours.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        SigSet::empty().thread_set_mask()?;
        let path = self.executable.path.as_ptr();
        // SAFETY: both lists end in a null pointer, and point at strings that outlive the call.
        unsafe { libc::execvpe(path, arguments.as_ptr(), environment.as_ptr()) };
        Err(Errno::last())
    }

    /// UCX, and whoever started us, leave descriptors open across exec.
    fn keep_only_pmi_descriptor(&self) -> nix::Result<()> {
        const FIRST: RawFd = 3;
        // SAFETY: the child has its own descriptor table, and these calls only change flags in it.
        unsafe {
            let flags = libc::CLOSE_RANGE_CLOEXEC;
            if libc::syscall(libc::SYS_close_range, FIRST, u32::MAX, flags) != 0 {
                // Linux before 5.11.
                for number in FIRST..self.stderr.as_raw_fd() + 1024 {
                    libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
            if self.pmi >= 0 {
                Errno::result(libc::fcntl(self.pmi, libc::F_SETFD, 0))?;
            }
        }
        Ok(())
    }
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    let pointers = strings.iter().map(|string| string.as_ptr());
    pointers.chain([std::ptr::null()]).collect()
}
