//! `rollcall run`: read the command line, place the ranks, and see the job through.
//!
//! A flag is declared in `options`, and takes effect in `hosts` or `plan`. The decisions about a running job are
//! those of `rollcall::launch::supervisor`, which `driver` connects to the world.

mod command_line;
mod driver;
mod hosts;
mod options;
mod plan;
mod remote;

use std::ffi::OsString;

use anyhow::Result;
use rollcall::support::ranges;

use self::hosts::JobHosts;
pub use self::options::Usage;
use self::plan::Plan;
use crate::console::{self, Stream};

/// Runs the job that these words describe, and returns its exit status. Call it before any thread starts.
pub fn run(words: &[OsString]) -> Result<i32> {
    // SAFETY: this is still the only thread.
    unsafe { crate::node::forget_outer_defaults() };
    let (job, programs) = command_line::parse(words)?;
    let hosts = JobHosts::choose(&job, &programs)?;
    let plan = Plan::new(&job, &hosts)?;
    let launched = plan.launched_programs(&programs)?;
    if job.dry_run {
        let mut lines = String::new();
        for (host, ranks) in hosts
            .layout
            .hosts()
            .iter()
            .zip(hosts.layout.ranks_by_node())
        {
            lines += &format!("{host}: {}\n", ranges(ranks));
        }
        console::write(Stream::Output, &[lines.as_bytes()])?;
        return Ok(0);
    }
    driver::run(plan, hosts, launched)
}
