//! When a death or an abort ends the job, with which status, and in which words.
//!
//! The first rank to go is the likeliest cause, so suspects are judged in order, and before any abort
//! that followed them. While a rank's program is dead and its wrapper script still runs, all verdicts
//! wait: the wrapper may be saving logs, and only it has the status.

use std::collections::VecDeque;
use std::time::Duration;

use super::evidence::{Evidence, status_note};
use crate::job::{Exit, NamespaceId, Process};
use crate::message::Abort;
use crate::settings::OnFailure;
use crate::util::time::Time;

/// Between a suspicion and the verdict: time for the others to say that they wait, and for a job whose
/// ranks all exit to do so in peace.
const GRACE: Duration = Duration::from_millis(400);
/// How long verdicts wait for a wrapper before the user is told why.
const WRAPPER_NOTICE: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq)]
pub enum Ruling {
    /// A line for the user while the verdict waits.
    Notice(String),
    EndJob {
        status: i32,
        message: String,
    },
    /// The rank was no longer connected to its parents, who go on.
    EndSpawn {
        namespace: NamespaceId,
        status: i32,
        message: String,
    },
}

/// Verdicts are due, and wait for a wrapper.
#[derive(Debug)]
struct Hold {
    notice_at: Option<Time>,
    until: Time,
}

#[derive(Debug, Default)]
pub struct Verdicts {
    /// Each with the time when it is judged.
    suspects: VecDeque<(Time, Process)>,
    aborts: VecDeque<(Process, Abort)>,
    hold: Option<Hold>,
    has_ended_job: bool,
}

impl Verdicts {
    pub fn suspect(&mut self, rank: Process, is_lost: bool, now: Time) {
        // A lost node has had its grace already.
        if is_lost {
            self.suspects.push_front((now, rank));
        } else {
            self.suspects.push_back((now + GRACE, rank));
        }
    }

    pub fn handle_abort(&mut self, rank: Process, abort: Abort) {
        self.aborts.push_back((rank, abort));
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        match &self.hold {
            Some(hold) => Some(hold.notice_at.unwrap_or(hold.until).min(hold.until)),
            None => self.suspects.front().map(|(time, _)| *time),
        }
    }

    /// The next ruling that is due.
    pub fn poll_ruling(&mut self, evidence: &Evidence<'_>, now: Time) -> Option<Ruling> {
        if self.has_ended_job {
            self.suspects.clear();
            self.aborts.clear();
        }
        while self.is_due(now) {
            if self.drop_needless_suspect(evidence) {
                continue;
            }
            if let Some(wrapper) = self.awaited_wrapper(evidence, now) {
                return self.poll_notice(wrapper, evidence, now);
            }
            if let Some(ruling) = self.judge_next(evidence) {
                self.has_ended_job = matches!(ruling, Ruling::EndJob { .. });
                return Some(ruling);
            }
        }
        self.hold = None;
        None
    }

    fn is_due(&self, now: Time) -> bool {
        let is_suspect_due = self.suspects.front().is_some_and(|(time, _)| *time <= now);
        is_suspect_due || !self.aborts.is_empty()
    }

    /// If every rank is gone, the job ends by itself, and the launcher sees each status.
    fn drop_needless_suspect(&mut self, evidence: &Evidence<'_>) -> bool {
        let Some(&(_, rank)) = self.suspects.front() else {
            return false;
        };
        let is_lost = evidence
            .terminations
            .loss_of(rank, evidence.world)
            .is_some();
        let is_needless = self.aborts.is_empty() && !is_lost && evidence.is_everyone_gone();
        if is_needless {
            self.suspects.pop_front();
        }
        is_needless
    }

    /// The rank whose wrapper the verdicts must still wait for.
    fn awaited_wrapper(&mut self, evidence: &Evidence<'_>, now: Time) -> Option<Process> {
        if evidence.settings.on_failure == OnFailure::Continue {
            return None;
        }
        let rank = evidence.terminations.first_lingering()?;
        let hold = self.hold.get_or_insert(Hold {
            notice_at: Some(now + WRAPPER_NOTICE),
            until: now + evidence.settings.timeout,
        });
        (now < hold.until).then_some(rank)
    }

    fn poll_notice(&mut self, rank: Process, evidence: &Evidence<'_>, now: Time) -> Option<Ruling> {
        self.hold.as_mut()?.notice_at.take_if(|time| *time <= now)?;
        Some(Ruling::Notice(format!(
            "the MPI program of {} ended before it finalized, but the process that started it still \
             runs; the job ends when that exits, or after {} s (ROLLCALL_TIMEOUT)",
            evidence.world.describe(rank),
            evidence.settings.timeout.as_secs_f64()
        )))
    }

    fn judge_next(&mut self, evidence: &Evidence<'_>) -> Option<Ruling> {
        let Some((_, suspect)) = self.suspects.pop_front() else {
            let (rank, abort) = self.aborts.pop_front()?;
            return judge_abort(rank, &abort, evidence);
        };
        // MPICH exits right after its abort, which says more than the exit.
        match self.aborts.iter().find(|(rank, _)| *rank == suspect) {
            Some((_, abort)) => judge_abort(suspect, abort, evidence),
            None => judge_suspect(suspect, evidence),
        }
    }
}

fn judge_abort(rank: Process, abort: &Abort, evidence: &Evidence<'_>) -> Option<Ruling> {
    if evidence.spawns.is_dismissed(rank.namespace) {
        return None;
    }
    let who = evidence.world.describe(rank);
    let what = if abort.is_detached { "" } else { " the job" };
    let mut message = format!("{who} aborted{what} with status {}", abort.status);
    if !abort.message.is_empty() {
        message = format!("{message}: {}", abort.message);
    }
    Some(ruling(rank, abort.is_detached, abort.status, message))
}

/// `None` if the rank is back, or if nobody needs it any more.
fn judge_suspect(rank: Process, evidence: &Evidence<'_>) -> Option<Ruling> {
    let termination = evidence.terminations.get(rank)?;
    let waiting = evidence.waiting_for(rank);
    let consequence = match waiting.len() {
        0 if !evidence.is_fatal(rank, termination) => return None,
        0 => String::new(),
        1 => "; 1 rank was waiting for it".into(),
        count => format!("; {count} ranks were waiting for it"),
    };
    let is_sibling = |other: &Process| other.namespace == rank.namespace;
    let is_confined = termination.is_detached && waiting.iter().all(is_sibling);
    let is_lost = evidence
        .terminations
        .loss_of(rank, evidence.world)
        .is_some();
    // Its exit will make it a suspect again.
    if is_confined && termination.exit.is_none() && !is_lost {
        return None;
    }
    let status = termination.exit.and_then(Exit::failure).unwrap_or(1);
    let message = evidence.describe(rank, termination) + &consequence + &status_note(termination);
    Some(ruling(rank, is_confined, status, message))
}

fn ruling(rank: Process, is_confined: bool, status: i32, message: String) -> Ruling {
    if is_confined {
        Ruling::EndSpawn {
            namespace: rank.namespace,
            status,
            message,
        }
    } else {
        Ruling::EndJob { status, message }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::spawns::Spawns;
    use crate::hub::terminations::Terminations;
    use crate::hub::waits::SlowWaits;
    use crate::job::world::World;
    use crate::message::{Stage, Termination};
    use crate::settings::Settings;
    use crate::testing::{process, seconds, world};

    /// A job of three ranks.
    struct Job {
        world: World,
        terminations: Terminations,
        verdicts: Verdicts,
    }

    impl Job {
        fn new() -> Self {
            Self {
                world: world(3, 3),
                terminations: Terminations::default(),
                verdicts: Verdicts::default(),
            }
        }

        fn lose_rank(&mut self, rank: u32, exit: Option<Exit>, time: u64) {
            let termination = Termination {
                stage: Stage::Joined,
                exit,
                is_detached: false,
            };
            let rank = process(rank);
            self.terminations.insert(rank, termination, &self.world);
            self.verdicts.suspect(rank, false, seconds(time));
        }

        fn abort(&mut self, rank: u32, status: i32) {
            let abort = Abort {
                status,
                message: String::new(),
                is_detached: false,
            };
            self.verdicts.handle_abort(process(rank), abort);
        }

        fn ruling(&mut self, time: u64) -> Option<Ruling> {
            let evidence = Evidence {
                settings: &Settings::default(),
                world: &self.world,
                terminations: &self.terminations,
                waits: &SlowWaits::default(),
                spawns: &Spawns::default(),
            };
            self.verdicts.poll_ruling(&evidence, seconds(time))
        }

        fn status(&mut self, time: u64) -> Option<i32> {
            match self.ruling(time)? {
                Ruling::EndJob { status, .. } => Some(status),
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn a_rank_that_aborts_because_another_died_is_not_the_cause() {
        let mut job = Job::new();
        job.lose_rank(0, Some(Exit::Signal(11)), 0);
        job.abort(1, 7);
        let message = "rank 0 on n1 was killed by signal 11 before it finalized".into();
        let status = 139;
        assert_eq!(job.ruling(0), Some(Ruling::EndJob { status, message }));
        assert_eq!(job.ruling(1), None);
    }

    #[test]
    fn a_wrapper_may_finish_its_work_and_gives_the_status() {
        let mut job = Job::new();
        job.lose_rank(0, None, 0);
        job.abort(1, 7);
        assert_eq!(job.ruling(1), None);
        assert!(matches!(job.ruling(3), Some(Ruling::Notice(_))));
        assert_eq!(job.ruling(60), None);
        job.lose_rank(0, Some(Exit::Code(139)), 60);
        assert_eq!(job.status(60), Some(139));
    }

    #[test]
    fn a_wrapper_is_not_waited_for_past_the_timeout() {
        let mut job = Job::new();
        job.lose_rank(0, None, 0);
        assert_eq!(job.ruling(1), None);
        assert!(matches!(job.ruling(3), Some(Ruling::Notice(_))));
        assert_eq!(job.verdicts.poll_timeout(), Some(seconds(301)));
        assert_eq!(job.status(301), Some(1));
    }

    #[test]
    fn a_job_whose_ranks_are_all_gone_needs_no_verdict() {
        let mut job = Job::new();
        for rank in 0..3 {
            job.lose_rank(rank, None, 0);
        }
        assert_eq!(job.ruling(1), None);
        assert_eq!(job.verdicts.poll_timeout(), None);
    }
}
