"""Training steps a second, for Paceline and its peers, on equal work."""

import sys
from collections.abc import Iterator
from statistics import median

from benchmarks import BenchmarkError
from benchmarks.common import flags
from benchmarks.common.rounds import alternating, gather, median_and_range
from benchmarks.common.tables import print_table
from benchmarks.common.workloads import MLP_WORKLOADS, WORKLOADS
from benchmarks.contenders import CONTENDERS

FLAGS = [
    flags.some_of("--workloads", WORKLOADS, MLP_WORKLOADS),
    flags.some_of("--contenders", CONTENDERS),
    flags.ROUNDS,
    flags.seconds(6),
]

Entry = tuple[str, str]  # a workload and a contender
Rates = dict[Entry, list[float]]


def main(workloads: list[str], contenders: list[str], rounds: int, seconds: float) -> None:
    # In this order, rates that will be compared are measured close together.
    entries = [(w, c) for w in workloads for c in contenders if w in CONTENDERS[c].workloads]
    if not entries:
        raise BenchmarkError("None of these contenders runs any of these workloads.")
    errors, versions = {}, {}

    def measure() -> Iterator[tuple[Entry, float]]:
        for entry in alternating(entries, rounds):
            if entry in errors:
                continue
            workload, name = entry
            try:
                rate, libraries = CONTENDERS[name].trial(workload, seconds)
            except BenchmarkError as error:
                errors[entry] = error
                print(f"{workload}, {name}: failed", file=sys.stderr)
            else:
                versions[CONTENDERS[name].peer or "paceline"] = libraries
                yield entry, rate

    rates = {entry: samples for entry, samples in gather(measure()).items() if entry not in errors}
    cells = {entry: median_and_range(samples) for entry, samples in rates.items()}
    cells |= dict.fromkeys(errors, "failed")
    rows = [[c, *(cells.get((w, c), "n/a") for w in workloads)] for c in contenders]
    print_table(["", *workloads], rows, "Training steps a second: median (min-max)")
    for workload in workloads:
        print_ratios(workload, rates)
    for (workload, name), error in errors.items():
        print(f"## {name} failed on {workload}\n\n```\n{error}\n```\n")
    print("## Versions\n", *(f"- `{name}`: {text}" for name, text in versions.items()), sep="\n")
    if errors:
        raise BenchmarkError(f"{len(errors)} of {len(entries)} entries failed.")


def print_ratios(workload: str, rates: Rates) -> None:
    medians = {name: median(samples) for (w, name), samples in rates.items() if w == workload}
    ours = [name for name in medians if CONTENDERS[name].is_ours]
    others = [name for name in medians if name not in ours]
    if ours and others:
        rows = [[row, *(f"{medians[row] / medians[c]:.2f}" for c in others)] for row in ours]
        print_table(["", *others], rows, f"Ratios on {workload}: row over column")
