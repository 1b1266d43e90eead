//! The hub object.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::ConfigHandle;
use super::error::{free, guard};
use super::event::{self, EventRecord};
use super::layout::LayoutRecord;
use super::pointer::{self, c_string, non_null, output, text, timeout};
use crate::error::Result;
use crate::{Hub, Launch};

/// The meeting point of a job's nodes. A launcher makes one for each job.
pub struct HubHandle {
    hub: Arc<Hub>,
    contact: CString,
}

impl HubHandle {
    fn next_event(&self, timeout: Option<Duration>) -> Result<*mut EventRecord> {
        let began = Instant::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            let next = self.hub.next_event(left)?;
            if let Some(record) = event::from_hub(event::or_timeout(next)?, &self.hub) {
                return Ok(record);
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
        let record = non_null(layout, "layout")?;
        // SAFETY: the name is a C string, and the layout is as the header describes it.
        let (name, layout) = unsafe { (text(name, "name")?.into(), record.read()?) };
        let launch = Launch {
            name,
            layout,
            universe: record.universe,
        };
        let hub = Hub::new(&non_null(config, "config")?.0, launch)?;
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
            Ok(non_null(hub, "hub")?.contact.as_ptr())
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
    let next = || non_null(hub, "hub")?.next_event(timeout(timeout_ms));
    guard(|| output(event, "event", next))
}

/// Makes a waiting rollcall_hub_next_event return, or else the next one.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_wake(hub: Option<&HubHandle>) -> c_int {
    guard(|| {
        non_null(hub, "hub")?.hub.wake();
        Ok(())
    })
}

/// A descriptor to poll. When it is readable, take events with a timeout of 0 until there is none.
/// It stays the hub's: do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_descriptor(
    hub: Option<&HubHandle>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| pointer::descriptor(descriptor, non_null(hub, "hub")?.hub.descriptor()))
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
        let message = unsafe { text(message, "message") };
        non_null(hub, "hub")?.hub.end(status, message?);
        Ok(())
    })
}

/// Waits for the nodes to finish, and gives up on the rest after the timeout. Afterwards, take events
/// with a timeout of 0 for the last messages and the report.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_finish(hub: Option<&HubHandle>, timeout_ms: c_int) -> c_int {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    guard(|| {
        let timeout = timeout(timeout_ms).unwrap_or(CENTURY);
        non_null(hub, "hub")?.hub.finish(timeout);
        Ok(())
    })
}

/// Stops and frees a hub. Nodes that still run lose it, and end.
#[unsafe(no_mangle)]
pub extern "C" fn rollcall_hub_free(hub: Option<Box<HubHandle>>) {
    free(hub);
}
