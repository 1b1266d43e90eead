//! Jobs through network faults, deaths and slow ranks.

use rollcall::OnFailure;

use crate::jobs::{
    add_network_faults, any_job, assert_succeeded, count_events, each_seed, hello, seconds,
};
use crate::model::{Fault, Scenario, Simulation, Step, process};
use rollcall::internals::{Collect, NodeId};

#[test]
fn jobs_survive_network_faults_at_any_step() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let events = count_events(&job);
        let nodes = job.layout.hosts().len();
        add_network_faults(&mut job, random.usize(..7), nodes, events, random);
        assert_succeeded(&Simulation::run(job));
    });
}

#[test]
fn every_message_arrives_through_faults() {
    each_seed(|seed, random| {
        let script = [
            vec![Step::Send(random.usize(..30_000)); 6],
            vec![
                Step::fence(Collect::No),
                Step::Sleep(0, seconds(200.0)),
                Step::fence(Collect::No),
            ],
        ];
        let mut job = Scenario {
            script: script.concat(),
            ..any_job(seed, random)
        };
        let events = count_events(&job);
        let nodes = job.layout.hosts().len();
        add_network_faults(&mut job, 4, nodes, events / 2, random);
        let run = Simulation::run(job);
        assert_succeeded(&run);
        assert_eq!(
            run.checks.messages_received(),
            6 * run.scenario.layout.size()
        );
    });
}

#[test]
fn a_death_at_any_step_ends_in_success_or_names_the_dead() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let rank = random.u32(..job.layout.size());
        let node = job.layout.node_of(rank).unwrap();
        let (fault, culprit) = if random.bool() {
            let culprit = format!("rank {rank} on n{node} was killed by signal 9");
            (Fault::KillRank(process(0, rank)), culprit)
        } else {
            let culprit = format!("node n{node} lost its daemon");
            (Fault::KillNode(NodeId(node)), culprit)
        };
        let mut run = Simulation::new(job.clone());
        // A node that dies before it has called in cannot be told from a slow one.
        run.run_until(|run| run.hub.registered() == job.layout.hosts().len());
        job.faults
            .push((random.u64(run.events..count_events(&job)), fault));
        let run = Simulation::run(job);
        assert!(run.hub.is_finished());
        match run.verdict() {
            Some((_, status, message)) => {
                assert!(status != 0 && message.starts_with(&culprit), "{message}")
            }
            None => {
                let on_that_node = run.ranks.on(NodeId(node)).len();
                assert!(run.ranks.succeeded() + on_that_node >= run.ranks.count());
            }
        }
    });
}

#[test]
fn survivors_finish_when_the_job_is_to_continue() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        job.settings.on_failure = OnFailure::Continue;
        let (size, events) = (job.layout.size(), count_events(&job));
        for _ in 0..2 {
            let fault = Fault::KillRank(process(0, random.u32(..size)));
            job.faults.push((random.u64(..events), fault));
        }
        let run = Simulation::run(job);
        assert!(run.hub.is_finished(), "{}", run.describe());
        assert_eq!(run.verdict(), None);
        assert!(run.ranks.succeeded() + 2 >= size as usize);
    });
}

#[test]
fn ranks_that_time_out_meet_the_late_one_in_a_later_fence() {
    each_seed(|seed, random| {
        let job = any_job(seed, random);
        let timed = Step::Fence {
            without: None,
            collect: Collect::Yes,
            timeout: Some(seconds(0.5)),
        };
        let mut late = || {
            Step::Sleep(
                random.u32(..job.layout.size()),
                seconds(0.99 + random.f64() * 0.02),
            )
        };
        let script = vec![
            Step::put(4),
            late(),
            timed.clone(),
            Step::put(9000),
            late(),
            timed,
            Step::get(1),
        ];
        let run = Simulation::run(Scenario { script, ..job });
        assert_succeeded(&run);
        assert!(run.timeouts > 0 || run.scenario.layout.size() == 1);
    });
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let random = &mut fastrand::Rng::with_seed(5);
        let mut job = Scenario {
            layout: hello(9, 20).layout,
            ..any_job(5, random)
        };
        add_network_faults(&mut job, 4, 9, 240, random);
        let run = Simulation::run(job);
        (run.events, run.now, run.network.traffic(), run.hub_events)
    };
    assert_eq!(run(), run());
}

#[test]
fn an_early_exit_is_named_within_two_seconds() {
    let run = Simulation::run(Scenario {
        faults: vec![(0, Fault::KillRank(process(0, 5)))],
        ..hello(4, 8)
    });
    let (time, status, message) = run.verdict().unwrap();
    assert_eq!(
        (status, message),
        (
            137,
            "rank 5 on n2 was killed by signal 9 before it joined; 7 ranks were waiting for it"
        )
    );
    assert!(time < seconds(2.0));
}

#[test]
fn a_node_gets_the_timeout_to_return() {
    let cut_off_for = |length| {
        let mut run = Simulation::new(hello(4, 8));
        run.run_until(|run| run.ranks.have_completed(1));
        run.strike(Fault::Partition(NodeId(2), seconds(length)));
        run.run_until(|run| run.hub.is_finished());
        run
    };
    assert_succeeded(&cut_off_for(290.0));
    let run = cut_off_for(400.0);
    assert!(
        run.verdict()
            .unwrap()
            .2
            .starts_with("node n2 was unreachable for 300 s"),
        "{:?}",
        run.verdict()
    );
}

#[test]
fn each_slow_rank_is_listed_once_and_never_killed() {
    let mut job = hello(4, 8);
    job.script.insert(0, Step::Sleep(5, seconds(5000.0)));
    job.script.insert(4, Step::Sleep(2, seconds(5000.0)));
    let run = Simulation::run(job);
    assert_succeeded(&run);
    let notice = "start-up has stalled for 30 s; 7 ranks are still waiting for rank 5 on n2 (joined, but not yet as far as the others)";
    let later = "a fence, such as that of MPI_Finalize, has lasted for 300 s; 7 ranks are still waiting for rank 2 on n1 (joined, but not yet as far as the others)";
    assert_eq!(run.messages(), [notice, later]);
}
