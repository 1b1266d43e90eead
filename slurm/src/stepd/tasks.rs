//! The tasks of this node. The monitor keeps the list, and the node's thread kills by it.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rollcall::process::exit_of_child;

use super::process_tree::{ProcessTree, Stopped};

pub struct Tasks {
    user: u32,
    namespace: String,
    state: Mutex<TaskList>,
    statuses_known: Condvar,
}

#[derive(Default)]
struct TaskList {
    running: Vec<i32>,
    exited: Vec<i32>,
    is_killed: bool,
    statuses_pending: bool,
}

impl Tasks {
    /// For a step of this user, whose ranks are in this namespace.
    pub fn new(user: u32, namespace: &str) -> Self {
        Self {
            user,
            namespace: namespace.into(),
            state: Mutex::default(),
            statuses_known: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, TaskList> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a task. If the job has ended already, it is killed.
    pub fn add(&self, pid: i32) {
        let mut state = self.lock();
        state.running.push(pid);
        if state.is_killed {
            drop(state);
            self.kill();
        }
    }

    pub fn mark_exited(&self, pid: i32) {
        let mut state = self.lock();
        state.running.retain(|running| *running != pid);
        state.exited.push(pid);
    }

    /// Whether any task still runs, or has yet to start.
    pub fn any_running(&self) -> bool {
        let state = self.lock();
        let none_started = state.running.is_empty() && state.exited.is_empty();
        none_started
            || state
                .running
                .iter()
                .any(|pid| exit_of_child(*pid).is_none())
    }

    /// Stops the tasks and all that they have started. Tasks that start later are killed.
    pub fn stop(&self) -> Stopped {
        let mut state = self.lock();
        state.is_killed = true;
        let tree = ProcessTree {
            user: self.user,
            namespace: self.namespace.clone(),
            running_tasks: state.running.clone(),
            exited_tasks: state.exited.clone(),
        };
        drop(state);
        tree.stop()
    }

    /// Kills the tasks and all that they have started, and any task that starts later.
    pub fn kill(&self) {
        self.stop().kill();
    }

    /// Says whether the monitor has exits left to pass on to the node.
    pub fn set_statuses_pending(&self, pending: bool) {
        self.lock().statuses_pending = pending;
        self.statuses_known.notify_all();
    }

    /// Waits until it has none.
    pub fn wait_for_statuses(&self, timeout: Duration) {
        let is_pending = |state: &mut TaskList| state.statuses_pending;
        let waited = self
            .statuses_known
            .wait_timeout_while(self.lock(), timeout, is_pending);
        drop(waited);
    }
}
