//! The calls of PMIx, from each libpmix. Each program of `tests/programs/` says what it checks.

use crate::launch::{SRUN, across, command, launchers, passes, run, shared, srun};
use crate::support::Stack;

cases! {
    [
        overlapping_subset_fences, layout_before_any_fence, get_with_no_rank, fence_timeout, keys_added_after_a_fence,
        keys_refreshed_after_a_fence, large_values, every_value_type, scopes, concurrent_gets, groups, events,
        publish_and_lookup, collecting_beyond_the_budget, one_node, local_ranks, a_childs_place,
        group_by_invitation, an_overwritten_key_is_reported,
    ] for
    debian = Stack::PMIX,
    #[cfg(feature = "conda-clients")] pmix5 = Stack::PMIX5,
    #[cfg(feature = "conda-clients")] pmix6 = Stack::PMIX6,
}

fn collected_and_direct(stack: Stack, line: &str) {
    passes(4, 2, stack, &format!("{line} collect"));
    passes(4, 2, stack, &format!("{line} direct"));
}

fn overlapping_subset_fences(stack: Stack) {
    passes(4, 2, stack, "pmix_subsets");
    passes(4, 1, stack, "pmix_subsets serial");
}

fn layout_before_any_fence(stack: Stack) {
    // The program compares with real host names, which simulated nodes lack.
    for launcher in [
        srun(4, 2),
        format!("{} -m cyclic", srun(3, 2)),
        across(shared(), "n1:1,n2:3,n3:2"),
    ] {
        run(&format!("{launcher} {}", stack.program("pmix_layout"))).passes();
    }
}

fn get_with_no_rank(stack: Stack) {
    collected_and_direct(stack, "pmix_any_rank");
}

fn fence_timeout(stack: Stack) {
    passes(4, 2, stack, "pmix_timeout");
}

fn keys_added_after_a_fence(stack: Stack) {
    collected_and_direct(stack, "pmix_rekey add");
}

fn keys_refreshed_after_a_fence(stack: Stack) {
    collected_and_direct(stack, "pmix_rekey refresh");
}

fn an_overwritten_key_is_reported(stack: Stack) {
    for launcher in launchers(2, 2) {
        run(&format!(
            "{launcher} {}",
            command(stack, "pmix_rekey overwrite direct")
        ))
        .fails()
        .says(&["old value", "test.first", "PMIX_GET_REFRESH_CACHE"]);
    }
}

fn large_values(stack: Stack) {
    passes(4, 2, stack, "pmix_large collect");
    passes(2, 2, stack, "pmix_large direct 40000000");
}

fn every_value_type(stack: Stack) {
    collected_and_direct(stack, "pmix_values");
}

fn scopes(stack: Stack) {
    collected_and_direct(stack, "pmix_scopes");
}

fn concurrent_gets(stack: Stack) {
    passes(4, 2, stack, "pmix_many_gets");
}

fn groups(stack: Stack) {
    passes(3, 2, stack, "pmix_groups");
}

fn events(stack: Stack) {
    passes(4, 2, stack, "pmix_events");
}

fn publish_and_lookup(stack: Stack) {
    passes(4, 2, stack, "pmix_names");
}

fn collecting_beyond_the_budget(stack: Stack) {
    run(&format!(
        "ROLLCALL_COLLECT_BUDGET=4K {} {}",
        srun(4, 2),
        command(stack, "pmix_wireup collect 4096 3")
    ))
    .passes();
}

fn one_node(stack: Stack) {
    passes(1, 1, stack, "pmix_wireup collect 256 2");
    passes(1, 16, stack, "pmix_wireup collect 256 2");
}

fn local_ranks(stack: Stack) {
    passes(2, 2, stack, "pmix_neighbours");
}

fn a_childs_place(stack: Stack) {
    let srun = format!("salloc -Q -N2 --ntasks-per-node=3 {SRUN} -N2 -n2 --ntasks-per-node=1");
    for launcher in [srun, across(shared(), "n1:3,n2:3 -n 2 -map-by node")] {
        run(&format!(
            "{launcher} {}",
            command(stack, "pmix_neighbours spawn")
        ))
        .passes();
    }
}

fn group_by_invitation(stack: Stack) {
    for launcher in launchers(2, 1) {
        run(&format!(
            "{launcher} {}",
            command(stack, "pmix_invite invite")
        ))
        .passes()
        .says(&["invitation", "not supported"]);
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn group_bootstrap() {
    for launcher in launchers(2, 1) {
        run(&format!(
            "{launcher} {}",
            command(Stack::PMIX6, "pmix_invite bootstrap")
        ))
        .passes()
        .says(&["bootstrap", "not supported"]);
    }
}

#[cfg(feature = "conda-clients")]
#[test]
fn three_versions_share_a_job() {
    for line in [
        "pmix_wireup collect 256 3",
        "pmix_wireup direct 256 3",
        "pmix_groups",
        "pmix_events",
        "pmix_names",
    ] {
        let [first, second, third] =
            [Stack::PMIX, Stack::PMIX5, Stack::PMIX6].map(|stack| command(stack, line));
        let choice = format!(
            "case $((PMIX_RANK % 3)) in 0) exec {first};; 1) exec {second};; 2) exec {third};; esac"
        );
        for launcher in launchers(3, 2) {
            run(&format!("{launcher} sh -c '{choice}'")).passes();
        }
    }
}
