"""Steps and fences under srun, against Slurm's own plugins."""

import plots
from measure import Sample, number, table
from testbed import OURS, Shape, Testbed


def steps(testbed: Testbed) -> str:
    cluster = testbed.cluster
    wireup = f"{testbed.program('pmix5/pmix_wireup')} collect 256 1"
    hello = testbed.program("openmpi/mpi_hello")
    added: list[list[object]] = []
    whole: list[list[object]] = []
    bars: dict[str, dict[str, Sample]] = {}
    for shape, runs in [(Shape(1, 1), 51), (Shape(4, 4), 31), (Shape(16, 1), 15), (Shape(16, 4), 7)]:
        contenders = {"--mpi=none true": cluster.elapsed(f"{cluster.srun('none', shape)} true", "")}
        for name, plugin in [("rollcall", OURS), ("--mpi=pmix", "pmix")]:
            contenders[name] = cluster.elapsed(f"{cluster.srun(plugin, shape)} {wireup}")
        bars[str(shape)] = testbed.race(runs, contenders)
        floor, ours, stock = bars[str(shape)].values()
        costs = ours.median - floor.median, stock.median - floor.median
        gain = testbed.targets.gain(f"time added to a step at {shape}", *costs, 10)
        added.append([shape, floor, ours, stock, " / ".join(map(number, costs)), gain])
    for shape in [Shape(16, 1), Shape(16, 4)]:
        lines = {plugin: f"{cluster.srun(plugin, shape)} {hello} {shape.ranks}" for plugin in [OURS, "pmix"]}
        ours, stock = testbed.race(9, {plugin: cluster.elapsed(line) for plugin, line in lines.items()}).values()
        gain = testbed.targets.gain(f"a step of Open MPI at {shape}", ours.median, stock.median, 2)
        whole.append([shape, ours, stock, gain])
    header = ["`pmix_wireup`, ms", "`--mpi=none true`", "rollcall", "`--mpi=pmix`", "Added", "Gain"]
    return "\n\n".join(
        [
            plots.bars(testbed.docs, "steps", "Whole srun step of a PMIx wire-up, by nodes x ranks on each", bars),
            table(header, added),
            table(["Open MPI `mpi_hello`, ms", "rollcall", "`--mpi=pmix`", "Gain"], whole),
        ]
    )


def rounds(testbed: Testbed) -> str:
    cluster, wireup = testbed.cluster, testbed.program("pmix/pmix_wireup")
    rows = []
    for mode, count, shape, target in [
        ("collect 256", 20, Shape(16, 1), 2),
        ("collect 16384", 10, Shape(16, 1), 2),
        ("collect 256", 20, Shape(4, 4), 1.3),
        ("collect 256", 10, Shape(16, 4), 1.3),
        ("barrier 0", 200, Shape(16, 1), 1.5),
    ]:
        launchers = {"rollcall": cluster.srun(OURS, shape)}
        launchers |= {fence: f"SLURM_PMIX_FENCE={fence} {cluster.srun('pmix', shape)}" for fence in ["tree", "ring"]}
        contenders = {name: cluster.reported(f"{srun} {wireup} {mode} {count}") for name, srun in launchers.items()}
        ours, tree, ring = testbed.race(9, contenders).values()
        best = min(tree.median, ring.median)
        gain = testbed.targets.gain(f"a round of `{mode}` at {shape}", ours.median, best, target)
        rows.append([f"`{mode}`", shape, ours, tree, ring, gain])
    return table(["Round, µs", "Shape", "rollcall", "`pmix`, tree", "`pmix`, ring", "Gain"], rows)


def pmi(testbed: Testbed) -> str:
    cluster = testbed.cluster
    remote_shell = testbed.stage / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nexec {testbed.stage}/cluster {cluster.prefix[1]} shell "$@"\n')
    remote_shell.chmod(0o755)
    rows = []
    for version in [1, 2]:
        for shape in [Shape(4, 4), Shape(16, 1)]:
            hosts = ",".join(f"n{node + 1}" for node in range(shape.nodes))
            hydra = f"mpiexec.mpich -launcher rsh -launcher-exec {remote_shell} -hosts {hosts}"
            launchers = [cluster.srun(OURS, shape), cluster.srun("pmi2", shape)]
            launchers.append(f"{hydra} -ppn {shape.per_node} -n {shape.ranks}")
            program = f"{testbed.program(f'pmi/pmi{version}_wireup')} {shape.ranks} 10"
            contenders = {launcher: cluster.reported(f"{launcher} {program}") for launcher in launchers}
            ours, stock, other = testbed.race(5, contenders).values()
            name = f"a round of PMI-{version} at {shape}"
            over_stock = testbed.targets.gain(f"{name}, against pmi2", ours.median, stock.median, 2)
            over_hydra = testbed.targets.gain(f"{name}, against Hydra", ours.median, other.median, 1)
            rows.append([f"PMI-{version}", shape, ours, stock, over_stock, other, over_hydra])
    return table(["Round, µs", "Shape", "rollcall", "`--mpi=pmi2`", "Gain", "Hydra", "Gain"], rows)
