//! What jobs cost in time, links, messages and wake-ups.

use rollcall::Path;

use crate::jobs::{assert_succeeded, hello, seconds};
use crate::model::{Fault, Scenario, Simulation, Step};
use rollcall::internals::{Collect, NodeId};

#[test]
fn a_firewall_between_all_nodes_costs_under_half_a_second() {
    for transport in [Path::Tcp, Path::Ucx] {
        let mut job = hello(300, 600);
        job.script
            .splice(3..3, (1..8).map(|node| Step::get(node * 70)));
        for node in (0..300).map(NodeId) {
            job.faults.push((0, Fault::Firewall(node, Path::Tcp)));
            job.faults.push((0, Fault::Firewall(node, Path::Ucx)));
        }
        job.settings.transport = transport;
        job.settings.report = true;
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
    job.settings.transport = Path::Ucx;
    job.settings.report = true;
    job.faults = vec![(0, Fault::Firewall(NodeId(1), Path::Ucx))];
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
        run.run_until(|run| run.ranks.have_completed(3));
        let links = run.most_links() as u64;
        run.run_until(|run| run.hub.is_finished());
        assert_succeeded(&run);
        let (messages, bytes) = run.network.traffic();
        let nodes = u64::from(nodes);
        (links, messages / nodes, bytes / nodes)
    });
    let ((_, small_messages, small_bytes), (links, messages, bytes)) = (small, large);
    assert!(links <= 20, "{large:?}");
    assert!(messages <= small_messages + 3, "{small:?} {large:?}");
    assert!(bytes <= small_bytes * 5 / 4, "{small:?} {large:?}");
}

#[test]
fn a_fence_takes_rounds_in_the_logarithm_of_its_nodes() {
    let pause = seconds(5.0);
    // Up and down the tree, one exchange for each doubling, and an acknowledgement.
    for (nodes, most_rounds) in [(16, 2 + 4 + 1), (128, 4 + 7 + 1)] {
        let round = vec![
            Step::put(4000),
            Step::fence(Collect::Yes),
            Step::Pause(pause),
        ];
        // The second fence finds its links open.
        let script = vec![round; 2].concat();
        let mut run = Simulation::new(Scenario::new(nodes, nodes, script));
        run.run_until(|run| run.next_time() >= pause);
        run.network.take_rounds();
        run.run_until(|run| run.ranks.have_completed(5));
        let rounds = run.network.take_rounds();
        assert!(rounds <= most_rounds, "{rounds} rounds on {nodes} nodes");
    }
}
