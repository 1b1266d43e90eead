//! Starts and follows the spawned steps of a job. Each is a further srun in the same allocation, whose
//! nodes join our hub, and each has a thread here that lasts as long as that srun.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rollcall::launch::hosts;
use rollcall::launch::pool::{HostPool, LocalHost, SPAWN_WAIT, SpawnDemand, SpawnPolicy, Unplaced};
use rollcall::launch::slurm::command::SrunCommand;
use rollcall::launch::slurm::ticket::{Ticket, limit_command_lines};
use rollcall::process::{catch_panic, spawn_thread};
use rollcall::{CommandLine, Error, ErrorKind, Hub, Layout, Program, Result, Spawn};

use super::allocation::Allocation;
use super::spawn_command;
use super::spawned_step::{receive_message, send_message};
use crate::api::failed;

/// What spawned steps take over from the job's first.
pub struct FirstStep {
    /// The job of its first component.
    pub job: u32,
    pub ticket: Ticket,
    pub command: SrunCommand,
}

/// A handle on the spawned steps.
#[derive(Clone)]
pub struct Spawner(Arc<SpawnerState>);

struct SpawnerState {
    hub: Arc<Hub>,
    first_step: FirstStep,
    state: Mutex<SpawnList>,
    /// Signalled when a spawn ends, and when all are killed.
    changed: Condvar,
}

#[derive(Default)]
struct SpawnList {
    /// Looked up at the first spawn, so that other jobs do not pay for it.
    resources: Option<Resources>,
    /// The spawns that have yet to end, each with the socket to its srun once the hub has admitted it.
    running: BTreeMap<u64, Option<Arc<UnixStream>>>,
    /// The exit statuses of the spawns that failed, and those that the hub gave in their place.
    statuses: BTreeMap<u64, i32>,
    is_killed: bool,
}

struct Resources {
    srun_options: Vec<String>,
    pool: HostPool,
}

impl Spawner {
    pub fn new(hub: Arc<Hub>, first_step: FirstStep) -> Self {
        Self(Arc::new(SpawnerState {
            hub,
            first_step,
            state: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    /// Answers the hub's request, from a new thread.
    pub fn spawn(&self, id: u64, request: Spawn) {
        self.0.lock().running.insert(id, None);
        let shared = self.0.clone();
        let work = move || shared.handle_end(id, catch_panic(|| shared.run(id, &request)));
        if let Err(error) = spawn_thread("rollcall-spawn", work) {
            self.0.handle_end(id, Err(error));
        }
    }

    /// Whether any spawned step has yet to end. The hub is woken when one does.
    pub fn is_busy(&self) -> bool {
        !self.0.lock().running.is_empty()
    }

    /// Waits until all have ended.
    pub fn wait_until_idle(&self) {
        let is_busy = |state: &mut SpawnList| !state.running.is_empty();
        drop(self.0.changed.wait_while(self.0.lock(), is_busy));
    }

    /// Counts `status` for a spawn, whatever its srun exits with or has exited with.
    pub fn override_status(&self, id: u64, status: i32) {
        self.0.lock().statuses.insert(id, status);
    }

    /// The status of the first spawned step that failed.
    pub fn failure(&self) -> Option<i32> {
        self.0
            .lock()
            .statuses
            .values()
            .copied()
            .find(|status| *status != 0)
    }

    /// Has one spawned step killed, if it still runs.
    pub fn kill(&self, id: u64) {
        if let Some(Some(socket)) = self.0.lock().running.get(&id) {
            request_kill(socket);
        }
    }

    /// Has every spawned step killed, and lets no more start.
    pub fn kill_all(&self) {
        let mut state = self.0.lock();
        state.is_killed = true;
        for socket in state.running.values().flatten() {
            request_kill(socket);
        }
        self.0.changed.notify_all();
    }
}

impl SpawnerState {
    fn lock(&self) -> MutexGuard<'_, SpawnList> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the step's exit status. An error means that no rank was started.
    fn run(&self, id: u64, request: &Spawn) -> Result<i32> {
        let demand = SpawnDemand::read(request, &self.first_step.command.directory)?;
        let (layout, srun_options) = self.place(&demand)?;
        let status = self.run_srun(id, &request.programs, &layout, &srun_options);
        if let Some(resources) = &mut self.lock().resources {
            resources.pool.release(&layout);
        }
        status
    }

    /// Takes slots for a spawn. If only earlier spawns are in its way, it waits for them to exit.
    fn place(&self, demand: &SpawnDemand) -> Result<(Layout, Vec<String>)> {
        // Without the lock, because slurmctld can be slow to answer.
        if self.lock().resources.is_none() {
            let resources = Resources::look_up(&self.first_step)?;
            self.lock().resources.get_or_insert(resources);
        }
        let deadline = Instant::now() + SPAWN_WAIT;
        let mut state = self.lock();
        while !state.is_killed
            && let Some(resources) = &mut state.resources
        {
            let time_left = deadline.saturating_duration_since(Instant::now());
            match resources.pool.place_spawn(demand) {
                Ok(layout) => return Ok((layout, resources.srun_options.clone())),
                Err(Unplaced::NotYet(_)) if !time_left.is_zero() => {}
                Err(Unplaced::NotYet(error) | Unplaced::Never(error)) => return Err(error),
            }
            let waited = self.changed.wait_timeout(state, time_left);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        Err(job_has_ended())
    }

    fn run_srun(
        &self,
        id: u64,
        programs: &[Program],
        layout: &Layout,
        srun_options: &[String],
    ) -> Result<i32> {
        let (ours, theirs) = UnixStream::pair().map_err(failed("cannot open a socket"))?;
        let first = &self.first_step.command;
        let mut srun = spawn_command::srun(srun_options, first, programs, layout, theirs)?
            .spawn()
            .map_err(failed("cannot run srun"))?;
        let socket = Arc::new(ours);
        let admitted = self.admit(id, programs, &socket);
        if admitted.is_err() {
            request_kill(&socket);
        }
        let status = srun.wait().map_err(failed("cannot wait for srun"))?;
        admitted?;
        Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
    }

    /// Adds the step that Slurm has made to the hub, and sends its srun the ticket.
    fn admit(&self, id: u64, programs: &[Program], socket: &Arc<UnixStream>) -> Result<()> {
        let layout = receive_message(socket)
            .map_err(|_| ErrorKind::System.because("Slurm did not start the step"))?;
        let layout: Layout =
            serde_json::from_slice(&layout).map_err(failed("the new srun sent no layout"))?;
        layout.check()?;
        let sizes: Vec<_> = programs.iter().map(|program| program.ranks).collect();
        let layout = layout.with_programs(&sizes)?;

        let mut state = self.lock();
        if state.is_killed {
            return Err(job_has_ended());
        }
        state.running.insert(id, Some(socket.clone()));
        drop(state);

        let contact = self.hub.spawned(id, layout)?;
        let command_lines = programs.iter().map(|program| self.command_line(program));
        let ticket = Ticket {
            namespace: self.hub.namespace(&contact)?,
            contact: Some(contact),
            command_lines: limit_command_lines(command_lines),
            ..self.first_step.ticket.clone()
        };
        send_message(socket, &ticket.encode()?).map_err(failed("the new srun is gone"))
    }

    fn command_line(&self, program: &Program) -> CommandLine {
        let mut directory = self.first_step.command.directory.clone();
        directory.extend(&program.directory);
        CommandLine {
            words: program.command.clone(),
            directory: directory.into(),
        }
    }

    fn handle_end(&self, id: u64, outcome: Result<i32>) {
        match outcome {
            Ok(0) => {}
            Ok(status) => {
                self.lock().statuses.entry(id).or_insert(status);
                // If Slurm could not launch the tasks, the parent is still waiting for its answer.
                let reason = format!("its step ended with status {status}");
                self.hub.spawn_failed(id, &reason);
            }
            Err(error) => self.hub.spawn_failed(id, &error.message),
        }
        self.lock().running.remove(&id);
        self.changed.notify_all();
        self.hub.wake();
    }
}

impl Resources {
    fn look_up(first_step: &FirstStep) -> Result<Self> {
        let Allocation {
            srun_options,
            hosts,
        } = Allocation::look_up(first_step.job)?;
        let local_name = hosts::local_name();
        let local_host = match hosts
            .iter()
            .find(|host| hosts::is_local(&host.name, &local_name))
        {
            Some(host) => LocalHost::Named(host.name.clone()),
            None => LocalHost::Absent,
        };
        let policy = SpawnPolicy {
            allocation: Some(hosts.clone()),
            local_host,
            advice: "allocate more tasks than srun starts",
            ..SpawnPolicy::default()
        };
        Ok(Self {
            srun_options,
            pool: HostPool::new(hosts, &first_step.ticket.namespace.layout, policy),
        })
    }
}

/// A spawned srun has its step killed when its socket closes. This fails only if that srun is gone.
fn request_kill(socket: &UnixStream) {
    let _ = socket.shutdown(Shutdown::Write);
}

fn job_has_ended() -> Error {
    ErrorKind::Ended.because("the job has ended")
}
