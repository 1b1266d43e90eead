"""Steps and fences under srun, against Slurm's own plugins."""

import plots
from measure import Sample, factor, number, table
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
        added.append([shape, floor, ours, stock, " / ".join(map(number, costs)), factor(*costs)])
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
        ("collect 256", 20, Shape(4, 4), 1.1),
        ("collect 256", 10, Shape(16, 4), 1.1),
        ("barrier 0", 200, Shape(16, 1), 1.5),
    ]:
        launchers = {ahead: f"ROLLCALL_READ_AHEAD={ahead} {cluster.srun(OURS, shape)}" for ahead in ["known", "all"]}
        launchers |= {fence: f"SLURM_PMIX_FENCE={fence} {cluster.srun('pmix', shape)}" for fence in ["tree", "ring"]}
        contenders = {name: cluster.reported(f"{srun} {wireup} {mode} {count}") for name, srun in launchers.items()}
        default, ahead, tree, ring = testbed.race(9, contenders).values()
        best = min(tree.median, ring.median)
        gain = testbed.targets.gain(f"a round of `{mode}` at {shape}, with `all`", ahead.median, best, target)
        rows.append([f"`{mode}`", shape, default, ahead, tree, ring, factor(default.median, best), gain])
    header = ["Round, µs", "Shape", "rollcall", "With `all`", "`pmix`, tree", "`pmix`, ring", "Gain", "Gain with `all`"]
    return table(header, rows)


def pmi(testbed: Testbed) -> str:
    cluster = testbed.cluster
    rows = []
    for version in [1, 2]:
        for shape in [Shape(4, 4), Shape(16, 1)]:
            launchers = [cluster.srun(OURS, shape), cluster.srun("pmi2", shape), cluster.hydra("mpiexec.mpich", shape)]
            program = f"{testbed.program(f'pmi/pmi{version}_wireup')} {shape.ranks} 10"
            contenders = {launcher: cluster.reported(f"{launcher} {program}") for launcher in launchers}
            ours, stock, other = testbed.race(5, contenders).values()
            name = f"a round of PMI-{version} at {shape}"
            over_stock = testbed.targets.gain(f"{name}, against pmi2", ours.median, stock.median, 2)
            over_hydra = testbed.targets.gain(f"{name}, against Hydra", ours.median, other.median, 1)
            rows.append([f"PMI-{version}", shape, ours, stock, over_stock, other, over_hydra])
    return table(["Round, µs", "Shape", "rollcall", "`--mpi=pmi2`", "Gain", "Hydra", "Gain"], rows)
