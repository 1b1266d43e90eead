//! How ranks meet their node: the calls that they can make, and the interface of a client protocol.

pub mod call;
pub mod environment;
pub(crate) mod info_env;
pub mod session;
pub(crate) mod spawn_fields;
#[cfg(test)]
pub(crate) mod testing;

/// The name of the namespace that began a job. A spawned one has that name, an `@` and its number.
pub(crate) fn launch_name(namespace: &str) -> &str {
    namespace.split('@').next().unwrap_or_default()
}
