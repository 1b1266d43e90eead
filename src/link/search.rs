//! The search for a direct path: which of a peer's addresses to dial, and when.
//!
//! Addresses are raced with a head start for the likeliest, and tried again with back-off.

use std::time::Duration;

use super::types::{Address, Cause, ConnectionId, Endpoints, NO_ANSWER};
use crate::job::contact::Contact;
use crate::settings::Path;
use crate::util::time::Time;

/// The head start of each TCP address over the next.
const STAGGER: Duration = Duration::from_millis(25);
/// The head start of UCX over TCP.
const UCX_HEAD_START: Duration = Duration::from_millis(250);
/// The head start of TCP over the relay.
const TCP_HEAD_START: Duration = Duration::from_millis(100);
/// How long after its last use a link goes on dialing.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
const BACK_OFF_FACTOR: u32 = 4;
const MAX_BACK_OFF: Duration = Duration::from_secs(2);
/// What stands for a UCX address in a list of attempts.
const UCX_NAME: &str = "ucx";

/// One address of the peer.
#[derive(Debug)]
struct Candidate {
    address: Address,
    /// The dial under way.
    dial: Option<ConnectionId>,
    /// When to dial. `None` once there is no point in trying again.
    due: Option<Time>,
    /// Whether it is to be dialed even if the link has a path.
    is_probing: bool,
    /// The pause after its next failure.
    back_off: Duration,
    /// How its last dial went.
    outcome: Option<Result<(), Cause>>,
}

impl Candidate {
    fn new(address: Address, due: Time) -> Self {
        Self {
            address,
            dial: None,
            due: Some(due),
            is_probing: false,
            back_off: STAGGER,
            outcome: None,
        }
    }

    fn is_ucx(&self) -> bool {
        self.address.path() == Path::Ucx
    }

    /// When it is to be dialed, if at all.
    fn next_dial(&self, needs_path: bool) -> Option<Time> {
        if self.dial.is_none() && (needs_path || self.is_probing) {
            self.due
        } else {
            None
        }
    }

    /// Its name and why it does not work. `None` if it has not been dialed.
    fn attempt(&self) -> Option<(String, Option<String>)> {
        let failure = match (&self.outcome, self.dial) {
            (Some(Ok(())), _) => None,
            (Some(Err(cause)), _) => Some(cause.to_string()),
            (None, Some(_)) => Some(NO_ANSWER.into()),
            (None, None) => return None,
        };
        let name = match &self.address {
            Address::Tcp(address) => address.to_string(),
            Address::Ucx(_) => UCX_NAME.into(),
        };
        Some((name, failure))
    }
}

/// One link's candidates, likeliest first.
#[derive(Debug, Default)]
pub struct Search {
    candidates: Vec<Candidate>,
    has_endpoints: bool,
    has_asked_for_endpoints: bool,
    /// Whether a probe waits for the endpoints.
    has_pending_probe: bool,
    /// Whether the peer dials UCX in our place.
    has_invited: bool,
    /// Whether a UCX connection with the peer has ever worked, even if another became the path.
    has_had_ucx: bool,
    relay_at: Option<Time>,
    wanted_until: Time,
}

impl Search {
    /// Notes that the link is in use.
    pub fn want(&mut self, now: Time) {
        self.wanted_until = now + IDLE_LIMIT;
    }

    /// Whether the link was in use lately.
    pub fn is_wanted(&self, now: Time) -> bool {
        now < self.wanted_until
    }

    /// When to stop waiting for a direct path.
    pub fn relay_at(&self) -> Option<Time> {
        self.relay_at
    }

    /// Stops holding the relay back. The search goes on meanwhile.
    pub fn allow_relay(&mut self, now: Time) {
        self.relay_at = Some(now);
    }

    pub fn has_endpoints(&self) -> bool {
        self.has_endpoints
    }

    /// True once, when the peer's endpoints are first needed and not known.
    pub fn poll_needs_endpoints(&mut self, needs_path: bool) -> bool {
        let is_needed = !self.has_endpoints && (needs_path || self.has_pending_probe);
        if !is_needed || self.has_asked_for_endpoints {
            return false;
        }
        self.has_asked_for_endpoints = true;
        true
    }

    /// Starts the race. With `has_invited`, the peer dials UCX in our place. With `relay_at_once`,
    /// the relay is not held back.
    pub fn set_endpoints(
        &mut self,
        endpoints: Endpoints,
        has_invited: bool,
        relay_at_once: bool,
        now: Time,
    ) {
        self.has_endpoints = true;
        self.has_invited = has_invited;
        let mut tcp_at = now;
        if has_invited || endpoints.ucx.is_some() {
            tcp_at += UCX_HEAD_START;
        }
        if let Some(address) = endpoints.ucx {
            let candidate = Candidate::new(Address::Ucx(address), now);
            self.candidates.push(candidate);
        }
        let addresses = endpoints.addresses.iter().take(Contact::MOST_ADDRESSES);
        for (place, address) in addresses.enumerate() {
            let due = tcp_at + STAGGER * place as u32;
            let candidate = Candidate::new(Address::Tcp(*address), due);
            self.candidates.push(candidate);
        }
        if relay_at_once || self.candidates.is_empty() {
            self.relay_at.get_or_insert(now);
        } else {
            self.relay_at.get_or_insert(tcp_at + TCP_HEAD_START);
        }
        self.want(now);
        if self.has_pending_probe {
            self.probe(now);
        }
    }

    /// Dials everything once, even if there is a path.
    pub fn probe(&mut self, now: Time) {
        self.has_pending_probe = !self.has_endpoints;
        for candidate in &mut self.candidates {
            if candidate.dial.is_none() {
                candidate.is_probing = true;
                candidate.due = Some(now);
                candidate.outcome = None;
            }
        }
    }

    /// Starts again after a path was lost. UCX gets no second chance once it has failed.
    pub fn restart(&mut self, ucx_failed: bool, now: Time) {
        self.allow_relay(now);
        for (place, candidate) in self.candidates.iter_mut().enumerate() {
            if candidate.is_ucx() && (ucx_failed || candidate.due.is_none()) {
                candidate.due = None;
            } else {
                candidate.due = Some(now + STAGGER * place as u32);
            }
        }
    }

    /// Calls `dial` for each address that is due, and returns when the next will be.
    pub fn dial_due(
        &mut self,
        needs_path: bool,
        mut dial: impl FnMut(Address) -> ConnectionId,
        now: Time,
    ) -> Option<Time> {
        for candidate in &mut self.candidates {
            let due = candidate.next_dial(needs_path);
            if due.is_some_and(|due| due <= now) {
                candidate.dial = Some(dial(candidate.address.clone()));
            }
        }
        self.candidates
            .iter()
            .filter_map(|candidate| candidate.next_dial(needs_path))
            .min()
    }

    /// A connection has reached the right node. If we dialed it, its address is tried first from now on, after UCX.
    pub fn handle_success(&mut self, connection: ConnectionId, path: Path) {
        self.has_had_ucx |= path == Path::Ucx;
        let Some(index) = self.place_of(connection) else {
            return;
        };
        let winner = &mut self.candidates[index];
        winner.dial = None;
        winner.is_probing = false;
        winner.back_off = STAGGER;
        winner.outcome = Some(Ok(()));
        if index > 0 {
            let first_tcp = usize::from(self.candidates[0].is_ucx());
            self.candidates[first_tcp..=index].rotate_right(1);
        }
    }

    /// A dial has failed, so whatever waited for it goes ahead.
    pub fn handle_failure(&mut self, connection: ConnectionId, cause: Cause, now: Time) {
        let Some(index) = self.place_of(connection) else {
            return;
        };
        let failed = &mut self.candidates[index];
        failed.dial = None;
        failed.is_probing = false;
        failed.outcome = Some(Err(cause));
        failed.due = (!failed.is_ucx()).then_some(now + failed.back_off);
        failed.back_off = (failed.back_off * BACK_OFF_FACTOR).min(MAX_BACK_OFF);

        let is_untried = |other: &&mut Candidate| other.outcome.is_none() && other.dial.is_none();
        if let Some(next) = self.candidates.iter_mut().find(is_untried) {
            next.due = next.due.map(|due| due.min(now));
        } else if self.all_failed() {
            self.allow_relay(now);
        }
    }

    /// Takes the TCP dials that a new path makes pointless.
    pub fn cancel(&mut self) -> Vec<ConnectionId> {
        let mut cancelled = Vec::new();
        for candidate in &mut self.candidates {
            if !candidate.is_ucx() && !candidate.is_probing {
                cancelled.extend(candidate.dial.take());
            }
        }
        cancelled
    }

    /// The dials under way.
    pub fn dials(&self) -> impl Iterator<Item = ConnectionId> {
        let candidates = self.candidates.iter();
        candidates.filter_map(|candidate| candidate.dial)
    }

    pub fn is_dialing(&self, connection: ConnectionId) -> bool {
        self.place_of(connection).is_some()
    }

    /// Whether a dial is to the likeliest address, so that its result says something about the peer.
    pub fn is_likeliest(&self, connection: ConnectionId) -> bool {
        self.place_of(connection) == Some(0)
    }

    /// Whether the last dial to every address failed.
    pub fn all_failed(&self) -> bool {
        let mut candidates = self.candidates.iter();
        candidates.all(|candidate| matches!(candidate.outcome, Some(Err(_))))
    }

    /// Whether UCX was dialed and has neither answered nor failed.
    pub fn awaits_ucx(&self) -> bool {
        let mut candidates = self.candidates.iter();
        candidates.any(|candidate| candidate.is_ucx() && candidate.dial.is_some())
    }

    /// What was tried.
    pub fn attempts(&self) -> Vec<(String, Option<String>)> {
        let mut attempts = Vec::new();
        if self.has_invited {
            let failure = (!self.has_had_ucx).then(|| NO_ANSWER.into());
            attempts.push((UCX_NAME.into(), failure));
        }
        attempts.extend(self.candidates.iter().filter_map(Candidate::attempt));
        attempts
    }

    /// The TCP addresses that did not work, for a message.
    pub fn describe_failures(&self) -> String {
        let mut failures = Vec::new();
        for candidate in &self.candidates {
            if !candidate.is_ucx()
                && let Some((name, Some(reason))) = candidate.attempt()
            {
                failures.push(format!("{name}: {reason}"));
            }
        }
        if failures.is_empty() {
            return "no address to dial".into();
        }
        failures.join(", ")
    }

    fn place_of(&self, connection: ConnectionId) -> Option<usize> {
        let mut candidates = self.candidates.iter();
        candidates.position(|candidate| candidate.dial == Some(connection))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_ports(ports: &[u16]) -> Search {
        let address = |port: &u16| ([127, 0, 0, 1], *port).into();
        let endpoints = Endpoints {
            addresses: ports.iter().map(address).collect(),
            ucx: None,
        };
        let mut search = Search::default();
        search.set_endpoints(endpoints, false, false, Time::ZERO);
        search
    }

    /// The ports that are dialed, and when more will be. A connection is numbered by its port.
    fn dial(search: &mut Search, now: Time) -> (Vec<u16>, Option<Time>) {
        let mut ports = Vec::new();
        let record = |address| {
            let Address::Tcp(address) = address else {
                unreachable!("there is no UCX address");
            };
            ports.push(address.port());
            ConnectionId(address.port().into())
        };
        let next = search.dial_due(true, record, now);
        (ports, next)
    }

    #[test]
    fn a_failure_ends_the_head_start_and_the_winner_leads_the_next_race() {
        let mut search = with_ports(&[1, 2]);
        assert_eq!(dial(&mut search, Time::ZERO), (vec![1], Some(STAGGER)));
        search.handle_failure(ConnectionId(1), Cause::Refused, Time::ZERO);
        assert_eq!(dial(&mut search, Time::ZERO).0, [2]);
        search.handle_success(ConnectionId(2), Path::Tcp);
        search.restart(false, IDLE_LIMIT);
        assert_eq!(dial(&mut search, IDLE_LIMIT).0, [2]);
    }

    #[test]
    fn an_invitation_counts_as_answered_even_if_tcp_came_first() {
        let mut search = Search::default();
        search.set_endpoints(Endpoints::default(), true, false, Time::ZERO);
        search.handle_success(ConnectionId(1), Path::Tcp);
        assert_eq!(search.attempts(), [("ucx".into(), Some(NO_ANSWER.into()))]);
        search.handle_success(ConnectionId(2), Path::Ucx);
        assert_eq!(search.attempts(), [("ucx".into(), None)]);
    }

    #[test]
    fn an_address_that_keeps_failing_is_dialed_less_often_and_the_relay_takes_over() {
        let mut search = with_ports(&[1]);
        assert_eq!(search.relay_at(), Some(TCP_HEAD_START));
        let mut now = Time::ZERO;
        for pause in [25, 100, 400, 1600, 2000, 2000].map(Duration::from_millis) {
            assert_eq!(dial(&mut search, now).0, [1]);
            search.handle_failure(ConnectionId(1), Cause::Refused, now);
            assert_eq!(search.relay_at(), Some(now));
            assert_eq!(dial(&mut search, now), (vec![], Some(now + pause)));
            now += pause;
        }
    }
}
