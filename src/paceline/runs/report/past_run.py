"""What a report reads from run folders."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.policy_file import KIND
from paceline.data.storage import read_tree
from paceline.data.values import decode
from paceline.envs.calls import EnvCall
from paceline.errors import FileError
from paceline.runs.config_file import ConfigFile
from paceline.runs.descriptions import describe
from paceline.runs.fingerprint import fingerprint, plain_label
from paceline.runs.folder import INITIAL_POLICY, RunFolder
from paceline.runs.progress import open_table

STEPS, RETURN, TEST_RETURN = "TotalEnvInteracts", "AverageEpRet", "AverageTestEpRet"
PHASES = ("environment", "acting", "learning", "waiting")
_MEANS_OVER_EPISODES = (RETURN, "EpLen", "Info/", "Sum/")


@dataclass(frozen=True)
class PastRun:
    """One run folder."""

    path: Path
    seed: str
    options: dict[str, str]  # all but the seed, as `describe` words them
    columns: dict[str, NDArray[np.float64]]  # of progress.txt
    seconds: dict[str, float]  # by phase; empty without a good checkpoint
    faults: list[str]  # what was damaged, and is left out
    task: dict[str, str]  # labels of the options that decide what a score means
    start: str | None  # fingerprint of the policy of `init_from`, if the run has its copy

    @classmethod
    def read(cls, folder: RunFolder) -> "PastRun":
        config, seconds, faults = folder.read_config(), dict[str, float](), []
        options, start = _describe_config(config, folder), None
        with open_table(folder.progress) as table:
            numbers = (float(cell) for cells in table.cells() for cell in cells)
            by_row = np.fromiter(numbers, float).reshape(-1, len(table.columns))
        if table.damaged:
            faults.append(f"{folder.progress} has damaged lines, which are left out.")

        def take(saved: dict[str, Any]) -> None:
            seconds.update({phase: float(saved["counters"][phase]) for phase in PHASES})
            if "steering" in saved:
                options.update(_describe_steering(saved["steering"]))

        try:
            if folder.checkpoints() and (good := folder.read_checkpoint(take)):
                faults += good.damaged.values()
        except FileError as error:
            faults.append(str(error))
        if options.get("init_from") == INITIAL_POLICY:  # as every Policy object is called
            options["init_from"] = str(folder.initial)
        try:
            if folder.initial.exists():
                start = fingerprint(read_tree(folder.initial, KIND))
        except FileError as error:
            faults.append(str(error))
        columns, seed = dict(zip(table.columns, by_row.T, strict=True)), options.pop("seed", "")
        task = config.task()
        if "spaces" in config.values:  # all that a server may know of its agents' task
            task.setdefault("env", plain_label(config.values["spaces"]))
        return cls(folder.path, seed, options, columns, seconds, faults, task, start)

    def series(self, x: str, y: str) -> NDArray[np.float64]:
        """As [x or y or weight, point], where the run has a figure for `y`.

        A mean over episodes has their number as its weight. Otherwise a row with one early failure
        would count as much as a row with a hundred episodes that reached the time limit together.
        """
        if y not in self.columns:
            return np.zeros((3, 0))
        weights = np.ones(len(self.columns[y]))
        if y.startswith(_MEANS_OVER_EPISODES):
            weights = self.columns.get("Episodes", weights)
        points = np.array([self.columns[x], self.columns[y], weights])
        return np.asarray(points[:, np.isfinite(points).all(axis=0) & (weights > 0)])


def read_runs(paths: Iterable[Path]) -> tuple[list[PastRun], list[str]]:
    """The runs that can be read, and the damage found. A path is a run, or a folder of runs."""
    found = [[c.parent for c in sorted(p.glob("**/config.toml"))] or [p] for p in paths]
    runs, faults = [], []
    for folder in map(RunFolder.existing, dict.fromkeys(path for own in found for path in own)):
        try:
            runs.append(PastRun.read(folder))
            faults += runs[-1].faults
        except FileError as error:
            faults.append(f"{folder.path} is left out. {error}")
    if not runs:
        raise FileError(" ".join(["No run can be read.", *faults]))
    return runs, faults


def _describe_config(config: ConfigFile, folder: RunFolder) -> dict[str, str]:
    options = {name: _headline(folder) for name in config.unsaved if name not in config.labels}
    for name, value in config.values.items():
        if isinstance(value, str) and value.startswith("{"):  # a dict that TOML could not hold
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        options |= describe(name, value)
    # A dict's entries, where they are known, say more than its own label does.
    detailed = {name.partition(".")[0] for name in config.labels if "." in name}
    return options | {name: text for name, text in config.labels.items() if name not in detailed}


def _describe_steering(saved: dict[str, Any]) -> dict[str, str]:
    """What a Trainer's loop did to the run. Only the first call of each method counts, since
    a curriculum goes on to make other calls for each seed."""
    changes, _ = decode(saved["values"])
    described = describe("set", changes)
    for call in (EnvCall(*entry) for entry in saved["calls"]):
        if (name := f"call_envs.{call.name}") not in described:
            described[name] = f"arguments #{fingerprint(call.arguments)}"
    return described


def _headline(folder: RunFolder) -> str:
    """All that an older run says of its Python objects: the names in its log's first line."""
    with suppress(OSError), folder.log.open(encoding="utf-8", errors="replace") as log:
        if names := re.search(r" with \S+|Training \S+ with \S+", log.readline()):
            return names[0].removeprefix("Training").strip()
    return "an object"
