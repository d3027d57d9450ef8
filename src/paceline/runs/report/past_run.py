"""What a report reads from run folders."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.policy_file import KIND
from paceline.data.storage import read_tree, reading
from paceline.data.values import decode
from paceline.envs.calls import EnvCall
from paceline.errors import FileError
from paceline.runs.comparison import Comparison
from paceline.runs.config_file import ConfigFile
from paceline.runs.descriptions import describe
from paceline.runs.fingerprint import fingerprint, plain_label
from paceline.runs.folder import INITIAL_POLICY, RunFolder
from paceline.runs.progress import open_table
from paceline.runtime.nesting import read_json

STEPS, RETURN, TEST_RETURN = "TotalEnvInteracts", "AverageEpRet", "AverageTestEpRet"
PHASES = ("environment", "acting", "learning", "waiting")
_MEANS_OVER_EPISODES = (RETURN, "EpLen", "Info/", "Sum/")


class PastRun:
    """The options and history of one finished or running run."""

    def __init__(self, folder: RunFolder, policy_names: dict[str, str]) -> None:
        """Read a run. All runs share `policy_names`, to name equal `init_from` policies alike."""
        self.folder, self.path, config = folder, folder.path, folder.read_config()
        self.model: str | Callable[..., Any] | None = None  # the user's own, if they have named it
        self.options = _describe_config(config, folder)  # each option but the seed, as a short text
        self.seed = self.options.pop("seed", "")
        self.task = config.task()  # labels of the options that decide what a score means
        self.is_from_log = "log" in config.labels  # a run of `improve`
        self.is_served = "spaces" in config.values
        if self.is_served:  # a server may name no env; its spaces then identify the task
            self.task.setdefault("env", plain_label(config.values["spaces"]))
        self.faults: list[str] = []  # a message for each damaged file
        with open_table(folder.progress) as table:
            numbers = (float(cell) for cells in table.cells() for cell in cells)
            by_row = np.fromiter(numbers, float).reshape(-1, len(table.columns))
        self.columns = dict(zip(table.columns, by_row.T, strict=True))
        if table.damaged:
            self.faults.append(f"{folder.progress} has damaged lines, which are left out.")
        self.comparison: Comparison | None = None
        try:
            self.comparison = Comparison.read(folder)
        except FileError as error:
            self.faults.append(str(error))
        if self.comparison:  # runs against different rules are different settings
            self.options["baseline"] = plain_label(self.comparison.label, self.comparison.name)
        elif self.options.get("baseline") == "none":  # earlier releases had no such option
            del self.options["baseline"]
        self.seconds: dict[str, float] = {}  # spent in each of PHASES, if a checkpoint can be read
        try:
            if folder.checkpoints() and (checkpoint := folder.read_checkpoint(self._restore)):
                self.faults += checkpoint.damaged.values()
        except FileError as error:
            self.faults.append(str(error))
        if self.options.get("init_from") == INITIAL_POLICY:  # the run was given a Policy object
            self.options["init_from"] = str(folder.initial)
        try:
            # Identify `init_from` by its weights, not its path: files get copied and overwritten.
            if folder.initial.exists():
                with reading(folder.initial, KIND):
                    policies = read_tree(folder.initial, KIND)["policies"]
                    digest = fingerprint([policy["weights"] for policy in policies.values()])
                name = f"{self.options.get('init_from')} #{digest}"
                self.options["init_from"] = policy_names.setdefault(digest, name)
        except FileError as error:
            self.faults.append(str(error))

    @property
    def gain(self) -> float | None:
        """The mean gain over the rule, unless it is unknown or the run has gone on since."""
        if not (self.comparison and self.comparison.returns):
            return None
        is_outdated = self.comparison.steps < self.columns[STEPS].max(initial=0)
        return None if is_outdated else fmean(self.comparison.gains)

    def _restore(self, saved: dict[str, Any]) -> None:
        """Read a checkpoint's timings, and add its `Trainer.set` and `call_envs` to the options.

        Only each method's first call counts, since a curriculum's later calls differ between seeds.
        """
        self.seconds = {phase: float(saved["counters"][phase]) for phase in PHASES}
        if "steering" in saved:
            changes, _ = decode(saved["steering"]["values"])
            steered = describe("set", changes)
            for call in map(EnvCall._make, saved["steering"]["calls"]):
                name = f"call_envs.{call.name}"
                if name not in steered:
                    steered[name] = f"arguments #{fingerprint(call.arguments)}"
            self.options |= steered

    def series(self, x: str, y: str) -> NDArray[np.float64]:
        """Columns `x` and `y` and a weight, of shape [3, points], for the rows that have a `y`.

        A mean over episodes is weighted by their number. Otherwise a row with one early failure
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
    folders: dict[Path, Path] = {}  # a run that is named twice, however spelled, counts once
    for path in paths:
        for run in [config.parent for config in sorted(path.glob("**/config.toml"))] or [path]:
            folders.setdefault(run.resolve(), run)
    runs, faults, policy_names = [], [], dict[str, str]()
    for folder in map(RunFolder.existing, folders.values()):
        try:
            runs.append(PastRun(folder, policy_names))
            faults += runs[-1].faults
        except FileError as error:
            faults.append(f"{folder.path} is left out. {error}")
    if not runs:
        raise FileError(" ".join(["No run can be read.", *faults]))
    return runs, faults


def _describe_config(config: ConfigFile, folder: RunFolder) -> dict[str, str]:
    options = {name: _names_in_log(folder) for name in config.unsaved if name not in config.labels}
    for name, value in config.values.items():
        if isinstance(value, str) and value.startswith("{"):  # a dict that TOML could not hold
            with suppress(ValueError):
                value = read_json(value)
        options |= describe(name, value)
    # Where a dict's entries have labels, those are shown in place of the label of the whole dict.
    detailed = {name.partition(".")[0] for name in config.labels if "." in name}
    return options | {name: text for name, text in config.labels.items() if name not in detailed}


def _names_in_log(folder: RunFolder) -> str:
    """Release 0.1 stored no labels, so only its log's first line names a run's Python objects."""
    with suppress(OSError), folder.log.open(encoding="utf-8", errors="replace") as log:
        if names := re.search(r" with \S+|Training \S+ with \S+", log.readline()):
            return names[0].removeprefix("Training").strip()
    return "an object"
