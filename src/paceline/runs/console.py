"""What a run tells the user: a live bar on a terminal, plain lines elsewhere, and run.log."""

import math
import sys
import threading
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.options import ENDLESS
from paceline.runs.intervals import decimals
from paceline.runs.progress import Row
from paceline.runtime.streams import forgiving, writing_to

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0
_BAR = threading.Lock()  # held by the run that shows a bar; runs in other threads print lines


class Console:
    """A run's messages. A stream that has closed or cannot show them never stops the run."""

    def __init__(self, log: Path, total_steps: int, *, quiet: bool) -> None:
        self._log, self._total, self._quiet = log, total_steps, quiet
        self.rule_return: float | None = None  # shown beside the return of each row
        self._bar: Progress | None = None
        self._shown: Row | None = None  # the last row that was printed as a line
        self._latest: Row | None = None

    def say(self, message: str) -> None:
        self.record(message)
        if not self._quiet:
            print(message, file=forgiving(sys.stdout), flush=True)

    def warn(self, message: str) -> None:
        self.record(message)
        print(message, file=forgiving(sys.stderr), flush=True)

    def show(self, row: Row) -> None:
        if self._quiet:
            return
        self._latest = row
        wants_bar = not self._bar and self._total != ENDLESS
        if wants_bar and forgiving(sys.stdout).isatty() and _BAR.acquire(blocking=False):
            self._bar = _make_bar(self._total)
            with writing_to(sys.stdout):
                self._bar.start()
        if self._bar:
            task, status = self._bar.task_ids[0], _status(row, self.rule_return)
            self._bar.update(task, completed=row["TotalEnvInteracts"], description=status)
        elif not self._shown or row["Time"] - self._shown["Time"] >= _SECONDS_BETWEEN_LINES:
            self._print(row)

    def finish(self) -> None:
        """Stop the bar, or print the latest row if it has not been printed yet."""
        if self._bar:
            with writing_to(sys.stdout):
                self._bar.stop()
            _BAR.release()
        elif self._latest and self._latest is not self._shown:
            self._print(self._latest)
        self._bar = self._latest = None

    def _print(self, row: Row) -> None:
        steps, earlier = row["TotalEnvInteracts"], self._shown
        total = "" if self._total == ENDLESS else f"/{self._total:,}"
        line = f"{steps:,}{total} steps  {_status(row, self.rule_return)}"
        if earlier and total and steps < self._total:
            pace = (row["Time"] - earlier["Time"]) / max(1, steps - earlier["TotalEnvInteracts"])
            line += f"  {timedelta(seconds=round(pace * (self._total - steps)))} left"
        print(line, file=forgiving(sys.stdout), flush=True)
        self._shown = row

    def record(self, message: str) -> None:
        """Append a message to run.log without printing it."""
        stamp = datetime.now().isoformat(" ", "seconds")
        # On a full disk this write fails, but the caller must still print the message.
        with (
            suppress(OSError),
            self._log.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(f"{stamp} {message}\n")


def _status(row: Row, rule_return: float | None) -> str:
    loss = f"held-out loss {row['HeldOutLoss']:.3f}  " if "HeldOutLoss" in row else ""
    score = f"return {row['AverageEpRet']:,.{decimals(row['AverageEpRet'])}f}"
    if "Copying" in row:  # a run of `improve` plays no episodes
        score = "copying the logger" if row["Copying"] else "improving on the logger"
    elif math.isnan(row["AverageEpRet"]) and "RewardPerStep" in row:
        score = f"reward {row['RewardPerStep']:.4g} a step"
    elif rule_return is not None:
        score += f"  rule {rule_return:,.{decimals(rule_return)}f}"
    return f"{loss}{score}  {row['StepsPerSec']:,.0f} steps/s"


def _make_bar(total: int) -> "Progress":
    from rich import progress  # slow to import, and of no use without a terminal

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,.0f} steps  {task.description} "),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        refresh_per_second=4,
    )
    bar.add_task("", total=total)
    return bar
