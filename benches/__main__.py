"""Races rollcall against its rivals on a real cluster, and rewrites docs/performance.md. `make bench` runs it."""

import argparse
import datetime
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import daemon
import direct
import footprint
import launchers
import scale
import slurm
import wide
from testbed import ROOT, Testbed

SECTIONS: dict[str, Callable[[Testbed], str]] = {
    "steps": slurm.steps,
    "daemon": daemon.daemon,
    "rounds": slurm.rounds,
    "pmi": slurm.pmi,
    "launcher": launchers.launch,
    "output": launchers.output,
    "direct": direct.exchange,
    "footprint": footprint.footprint,
    "faults": wide.faults,
    "wide": wide.wide,
    "nodes": scale.real,
    "rank": scale.rank,
    "scale": scale.simulated,
}


def provenance(section: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"`make bench ONLY={section}` on {machine}, {datetime.datetime.now(datetime.UTC):%Y-%m-%d}."


def rewrite(page: Path, section: str, text: str) -> None:
    before, start, rest = page.read_text().partition(f"<!-- bench:{section} -->\n")
    _, end, after = rest.partition("<!-- /bench -->")
    if not end:
        raise SystemExit(f"{page} has no markers for the section {section}")
    page.write_text(f"{before}{start}{text}\n\n{provenance(section)}\n{end}{after}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that cargo built in, such as target/release")
    parser.add_argument("sections", nargs="*", help=f"any of: {' '.join(SECTIONS)}; default all")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="the folder of performance.md")
    parser.add_argument("--runs", type=int, help="runs of each contender, instead of each section's own number")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {' '.join(sorted(unknown))}")

    with Testbed.create(arguments.build, arguments.docs, arguments.runs) as testbed:
        for section in arguments.sections or SECTIONS:
            began = time.monotonic()
            text = SECTIONS[section](testbed)
            print(f"## {section} ({time.monotonic() - began:.0f} s)\n\n{text}\n", flush=True)
            rewrite(arguments.docs / "performance.md", section, text)
        if testbed.targets.rows:
            print(f"## targets\n\n{testbed.targets}")


main()
