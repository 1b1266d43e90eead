//! The few fields that we read from Slurm's records, and the calls that take a step's id.
//!
//! Each structure here is only the head of Slurm's, as far as we need it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice::from_raw_parts;

use rollcall::error::invalid;
use rollcall::{HostList, Layout, Result};

use super::{Host, failed, function};

/// Slurm's "no value".
const NONE: u32 = 0xffff_fffe;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Numbers {
    job: u32,
    component: u32,
    step: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueNumbers {
    unique: u64,
    numbers: Numbers,
}

/// The id of a step, in this release's shape.
#[derive(Clone, Copy)]
pub enum StepId {
    Before2411(Numbers),
    Since2411(UniqueNumbers),
}

impl StepId {
    fn numbers(&self) -> &Numbers {
        match self {
            Self::Before2411(numbers) | Self::Since2411(UniqueNumbers { numbers, .. }) => numbers,
        }
    }

    /// The job's number. Each component of a heterogeneous job has its own.
    pub fn job(&self) -> u32 {
        self.numbers().job
    }

    /// The step's number.
    pub fn step(&self) -> u32 {
        self.numbers().step
    }

    pub(super) fn as_pointer(&self) -> *const c_void {
        match self {
            Self::Before2411(id) => std::ptr::from_ref(id).cast(),
            Self::Since2411(id) => std::ptr::from_ref(id).cast(),
        }
    }
}

#[repr(C)]
struct StepInformation<Id> {
    leader: u32,
    first_rank: u32,
    id: Id,
    layout: *const c_void,
}

#[repr(C)]
struct StepRecord<Id> {
    _pointers: [*const c_void; 2],
    _state: c_int,
    _condition: libc::pthread_cond_t,
    _mutex: libc::pthread_mutex_t,
    id: Id,
}

/// The part of a step's layout that every release has. What comes before it varies.
#[repr(C)]
struct Placement {
    nodes: u32,
    hosts: *const c_char,
    _plane: u16,
    _protocol: u16,
    counts: *const u16,
    size: u32,
    _distribution: u32,
    ranks: *const *const u32,
}

/// What the task hook is told.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Task {
    _client: *const c_void,
    /// Across all components.
    pub rank: u32,
    /// Its number on this node.
    pub local: c_int,
}

/// Reads the task hook's argument.
pub unsafe fn task(information: *const c_void) -> Task {
    // SAFETY: the record starts this way in every release.
    unsafe { *information.cast() }
}

/// What srun is about to launch: a step, or one component of a heterogeneous step.
pub struct Component {
    pub id: StepId,
    /// The job that the user knows: the first of a heterogeneous job.
    pub job: u32,
    /// Of all components together.
    pub layout: Layout,
    /// The layout's hosts, in Slurm's short form.
    pub hosts: String,
    /// The ranks of this component.
    pub ranks: std::ops::Range<u32>,
}

impl Host {
    /// Reads the prefork hook's argument.
    pub unsafe fn step_of_record(&self, record: *const c_void) -> StepId {
        // SAFETY: the record starts this way in every release.
        unsafe {
            match self.release.since(24, 11) {
                true => StepId::Since2411((*record.cast::<StepRecord<_>>()).id),
                false => StepId::Before2411((*record.cast::<StepRecord<_>>()).id),
            }
        }
    }

    /// Reads the prelaunch hook's argument.
    pub unsafe fn component(&self, information: *const c_void) -> Result<Component> {
        // SAFETY: the shapes are this release's. A layout has a count and that many ranks for each node.
        let (id, leader, first_rank, hosts, nodes) = unsafe {
            let (id, leader, first_rank, layout) = if self.release.since(24, 11) {
                let step = &*information.cast::<StepInformation<_>>();
                (
                    StepId::Since2411(step.id),
                    step.leader,
                    step.first_rank,
                    step.layout,
                )
            } else {
                let step = &*information.cast::<StepInformation<_>>();
                (
                    StepId::Before2411(step.id),
                    step.leader,
                    step.first_rank,
                    step.layout,
                )
            };
            let placement = self
                .placement(layout)
                .ok_or_else(|| invalid("Slurm gave no layout for the step"))?;
            let mut nodes = vec![u32::MAX; placement.size as usize];
            for node in 0..placement.nodes as usize {
                for rank in from_raw_parts(
                    *placement.ranks.add(node),
                    usize::from(*placement.counts.add(node)),
                ) {
                    *nodes
                        .get_mut(*rank as usize)
                        .ok_or_else(|| invalid("Slurm's layout has too many ranks"))? = node as u32;
                }
            }
            (
                id,
                leader,
                first_rank,
                CStr::from_ptr(placement.hosts)
                    .to_string_lossy()
                    .into_owned(),
                nodes,
            )
        };
        let layout = Layout::new(HostList::parse(&hosts)?, &nodes)?;
        let ranks = if first_rank == NONE {
            0..layout.size()
        } else {
            first_rank..first_rank + self.size_of(&id)?
        };
        let job = if leader == NONE || leader == 0 {
            id.job()
        } else {
            leader
        };
        Ok(Component {
            id,
            job,
            layout,
            hosts,
            ranks,
        })
    }

    unsafe fn placement<'a>(&self, layout: *const c_void) -> Option<&'a Placement> {
        const POINTER: usize = size_of::<usize>();
        // Fields that came and went: a front end's name, CPU counts (two arrays and a number), aliases.
        let skipped = match (self.release.since(23, 11), self.release.since(25, 5)) {
            (false, _) => POINTER,
            (true, false) => 5 * POINTER,
            (true, true) => 4 * POINTER,
        };
        // SAFETY: the caller passes null or one of this release's layouts.
        let placement = (!layout.is_null())
            .then(|| unsafe { &*layout.byte_add(skipped).cast::<Placement>() })?;
        (!placement.hosts.is_null() && !placement.counts.is_null() && !placement.ranks.is_null())
            .then_some(placement)
    }

    /// The ranks in one component. The hook is shown only the whole step, so we ask the controller.
    fn size_of(&self, component: &StepId) -> Result<u32> {
        // SAFETY: both functions are public, and the same in every release.
        unsafe {
            let get: unsafe extern "C" fn(*const c_void) -> *mut c_void =
                function(c"slurm_job_step_layout_get")?;
            let free: unsafe extern "C" fn(*mut c_void) = function(c"slurm_job_step_layout_free")?;
            let layout = get(component.as_pointer());
            let cause = format!("Slurm's error {}", nix::errno::Errno::last_raw());
            let size = self.placement(layout).map(|placement| placement.size);
            free(layout);
            size.ok_or_else(|| failed("slurmctld did not describe a component of the step")(cause))
        }
    }

    /// Has the controller kill a step. One that has just ended is no matter, so failures are ignored.
    pub fn kill(&self, id: &StepId, as_failure: bool) {
        const NOT_A_FAILURE: u16 = 1 << 10;
        let (name, signal) = (c"slurm_kill_job_step", libc::SIGKILL as u16);
        let flags = if as_failure { 0 } else { NOT_A_FAILURE };
        // SAFETY: each signature is that of its releases.
        let _ = unsafe {
            if self.release.since(25, 11) {
                function::<unsafe extern "C" fn(*const c_void, u16, u16) -> c_int>(name)
                    .map(|kill| kill(id.as_pointer(), signal, flags))
            } else if self.release.since(23, 11) {
                function::<unsafe extern "C" fn(u32, u32, u16, u16) -> c_int>(name)
                    .map(|kill| kill(id.job(), id.step(), signal, flags))
            } else {
                function::<unsafe extern "C" fn(u32, u32, u16) -> c_int>(name)
                    .map(|kill| kill(id.job(), id.step(), signal))
            }
        };
    }
}

#[cfg(all(test, target_arch = "x86_64", target_env = "gnu"))]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn fields_are_where_a_c_compiler_puts_them_in_slurm() {
        assert_eq!((size_of::<Numbers>(), size_of::<UniqueNumbers>()), (12, 24));
        assert_eq!(offset_of!(StepInformation<Numbers>, layout), 24);
        assert_eq!(offset_of!(StepInformation<UniqueNumbers>, layout), 32);
        assert_eq!(
            [
                offset_of!(StepRecord<Numbers>, id),
                offset_of!(StepRecord<UniqueNumbers>, id)
            ],
            [112; 2]
        );
        assert_eq!(
            [
                offset_of!(Placement, counts),
                offset_of!(Placement, size),
                offset_of!(Placement, ranks)
            ],
            [24, 32, 40]
        );
        assert_eq!(offset_of!(Task, rank), 8);
    }
}
