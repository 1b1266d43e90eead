//! Error numbers, the message that goes with one, and the guard that keeps panics out of C.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::pointer::c_string;
use crate::error::{ErrorKind, Result};
use crate::transport::system::catch_panic;

/// Success.
pub const ROLLCALL_OK: c_int = 0;
/// An argument, a setting or a request is malformed.
pub const ROLLCALL_INVALID: c_int = 1;
/// The timeout passed. The call can be made again.
pub const ROLLCALL_TIMEOUT: c_int = 2;
/// The receiver has not yet taken what was sent before.
pub const ROLLCALL_WOULD_BLOCK: c_int = 3;
/// No such key, name or namespace.
pub const ROLLCALL_NOT_FOUND: c_int = 4;
/// The hub cannot be reached, or refused us.
pub const ROLLCALL_UNREACHABLE: c_int = 5;
/// The job was ended.
pub const ROLLCALL_ENDED: c_int = 6;
/// A limit of rollcall's or of the system was reached.
pub const ROLLCALL_EXHAUSTED: c_int = 7;
/// A system call failed.
pub const ROLLCALL_SYSTEM: c_int = 8;
/// The request is understood, but not served.
pub const ROLLCALL_UNSUPPORTED: c_int = 9;
/// A fault in rollcall itself.
pub const ROLLCALL_INTERNAL: c_int = 10;
/// The name is already published.
pub const ROLLCALL_EXISTS: c_int = 11;
/// A rank that the call needs is gone.
pub const ROLLCALL_GONE: c_int = 12;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, in one line. It is never NULL, and is valid until the
/// thread's next call fails.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_error_message() -> *const c_char {
    MESSAGE
        .try_with(|message| message.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

/// The body of every exported function.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = catch_panic(body) else {
        return ROLLCALL_OK;
    };
    let _ = MESSAGE.try_with(|message| message.replace(c_string(error.message)));
    match error.kind {
        ErrorKind::Invalid => ROLLCALL_INVALID,
        ErrorKind::Timeout => ROLLCALL_TIMEOUT,
        ErrorKind::WouldBlock => ROLLCALL_WOULD_BLOCK,
        ErrorKind::NotFound => ROLLCALL_NOT_FOUND,
        ErrorKind::Unreachable => ROLLCALL_UNREACHABLE,
        ErrorKind::Ended => ROLLCALL_ENDED,
        ErrorKind::Exhausted => ROLLCALL_EXHAUSTED,
        ErrorKind::System => ROLLCALL_SYSTEM,
        ErrorKind::Unsupported => ROLLCALL_UNSUPPORTED,
        ErrorKind::Internal => ROLLCALL_INTERNAL,
        ErrorKind::Exists => ROLLCALL_EXISTS,
        ErrorKind::Gone => ROLLCALL_GONE,
    }
}

/// The body of every `_free` function.
pub(super) fn free<T>(object: Option<Box<T>>) {
    let _ = catch_panic(|| {
        drop(object);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c_and_rust_number_errors_alike() {
        use ErrorKind::*;
        for kind in [
            Invalid,
            Timeout,
            WouldBlock,
            NotFound,
            Unreachable,
            Ended,
            Exhausted,
            System,
            Unsupported,
            Internal,
            Exists,
            Gone,
        ] {
            assert_eq!(guard(|| Err(kind.because(""))), kind as c_int);
        }
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(guard(|| panic!("a\0b")), ROLLCALL_INTERNAL);
        assert_eq!(
            MESSAGE.take().to_str(),
            Ok("internal error, please report it: a b")
        );
    }
}
