use std::path::Path;

use super::*;
use crate::client::call::{Program, Spawn};
use crate::job::hostlist::HostList;
use crate::job::{Exit, Rank};
use crate::launch::hosts::HostSlots;
use crate::launch::pool::{LocalHost, SpawnPolicy};

/// A supervisor, and a clock that moves only when it is told to.
struct Job {
    supervisor: Supervisor,
    now: Instant,
    output_is_active: bool,
}

impl Job {
    /// One rank on each of these hosts, which have two slots each. `n1` is the launcher's machine.
    fn new(hosts: &str, time_limit: Option<Duration>) -> Self {
        let hosts = HostList::parse(hosts).unwrap();
        let slots = hosts
            .iter()
            .map(|name| HostSlots::capped(name, 2))
            .collect();
        let launch = Layout::blocks(hosts.clone(), hosts.len()).unwrap();
        let pool = HostPool::new(slots, &launch, SpawnPolicy::default());
        let config = SupervisorConfig {
            local_host: LocalHost::Named("n1".into()),
            time_limit,
            stall_notice: Duration::from_secs(30),
            connect_limit: Duration::from_secs(300),
            shows_progress: false,
            kills_silent_agents: true,
        };
        let now = Instant::now();
        let supervisor = Supervisor::new(config, pool, &launch, now);
        Self {
            supervisor,
            now,
            output_is_active: false,
        }
    }

    /// A job on `n1` and `n2`, as nodes 0 and 1, with both ranks running.
    fn running(time_limit: Option<Duration>) -> Self {
        let mut job = Self::new("n[1-2]", time_limit);
        job.actions();
        job.report(0, NodeReport::Started);
        job.report(1, NodeReport::Started);
        job
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.supervisor.poll_action(self.now)).collect()
    }

    fn report(&mut self, node: usize, report: NodeReport) -> Vec<Action> {
        self.supervisor.handle_report(node, report, self.now);
        self.actions()
    }

    fn hub(&mut self, event: HubEvent) -> Vec<Action> {
        self.supervisor.handle_hub_event(Ok(event), self.now);
        self.actions()
    }

    fn signal(&mut self, signal: i32) -> Vec<Action> {
        self.supervisor.handle_signal(signal, self.now);
        self.actions()
    }

    fn wait(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        assert!(self.supervisor.poll_timeout().unwrap() <= self.now);
        self.supervisor
            .handle_timeout(self.output_is_active, self.now);
        self.actions()
    }

    fn spawn(&mut self, id: u64, ranks: u32) -> Vec<Action> {
        let request = Spawn {
            programs: vec![Program {
                ranks,
                ..Program::default()
            }],
            ..Spawn::default()
        };
        let demand = SpawnDemand::read(&request, Path::new("/")).unwrap();
        self.supervisor.handle_spawn(id, demand, self.now);
        self.actions()
    }

    /// Lets every node and the hub finish, and returns the exit status.
    fn finish(mut self) -> i32 {
        for node in 0..8 {
            self.report(node, NodeReport::Done);
        }
        assert_eq!(self.hub(HubEvent::Finished).last(), Some(&Action::Flush));
        self.supervisor.handle_flushed();
        match self.actions()[..] {
            [Action::Exit(status)] => status,
            ref other => panic!("expected the exit, not {other:?}"),
        }
    }
}

fn failed(code: i32) -> NodeReport {
    NodeReport::RankFailed {
        rank: Rank(0),
        exit: Exit::Code(code),
    }
}

fn error(message: &str) -> NodeReport {
    NodeReport::Error {
        status: 127,
        message: message.into(),
    }
}

fn stop(node: usize) -> Action {
    Action::Command(node, NodeCommand::Stop)
}

fn says(message: &str) -> Action {
    Action::Print(Stream::Error, format!("rollcall: {message}\n").into())
}

#[test]
fn hosts_start_64_at_a_time_and_a_silent_one_is_named_and_then_given_up() {
    let mut job = Job::new("n[1-66]", None);
    assert_eq!(job.actions().len(), 64);
    let next = job.report(1, NodeReport::Started);
    assert!(matches!(&next[..], [Action::StartNode(start)] if start.host == "n65"));
    assert_eq!(
        job.wait(Duration::from_secs(30)),
        [says(
            "still waiting for n3 (and 62 more): its launch agent has not answered"
        )]
    );
    let ending = job.wait(Duration::from_secs(270));
    assert_eq!(
        ending[0],
        says("n3: the launch agent did not answer in time (--node-timeout)")
    );
    assert!(ending.contains(&Action::Disconnect(2)) && !ending.contains(&Action::Disconnect(1)));
}

#[test]
fn the_first_failure_is_the_status_unless_the_job_is_ended() {
    let mut job = Job::running(None);
    job.report(1, failed(4));
    job.report(0, failed(5));
    assert_eq!(job.finish(), 4);

    let mut job = Job::running(None);
    job.report(1, failed(4));
    let message = "rank 0 aborted".into();
    job.hub(HubEvent::End {
        status: 256,
        message,
    });
    assert_eq!(job.finish(), 1);
}

#[test]
fn a_signal_is_forwarded_and_then_enforced() {
    let mut job = Job::running(None);
    let forwarded = Action::Command(1, NodeCommand::Signal(libc::SIGTERM));
    let actions = job.signal(libc::SIGTERM);
    assert!(actions.contains(&forwarded) && !actions.contains(&stop(1)));
    assert!(job.wait(SIGNAL_LIMIT).contains(&stop(1)));
    assert_eq!(job.finish(), 143);
}

#[test]
fn after_the_time_limit_only_a_signal_gives_up_on_a_slow_reader() {
    let limit = Duration::from_secs(1);
    let mut job = Job::running(Some(limit));
    assert!(job.wait(limit).contains(&stop(0)));
    job.output_is_active = true;
    assert_eq!(job.wait(STOP_LIMIT), []);
    job.signal(libc::SIGINT);
    assert_eq!(
        job.wait(STOP_LIMIT),
        [Action::Disconnect(1), Action::FinishHub(Duration::ZERO)]
    );
    assert_eq!(job.wait(ABANDONED_LIMIT), [Action::Flush]);
    assert_eq!(job.wait(ABANDONED_LIMIT), [Action::Exit(TIMED_OUT)]);
}

#[test]
fn a_spawn_waits_for_earlier_children_but_not_for_ever() {
    let mut job = Job::running(None);
    assert!(matches!(
        job.spawn(1, 3)[..],
        [Action::FailSpawn { id: 1, .. }]
    ));
    assert!(matches!(
        job.spawn(2, 2)[0],
        Action::AdmitSpawn { id: 2, .. }
    ));
    assert_eq!(job.spawn(3, 2), []);
    assert_eq!(job.report(2, NodeReport::Done), []);
    let admitted = job.report(3, NodeReport::Done);
    assert!(matches!(admitted[0], Action::AdmitSpawn { id: 3, .. }));
    assert_eq!(job.spawn(4, 1), []);
    let reason = "the job has room for 0 more ranks, not 1".into();
    assert_eq!(job.wait(SPAWN_WAIT), [Action::FailSpawn { id: 4, reason }]);
}

#[test]
fn a_spawn_that_cannot_start_fails_alone() {
    let mut job = Job::running(None);
    job.spawn(1, 2);
    job.report(2, NodeReport::Started);
    job.report(2, failed(9));
    job.report(3, NodeReport::Connected);
    let reason = "n2: no such file".into();
    assert_eq!(
        job.report(3, error("no such file")),
        [Action::FailSpawn { id: 1, reason }, stop(2), stop(3)]
    );
    assert_eq!(job.wait(STOP_LIMIT), [Action::Disconnect(3)]);
    assert_eq!(job.report(3, error("lost the agent")), []);
    assert_eq!(job.finish(), 0);
}

#[test]
fn an_ended_spawns_status_replaces_that_of_its_ranks() {
    let mut job = Job::running(None);
    job.spawn(1, 1);
    job.report(2, NodeReport::Started);
    job.report(2, failed(143));
    assert_eq!(
        job.hub(HubEvent::SpawnEnded { id: 1, status: 7 }),
        [stop(2)]
    );
    job.report(0, failed(3));
    assert_eq!(job.finish(), 7);
}
