"""Markdown tables that also line up in a terminal."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.common.rounds import median_and_range


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], title: str = "") -> None:
    """The first column is aligned left, for names, and the others right, for figures."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    if title:
        print(f"## {title}\n")
    for name, *figures in [header, rule, *rows]:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def print_rates(rates: Mapping[str, Sequence[float]]) -> None:
    first = median(next(iter(rates.values())))
    rows = [
        [name, median_and_range(samples), f"{median(samples) / first:.2f}"]
        for name, samples in rates.items()
    ]
    print_table(["", "Steps a second: median (min-max)", "Over the first row"], rows)
