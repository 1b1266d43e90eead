//! The few fields that we read from Slurm's records, and the calls that take a step's id.
//!
//! Each structure here is only the head of Slurm's, as far as we need it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice::from_raw_parts;

use rollcall::support::invalid;
use rollcall::{HostList, Layout, Rank, Result};

use super::{Slurm, failed, function};

/// Slurm's `NO_VAL`.
const NO_VALUE: u32 = 0xffff_fffe;
/// The number of the step that runs salloc's shell under `use_interactive_step`.
const INTERACTIVE_STEP: u32 = 0xffff_fffa;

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

    /// Whether this is salloc's shell. It is the one step for which srun calls our hook and slurmstepd
    /// does not; the batch and extern steps have no srun.
    pub fn is_interactive(&self) -> bool {
        self.step() == INTERACTIVE_STEP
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

/// The fields of a step's layout that every release has. What comes before them varies.
#[repr(C)]
struct LayoutRecord {
    nodes: u32,
    hosts: *const c_char,
    _plane: u16,
    _protocol: u16,
    counts: *const u16,
    size: u32,
    _distribution: u32,
    ranks: *const *const u32,
}

/// The task hook's argument.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Task {
    _client: *const c_void,
    /// Across all components.
    rank: u32,
    /// Its number on this node.
    local: c_int,
}

impl Task {
    /// # Safety
    /// `information` is the task hook's argument.
    pub unsafe fn read(information: *const c_void) -> Self {
        // SAFETY: the record starts this way in every release.
        unsafe { *information.cast() }
    }

    /// Its rank among all components of the step.
    pub fn rank(&self) -> Rank {
        Rank(self.rank)
    }

    /// Its number among the step's tasks on this node.
    pub fn local_id(&self) -> u32 {
        self.local as u32
    }
}

/// What srun is about to launch: a step, or one component of a heterogeneous step.
pub struct Component {
    pub id: StepId,
    /// The job that the user knows: the first of a heterogeneous job.
    pub job: u32,
    /// Of all components together.
    pub layout: Layout,
    /// The ranks of this component.
    pub ranks: std::ops::Range<u32>,
}

impl<Id: Copy> StepInformation<Id> {
    /// A copy of the record, with its id in the shape that serves every release.
    fn with_id(&self, wrap: fn(Id) -> StepId) -> StepInformation<StepId> {
        StepInformation {
            leader: self.leader,
            first_rank: self.first_rank,
            id: wrap(self.id),
            layout: self.layout,
        }
    }
}

impl LayoutRecord {
    /// # Safety
    /// It is Slurm's own, with a count and that many ranks for each node.
    unsafe fn to_layout(&self) -> Result<Layout> {
        let mut node_of = vec![u32::MAX; self.size as usize];
        for node in 0..self.nodes {
            // SAFETY: the caller vouches for both arrays.
            let ranks = unsafe {
                let count = *self.counts.add(node as usize);
                from_raw_parts(*self.ranks.add(node as usize), usize::from(count))
            };
            for rank in ranks {
                let Some(place) = node_of.get_mut(*rank as usize) else {
                    return Err(invalid("Slurm's layout has too many ranks"));
                };
                *place = node;
            }
        }
        // SAFETY: the host list is a C string.
        let hosts = unsafe { CStr::from_ptr(self.hosts) }.to_string_lossy();
        Layout::new(HostList::parse(&hosts)?, &node_of)
    }
}

impl Slurm {
    /// # Safety
    /// `record` is the prefork hook's argument.
    pub unsafe fn step_of_record(&self, record: *const c_void) -> StepId {
        // SAFETY: the record starts this way in every release.
        unsafe {
            if self.release.since(24, 11) {
                StepId::Since2411((*record.cast::<StepRecord<_>>()).id)
            } else {
                StepId::Before2411((*record.cast::<StepRecord<_>>()).id)
            }
        }
    }

    /// # Safety
    /// `information` is the prelaunch hook's argument.
    pub unsafe fn component(&self, information: *const c_void) -> Result<Component> {
        // SAFETY: the shape is this release's.
        let step = unsafe {
            if self.release.since(24, 11) {
                (*information.cast::<StepInformation<_>>()).with_id(StepId::Since2411)
            } else {
                (*information.cast::<StepInformation<_>>()).with_id(StepId::Before2411)
            }
        };
        // SAFETY: the layout is Slurm's own, and outlives the hook.
        let layout = unsafe {
            match self.placement(step.layout) {
                Some(placement) => placement.to_layout()?,
                None => return Err(invalid("Slurm gave no layout for the step")),
            }
        };
        let ranks = match step.first_rank {
            NO_VALUE => 0..layout.size(),
            first => first..first + self.size_of(&step.id)?,
        };
        let job = match step.leader {
            0 | NO_VALUE => step.id.job(),
            leader => leader,
        };
        Ok(Component {
            id: step.id,
            job,
            layout,
            ranks,
        })
    }

    /// # Safety
    /// `layout` is null or one of this release's step layouts, and outlives the result.
    unsafe fn placement<'a>(&self, layout: *const c_void) -> Option<&'a LayoutRecord> {
        if layout.is_null() {
            return None;
        }
        // Fields that came and went: a front end's name, CPU counts (two arrays and a number), aliases.
        let pointers_before = if self.release.since(25, 5) {
            4
        } else if self.release.since(23, 11) {
            5
        } else {
            1
        };
        // SAFETY: the caller vouches for the layout.
        let placement: &LayoutRecord =
            unsafe { &*layout.cast::<usize>().add(pointers_before).cast() };
        let is_whole =
            !placement.hosts.is_null() && !placement.counts.is_null() && !placement.ranks.is_null();
        is_whole.then_some(placement)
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
    ///
    /// This can block for long, and must not be called from `fini`. Slurm 24.11.6, 24.11.7 and 25.05.0
    /// to 25.05.3 hold the lock of their authentication there, and abort if the same thread asks again.
    pub fn kill(&self, id: &StepId, as_failure: bool) {
        const NAME: &CStr = c"slurm_kill_job_step";
        const SIGNAL: u16 = libc::SIGKILL as u16;
        const KILL_NO_SIG_FAIL: u16 = 1 << 10;
        type Since2511 = unsafe extern "C" fn(*const c_void, u16, u16) -> c_int;
        type Since2311 = unsafe extern "C" fn(u32, u32, u16, u16) -> c_int;
        type Before2311 = unsafe extern "C" fn(u32, u32, u16) -> c_int;
        let flags = if as_failure { 0 } else { KILL_NO_SIG_FAIL };
        // SAFETY: each signature is that of its releases.
        unsafe {
            if self.release.since(25, 11) {
                if let Ok(kill) = function::<Since2511>(NAME) {
                    kill(id.as_pointer(), SIGNAL, flags);
                }
            } else if self.release.since(23, 11) {
                if let Ok(kill) = function::<Since2311>(NAME) {
                    kill(id.job(), id.step(), SIGNAL, flags);
                }
            } else if let Ok(kill) = function::<Before2311>(NAME) {
                kill(id.job(), id.step(), SIGNAL);
            }
        }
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
                offset_of!(LayoutRecord, counts),
                offset_of!(LayoutRecord, size),
                offset_of!(LayoutRecord, ranks)
            ],
            [24, 32, 40]
        );
        assert_eq!(offset_of!(Task, rank), 8);
    }
}
