//! What a node knows of its hub: whether it has answered, whether it is gone, and how long to bear
//! its silence.

use std::time::Duration;

use crate::error::{Error, ErrorKind};
use crate::link::Outage;
use crate::util::time::Time;

/// A node that has nothing left to do waits until it is this old for a hub that has never answered.
pub const UNANSWERED_LIMIT: Time = Duration::from_secs(1);

/// Why no rank can join. A step whose ranks never try is not affected.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// There never was a hub, and the launcher knows why.
    NoHub(Error),
    /// The hub is gone, so only this node can say so.
    HubLost(Error),
    /// This node cannot serve ranks, and the hub is to say so.
    Unfit(Error),
}

#[derive(Debug)]
pub struct Uplink {
    relies_on_scheduler: bool,
    timeout: Duration,
    is_welcomed: bool,
    refusal: Option<Refusal>,
    /// Topics and lines that only matter once a rank joins.
    warnings: Vec<(&'static str, String)>,
}

impl Uplink {
    pub fn new(relies_on_scheduler: bool, timeout: Duration) -> Self {
        Self {
            relies_on_scheduler,
            timeout,
            is_welcomed: false,
            refusal: None,
            warnings: Vec::new(),
        }
    }

    pub fn is_welcomed(&self) -> bool {
        self.is_welcomed
    }

    pub fn set_welcomed(&mut self) {
        self.is_welcomed = true;
    }

    pub fn set_absent(&mut self) {
        let error = ErrorKind::Unreachable.because("the launcher could not start rollcall");
        self.refuse(Refusal::NoHub(error));
    }

    /// Only the first cause counts.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.refusal.get_or_insert(refusal);
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub fn defer_warning(&mut self, topic: &'static str, text: String) {
        if self.warnings.iter().all(|(other, _)| *other != topic) {
            self.warnings.push((topic, text));
        }
    }

    pub fn take_warnings(&mut self) -> Vec<(&'static str, String)> {
        std::mem::take(&mut self.warnings)
    }

    /// When to give the hub up in an outage, if a rank has needed us since `needed_since`.
    ///
    /// Without a scheduler nothing else would end the ranks, so the outage itself is enough.
    pub fn deadline(&self, outage: &Outage, needed_since: Option<Time>) -> Option<Time> {
        if !self.relies_on_scheduler {
            return Some(Time::ZERO);
        }
        Some(needed_since? + outage.patience(self.timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seconds;

    #[test]
    fn under_a_scheduler_an_outage_counts_only_while_a_rank_waits() {
        let outage = |is_refused| Outage {
            is_refused,
            attempts: String::new(),
        };
        let (alone, scheduled) = (
            Uplink::new(false, seconds(300)),
            Uplink::new(true, seconds(300)),
        );
        let since = Some(seconds(1000));
        assert_eq!(alone.deadline(&outage(false), None), Some(Time::ZERO));
        assert_eq!(scheduled.deadline(&outage(false), None), None);
        assert_eq!(
            scheduled.deadline(&outage(false), since),
            Some(seconds(1300))
        );
        assert_eq!(
            scheduled.deadline(&outage(true), since),
            Some(seconds(1002))
        );
    }
}
