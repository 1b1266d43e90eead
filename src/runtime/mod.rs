//! The public objects: the state machines, driven by an event loop on real sockets.

mod bootstrap;
mod config;
mod driver;
mod engine;
mod files;
mod hub;
pub mod machine;
mod node;
mod peer;
mod pmi_client;
mod ports;
pub mod process;
mod process_tree;
mod rank_processes;
mod registration;
mod server;
mod socket_owner;
mod timer;

pub use self::bootstrap::Rendezvous;
pub use self::config::Config;
pub use self::hub::Hub;
pub use self::node::{Node, RankEnvironment};
pub use self::peer::Peer;
pub use self::pmi_client::PmiClient;
