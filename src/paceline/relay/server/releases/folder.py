"""One policy's releases, on disk."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.acting.policy_file import PolicyFile
from paceline.data.decisions import RULE_VERSION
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
from paceline.relay.server.releases.history import History, Snapshot
from paceline.runs.policies import RELEASE_HISTORY, release_file
from paceline.runtime.files import delete_file

_KIND, _EVIDENCE_KIND = "release", "evidence"


class ReleaseFolder:
    """A folder with history.json, and a policy file and a learner file for each release.

    The file `latest-version` holds the highest version number that any agent can have heard of,
    and `evidence.safetensors` what the outcomes so far have shown.
    """

    def __init__(
        self, path: Path, spec: ModelSpec, policy_file: Callable[[Weights], PolicyFile]
    ) -> None:
        self._path, self._index = path, path / RELEASE_HISTORY
        self._latest_version, self._evidence = (
            path / "latest-version",
            path / "evidence.safetensors",
        )
        self.spec, self._policy_file = spec, policy_file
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
                versions = [int(version) for version in index["releases"]]
                if not versions:
                    raise ValueError("it names no release")
                releases = [self.read_snapshot(v) for v in versions if v != RULE_VERSION]
                first = None if index.get("first") is None else self.read_snapshot(index["first"])
                self._written = [*releases, *filter(None, [first])]
                return History(
                    releases,
                    int(index["learner_version"]),
                    bool(index["from_scratch"]),
                    int(index["candidates"]),
                    [(str(time), str(text)) for time, text in index["events"]],
                    str(index["run"]),
                    range(*index.get("withdrawn", (0, 0))),
                    RULE_VERSION in versions,
                    first,
                    bool(index.get("paused")),
                    bool(index.get("held")),
                    {
                        str(kind): int(count)
                        for kind, count in dict(index.get("counts", {})).items()
                    },
                )
        except FileError as error:
            raise FileError(f"{error} {self._remedy}") from None

    def write(self, history: History) -> None:
        """Write new releases, then the history that lists them, then delete outdated releases."""
        listed = [*history.releases, *filter(None, [history.first])]
        versions = [snapshot.version for snapshot in history.releases]
        index = {"format": FORMAT, **vars(history)}
        index["releases"] = [RULE_VERSION, *versions] if index.pop("has_rule") else versions
        index["withdrawn"] = [history.withdrawn.start, history.withdrawn.stop]
        index["first"] = history.first and history.first.version
        with writing(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            for snapshot in listed:
                self._write_snapshot(snapshot)
            write_atomically(self._index, json.dumps(index, indent=1).encode())
            earlier, self._written = self._written, listed
            for version in {old.version for old in earlier} - {*versions, index["first"]}:
                for file in self._files(version):
                    delete_file(file)

    def keep_for_good(self, withdrawn: Snapshot) -> None:
        """Store a release that is about to leave the history, so that `write` never deletes it."""
        self._write_snapshot(withdrawn)
        self._written = [other for other in self._written if other.version != withdrawn.version]

    def read_snapshot(self, version: int) -> Snapshot:
        tree = read_tree(self._files(version)[1], _KIND)
        if not self.spec.matches(tree["blueprint"]):
            raise OptionError(
                f"The spaces or the model differ from those of the releases in {self._path}. "
                "Serve the same ones, or choose another folder with `out`."
            )
        return Snapshot.rebuild(tree)

    def stored_versions(self) -> set[int]:
        """The versions that `read_snapshot` can read."""
        files = self._path.glob("version-*.learner.safetensors")
        numbers = (file.name.removeprefix("version-").partition(".")[0] for file in files)
        return {int(number) for number in numbers if number.isdecimal()}

    def write_evidence(self, tree: dict[str, Any]) -> None:
        write_tree(self._evidence, _EVIDENCE_KIND, {"blueprint": self.spec.describe(), **tree})

    def read_evidence(self) -> dict[str, Any] | None:
        tree = read_tree(self._evidence, _EVIDENCE_KIND) if self._evidence.exists() else None
        return tree if tree and self.spec.matches(tree["blueprint"]) else None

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

    def _write_snapshot(self, snapshot: Snapshot) -> None:
        if not any(snapshot is written for written in self._written):
            policy, learner = self._files(snapshot.version)
            self._policy_file(snapshot.weights).write(policy)
            write_tree(learner, _KIND, {"blueprint": self.spec.describe(), **snapshot.describe()})
