"""Turns the rates of a throughput run into Markdown."""

import statistics
from dataclasses import dataclass, field

import machine
from contenders import CONTENDERS
from tables import markdown_table

ERROR_LINES_SHOWN = 15


@dataclass
class Entry:
    """How one contender did on one workload, over the rounds."""

    contender: str
    workload: str
    rates: list[float] = field(default_factory=list)
    versions: str = ""
    error: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


def report(entries: list[Entry]) -> str:
    workloads = dict.fromkeys(entry.workload for entry in entries)
    sections = [
        "## Training steps a second: median (min-max)",
        rate_table(entries),
        *(ratio_section(entries, workload) for workload in workloads),
        *(failure_section(entry) for entry in entries if entry.error),
        "## Machine and versions",
        machine.describe(),
        version_list(entries),
    ]
    return "\n\n".join(filter(None, sections))


def rate_table(entries: list[Entry]) -> str:
    cells = {(entry.contender, entry.workload): rate_cell(entry) for entry in entries}
    contenders = dict.fromkeys(entry.contender for entry in entries)
    workloads = dict.fromkeys(entry.workload for entry in entries)
    rows = [
        [contender, *(cells.get((contender, workload), "n/a") for workload in workloads)]
        for contender in contenders
    ]
    return markdown_table(["", *workloads], rows)


def rate_cell(entry: Entry) -> str:
    if entry.error:
        return "failed"
    return f"{entry.median:,.0f} ({min(entry.rates):,.0f}-{max(entry.rates):,.0f})"


def ratio_section(entries: list[Entry], workload: str) -> str | None:
    ours = [e for e in entries if e.workload == workload and CONTENDERS[e.contender].is_ours]
    others = [e for e in entries if e.workload == workload and e not in ours]
    if not ours or not others:
        return None
    rows = [[row.contender, *(ratio_cell(row, column) for column in others)] for row in ours]
    table = markdown_table(["", *(column.contender for column in others)], rows)
    return f"## Ratios on {workload}: row over column\n\n{table}"


def ratio_cell(row: Entry, column: Entry) -> str:
    return "failed" if row.error or column.error else f"{row.median / column.median:.2f}"


def failure_section(entry: Entry) -> str:
    cause, *output = str(entry.error).splitlines()
    excerpt = "\n".join([cause, *output[-ERROR_LINES_SHOWN:]])
    return f"## {entry.contender} failed on {entry.workload}\n\n```\n{excerpt}\n```"


def version_list(entries: list[Entry]) -> str:
    # Contenders that share a virtual environment share a line.
    versions = {CONTENDERS[e.contender].peer or "paceline": e.versions for e in entries if e.rates}
    return "\n".join(f"- `{name}`: {libraries}" for name, libraries in versions.items())
