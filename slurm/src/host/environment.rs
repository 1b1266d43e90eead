//! A step's environment: an array that only Slurm's allocator may change.

use std::ffi::{CStr, CString, c_char};

use rollcall::{ErrorKind, Result};

use super::Host;

/// The variables of a step or of one task.
pub struct Environment {
    host: &'static Host,
    array: *mut *mut *mut c_char,
}

impl Environment {
    /// # Safety
    /// `array` is a hook's argument, and the result does not outlive the hook.
    pub unsafe fn new(host: &'static Host, array: *mut *mut *mut c_char) -> Self {
        Self { host, array }
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the array is null, or C strings up to a null. Changing it needs `&mut self`.
        let entry = |index| unsafe {
            let text = if (*self.array).is_null() {
                None
            } else {
                (*(*self.array).add(index)).as_ref()
            }?;
            Some(CStr::from_ptr(text).to_bytes())
        };
        (0..).map_while(entry).filter_map(|entry| {
            let equals = entry.iter().position(|byte| *byte == b'=')?;
            Some((&entry[..equals], &entry[equals + 1..]))
        })
    }

    /// A variable's value.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<String> {
        let (_, value) = self.entries().find(|(key, _)| *key == name.as_ref())?;
        Some(String::from_utf8_lossy(value).into_owned())
    }

    /// Sets a variable.
    pub fn set(&mut self, name: &CStr, value: &CStr) -> Result<()> {
        // SAFETY: the array is Slurm's, and Slurm copies both strings.
        match unsafe { (self.host.set_variable)(self.array, name.as_ptr(), value.as_ptr()) } {
            1 => Ok(()),
            _ => {
                Err(ErrorKind::Exhausted
                    .because(format!("Slurm refused to set the variable {name:?}")))
            }
        }
    }

    /// Removes the variables whose names match.
    pub fn remove(&mut self, matches: impl Fn(&[u8]) -> bool) {
        let names = self.entries().filter(|(name, _)| matches(name));
        for name in names
            .filter_map(|(name, _)| CString::new(name).ok())
            .collect::<Vec<_>>()
        {
            // SAFETY: the array is Slurm's, and the name is a copy.
            unsafe { (self.host.unset_variable)(*self.array, name.as_ptr()) };
        }
    }
}
