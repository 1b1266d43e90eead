"""Everything besides the first fence: other calls, odd sizes, ten times the usual size, and faults."""

from functools import partial

from measure import Contender, number, table
from testbed import OURS, Cluster, Shape, Testbed


def after_mark(cluster: Cluster, line: str) -> float:
    """Milliseconds from the last `at TIME` that a rank printed to the end of the step."""
    run = cluster.run(line)
    return (run.ended - max(float(line[3:]) for line in run.output.splitlines() if line.startswith("at "))) * 1e3


def wide(testbed: Testbed) -> str:
    cluster, program = testbed.cluster, testbed.program
    wireup = program("pmix/pmix_wireup")
    rows = []

    def row(name: str, shape: Shape, line: str, stock_can: bool) -> None:
        contenders: dict[str, Contender] = {}
        for plugin in [OURS, "pmix"] if stock_can else [OURS]:
            full = line.replace("SRUN", cluster.srun(plugin, shape))
            contenders[plugin] = partial(after_mark, cluster, full) if name == "Teardown" else cluster.elapsed(full)
        samples = testbed.race(3, contenders)
        rows.append([name, shape, samples[OURS], samples.get("pmix", "cannot")])

    for size in [1000, 10_000]:
        row(f"Fetch on demand, {size:,} B, 10 rounds", Shape(11, 3), f"SRUN {wireup} direct {size} 10", True)
        relayed = f"SLURM_PMIX_DIRECT_CONN=false SRUN {wireup} collect {size} 10"
        row(f"No direct links, {size:,} B, 10 rounds", Shape(7, 3), relayed, True)
    for shape in [Shape(3, 2), Shape(12, 5)]:
        row("A fence without each rank, all at once", shape, f"SRUN {program('pmix/pmix_subsets')}", False)
        row("60 groups, made and freed", shape, f"SRUN {program('pmix/pmix_groups')} 20", False)
    for mode in ["once", "nested"]:
        row(f"`MPI_Comm_spawn`, {mode}", Shape(3, 1), f"SRUN {program('openmpi/mpi_spawn')} 3 {mode}", False)
    for shape in [Shape(13, 1), Shape(13, 10)]:
        row("Teardown", shape, f"SRUN bash -c '{wireup} collect 256 1 && echo at $EPOCHREALTIME'", True)
    row("Wire-up on one node", Shape(1, 128), f"SRUN {wireup} collect 256 1", True)
    return table(["ms", "Shape", "rollcall", "`--mpi=pmix`"], rows)


def faults(testbed: Testbed) -> str:
    cluster, shape = testbed.cluster, Shape(4, 2)
    srun, wireup = cluster.srun(OURS, shape), f"{testbed.program('pmix/pmix_wireup')} collect 256 1"
    step = cluster.elapsed(f"{srun} {wireup}")
    rules = "iif lo accept; ct direction reply accept; tcp dport 6818 accept; drop"
    wall = f"nft 'table inet wall {{ chain input {{ type filter hook input priority 0; {rules}; }}; }}'"

    def on_nodes(line: str) -> None:
        for node in range(shape.nodes):
            cluster.run(line, f"n{node + 1}")

    def walled() -> float:
        on_nodes(wall)
        elapsed = step()
        on_nodes("nft delete table inet wall")
        return elapsed

    leaves = f"! {srun} bash -c '[ $SLURM_PROCID = 5 ] || exec {wireup}; sleep 0.3; echo at $EPOCHREALTIME'"
    contenders: dict[str, Contender] = {"open": step, "walled": walled, "leaves": partial(after_mark, cluster, leaves)}
    usual, behind, left = testbed.race(5, contenders).values()
    delay = behind.median - usual.median
    testbed.targets.check("delay from a firewall, ms", number(delay), "under 500", delay < 500)
    testbed.targets.check("from an early exit to srun's, ms", number(left.median), "under 2,000", left.median < 2000)
    rows = [
        ["A step with no fault", usual],
        ["A firewall drops all between nodes", behind],
        ["From a rank's early exit to srun's", left],
    ]
    return table([f"{shape}, ms", "rollcall"], rows)
