"""One policy's releases so far, and what each kind of decision makes of them."""

import secrets
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.decisions import RULE_VERSION
from paceline.data.weights import Weights

_KEPT_RELEASES, _KEPT_EVENTS = 10, 1000


def name_of(version: int) -> str:
    return "the rule" if version == RULE_VERSION else f"version {version}"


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

    def with_release(self, snapshot: Snapshot) -> "History":
        version = snapshot.version
        earlier = [release for release in self.releases if release.version != version]
        return replace(
            self,
            releases=[*earlier, snapshot][-_KEPT_RELEASES:],
            learner_version=max(version, self.learner_version),
            withdrawn=range(0) if version in self.withdrawn else self.withdrawn,
        )

    def with_reference_released(self) -> "History":
        """The rule, or else the first release, plays again. Learning goes on, to catch up."""
        return replace(self, releases=[self.first] if self.first else [])

    def taken_back(self, releases: list[Snapshot], learner_version: int) -> "History":
        """The last of `releases` is the release, and every later version is withdrawn."""
        # Add 2, since an update under way may take the next number, and none may be used twice.
        version = max(learner_version, self.learner_version) + 2
        withdrawn = range(releases[-1].version + 1, version)
        return replace(self, releases=releases, learner_version=version, withdrawn=withdrawn)
