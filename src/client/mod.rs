//! How ranks meet their node: the calls that they can make, and the interface of a client protocol.

pub mod call;
pub mod environment;
pub mod session;
