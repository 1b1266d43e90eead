"""Interleaved runs, their medians, and tables of them."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

Contender = Callable[[], float]


def number(value: float) -> str:
    """Three significant digits, or all that are before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def factor(ours: float, theirs: float) -> str:
    """A rival's cost divided by ours, for a column `Gain`."""
    return f"{max(theirs, 0) / ours:.2f}x" if ours > 0 else "no cost seen"


@dataclass
class Sample:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return low, high

    def __str__(self) -> str:
        if len(self.values) == 1:
            return number(self.median)
        low, high = self.quartiles
        return f"{number(self.median)} ({number(low)}–{number(high)})"


def race(runs: int, contenders: Mapping[str, Contender]) -> dict[str, Sample]:
    """Runs each in turn, and starts each round with the next, so that drift and order favour none."""
    samples = {name: Sample([]) for name in contenders}
    names = list(contenders)
    for run in range(runs):
        first = run % len(names)
        for name in names[first:] + names[:first]:
            samples[name].values.append(contenders[name]())
    return samples


class Targets:
    """What the figures should reach. The benchmark prints this, and keeps it out of the manual."""

    def __init__(self) -> None:
        self.rows: list[list[str]] = []

    def check(self, name: str, figure: str, target: str, is_met: bool) -> None:
        self.rows.append([name, figure, target, "met" if is_met else "**missed**"])

    def gain(self, name: str, ours: float, theirs: float, target: float) -> str:
        """Checks that a rival's cost is `target` times ours, and returns the factor for a column `Gain`."""
        self.check(name, factor(ours, theirs), f"{target:g}x", theirs > 0 and ours * target <= theirs)
        return factor(ours, theirs)

    def __str__(self) -> str:
        return table(["Measure", "Figure", "Target", ""], self.rows)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
