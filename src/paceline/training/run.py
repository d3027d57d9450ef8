"""`Run`: the result of training, as users read it."""

import shutil
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from paceline.acting.policy import Policy
from paceline.data.storage import PathLike, reading, writing
from paceline.runs.folder import RunFolder
from paceline.runs.policies import load
from paceline.runs.progress import Row, Table, open_text

Factory = str | Callable[..., Any]

_HISTORY_BYTES_IN_MEMORY = 1 << 22


class Run:
    """A snapshot of a run, as `train`, `resume`, `imitate` and `Server.wait` return it.

    `policy` is the run's latest Policy.
    """

    def __init__(
        self, path: PathLike, model: Factory | None = None, *, policy: Policy | None = None
    ) -> None:
        """Read a run from its folder.

        Args:
            path: The run's folder.
            model: Your own model, if the run has one, as in `load`.
            policy: The latest policy of a run that is still going, in place of the folder's.
        """
        self.policy = policy or load(path, model=model)
        self._folder = folder = RunFolder(Path(path))
        # A copy, since the folder may be resumed, moved or deleted before `history` is read.
        self._progress = SpooledTemporaryFile(_HISTORY_BYTES_IN_MEMORY, "w+", encoding="utf-8")  # noqa: SIM115
        weakref.finalize(self, self._progress.close)
        if folder.progress.exists():
            with reading(folder.progress, "progress table"):
                original = open_text(folder.progress)
            with original, writing("a temporary copy of the history"):
                shutil.copyfileobj(original, self._progress)

    @property
    def path(self) -> Path:
        """The run's folder as it was named; absolute, if the working directory has changed."""
        return self._folder.path

    @cached_property
    def history(self) -> list[Row]:
        """The rows of progress.txt: for each update, a dict from column to number."""
        self._progress.seek(0)
        return list(Table(self._progress).rows())

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "policy": self.policy, "history": self.history}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
