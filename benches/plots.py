"""SVG plots for the docs. Each function returns the Markdown that shows its plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from measure import Sample, number

ROLLCALL = "#1f6fb5"
OTHERS = ["#b8b8b8", "#d9822b"]


def save(figure: Figure, docs: Path, name: str, title: str) -> str:
    figure.suptitle(title)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    (docs / "plots").mkdir(exist_ok=True)
    # Text as text and fixed ids, so that the files are small and change only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(docs / "plots" / f"{name}.svg", metadata={"Date": None, "Creator": None})
    return f"![{title}](plots/{name}.svg)"


def bars(docs: Path, name: str, title: str, groups: Mapping[str, Mapping[str, Sample]]) -> str:
    """Medians in milliseconds, with whiskers at the quartiles."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.add_subplot()
    contenders = list(next(iter(groups.values())))
    width, others = 0.8 / len(contenders), iter(OTHERS)
    for index, contender in enumerate(contenders):
        samples = [group[contender] for group in groups.values()]
        drawn = axes.bar(
            [place + (index - (len(contenders) - 1) / 2) * width for place in range(len(groups))],
            [sample.median for sample in samples],
            width,
            yerr=[[abs(sample.quartiles[side] - sample.median) for sample in samples] for side in (0, 1)],
            color=ROLLCALL if contender == "rollcall" else next(others),
            label=contender,
        )
        axes.bar_label(drawn, [number(sample.median) for sample in samples], fontsize=8)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_ylabel("ms")
    axes.legend(frameon=False)
    return save(figure, docs, name, title)


def growth(docs: Path, name: str, title: str, panels: Mapping[str, Sequence[tuple[float, float]]], per_row: int) -> str:
    """One log-log panel for each measure."""
    rows = -(-len(panels) // per_row)
    figure = Figure(figsize=(9, 2.5 * rows), layout="constrained")
    for index, (measure, points) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, per_row, index + 1)
        axes.loglog(*zip(*points, strict=True), marker="o", color=ROLLCALL)
        axes.set_title(measure, fontsize=10)
    return save(figure, docs, name, title)
