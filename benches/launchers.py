"""`rollcall run` on one machine, against the MPI libraries' own launchers."""

from measure import Sample, table
from testbed import CLIENTS, Testbed

RIVALS = {
    "Open MPI's mpirun": "mpirun.openmpi --oversubscribe --bind-to none",
    "PRRTE": f"{CLIENTS}/openmpi5/bin/prterun --allow-run-as-root --map-by :oversubscribe --bind-to none",
    "Hydra": f"{CLIENTS}/mpich5/bin/mpiexec",
}


def rollcall(testbed: Testbed) -> str:
    return f"{testbed.stage}/rollcall run --oversubscribe --bind-to none"


def launch(testbed: Testbed) -> str:
    rows = []
    for name, program, arguments, rival, target in [
        ("Open MPI `mpi_hello`", "openmpi/mpi_hello", "{}", "Open MPI's mpirun", 2.5),
        ("`pmix_wireup`", "pmix5/pmix_wireup", "collect 256 1", "PRRTE", 2),
        ("MPICH `mpi_hello`", "mpich5/mpi_hello", "{}", "Hydra", 1),
    ]:
        for ranks in [4, 16]:
            job = f"-n {ranks} {testbed.program(program)} {arguments.format(ranks)}"
            lines = [f"{launcher} {job}" for launcher in [rollcall(testbed), RIVALS[rival]]]
            ours, theirs = testbed.race(15, {line: testbed.cluster.elapsed(line) for line in lines}).values()
            gain = testbed.targets.gain(f"{name} on {ranks} ranks, against {rival}", ours.median, theirs.median, target)
            rows.append([name, ranks, ours, rival, theirs, gain])
    return table(["Whole job, ms", "Ranks", "rollcall", "Rival", "Its time", "Gain"], rows)


def output(testbed: Testbed) -> str:
    cluster = testbed.cluster
    launchers = {"rollcall": rollcall(testbed), **RIVALS}

    def forward(size: int, runs: int, names: list[str]) -> dict[str, Sample]:
        cluster.run(f"head -c {size // 4} <(yes {'x' * 79}) >/tmp/lines")
        lines = {name: f"{launchers[name]} -n 4 cat /tmp/lines | wc -c" for name in names}
        return testbed.race(runs, {name: cluster.elapsed(line, str(size)) for name, line in lines.items()})

    # Only the fastest rival gets the whole gigabyte, which takes the slowest most of a minute.
    heat = forward(40_000_000, 3, list(launchers))
    best = min(RIVALS, key=lambda name: heat[name].median)
    final = forward(1_000_000_000, 5, ["rollcall", best])
    cluster.run("rm /tmp/lines")
    gain = testbed.targets.gain(f"1 GB of output, against {best}", final["rollcall"].median, final[best].median, 1)
    rows: list[list[object]] = [
        ["40 MB", *heat.values(), ""],
        ["1 GB", *(final.get(name, "") for name in launchers), gain],
    ]
    return table(["From 4 ranks, ms", *launchers, "Gain"], rows)
