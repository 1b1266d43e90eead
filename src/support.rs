//! Small things that the command and the Slurm plugin share with the library. They may change at any time.

pub use crate::error::invalid;
pub use crate::runtime::Rendezvous;
pub use crate::settings::{seconds, switch};
pub use crate::util::text::{commas, meaningful_lines, one_line, ranges};

/// The fixed bounds that they check too.
pub mod limits {
    pub use crate::limits::*;
}
