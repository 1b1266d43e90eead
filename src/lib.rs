//! Job start-up for MPI: the service through which ranks swap addresses (PMIx, PMI-1 and PMI-2), and
//! the layer that carries it between nodes (TCP and UCX).
//!
//! A launcher makes one [`Hub`] for a job and one [`Node`] on each machine. A program that wants the
//! layer between the nodes for itself joins as a [`Peer`]. All three are made with a [`Config`].
//!
//! The modules below are the map: each uses only those above it, and all up to `hub` do no I/O.
//! The hidden ones are public for the simulation and the fuzz targets, and may change at any time.

pub mod error;
pub mod limits;
pub mod util;

pub mod settings;
pub mod topology;

pub mod job;

pub mod client;

#[doc(hidden)]
pub mod link;

#[doc(hidden)]
pub mod store;

#[doc(hidden)]
pub mod fence;

#[doc(hidden)]
pub mod pmix;

#[doc(hidden)]
pub mod pmi;

#[doc(hidden)]
pub mod message;

#[doc(hidden)]
pub mod node;

#[doc(hidden)]
pub mod hub;

mod transport;

mod runtime;

pub mod launch;

mod ffi;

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
#[doc(hidden)]
pub use runtime::Rendezvous;
pub use runtime::{Config, Hub, Node, Peer, PmiClient, RankEnvironment, machine, process};
pub use settings::{OnFailure, Path, PmiChannel, SETTINGS, Setting, Settings};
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
