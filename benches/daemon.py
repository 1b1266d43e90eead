"""The CPU time that starting MPI adds to a node's daemon, and the requests that its ranks make."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from large_machines import Job, Launcher, large_machines
from measure import Sample, factor, number, table
from testbed import CLIENTS, OURS, Shape, Testbed

FULL_NODE = Shape(1, 128)
LARGER_NODES = [Shape(1, 256), Shape(1, 512)]
MANY_NODES = Shape(16, 8)
# Larger nodes take too long to repeat, and a figure of many nodes is a mean already.
RUNS = 3
FLOOR_RUNS = 5
MOST_REQUESTS = 25
# A rank may cost this many times as much on a larger node, and the growth still counts as linear.
LINEAR = 1.25

OPEN_MPI = {"Open MPI 4": "openmpi", "Open MPI 5": "openmpi5"}
# For small messages, Open MPI would otherwise choose an algorithm in which a rank reaches few others.
EVERY_PAIR = "OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_alltoall_algorithm=1"
INTEL = f"{CLIENTS}/intel"
INTEL_VARIABLES = f"I_MPI_ROOT={INTEL} FI_PROVIDER_PATH={INTEL}/lib FI_PROVIDER=tcp LD_LIBRARY_PATH={INTEL}/lib"


@dataclass
class Result:
    jobs: list[Job]
    added: Sample
    """Milliseconds of CPU over the floor."""

    def requests(self, phase: str = "init") -> int:
        return max(rank[phase] for job in self.jobs for rank in job.ranks)

    @property
    def alltoall(self) -> Sample:
        return Sample([job.alltoall_cpu for job in self.jobs])


@dataclass
class Contest:
    testbed: Testbed
    ours: Launcher
    stock: Launcher

    def __post_init__(self) -> None:
        self.floors: dict[tuple[Shape, str, str], Sample] = {}

    def floor(self, launcher: Launcher, shape: Shape) -> Sample:
        """That of `--mpi=none` for any plugin, and its own for Hydra."""
        name = shape, launcher.cluster.prefix[1], launcher.hydra
        if name not in self.floors:
            plain = replace(launcher, plugin="none")
            self.floors[name] = Sample([plain.floor(shape) for _ in range(self.testbed.runs or FLOOR_RUNS)])
        return self.floors[name]

    def race(
        self, runs: int, stack: str, shape: Shape, launchers: Mapping[str, Launcher], arguments: str = ""
    ) -> list[Result]:
        program = self.testbed.program(f"{stack}/mpi_start_cost")
        jobs: dict[str, list[Job]] = {name: [] for name in launchers}

        def added(name: str) -> float:
            jobs[name].append(launchers[name].run(shape, program, arguments))
            return jobs[name][-1].cpu - self.floor(launchers[name], shape).median

        samples = self.testbed.race(runs, {name: partial(added, name) for name in launchers})
        return [Result(jobs[name], samples[name]) for name in launchers]

    def full_nodes(self) -> str:
        targets, rows = self.testbed.targets, []
        for name, stack in OPEN_MPI.items():
            full, stock = self.race(RUNS, stack, FULL_NODE, {"ours": self.ours, "stock": self.stock})
            gain = targets.gain(f"daemon CPU for {name} at {FULL_NODE}", full.added.median, stock.added.median, 2)
            results = {FULL_NODE: full}
            results |= {shape: self.race(1, stack, shape, {"ours": self.ours})[0] for shape in LARGER_NODES}
            for shape, ours in results.items():
                each = ours.added.median / shape.ranks
                if shape != FULL_NODE:
                    growth = each / (full.added.median / FULL_NODE.ranks)
                    measure = f"daemon CPU for a rank of {name} at {shape}, over that at {FULL_NODE}"
                    targets.check(measure, f"{growth:.2f}x", f"at most {LINEAR}x", 0 < growth <= LINEAR)
                self.check_requests(name, shape, ours)
                rival = [stock.added, gain, stock.requests()] if shape == FULL_NODE else ["", "", ""]
                floor = self.floor(self.ours, shape)
                rows.append([name, shape, floor, ours.added, number(each * 1e3), ours.requests(), *rival])
        header = ["Daemon CPU, ms", "Shape", "Floor", "rollcall", "µs a rank", "Requests", "`--mpi=pmix`", "Gain"]
        return table([*header, "Its requests"], rows)

    def check_requests(self, name: str, shape: Shape, ours: Result) -> None:
        count, measure = ours.requests(), f"requests of a rank of {name} in `MPI_Init` at {shape}"
        self.testbed.targets.check(measure, str(count), f"under {MOST_REQUESTS}", 0 < count < MOST_REQUESTS)

    def alltoall(self) -> str:
        launchers = {each.plugin: replace(each, variables=EVERY_PAIR) for each in [self.ours, self.stock]}
        rows = []
        for name, stack in OPEN_MPI.items():
            ours, stock = self.race(1, stack, MANY_NODES, launchers, "alltoall")
            self.check_requests(name, MANY_NODES, ours)
            measure = f"daemon CPU for the first `MPI_Alltoall` of {name} at {MANY_NODES}"
            gain = self.testbed.targets.gain(measure, ours.alltoall.median, stock.alltoall.median, 1)
            requests = ours.requests("alltoall"), stock.requests("alltoall")
            rows.append([name, "first `MPI_Alltoall`", ours.alltoall, requests[0], stock.alltoall, gain, requests[1]])
            gain = factor(ours.added.median, stock.added.median)
            rows.append([name, "whole job", ours.added, "", stock.added, gain, ""])
        header = [f"Daemon CPU at {MANY_NODES}, ms", "Part", "rollcall", "Requests", "`--mpi=pmix`", "Gain"]
        return table([*header, "Its requests"], rows)

    def pmi(self) -> str:
        libraries = [("MPICH 4", "mpich", "mpiexec.mpich", "")]
        if Path(INTEL, "installed").exists():
            libraries.append(("Intel MPI", "intel", "mpiexec.mpich", INTEL_VARIABLES))
        targets, rows = self.testbed.targets, []
        for name, stack, mpiexec, variables in libraries:
            launchers = {
                "ours": replace(self.ours, variables=variables),
                "pmi2": replace(self.stock, plugin="pmi2", variables=variables),
                "hydra": replace(self.stock, hydra=mpiexec, variables=variables),
            }
            for shape in [FULL_NODE, MANY_NODES]:
                ours, stock, hydra = (result.added for result in self.race(1, stack, shape, launchers))
                measure = f"daemon CPU for {name} at {shape}"
                over_stock = targets.gain(f"{measure}, against pmi2", ours.median, stock.median, 2)
                over_hydra = targets.gain(f"{measure}, against Hydra", ours.median, hydra.median, 1)
                rows.append([name, shape, ours, stock, over_stock, hydra, over_hydra])
        return table(["Daemon CPU, ms", "Shape", "rollcall", "`--mpi=pmi2`", "Gain", "Hydra's proxy", "Gain"], rows)


def daemon(testbed: Testbed) -> str:
    with large_machines(testbed, MANY_NODES.nodes) as (ours, rivals):
        contest = Contest(testbed, Launcher(ours, OURS), Launcher(rivals, "pmix"))
        return f"{contest.full_nodes()}\n\n{contest.alltoall()}\n\n{contest.pmi()}"
