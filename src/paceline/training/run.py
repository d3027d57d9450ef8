"""`Run`: the result of training, as users read it."""

import math
import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.policy import Policy
from paceline.data.storage import PathLike, reading, writing
from paceline.errors import FileError
from paceline.evaluation.display import (
    counted,
    estimate,
    histogram,
    number,
    summary_html,
    verdict_of,
)
from paceline.runs.comparison import Comparison
from paceline.runs.folder import RunFolder
from paceline.runs.intervals import mean_interval
from paceline.runs.policies import RuleIsReleasedError, load
from paceline.runs.progress import Row, Table, open_text
from paceline.runs.report.chart import Band, chart
from paceline.runs.report.past_run import RETURN, STEPS, TEST_RETURN

Factory = str | Callable[..., Any]

_HISTORY_BYTES_IN_MEMORY = 1 << 22


class Run:
    """A snapshot of a run, as `train`, `resume`, `imitate` and `Server.wait` return it."""

    def __init__(
        self, path: PathLike, model: Factory | None = None, *, policy: Policy | None = None
    ) -> None:
        """Read a run from its folder.

        Args:
            path: The run's folder.
            model: Your own model, if the run has one, as in `load`.
            policy: The latest policy of a run that is still going, in place of the folder's.
        """
        with suppress(RuleIsReleasedError):  # the rest is of use, and reading `policy` says why
            self.policy = policy or load(path, model=model)
        self._folder = folder = RunFolder(Path(path))
        self._comparison = None
        with suppress(FileError):  # the policy is of use without it, and a report names the damage
            self._comparison = Comparison.read(folder)
        # A copy, since the folder may be resumed, moved or deleted before `history` is read.
        self._progress = SpooledTemporaryFile(_HISTORY_BYTES_IN_MEMORY, "w+", encoding="utf-8")  # noqa: SIM115
        weakref.finalize(self, self._progress.close)
        if folder.progress.exists():
            with reading(folder.progress, "progress table"):
                original = open_text(folder.progress)
            with original, writing("a temporary copy of the history"):
                shutil.copyfileobj(original, self._progress)

    @cached_property
    def policy(self) -> Policy:
        """The run's latest policy, or a server's released one."""
        return load(self.path)

    @property
    def path(self) -> Path:
        """The run's folder as it was named; absolute, if the working directory has changed."""
        return self._folder.path

    @cached_property
    def history(self) -> list[Row]:
        """The rows of progress.txt: for each update, a dict from column to number."""
        self._progress.seek(0)
        return list(Table(self._progress).rows())

    @property
    def gain(self) -> float | None:
        """The mean return of `policy` minus that of the run's `baseline`, on episodes that had no
        part in training. None without a baseline, or if the run has not come to an end."""
        return fmean(gains) if (gains := self._gains()) else None

    @property
    def gain_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for `gain`."""
        return mean_interval(gains) if (gains := self._gains()) else None

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_progress"}
        return kept | {"history": self.history}

    def __str__(self) -> str:
        parts = []
        if self._comparison and self._gains():
            parts.append(verdict_of(self._comparison))
        elif math.isfinite(score := self._latest(RETURN)):
            parts.append(f"return {number(score)} in training")
        return "; ".join([*parts, f"{counted(self._steps(), 'step')} in {str(self.path)!r}"])

    def __repr__(self) -> str:
        return f"<Run: {self}>"

    def _repr_html_(self) -> str:
        names = {RETURN: "Return in training", TEST_RETURN: "Return in evaluation"}
        names = {column: name for column, name in names.items() if self._curve(column).size}
        rows = [[f"{name}, latest", number(self._latest(column))] for column, name in names.items()]
        figures, comparison = [], self._comparison
        for column, name in names.items():
            levels = []
            if comparison and (column == TEST_RETURN or not comparison.on_eval_env):
                levels.append(fmean(comparison.rule_returns))
            figures.append(chart(name, "steps", [Band.of([self._curve(column)])], levels=levels))
        if comparison:
            gains = self._gains()
            sides = {"Policy": comparison.returns} if gains and comparison.returns else {}
            sides[f"Rule: {comparison.name}"] = comparison.rule_returns[: len(gains) or None]
            for name, returns in sides.items():
                rows.append([name, estimate(fmean(returns), mean_interval(returns))])
            unit = "scenario" if comparison.of_scenarios else "episode"
            figures.append(histogram(f"Gain over the rule in each {unit}", gains, marks_zero=True))
        return summary_html(str(self), ["", "Mean return"], rows, figures)

    def _steps(self) -> int:
        return int(self.history[-1][STEPS]) if self.history else 0

    def _gains(self) -> list[float]:
        """The gain in each episode, unless the run has gone on since it was measured."""
        comparison = self._comparison
        return comparison.gains if comparison and comparison.steps == self._steps() else []

    def _curve(self, column: str) -> NDArray[np.float64]:
        """The steps, the values and equal weights, for the rows that have a value in `column`."""
        points = np.reshape([(r[STEPS], r.get(column, math.nan), 1) for r in self.history], (-1, 3))
        return np.asarray(points[np.isfinite(points[:, 1])].T)

    def _latest(self, column: str) -> float:
        values = self._curve(column)[1]
        return float(values[-1]) if len(values) else math.nan
