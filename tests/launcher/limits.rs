//! The launcher under the limits that login nodes set.

use crate::{run, sorted};

#[test]
fn many_ranks_fit_in_a_small_address_space() {
    for flags in ["", "--simulate-nodes 8"] {
        let outcome = run(&format!(
            "ulimit -v 200000; rollcall run -n 128 {flags} echo"
        ));
        assert_eq!(sorted(&outcome).len(), 128, "{flags}");
    }
}

#[test]
fn a_running_rank_costs_three_descriptors() {
    // At four descriptors each, these ranks would take all that there are.
    let rank = "sh -c 'touch up.$PMI_RANK; until [ -e up.255 ]; do sleep 1; done; echo'";
    let outcome = run(&format!("ulimit -n 1024; rollcall run -n 256 {rank}"));
    assert_eq!(sorted(&outcome).len(), 256);
}

#[test]
fn ranks_keep_the_users_file_limit_while_we_need_more() {
    assert_eq!(
        sorted(&run("ulimit -Sn 64; rollcall run -n 40 sh -c 'ulimit -Sn'")),
        ["64"; 40]
    );
}

#[test]
fn running_out_of_descriptors_names_the_limit() {
    for (ranks, named) in [(35, "open files"), (80, "file descriptors")] {
        run(&format!(
            "ulimit -n 100; rollcall run -n {ranks} sleep 1000"
        ))
        .exits(1)
        .says(&[named, "ulimit -"]);
    }
}
