//! `rollcall run`: read the command line, place the ranks, and see the job through.

mod habits;
mod hosts;
mod options;
mod placement;
mod plan;
mod remote;
mod supervisor;

use std::ffi::OsString;

use anyhow::Result;
use rollcall::util::text::ranges;

pub use self::options::{Usage, seconds};
use self::plan::Plan;
use crate::console::{self, Stream};

/// Runs the job that these words describe, and returns its exit status.
pub fn run(words: &[OsString]) -> Result<i32> {
    let (job, programs) = habits::parse(words)?;
    let (plan, first) = Plan::new(&job, &programs)?;
    if job.dry_run {
        let nodes = first
            .layout
            .hosts()
            .iter()
            .zip(first.layout.ranks_by_node());
        let lines: String = nodes
            .map(|(host, ranks)| format!("{host}: {}\n", ranges(ranks)))
            .collect();
        console::write(Stream::Output, &[lines.as_bytes()])?;
        return Ok(0);
    }
    supervisor::supervise(plan, &first, job.timeout.filter(|limit| !limit.is_zero()))
}
