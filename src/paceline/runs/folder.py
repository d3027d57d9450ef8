"""A run's folder: its lock, its files, and its checkpoints."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import filelock

from paceline.data.storage import (
    DAMAGED_SUFFIX,
    PARTIAL_SUFFIX,
    DamagedFileError,
    PathLike,
    read_tree,
    reading,
    write_tree,
    writing,
)
from paceline.errors import FileError, did_you_mean
from paceline.runs.config_file import ConfigFile
from paceline.runtime.files import delete_file, despite_readers
from paceline.runtime.paths import shell_word, user_path

CHECKPOINT = "checkpoint"
INITIAL_POLICY = "init.safetensors"
_CHECKPOINTS = "checkpoints"
_LOCK = ".lock"


class GoodCheckpoint(NamedTuple):
    """A run's newest readable checkpoint."""

    path: Path
    damaged: dict[Path, str]  # each newer checkpoint, and what is wrong with it


class RunFolder:
    """The files of a run. Paths are absolute, since an environment may change directory."""

    def __init__(self, path: Path, base: Path | None = None) -> None:
        """A relative `path` starts from `base`, or else from the working directory."""
        self._as_named = user_path(path)
        self.root = root = ((base or Path()) / self._as_named).absolute()
        self.config = root / "config.toml"
        self.policy = root / "policy.safetensors"
        self.best = root / "best.safetensors"
        self.initial = root / INITIAL_POLICY
        self.opponents, self.recorded = root / "opponents", root / "recorded.safetensors"
        self.baseline = root / "baseline.json"
        self.sample = root / "steps.safetensors"
        self.rule_sample = root / "baseline-steps.safetensors"
        self.progress = root / "progress.txt"
        self.log = root / "run.log"
        self.events = root / "events.out.tfevents.paceline"  # later files add a number
        self.episodes, self.releases = root / "episodes", root / "releases"
        self._checkpoints = root / _CHECKPOINTS
        self._lock: filelock.BaseFileLock | None = None

    @property
    def path(self) -> Path:
        """The path for messages: as the user gave it, unless the working directory changed."""
        with suppress(FileNotFoundError):  # the working directory may be gone
            if self._as_named.absolute() == self.root:
                return self._as_named
        return self.root

    @classmethod
    def around(cls, path: Path) -> "RunFolder":
        """The run folder of `path`, which is the folder itself, a policy file or a checkpoint."""
        if path.is_dir():
            return cls(path)
        parent = path.absolute().parent
        return cls(parent.parent if parent.name == _CHECKPOINTS else parent)

    @classmethod
    def create(cls, out: Path | None, name: str, base: Path | None = None) -> "RunFolder":
        """Create and lock `out`, which must be empty. The default is the next free runs/NAME-N."""
        runs = Path("runs")
        with writing(out or runs):
            if out is None:
                stem = (base or Path()) / runs / re.sub(r"[^\w.-]+", "_", name)
                out = runs / _make_numbered_folder(stem).name
            folder = cls(out, base)
            folder.root.mkdir(parents=True, exist_ok=True)
            folder._refuse_unless_empty()
            folder.claim()
            folder._refuse_unless_empty()  # another trainer may have written here before the lock
            return folder

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            neighbours = [str(config.parent) for config in path.parent.glob("*/config.toml")]
            hint = did_you_mean(str(path), neighbours)
            raise FileError(f"{path} is not a run folder: it has no {folder.config.name}.{hint}")
        return folder

    def has_recordings(self) -> bool:
        return any(self.episodes.glob("*/*.parquet"))

    def claim(self) -> None:
        """Lock the folder against other trainers, and delete half-written checkpoints."""
        # The operating system releases the lock however the process ends.
        self._lock = filelock.FileLock(self.root / _LOCK, blocking=False, thread_local=False)
        with writing(self.path):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise FileError(
                    f"Another trainer is writing to {self.path}. Stop it, or choose another folder."
                ) from None
            for leftover in self._checkpoints.glob(f"*{PARTIAL_SUFFIX}"):
                delete_file(leftover)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def read_config(self) -> ConfigFile:
        return ConfigFile.read_whole(self.config)

    def best_until(self, step: int) -> Path:
        """The file that keeps the best policy so far, when the run's task changes at `step`."""
        return self.best.with_stem(f"best-until-{step}")

    def resume_command(self, unsaved: list[str]) -> str:
        if unsaved:
            again = ", ".join(f"{name}=..." for name in unsaved)
            return f"paceline.resume({str(self.path)!r}, {again})"
        return f"paceline resume {shell_word(self.path)}"

    def checkpoints(self) -> list[Path]:
        """The checkpoint files, oldest first."""
        return sorted(self._checkpoints.glob("update-*.safetensors"))

    def write_checkpoint(self, update: int, state: dict[str, Any], keep: int) -> None:
        with writing(self._checkpoints):
            self._checkpoints.mkdir(exist_ok=True)
            write_tree(self._checkpoints / f"update-{update:09}.safetensors", CHECKPOINT, state)
            for old in self.checkpoints()[:-keep]:
                delete_file(old)

    def read_checkpoint(self, restore: Callable[[dict[str, Any]], object]) -> GoodCheckpoint | None:
        """Call `restore` with the newest checkpoint, going back past any that are damaged.

        Returns None if the run ended before its first checkpoint, and so starts from its seed.
        """
        damaged: dict[Path, str] = {}
        for path in reversed(self.checkpoints()):
            try:
                with reading(path, CHECKPOINT):
                    restore(read_tree(path, CHECKPOINT))
                return GoodCheckpoint(path, damaged)
            except DamagedFileError as error:
                damaged[path] = str(error)
        if damaged:
            raise FileError(
                f"{' '.join(damaged.values())} The run has no other checkpoint. Put a whole copy "
                "back, or train a new run."
            )
        if self.policy.exists():
            raise FileError(
                f"{self.path} has a policy but no checkpoint to resume from. Put its checkpoints "
                "folder back, or train a new run."
            )
        return None

    def set_aside(self, damaged: Path) -> Path:
        """Rename a damaged checkpoint, so that it does not count towards `keep_checkpoints`."""
        kept = damaged.with_name(damaged.name + DAMAGED_SUFFIX)
        with writing(damaged):
            despite_readers(damaged.replace, kept)
        return kept

    def _refuse_unless_empty(self) -> None:
        if any(p.name != _LOCK and p.suffix != PARTIAL_SUFFIX for p in self.root.iterdir()):
            self.close()
            fix = "resume it with `paceline resume`, or " if self.config.exists() else ""
            raise FileError(
                f"{self.path} already exists and is not empty. Nothing is ever overwritten: "
                f"{fix}choose another folder with `out`."
            )


def _make_numbered_folder(stem: Path) -> Path:
    """Make the first of STEM-1, STEM-2, ... that does not exist. Safe for concurrent runs."""
    stem.parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = stem.with_name(f"{stem.name}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def read_given_config(config: PathLike) -> ConfigFile:
    """Read the file of options that a user passed as `config`.

    If the file is from a run folder, `init_from` is redirected to that run's copy of the policy,
    since the original may have been trained further.
    """
    path = user_path(config)
    file, folder = ConfigFile.read(path), RunFolder(path.parent)
    source = file.values.get("init_from")
    if source == INITIAL_POLICY or (
        folder.initial.exists()
        and folder.config.exists()
        and source == ConfigFile.read(folder.config).values.get("init_from")
    ):
        file.values["init_from"] = folder.initial
    return file


def policy_folder(parent: Path, policy: str) -> Path:
    """One policy's part of a server's episodes or releases, named as Parquet readers expect."""
    return parent / f"policy={quote(policy, safe='')}"
