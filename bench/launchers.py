"""`rollcall run` on one machine, against the MPI libraries' own launchers."""

from measure import gain, table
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
            ours, theirs = testbed.race(7, {line: testbed.cluster.elapsed(line) for line in lines}).values()
            rows.append([name, ranks, ours, rival, theirs, *gain(ours.median, theirs.median, target)])
    return table(["Whole job, ms", "Ranks", "rollcall", "Rival", "Its time", "Gain", "Target", ""], rows)


def output(testbed: Testbed) -> str:
    cluster, share = testbed.cluster, 250_000_000
    cluster.run(f"head -c {share} <(yes {'x' * 79}) >/tmp/lines")
    launchers = {"rollcall": rollcall(testbed), **RIVALS}
    lines = {name: f"{launcher} -n 4 cat /tmp/lines | wc -c" for name, launcher in launchers.items()}
    ours, *others = testbed.race(
        3, {name: cluster.elapsed(line, str(4 * share)) for name, line in lines.items()}
    ).values()
    cluster.run("rm /tmp/lines")
    row = ["1 GB from 4 ranks", ours, *others, *gain(ours.median, min(other.median for other in others), 1)]
    return table(["Forwarding, ms", *launchers, "Gain", "Target", ""], [row])
