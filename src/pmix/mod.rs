//! The server side of the protocol that OpenPMIx's client library, libpmix, speaks.
//!
//! The protocol is not documented, and parts of it change with the library's version rather than
//! with the encoding. Trailing items are ignored, and a command that we do not serve is answered
//! with "not supported".
//!
//! # The path of a request
//!
//! Take `PMIx_Get`:
//!
//! 1. `Session::handle_bytes` cuts the stream into messages, with `framing.rs`.
//! 2. `Session::dispatch` reads the `Command` and calls its handler, `commands::get::handle_get`.
//! 3. The handler either replies at once, or returns a `Call` for the node together with a
//!    `Pending`, which is what the session must remember in order to reply.
//! 4. The node answers through `Session::handle_reply`. `Session::encode_answer` passes the answer
//!    to `commands::get::encode_values`. `read_ahead.rs` may add other ranks' keys, and the session
//!    frames the result.
//!
//! # Serving another command
//!
//! Write its handler in the file of `commands/` for its topic, and give it an arm in
//! `Session::dispatch`. If its reply holds more than a status, add a `Pending` variant and an arm in
//! `Session::encode_answer`. Read its directives with `Request::directives`, which fails the call if
//! one that is required is not served. Numbers are named in `constants.rs`, and keys in `keys.rs`.

mod cache;
mod codec;
mod commands;
mod constants;
mod framing;
mod hello;
mod job_data;
mod keys;
mod node_ids;
mod read_ahead;
mod request;
mod session;
mod shape;
#[cfg(test)]
mod tests;
pub mod value;
mod write_once;

pub use self::commands::event::{death_notification, may_be_cached};
pub use self::session::{EncodingCache, Session};
