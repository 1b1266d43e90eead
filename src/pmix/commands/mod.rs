//! One handler for each PMIx command, in files by topic.
//!
//! A `handle_*` function reads a request and says what becomes of it. Where the reply holds more
//! than a status, an `encode_*` function beside it writes the reply from the node's answer.

pub mod commit;
pub mod event;
pub mod fence;
pub mod get;
pub mod group;
pub mod job_control;
pub mod lifecycle;
pub mod log;
pub mod publish;
pub mod query;
pub mod spawn;
