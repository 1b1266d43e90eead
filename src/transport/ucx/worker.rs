//! A UCX context and worker behind a safe interface: active messages to addresses, and a descriptor
//! that says when to make progress.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_void};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::slice;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::bindings::*;
use super::library::{self, error_with_warning};
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::util::chunks::Chunks;

/// The size of a message's header.
pub const HEADER_BYTES: usize = 16;
/// What fits one segment of UCX's TCP transport, beside the headers. More would be copied to be put together again.
/// Larger segments are faster, but abort a receiver that expects these, and so would need a new wire version.
pub const MAX_MESSAGE_BYTES: usize = (64 << 10) - 256;
const MESSAGE_ID: u32 = 0;
/// How long a worker that is stopping waits for its sends to leave.
const FLUSH_LIMIT: Duration = Duration::from_millis(250);
/// How many rounds of progress it then gives to the sends that it has cancelled.
const DRAIN_ROUNDS: usize = 100;

type Handler = *mut dyn FnMut(WorkerEvent<'_>);

/// What we share with UCX's callbacks. They run only inside our own calls.
#[derive(Default)]
struct CallbackState {
    /// Set during progress, which is when messages come. Taking them where they lie saves a copy.
    handler: Option<Handler>,
    /// A panic must not unwind through UCX, so it waits here and is resumed afterwards.
    panic: Option<Box<dyn Any + Send>>,
    failures: Vec<(ucp_ep_h, ucs_status_t)>,
}

/// A message on its way. UCX gathers its pieces.
struct PendingSend {
    header: [u8; HEADER_BYTES],
    iov: Vec<ucp_dt_iov>,
    _pieces: Chunks,
}

/// Something that [`Worker::progress`] found.
pub enum WorkerEvent<'a> {
    Message([u8; HEADER_BYTES], &'a [u8]),
    /// The endpoint to this address is gone.
    Failure(Bytes, Error),
}

pub struct Worker {
    api: &'static Api,
    context: ucp_context_h,
    worker: ucp_worker_h,
    callbacks: Box<RefCell<CallbackState>>,
    endpoints: BTreeMap<Bytes, ucp_ep_h>,
    address: Bytes,
    descriptor: RawFd,
}

// SAFETY: the worker is made for serialized use by any thread, and `&mut self` serializes it.
unsafe impl Send for Worker {}

impl Worker {
    /// Call this on a thread of its own: UCX's background thread inherits its blocked signals.
    pub fn start(settings: &Settings) -> Result<Self> {
        let api = library::load()?;
        let mut this = Self {
            api,
            context: null_mut(),
            worker: null_mut(),
            callbacks: Box::default(),
            endpoints: BTreeMap::new(),
            address: Bytes::new(),
            descriptor: -1,
        };
        let before = open_descriptors();
        this.make_context(settings)?;
        this.make_worker()?;
        for descriptor in open_descriptors().difference(&before) {
            // SAFETY: sets a flag that UCX leaves out. A number that has been closed since is harmless.
            unsafe { libc::fcntl(*descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        Ok(this)
    }

    /// What another worker needs to reach this one.
    pub fn address(&self) -> &Bytes {
        &self.address
    }

    /// Readable when there is progress to make, once [`Self::progress`] has armed it.
    pub fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    fn make_context(&mut self, settings: &Settings) -> Result<()> {
        let mut config = null_mut();
        // SAFETY: null asks for no prefix and no file.
        let status = unsafe {
            self.api
                .ucp_config_read(null_mut(), null_mut(), &mut config)
        };
        self.check("cannot read its settings", status)?;
        let choices = [
            (c"TLS", &*settings.ucx_tls),
            (c"NET_DEVICES", &settings.ucx_net_devices),
            // UCX's TCP transport completes a zero-copy send twice if its connection is reset, and then
            // aborts. So it is in 1.13 and still in 1.22 (`uct_tcp_ep_sendv`).
            // Without memory hooks there is no registration cache to make zero-copy pay anyway.
            (c"ZCOPY_THRESH", "inf"),
            // A blocking connect would hold up the event loop. A transport's settings are spelt with
            // or without its prefix, depending on the version.
            (c"CONN_NB", "y"),
            (c"TCP_CONN_NB", "y"),
            (c"TX_SEG_SIZE", "64k"),
            (c"TCP_TX_SEG_SIZE", "64k"),
        ];
        for (name, value) in choices.into_iter().filter(|(_, value)| !value.is_empty()) {
            let value = CString::new(value).unwrap_or_default();
            // SAFETY: UCX copies both strings.
            unsafe {
                self.api
                    .ucp_config_modify(config, name.as_ptr(), value.as_ptr())
            };
        }
        let features = (UCP_FEATURE_AM | UCP_FEATURE_WAKEUP).into();
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features,
            ..Default::default()
        };
        // SAFETY: the mask names only fields that are set, and the config is not used after its release.
        let status = unsafe {
            let status = self.api.ucp_init_version(
                UCP_API_MAJOR,
                UCP_API_MINOR,
                &params,
                config,
                &mut self.context,
            );
            self.api.ucp_config_release(config);
            status
        };
        self.check("cannot make a context", status)
    }

    fn make_worker(&mut self) -> Result<()> {
        let field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE.into();
        let params = ucp_worker_params_t {
            field_mask,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let fields = UCP_AM_HANDLER_PARAM_FIELD_ID
            | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | UCP_AM_HANDLER_PARAM_FIELD_CB
            | UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let handler = ucp_am_handler_param_t {
            field_mask: fields.into(),
            id: MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: self.callback_argument(),
        };
        let (mut address, mut length) = (null_mut(), 0);
        // SAFETY: each call gets what the one before made, the callback state outlives the worker, and the
        // address is copied before its release.
        unsafe {
            let status = self
                .api
                .ucp_worker_create(self.context, &params, &mut self.worker);
            self.check(
                "cannot make a worker (is the fabric out of contexts?)",
                status,
            )?;
            let status = self
                .api
                .ucp_worker_set_am_recv_handler(self.worker, &handler);
            self.check("cannot take messages", status)?;
            let status = self
                .api
                .ucp_worker_get_efd(self.worker, &mut self.descriptor);
            self.check("cannot wait for events", status)?;
            let status = self
                .api
                .ucp_worker_get_address(self.worker, &mut address, &mut length);
            self.check("has no address", status)?;
            self.address = Bytes::copy_from_slice(slice::from_raw_parts(address.cast(), length));
            self.api.ucp_worker_release_address(self.worker, address);
        }
        Ok(())
    }

    /// UCX's version, and the transports and devices that it uses.
    pub fn describe(&self) -> String {
        let mut text = vec![0u8; 64 << 10];
        // SAFETY: the stream writes only within the buffer, and the version is a static string.
        let version = unsafe {
            let stream = libc::fmemopen(text.as_mut_ptr().cast(), text.len() - 1, c"w".as_ptr());
            if !stream.is_null() {
                self.api.ucp_context_print_info(self.context, stream);
                libc::fclose(stream);
            }
            CStr::from_ptr(self.api.ucp_get_version_string()).to_string_lossy()
        };
        let text = String::from_utf8_lossy(&text);
        let devices = text
            .lines()
            .filter(|line| line.contains("resource"))
            .filter_map(|line| line.split_whitespace().last());
        format!("{version}: {}", devices.collect::<Vec<_>>().join(", "))
    }

    /// Sends a message, on an endpoint that is made if need be.
    pub fn send(
        &mut self,
        address: &Bytes,
        header: [u8; HEADER_BYTES],
        pieces: Chunks,
    ) -> Result<()> {
        let endpoint = self.endpoint(address)?;
        let describe = |piece: &Bytes| ucp_dt_iov {
            buffer: piece.as_ptr().cast_mut().cast(),
            length: piece.len(),
        };
        let iov: Vec<_> = pieces.iter().map(describe).collect();
        let pending = Box::into_raw(Box::new(PendingSend {
            header,
            iov,
            _pieces: pieces,
        }));
        let mut params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_USER_DATA
                | UCP_OP_ATTR_FIELD_FLAGS
                | UCP_OP_ATTR_FIELD_DATATYPE,
            flags: UCP_AM_SEND_FLAG_EAGER,
            datatype: UCP_DATATYPE_IOV.into(),
            user_data: pending.cast(),
            ..Default::default()
        };
        params.cb.send = Some(on_sent);
        // SAFETY: the pending send holds header and data until `on_sent` frees it. UCX calls that only if
        // it returns a request, so otherwise we free it here.
        unsafe {
            let PendingSend { header, iov, .. } = &*pending;
            let request = self.api.ucp_am_send_nbx(
                endpoint,
                MESSAGE_ID,
                header.as_ptr().cast(),
                HEADER_BYTES,
                iov.as_ptr().cast(),
                iov.len(),
                &params,
            );
            let Some(status) = status_of(request) else {
                return Ok(());
            };
            drop(Box::from_raw(pending));
            self.check("cannot send", status)
        }
    }

    /// Makes one round of progress. Returns whether the worker is idle, and will signal its descriptor.
    pub fn progress(&mut self, mut handle: impl FnMut(WorkerEvent<'_>)) -> bool {
        let handler: &mut dyn FnMut(WorkerEvent<'_>) = &mut handle;
        // SAFETY: only the lifetime changes, and the handler is taken out again right after the call.
        let handler: Handler = unsafe { std::mem::transmute(handler) };
        self.callbacks.borrow_mut().handler = Some(handler);
        // SAFETY: the worker is alive, and the callback state is not borrowed while callbacks may run.
        let events = unsafe { self.api.ucp_worker_progress(self.worker) };
        let state = self.callbacks.take();
        if let Some(panic) = state.panic {
            resume_unwind(panic);
        }
        let is_idle = events == 0 && state.failures.is_empty();
        for (endpoint, status) in state.failures {
            let is_failed = |_: &Bytes, known: &mut ucp_ep_h| *known == endpoint;
            let removed = self.endpoints.extract_if(.., is_failed).next();
            if let Some((address, _)) = removed {
                self.close(endpoint);
                let error = error_with_warning(self.status_text(status));
                handle(WorkerEvent::Failure(address, error));
            }
        }
        // SAFETY: the worker is alive.
        is_idle && unsafe { self.api.ucp_worker_arm(self.worker) } != UCS_ERR_BUSY
    }

    fn endpoint(&mut self, address: &Bytes) -> Result<ucp_ep_h> {
        if let Some(endpoint) = self.endpoints.get(address) {
            return Ok(*endpoint);
        }
        let params = ucp_ep_params_t {
            field_mask: (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(on_failure),
                arg: self.callback_argument(),
            },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the address comes from a node that holds the job's secret. UCX takes it on trust,
        // which is why a site has to allow UCX where we are root.
        let status = unsafe { self.api.ucp_ep_create(self.worker, &params, &mut endpoint) };
        self.check("no endpoint", status)?;
        self.endpoints.insert(address.clone(), endpoint);
        Ok(endpoint)
    }

    fn close(&self, endpoint: ucp_ep_h) {
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is out of our table, so it is closed once. A freed request still completes.
        unsafe {
            let request = self.api.ucp_ep_close_nbx(endpoint, &params);
            if status_of(request).is_none() {
                self.api.ucp_request_free(request);
            }
        }
    }

    /// Makes progress until no send is pending, UCX's own included.
    fn flush(&mut self) {
        let began = Instant::now();
        // A peer's request may arrive during one flush, so only one that has nothing to do counts.
        while began.elapsed() < FLUSH_LIMIT {
            // SAFETY: the worker is alive, and a request is used only until it is freed.
            unsafe {
                let request = self
                    .api
                    .ucp_worker_flush_nbx(self.worker, &ucp_request_param_t::default());
                if status_of(request).is_some() {
                    return;
                }
                while self.api.ucp_request_check_status(request) == UCS_INPROGRESS
                    && began.elapsed() < FLUSH_LIMIT
                {
                    if self.progress(|_| {}) {
                        std::thread::sleep(Duration::from_micros(100));
                    }
                }
                self.api.ucp_request_free(request);
            }
        }
    }

    fn callback_argument(&self) -> *mut c_void {
        (&raw const *self.callbacks).cast_mut().cast()
    }

    fn status_text(&self, status: ucs_status_t) -> String {
        // SAFETY: UCX returns a static string for any status.
        unsafe { CStr::from_ptr(self.api.ucs_status_string(status)) }
            .to_string_lossy()
            .into_owned()
    }

    fn check(&self, what: &str, status: ucs_status_t) -> Result<()> {
        if status == UCS_OK {
            Ok(())
        } else {
            Err(error_with_warning(format!(
                "{what}: {}",
                self.status_text(status)
            )))
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.worker.is_null() {
            // UCX 1.13 aborts the process if it has to cancel its own reply to a peer's first message.
            self.flush();
            for endpoint in std::mem::take(&mut self.endpoints).into_values() {
                self.close(endpoint);
            }
            // Lets cancelled sends give their buffers back.
            for _ in 0..DRAIN_ROUNDS {
                if self.progress(|_| {}) {
                    break;
                }
            }
            self.flush();
            // SAFETY: nothing uses the worker after this.
            unsafe { self.api.ucp_worker_destroy(self.worker) };
        }
        if !self.context.is_null() {
            // SAFETY: its only worker is gone.
            unsafe { self.api.ucp_cleanup(self.context) };
        }
    }
}

/// The status of a call that is over, or `None` if it returned a request.
fn status_of(pointer: ucs_status_ptr_t) -> Option<ucs_status_t> {
    (isize::from(UCS_ERR_LAST)..=0)
        .contains(&(pointer as isize))
        .then_some(pointer as ucs_status_t)
}

fn open_descriptors() -> BTreeSet<RawFd> {
    let names: Vec<_> = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    // The listing's own descriptor is closed by now.
    names
        .iter()
        .filter(|path| path.is_symlink())
        .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
        .collect()
}

unsafe extern "C" fn on_message(
    callbacks: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    params: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is our callback state, whose handler is alive while it is there. UCX's pointers are valid
    // for the stated lengths, but for a rendezvous, which we never start.
    unsafe {
        let is_rendezvous = (*params).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
        if is_rendezvous || header_length != HEADER_BYTES || data.is_null() {
            return UCS_OK;
        }
        let header = header.cast::<[u8; HEADER_BYTES]>().read();
        let event = WorkerEvent::Message(header, slice::from_raw_parts(data.cast(), length));
        if let Ok(mut state) = (*callbacks.cast::<RefCell<CallbackState>>()).try_borrow_mut()
            && let Some(handler) = state.handler
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| (*handler)(event)))
        {
            state.handler = None;
            state.panic = Some(panic);
        }
    }
    UCS_OK
}

unsafe extern "C" fn on_failure(callbacks: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the argument is our callback state.
    let callbacks = unsafe { &*callbacks.cast::<RefCell<CallbackState>>() };
    if let Ok(mut callbacks) = callbacks.try_borrow_mut() {
        callbacks.failures.push((endpoint, status));
    }
}

/// A send that failed is also reported as a failure of its endpoint.
unsafe extern "C" fn on_sent(request: *mut c_void, _: ucs_status_t, pending: *mut c_void) {
    // SAFETY: this is the pending send that `send` leaked, and UCX is done with it and with the request.
    unsafe {
        drop(Box::from_raw(pending.cast::<PendingSend>()));
        if let Ok(api) = library::load() {
            api.ucp_request_free(request);
        }
    }
}
