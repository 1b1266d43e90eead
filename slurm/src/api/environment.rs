//! A step's environment: an array that only Slurm's allocator may change.

use std::ffi::{CStr, CString, c_char, c_int};

use rollcall::launch::environment::EditableEnvironment;
use rollcall::support::invalid;
use rollcall::{ErrorKind, Result};

use super::Slurm;

/// What `env_array_overwrite` returns when it has set the variable.
const VARIABLE_SET: c_int = 1;

/// The variables of a step or of one task.
pub struct Environment {
    slurm: &'static Slurm,
    array: *mut *mut *mut c_char,
}

impl Environment {
    /// # Safety
    /// `array` is a hook's argument, and the result does not outlive the hook.
    pub unsafe fn new(slurm: &'static Slurm, array: *mut *mut *mut c_char) -> Self {
        Self { slurm, array }
    }

    /// The names and values.
    fn variables(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the array is null, or C strings up to a null. Changing it needs `&mut self`.
        let assignment = |index| unsafe {
            let strings = *self.array;
            if strings.is_null() || (*strings.add(index)).is_null() {
                return None;
            }
            Some(CStr::from_ptr(*strings.add(index)).to_bytes())
        };
        (0..).map_while(assignment).filter_map(|assignment| {
            let equals = assignment.iter().position(|byte| *byte == b'=')?;
            Some((&assignment[..equals], &assignment[equals + 1..]))
        })
    }

    /// A variable's value.
    pub fn get(&self, name: &str) -> Option<String> {
        let (_, value) = self.variables().find(|(key, _)| *key == name.as_bytes())?;
        Some(String::from_utf8_lossy(value).into_owned())
    }

    /// Sets a variable from strings that are not yet C's.
    pub fn insert(&mut self, name: &str, value: &[u8]) -> Result<()> {
        match (CString::new(name), CString::new(value)) {
            (Ok(name), Ok(value)) => self.set(&name, &value),
            _ => Err(invalid(format!("the variable {name} holds a zero byte"))),
        }
    }
}

impl EditableEnvironment for Environment {
    fn contains(&self, name: &CStr) -> bool {
        self.variables().any(|(key, _)| key == name.to_bytes())
    }

    fn set(&mut self, name: &CStr, value: &CStr) -> Result<()> {
        // SAFETY: the array is Slurm's, and Slurm copies both strings.
        let result =
            unsafe { (self.slurm.set_variable)(self.array, name.as_ptr(), value.as_ptr()) };
        if result != VARIABLE_SET {
            let message = format!("Slurm refused to set the variable {name:?}");
            return Err(ErrorKind::Exhausted.because(message));
        }
        Ok(())
    }

    fn remove_matching(&mut self, matches: fn(&[u8]) -> bool) {
        let names: Vec<_> = self
            .variables()
            .filter(|(name, _)| matches(name))
            .filter_map(|(name, _)| CString::new(name).ok())
            .collect();
        for name in names {
            // SAFETY: the array is Slurm's, and the name is a copy.
            unsafe { (self.slurm.unset_variable)(*self.array, name.as_ptr()) };
        }
    }
}
