//! Everything that turns C's pointers and numbers into Rust's values, and back.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::time::Duration;

use crate::error::{Result, invalid};
use crate::limits;

/// As a timeout: no limit. Any negative number means the same.
#[expect(dead_code, reason = "it is for the header")]
pub const ROLLCALL_FOREVER: c_int = -1;

pub(super) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// Refuses NULL.
pub(super) fn non_null<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// Writes an output. A NULL is refused before anything is done.
pub(super) fn output<T>(
    place: Option<&mut MaybeUninit<T>>,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    let place = non_null(place, name)?;
    place.write(make()?);
    Ok(())
}

/// Writes the output of a `_descriptor` function.
pub(super) fn descriptor(
    place: Option<&mut MaybeUninit<c_int>>,
    descriptor: Result<BorrowedFd>,
) -> Result<()> {
    output(place, "descriptor", || Ok(descriptor?.as_raw_fd()))
}

/// `pointer` is NULL or a C string.
pub(super) unsafe fn bytes<'a>(pointer: *const c_char, name: &str) -> Result<&'a [u8]> {
    let pointer = non_null(NonNull::new(pointer.cast_mut()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(pointer.as_ptr()) }.to_bytes())
}

/// `pointer` is NULL or a C string.
pub(super) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { bytes(pointer, name) }?)
        .map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// `pointer` is NULL, or leads to `length` items. A length over `limit` is refused unread.
pub(super) unsafe fn array<'a, T>(
    pointer: *const T,
    length: usize,
    limit: usize,
    name: &str,
) -> Result<&'a [T]> {
    limits::check(name, length, limit)?;
    if length == 0 {
        return Ok(&[]);
    }
    let pointer = non_null(NonNull::new(pointer.cast_mut()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer.as_ptr(), length) })
}

/// `pointer` is NULL, or leads to C strings up to a NULL.
pub(super) unsafe fn strings<'a>(
    mut pointer: *const *mut c_char,
) -> impl Iterator<Item = &'a CStr> {
    let mut strings = Vec::new();
    // SAFETY: the caller's promise; nothing is read beyond the NULL.
    unsafe {
        while !pointer.is_null() && !(*pointer).is_null() {
            strings.push(CStr::from_ptr(*pointer));
            pointer = pointer.add(1);
        }
    }
    strings.into_iter()
}

/// A C string cannot hold a zero byte, so one becomes a space.
pub(super) fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    let mut bytes = bytes.into();
    for byte in &mut bytes {
        if *byte == 0 {
            *byte = b' ';
        }
    }
    CString::new(bytes).unwrap_or_default()
}

/// Strings in the form that `execve` takes.
pub(super) struct Strings {
    pointers: Vec<*mut c_char>,
    _owned: Vec<CString>,
}

// SAFETY: the pointers lead into the owned strings, which never change.
unsafe impl Send for Strings {}
// SAFETY: as above.
unsafe impl Sync for Strings {}

impl Strings {
    pub(super) fn new(strings: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let owned: Vec<_> = strings.into_iter().map(c_string).collect();
        let pointers = owned
            .iter()
            .map(|string| string.as_ptr().cast_mut())
            .chain([std::ptr::null_mut()])
            .collect();
        Self {
            pointers,
            _owned: owned,
        }
    }

    pub(super) fn as_pointer(&self) -> *const *mut c_char {
        self.pointers.as_ptr()
    }
}

/// A record that C reads, followed by what its pointers lead into.
#[repr(C)]
pub(super) struct Backed<Record, Backing> {
    pub(super) record: Record,
    pub(super) backing: Backing,
}

impl<Record, Backing> Backed<Record, Backing> {
    /// Hands it to C, which sees only the record.
    pub(super) fn into_raw(self) -> *mut Record {
        Box::into_raw(Box::new(self)).cast()
    }

    /// `record` is NULL, or came from [`Self::into_raw`] and is not in use elsewhere.
    pub(super) unsafe fn borrow<'a>(record: *mut Record) -> Option<&'a mut Self> {
        // SAFETY: the record is the first field of a `Self`.
        unsafe { record.cast::<Self>().as_mut() }
    }

    /// `record` is NULL, or came from [`Self::into_raw`] and is not used again.
    pub(super) unsafe fn from_raw(record: *mut Record) -> Option<Box<Self>> {
        let record = NonNull::new(record)?;
        // SAFETY: the record is the first field of a boxed `Self`.
        Some(unsafe { Box::from_raw(record.as_ptr().cast()) })
    }
}
