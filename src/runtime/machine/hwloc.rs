//! Scans the hardware with hwloc 2, which is loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::transport::system;

const SONAME: &str = "libhwloc.so.15";
/// A scan takes milliseconds, or several seconds where it wakes GPUs.
const SCAN_LIMIT: Duration = Duration::from_secs(60);
const TOPOLOGY_FLAG_INCLUDE_DISALLOWED: c_ulong = 1;
const TYPE_FILTER_KEEP_IMPORTANT: c_int = 3;

type Handle = *mut c_void;
type Init = unsafe extern "C" fn(*mut Handle) -> c_int;
type SetFlags = unsafe extern "C" fn(Handle, c_ulong) -> c_int;
type SetFilter = unsafe extern "C" fn(Handle, c_int) -> c_int;
type Load = unsafe extern "C" fn(Handle) -> c_int;
type Export = unsafe extern "C" fn(Handle, *mut *mut c_char, *mut c_int, c_ulong) -> c_int;
type Free = unsafe extern "C" fn(Handle, *mut c_char);
type Destroy = unsafe extern "C" fn(Handle);

/// The whole machine as XML, or `None` without hwloc.
pub fn scan() -> Option<String> {
    // hwloc moves its thread from CPU to CPU while it scans.
    match system::call_library(SCAN_LIMIT, || Ok(export_xml())) {
        Ok(xml) => xml,
        Err(error) => {
            tracing::warn!(%error, "going on without hwloc's scan of the hardware");
            None
        }
    }
}

fn export_xml() -> Option<String> {
    // hwloc 2.5 to 2.7.0 give `putenv` a string of their own as they load. Unloading them would leave
    // `environ` pointing at memory that is gone.
    let flags = RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: these are the signatures of hwloc 2, whose soname this is. The topology is used only
    // between its init and its destroy, and the XML is copied before it is freed.
    unsafe {
        let hwloc = Library::open(Some(SONAME), flags).ok()?;
        let init: Init = *hwloc.get("hwloc_topology_init").ok()?;
        let set_flags: SetFlags = *hwloc.get("hwloc_topology_set_flags").ok()?;
        let set_io_filter: SetFilter = *hwloc.get("hwloc_topology_set_io_types_filter").ok()?;
        let load: Load = *hwloc.get("hwloc_topology_load").ok()?;
        let export: Export = *hwloc.get("hwloc_topology_export_xmlbuffer").ok()?;
        let free: Free = *hwloc.get("hwloc_free_xmlbuffer").ok()?;
        let destroy: Destroy = *hwloc.get("hwloc_topology_destroy").ok()?;

        let mut topology = null_mut();
        if init(&mut topology) != 0 {
            return None;
        }
        set_flags(topology, TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
        set_io_filter(topology, TYPE_FILTER_KEEP_IMPORTANT);
        let mut xml = None;
        let (mut buffer, mut length) = (null_mut(), 0);
        if load(topology) == 0 && export(topology, &mut buffer, &mut length, 0) == 0 {
            xml = Some(CStr::from_ptr(buffer).to_string_lossy().into_owned());
            free(topology, buffer);
        }
        destroy(topology);
        xml
    }
}
