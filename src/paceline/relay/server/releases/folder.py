"""One policy's releases, on disk."""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
from paceline.runs.policies import RELEASE_HISTORY, release_file

_KIND, _EVIDENCE_KIND = "release", "evidence"
_KEPT_EVENTS = 1000


class Snapshot(NamedTuple):
    """One version's weights, and the learner's state for going on from that version."""

    weights: Weights
    learner: dict[str, Any]
    # The lowest and highest of each feature, in the decisions by id that it has learned from.
    ranges: NDArray[np.float32] | None = None

    @property
    def version(self) -> int:
        return self.weights.version

    def describe(self) -> dict[str, Any]:
        return {"weights": self.weights.describe(), "learner": self.learner, "ranges": self.ranges}

    @classmethod
    def rebuild(cls, tree: dict[str, Any]) -> "Snapshot":
        return cls(Weights.rebuild(tree["weights"]), tree["learner"], tree.get("ranges"))


@dataclass(frozen=True)
class History:
    """The record of a policy's releases that survives a restart."""

    # Oldest first: the ones that a rollback can reach, then the current. A rule comes before all
    # of them, so this is empty while the rule is the release.
    releases: list[Snapshot]
    # The learner's version when its weights last equalled the released ones. After a rollback or
    # a crash, a learner whose version is lower starts again from the released weights.
    learner_version: int
    from_scratch: bool  # whether the first release had random weights
    candidates: int = 0  # how many candidates have been tested against the current release
    events: list[tuple[str, str]] = field(default_factory=list)  # (time, text) of each decision
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # the run's id, sent to agents
    withdrawn: range = range(0)  # the versions that the latest rollback took back
    has_rule: bool = False
    first: Snapshot | None = (
        None  # without a rule, the release that guardrails are measured against
    )
    paused: bool = False
    held: bool = False  # after a rollback by hand, nothing is promoted by itself
    counts: dict[str, int] = field(default_factory=dict)  # of the events, by kind

    @property
    def released(self) -> Snapshot | None:
        """None while the rule is the release."""
        return self.releases[-1] if self.releases else None

    @property
    def released_version(self) -> int:
        return self.releases[-1].version if self.releases else RULE_VERSION

    @property
    def reference_version(self) -> int | None:
        return RULE_VERSION if self.has_rule else self.first.version if self.first else None

    def with_event(self, text: str, kind: str = "") -> "History":
        event = (datetime.now().astimezone().isoformat(timespec="seconds"), text)
        counts = self.counts | ({kind: self.counts.get(kind, 0) + 1} if kind else {})
        return replace(self, events=[*self.events, event][-_KEPT_EVENTS:], counts=counts)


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
                self.write_snapshot(snapshot)
            write_atomically(self._index, json.dumps(index, indent=1).encode())
            earlier, self._written = self._written, listed
            # Releases that were withdrawn are newer than those that are left, and stay for good.
            outdated = {old.version for old in earlier if old.version < min(versions, default=0)}
            for version in outdated - {index["first"]}:
                for file in self._files(version):
                    file.unlink(missing_ok=True)

    def write_snapshot(self, snapshot: Snapshot) -> None:
        if not any(snapshot is written for written in self._written):
            policy, learner = self._files(snapshot.version)
            self._policy_file(snapshot.weights).write(policy)
            write_tree(learner, _KIND, {"blueprint": self.spec.describe(), **snapshot.describe()})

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
