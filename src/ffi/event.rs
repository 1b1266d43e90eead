//! The event object: what a hub or a node asks of its launcher.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;
use std::sync::{Arc, Weak};

use super::error::{free, guard};
use super::hub::LayoutRecord;
use super::pointer::{Backed, Strings, c_string, given, output, text};
use crate::error::{Error, ErrorKind, Result, invalid};
use crate::{Hub, HubEvent, NodeEvent, Program};

/// From a hub: show `text` to the user, as one line.
pub const ROLLCALL_EVENT_MESSAGE: c_int = 1;
/// From a hub: write `text` to stdout as it is.
pub const ROLLCALL_EVENT_STDOUT: c_int = 2;
/// From a hub: write `text` to stderr as it is.
pub const ROLLCALL_EVENT_STDERR: c_int = 3;
/// The job was ended: show `text` unless it is empty, kill the ranks, and exit with `status`, which may
/// be 0. A node's text is empty unless it has lost its hub, so the user sees the reason once.
pub const ROLLCALL_EVENT_END: c_int = 4;
/// From a hub: a rank asks for `programs` to be started. Accept or refuse; freeing the event refuses.
pub const ROLLCALL_EVENT_SPAWN: c_int = 5;
/// From a node: all its ranks have exited. From a hub: all nodes have finished or are lost.
pub const ROLLCALL_EVENT_FINISHED: c_int = 6;

/// An event. Only the library makes one, so later versions may add fields. Ignore unknown kinds.
#[repr(C)]
pub struct EventRecord {
    /// One of ROLLCALL_EVENT_.
    pub kind: c_int,
    /// The job's exit status.
    pub status: c_int,
    /// Never NULL, and always followed by a zero byte.
    pub text: *const c_char,
    /// The length of `text`. Output may hold zero bytes of its own.
    pub length: usize,
    /// The number of `programs`.
    pub program_count: usize,
    /// What to spawn, in rank order.
    pub programs: *const *const ProgramRecord,
}

/// One program of a spawn.
#[repr(C)]
pub struct ProgramRecord {
    /// The number of ranks.
    pub ranks: u32,
    /// The executable and its arguments, up to a NULL.
    pub command: *const *mut c_char,
    /// NAME=value strings up to a NULL, to set on top of those that the job was launched with.
    pub environment: *const *mut c_char,
    /// The working directory, or NULL.
    pub directory: *const c_char,
    /// The hosts that it may run on, up to a NULL; any host if there is none.
    pub hosts: *const *mut c_char,
}

type BackedProgram = Backed<ProgramRecord, ([Strings; 3], Option<CString>)>;
type Event = Backed<EventRecord, Backing>;

#[derive(Default)]
struct Backing {
    text: Vec<u8>,
    programs: Vec<BackedProgram>,
    pointers: Vec<*const ProgramRecord>,
    /// A spawn that has had no answer.
    request: Option<(Weak<Hub>, u64)>,
    contact: CString,
}

impl Backing {
    fn request(&self) -> Result<(Arc<Hub>, u64)> {
        let (hub, id) = self
            .request
            .as_ref()
            .ok_or_else(|| invalid("the event is not a spawn that awaits an answer"))?;
        Ok((
            hub.upgrade()
                .ok_or_else(|| ErrorKind::Ended.because("the event's hub has been freed"))?,
            *id,
        ))
    }

    fn refuse(&mut self, reason: &str) -> Result<()> {
        let (hub, id) = self.request()?;
        hub.spawn_failed(id, reason);
        self.request = None;
        Ok(())
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // A launcher that knows nothing of spawning must not leave the rank waiting.
        if self.request.is_some() {
            let _ = self.refuse("this launcher does not spawn");
        }
    }
}

fn backed(program: &Program) -> BackedProgram {
    let variables = program
        .environment
        .iter()
        .map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
    let command = Strings::new(program.command.iter().map(|word| word.as_bytes()));
    let (environment, hosts) = (
        Strings::new(variables),
        Strings::new(program.hosts.iter().map(String::as_str)),
    );
    let directory = program
        .directory
        .as_ref()
        .map(|directory| c_string(directory.as_bytes()));
    let record = ProgramRecord {
        ranks: program.ranks,
        command: command.as_pointer(),
        environment: environment.as_pointer(),
        directory: directory
            .as_ref()
            .map_or(null(), |directory| directory.as_ptr()),
        hosts: hosts.as_pointer(),
    };
    Backed {
        record,
        backing: ([command, environment, hosts], directory),
    }
}

fn give(kind: c_int, status: c_int, text: &[u8], mut backing: Backing) -> *mut EventRecord {
    backing.text = [text, b"\0"].concat();
    backing.pointers = backing
        .programs
        .iter()
        .map(|program| &raw const program.record)
        .collect();
    let (programs, program_count) = (backing.pointers.as_ptr(), backing.pointers.len());
    let record = EventRecord {
        kind,
        status,
        text: backing.text.as_ptr().cast(),
        length: text.len(),
        program_count,
        programs,
    };
    Event { record, backing }.give()
}

fn none() -> Error {
    ErrorKind::Timeout.because("no event")
}

pub(super) fn from_hub(event: Option<HubEvent>, hub: &Arc<Hub>) -> Result<*mut EventRecord> {
    let mut backing = Backing::default();
    Ok(match event.ok_or_else(none)? {
        HubEvent::Message(text) => give(ROLLCALL_EVENT_MESSAGE, 0, text.as_bytes(), backing),
        HubEvent::Output {
            to_stdout: true,
            text,
        } => give(ROLLCALL_EVENT_STDOUT, 0, &text, backing),
        HubEvent::Output {
            to_stdout: false,
            text,
        } => give(ROLLCALL_EVENT_STDERR, 0, &text, backing),
        HubEvent::End { status, message } => {
            give(ROLLCALL_EVENT_END, status, message.as_bytes(), backing)
        }
        HubEvent::Spawn { id, request } => {
            backing.programs = request.programs.iter().map(backed).collect();
            backing.request = Some((Arc::downgrade(hub), id));
            give(ROLLCALL_EVENT_SPAWN, 0, b"", backing)
        }
        HubEvent::SpawnEnded { .. } => return Err(none()),
        HubEvent::Finished => give(ROLLCALL_EVENT_FINISHED, 0, b"", backing),
    })
}

pub(super) fn from_node(event: Option<NodeEvent>) -> Result<*mut EventRecord> {
    Ok(match event.ok_or_else(none)? {
        NodeEvent::End {
            status,
            message,
            hub_knows,
        } => give(
            ROLLCALL_EVENT_END,
            status,
            if hub_knows { b"" } else { message.as_bytes() },
            Backing::default(),
        ),
        NodeEvent::Finished => give(ROLLCALL_EVENT_FINISHED, 0, b"", Backing::default()),
    })
}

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
        // SAFETY: the event is one of ours, and the layout is as the header describes it.
        let (event, layout) = unsafe {
            (
                given(Event::borrow(event), "event")?,
                given(layout, "layout")?.read()?,
            )
        };
        let backing = &mut event.backing;
        let (hub, id) = backing.request()?;
        let sizes: Vec<_> = backing
            .programs
            .iter()
            .map(|program| program.record.ranks)
            .collect();
        backing.contact = c_string(hub.spawned(id, layout.with_programs(&sizes)?)?);
        backing.request = None;
        Ok(backing.contact.as_ptr())
    };
    guard(|| output(contact, "contact", accept))
}

/// Refuses a spawn. The rank's call fails, and the reason comes back as a message for the user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_refuse_spawn(
    event: *mut EventRecord,
    reason: *const c_char,
) -> c_int {
    // SAFETY: the event is one of ours, and the reason is a C string.
    guard(|| unsafe {
        given(Event::borrow(event), "event")?
            .backing
            .refuse(text(reason, "reason")?)
    })
}

/// Frees an event, and all that it points to. It may outlive its hub or node.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rollcall_event_free(event: *mut EventRecord) {
    // SAFETY: the event is one of ours.
    free(unsafe { Event::take(event) });
}
