//! The thread that serves the hub, and acts on its events.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rollcall::process::spawn_thread;
use rollcall::{Hub, HubEvent, Layout, Result, Settings};

use super::spawn::Spawner;
use crate::host::{self, Host, Program, StepId};

/// When a job is ended its nodes kill their own ranks, which keeps the ranks' last output. Slurm is
/// asked to kill the step only if that has not been enough after this long.
const GRACE: Duration = Duration::from_millis(700);
/// How long a report or a trace waits for the nodes' figures, once all tasks have exited.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// The running thread.
pub struct Service {
    hub: Arc<Hub>,
    tasks_exited: Arc<AtomicBool>,
    thread: JoinHandle<Option<i32>>,
}

struct Server {
    host: &'static Host,
    hub: Arc<Hub>,
    components: Vec<StepId>,
    spawner: Spawner,
    /// The status that the job was ended with.
    verdict: Option<i32>,
    kill_at: Option<Instant>,
    finished: bool,
}

impl Service {
    /// Serves a hub whose first namespace is these components, with this layout. A daemon never
    /// calls the last hook, so there nothing is returned: the thread alone owns the hub, and ends by itself.
    pub fn start(
        host: &'static Host,
        hub: Hub,
        settings: &Settings,
        components: Vec<StepId>,
        layout: Layout,
    ) -> Result<Option<Self>> {
        let (hub, tasks_exited) = (Arc::new(hub), Arc::new(AtomicBool::new(false)));
        let spawner = Spawner::new(hub.clone(), components[0].job(), layout);
        let server = Server {
            host,
            hub: hub.clone(),
            components,
            spawner,
            verdict: None,
            kill_at: None,
            finished: false,
        };
        if host.program != Program::Srun {
            let patience = settings.timeout;
            return spawn_thread("rollcall-hub", move || server.in_daemon(patience)).map(|_| None);
        }
        let exited = tasks_exited.clone();
        let last_words = if settings.report || settings.trace.is_some() {
            LAST_WORDS
        } else {
            Duration::ZERO
        };
        let thread = spawn_thread("rollcall-hub", move || server.in_srun(&exited, last_words))?;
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

impl Server {
    fn in_srun(mut self, tasks_exited: &AtomicBool, last_words: Duration) -> Option<i32> {
        while !tasks_exited.load(Ordering::Acquire) || self.spawner.is_busy() {
            if tasks_exited.load(Ordering::Acquire) {
                self.components.clear();
            }
            if self.serve(None).is_none() {
                break;
            }
        }
        self.components.clear();
        self.hub.finish(last_words);
        while self.serve(Some(Duration::ZERO)) == Some(true) {}
        self.verdict.or(self.spawner.failure())
    }

    fn in_daemon(mut self, patience: Duration) {
        let launched = Instant::now();
        // Nobody tells us of a launch that failed, so a hub that no node calls must expire.
        let abandoned = |hub: &Hub| hub.registered() == 0 && launched.elapsed() >= patience;
        while self.kill_at.is_some()
            || !(self.finished || self.verdict.is_some() || abandoned(&self.hub))
        {
            if self
                .serve((self.hub.registered() == 0).then_some(patience))
                .is_none()
            {
                break;
            }
        }
        self.hub.finish(Duration::ZERO);
    }

    /// Waits for one event and acts on it. Says whether there was one; `None` if the hub has failed.
    fn serve(&mut self, timeout: Option<Duration>) -> Option<bool> {
        let until_kill = self
            .kill_at
            .map(|time| time.saturating_duration_since(Instant::now()));
        let event = self
            .hub
            .next_event(timeout.into_iter().chain(until_kill).min());
        let outcome = event.as_ref().ok().map(Option::is_some);
        match event {
            Ok(None | Some(HubEvent::SpawnEnded { .. })) => {}
            Ok(Some(HubEvent::Message(text))) => tell(self.host, &text),
            Ok(Some(HubEvent::Output { to_stdout, text })) => print(self.host, to_stdout, &text),
            Ok(Some(HubEvent::End { status, message })) => self.end(status, &message, GRACE),
            Ok(Some(HubEvent::Spawn { id, .. })) if self.host.program != Program::Srun => {
                self.hub
                    .spawn_failed(id, "a step that was started with srun --async cannot spawn");
            }
            Ok(Some(HubEvent::Spawn { id, .. })) if self.verdict.is_some() => {
                self.hub.spawn_failed(id, "the job has ended")
            }
            Ok(Some(HubEvent::Spawn { id, request })) => self.spawner.spawn(id, request),
            Ok(Some(HubEvent::Finished)) => self.finished = true,
            Err(error) => self.end(1, &error.message, Duration::ZERO),
        }
        if self
            .kill_at
            .take_if(|time| *time <= Instant::now())
            .is_some()
        {
            self.spawner.kill();
            self.components
                .iter()
                .for_each(|id| self.host.kill(id, self.verdict != Some(0)));
        }
        outcome
    }

    fn end(&mut self, status: i32, message: &str, grace: Duration) {
        if !message.is_empty() {
            tell(self.host, message);
        }
        self.verdict.get_or_insert(status);
        self.kill_at = Some(Instant::now() + grace);
    }
}

/// Shows the user one line.
pub fn tell(host: &Host, text: &str) {
    match host.program {
        Program::Srun => print(host, false, format!("rollcall: {text}\n").as_bytes()),
        _ => host::log_info(text),
    }
}

fn print(host: &Host, to_stdout: bool, text: &[u8]) {
    let _ = match (host.program, to_stdout) {
        (Program::Srun, true) => std::io::stdout()
            .write_all(text)
            .and_then(|()| std::io::stdout().flush()),
        (Program::Srun, false) => std::io::stderr().write_all(text),
        // The user has no terminal, and must not be able to fill or forge a daemon's log.
        _ => Ok(()),
    };
}
