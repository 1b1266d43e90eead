//! Job start-up for MPI: the service through which ranks swap addresses (PMIx, PMI-1 and PMI-2), and
//! the layer that carries it between nodes (TCP and UCX).
//!
//! A launcher makes one [`Hub`] for a job and one [`Node`] on each machine. A program that wants the
//! layer between the nodes for itself joins as a [`Peer`]. All three are made with a [`Config`].
//!
//! The modules below are the map. Each uses only those above it, and all up to `hub` do no I/O.
//! `docs/architecture.md` follows a request through them.

mod error;
mod limits;
mod util;

mod settings;
mod topology;

mod job;

mod client;

mod link;

mod store;

mod fence;

mod pmi;
mod pmix;

mod message;

mod hub;
mod node;

mod transport;

mod runtime;

// Public only because the command and the Slurm plugin are crates of their own.
#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod support;

mod ffi;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;

pub use client::call::{Program, Spawn};
pub use client::environment::is_stale_variable;
pub use error::{Error, ErrorKind, Result};
pub use hub::{HubEvent, Launch};
pub use job::hostlist::HostList;
pub use job::layout::Layout;
pub use job::world::Namespace;
pub use job::{CommandLine, Exit, Rank};
pub use link::Route;
pub use node::{Message, NodeEvent};
pub use runtime::{Config, Hub, Node, Peer, RankEnvironment};
#[doc(hidden)]
pub use runtime::{PmiClient, machine, process};
pub use settings::{
    Interfaces, OnFailure, Path, PmiChannel, ReadAhead, SETTINGS, Setting, Settings,
};
#[doc(hidden)]
pub use topology::Topology;

#[cfg(test)]
mod testing;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
