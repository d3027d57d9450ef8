"""`paceline report`."""

import sys
from pathlib import Path
from typing import Any

from paceline.cli.flags import add_command
from paceline.runs.report import write_report
from paceline.runtime.paths import user_path


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "report RUN...", _report, "Compare runs on one HTML page.")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=user_path, help="or a folder of runs"
    )
    parser.add_argument(
        "--out", type=user_path, default="report.html", help="(default: report.html)"
    )


def _report(runs: list[Path], out: Path) -> None:
    for fault in write_report(runs, out):
        print(fault, file=sys.stderr)
    print(f"Wrote {out}")
