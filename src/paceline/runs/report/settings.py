"""Runs grouped into settings that differ by more than the seed."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from paceline.runs.fingerprint import changed_options
from paceline.runs.report.past_run import RETURN, STEPS, TEST_RETURN, PastRun

CURVE_POINTS = 100
_NOT_SET = "not set"
_FINGERPRINT = re.compile(r" #[0-9a-f]{8,}$")
_SEED_FOLDER = re.compile(r"seed[-_=]?\d+")
_NUMBER_AT_END = re.compile(r"[-_]?(seed[-_=]?|(?<=[-_])s)?\d+$")


@dataclass(frozen=True)
class Band:
    """The mean of some runs' curves, between their lowest and highest."""

    x: NDArray[np.float64]
    low: NDArray[np.float64]
    mean: NDArray[np.float64]
    high: NDArray[np.float64]

    @classmethod
    def of(cls, curves: Iterable[NDArray[np.float64]]) -> "Band | None":
        """Each run counts only as far as it went. A long one is averaged down, not sampled."""
        thinned = [_thin(curve) for curve in curves if curve.size]
        if not thinned:
            return None
        start, end = min(x[0] for x, _ in thinned), max(x[-1] for x, _ in thinned)
        grid = np.unique(np.linspace(start, end, CURVE_POINTS))
        slack = end / CURVE_POINTS  # seeds stop, and are evaluated, a few steps apart
        ys = np.ma.masked_array(
            [np.interp(grid, x, y) for x, y in thinned],
            [(grid < x[0] - slack) | (grid > x[-1] + slack) for x, _ in thinned],
        )
        known = ~ys.mask.all(axis=0)
        return cls(grid[known], *(f(axis=0).compressed() for f in (ys.min, ys.mean, ys.max)))

    def pieces(self) -> list["Band"]:
        """Cut where no run has a figure, so that no line joins one run's end to another's start."""
        spacing = np.diff(self.x)
        cuts = 1 + np.flatnonzero(spacing > 1.5 * spacing.min(initial=np.inf))
        columns = (np.split(column, cuts) for column in (self.x, self.low, self.mean, self.high))
        return [Band(*piece) for piece in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seed."""

    label: str
    options: dict[str, str]  # those in which it differs from some other setting
    runs: list[PastRun]

    def band(self, x: str, y: str) -> Band | None:
        return Band.of(run.series(x, y) for run in self.runs)

    @property
    def score_column(self) -> str:
        evaluated = any(run.series(STEPS, TEST_RETURN).size for run in self.runs)
        return TEST_RETURN if evaluated else RETURN

    def scores(self) -> list[float]:
        """For each seed, the mean of its last tenth. A seed that was run twice counts once."""
        by_seed: dict[str, list[float]] = {}
        column = self.score_column
        for run in self.runs:
            curve = run.series(STEPS, column)
            if curve.size:
                _, returns, weights = curve[:, -max(1, curve.shape[1] // 10) :]
                by_seed.setdefault(run.seed, []).append(fmean(returns, weights))
        return [fmean(repeats) for repeats in by_seed.values()]

    def is_scored_like(self, other: "Setting") -> bool:
        ours, theirs = self.runs[0].task, other.runs[0].task
        same_task = set(changed_options(ours, theirs)) <= {"eval_episodes"}
        return same_task and self.score_column == other.score_column


def group_settings(past_runs: Iterable[PastRun]) -> list[Setting]:
    by_options: dict[frozenset[tuple[str, str]], list[PastRun]] = {}
    for run in _with_starts_named(past_runs):
        by_options.setdefault(frozenset(run.options.items()), []).append(run)
    groups = list(by_options.values())
    differences = _differences([runs[0].options for runs in groups])
    # A label takes only as many of them as it needs to tell the settings apart.
    telling: list[str] = []
    for name in differences[0]:
        if _distinct(differences, [*telling, name]) > _distinct(differences, telling):
            telling.append(name)
    settings = []
    for runs, options, folder in zip(groups, differences, _folder_names(groups), strict=True):
        by_value = ", ".join(f"{name} {options[name]}" for name in telling)
        env = _FINGERPRINT.sub("", runs[0].options.get("env", runs[0].path.name))
        settings.append(Setting(folder or by_value or env, options, runs))
    return settings


def _differences(options: list[dict[str, str]]) -> list[dict[str, str]]:
    """For each setting, the options that are not the same in all.

    Fingerprints become 1, 2 and so on. That is easier to read, and no secret can be guessed by it.
    """
    differences: list[dict[str, str]] = [{} for _ in options]
    for name in dict.fromkeys(name for described in options for name in described):
        texts = [described.get(name, _NOT_SET) for described in options]
        distinct = list(dict.fromkeys(texts))
        if len(distinct) > 1:
            for shown, text in zip(differences, texts, strict=True):
                shown[name] = _FINGERPRINT.sub(f" #{distinct.index(text) + 1}", text)
    return differences


def _folder_names(groups: list[list[PastRun]]) -> list[str]:
    """For each setting, what the user called the folder of its runs, if it is theirs alone."""
    folders = [_folder_of(runs) for runs in groups]
    chosen = {
        folder
        for folder, runs in zip(folders, groups, strict=True)
        if sum(other.is_relative_to(folder) for other in folders) == 1
        and not any(map(_has_default_name, runs))
    }
    above = os.path.commonpath([folder.parent for folder in chosen]) if chosen else ""
    names = [folder.relative_to(above).as_posix() if folder in chosen else "" for folder in folders]
    return [name if any(map(str.isalpha, name)) else "" for name in names]  # `runs/3` says nothing


def _folder_of(runs: list[PastRun]) -> Path:
    """`runs/tuned` for `runs/tuned/seed-0`, and for `runs/tuned-0` with `runs/tuned-1`."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]
    paths = [path.parent if _SEED_FOLDER.fullmatch(path.name) else path for path in paths]
    if len(set(paths)) > 1:
        paths = [path.parent / _NUMBER_AT_END.sub("", path.name) for path in paths]
    return Path(os.path.commonpath(paths))


def _has_default_name(run: PastRun) -> bool:
    """As in `runs/CartPole-v1-3`, which a run without `out` gets."""
    stem, _, number = run.path.name.rpartition("-")
    env = re.sub(r"[^\w.-]+", "_", run.options.get("env", ""))
    return bool(stem) and number.isdigit() and (stem == "env" or stem in env)


def _with_starts_named(runs: Iterable[PastRun]) -> Iterator[PastRun]:
    """One `init_from` for each policy: it may lie in several places, and a place may change."""
    names: dict[str, str] = {}
    for run in runs:
        if run.start:
            name = names.setdefault(run.start, f"{run.options.get('init_from')} #{run.start}")
            run = replace(run, options=run.options | {"init_from": name})
        yield run


def _distinct(options: list[dict[str, str]], names: list[str]) -> int:
    return len({tuple(described[name] for name in names) for described in options})


def _thin(curve: NDArray[np.float64]) -> NDArray[np.float64]:
    """A curve is a row of x, a row of y, and perhaps a row of weights."""
    if len(curve) == 2:
        curve = np.vstack([curve, np.ones(curve.shape[1])])
    chunks = np.array_split(curve, min(CURVE_POINTS, curve.shape[1]), axis=1)
    return np.array([np.average(chunk[:2], axis=1, weights=chunk[2]) for chunk in chunks]).T
