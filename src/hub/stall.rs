//! One message when start-up stalls, and one when any later wait lasts very long: who is missing,
//! where, and what we know of each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::directory::Directory;
use super::evidence::Evidence;
use super::waits::{SlowWait, SlowWaits, WaitId};
use crate::job::participants::Participants;
use crate::job::{NodeId, Process};
use crate::message::Stage;
use crate::settings::Settings;
use crate::store::SLOW;
use crate::util::text::ranges;
use crate::util::time::{Time, Timers};

/// How long nodes get to say which of their ranks have joined.
const SURVEY: Duration = Duration::from_millis(500);
const MOST_LISTED: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum StallAction {
    /// These nodes are to be asked which of their ranks have joined.
    Survey(Vec<NodeId>),
    Message(String),
}

/// Each is reported once in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    StartUp,
    Later,
}

impl Kind {
    fn patience(self, settings: &Settings) -> Duration {
        match self {
            Self::StartUp => settings.stall_notice,
            Self::Later => settings.long_wait_notice(),
        }
    }

    fn due(self, wait: &SlowWait, settings: &Settings) -> Time {
        // A wait is that old already when the hub learns of it.
        wait.since + self.patience(settings).saturating_sub(SLOW)
    }
}

#[derive(Debug)]
struct JoinCensus {
    id: WaitId,
    kind: Kind,
    until: Time,
    joined: BTreeMap<NodeId, Participants>,
}

#[derive(Debug, Default)]
pub struct Stall {
    timers: Timers<(WaitId, Kind)>,
    /// What has a timer, since every node of a wait reports it.
    watched: BTreeSet<(WaitId, Kind)>,
    survey: Option<JoinCensus>,
    reported: BTreeSet<Kind>,
}

impl Stall {
    pub fn watch(&mut self, id: WaitId, waits: &SlowWaits, settings: &Settings) {
        let Some(wait) = waits.get(id) else {
            return;
        };
        // Any first fence or get may be waiting for a rank that has not even joined.
        let may_be_start_up = match id {
            WaitId::Fence(name) => name.generation == 0 || wait.is_start_up,
            WaitId::Get(_) => true,
        };
        if may_be_start_up {
            self.set_timer(id, Kind::StartUp, wait, settings);
        }
        self.set_timer(id, Kind::Later, wait, settings);
    }

    pub fn handle_survey(&mut self, node: NodeId, joined: Participants) {
        if let Some(survey) = &mut self.survey {
            survey.joined.insert(node, joined);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        match &self.survey {
            Some(survey) => Some(survey.until),
            None => self.timers.next(),
        }
    }

    pub fn poll(
        &mut self,
        evidence: &Evidence<'_>,
        directory: &Directory,
        now: Time,
    ) -> Option<StallAction> {
        if let Some(survey) = self.survey.take_if(|survey| survey.until <= now)
            && let Some(message) = survey.describe(evidence, directory)
        {
            self.reported.insert(survey.kind);
            // One wait gets one message, however long it lasts.
            self.watched.remove(&(survey.id, Kind::Later));
            return Some(StallAction::Message(message));
        }
        while self.survey.is_none() {
            let (id, kind) = self.timers.due(now)?;
            let is_wanted = self.watched.remove(&(id, kind)) && !self.reported.contains(&kind);
            let Some(wait) = evidence.waits.get(id).filter(|_| is_wanted) else {
                continue;
            };
            if now < kind.due(wait, evidence.settings) {
                // This is a later get of the same rank's keys.
                self.set_timer(id, kind, wait, evidence.settings);
                continue;
            }
            self.survey = Some(JoinCensus {
                id,
                kind,
                until: now + SURVEY,
                joined: BTreeMap::new(),
            });
            return Some(StallAction::Survey(wait.nodes.clone()));
        }
        None
    }

    fn set_timer(&mut self, id: WaitId, kind: Kind, wait: &SlowWait, settings: &Settings) {
        if !self.reported.contains(&kind) && self.watched.insert((id, kind)) {
            self.timers.set(kind.due(wait, settings), (id, kind));
        }
    }
}

impl JoinCensus {
    /// `None` if the wait is over, or turns out to be no part of start-up when only that is due.
    fn describe(&self, evidence: &Evidence<'_>, directory: &Directory) -> Option<String> {
        let wait = evidence.waits.get(self.id)?;
        let waiting = wait.waiting();
        let mut missing: BTreeMap<(NodeId, &str), Vec<u32>> = BTreeMap::new();
        let mut is_start_up = wait.is_start_up;
        for rank in wait.awaited.iter().filter(|rank| !waiting.contains(*rank)) {
            let node = evidence.world.node_of(rank)?;
            is_start_up |= self.has_joined(node, rank) != Some(true);
            let state = self.state(node, rank, evidence, directory);
            missing.entry((node, state)).or_default().push(rank.rank.0);
        }
        let list = list(&missing, evidence);
        let seconds = self.kind.patience(evidence.settings).as_secs_f64();
        let subject = match waiting.iter().count() {
            1 => "1 rank is".into(),
            count => format!("{count} ranks are"),
        };
        let what = match (self.kind, self.id) {
            (Kind::StartUp, _) if is_start_up => "start-up has stalled",
            (Kind::StartUp, WaitId::Fence(_)) => return None,
            (_, WaitId::Get(_)) => "a get has lasted",
            (Kind::Later, WaitId::Fence(_)) => "a fence, such as that of MPI_Finalize, has lasted",
        };
        Some(format!(
            "{what} for {seconds} s; {subject} still waiting for {list}"
        ))
    }

    /// `None` if its node has not answered.
    fn has_joined(&self, node: NodeId, rank: Process) -> Option<bool> {
        Some(self.joined.get(&node)?.contains(rank))
    }

    fn state(
        &self,
        node: NodeId,
        rank: Process,
        evidence: &Evidence<'_>,
        directory: &Directory,
    ) -> &'static str {
        if let Some(termination) = evidence.terminations.get(rank) {
            let lingers = termination.stage == Stage::Joined && termination.exit.is_none();
            return if lingers {
                "its program is gone"
            } else {
                "gone"
            };
        }
        match self.has_joined(node, rank) {
            None if !directory.is_registered(node) => "the node has not called in",
            None => "the node does not answer",
            Some(false) => "running, but not yet in MPI_Init",
            Some(true) => "joined, but not yet as far as the others",
        }
    }
}

/// `ranks 4-5 on n2 (gone), rank 9 on n3 (the node does not answer)`.
fn list(missing: &BTreeMap<(NodeId, &str), Vec<u32>>, evidence: &Evidence<'_>) -> String {
    if missing.is_empty() {
        return "the network, since every rank has arrived".into();
    }
    let mut items = Vec::new();
    for ((node, state), ranks) in missing.iter().take(MOST_LISTED) {
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        let (ranks, host) = (ranges(ranks.iter().copied()), evidence.world.host(*node));
        items.push(format!("{noun} {ranks} on {host} ({state})"));
    }
    let more: usize = missing.values().skip(MOST_LISTED).map(Vec::len).sum();
    if more > 0 {
        items.push(format!("{more} more ranks"));
    }
    items.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fence::FenceName;
    use crate::hub::spawns::Spawns;
    use crate::hub::terminations::Terminations;
    use crate::testing::{process, world};

    /// The messages and their times in seconds, if rank 0 waits for ever for rank 1, which has joined.
    fn messages(is_start_up: bool) -> Vec<(u64, String)> {
        let (id, mut waits) = (WaitId::Fence(FenceName::FIRST), SlowWaits::default());
        let both = Participants::of([process(0), process(1)]);
        waits.begin(id, both.clone(), vec![NodeId(0), NodeId(1)], SLOW);
        waits.enter(id, NodeId(0), Participants::of([process(0)]));
        if is_start_up {
            waits.mark_start_up(id);
        }
        let evidence = Evidence {
            settings: &Settings::default(),
            world: &world(2, 2),
            terminations: &Terminations::default(),
            waits: &waits,
            spawns: &Spawns::default(),
        };
        let (mut stall, mut messages) = (Stall::default(), Vec::new());
        stall.watch(id, &waits, evidence.settings);
        while let Some(now) = stall.poll_timeout() {
            match stall.poll(&evidence, &Directory::default(), now) {
                Some(StallAction::Survey(_)) => stall.handle_survey(NodeId(1), both.clone()),
                Some(StallAction::Message(text)) => messages.push((now.as_secs(), text)),
                None => {}
            }
        }
        messages
    }

    #[test]
    fn a_wait_is_reported_once_and_sooner_during_start_up() {
        let rest =
            "1 rank is still waiting for rank 1 on n2 (joined, but not yet as far as the others)";
        let early = format!("start-up has stalled for 30 s; {rest}");
        let late = format!("a fence, such as that of MPI_Finalize, has lasted for 300 s; {rest}");
        assert_eq!(messages(true), [(30, early)]);
        assert_eq!(messages(false), [(300, late)]);
    }
}
