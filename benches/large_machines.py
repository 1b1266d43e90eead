"""A cluster of large simulated machines, and the CPU time that a job's daemons use on it."""

import ctypes
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from testbed import OURS, Cluster, Shape, Testbed

# hwloc's description of two packages with 128 cores each, and two threads on a core.
MACHINE = "package:2 numa:4 l3:4 l2:8 l1d:1 l1i:1 core:1 pu:2"
DAEMONS = {"slurmstepd", "hydra_pmi_proxy"}
PR_SET_CHILD_SUBREAPER = 36
LIBC = ctypes.CDLL(None)


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Daemons leave their parents. As our children, they keep their CPU clocks until we have read them."""
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        LIBC.prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def reap_daemons() -> list[float]:
    """Waits for each daemon to exit, and returns its milliseconds of CPU: all its threads, and none of its ranks."""
    times = []
    for pid in map(int, Path("/proc/thread-self/children").read_text().split()):
        if Path(f"/proc/{pid}/comm").read_text().strip() in DAEMONS:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            clock = ctypes.c_int()
            if error := LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
                raise OSError(error, f"no CPU clock for process {pid}")
            times.append(time.clock_gettime(clock.value) * 1e3)
            os.waitpid(pid, 0)
    return times


@dataclass
class Job:
    cpu: float
    """Milliseconds that a daemon used in its whole life. The mean over the nodes."""
    ranks: list[dict[str, int]]
    """What `mpi_start_cost` wrote for each rank."""

    @property
    def alltoall_cpu(self) -> float:
        """Milliseconds that a daemon used from its first rank's call to its last rank's return."""
        nodes: dict[int, list[dict[str, int]]] = {}
        for rank in self.ranks:
            nodes.setdefault(rank["parent"], []).append(rank)
        spans = (max(rank["after"] for rank in on) - min(rank["before"] for rank in on) for on in nodes.values())
        return sum(spans) / len(nodes) / 1e6


@dataclass
class Launcher:
    """One way to start a job: a Slurm plugin, or else `hydra`, which is the path of an mpiexec."""

    cluster: Cluster
    plugin: str = "none"
    hydra: str = ""
    variables: str = ""

    def line(self, shape: Shape) -> str:
        if not self.hydra:
            return f"{self.variables} {self.cluster.srun(self.plugin, shape)} --overcommit"
        # The proxy leaves mpiexec, which would otherwise reap it.
        return f"{self.variables} {self.cluster.hydra(self.hydra, shape, 'setsid --fork')}"

    def cpu(self, shape: Shape, command: str) -> float:
        self.cluster.run(f"{self.line(shape)} {command}")
        times = reap_daemons()
        if len(times) != shape.nodes:
            raise SystemExit(f"{len(times)} daemons on {shape.nodes} nodes: {self.line(shape)} {command}")
        return sum(times) / shape.nodes

    def floor(self, shape: Shape) -> float:
        """The CPU time for ranks that use no MPI, and all live at once."""
        return self.cpu(shape, "sleep 0.3")

    def run(self, shape: Shape, program: str, arguments: str = "") -> Job:
        """Runs a build of `mpi_start_cost`."""
        file = self.cluster.work / "ranks"
        file.write_text("")
        cpu = self.cpu(shape, f"{program} {shape.ranks} {file} {arguments}")
        lines = file.read_text().splitlines()
        if len(lines) != shape.ranks:
            raise SystemExit(f"{len(lines)} of {shape.ranks} ranks ran: {self.line(shape)} {program}")
        return Job(cpu, [{name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)} for line in lines])


@contextmanager
def large_machines(testbed: Testbed, nodes: int) -> Iterator[tuple[Cluster, Cluster]]:
    """A cluster for rollcall and one for its rivals, whose nodes all seem to be `MACHINE`.

    Slurm's plugin asks hwloc, which is given the XML. rollcall would keep no scan of such a machine, so its
    cluster has the XML in place of the scan that it has kept.
    """
    xml = testbed.stage / "machine.xml"
    subprocess.run(["lstopo-no-graphics", "--force", "--input", MACHINE, xml], check=True)
    # The default reads all of /proc, at a cost that varies with whatever else runs.
    tracking = ["--proctrack", "pgid"]
    with (
        adopting_orphans(),
        testbed.new_cluster(nodes, *tracking) as ours,
        testbed.new_cluster(nodes, *tracking, "--wrap-slurmd", f"env HWLOC_XMLFILE={xml}") as rivals,
    ):
        Launcher(ours, OURS).cpu(Shape(nodes, 1), f"{testbed.program('pmix/pmix_wireup')} barrier 0 1")
        for node in range(1, nodes + 1):
            (scan,) = ours.root(f"n{node}").glob("run/rollcall/topology-*.xml")
            shutil.copyfile(xml, scan)
        yield ours, rivals
