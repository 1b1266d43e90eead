"""Many nodes: real ones on this machine, and far more in simulation."""

import csv
import textwrap

import plots
from measure import Sample, number, table
from testbed import OURS, Shape, Testbed

LARGEST = 256


def real(testbed: Testbed) -> str:
    wireup = f"{testbed.program('pmix/pmix_wireup')} collect 256 1"
    rows = []
    with testbed.new_cluster(LARGEST) as cluster:
        for nodes in [16, 64, LARGEST]:
            shape = Shape(nodes, 1)
            report = cluster.run(f"ROLLCALL_REPORT=1 {cluster.srun(OURS, shape)} {wireup} 2>&1").output
            floor = cluster.elapsed(f"{cluster.srun('none', shape)} true", "")
            ours = cluster.elapsed(f"{cluster.srun(OURS, shape)} {wireup}")
            stock = cluster.elapsed(f"timeout -k 5 45 {cluster.srun('pmix', shape)} {wireup}")
            cells: list[object]
            if nodes < LARGEST:
                cells = [*testbed.race(3, {"none": floor, OURS: ours, "pmix": stock}).values()]
            else:
                # Slurm's plugin may hang here and leave the cluster unusable, so it runs last, and once.
                cells = [*testbed.race(3, {"none": floor, OURS: ours}).values()]
                try:
                    cells.append(number(stock()))
                except SystemExit:
                    cells.append("no result in 45 s")
            rows.append([shape, *cells, f"`{report.partition('links: ')[2].splitlines()[0]}`"])
    return table(["`pmix_wireup`, ms", "`--mpi=none true`", "rollcall", "`--mpi=pmix`", "rollcall's links"], rows)


def rank(testbed: Testbed) -> str:
    """One real rank of a job whose other ranks never come."""
    launcher = testbed.compile("one_rank", "one_rank.c")
    sizes = [16, 64, 256, 1024, 4096, 10_000]
    columns: dict[str, list[Sample]] = {}
    for field, measure in [("init", "`PMIx_Init`, ms"), ("memory", "Memory, kB")]:
        for version, stack in [(4, "pmix"), (5, "pmix5")]:
            lines = [
                f"{launcher} {nodes} {nodes * 100} {testbed.program(f'{stack}/pmix_init_cost')}" for nodes in sizes
            ]
            samples = testbed.race(3, {line: testbed.cluster.reported(line, field) for line in lines})
            columns[f"{measure}; libpmix {version}"] = list(samples.values())
    panels = {
        name.replace("`", ""): [(nodes, sample.median) for nodes, sample in zip(sizes, samples, strict=True)]
        for name, samples in columns.items()
    }
    rows = zip(map(number, sizes), (number(nodes * 100) for nodes in sizes), *columns.values(), strict=True)
    plot = plots.growth(testbed.docs, "rank", "Cost of a rank by number of nodes", panels, per_row=2)
    return f"{plot}\n\n{table(['Nodes', 'Ranks', *columns], rows)}"


GROWTH = {
    "nodes": "Nodes",
    "ranks": "Ranks",
    "rounds": "Rounds",
    "messages": "Messages",
    "bytes": "Bytes",
    "links_per_node": "Links per node",
    "model_us": "Start-up in the model, µs",
    "node_cpu_us": "CPU of a node, µs",
    "node_kb": "Memory of a node, kB",
    "hub_cpu_us": "CPU of the launcher, µs",
    "hub_kb": "Memory of the launcher, kB",
}
ALGORITHMS = {
    "nodes": "Nodes",
    "bytes_per_node": "Bytes per node",
    "tree_us": "Tree, µs",
    "bruck_us": "Bruck, µs",
    "chosen_us": "rollcall's choice, µs",
}


def simulated(testbed: Testbed) -> str:
    """Presents what `cargo bench --bench scale` printed into scale.csv."""
    lines = (testbed.build / "scale.csv").read_text().splitlines()
    model = textwrap.fill(" ".join(line.lstrip("# ") for line in lines if line.startswith("#")), 120)
    blocks = "\n".join(line for line in lines if not line.startswith("#")).strip().split("\n\n")
    growth, algorithms = (
        [{name: float(value) for name, value in row.items()} for row in csv.DictReader(block.splitlines())]
        for block in blocks
    )
    panels = {
        GROWTH[column]: [(row["nodes"], row[column]) for row in growth]
        for column in ["links_per_node", "model_us", "node_cpu_us", "node_kb", "hub_cpu_us", "hub_kb"]
    }
    tables = [
        table(list(columns.values()), [[number(row[column]) for column in columns] for row in rows])
        for columns, rows in [(GROWTH, growth), (ALGORITHMS, algorithms)]
    ]
    return "\n\n".join(
        [model, plots.growth(testbed.docs, "scale", "Simulated cost by number of nodes", panels, per_row=3), *tables]
    )
