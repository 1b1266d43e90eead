//! The server side of PMI-1 and PMI-2, on a rank's inherited descriptor or on its own port.
//!
//! The two have the same commands under different names, so one handler serves both, and a reply is
//! written in the dialect of its request. A descriptor outlives a program: after `finalize`, the
//! next one in the rank's shell may `init` again.
//!
//! A request takes the same path as in [`crate::pmix`]. `Session::dispatch` calls the command's
//! handler in `commands/`, which replies at once or returns a `Call` for the node. The node's answer
//! comes to `Session::handle_answer`. Commands and fields are named in `names.rs`.

mod attributes;
mod commands;
mod names;
mod request;
mod session;
#[cfg(test)]
mod tests;
pub mod wire;

pub use self::session::Session;
