"""What a search has done so far, and the folder that keeps it through an interruption."""

import json
import shutil
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from paceline.data.storage import FORMAT, check_format, write_atomically, writing
from paceline.errors import MALFORMED, FileError
from paceline.runs.folder import RunFolder
from paceline.runtime.files import despite_readers

Changes = dict[str, Any]  # the options in which a setting departs from the defaults
_LEDGER, _WORK = "search.json", "work"


class Stage(StrEnum):
    """The stages of a search, in order. Each has training seeds and episodes of its own."""

    PILOT = "pilot"  # times the defaults
    TRIALS = "trials"  # tries many settings, once each
    PLAYOFF = "playoff"  # trains the best few and the defaults again, and chooses among them
    VERDICT = "verdict"  # measures the winner against the defaults
    FINAL = "final"  # trains the recommended setting for longer
    DONE = "done"  # measures the policy that the user gets


class Ending(StrEnum):
    COMPLETE = "complete"
    PRUNED = "pruned"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"


class _Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Pace(_Entry):
    """What a short run with the defaults showed. With scenarios, an episode is one of each."""

    steps_per_second: float
    steps_per_update: float
    setup_seconds: float  # for opening and closing a run
    episode_seconds: float
    rule_episode_seconds: float
    defaults: dict[str, float | list[int]]  # those that were numbers, and did not adapt
    has_gaussians: bool
    is_zero_sum: bool


class Plan(_Entry):
    pace: Pace
    steps: int  # of each run that takes part in a comparison
    most_steps: int  # of a final run
    episodes: int  # that score a run
    has_trials: bool  # False if the time is too short for anything but training the defaults
    is_checked: bool = False  # whether the first trial's time has been compared with the plan


class Job(_Entry):
    """One run to train and score."""

    stage: Stage
    number: int  # of the trial, or of the round in a later stage
    changes: Changes
    steps: int
    seed: int
    episode_seed: int
    folder: str  # the name of its run folder
    seconds: float = 0.0  # the run is given up after this long
    draws: dict[str, Any] = {}  # Optuna's parameters, from which `changes` follow
    bar: float | None = None  # a trial is pruned if its early score is lower


class Outcome(_Entry):
    job: Job
    ending: Ending
    seconds: float
    score: float | None = None  # the mean return, if the run is complete
    early_score: float | None = None
    episode_seconds: float = 0.0
    message: str = ""  # the error of a failed run, or the warnings of a complete one


class Ledger(_Entry):
    """All that a search needs in order to go on. It holds no value of a fixed option."""

    format: int = FORMAT
    task: dict[str, str]  # a fingerprint of each thing that the scores depend on
    budget: float  # in seconds
    spent: float = 0.0
    spent_on_start: float = 0.0  # until there was a plan
    stage: Stage = Stage.PILOT
    extensions: int = 0  # how often the search has been given more time after its trials ended
    plan: Plan | None = None
    outcomes: list[Outcome] = []
    finalists: list[Changes] = []
    final_episodes: int | None = None

    def outcomes_of(self, stage: Stage) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.job.stage is stage]

    def set_budget(self, seconds: float) -> None:
        """More time goes to further trials, so any playoff and verdict start again on new seeds."""
        if seconds > self.budget and self.stage not in (Stage.PILOT, Stage.TRIALS):
            self.outcomes, self.finalists = self.outcomes_of(Stage.TRIALS), []
            self.stage = Stage.TRIALS if self.outcomes else Stage.PILOT
            self.extensions, self.final_episodes = self.extensions + 1, None
        if self.stage is not Stage.DONE:
            self.budget = seconds


class SearchFolder:
    """A locked folder with the ledger, the runs that may still be needed, and the result."""

    def __init__(self, out: Path | None, name: str, task: dict[str, str], budget: float) -> None:
        """Open `out` if it holds a search of the same `task`, or else start one there."""
        if out and (RunFolder(out).root / _LEDGER).is_file():
            self._folder = RunFolder(out)
            self._folder.claim()
        else:
            self._folder = RunFolder.create(out, f"{name}-tune")
        self.log, self.work = self._folder.log, self._folder.root / _WORK
        self._file = self._folder.root / _LEDGER
        try:
            self.ledger = self._read(task) or Ledger(task=task, budget=budget)
            self.ledger.set_budget(budget)
            self.save()
        except BaseException:
            self._folder.close()
            raise

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def result(self) -> Path:
        """The run that the user gets. An extended search leaves the earlier result in place."""
        extensions = self.ledger.extensions
        return self.path / (f"run-{extensions + 1}" if extensions else "run")

    def save(self) -> None:
        write_atomically(self._file, self.ledger.model_dump_json(indent=1).encode())

    def discard(self, job: Job) -> None:
        shutil.rmtree(self.work / job.folder, ignore_errors=True)

    def keep_only(self, jobs: list[Job]) -> None:
        """Delete all other runs, such as those that an interruption left unfinished."""
        for run in self.work.glob("*"):
            if run.name not in {job.folder for job in jobs}:
                shutil.rmtree(run, ignore_errors=True)
        with suppress(OSError):  # it is not empty
            self.work.rmdir()

    def keep_as_result(self, job: Job) -> None:
        if not self.result.exists():
            with writing(self.result):
                despite_readers((self.work / job.folder).rename, self.result)

    def close(self) -> None:
        self._folder.close()

    def _read(self, task: dict[str, str]) -> Ledger | None:
        """The stored ledger, unless there is none or it has no finished run."""
        if not self._file.exists():
            return None
        try:
            stored = json.loads(self._file.read_bytes())
            check_format(self._file, stored["format"])
            ledger = Ledger.model_validate(stored)
        except (OSError, *MALFORMED):
            raise FileError(
                f"{self._file} is damaged, so this search cannot go on. Choose another folder "
                "with `out`."
            ) from None
        if not ledger.outcomes:
            return None
        if differing := sorted({name for name, _ in task.items() ^ ledger.task.items()}):
            raise FileError(
                f"{self.path} holds the search of another task, which differs in "
                f"{', '.join(differing)}. Repeat the first call to go on with it, or choose "
                "another folder with `out`."
            )
        return ledger
