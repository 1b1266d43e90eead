//! What every launcher needs besides a hub and its nodes. The command, the Slurm plugin and the C ABI
//! all use this one copy.

pub mod agent;
pub mod environment;
pub mod hosts;
pub mod mpi_conf;
pub mod placement;
pub mod pool;
pub mod slurm;
pub mod supervisor;
