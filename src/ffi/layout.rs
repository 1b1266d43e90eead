//! The layout record, from which a hub is made and a spawn is placed.

use std::ffi::c_char;

use super::pointer::{array, text};
use crate::error::{ErrorKind, Result};
use crate::{HostList, Layout, limits};

/// Which rank runs on which node. Start from all zeros, and set what you need.
#[repr(C)]
pub struct LayoutRecord {
    /// 0. Its bits will announce fields that later versions add at the end.
    pub field_mask: u64,
    /// The nodes, numbered from 0 in this order: "a,b" or "n[1-16]". A name may repeat.
    pub hosts: *const c_char,
    /// The number of ranks. Every node needs at least one.
    pub size: u32,
    /// The node of each rank, or NULL for blocks that are as even as possible.
    pub placement: *const u32,
    /// The number of programs, or 0 for one.
    pub program_count: u32,
    /// The number of ranks of each program, in rank order.
    pub program_sizes: *const u32,
    /// How many ranks the job's slots hold, spawned ones included; 0 for `size`.
    pub universe: u32,
}

impl LayoutRecord {
    /// The pointers are as the header describes them.
    pub(super) unsafe fn read(&self) -> Result<Layout> {
        const MAX_RANKS: usize = limits::RANKS as usize;
        if self.field_mask != 0 {
            return Err(ErrorKind::Unsupported
                .because("the layout's field_mask names a field that this library lacks"));
        }
        // SAFETY: the caller promises a C string.
        let hosts = HostList::parse(unsafe { text(self.hosts, "hosts") }?)?;
        let layout = if self.placement.is_null() {
            Layout::blocks(hosts, self.size)?
        } else {
            // SAFETY: the caller promises a node for each rank.
            let nodes =
                unsafe { array(self.placement, self.size as usize, MAX_RANKS, "placement") };
            Layout::new(hosts, nodes?)?
        };
        if self.program_count == 0 {
            return Ok(layout);
        }
        let count = self.program_count as usize;
        // SAFETY: the caller promises a size for each program.
        let sizes = unsafe { array(self.program_sizes, count, MAX_RANKS, "program_sizes") };
        layout.with_programs(sizes?)
    }
}
