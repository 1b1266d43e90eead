//! A node on real sockets, for a launcher.

use std::ffi::CString;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::driver::Driver;
use super::server::Server;
use super::{Config, files, process, registration};
use crate::client::environment::{self, PmiAccess};
use crate::client::session::Machine;
use crate::error::{Error, Result, invalid};
use crate::job::world::Namespace;
use crate::job::{Exit, Rank};
use crate::node::{NodeEvent, Phase};
use crate::transport::Network;

/// Where the job's directory is made if `tmpdir` is not set, or cannot be used.
const DEFAULT_TMPDIR: &str = "/tmp";
/// How long a node that has finished waits for the hub to take its last message.
const LEAVE_LIMIT: Duration = Duration::from_secs(5);

/// What a rank is started with. First drop what [`crate::is_stale_variable`] names.
#[derive(Clone, Debug)]
pub struct RankEnvironment {
    /// Variables to set.
    pub variables: Vec<(CString, CString)>,
    /// Variables to set unless the user has.
    pub defaults: Vec<(CString, CString)>,
    /// What `PMI_FD` names. It is close-on-exec, so clear that flag in the child. With the setting
    /// `pmi=port` there is none, and this is -1.
    pub descriptor: RawFd,
}

impl RankEnvironment {
    /// Tells the rank's MPI library that the launcher binds it to these CPUs.
    pub fn set_binding(&mut self, cpus: &[u32]) {
        self.variables
            .extend(c_strings(environment::binding_variables(cpus)));
    }
}

/// Serves the ranks of one namespace on one machine.
///
/// Any thread may call it at any time.
pub struct Node {
    driver: Driver<Server>,
    namespace: Arc<Namespace>,
    ranks: Vec<u32>,
    environments: Vec<RankEnvironment>,
    user: Option<u32>,
    directory: Option<PathBuf>,
    has_failed: AtomicBool,
    has_finished: AtomicBool,
}

impl Node {
    /// Becomes node `index` of the layout that `contact` belongs to. Blocks until the hub answers.
    pub fn new(config: &Config, contact: &str, index: u32) -> Result<Self> {
        Self::serve(config, registration::register(config, contact, index)?)
    }

    /// Becomes node `index` of a namespace that the launcher has passed on, and so need not wait for
    /// the hub. Ranks that never join are served even if the hub cannot be reached or, without a
    /// `contact`, was never made.
    pub fn without_waiting(
        config: &Config,
        namespace: Namespace,
        index: u32,
        contact: Option<&str>,
    ) -> Result<Self> {
        let driver = registration::register_in_background(config, contact, index, namespace)?;
        Self::serve(config, driver)
    }

    /// Has the job end with this error if a rank joins. Ranks that never do are not affected.
    pub fn refuse_ranks(&self, error: Error) {
        // A node that has failed says so in `next_event`.
        let _ = self.driver.call(|server, _, _| {
            server.node.refuse_ranks(error);
            Ok(())
        });
    }

    /// The namespace that it serves.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Its ranks, ascending.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    /// What to start a rank with. For one of its ranks this takes no lock and allocates nothing, so
    /// it is safe after `fork`.
    pub fn environment(&self, rank: u32) -> Result<&RankEnvironment> {
        let index = self
            .ranks
            .binary_search(&rank)
            .map_err(|_| invalid(format!("rank {rank} does not run on this node")))?;
        Ok(&self.environments[index])
    }

    /// Says that a rank's program has begun. Its CPUs are read from `pid`, and our copy of its PMI
    /// descriptor is closed.
    pub fn rank_started(&self, rank: u32, pid: Option<i32>) -> Result<()> {
        self.driver
            .call(|server, network, now| server.rank_started(Rank(rank), pid, network, now))
    }

    /// Says that a rank's process has ended.
    pub fn rank_exited(&self, rank: u32, exit: Exit) -> Result<()> {
        self.driver
            .call(|server, network, now| server.rank_exited(Rank(rank), exit, network, now))
    }

    /// Waits for an event. `None` if the time is up, or after [`Self::wake`]. If the node itself
    /// fails, that is an `End` first, and an error from then on.
    pub fn next_event(&self, timeout: Option<Duration>) -> Result<Option<NodeEvent>> {
        match self
            .driver
            .wait(timeout, |server, _| Ok(server.node.poll_event()))
        {
            Err(error) if !self.has_failed.swap(true, Ordering::Relaxed) => {
                Ok(Some(NodeEvent::End {
                    status: 1,
                    message: error.message,
                    hub_knows: false,
                }))
            }
            result => result,
        }
    }

    /// Ends the current [`Self::next_event`], or else the next.
    pub fn wake(&self) {
        self.driver.wake();
    }

    /// Readable when [`Self::next_event`] should be called with a zero timeout.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.driver.descriptor()
    }

    /// Takes the remaining ranks to have exited, leaves what others may still need with the hub, and
    /// removes the job's files. Dropping the node does the same.
    pub fn finish(&self) -> Result<()> {
        if self.has_finished.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let left = leave(&self.driver, LEAVE_LIMIT);
        let cleanups = self.driver.shut_down(|server| {
            server.shut_down();
            server.node.take_cleanups()
        });
        files::remove(self.user, &cleanups, self.directory.as_deref())?;
        left?;
        Ok(())
    }

    /// Makes the job's directory and the ranks' ways in.
    fn serve(config: &Config, driver: Driver<Server>) -> Result<Self> {
        let (namespace, id) = driver.call(|server, _, _| {
            let here = server.node.info();
            Ok((here.namespace.clone(), here.node))
        })?;
        let (directory, directory_error) = make_job_directory(config);
        // From here on, a failure drops the node, which removes the directory.
        let mut node = Self {
            driver,
            ranks: namespace.ranks_on(id).map(|rank| rank.0).collect(),
            namespace,
            environments: Vec::new(),
            user: config.user,
            directory,
            has_failed: AtomicBool::new(false),
            has_finished: AtomicBool::new(false),
        };
        let directory = node.directory.as_deref().and_then(Path::to_str);
        let machine = Machine {
            cpus: process::affinity(0).unwrap_or_default(),
            directory: directory.map(String::from),
            ..Machine::default()
        };
        node.environments = node.driver.call(|server, network, now| {
            let command_lines = config.command_lines.clone();
            server.node.set_machine(machine, command_lines);
            if let Some(error) = directory_error {
                let host = server.node.info().host_name();
                let text = format!("{host} {error}");
                server.node.warn_if_used("tmpdir", text, now);
            }
            if config.awaits_starts {
                server.await_starts();
            }
            let environments = open_ranks(server, network, &node.ranks, config);
            if let Err(error) = &environments {
                server.node.fail(error, now);
            }
            environments
        })?;
        Ok(node)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// Takes leave of the hub. Returns whether it answered in time.
pub(super) fn leave(driver: &Driver<Server>, limit: Duration) -> Result<bool> {
    driver.call(|server, _, now| {
        server.node.finish(now);
        Ok(())
    })?;
    let finished = driver.wait_ignoring_wakes(Some(limit), |server, _| {
        Ok((server.node.phase() == Phase::Finished).then_some(()))
    })?;
    Ok(finished.is_some())
}

/// The job's directory, and the end of a sentence about the node if it is not where it should be.
fn make_job_directory(config: &Config) -> (Option<PathBuf>, Option<String>) {
    let name = config.directory_name.as_deref();
    let make = |parent| files::make_directory(config.user, parent, name);
    let default = Path::new(DEFAULT_TMPDIR);
    let wanted = config.settings().tmpdir.as_deref().unwrap_or(default);
    let error = match make(wanted) {
        Ok(directory) => return (Some(directory), None),
        Err(error) => error,
    };
    let directory = make(default).ok();
    let consequence = match directory {
        Some(_) => format!("{DEFAULT_TMPDIR} is used"),
        None => "the MPI library makes its own".into(),
    };
    let text = format!(
        "cannot make the job's temporary directory in {} ({error}), so {consequence}; check {}",
        wanted.display(),
        config.origin("tmpdir").unwrap_or("ROLLCALL_TMPDIR")
    );
    (directory, Some(text))
}

/// Opens the PMIx port and each rank's way to PMI.
fn open_ranks(
    server: &mut Server,
    network: &mut Network,
    ranks: &[u32],
    config: &Config,
) -> Result<Vec<RankEnvironment>> {
    let port = server.open_pmix(network)?;
    let defaults = environment::default_variables(server.node.info(), config.settings());
    let defaults = c_strings(defaults);
    let mut environments = Vec::new();
    for (index, rank) in ranks.iter().copied().map(Rank).enumerate() {
        let pmi = server.open_pmi(rank, network)?;
        let place = (index, ranks.len());
        let variables = environment::variables(server.node.info(), rank, place, port, pmi);
        environments.push(RankEnvironment {
            variables: c_strings(variables),
            defaults: defaults.clone(),
            descriptor: match pmi {
                PmiAccess::Descriptor(descriptor) => descriptor,
                PmiAccess::Port(_) => -1,
            },
        });
    }
    Ok(environments)
}

fn c_strings(variables: Vec<(&str, String)>) -> Vec<(CString, CString)> {
    variables
        .into_iter()
        .filter_map(|(name, value)| Some((CString::new(name).ok()?, CString::new(value).ok()?)))
        .collect()
}
