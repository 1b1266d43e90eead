//! The hub object, and the layout that it is made from.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use super::config::ConfigHandle;
use super::error::{free, guard};
use super::event::{self, EventRecord};
use super::pointer::{self, array, c_string, given, output, text, timeout};
use crate::error::{ErrorKind, Result};
use crate::limits;
use crate::{HostList, Hub, Launch, Layout};

/// The meeting point of a job's nodes. A launcher makes one for each job.
pub struct HubHandle {
    hub: Arc<Hub>,
    contact: CString,
}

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
    /// How many ranks there is room for, spawned ones included; 0 for `size`.
    pub universe: u32,
}

impl LayoutRecord {
    /// The pointers are as the header describes them.
    pub(super) unsafe fn read(&self) -> Result<Layout> {
        if self.field_mask != 0 {
            return Err(ErrorKind::Unsupported
                .because("the layout's field_mask names a field that this library lacks"));
        }
        let most = limits::RANKS as usize;
        // SAFETY: the caller's promise.
        unsafe {
            let hosts = HostList::parse(text(self.hosts, "hosts")?)?;
            let layout = match self.placement.is_null() {
                true => Layout::blocks(hosts, self.size)?,
                false => Layout::new(
                    hosts,
                    array(self.placement, self.size as usize, most, "placement")?,
                )?,
            };
            match array(
                self.program_sizes,
                self.program_count as usize,
                most,
                "program_sizes",
            )? {
                [] => Ok(layout),
                sizes => layout.with_programs(sizes),
            }
        }
    }
}

/// Starts a hub. `name` is the job's PMIx namespace: letters, digits and "-_.@". It should differ from
/// that of any other job on the same hosts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_hub_new(
    config: Option<&ConfigHandle>,
    name: *const c_char,
    layout: Option<&LayoutRecord>,
    hub: Option<&mut MaybeUninit<Box<HubHandle>>>,
) -> c_int {
    let start = || {
        let record = given(layout, "layout")?;
        // SAFETY: the name is a C string, and the layout is as the header describes it.
        let (name, layout) = unsafe { (text(name, "name")?.into(), record.read()?) };
        let hub = Hub::new(
            &given(config, "config")?.0,
            Launch {
                name,
                layout,
                universe: record.universe,
            },
        )?;
        Ok(Box::new(HubHandle {
            contact: c_string(hub.contact()),
            hub: Arc::new(hub),
        }))
    };
    guard(|| output(hub, "hub", start))
}

/// The string that nodes and peers join with. It lives as long as the hub. It holds the job's secret,
/// so keep it off command lines and out of logs.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_contact(
    hub: Option<&HubHandle>,
    contact: Option<&mut MaybeUninit<*const c_char>>,
) -> c_int {
    guard(|| {
        output(contact, "contact", || {
            Ok(given(hub, "hub")?.contact.as_ptr())
        })
    })
}

/// Waits for the hub's next event. ROLLCALL_TIMEOUT means that there was none, or that the hub was
/// woken. After any other error, end the job.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_next_event(
    hub: Option<&HubHandle>,
    timeout_ms: c_int,
    event: Option<&mut MaybeUninit<*mut EventRecord>>,
) -> c_int {
    guard(|| {
        let hub = &given(hub, "hub")?.hub;
        output(event, "event", || {
            event::from_hub(hub.next_event(timeout(timeout_ms))?, hub)
        })
    })
}

/// Makes a waiting rollcall_hub_next_event return, or else the next one.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_wake(hub: Option<&HubHandle>) -> c_int {
    guard(|| given(hub, "hub").map(|handle| handle.hub.wake()))
}

/// A descriptor to poll. When it is readable, take events with a timeout of 0 until there is none.
/// It stays the hub's: do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_descriptor(
    hub: Option<&HubHandle>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| pointer::descriptor(descriptor, given(hub, "hub")?.hub.descriptor()))
}

/// Ends the job for a reason of the launcher's own. The hub and its nodes get ROLLCALL_EVENT_END,
/// unless they have had it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_hub_end(
    hub: Option<&HubHandle>,
    status: c_int,
    message: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the message is a C string.
        given(hub, "hub")?
            .hub
            .end(status, unsafe { text(message, "message") }?);
        Ok(())
    })
}

/// Waits for the nodes to finish, and gives up on the rest after the timeout. Afterwards, take events
/// with a timeout of 0 for the last messages and the report.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_finish(hub: Option<&HubHandle>, timeout_ms: c_int) -> c_int {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    guard(|| {
        given(hub, "hub").map(|handle| handle.hub.finish(timeout(timeout_ms).unwrap_or(CENTURY)))
    })
}

/// Stops and frees a hub. Nodes that still run lose it, and end.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_free(hub: Option<Box<HubHandle>>) {
    free(hub);
}
