//! Hosts, host files, and which rank goes where.

use crate::Workdir;

#[track_caller]
fn placed(workdir: &Workdir, variables: &str, flags: &str) -> String {
    workdir
        .run(&format!("{variables} rollcall run --dry-run {flags} app"))
        .exits(0)
        .stdout
        .lines()
        .collect::<Vec<_>>()
        .join("; ")
}

#[test]
fn ranks_are_dealt_as_the_flags_say() {
    let workdir = Workdir::new();
    workdir.write("hosts", "a slots=2 max_slots=3\nb slots=2\nc slots=0\n");
    for (flags, expected) in [
        ("-H a:2,b:2", "a: 0-1; b: 2-3"),
        ("-hosts a:4,b:4 -n 5", "a: 0-3; b: 4"),
        ("-host a:4,b:4 -n 2", "a: 0-1"),
        ("-H a -H b -n 4", "a: 0-1; b: 2-3"),
        ("-H a,b,B,A", "a: 0,3; b: 1-2"),
        ("-H n[01-02,7]:2", "n01: 0-1; n02: 2-3; n7: 4-5"),
        ("-H a:1,b:3 -map-by node", "a: 0; b: 1-3"),
        ("-H a,b -n 5 --map-by NODE", "a: 0,2,4; b: 1,3"),
        ("-H a:8,b:8 -N 2", "a: 0-1; b: 2-3"),
        ("-H a,b -npernode 1", "a: 0; b: 1"),
        ("-H a,b -ppn 2 -n 6", "a: 0-1,4-5; b: 2-3"),
        ("-H a,b --map-by ppr:3:node", "a: 0-2; b: 3-5"),
        ("-H a:2,b:2 -n 1 app : -n 3", "a: 0-1; b: 2-3"),
        ("-H b -n 1 app : -H a -n 2", "b: 0; a: 1-2"),
        ("-hostfile hosts", "a: 0-1; b: 2-3"),
        ("-machinefile hosts -n 8", "a: 0-2; b: 3-7"),
        ("-f hosts -H b", "b: 0-1"),
        ("--simulate-nodes 3", "node1: 0; node2: 1; node3: 2"),
        (
            "--simulate-nodes 3 -n 7",
            "node1: 0-2; node2: 3-4; node3: 5-6",
        ),
        (
            "--simulate-nodes 2 -n 3 app : -n 1",
            "node1: 0-1; node2: 2-3",
        ),
        (
            "--simulate-nodes 2 -n 4 -map-by node",
            "node1: 0,2; node2: 1,3",
        ),
    ] {
        assert_eq!(placed(&workdir, "", flags), expected, "{flags}");
    }
    workdir
        .run("rollcall run -f hosts -H a -n 4 true")
        .exits(2)
        .says(&["no room for 4 ranks", "max_slots"]);
    workdir
        .run("rollcall run -f hosts -H z true")
        .exits(2)
        .says(&["z is not among", "host file"]);
}

#[test]
fn this_machine_has_one_name_and_a_slot_for_each_cpu() {
    let workdir = Workdir::new();
    let name = nix::unistd::gethostname().unwrap().into_string().unwrap();
    assert_eq!(
        placed(&workdir, "", &format!("-H localhost,127.0.0.1,{name}")),
        format!("{name}: 0-2")
    );
    workdir
        .run("test $(rollcall run echo | wc -l) = $(nproc)")
        .exits(0);
}

#[test]
fn an_allocation_gives_the_hosts_and_their_ceiling() {
    let workdir = Workdir::new();
    let job = "SLURM_JOB_ID=1 SLURM_JOB_NODELIST=c[1-3] SLURM_TASKS_PER_NODE='2(x2),1' SLURM_JOB_CPUS_PER_NODE='2(x3)'";
    assert_eq!(placed(&workdir, job, ""), "c1: 0-1; c2: 2-3; c3: 4");
    assert_eq!(placed(&workdir, job, "-H c2"), "c2: 0-1");
    assert_eq!(
        placed(&workdir, job, "-n 8 --oversubscribe"),
        "c1: 0-2; c2: 3-5; c3: 6-7"
    );
    workdir
        .run(&format!("{job} rollcall run -n 7 true"))
        .exits(2)
        .says(&["no room for 7 ranks", "--oversubscribe"]);
    workdir
        .run(&format!("{job} rollcall run -H c4 true"))
        .exits(2)
        .says(&["c4 is not among", "allocation"]);
}

#[test]
fn host_files_work_as_people_save_them() {
    let workdir = Workdir::new();
    let utf16: Vec<_> = "\u{feff}n01:2\r\nn02:2\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for content in [
        &b"n01 slots=2\nn02 slots=2\n"[..],
        b"n01:2\nn02 : 2",
        b"n01\nn01\nn02\nn02\n",
        b"n[01-02] slots=2",
        b"n[01, 02]:2",
        b"n01:2, n02:2,",
        b"# caf\xe9\n\n\tn01\tSLOTS = 2\tMax-Slots=4  # note\n  n02 cpu=2 \n\n",
        b"\xef\xbb\xbfn01 slots=2\r\nn02 max_slots=2\r\n",
        b"n01 slots=2\rn02\xc2\xa0slots=2\r",
        &utf16,
    ] {
        assert_eq!(
            placed(workdir.write("hosts", content), "", "-f hosts"),
            "n01: 0-1; n02: 2-3",
            "{}",
            content.escape_ascii()
        );
    }
}

#[test]
fn a_bad_line_is_named_with_its_file_and_number() {
    let workdir = Workdir::new();
    for (line, cause) in [
        ("b slots=two", "\"two\""),
        ("b:-1", "\"-1\""),
        ("b 4", "expected slots=N"),
        ("b slats=4", "\"slats=4\""),
        ("b:2 slots=3", "repeats"),
        ("b:2:3", "HOST:SLOTS"),
        ("b slots=3 max_slots=2", "more than max_slots"),
        ("b[3-1]", "ascending"),
        ("b[1-99999999]", "over the limit"),
        ("-oProxyCommand", "not a host name"),
    ] {
        workdir
            .write("hosts", format!("a\r\n\r\n{line}\r\n"))
            .run("rollcall run --dry-run -f hosts true")
            .exits(2)
            .says(&["hosts:3: ", cause]);
    }
    workdir
        .write("hosts", "# nothing\n")
        .run("rollcall run -f hosts true")
        .exits(2)
        .says(&["names no host"]);
    workdir
        .run("rollcall run -f /dev/zero true")
        .exits(2)
        .says(&["over the limit"]);
}
