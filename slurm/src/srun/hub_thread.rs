//! The thread that serves the hub, and acts on its events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rollcall::process::spawn_thread;
use rollcall::{Hub, HubEvent, Result, Spawn};

use super::sink::OutputSink;
use super::spawner::Spawner;
use crate::api::{Slurm, SlurmProgram, StepId};

/// When a job or a spawn is ended its nodes kill their own ranks, which keeps the ranks' last output.
/// Slurm is asked to kill the step only if that has not been enough after this long.
const KILL_GRACE: Duration = Duration::from_millis(700);
/// How long a report or a trace waits for the nodes' figures, once all tasks have exited.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// A handle on the running thread.
pub struct HubThread {
    hub: Arc<Hub>,
    tasks_exited: Arc<AtomicBool>,
    thread: JoinHandle<Option<i32>>,
}

impl HubThread {
    /// Serves a hub whose first namespace is these components. A daemon never calls the last hook, so
    /// there no handle is returned: the thread alone owns the hub, and ends by itself.
    pub fn start(
        slurm: &'static Slurm,
        hub: Arc<Hub>,
        components: Vec<StepId>,
        spawner: Spawner,
        sink: OutputSink,
    ) -> Result<Option<Self>> {
        let event_loop = EventLoop {
            slurm,
            hub: hub.clone(),
            sink,
            components,
            spawner,
            end_status: None,
            pending_kills: Vec::new(),
            is_finished: false,
            has_failed: false,
        };
        if slurm.program != SlurmProgram::Srun {
            spawn_thread("rollcall-hub", move || event_loop.run_in_daemon())?;
            return Ok(None);
        }
        let tasks_exited = Arc::new(AtomicBool::new(false));
        let exited = tasks_exited.clone();
        let thread = spawn_thread("rollcall-hub", move || event_loop.run_in_srun(&exited))?;
        Ok(Some(Self {
            hub,
            tasks_exited,
            thread,
        }))
    }

    /// Waits for any spawned steps. Gives the job's status, unless srun's own should stand.
    pub fn finish(self) -> Option<i32> {
        self.tasks_exited.store(true, Ordering::Release);
        self.hub.wake();
        self.thread.join().unwrap_or(Some(1))
    }
}

struct EventLoop {
    slurm: &'static Slurm,
    hub: Arc<Hub>,
    sink: OutputSink,
    /// Those of the first step, while it runs.
    components: Vec<StepId>,
    spawner: Spawner,
    /// The status that the job was ended with.
    end_status: Option<i32>,
    pending_kills: Vec<(Instant, KillTarget)>,
    is_finished: bool,
    has_failed: bool,
}

#[derive(Clone, Copy)]
enum KillTarget {
    Job,
    Spawn(u64),
}

impl EventLoop {
    fn run_in_srun(mut self, tasks_exited: &AtomicBool) -> Option<i32> {
        while !self.has_failed {
            if tasks_exited.load(Ordering::Acquire) {
                self.components.clear();
                if !self.spawner.is_busy() {
                    break;
                }
            }
            self.handle_next_event(None);
        }
        self.components.clear();
        let settings = self.hub.settings();
        if settings.report || settings.trace.is_some() {
            self.hub.finish(REPORT_TIMEOUT);
        } else {
            self.hub.finish(Duration::ZERO);
        }
        while !self.has_failed && self.handle_next_event(Some(Duration::ZERO)) {}
        // Spawned steps die with this process, so they are waited for even if the hub is gone.
        self.spawner.wait_until_idle();
        self.end_status.or(self.spawner.failure())
    }

    fn run_in_daemon(mut self) {
        // Slurm does not say that a launch has failed, so a hub that no node calls must expire.
        let timeout = self.hub.settings().timeout;
        let launched = Instant::now();
        while !self.has_failed {
            let is_uncalled = self.hub.registered() == 0;
            let has_expired = is_uncalled && launched.elapsed() >= timeout;
            let is_over = self.is_finished || self.end_status.is_some() || has_expired;
            if is_over && self.pending_kills.is_empty() {
                break;
            }
            self.handle_next_event(is_uncalled.then_some(timeout));
        }
        self.hub.finish(Duration::ZERO);
    }

    /// Waits for one event and acts on it. Returns whether there was one.
    fn handle_next_event(&mut self, timeout: Option<Duration>) -> bool {
        let now = Instant::now();
        let until_kills = self
            .pending_kills
            .iter()
            .map(|(time, _)| time.saturating_duration_since(now));
        let event = match self.hub.next_event(until_kills.chain(timeout).min()) {
            Ok(event) => event,
            Err(error) => {
                self.has_failed = true;
                self.handle_end(1, &error.message, Duration::ZERO);
                None
            }
        };
        let had_event = event.is_some();
        if let Some(event) = event {
            self.handle_event(event);
        }
        self.kill_overdue();
        had_event
    }

    fn handle_event(&mut self, event: HubEvent) {
        match event {
            HubEvent::Message(text) => self.sink.message(&text),
            HubEvent::Output { to_stdout, text } => self.sink.output(to_stdout, &text),
            HubEvent::End { status, message } => self.handle_end(status, &message, KILL_GRACE),
            HubEvent::Spawn { id, request } => self.handle_spawn(id, request),
            HubEvent::SpawnEnded { id, status } => {
                self.spawner.override_status(id, status);
                let kill = (Instant::now() + KILL_GRACE, KillTarget::Spawn(id));
                self.pending_kills.push(kill);
            }
            HubEvent::Finished => self.is_finished = true,
        }
    }

    fn handle_end(&mut self, status: i32, message: &str, grace: Duration) {
        if !message.is_empty() {
            self.sink.message(message);
        }
        self.end_status.get_or_insert(status);
        self.pending_kills
            .push((Instant::now() + grace, KillTarget::Job));
    }

    fn handle_spawn(&mut self, id: u64, request: Spawn) {
        if self.slurm.program != SlurmProgram::Srun {
            let reason = "a step that was started with srun --async cannot spawn";
            self.hub.spawn_failed(id, reason);
        } else if self.end_status.is_some() || self.components.is_empty() && !self.spawner.is_busy()
        {
            self.hub.spawn_failed(id, "the job has ended");
        } else {
            self.spawner.spawn(id, request);
        }
    }

    fn kill_overdue(&mut self) {
        let now = Instant::now();
        for (_, target) in self.pending_kills.extract_if(.., |(time, _)| *time <= now) {
            match target {
                KillTarget::Spawn(id) => self.spawner.kill(id),
                KillTarget::Job => {
                    self.spawner.kill_all();
                    for component in &self.components {
                        self.slurm.kill(component, self.end_status != Some(0));
                    }
                }
            }
        }
    }
}
