"""Messages through the C ABI, against a bare TCP socket and UCX's own benchmark."""

from functools import partial

from measure import Contender, Sample, table
from testbed import OURS, Cluster, Shape, Testbed

# Bytes, and as many messages as take about a tenth of a second.
SIZES = [("8 B", 8, 4000), ("4 kB", 4 << 10, 3000), ("256 kB", 256 << 10, 400), ("16 MB", 16 << 20, 8)]
PAIR = Shape(2, 1)


def perftest(cluster: Cluster, mode: str, size: int, count: int) -> float:
    test = f"-t ucp_am_{'bw' if mode == 'stream' else 'lat'} -s {size} -n {count} -w {count // 10 + 1} -E sleep -f -v"
    with cluster.start("UCX_TLS=tcp timeout 60 ucx_perftest", "n1") as server:
        cluster.run("until ss -Hltn 'sport = :13337' | grep -c .; do sleep 0.01; done", "n1")
        header, figures = cluster.run(f"UCX_TLS=tcp ucx_perftest n1 {test}", "n2").output.split()[-2:]
        server.communicate()
    return float(figures.split(",")[header.split(",").index("overall_lat")])


def ours(cluster: Cluster, path: str, command: str) -> float:
    variables = f"ROLLCALL_TRANSPORT={path} ROLLCALL_UCX_TLS=tcp ROLLCALL_REPORT=1"
    output = cluster.run(f"{variables} {cluster.srun(OURS, PAIR)} {command} 2>&1").output
    if f" {path}=1" not in output:
        raise SystemExit(f"{path} did not carry the messages:\n{output}")
    return float(output.partition("message=")[2].split()[0])


def exchange(testbed: Testbed) -> str:
    cluster = testbed.cluster
    library, bare = (testbed.compile(name, "exchange.c", f"{name}.c") for name in ["channel_rollcall", "channel_tcp"])
    rows: dict[str, list[list[object]]] = {"ping-pong": [], "stream": []}
    for path, rival_name in [("tcp", "bare socket"), ("ucx", "`ucx_perftest`")]:
        for label, size, usual in SIZES:
            for mode, count in [("ping-pong", usual), ("stream", usual * 3)]:
                arguments = f"{mode} {size} {count}"
                rival: Contender = cluster.reported(f"{cluster.srun('none', PAIR)} {bare} {arguments}", "message")
                if path == "ucx":
                    rival = partial(perftest, cluster, mode, size, count)
                rollcall: Contender = partial(ours, cluster, path, f"{library} {arguments}")
                mine, theirs = testbed.race(9, {"rollcall": rollcall, "rival": rival}).values()
                if mode == "stream":
                    mine, theirs = (Sample([size / each for each in sample.values]) for sample in (mine, theirs))
                ratio = mine.median / theirs.median
                if mode == "stream":
                    figure, target, is_met = f"{ratio:.0%}", "from 85%", ratio >= 0.85
                else:
                    figure, target, is_met = f"{ratio:.2f}x", "within 1.25x", ratio <= 1.25
                testbed.targets.check(f"{mode} of {label} over {path}", figure, target, is_met)
                rows[mode].append([label, path, mine, rival_name, theirs, figure])
    columns = ["Path", "rollcall", "Against", "Its figure", "Ratio"]
    return "\n\n".join(
        [table(["Latency, µs", *columns], rows["ping-pong"]), table(["Bandwidth, MB/s", *columns], rows["stream"])]
    )
