"""What training leaves behind, as users read it."""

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
    """A run that has ended or been stopped, as it was when this object was made.

    `policy` is its latest Policy.
    """

    def __init__(self, path: PathLike, model: Factory | None = None) -> None:
        self._read(path, load(path, model=model))

    @classmethod
    def _so_far(cls, path: PathLike, policy: Policy) -> "Run":
        """One that is still going, whose latest policy is not on disk."""
        run = cls.__new__(cls)
        run._read(path, policy)
        return run

    def _read(self, path: PathLike, policy: Policy) -> None:
        self._folder = folder = RunFolder(Path(path))
        self.policy = policy  # the latest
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
        """The folder as it was named, or its absolute path if the working directory has changed."""
        return self._folder.path

    @cached_property
    def history(self) -> list[Row]:
        """The rows of progress.txt."""
        self._progress.seek(0)
        return list(Table(self._progress).rows())

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "policy": self.policy, "history": self.history}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
