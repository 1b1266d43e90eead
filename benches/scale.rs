//! Jobs of up to 10,000 nodes and a million ranks, on the real core and a model of the network.
//! Prints two CSV tables: how a job's costs grow, and the tree beside Bruck's exchange.

#[allow(dead_code, unused_imports)]
#[path = "../tests/simulation/model/mod.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use model::{Model, Scenario, Simulation, Step};
use rollcall::client::call::Collect;
use rollcall::fence::TREE_BYTES;
use rollcall::job::NodeId;

const RANKS_PER_NODE: u32 = 100;
/// All simulated nodes share this machine's memory, so they cannot each collect the default budget.
const BUDGET: usize = 8 << 20;

static FREED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What something holds is what dropping it frees.
fn kilobytes<T>(holder: T) -> usize {
    let before = FREED.load(Relaxed);
    drop(holder);
    (FREED.load(Relaxed) - before) / 1000
}

fn all_past(run: &Simulation, step: usize) -> Option<Duration> {
    run.ranks
        .completed
        .get(&step)
        .filter(|(ranks, _)| *ranks == run.scenario.layout.size())
        .map(|(_, time)| *time)
}

const PAUSE: Duration = Duration::from_secs(5);

/// Between rounds the ranks pause, so that they all enter the next fence at the same moment.
fn job(nodes: u32, ranks: u32, bytes: usize, rounds: usize) -> Scenario {
    let round = [
        Step::Put(bytes),
        Step::fence(Collect::Yes),
        Step::Pause(PAUSE),
    ];
    let mut job = Scenario::new(nodes, ranks, vec![round; rounds].concat());
    job.settings.collect_budget = BUDGET;
    job
}

/// The time, rounds and most links of a node in a third fence, which finds its links open.
fn later_fence(nodes: u32, bytes: usize, tree_bytes: u64) -> (u128, u32, usize) {
    let mut run = Simulation::new(Scenario {
        tree_bytes,
        ..job(nodes, nodes, bytes, 3)
    });
    run.run_until(|run| run.next_time() >= PAUSE * 2);
    run.network.depth.clear();
    run.run_until(|run| all_past(run, 8).is_some());
    let rounds = run.network.depth.values().max().copied().unwrap_or(0);
    let links = run
        .nodes
        .iter_mut()
        .flatten()
        .map(|node| node.links().usage().count())
        .max()
        .unwrap_or(0);
    ((run.now - PAUSE * 2).as_micros(), rounds, links)
}

fn growth(nodes: u32) {
    let ranks = nodes * RANKS_PER_NODE;
    let (_, rounds, links) = later_fence(nodes, 256 * RANKS_PER_NODE as usize, TREE_BYTES);
    let mut run = Simulation::new(job(nodes, ranks, 256, 1));
    run.run_until(|run| all_past(run, 2).is_some());
    let (start_up, messages, bytes) = (run.now, run.network.messages, run.network.bytes);
    let hub_time = run.effort[&NodeId::HUB];
    let node_time = (run.effort.values().sum::<Duration>() - hub_time) / nodes;
    let (node_memory, hub_memory) = (kilobytes(run.nodes) / nodes as usize, kilobytes(run.hub));
    let [start_up, node_time, hub_time] =
        [start_up, node_time, hub_time].map(|time| time.as_micros());
    println!(
        "{nodes},{ranks},{rounds},{messages},{bytes},{links},{start_up},{node_time},{node_memory},{hub_time},{hub_memory}"
    );
}

fn main() {
    let Model {
        latency,
        overhead,
        bytes_per_second,
        ..
    } = Model::default();
    println!(
        "# Simulated on the real core. The network has a latency of {latency:?} and no shared bottleneck; a message costs"
    );
    println!(
        "# its sender and its receiver {overhead:?} each, and a machine sends and receives {} GB/s.",
        bytes_per_second / 1e9
    );
    println!(
        "# Each rank puts 256 bytes and enters a collecting fence, with collect_budget={}M: above about 280 nodes",
        BUDGET >> 20
    );
    println!(
        "# it is a barrier. Messages, bytes and times are from the launch to the end of that fence, with all"
    );
    println!(
        "# handshakes; rounds and links are those of a later fence; CPU time and memory are real, and a node's are the mean."
    );
    println!(
        "nodes,ranks,rounds,messages,bytes,links_per_node,model_us,node_cpu_us,node_kb,hub_cpu_us,hub_kb"
    );
    [16, 64, 256, 1024, 4096, 10_000]
        .into_iter()
        .for_each(growth);
    println!("\nnodes,bytes_per_node,tree_us,bruck_us,chosen_us");
    for nodes in [16, 128, 1024] {
        for bytes in [16, 256, 1024, 16384]
            .into_iter()
            .filter(|bytes| bytes * nodes as usize <= BUDGET / 2)
        {
            let [tree, bruck, chosen] =
                [u64::MAX, 0, TREE_BYTES].map(|limit| later_fence(nodes, bytes, limit).0);
            println!("{nodes},{bytes},{tree},{bruck},{chosen}");
        }
    }
}
