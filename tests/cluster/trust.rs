//! slurmstepd is root, and the job's user and other users are not.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::busy::Busy;
use crate::launch::{AS_NOBODY, NODES, across, new_cluster, run, shared, srun, wireup};
use crate::support::{Stack, await_that};

#[test]
fn another_users_process_cannot_take_a_ranks_place() {
    let cluster = new_cluster();
    let mut busy = Busy::held(&cluster, &format!("{AS_NOBODY} {}", srun(4, 2)));
    let environment = fs::read_to_string(format!("/proc/{}/environ", busy.rank(5))).unwrap();
    let variables: Vec<_> = environment
        .split('\0')
        .filter(|variable| variable.starts_with("PMIX_"))
        .collect();
    // In a user namespace it even claims to have the job's uid.
    for disguise in ["", "unshare --map-user=65534 --map-group=65534"] {
        let user = "setpriv --reuid=65533 --regid=65533 --clear-groups";
        let outcome = cluster
            .start_on(
                "n3",
                &format!(
                    "{user} {disguise} env '{}' {}",
                    variables.join("' '"),
                    wireup()
                ),
            )
            .wait();
        outcome
            .fails()
            .require(outcome.stderr.contains(": init: "), "PMIx_Init to fail");
    }
    busy.release();
    busy.survives();
}

#[test]
fn cleanup_has_only_the_users_rights() {
    let cluster = shared();
    let roots = "mkdir -p cleanup/folder && cd cleanup && touch file folder/file && install -d -o 65534 own";
    let own = "mkdir -p own/folder/deep && touch own/file own/folder/deep/file && ln -s $PWD/folder own/folder/link \
               && ln -s $PWD/folder own/link";
    cluster.on("head", &format!("{roots} && {AS_NOBODY} sh -c '{own}'"));
    let paths = "$PWD/cleanup/{file,folder/,own/link/file,own/file,own/folder/}";
    let outcome = run(&format!(
        "{AS_NOBODY} {} {} {paths}",
        srun(1, 1),
        Stack::PMIX.program("pmix_cleanup")
    ));
    outcome.passes().require(
        outcome.stderr.contains("logged by the server"),
        "the logged line",
    );
    let exists = |name: &str| cluster.file("cleanup").join(name).exists();
    await_that("the user's files are gone", || {
        !exists("own/file") && !exists("own/folder")
    });
    assert!(
        exists("file") && exists("folder/file"),
        "root's files were removed"
    );
}

#[test]
fn root_writes_nowhere_that_the_user_could_not() {
    let cluster = shared();
    cluster.on("head", "mkdir roots-own");
    for variable in [
        "ROLLCALL_TMPDIR",
        "TMPDIR",
        "SLURM_PMIX_TMPDIR",
        "ROLLCALL_TRACE",
        "UCX_LOG_FILE",
    ] {
        let path = if variable.ends_with("DIR") {
            "roots-own"
        } else {
            "roots-own/file"
        };
        let look = r#"sh -c 'ls -A roots-own; exec "$@"' sh"#;
        let outcome = run(&format!(
            "{AS_NOBODY} env ROLLCALL_TRANSPORT=ucx {variable}=$PWD/{path} {} {look} {}",
            srun(2, 1),
            wireup()
        ));
        outcome.passes().require(
            outcome.stdout.lines().all(|line| line.starts_with("ok")),
            "nothing in root's folder",
        );
        assert_eq!(
            fs::read_dir(cluster.file("roots-own")).unwrap().count(),
            0,
            "{variable}"
        );
    }
    run(&format!(
        "{AS_NOBODY} env ROLLCALL_TRACE=users-trace {} {}",
        srun(2, 1),
        wireup()
    ))
    .passes();
    assert_eq!(cluster.file("users-trace").metadata().unwrap().uid(), 65534);
}

/// The secret is 32 bytes, which a contact string and a ticket spell in hexadecimal.
fn could_hold_secret(text: &str) -> bool {
    text.split(|character: char| !character.is_ascii_hexdigit())
        .any(|digits| digits.len() >= 64)
}

#[test]
fn the_secret_reaches_no_rank_log_or_command_line() {
    let cluster = new_cluster();
    for launcher in [
        format!("{} --slurmd-debug=verbose", srun(4, 2)),
        across(&cluster, "n1:2,n2:2,n3:2,n4:2"),
    ] {
        let busy = Busy::under(&cluster, &format!("ROLLCALL_LOG=trace {launcher}"));
        let environments = (0..8)
            .map(|rank| fs::read_to_string(format!("/proc/{}/environ", busy.rank(rank))).unwrap());
        let mut texts: Vec<_> = environments.collect();
        texts.extend(
            NODES
                .iter()
                .chain(&["head"])
                .map(|host| cluster.on(host, "pgrep --ns $$ --nslist net --list-full")),
        );
        texts.push(busy.survives().stderr);
        texts.push(cluster.on("head", "cat ../log/*"));
        for line in texts.iter().flat_map(|text| text.split(['\0', '\n'])) {
            assert!(!could_hold_secret(line), "{line}");
        }
    }
}
