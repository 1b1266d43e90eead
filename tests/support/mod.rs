//! What the system tests share. A test target takes it with `#[path = "../support/mod.rs"] mod support;`.

#![allow(dead_code, unused_imports, reason = "no test target uses all of it")]

mod cluster;
mod job;
mod shims;
mod stack;
mod stage;

pub use cluster::Cluster;
pub use job::{Job, Outcome, await_that};
pub use shims::{Kernel, preload};
pub use stack::{MPI_ENVIRONMENT, Stack};
pub use stage::{plugin, rollcall, script, stage};
