//! Makes one job of a heterogeneous step. srun announces each component on a thread of its own.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rollcall::{ErrorKind, Result};

use super::Step;
use crate::api::Component;

/// The threads start together, but each first asks slurmctld a question.
const GATHER_TIMEOUT: Duration = Duration::from_secs(120);

/// The components that have been announced, each with the way to its thread.
static WAITING: Mutex<Vec<(Component, Sender<Arc<Step>>)>> = Mutex::new(Vec::new());

/// Waits until the components cover every rank. The last to come builds the step for all.
pub fn gather(component: Component, build: impl FnOnce(&[Component]) -> Step) -> Result<Arc<Step>> {
    let size = component.layout.size() as usize;
    let (sender, receiver) = channel();
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    // A daemon sees many steps, and one of them may have been left incomplete.
    waiting
        .retain(|(other, _)| other.job == component.job && other.id.step() == component.id.step());
    waiting.push((component, sender));
    let covered: usize = waiting.iter().map(|(other, _)| other.ranks.len()).sum();
    if covered >= size {
        waiting.sort_by_key(|(other, _)| other.ranks.start);
        let (components, senders): (Vec<_>, Vec<_>) = waiting.drain(..).unzip();
        let step = Arc::new(build(&components));
        // The references must all belong to components, so that the last of those ends the step.
        let references = std::iter::repeat_n(step, senders.len());
        for (sender, step) in senders.iter().zip(references) {
            // A component that has given up waiting needs no answer.
            let _ = sender.send(step);
        }
    }
    drop(waiting);
    receiver.recv_timeout(GATHER_TIMEOUT).map_err(|_| {
        ErrorKind::Timeout.because("srun did not launch all components of the heterogeneous step")
    })
}
