//! The C ABI, one file per object. `include/rollcall.h` is generated from it, comments included.
//!
//! Pointers to our own objects arrive as `Option<&T>` or `Option<Box<T>>`, so that NULL cannot be
//! overlooked. The contract of every `unsafe` function here is the one at the top of the header.

mod config;
mod error;
mod event;
mod hub;
mod layout;
mod node;
mod peer;
mod pointer;
mod program;

use std::ffi::c_char;

/// The library's version, such as "1.2.3". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
