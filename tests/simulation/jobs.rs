//! The jobs that tests run, most of them drawn from a seed.

use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use rollcall::{Layout, Path};

use crate::model::{Fault, Key, Scenario, Simulation, Step, Subset, Target, hosts};
use rollcall::internals::{Collect, NodeId, Wait};

const DEFAULT_SEEDS: u64 = 1000;

pub fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn each_seed(check: impl Fn(u64, &mut Rng) + RefUnwindSafe) {
    let number = |name| Some(std::env::var(name).ok()?.parse::<u64>().unwrap());
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SEEDS").unwrap_or(DEFAULT_SEEDS),
    };
    for seed in seeds {
        let outcome = catch_unwind(|| check(seed, &mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "replay with SEED={seed}");
    }
}

pub fn assert_succeeded(run: &Simulation) {
    assert_eq!(run.verdict(), None);
    let ranks = &run.ranks;
    assert_eq!(ranks.succeeded(), ranks.count(), "{}", run.describe());
    assert!(run.hub.is_finished());
}

/// What an MPI program that does nothing does.
pub fn hello(nodes: u32, ranks: u32) -> Scenario {
    let script = vec![
        Step::put(256),
        Step::fence(Collect::Yes),
        Step::get(ranks / 2),
        Step::fence(Collect::No),
    ];
    Scenario::new(nodes, ranks, script)
}

/// A job of any shape, whose ranks put, fence in subsets, get and send.
pub fn any_job(seed: u64, random: &mut Rng) -> Scenario {
    // Above 17 nodes, the tree of a fence has a third level.
    let nodes = if random.u8(..10) == 0 {
        random.u32(18..40)
    } else {
        random.u32(1..8)
    };
    let layout = any_layout(nodes, random);
    let script = [first_steps(random), any_steps(0, random)].concat();
    let mut job = Scenario {
        seed,
        layout,
        ..Scenario::new(nodes, nodes, script)
    };
    job.model.jitter = seconds(random.choice([1e-5, 1e-3, 0.05]).unwrap());
    let paths = [Path::Tcp, Path::Tcp, Path::Ucx, Path::Relay];
    job.settings.transport = random.choice(paths).unwrap();
    job.settings.collect_budget = random.choice([50_000, 64 << 20]).unwrap();
    job.settings.stall_notice = seconds(1e4);
    job
}

/// One to three ranks a node on average, in any order.
pub fn any_layout(nodes: u32, random: &mut Rng) -> Layout {
    let mut placement: Vec<_> = (0..nodes).collect();
    for _ in 0..random.u32(..nodes * 2) {
        placement.push(random.u32(..nodes));
    }
    random.shuffle(&mut placement);
    Layout::new(hosts(nodes), &placement).unwrap()
}

/// Puts each key, so that every later get has something to find.
pub fn first_steps(random: &mut Rng) -> Vec<Step> {
    vec![Step::put(any_size(random)), Step::Put(Key::Unique, 4)]
}

/// Steps within one namespace. None of them waits for ever if a rank dies.
pub fn any_steps(namespace: u32, random: &mut Rng) -> Vec<Step> {
    let mut steps = Vec::new();
    for _ in 0..random.usize(3..18) {
        let target = any_target(namespace, random);
        steps.push(match random.u8(..20) {
            0..3 => Step::put(any_size(random)),
            3 => Step::Put(Key::Unique, any_size(random)),
            4..7 => Step::fence(any_collect(random)),
            7..9 => Step::Fence {
                without: Some(Subset {
                    modulus: random.u32(2..4),
                    remainder: random.u32(..2),
                }),
                collect: any_collect(random),
                timeout: None,
            },
            9..11 => Step::Send(any_size(random)),
            11..13 => Step::Sleep(random.u32(..8), seconds(random.f64().powi(3) * 20.0)),
            13 => Step::Get(target, Key::Unique, Wait::No),
            14 => Step::Get(target, Key::Unique, Wait::Briefly),
            15 => Step::Get(target, Key::Absent, Wait::Briefly),
            _ => Step::Get(target, Key::Common, Wait::Briefly),
        });
    }
    steps
}

pub fn any_target(namespace: u32, random: &mut Rng) -> Target {
    Target {
        namespace,
        distance: random.u32(..1000),
    }
}

pub fn any_collect(random: &mut Rng) -> Collect {
    let choices = [Collect::No, Collect::Yes, Collect::Always];
    random.choice(choices).unwrap()
}

fn any_size(random: &mut Rng) -> usize {
    random.choice([4, 4, 300, 3000, 20_000]).unwrap()
}

/// How many events a job has when nothing goes wrong. A fault can strike before any one of them.
pub fn count_events(job: &Scenario) -> u64 {
    Simulation::run(job.clone()).events
}

/// Has `count` faults strike the hub or the first `nodes` nodes, within the first `events` events.
pub fn add_network_faults(
    job: &mut Scenario,
    count: usize,
    nodes: u32,
    events: u64,
    random: &mut Rng,
) {
    for _ in 0..count {
        let node = NodeId(random.u32(..nodes));
        let machine = if random.u8(..6) == 0 {
            NodeId::HUB
        } else {
            node
        };
        let fault = match random.u8(..6) {
            0 | 1 => Fault::Reset(machine),
            2 => Fault::HalfOpen(machine),
            3 => Fault::Delay(machine, seconds(random.f64() * 5.0)),
            4 => Fault::Partition(machine, seconds(random.f64().powi(2) * 40.0)),
            _ => Fault::Firewall(node, random.choice([Path::Tcp, Path::Ucx]).unwrap()),
        };
        job.faults.push((random.u64(..events), fault));
    }
}
