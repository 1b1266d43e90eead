//! Tells a process that is gone from one that is only cut off. Only links with the hub need to.

use std::time::Duration;

use super::types::{Cause, Outage};
use crate::util::time::Time;

/// How long a process that seems gone gets to call in again.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// What is known of the other end since the link last had a connection.
#[derive(Debug, Default)]
pub struct Liveness {
    /// Since when there has been no sign of life.
    down_since: Option<Time>,
    /// Whether it has closed a connection or refused a dial.
    seems_gone: bool,
    /// Whether it has closed a connection, which no firewall does in its name.
    has_closed: bool,
    outage: Option<Outage>,
}

/// What to make of a link that has no connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing, until this time.
    WaitUntil(Time),
    /// The process is gone. The text says what became of each dial.
    Lost(String),
    /// An outage has begun.
    Unreachable(Outage),
    /// The outage goes on.
    Unchanged,
}

impl Liveness {
    pub fn seems_gone(&self) -> bool {
        self.seems_gone
    }

    pub fn outage(&self) -> Option<&Outage> {
        self.outage.as_ref()
    }

    /// The other end's listener took a dial. A stopped process still has one: it is silent, not gone.
    pub fn handle_listener_reached(&mut self, now: Time) {
        *self = Self {
            down_since: self.down_since.map(|_| now),
            ..Self::default()
        };
    }

    /// The link's connection, or a dial to an address that is known to be the right one, has ended.
    pub fn handle_ended(&mut self, cause: &Cause) {
        self.seems_gone = !matches!(cause, Cause::Failed(_));
        self.has_closed |= *cause == Cause::Closed;
    }

    /// Call this while the link has no connection. `attempts` describes the dials so far.
    pub fn judge(
        &mut self,
        timeout: Duration,
        attempts: impl FnOnce() -> String,
        now: Time,
    ) -> Verdict {
        let limit = if self.seems_gone {
            LAST_CHANCE
        } else {
            timeout
        };
        let deadline = *self.down_since.get_or_insert(now) + limit;
        if now < deadline {
            return Verdict::WaitUntil(deadline);
        }
        if self.seems_gone && self.has_closed {
            return Verdict::Lost(attempts());
        }
        if self.outage.is_some() {
            return Verdict::Unchanged;
        }
        let outage = Outage {
            is_refused: self.seems_gone,
            attempts: attempts(),
        };
        self.outage = Some(outage.clone());
        Verdict::Unreachable(outage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(300);

    fn judge(liveness: &mut Liveness, now: Time) -> Verdict {
        liveness.judge(TIMEOUT, String::new, now)
    }

    fn after(cause: Cause) -> Liveness {
        let mut liveness = Liveness::default();
        liveness.handle_ended(&cause);
        judge(&mut liveness, Time::ZERO);
        liveness
    }

    #[test]
    fn only_an_end_that_closed_its_connection_is_lost() {
        let verdict = |cause| judge(&mut after(cause), LAST_CHANCE);
        assert_eq!(verdict(Cause::Closed), Verdict::Lost(String::new()));
        assert!(
            matches!(verdict(Cause::Refused), Verdict::Unreachable(outage) if outage.is_refused)
        );
        assert_eq!(
            verdict(Cause::Failed("reset".into())),
            Verdict::WaitUntil(TIMEOUT)
        );
    }

    #[test]
    fn an_outage_is_announced_once_and_ends_when_the_listener_answers() {
        let mut liveness = after(Cause::Failed("timed out".into()));
        let verdict = judge(&mut liveness, TIMEOUT);
        assert!(matches!(verdict, Verdict::Unreachable(outage) if !outage.is_refused));
        assert_eq!(judge(&mut liveness, TIMEOUT), Verdict::Unchanged);
        liveness.handle_listener_reached(TIMEOUT);
        assert_eq!(liveness.outage(), None);
        assert_eq!(
            judge(&mut liveness, TIMEOUT),
            Verdict::WaitUntil(2 * TIMEOUT)
        );
    }
}
