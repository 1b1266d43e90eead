//! Real MPI and PMIx clients, under a real multi-node Slurm and under `rollcall run`.
//!
//! Tests that only run jobs share one cluster. One that changes or inspects a cluster has its own.

#[path = "../support/mod.rs"]
mod support;

/// Makes a module of tests for each `name = argument`. Each test calls the function of its name.
macro_rules! cases {
    ($cases:tt for $($(#[$condition:meta])* $name:ident = $argument:expr),+ $(,)?) => {
        $(cases!(@module $(#[$condition])* $name, $argument, $cases);)+
    };
    (@module $(#[$condition:meta])* $name:ident, $argument:expr, [$($case:ident),+ $(,)?]) => {
        $(#[$condition])*
        mod $name {
            #[allow(unused_imports, reason = "only some arguments need it")]
            use super::*;
            $(#[test] fn $case() { super::$case($argument) })+
        }
    };
}

mod busy;
mod launch;
mod network;

mod deaths;
mod environments;
mod faults;
mod memory;
mod mpi;
#[cfg(feature = "newer-slurm")]
mod newer_slurm;
mod paths;
mod pauses;
mod pmi;
mod pmix;
mod read_ahead;
mod slurm;
mod topology;
mod trust;
mod ucx;
mod waits;
