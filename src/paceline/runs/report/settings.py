"""Groups runs into settings. The runs of one setting differ only in their seed."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from paceline.runs.fingerprint import changed_options
from paceline.runs.report.past_run import RETURN, STEPS, TEST_RETURN, PastRun

_NOT_SET = "not set"
_FINGERPRINT = re.compile(r" #[0-9a-f]{8,}$")
_SEED_FOLDER = re.compile(r"seed[-_=]?\d+")
_NUMBER_AT_END = re.compile(r"[-_]?(seed[-_=]?|(?<=[-_])s)?\d+$")


class Setting:
    """Runs that differ only in their seed."""

    def __init__(self, label: str, options: dict[str, str], runs: list[PastRun]) -> None:
        self.label, self.runs = label, runs
        self.options = options  # only the options that are not the same in all settings
        evaluated = any(run.series(STEPS, TEST_RETURN).size for run in runs)
        self.score_column = TEST_RETURN if evaluated else RETURN
        by_seed: dict[str, list[float]] = {}
        for run in runs:
            if (score := self._score(run)) is not None:
                by_seed.setdefault(run.seed, []).append(score)
        self.scores = [fmean(repeats) for repeats in by_seed.values()]  # a repeat counts once
        self.env = _env_name(runs[0])
        self.rule = runs[0].comparison.label if runs[0].comparison else None

    def has_task_of(self, peer: "Setting") -> bool:
        return set(changed_options(self.runs[0].task, peer.runs[0].task)) <= {"eval_episodes"}

    def is_scored_like(self, peer: "Setting") -> bool:
        return self.has_task_of(peer) and self.score_column == peer.score_column

    def middle_run(self) -> PastRun:
        """The run with the median gain over the rule, or else score. The best would flatter."""
        for measure in (lambda run: run.gain, self._score):
            if measured := [run for run in self.runs if measure(run) is not None]:
                return sorted(measured, key=lambda run: measure(run) or 0)[(len(measured) - 1) // 2]
        return self.runs[0]

    def _score(self, run: PastRun) -> float | None:
        """The mean over the last tenth of the run's returns, if it has any."""
        curve = run.series(STEPS, self.score_column)
        _, returns, weights = curve[:, -max(1, curve.shape[1] // 10) :]
        return fmean(returns, weights) if curve.size else None


def group_settings(past_runs: Iterable[PastRun]) -> list[Setting]:
    by_options: dict[frozenset[tuple[str, str]], list[PastRun]] = {}
    for run in past_runs:
        by_options.setdefault(frozenset(run.options.items()), []).append(run)
    groups = list(by_options.values())
    differences = _differences([runs[0].options for runs in groups])
    # A label names only as many options as it takes to tell the settings apart.
    labels: list[tuple[str, ...]] = [() for _ in groups]
    for name in differences[0]:
        pairs = zip(labels, differences, strict=True)
        longer = [(*label, f"{name} {options[name]}") for label, options in pairs]
        if len(set(longer)) > len(set(labels)):
            labels = longer
    settings, folders = [], _folder_names(groups)
    for runs, options, label, folder in zip(groups, differences, labels, folders, strict=True):
        name = folder or ", ".join(label) or _env_name(runs[0]) or runs[0].path.name
        settings.append(Setting(name, options, runs))
    return settings


def _env_name(run: PastRun) -> str:
    """The environment's name without its file or module. A server's run may have none."""
    return _FINGERPRINT.sub("", run.options.get("env", "")).rpartition(":")[2]


def _differences(options: list[dict[str, str]]) -> list[dict[str, str]]:
    """For each setting, the options that are not the same in all.

    Fingerprints are replaced by 1, 2 and so on, so that no reader can test guesses of a secret.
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
    """The name of each setting's folder, or "" if it is a default name or holds other settings."""
    folders = [_folder_of(runs) for runs in groups]
    chosen = {
        folder
        for folder, runs in zip(folders, groups, strict=True)
        if sum(path.is_relative_to(folder) for path in folders) == 1
        and not any(map(_has_default_name, runs))
    }
    shared = len(_common_folder([folder.parent for folder in chosen]).parts)
    names = [Path(*path.parts[shared:]).as_posix() if path in chosen else "" for path in folders]
    return [name if any(map(str.isalpha, name)) else "" for name in names]  # a name needs a letter


def _folder_of(runs: list[PastRun]) -> Path:
    """The runs' common path without seed numbers: `tuned` for `tuned/seed-0` or `tuned-0`."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]
    paths = [path.parent if _SEED_FOLDER.fullmatch(path.name) else path for path in paths]
    if len(set(paths)) > 1:
        paths = [path.parent / _NUMBER_AT_END.sub("", path.name) for path in paths]
    return _common_folder(paths)


def _common_folder(paths: list[Path]) -> Path:
    """Like `os.path.commonpath`, which would refuse paths on different drives."""
    if len({path.anchor for path in paths}) != 1:
        return Path()
    return Path(os.path.commonpath(paths))


def _has_default_name(run: PastRun) -> bool:
    """Whether the folder is named as it is for a run without `out`, like `CartPole-v1-3`."""
    stem, _, number = run.path.name.rpartition("-")
    env = re.sub(r"[^\w.-]+", "_", run.options.get("env", ""))
    return bool(stem) and number.isdigit() and (stem == "env" or stem in env)
