//! What every launcher needs besides a hub and its nodes. The command, the Slurm plugin and the C ABI
//! all use this one copy.

pub mod mpi_conf;
pub mod slurm;
