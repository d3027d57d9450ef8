"""One policy's releases, on disk."""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paceline.acting.policy_file import PolicyFile
from paceline.data.model_spec import ModelSpec
from paceline.data.storage import (
    FORMAT,
    check_format,
    read_tree,
    reading,
    write_atomically,
    write_tree,
    writing,
)
from paceline.data.weights import Weights
from paceline.errors import FileError, OptionError
from paceline.runs.policies import RELEASE_HISTORY, release_file

_KIND = "release"


class Snapshot(NamedTuple):
    """One version's weights, and the learner's state for going on from that version."""

    weights: Weights
    learner: dict[str, Any]

    @property
    def version(self) -> int:
        return self.weights.version


@dataclass(frozen=True)
class History:
    """The record of a policy's releases that survives a restart."""

    releases: list[Snapshot]  # oldest first: the ones that a rollback can reach, then the current
    # The learner's version when its weights last equalled the released ones. After a rollback or
    # a crash, a learner whose version is lower starts again from the released weights.
    learner_version: int
    from_scratch: bool  # whether the first release had random weights
    candidates: int = 0  # how many candidates have been tested against the current release
    events: list[tuple[str, str]] = field(default_factory=list)  # (time, text) of each decision
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # the run's id, sent to agents
    withdrawn: range = range(0)  # the versions that the latest rollback took back


class ReleaseFolder:
    """A folder with history.json, and a policy file and a learner file for each release.

    The file `latest-version` holds the highest version number that any agent can have heard of.
    """

    def __init__(
        self, path: Path, spec: ModelSpec, policy_file: Callable[[Weights], PolicyFile]
    ) -> None:
        self._path, self._index = path, path / RELEASE_HISTORY
        self._latest_version = path / "latest-version"
        self._spec, self._policy_file = spec, policy_file
        self._written: list[Snapshot] = []

    def read(self, learner_version: int, *, needed: bool) -> History | None:
        """The stored history, or None for a run that has none yet. A missing history is an error
        if it is `needed`, or if release files show that there was one."""
        if not self._index.exists():
            # A server killed in its first start may have written only its first version's files.
            others = set(self._path.glob("version-*.safetensors")) - {*self._files(learner_version)}
            if needed or others:
                raise FileError(
                    f"{self._index} is missing, so it is not known which version is released. "
                    + self._remedy
                )
            return None
        try:
            with reading(self._index, "history of releases"):
                index = json.loads(self._index.read_bytes())
                check_format(self._index, index["format"])
                self._written = [self._read_snapshot(int(v)) for v in index["releases"]]
                if not self._written:
                    raise ValueError("it names no release")
                return History(
                    self._written,
                    int(index["learner_version"]),
                    bool(index["from_scratch"]),
                    int(index["candidates"]),
                    [(str(time), str(text)) for time, text in index["events"]],
                    str(index["run"]),
                    range(*index.get("withdrawn", (0, 0))),
                )
        except FileError as error:
            raise FileError(f"{error} {self._remedy}") from None

    def write(self, history: History) -> None:
        """Write new releases, then the history that lists them, then delete outdated releases."""
        with writing(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            for snapshot in history.releases:
                self.write_snapshot(snapshot)
            versions = [snapshot.version for snapshot in history.releases]
            index = {"format": FORMAT, **vars(history), "releases": versions}
            index["withdrawn"] = [history.withdrawn.start, history.withdrawn.stop]
            write_atomically(self._index, json.dumps(index, indent=1).encode())
            earlier, self._written = self._written, history.releases
            for outdated in (old.version for old in earlier if old.version < versions[0]):
                for file in self._files(outdated):
                    file.unlink(missing_ok=True)

    def write_snapshot(self, snapshot: Snapshot) -> None:
        if not any(snapshot is written for written in self._written):
            policy, learner = self._files(snapshot.version)
            self._policy_file(snapshot.weights).write(policy)
            tree = {"weights": snapshot.weights.describe(), "learner": snapshot.learner}
            write_tree(learner, _KIND, {"blueprint": self._spec.describe(), **tree})

    def latest_version(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int(self._latest_version.read_bytes())
        return 0

    def note_version(self, version: int) -> None:
        """Overwrite `latest-version` in place: an atomic write is too slow for every update."""
        with writing(self._latest_version):
            descriptor = os.open(self._latest_version, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(b"%20d" % version)

    @property
    def _remedy(self) -> str:
        return (
            f"Put a whole copy of {self._path} back. Or serve a new folder, with init_from set to "
            "the policy file that should play, such as one of its version-N.safetensors."
        )

    def _files(self, version: int) -> tuple[Path, Path]:
        policy = release_file(self._path, version)
        return policy, policy.with_suffix(".learner.safetensors")

    def _read_snapshot(self, version: int) -> Snapshot:
        tree = read_tree(self._files(version)[1], _KIND)
        if not self._spec.matches(tree["blueprint"]):
            raise OptionError(
                f"The spaces or the model differ from those of the releases in {self._path}. "
                "Serve the same ones, or choose another folder with `out`."
            )
        return Snapshot(Weights.rebuild(tree["weights"]), tree["learner"])
