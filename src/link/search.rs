//! The search for a direct path: which of a peer's addresses to dial, and when.
//!
//! Addresses are raced with a head start for the likeliest, and tried again with back-off.

use std::time::Duration;

use super::{Address, Cause, ConnectionId, Endpoints};
use crate::job::contact::Contact;
use crate::settings::Path;
use crate::util::time::Time;

/// The head start of each TCP address over the next.
const STAGGER: Duration = Duration::from_millis(25);
/// The head start of UCX over TCP.
const UCX_PATIENCE: Duration = Duration::from_millis(250);
/// The head start of TCP over the relay.
const TCP_PATIENCE: Duration = Duration::from_millis(100);
/// How long after its last use a link goes on dialing.
const INTEREST: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);

/// How a peer is reached.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The path that carries data now.
    pub path: Option<Path>,
    /// Whether we opened that path, or the peer did.
    pub dialed_by_us: bool,
    /// How often a path broke.
    pub reconnects: u32,
    /// Why, the last time.
    pub last_break: Option<String>,
    /// Each address that we dialed, or `ucx`, and why it did not work.
    pub attempts: Vec<(String, Option<String>)>,
}

#[derive(Debug)]
struct Candidate {
    address: Address,
    dial: Option<ConnectionId>,
    /// `None` once there is no point in trying again.
    due: Option<Time>,
    probing: bool,
    failures: u32,
    outcome: Option<Result<(), Cause>>,
}

impl Candidate {
    fn is_ucx(&self) -> bool {
        matches!(self.address, Address::Ucx(_))
    }

    fn attempt(&self) -> Option<(String, Option<String>)> {
        let name = match &self.address {
            Address::Tcp(address) => address.to_string(),
            Address::Ucx(_) => "ucx".into(),
        };
        match &self.outcome {
            Some(outcome) => Some((name, outcome.as_ref().err().map(Cause::to_string))),
            None => self.dial.map(|_| (name, Some("no answer".into()))),
        }
    }
}

/// One link's candidates.
#[derive(Debug, Default)]
pub struct Search {
    /// `None` until the peer's endpoints is known.
    candidates: Option<Vec<Candidate>>,
    /// Whether the endpoints was asked for.
    pub asked: bool,
    /// When to stop waiting for a direct path.
    pub relay_at: Option<Time>,
    wanted_until: Time,
    invited: bool,
    probing: bool,
}

impl Search {
    /// Notes that the link is in use.
    pub fn want(&mut self, now: Time) {
        self.wanted_until = now + INTEREST;
    }

    /// Whether it was lately.
    pub fn is_wanted(&self, now: Time) -> bool {
        now < self.wanted_until
    }

    /// Whether a probe waits for the endpoints.
    pub fn is_probing(&self) -> bool {
        self.probing
    }

    /// Whether the peer's addresses are known.
    pub fn has_endpoints(&self) -> bool {
        self.candidates.is_some()
    }

    /// Starts the race. With `invited`, the peer dials UCX in our place. With `hurry`, other links
    /// already need the relay, so it is not held back.
    pub fn set_endpoints(&mut self, endpoints: Endpoints, invited: bool, hurry: bool, now: Time) {
        self.invited = invited;
        let tcp_at = if invited || endpoints.ucx.is_some() {
            now + UCX_PATIENCE
        } else {
            now
        };
        let ucx = endpoints.ucx.map(|address| (Address::Ucx(address), now));
        let tcp = endpoints
            .addresses
            .into_iter()
            .zip(0..Contact::MOST_ADDRESSES as u32);
        let tcp = tcp.map(|(address, place)| (Address::Tcp(address), tcp_at + STAGGER * place));
        let candidate = |(address, due)| Candidate {
            address,
            dial: None,
            due: Some(due),
            probing: false,
            failures: 0,
            outcome: None,
        };
        let candidates: Vec<_> = ucx.into_iter().chain(tcp).map(candidate).collect();
        self.relay_at
            .get_or_insert(if hurry || candidates.is_empty() {
                now
            } else {
                tcp_at + TCP_PATIENCE
            });
        self.candidates = Some(candidates);
        self.want(now);
        if std::mem::take(&mut self.probing) {
            self.probe(now);
        }
    }

    /// Dials everything once, even if there is a path.
    pub fn probe(&mut self, now: Time) {
        self.probing = !self.has_endpoints();
        for candidate in self.each().filter(|candidate| candidate.dial.is_none()) {
            (candidate.probing, candidate.due, candidate.outcome) = (true, Some(now), None);
        }
    }

    /// Starts again after a path was lost. UCX gets no second chance once it has failed.
    pub fn restart(&mut self, ucx_failed: bool, now: Time) {
        self.relay_at = Some(now);
        for (candidate, place) in self.each().zip(0..) {
            let given_up = candidate.is_ucx() && (ucx_failed || candidate.due.is_none());
            candidate.due = (!given_up).then_some(now + STAGGER * place);
        }
    }

    /// When the next dial is due.
    pub fn next_dial(&self, searching: bool) -> Option<Time> {
        let idle = self
            .all()
            .filter(|candidate| candidate.dial.is_none() && (searching || candidate.probing));
        idle.filter_map(|candidate| candidate.due).min()
    }

    /// Gives `connection` to a candidate that is due, and returns its address.
    pub fn dial(
        &mut self,
        connection: ConnectionId,
        searching: bool,
        now: Time,
    ) -> Option<Address> {
        let is_due = |candidate: &&mut Candidate| {
            candidate.dial.is_none()
                && (searching || candidate.probing)
                && candidate.due.is_some_and(|due| due <= now)
        };
        let candidate = self.each().find(is_due)?;
        candidate.dial = Some(connection);
        Some(candidate.address.clone())
    }

    /// Records that a dial reached the right node, and tries that address first from now on.
    pub fn succeeded(&mut self, connection: ConnectionId) {
        let Some(candidates) = &mut self.candidates else {
            return;
        };
        let Some(index) = candidates
            .iter()
            .position(|candidate| candidate.dial == Some(connection))
        else {
            return;
        };
        let winner = &mut candidates[index];
        (winner.dial, winner.probing, winner.failures, winner.outcome) =
            (None, false, 0, Some(Ok(())));
        let first_tcp = candidates
            .iter()
            .take(index)
            .filter(|candidate| candidate.is_ucx())
            .count();
        candidates[first_tcp..=index].rotate_right(1);
    }

    /// Records that a dial failed, and lets whatever waited for it go ahead.
    pub fn failed(&mut self, connection: ConnectionId, cause: Cause, now: Time) {
        let Some(candidate) = self
            .each()
            .find(|candidate| candidate.dial == Some(connection))
        else {
            return;
        };
        let back_off = (STAGGER * (1 << (2 * candidate.failures).min(8))).min(LONGEST_BACK_OFF);
        candidate.due = (!candidate.is_ucx()).then_some(now + back_off);
        (candidate.dial, candidate.probing, candidate.outcome) = (None, false, Some(Err(cause)));
        candidate.failures = candidate.failures.saturating_add(1).min(8);
        let untried = self
            .each()
            .find(|candidate| candidate.outcome.is_none() && candidate.dial.is_none());
        if let Some(next) = untried {
            next.due = next.due.map(|due| due.min(now));
        } else if self.all_failed() {
            self.relay_at = Some(now);
        }
    }

    /// Takes the TCP dials that a new path makes pointless.
    pub fn cancel(&mut self) -> Vec<ConnectionId> {
        let pointless = self
            .each()
            .filter(|candidate| !candidate.is_ucx() && !candidate.probing);
        pointless
            .filter_map(|candidate| candidate.dial.take())
            .collect()
    }

    /// The dials under way.
    pub fn dials(&self) -> impl Iterator<Item = ConnectionId> + '_ {
        self.all().filter_map(|candidate| candidate.dial)
    }

    /// Whether a dial is to the likeliest address, whose termination says something about the peer.
    pub fn is_likeliest(&self, connection: ConnectionId) -> bool {
        self.all()
            .next()
            .is_some_and(|candidate| candidate.dial == Some(connection))
    }

    /// Whether the last dial to every address failed.
    pub fn all_failed(&self) -> bool {
        self.all()
            .all(|candidate| matches!(candidate.outcome, Some(Err(_))))
    }

    /// Whether UCX was dialed and has neither answered nor failed.
    pub fn awaits_ucx(&self) -> bool {
        self.all()
            .any(|candidate| candidate.is_ucx() && candidate.dial.is_some())
    }

    /// What was tried, given the direct path that the link has now.
    pub fn attempts(&self, path: Option<Path>) -> Vec<(String, Option<String>)> {
        let invitation = self.invited.then(|| {
            (
                "ucx".into(),
                (path != Some(Path::Ucx)).then(|| "no answer".into()),
            )
        });
        invitation
            .into_iter()
            .chain(self.all().filter_map(Candidate::attempt))
            .collect()
    }

    /// The TCP addresses that did not work, for a message.
    pub fn failures(&self) -> String {
        let attempts = self
            .all()
            .filter(|candidate| !candidate.is_ucx())
            .filter_map(Candidate::attempt);
        let failures: Vec<_> = attempts
            .filter_map(|(name, why)| Some(format!("{name}: {}", why?)))
            .collect();
        if failures.is_empty() {
            "no address to dial".into()
        } else {
            failures.join(", ")
        }
    }

    fn all(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().flatten()
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Candidate> {
        self.candidates.iter_mut().flatten()
    }
}
