//! Makes one job of a heterogeneous step. srun announces each component on a thread of its own.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rollcall::{ErrorKind, Result};

use super::Step;
use crate::host::Component;

/// The threads start together, but each first asks slurmctld a question.
const PATIENCE: Duration = Duration::from_secs(120);

type Waiting = (Component, Sender<Arc<Step>>);

/// Waits until the components cover every rank. The last to come builds the step for all.
pub fn gather(component: Component, build: impl FnOnce(&[Component]) -> Step) -> Result<Arc<Step>> {
    static WAITING: Mutex<Vec<Waiting>> = Mutex::new(Vec::new());
    let size = component.layout.size() as usize;
    let (sender, receiver) = channel();
    {
        let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
        // A daemon sees many steps, and one of them may have been left incomplete.
        waiting.retain(|(other, _)| {
            (other.job, other.id.step()) == (component.job, component.id.step())
        });
        waiting.push((component, sender));
        if waiting
            .iter()
            .map(|(component, _)| component.ranks.len())
            .sum::<usize>()
            >= size
        {
            waiting.sort_by_key(|(component, _)| component.ranks.start);
            let (components, senders): (Vec<_>, Vec<_>) = waiting.drain(..).unzip();
            let step = Arc::new(build(&components));
            // The references must all belong to components, so that the last of those ends the step.
            for (sender, step) in senders.iter().zip(std::iter::repeat_n(step, senders.len())) {
                let _ = sender.send(step);
            }
        }
    }
    let missing = |_| {
        ErrorKind::Timeout.because("srun did not launch all components of the heterogeneous step")
    };
    receiver.recv_timeout(PATIENCE).map_err(missing)
}
