//! An error is a fixed number and a message that names the cause.

use serde::{Deserialize, Serialize};

/// The kind of an [`Error`]. The numbers are part of the C ABI and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a request is malformed.
    Invalid = 1,
    /// The caller's timeout passed.
    Timeout = 2,
    /// The receiver has not yet taken what was sent before.
    WouldBlock = 3,
    /// No such key, name or namespace.
    NotFound = 4,
    /// The hub cannot be reached, or refused us.
    Unreachable = 5,
    /// The job was ended.
    Ended = 6,
    /// A limit of ours or of the system was reached.
    Exhausted = 7,
    /// A system call failed.
    System = 8,
    /// The request is understood, but not served.
    Unsupported = 9,
    /// A fault in rollcall itself.
    Internal = 10,
    /// The name is already published.
    Exists = 11,
    /// A rank that the call needs is gone.
    Gone = 12,
}

/// What went wrong, in one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// For programs.
    pub kind: ErrorKind,
    /// For people.
    pub message: String,
}

/// The result of every fallible call.
pub type Result<T> = std::result::Result<T, Error>;

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error {
            kind: self,
            message: message.into(),
        }
    }
}

/// Shorthand for the commonest error.
pub fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::Invalid.because(message)
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        invalid(format!("malformed message: {error}"))
    }
}
