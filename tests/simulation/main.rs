//! Seeded runs of whole jobs. The mock ranks check that no letter is lost, doubled or overtaken, that
//! no fence ends early and that no value is stale; the tests here check how each job ends.
//!
//! `SEED=n cargo test --test simulation` replays one seed, and `SEEDS=n` tries more.

mod model;

use std::time::Duration;

use model::{Fault, Scenario, Simulation, Step};
use rollcall::client::call::Collect;
use rollcall::job::NodeId;
use rollcall::{HostList, Layout, OnFailure, Path};

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn each_seed(check: impl Fn(u64, &mut fastrand::Rng) + std::panic::RefUnwindSafe) {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|number| number.parse::<u64>().unwrap())
    };
    for seed in number("SEED").map_or(0..number("SEEDS").unwrap_or(1000), |seed| seed..seed + 1) {
        let passed =
            std::panic::catch_unwind(|| check(seed, &mut fastrand::Rng::with_seed(seed))).is_ok();
        assert!(passed, "replay with SEED={seed}");
    }
}

/// A job of any shape, whose ranks put, fence in subsets, get and send.
fn any_job(seed: u64, random: &mut fastrand::Rng) -> Scenario {
    let nodes = if random.u8(..10) == 0 {
        random.u32(18..40)
    } else {
        random.u32(1..8)
    };
    let mut placement: Vec<_> = (0..nodes)
        .chain(
            (0..random.u32(..nodes * 2))
                .map(|_| random.u32(..nodes))
                .collect::<Vec<_>>(),
        )
        .collect();
    random.shuffle(&mut placement);
    let size = |random: &mut fastrand::Rng| random.choice([4, 4, 300, 3000, 20_000]).unwrap();
    let mut script = vec![Step::Put(size(random))];
    for _ in 0..random.usize(3..16) {
        let collect = random
            .choice([Collect::No, Collect::Yes, Collect::Always])
            .unwrap();
        script.push(match random.u8(..8) {
            0 | 1 => Step::Put(size(random)),
            2 => Step::fence(collect),
            3 => Step::Fence {
                skip: random.u32(2..4),
                offset: random.u32(..2),
                collect,
                timeout: None,
            },
            4 => Step::Send(size(random)),
            5 => Step::Sleep(random.u32(..nodes), seconds(random.f64().powi(3) * 20.0)),
            _ => Step::Get(random.u32(..placement.len() as u32)),
        });
    }
    let mut job = Scenario {
        seed,
        ..Scenario::new(nodes, nodes, script)
    };
    job.layout = Layout::new(
        HostList::parse(&format!("n[0-{}]", nodes - 1)).unwrap(),
        &placement,
    )
    .unwrap();
    job.model.jitter = seconds(random.choice([1e-5, 1e-3, 0.05]).unwrap());
    job.settings.transport = random
        .choice([Path::Tcp, Path::Tcp, Path::Ucx, Path::Relay])
        .unwrap();
    job.settings.collect_budget = random.choice([50_000, 64 << 20]).unwrap();
    job.settings.stall_notice = seconds(1e4);
    job
}

/// How many events a job has when nothing goes wrong. Faults strike before any one of them.
fn length(job: &Scenario) -> u64 {
    Simulation::run(job.clone()).events
}

fn any_network_fault(job: &Scenario, random: &mut fastrand::Rng) -> Fault {
    let node = NodeId(random.u32(..job.layout.hosts().len()));
    let machine = if random.u8(..6) == 0 {
        NodeId::HUB
    } else {
        node
    };
    match random.u8(..6) {
        0 | 1 => Fault::Reset(machine),
        2 => Fault::HalfOpen(machine),
        3 => Fault::Delay(machine, seconds(random.f64() * 5.0)),
        4 => Fault::Partition(machine, seconds(random.f64().powi(2) * 40.0)),
        _ => Fault::Firewall(node, random.choice([Path::Tcp, Path::Ucx]).unwrap()),
    }
}

fn assert_succeeded(run: &Simulation) {
    assert_eq!(run.verdict(), None);
    assert_eq!(run.ranks.succeeded(), run.scenario.layout.size() as usize);
    assert!(run.hub.is_finished());
}

fn hello(nodes: u32, ranks: u32) -> Scenario {
    Scenario::new(
        nodes,
        ranks,
        vec![
            Step::Put(256),
            Step::fence(Collect::Yes),
            Step::Get(ranks / 2),
            Step::fence(Collect::No),
        ],
    )
}

#[test]
fn jobs_survive_network_faults_at_any_step() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let events = length(&job);
        job.faults = (0..random.usize(..7))
            .map(|_| (random.u64(..events), any_network_fault(&job, random)))
            .collect();
        assert_succeeded(&Simulation::run(job));
    });
}

#[test]
fn every_letter_arrives_through_faults() {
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
        let events = length(&job);
        job.faults = (0..4)
            .map(|_| (random.u64(..events / 2), any_network_fault(&job, random)))
            .collect();
        let run = Simulation::run(job);
        assert_succeeded(&run);
        assert_eq!(run.ranks.letters(), 6 * run.scenario.layout.size());
    });
}

#[test]
fn a_death_at_any_step_ends_in_success_or_names_the_dead() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let rank = random.u32(..job.layout.size());
        let node = job.layout.node_of(rank).unwrap();
        let (fault, culprit) = match random.bool() {
            true => (
                Fault::KillRank(rank),
                format!("rank {rank} on n{node} was killed by signal 9"),
            ),
            false => (
                Fault::KillNode(NodeId(node)),
                format!("node n{node} lost its daemon"),
            ),
        };
        let mut run = Simulation::new(job.clone());
        // A node that dies before it has called in cannot be told from a slow one.
        run.run_until(|run| run.hub.registered() == run.nodes.len() as u32);
        job.faults
            .push((random.u64(run.events..length(&job)), fault));
        let run = Simulation::run(job);
        assert!(run.hub.is_finished());
        match run.verdict() {
            Some((_, status, message)) => {
                assert!(status != 0 && message.starts_with(&culprit), "{message}")
            }
            None => assert!(
                run.ranks.succeeded()
                    >= run.scenario.layout.size() as usize
                        - run.scenario.layout.ranks_on(node).count()
            ),
        }
    });
}

#[test]
fn survivors_finish_when_the_job_is_to_continue() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        job.settings.on_failure = OnFailure::Continue;
        let (size, events) = (job.layout.size(), length(&job));
        job.faults = (0..2)
            .map(|_| (random.u64(..events), Fault::KillRank(random.u32(..size))))
            .collect();
        let run = Simulation::run(job);
        assert!(
            run.hub.is_finished()
                && run.verdict().is_none()
                && run.ranks.succeeded() + 2 >= size as usize
        );
    });
}

#[test]
fn ranks_that_time_out_meet_the_late_one_in_a_later_fence() {
    each_seed(|seed, random| {
        let job = any_job(seed, random);
        let timed = Step::Fence {
            skip: u32::MAX,
            offset: u32::MAX,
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
            Step::Put(4),
            late(),
            timed.clone(),
            Step::Put(9000),
            late(),
            timed,
            Step::Get(1),
        ];
        let run = Simulation::run(Scenario { script, ..job });
        assert_succeeded(&run);
        assert!(run.ranks.timeouts > 0 || run.scenario.layout.size() == 1);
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
        job.faults = (1..5)
            .map(|index| (index * 60, any_network_fault(&job, random)))
            .collect();
        let run = Simulation::run(job);
        (run.events, run.now, run.network.bytes, run.told)
    };
    assert_eq!(run(), run());
}

#[test]
fn an_early_exit_is_named_within_two_seconds() {
    let run = Simulation::run(Scenario {
        faults: vec![(0, Fault::KillRank(5))],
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
        run.run_until(|run| {
            run.ranks
                .completed
                .get(&1)
                .is_some_and(|(ranks, _)| *ranks == 8)
        });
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
fn a_slow_rank_is_listed_once_and_never_killed() {
    let mut job = hello(4, 8);
    job.script.insert(0, Step::Sleep(5, seconds(5000.0)));
    job.script.insert(4, Step::Sleep(2, seconds(5000.0)));
    let run = Simulation::run(job);
    assert_succeeded(&run);
    let notice = "start-up has stalled for 30 s; 7 ranks are still waiting for rank 5 on n2 (joined, but not yet as far as the others)";
    assert_eq!(run.messages(), [notice]);
}

#[test]
fn a_firewall_between_all_nodes_costs_under_half_a_second() {
    for transport in [Path::Tcp, Path::Ucx] {
        let mut job = hello(300, 600);
        job.script
            .splice(3..3, (1..8).map(|node| Step::Get(node * 70)));
        job.faults = (0..300)
            .flat_map(|node| {
                [Path::Tcp, Path::Ucx].map(|path| (0, Fault::Firewall(NodeId(node), path)))
            })
            .collect();
        (job.settings.transport, job.settings.report) = (transport, true);
        let run = Simulation::run(job);
        assert_succeeded(&run);
        assert!(run.now < seconds(0.5), "{transport} took {:?}", run.now);
        assert!(
            run.messages()
                .concat()
                .contains("links: ucx=0 tcp=0 relay=")
        );
    }
}

#[test]
fn a_one_way_firewall_is_passed_by_dialing_back() {
    let mut job = Scenario {
        faults: vec![(0, Fault::Firewall(NodeId(0), Path::Tcp))],
        ..hello(4, 8)
    };
    job.script
        .extend([Step::Sleep(0, seconds(0.1)), Step::fence(Collect::No)]);
    job.settings.report = true;
    assert!(
        Simulation::run(job)
            .messages()
            .concat()
            .contains("links: ucx=0 tcp=3 relay=0")
    );
}

#[test]
fn silent_ucx_falls_back_link_by_link_with_one_line() {
    let mut job = hello(20, 20);
    job.script
        .extend([Step::Sleep(0, seconds(10.0)), Step::fence(Collect::No)]);
    (job.settings.transport, job.settings.report, job.faults) = (
        Path::Ucx,
        true,
        vec![(0, Fault::Firewall(NodeId(1), Path::Ucx))],
    );
    let messages = Simulation::run(job).messages();
    assert!(
        messages.len() == 2 && messages[0].contains("to n1 (no answer), so TCP is used"),
        "{messages:?}"
    );
    assert!(
        messages[1].contains("links: ucx=16 tcp=3 relay=0"),
        "{messages:?}"
    );
}

#[test]
fn an_idle_job_has_nothing_to_wake_for() {
    let mut job = hello(20, 40);
    job.script.insert(3, Step::Pause(seconds(3600.0)));
    let mut run = Simulation::new(job);
    run.run_until(|run| run.next_time() > run.scenario.settings.timeout + seconds(1.0));
    assert_eq!(run.next_time(), seconds(3600.0));
}

#[test]
fn links_messages_and_bytes_per_node_do_not_grow_with_the_job() {
    let [small, large] = [64, 4096].map(|nodes| {
        let mut job = hello(nodes, nodes);
        job.settings.collect_budget = 0;
        let mut run = Simulation::new(job);
        run.run_until(|run| {
            run.ranks
                .completed
                .get(&3)
                .is_some_and(|(ranks, _)| *ranks == nodes)
        });
        let links = run
            .nodes
            .iter_mut()
            .flatten()
            .map(|node| node.links().usage().count())
            .max()
            .unwrap();
        run.run_until(|run| run.hub.is_finished());
        assert_succeeded(&run);
        (
            links,
            run.network.messages / u64::from(nodes),
            run.network.bytes / u64::from(nodes),
        )
    });
    assert!(
        large.0 <= 20 && large.1 <= small.1 + 3 && large.2 <= small.2 * 5 / 4,
        "{small:?} {large:?}"
    );
}
