//! One handler for each PMI command, in files by topic.

pub mod barrier;
pub mod job;
pub mod keys;
pub mod lifecycle;
pub mod publish;
pub mod ring;
pub mod spawn;
