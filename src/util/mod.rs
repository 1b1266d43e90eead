//! Small tools that know nothing of jobs.

pub mod chunks;
pub mod text;
pub mod time;
