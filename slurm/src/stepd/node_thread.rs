//! The thread that serves the node, and kills its tasks when the job ends.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::Duration;

use rollcall::process::{catch_panic, spawn_thread};
use rollcall::{ErrorKind, Node, NodeEvent, Result};

use super::tasks::Tasks;
use crate::api::{self, Slurm, StepId};

/// How long the tasks stay stopped while slurmctld is asked to kill the step.
const KILL_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long slurmstepd waits for the thread to finish. The job can block it, for example with a log
/// that nobody reads, or a temporary directory on a file system that hangs.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

/// What to do when the job ends here, and srun does not know.
pub struct EndPolicy {
    pub slurm: &'static Slurm,
    pub step: StepId,
    /// Whether Slurm should kill the step on the other nodes too, whose ranks may be waiting for ours.
    pub kills_step: bool,
}

/// A handle on the running thread.
pub struct NodeThread {
    node: Arc<Node>,
    /// Dropping it asks the thread to finish.
    keep_running: Sender<()>,
    result: Receiver<Result<()>>,
}

impl NodeThread {
    pub fn start(node: Arc<Node>, tasks: Arc<Tasks>, policy: EndPolicy) -> Result<Self> {
        let (keep_running, running) = channel();
        let (result_sender, result) = channel();
        let served = node.clone();
        spawn_thread("rollcall-node", move || {
            if let Err(error) = catch_panic(|| serve(&served, &tasks, &policy, &running)) {
                api::log_error(&error.message);
                tasks.kill();
            }
            // Nothing is ever sent, so this returns when the handle is dropped.
            let _ = running.recv();
            result_sender.send(served.finish())
        })?;
        Ok(Self {
            node,
            keep_running,
            result,
        })
    }

    /// Has the node leave the job and remove its files.
    pub fn finish(self) -> Result<()> {
        drop(self.keep_running);
        self.node.wake();
        match self.result.recv_timeout(FINISH_TIMEOUT) {
            Ok(result) => result,
            Err(_) => Err(ErrorKind::Timeout.because("gave up waiting for the step's clean-up")),
        }
    }
}

/// Handles the node's events until it is asked to finish.
fn serve(node: &Node, tasks: &Tasks, policy: &EndPolicy, running: &Receiver<()>) -> Result<()> {
    loop {
        let is_finishing = running.try_recv() == Err(TryRecvError::Disconnected);
        match node.next_event(is_finishing.then_some(Duration::ZERO))? {
            Some(NodeEvent::End {
                message, hub_knows, ..
            }) => handle_end(tasks, policy, &message, hub_knows),
            None if is_finishing => return Ok(()),
            Some(NodeEvent::Finished) | None => {}
        }
    }
}

fn handle_end(tasks: &Tasks, policy: &EndPolicy, message: &str, hub_knows: bool) {
    if hub_knows {
        return tasks.kill();
    }
    // It is no failure that srun leaves first, once it has seen all tasks exit.
    if !tasks.any_running() {
        return;
    }
    api::log_error(message);
    // Stopped tasks keep slurmstepd from exiting before the request has gone out.
    let stopped = tasks.stop();
    if policy.kills_step {
        request_kill(policy.slurm, policy.step);
    }
    stopped.kill();
}

/// Asks slurmctld to kill the step. It may be as unreachable as srun, so we wait only briefly.
fn request_kill(slurm: &'static Slurm, step: StepId) {
    let (sender, done) = channel();
    let thread = spawn_thread("rollcall-kill", move || {
        slurm.kill(&step, true);
        sender.send(())
    });
    if thread.is_ok() {
        let _ = done.recv_timeout(KILL_REQUEST_TIMEOUT);
    }
}
