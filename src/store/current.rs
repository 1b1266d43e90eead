//! The keys that a rank may be sent without having asked for them.

use super::table::{KeyTable, View};
use crate::client::call::KeyValue;
use crate::client::session::CurrentKeys;
use crate::job::world::World;
use crate::job::{NodeId, Process};

/// A rank has this key once a program of it has ended, since its next may put the same keys again. It
/// travels with the rank's other keys, and no client can name it.
pub const PROGRAM_ENDED: &[u8] = b"\0ended";

/// A view of a node's table.
pub struct Current<'a> {
    pub(super) table: &'a mut KeyTable,
    pub(super) us: NodeId,
    pub(super) world: &'a World,
}

impl Current<'_> {
    fn view(&self, owner: Process) -> View {
        if self.world.node_of(owner) == Some(self.us) {
            View::Local
        } else {
            View::Remote
        }
    }
}

impl CurrentKeys for Current<'_> {
    fn version(&mut self, owner: Process) -> Option<u64> {
        let node = self.world.node_of(owner)?;
        let mut view = View::Local;
        if node != self.us {
            if !self.table.is_current(owner) {
                return None;
            }
            // A table that is too full to open a block can do without reading ahead.
            self.table.open(node).ok()?;
            view = View::Remote;
        }
        let record = self.table.record(owner, view)?;
        record
            .get(PROGRAM_ENDED)
            .is_none()
            .then(|| record.version())
    }

    fn changes(&self, owner: Process, since: u64) -> Vec<KeyValue> {
        let record = self.table.record(owner, self.view(owner));
        let changes = record.into_iter().flat_map(|record| record.since(since));
        changes.map(|(_, entry)| entry.clone()).collect()
    }
}
