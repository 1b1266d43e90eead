//! Ranks are sent each other's keys before they ask, and never a value that goes stale.

use crate::launch::{command, launchers, run, simulated};
use crate::support::{Outcome, Stack};

const COUNTED: &str = "ROLLCALL_LOG=rollcall::pmix=trace";

/// How many gets reached the node from rank 1.
fn gets(outcome: &Outcome) -> usize {
    let is_get = |line: &&str| line.contains("rank=1 command=Get");
    outcome.stderr.lines().filter(is_get).count()
}

cases! {
    [open_mpi_reads_its_node_in_one_request] for
    openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")]
    openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")]
    openmpi4_pmix3 = Stack::OPENMPI4_PMIX3,
}

fn open_mpi_reads_its_node_in_one_request(stack: Stack) {
    let job = format!("{} {}", simulated(1, 12), command(stack, "mpi_hello 12"));
    let by_default = run(&format!("{COUNTED} {job}"));
    by_default
        .passes()
        .require(gets(&by_default) <= 2, "at most 2 gets");
    let without = run(&format!("{COUNTED} ROLLCALL_READ_AHEAD=no {job}"));
    without
        .passes()
        .require(gets(&without) >= 11, "a get of each rank");
}

cases! {
    [
        all_brings_any_keys_in_few_requests,
        a_programs_own_key_is_never_sent_unasked,
        what_an_earlier_program_left_is_never_sent_unasked,
    ] for
    pmix4 = Stack::PMIX,
    #[cfg(feature = "conda-clients")]
    pmix5 = Stack::PMIX5,
    #[cfg(feature = "conda-clients")]
    pmix6 = Stack::PMIX6,
}

fn all_brings_any_keys_in_few_requests(stack: Stack) {
    let program = command(stack, "pmix_wireup collect 256 3");
    let outcome = run(&format!(
        "{COUNTED} ROLLCALL_READ_AHEAD=all {} {program}",
        simulated(4, 3)
    ));
    let is_few = (3..=9).contains(&gets(&outcome));
    outcome
        .passes()
        .require(is_few, "1 to 3 gets a round, not 11");
}

fn a_programs_own_key_is_never_sent_unasked(stack: Stack) {
    for (launcher, key) in launchers(2, 3).iter().zip(["btl.mine.4.1", "hostname"]) {
        let program = command(stack, &format!("pmix_unread {key} {key} second"));
        run(&format!("{launcher} {program}")).passes();
    }
}

fn what_an_earlier_program_left_is_never_sent_unasked(stack: Stack) {
    let program = stack.program("pmix_unread");
    let script = format!("{program} a key old && {program} b key new");
    let launcher = simulated(2, 3);
    run(&format!(
        "ROLLCALL_READ_AHEAD=all {launcher} sh -c '{script}'"
    ))
    .exits(0)
    .has_oks(2);
}
