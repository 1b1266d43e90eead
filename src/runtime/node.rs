//! A node on real sockets, for a launcher.

use std::ffi::CString;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::driver::Driver;
use super::server::{self, Server};
use super::{Config, files, process};
use crate::client::environment::{self, PmiAccess};
use crate::error::{Result, invalid};
use crate::job::world::Namespace;
use crate::job::{Exit, Rank};
use crate::node::{NodeEvent, Phase};

/// How long a node that has finished waits for the hub to take its last message.
const LEAVE_LIMIT: Duration = Duration::from_secs(5);

/// What a rank is started with. First drop what [`crate::is_stale_variable`] names.
#[derive(Clone, Debug)]
pub struct RankEnvironment {
    /// Variables to set.
    pub variables: Vec<(CString, CString)>,
    /// Variables to set unless the user has.
    pub defaults: Vec<(CString, CString)>,
    /// What `PMI_FD` names. It is close-on-exec, so clear that flag in the child.
    pub descriptor: RawFd,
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
        let driver = server::register(config, contact, index)?;
        let (namespace, id) = driver
            .call(|server, _, _| Ok((server.node.here.namespace.clone(), server.node.here.node)))?;
        // Without one, MPI libraries make their own.
        let directory =
            files::make_directory(config.user, config.settings().tmpdir.as_deref()).ok();
        let ranks = namespace.ranks_on(id).map(|rank| rank.0).collect();
        let (has_failed, has_finished) = Default::default();
        let mut this = Self {
            driver,
            namespace,
            ranks,
            environments: Vec::new(),
            user: config.user,
            directory,
            has_failed,
            has_finished,
        };
        this.environments = this.driver.call(|server, network, now| {
            server.node.here.machine.cpus = process::affinity(0).unwrap_or_default();
            server.node.here.machine.directory = this
                .directory
                .as_ref()
                .and_then(|path| path.to_str())
                .map(String::from);
            server.node.here.command_lines = config.command_lines.clone();
            if config.awaits_starts {
                server.node.await_starts();
            }
            let defaults = c_strings(environment::default_variables(
                &server.node.here,
                config.settings(),
            ));
            let mut open = || {
                let port = server.open_pmix(network)?;
                let environment = |(index, rank): (usize, &u32)| {
                    let descriptor = server.open_pmi(Rank(*rank), network)?;
                    let variables = c_strings(environment::variables(
                        &server.node.here,
                        Rank(*rank),
                        (index, this.ranks.len()),
                        port,
                        PmiAccess::Descriptor(descriptor),
                    ));
                    Ok(RankEnvironment {
                        variables,
                        defaults: defaults.clone(),
                        descriptor,
                    })
                };
                this.ranks
                    .iter()
                    .enumerate()
                    .map(environment)
                    .collect::<Result<_>>()
            };
            open().inspect_err(|error| server.node.fail(error, now))
        })?;
        Ok(this)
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
    /// descriptor is closed. With `watch`, a pidfd, the node sees the exit by itself; it never reaps.
    pub fn rank_started(&self, rank: u32, pid: Option<i32>, watch: Option<OwnedFd>) -> Result<()> {
        self.driver
            .call(|server, network, _| server.rank_started(Rank(rank), pid, watch, network))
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
        let cleanups = self
            .driver
            .shut_down(|server| (server.shut_down(), server.node.take_cleanups()).1);
        files::remove(self.user, &cleanups, self.directory.as_deref()).and(left.map(drop))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// Takes leave of the hub. Returns whether it answered in time.
pub(super) fn leave(driver: &Driver<Server>, limit: Duration) -> Result<bool> {
    driver.call(|server, _, now| Ok((server.node.finish(now), ())))?;
    Ok(driver
        .wait_out(Some(limit), |server, _| {
            Ok((server.node.phase() == Phase::Finished).then_some(()))
        })?
        .is_some())
}

fn c_strings(variables: Vec<(&str, String)>) -> Vec<(CString, CString)> {
    variables
        .into_iter()
        .filter_map(|(name, value)| Some((CString::new(name).ok()?, CString::new(value).ok()?)))
        .collect()
}
