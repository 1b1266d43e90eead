//! Jobs of up to 10,000 nodes and a million ranks, on the real core and a model of the network.
//! Prints two CSV tables: how a job's costs grow, and the tree beside Bruck's exchange.

#[allow(dead_code, unused_imports, reason = "the tests use the rest of it")]
#[path = "../tests/simulation/model/mod.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use model::{Scenario, Simulation, Step};
use rollcall::internals::{Collect, NodeId, TREE_BYTES};

const RANKS_PER_NODE: u32 = 100;
/// All simulated nodes share this machine's memory, so they cannot each collect the default budget.
const BUDGET: usize = 8 << 20;
/// Between rounds the ranks wait for a multiple of this, so that they all enter the next fence at once.
const PAUSE: Duration = Duration::from_secs(5);
/// The number of a round's fence among the steps of a rank, after its join and its put.
const FIRST_FENCE: usize = 2;
const STEPS_PER_ROUND: usize = 3;

static FREED: AtomicUsize = AtomicUsize::new(0);

/// Counts the bytes that are freed.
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

fn job(nodes: u32, ranks: u32, bytes: usize, rounds: usize) -> Scenario {
    let round: [_; STEPS_PER_ROUND] = [
        Step::put(bytes),
        Step::fence(Collect::Yes),
        Step::Pause(PAUSE),
    ];
    let mut job = Scenario::new(nodes, ranks, vec![round; rounds].concat());
    job.settings.collect_budget = BUDGET;
    job
}

/// What a third fence costs, which finds its links open.
struct LaterFence {
    microseconds: u128,
    rounds: u32,
    most_links: usize,
}

fn later_fence(nodes: u32, bytes: usize, tree_bytes: u64) -> LaterFence {
    let mut run = Simulation::new(Scenario {
        tree_bytes,
        ..job(nodes, nodes, bytes, 3)
    });
    let start = PAUSE * 2;
    run.run_until(|run| run.next_time() >= start);
    run.network.take_rounds();
    run.run_until(|run| run.ranks.have_completed(FIRST_FENCE + 2 * STEPS_PER_ROUND));
    LaterFence {
        microseconds: (run.now - start).as_micros(),
        rounds: run.network.take_rounds(),
        most_links: run.most_links(),
    }
}

fn print_growth(nodes: u32) {
    let ranks = nodes * RANKS_PER_NODE;
    let LaterFence {
        rounds, most_links, ..
    } = later_fence(nodes, 256 * RANKS_PER_NODE as usize, TREE_BYTES);

    let mut run = Simulation::new(job(nodes, ranks, 256, 1));
    run.run_until(|run| run.ranks.have_completed(FIRST_FENCE));
    let (messages, bytes) = run.network.traffic();
    let hub_time = run.cpu_time[&NodeId::HUB];
    let node_time = (run.cpu_time.values().sum::<Duration>() - hub_time) / nodes;
    let [start_up, node_time, hub_time] =
        [run.now, node_time, hub_time].map(|time| time.as_micros());
    let (hub, all_nodes) = run.into_machines();
    let node_memory = kilobytes(all_nodes) / nodes as usize;
    let hub_memory = kilobytes(hub);
    println!(
        "{nodes},{ranks},{rounds},{messages},{bytes},{most_links},{start_up},{node_time},\
         {node_memory},{hub_time},{hub_memory}"
    );
}

fn print_method() {
    let model = job(1, 1, 0, 0).model;
    let (latency, overhead) = (model.latency, model.overhead);
    println!(
        "# The network has a latency of {latency:?} and no shared bottleneck. A message costs its sender\n\
         # and its receiver {overhead:?} each, and a machine sends and receives {} GB/s. Each rank puts 256\n\
         # bytes and enters a collecting fence, with collect_budget={}M, so above about 280 nodes the\n\
         # fence is a barrier. Messages, bytes and times are from the launch to the end of that fence,\n\
         # with all handshakes. Rounds and links are those of a later fence. CPU time and memory are\n\
         # real, and a node's are the mean.",
        model.bytes_per_second / 1e9,
        BUDGET >> 20
    );
}

fn main() {
    print_method();
    println!(
        "nodes,ranks,rounds,messages,bytes,links_per_node,model_us,node_cpu_us,node_kb,hub_cpu_us,hub_kb"
    );
    for nodes in [16, 64, 256, 1024, 4096, 10_000] {
        print_growth(nodes);
    }

    println!("\nnodes,bytes_per_node,tree_us,bruck_us,chosen_us");
    for nodes in [16, 128, 1024] {
        for bytes in [16, 256, 1024, 16384] {
            if bytes * nodes as usize > BUDGET / 2 {
                continue;
            }
            let [tree, bruck, chosen] = [u64::MAX, 0, TREE_BYTES]
                .map(|tree_bytes| later_fence(nodes, bytes, tree_bytes).microseconds);
            println!("{nodes},{bytes},{tree},{bruck},{chosen}");
        }
    }
}
