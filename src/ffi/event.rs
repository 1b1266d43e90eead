//! The event object: what a hub or a node asks of its launcher.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};

use super::error::{free, guard};
use super::layout::LayoutRecord;
use super::pointer::{Backed, c_string, non_null, output, text};
use super::program::{BackedProgram, ProgramRecord};
use crate::error::{ErrorKind, Result, invalid};
use crate::{Hub, HubEvent, NodeEvent, Spawn};

/// From a hub: show `text` to the user, as one line.
pub const ROLLCALL_EVENT_MESSAGE: c_int = 1;
/// From a hub: write `text` to stdout as it is.
pub const ROLLCALL_EVENT_STDOUT: c_int = 2;
/// From a hub: write `text` to stderr as it is.
pub const ROLLCALL_EVENT_STDERR: c_int = 3;
/// The job was ended: show `text` unless it is empty, kill the ranks, and exit with `status`, which may
/// be 0. A node's text is empty unless it has lost its hub, so the user sees the reason once. From the
/// node of a spawn, it is about that node's ranks only: the hub's event says if the whole job ends.
pub const ROLLCALL_EVENT_END: c_int = 4;
/// From a hub: a rank asks for `programs` to be started. Accept or refuse; freeing the event refuses.
pub const ROLLCALL_EVENT_SPAWN: c_int = 5;
/// From a node: all its ranks have exited. From a hub: all nodes have finished or are lost.
pub const ROLLCALL_EVENT_FINISHED: c_int = 6;
/// From a hub: the spawn numbered `spawn` has failed, and the job goes on. Kill what is left of its
/// ranks, and count `status` in place of theirs. It is 0 if the parent was given an error.
pub const ROLLCALL_EVENT_SPAWN_ENDED: c_int = 7;

/// An event. Only the library makes one, so later versions may add fields. Ignore unknown kinds.
#[repr(C)]
pub struct EventRecord {
    /// One of ROLLCALL_EVENT_.
    pub kind: c_int,
    /// The exit status of the job, or of the spawn that ended.
    pub status: c_int,
    /// Never NULL, and always followed by a zero byte.
    pub text: *const c_char,
    /// The length of `text`. Output may hold zero bytes of its own.
    pub length: usize,
    /// The number of `programs`.
    pub program_count: usize,
    /// What to spawn, in rank order.
    pub programs: *const *const ProgramRecord,
    /// A spawn's number, the same in its ROLLCALL_EVENT_SPAWN and its ROLLCALL_EVENT_SPAWN_ENDED.
    pub spawn: u64,
}

/// What the pointers of an [`EventRecord`] lead into.
struct Backing {
    _text: Vec<u8>,
    programs: Vec<BackedProgram>,
    _program_pointers: Vec<*const ProgramRecord>,
    /// `None` unless it is a spawn that has not been refused.
    request: Option<SpawnRequest>,
}

struct SpawnRequest {
    hub: Weak<Hub>,
    id: u64,
    /// Of the new nodes, once the spawn is accepted.
    contact: Option<CString>,
}

impl SpawnRequest {
    fn hub(&self) -> Result<Arc<Hub>> {
        let freed = || ErrorKind::Ended.because("the event's hub has been freed");
        self.hub.upgrade().ok_or_else(freed)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // A launcher that knows nothing of spawning must not leave the rank waiting.
        if let Some(request) = &self.request
            && request.contact.is_none()
            && let Ok(hub) = request.hub()
        {
            hub.spawn_failed(request.id, "this launcher does not spawn");
        }
    }
}

type Event = Backed<EventRecord, Backing>;

impl Event {
    fn new(kind: c_int, text: &[u8], programs: Vec<BackedProgram>) -> Self {
        let terminated = [text, b"\0"].concat();
        let pointers: Vec<_> = programs
            .iter()
            .map(|program| &raw const program.record)
            .collect();
        Self {
            record: EventRecord {
                kind,
                status: 0,
                text: terminated.as_ptr().cast(),
                length: text.len(),
                program_count: pointers.len(),
                programs: pointers.as_ptr(),
                spawn: 0,
            },
            backing: Backing {
                _text: terminated,
                programs,
                _program_pointers: pointers,
                request: None,
            },
        }
    }

    fn with_text(kind: c_int, text: impl AsRef<[u8]>) -> Self {
        Self::new(kind, text.as_ref(), Vec::new())
    }

    fn end(status: c_int, message: &str) -> Self {
        let mut event = Self::with_text(ROLLCALL_EVENT_END, message);
        event.record.status = status;
        event
    }

    /// Fails if the spawn asks for something that the event has no field for.
    fn spawn(id: u64, request: &Spawn, hub: &Arc<Hub>) -> Result<Self> {
        let programs = request.programs.iter().map(BackedProgram::from_program);
        let mut event = Self::new(ROLLCALL_EVENT_SPAWN, b"", programs.collect::<Result<_>>()?);
        event.record.spawn = id;
        event.backing.request = Some(SpawnRequest {
            hub: Arc::downgrade(hub),
            id,
            contact: None,
        });
        Ok(event)
    }
}

/// `None` for a spawn that is refused here, which the hub's next event explains.
pub(super) fn from_hub(event: HubEvent, hub: &Arc<Hub>) -> Option<*mut EventRecord> {
    let event = match event {
        HubEvent::Message(text) => Event::with_text(ROLLCALL_EVENT_MESSAGE, text),
        HubEvent::Output { to_stdout, text } if to_stdout => {
            Event::with_text(ROLLCALL_EVENT_STDOUT, text)
        }
        HubEvent::Output { text, .. } => Event::with_text(ROLLCALL_EVENT_STDERR, text),
        HubEvent::End { status, message } => Event::end(status, &message),
        HubEvent::Spawn { id, request } => match Event::spawn(id, &request, hub) {
            Ok(event) => event,
            Err(error) => {
                hub.spawn_failed(id, &error.message);
                return None;
            }
        },
        HubEvent::SpawnEnded { id, status } => {
            let mut event = Event::with_text(ROLLCALL_EVENT_SPAWN_ENDED, "");
            event.record.spawn = id;
            event.record.status = status;
            event
        }
        HubEvent::Finished => Event::with_text(ROLLCALL_EVENT_FINISHED, ""),
    };
    Some(event.into_raw())
}

pub(super) fn from_node(event: NodeEvent) -> *mut EventRecord {
    let event = match event {
        NodeEvent::End {
            status,
            message,
            hub_knows,
        } => Event::end(status, if hub_knows { "" } else { &message }),
        NodeEvent::Finished => Event::with_text(ROLLCALL_EVENT_FINISHED, ""),
    };
    event.into_raw()
}

/// Turns the lack of an event into ROLLCALL_TIMEOUT.
pub(super) fn or_timeout<T>(event: Option<T>) -> Result<T> {
    event.ok_or_else(|| ErrorKind::Timeout.because("no event"))
}

/// How the ranks of `programs[program]` are to be dealt to hosts, in the words of mpirun's --map-by, such
/// as "ppr:1:node"; or "" if the spawn does not say. The string lives as long as the event. If you accept
/// a spawn without having asked for a mapping that it has, the user is told that it is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_mapping(
    event: *mut EventRecord,
    program: usize,
    mapping: Option<&mut MaybeUninit<*const c_char>>,
) -> c_int {
    let read = || {
        // SAFETY: the event is one of ours.
        let backing = &mut non_null(unsafe { Event::borrow(event) }, "event")?.backing;
        match backing.programs.get_mut(program) {
            Some(program) => Ok(program.read_mapping().as_ptr()),
            None => Err(invalid(format!("the event has no program {program}"))),
        }
    };
    guard(|| output(mapping, "mapping", read))
}

const NOT_A_SPAWN: &str = "the event is not a spawn that awaits an answer";

/// Accepts a spawn. `layout` places the ranks of all its programs; its own programs and universe are
/// ignored. Make a new node with `contact` for each host of the layout, and start the ranks as for a
/// job. `contact` lives as long as the event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_accept_spawn(
    event: *mut EventRecord,
    layout: Option<&LayoutRecord>,
    contact: Option<&mut MaybeUninit<*const c_char>>,
) -> c_int {
    let accept = || {
        // SAFETY: the event is one of ours.
        let backing = &mut non_null(unsafe { Event::borrow(event) }, "event")?.backing;
        // SAFETY: the layout is as the header describes it.
        let layout = unsafe { non_null(layout, "layout")?.read() }?;
        let request = match &mut backing.request {
            Some(request) if request.contact.is_none() => request,
            _ => return Err(invalid(NOT_A_SPAWN)),
        };
        let programs = backing.programs.iter();
        let sizes: Vec<_> = programs.map(|program| program.record.ranks).collect();
        let hub = request.hub()?;
        let contact = hub.spawned(request.id, layout.with_programs(&sizes)?)?;
        let mut programs = backing.programs.iter();
        if let Some(mapping) = programs.find_map(BackedProgram::unread_mapping) {
            hub.warn(&format!(
                "this launcher chooses the nodes of spawned ranks itself, and ignores the mapping {mapping:?}"
            ));
        }
        Ok(request.contact.insert(c_string(contact)).as_ptr())
    };
    guard(|| output(contact, "contact", accept))
}

/// Refuses a spawn, or takes back its acceptance if its ranks cannot be started. The rank's call fails,
/// and the reason comes back as a message for the user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_refuse_spawn(
    event: *mut EventRecord,
    reason: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the event is one of ours.
        let backing = &mut non_null(unsafe { Event::borrow(event) }, "event")?.backing;
        // SAFETY: the reason is a C string.
        let reason = unsafe { text(reason, "reason") }?;
        let request = backing.request.take().ok_or_else(|| invalid(NOT_A_SPAWN))?;
        request.hub()?.spawn_failed(request.id, reason);
        Ok(())
    })
}

/// Frees an event, and all that it points to. It may outlive its hub or node.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_free(event: *mut EventRecord) {
    // SAFETY: the event is one of ours.
    free(unsafe { Event::from_raw(event) });
}
