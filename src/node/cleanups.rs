//! The paths that ranks have asked to have removed when the node finishes.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::client::call::Cleanup;
use crate::error::Result;
use crate::limits;
use crate::store::table::KeyTable;

/// The longest path that the kernel takes.
const LONGEST_PATH: usize = 4096;

#[derive(Debug, Default)]
pub struct Cleanups(BTreeSet<Cleanup>);

impl Cleanups {
    /// Their memory counts against the same quota as the keys in `table`.
    pub fn add(&mut self, cleanups: Vec<Cleanup>, table: &mut KeyTable) -> Result<()> {
        let count = self.0.len() + cleanups.len();
        limits::check("paths to clean up", count, limits::PENDING)?;
        for cleanup in cleanups {
            let ignored = cleanup.directory.iter().flat_map(|sweep| &sweep.ignore);
            let mut bytes = cleanup.path.as_os_str().len();
            for path in ignored.clone() {
                bytes += 1 + path.as_os_str().len();
            }
            limits::check("bytes in the paths of a clean-up", bytes, LONGEST_PATH)?;
            if !self.0.contains(&cleanup) {
                let overhead = size_of::<Cleanup>() + ignored.count() * size_of::<PathBuf>();
                table.charge(bytes + overhead)?;
                self.0.insert(cleanup);
            }
        }
        Ok(())
    }

    pub fn take(&mut self) -> BTreeSet<Cleanup> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_count_against_the_quota_once_each() {
        let (mut cleanups, mut table) = (Cleanups::default(), KeyTable::new(1500));
        let mut add = |letter: &str| {
            let cleanup = Cleanup {
                path: letter.repeat(1000).into(),
                directory: None,
            };
            cleanups.add(vec![cleanup], &mut table).is_ok()
        };
        assert_eq!([add("a"), add("a"), add("b")], [true, true, false]);
    }
}
