"""The memory that a plugin adds to slurmstepd, and the CPU that an idle job uses."""

import re
import time
from functools import partial
from pathlib import Path

from measure import number, table
from testbed import OURS, Cluster, Shape, Testbed

SHAPE = Shape(4, 4)


def memory(cluster: Cluster, plugin: str, program: str, fields: list[str]) -> float:
    """The sum of some fields of a slurmstepd's status, in kB, as a rank ends. The mean over the ranks."""
    output = cluster.run(f"{cluster.srun(plugin, SHAPE)} sh -c '{program} && cat /proc/$PPID/status'").output
    return sum(float(size) for field in fields for size in re.findall(rf"{field}:\s*(\d+)", output)) / SHAPE.ranks


def idle_cpu(cluster: Cluster, launcher: str, program: str) -> float:
    """Microseconds of CPU that srun and all slurmstepds use in a second, while ranks wait in a fence."""
    with cluster.start(f"{launcher} sh -c 'echo $PPID; exec {program}'") as srun:
        assert srun.stdout
        processes = {srun.pid, *(int(srun.stdout.readline()) for _ in range(SHAPE.ranks))}

        def used() -> float:
            threads = (thread for process in processes for thread in Path(f"/proc/{process}/task").iterdir())
            return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e3

        time.sleep(1.2)
        before = used()
        time.sleep(1)
        after = used()
        srun.communicate()
    return after - before


def footprint(testbed: Testbed) -> str:
    cluster, wireup = testbed.cluster, f"{testbed.program('pmix5/pmix_wireup')} collect 256 1"
    programs = {"none": "true", OURS: wireup, "pmix": wireup}
    sizes = []
    for name, fields in [("Peak resident", ["VmHWM"]), ("Without shared code", ["RssAnon", "RssShmem"])]:
        contenders = {plugin: partial(memory, cluster, plugin, line, fields) for plugin, line in programs.items()}
        floor, ours, stock = testbed.race(3, contenders).values()
        costs = ours.median - floor.median, stock.median - floor.median
        gain = testbed.targets.gain(f"memory added to slurmstepd: {name.lower()}", *costs, 3)
        sizes.append([name, floor, ours, stock, " / ".join(map(number, costs)), gain])
    header = [f"slurmstepd at {SHAPE}, kB", "`--mpi=none`", "rollcall", "`--mpi=pmix`", "Added", "Gain"]

    waiting = f"{testbed.program('pmix/pmix_timeout')} none"
    contenders = {"none": partial(idle_cpu, cluster, cluster.srun("none", SHAPE), "sleep 2.5")}
    for path in ["tcp", "ucx"]:
        launcher = f"ROLLCALL_TRANSPORT={path} ROLLCALL_UCX_TLS=tcp {cluster.srun(OURS, SHAPE)}"
        contenders[path] = partial(idle_cpu, cluster, launcher, waiting)
    samples = testbed.race(2, contenders)
    floor = samples.pop("none")
    rows = []
    for path, ours in samples.items():
        added = ours.median - floor.median
        testbed.targets.check(f"idle CPU added over {path}, µs a second", number(added), "under 1,000", added < 1000)
        rows.append([f"{SHAPE}, {path}", floor, ours])
    idle = table(["Idle CPU, µs a second", "`--mpi=none`", "rollcall"], rows)
    return f"{table(header, sizes)}\n\n{idle}"
