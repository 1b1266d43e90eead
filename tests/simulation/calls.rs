//! Jobs that spawn, find each other by name, and read the keys of any rank.

use fastrand::Rng;
use rollcall::Layout;

use crate::jobs::{
    add_network_faults, any_collect, any_job, any_layout, any_steps, any_target, assert_succeeded,
    count_events, each_seed, first_steps, seconds,
};
use crate::model::{Fault, Key, Scenario, Simulation, Step, Target, hosts, process};
use rollcall::internals::{Collect, NamespaceId, Wait};

const LAUNCH: u32 = 0;
const CHILDREN: u32 = 1;

/// A spawn by any launched rank.
fn spawn(job: &Scenario, layout: &Layout, script: Vec<Step>, random: &mut Rng) -> Step {
    Step::Spawn {
        parent: random.u32(..job.layout.size()),
        layout: Some(layout.clone()),
        script,
    }
}

/// Reads of both keys, which wait for them, and of one that nobody put.
fn any_gets(namespace: u32, random: &mut Rng) -> Vec<Step> {
    let reads = [
        (Key::Common, Wait::Briefly),
        (Key::Unique, Wait::Forever),
        (Key::Unique, Wait::No),
        (Key::Absent, Wait::Briefly),
    ];
    let mut steps = Vec::new();
    for (key, wait) in reads {
        steps.push(Step::Get(any_target(namespace, random), key, wait));
    }
    random.shuffle(&mut steps);
    steps
}

/// Parents and children each do anything, connect, and read each other's keys.
fn connected_job(seed: u64, random: &mut Rng) -> (Scenario, Layout) {
    let mut job = any_job(seed, random);
    let layout = any_layout(random.u32(1..5), random);
    let collect = any_collect(random);
    let mut children = [first_steps(random), any_steps(CHILDREN, random)].concat();
    children.extend([Step::Discover(LAUNCH), Step::Connect(LAUNCH, collect)]);
    children.extend(any_gets(LAUNCH, random));
    let spawn = spawn(&job, &layout, children, random);
    job.script.extend([
        spawn,
        Step::fence(Collect::No),
        Step::Discover(CHILDREN),
        Step::Connect(CHILDREN, collect),
    ]);
    job.script.extend(any_gets(CHILDREN, random));
    (job, layout)
}

/// Runs a job to its end through a few faults on any of its nodes.
fn run_with_faults(mut job: Scenario, spawned_nodes: u32, random: &mut Rng) -> Simulation {
    let nodes = job.layout.hosts().len() + spawned_nodes;
    let events = count_events(&job);
    add_network_faults(&mut job, random.usize(..5), nodes, events, random);
    let run = Simulation::run(job);
    assert_succeeded(&run);
    run
}

#[test]
fn a_get_that_names_no_rank_finds_the_key_wherever_it_is() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        for _ in 0..3 {
            let get = Step::Get(any_target(LAUNCH, random), Key::Unique, Wait::Forever);
            let after_the_puts = random.usize(2..=job.script.len());
            job.script.insert(after_the_puts, get);
        }
        run_with_faults(job, 0, random);
    });
}

#[test]
fn connected_namespaces_read_each_others_latest_keys() {
    each_seed(|seed, random| {
        let (job, children) = connected_job(seed, random);
        let ranks = job.layout.size() + children.size();
        let run = run_with_faults(job, children.hosts().len(), random);
        assert_eq!(run.ranks.count(), ranks as usize);
    });
}

#[test]
fn children_read_the_keys_of_parents_that_have_finished() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let layout = any_layout(random.u32(1..4), random);
        let delay = seconds(random.choice([0.0, 0.1, 100.0]).unwrap());
        let mut children = vec![Step::Sleep(0, delay), Step::Discover(LAUNCH)];
        children.extend(any_gets(LAUNCH, random));
        let spawn = spawn(&job, &layout, children, random);
        job.script.extend([Step::fence(any_collect(random)), spawn]);
        run_with_faults(job, layout.hosts().len(), random);
    });
}

#[test]
fn names_are_found_across_namespaces_and_each_offer_is_taken_once() {
    each_seed(|seed, random| {
        let mut job = any_job(seed, random);
        let layout = any_layout(random.u32(1..4), random);
        let lookup = |namespace, random: &mut Rng| Step::Lookup(any_target(namespace, random));
        let children = vec![
            lookup(LAUNCH, random),
            Step::Offer,
            Step::Publish,
            Step::Take,
        ];
        let spawn = spawn(&job, &layout, children, random);
        job.script.extend([
            spawn,
            Step::Publish,
            Step::Offer,
            lookup(LAUNCH, random),
            Step::Take,
            // Until this is over, only the parent knows how many children there are.
            Step::fence(Collect::No),
            lookup(CHILDREN, random),
        ]);
        let run = run_with_faults(job, layout.hosts().len(), random);
        assert_eq!(run.checks.offers_taken(), run.ranks.count());
    });
}

#[test]
fn a_connected_child_that_dies_is_named_unless_its_parents_have_finished() {
    each_seed(|seed, random| {
        let (job, children) = connected_job(seed, random);
        let last_event = count_events(&job);
        let mut run = Simulation::new(job);
        let (rank, parents) = (random.u32(..children.size()), run.ranks.count());
        let mut script = run.ranks.script(NamespaceId(LAUNCH)).iter();
        let spawn_step = script.position(|step| matches!(step, Step::Spawn { .. }));
        run.run_until(|run| run.ranks.have_completed(spawn_step.unwrap()));

        let event = random.u64(run.events..last_event);
        let fault = Fault::KillRank(process(CHILDREN, rank));
        run.scenario.faults.push((event, fault));
        run.run_until(|run| run.hub.is_finished());
        assert!(run.hub.is_finished(), "{}", run.describe());
        match run.verdict() {
            Some((_, status, message)) => {
                assert_eq!(status, 137, "{message}");
                assert!(message.contains(&format!("rank {rank} ")), "{message}");
            }
            None => assert!(run.ranks.succeeded() >= parents, "{}", run.describe()),
        }
    });
}

#[test]
fn a_refused_spawn_is_an_error_and_the_next_one_works() {
    let refused = Step::Spawn {
        parent: 1,
        layout: None,
        script: Vec::new(),
    };
    let accepted = Step::Spawn {
        parent: 1,
        layout: Layout::blocks(hosts(2), 3).ok(),
        script: vec![Step::fence(Collect::No)],
    };
    let run = Simulation::run(Scenario::new(2, 2, vec![refused, accepted]));
    assert_succeeded(&run);
    assert_eq!(run.ranks.count(), 5);
    let line = "rank 1 on n1 could not spawn: no slot is free";
    assert_eq!(run.messages(), [line]);
}

#[test]
fn a_key_is_absent_soon_after_its_owner_has_fenced_without_a_commit() {
    // For half of the ranks this is on their own node.
    let neighbour = Target {
        namespace: LAUNCH,
        distance: 1,
    };
    for collect in [Collect::No, Collect::Yes] {
        let script = vec![
            Step::fence(collect),
            Step::Get(neighbour, Key::Absent, Wait::Briefly),
            Step::fence(Collect::No),
        ];
        let run = Simulation::run(Scenario::new(2, 4, script));
        assert_succeeded(&run);
        assert!(run.now < seconds(3.0), "{:?}", run.now);
    }
}
