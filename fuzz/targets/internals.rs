//! All that the targets use of rollcall beyond its public API.

pub use rollcall::hub::Hub;
pub use rollcall::job::NodeId;
pub use rollcall::job::contact::{Contact, Secret};
pub use rollcall::launch::mpi_conf::{Site, SlurmConf, configure_step};
pub use rollcall::launch::placement::Mapping;
pub use rollcall::launch::slurm::ticket::Ticket;
pub use rollcall::launch::{agent, hosts, slurm};
pub use rollcall::link::{Action, ConnectionId, Endpoints, Identity, Links};
pub use rollcall::node::{Node, Setup};
