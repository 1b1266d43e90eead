"""The cluster that benchmarks run on, and the programs that they run."""

import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from measure import Contender, Sample, Targets, race

ROOT = Path(__file__).resolve().parent.parent
OURS = "pmix_rollcall"
CLIENTS = "/opt/rollcall-clients"
CLUSTER_NUMBERS = itertools.count()

# Keeps the MPI libraries' own data paths simple, for few cores and no fabric.
ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/tmp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi,openib,uct",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
} | {name: value for name, value in os.environ.items() if name.startswith("ROLLCALL_")}


class Shape(NamedTuple):
    nodes: int
    per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    def __str__(self) -> str:
        return f"{self.nodes}x{self.per_node}"


class Run(NamedTuple):
    output: str
    began: float
    ended: float


class Cluster:
    """Hosts from scripts/cluster, with one allocation of them all, so that steps are not scheduled."""

    def __init__(self, name: str, nodes: int) -> None:
        self.prefix = [str(ROOT / "scripts/cluster"), name]
        self.work = Path(f"/var/tmp/rollcall-cluster-{name}/work")
        granted = self.run(f"salloc --no-shell --exclusive -N{nodes} 2>&1").output
        self.job = re.findall(r"Granted job allocation (\d+)", granted)[0]

    def root(self, host: str) -> Path:
        """The files that a host sees."""
        return Path(f"/proc/{(self.work.parent / f'{host}.pid').read_text().strip()}/root")

    def start(self, line: str, host: str = "head") -> subprocess.Popen[str]:
        command = [*self.prefix, "on", host, "bash", "-c", line]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True)

    def run(self, line: str, host: str = "head") -> Run:
        """Runs a line of bash that must succeed. The clock is read on the host, so entering it is not counted."""
        timed = f"set -o pipefail; began=$EPOCHREALTIME; {line}; status=$?; echo $began $EPOCHREALTIME; exit $status"
        process = self.start(timed, host)
        output, errors = process.communicate(timeout=300)
        if process.returncode:
            raise SystemExit(f"failed with {process.returncode}: {line}\n{output[-2000:]}{errors[-2000:]}")
        *_, began, ended = output.split()
        return Run(output[: output.rindex(began)], float(began), float(ended))

    def srun(self, plugin: str, shape: Shape) -> str:
        place = f"-N{shape.nodes} -n{shape.ranks} --ntasks-per-node={shape.per_node} -w 'n[1-{shape.nodes}]'"
        return f"srun --jobid={self.job} --overlap --mpi={plugin} {place}"

    def hydra(self, mpiexec: str, shape: Shape, wrapper: str = "") -> str:
        """Starts ranks without Slurm. `wrapper` is a command that starts each of Hydra's proxies."""
        remote_shell = self.work / "remote-shell"
        shutil.copy(self.prefix[0], self.work)
        enter = f'{self.work}/cluster {self.prefix[1]} shell "$host" {wrapper} "$@"'
        remote_shell.write_text(f"#!/bin/sh\nhost=$1\nshift\nexec {enter}\n")
        remote_shell.chmod(0o755)
        hosts = ",".join(f"n{node + 1}" for node in range(shape.nodes))
        place = f"-hosts {hosts} -ppn {shape.per_node} -n {shape.ranks}"
        return f"{mpiexec} -launcher rsh -launcher-exec {remote_shell} {place}"

    def elapsed(self, line: str, expected: str = "ok") -> Contender:
        """Milliseconds for a line whose output must show that it worked."""

        def contender() -> float:
            run = self.run(line)
            if expected not in run.output:
                raise SystemExit(f"no {expected!r} from: {line}\n{run.output}")
            return (run.ended - run.began) * 1e3

        return contender

    def reported(self, line: str, name: str = "round") -> Contender:
        """A figure that the program prints itself, as `name=figure`."""
        return lambda: float(re.findall(rf"\b{name}=(\S+)", self.run(line).output)[0])


@dataclass
class Testbed:
    build: Path
    docs: Path
    stage: Path
    runs: int | None
    cleanup: ExitStack
    targets: Targets = field(default_factory=Targets)

    @staticmethod
    @contextmanager
    def create(build: Path, docs: Path, runs: int | None) -> Iterator["Testbed"]:
        with ExitStack() as cleanup:
            # The hosts cannot see /tmp, where the checkout may be.
            stage = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollcall-bench-", dir="/var/tmp")))
            shutil.copy(build / "libmpi_pmix_rollcall.so", stage / "mpi_pmix_rollcall.so")
            shutil.copy(build / "librollcall.so", stage / "librollcall.so.0")
            shutil.copy(build / "rollcall", stage)
            yield Testbed(build, docs, stage, runs, cleanup)

    @contextmanager
    def new_cluster(self, nodes: int, *more_options: str) -> Iterator[Cluster]:
        name = f"bench{os.getpid()}_{next(CLUSTER_NUMBERS)}"
        options = ["--plugins", str(self.stage), "--mpi-conf", "RollcallAllowUCX=yes", *more_options]
        # Hundreds of nodes on a few cores outlast Slurm's usual 10 s.
        options += ["--slurm-conf", "MessageTimeout=60"]
        command = [str(ROOT / "scripts/cluster"), name, "hold", str(nodes), *options]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=ENVIRONMENT, stdin=pipe, stdout=pipe, start_new_session=True) as keeper:
            if not (keeper.stdout and keeper.stdout.readline()):
                raise SystemExit("the cluster did not start")
            yield Cluster(name, nodes)

    @cached_property
    def cluster(self) -> Cluster:
        """Sixteen nodes, for most sections."""
        return self.cleanup.enter_context(self.new_cluster(16))

    def program(self, name: str) -> str:
        """Builds a program of tests/programs, such as `pmix/pmix_wireup`, and returns its path."""
        path = self.stage / name
        subprocess.run(["make", "-sC", ROOT / "tests/programs", f"OUT={self.stage}", path], env=ENVIRONMENT, check=True)
        return str(path)

    def compile(self, name: str, *sources: str) -> str:
        """Builds files of benches/programs, with librollcall for those that call it, and returns the program's path."""
        library, program = self.stage / "librollcall.so.0", self.stage / name
        files = [ROOT / "benches/programs" / source for source in sources]
        options = ["-O2", "-Wall", f"-I{ROOT}/include", f"-Wl,--as-needed,-rpath,{self.stage}"]
        subprocess.run(["cc", *options, *files, library, "-o", program], check=True)
        return str(program)

    def race(self, runs: int, contenders: Mapping[str, Contender]) -> dict[str, Sample]:
        return race(self.runs or runs, contenders)
