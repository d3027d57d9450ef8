"""All that the outcomes so far say about one policy's release and its canary."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.data.decisions import Settled, Side
from paceline.data.model_spec import ModelSpec
from paceline.relay.server.releases.drift import FeatureWatch, RewardWatch
from paceline.relay.server.releases.evidence import Tally, Usual, extend_windows, needed
from paceline.relay.server.releases.folder import Snapshot
from paceline.relay.server.releases.guardrails import CanaryLimit
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, SIDES, Doubles, Outcomes
from paceline.relay.server.releases.trial import Trial

# For each window of recent traffic, the chance that a release loses to a reference no better.
_TAKEOVER_LEVEL = 0.001
_RECENT_DECISIONS = 10_000
_PLAY = np.dtype([("side", np.uint8), ("version", np.int64), ("reward", np.float32)])
_IS_CANARY = np.isin(SIDES, [Side.CANDIDATE, Side.LATEST])


class Judge:
    """Keeps the evidence. `Releases` acts on it, and holds the lock.

    The reference is what the release and the guardrails are measured against: the user's rule or,
    in a run that has guardrails and no rule, the first release.
    """

    def __init__(self, spec: ModelSpec, guardrails: Mapping[str, float]) -> None:
        self.guardrails, self.margins = list(guardrails), np.array([*guardrails.values()], float)
        self._columns = 1 + len(guardrails)
        self.features, self.rewards = FeatureWatch(spec), RewardWatch()
        self.recent = np.zeros(0, _PLAY)  # the latest decisions by id
        self.canary_plays = False  # whether it had a share of the latest outcomes
        self._usual = Usual(self._columns)
        self.traffic = Tally.empty(self._columns)  # all sides together, against the reference
        self.trial: Trial | None = None
        self.limit = CanaryLimit(self.margins)
        self.change_release(None)

    def change_release(self, winner: Trial | None) -> None:
        """Start the evidence about a new release, with that of the trial which it has won."""
        self.release = winner.against_reference if winner else Tally.empty(self._columns)
        self._release_windows = Tally.empty(1, self._columns)
        self.undecided = 0  # trials in a row that have ended without a finding
        self.rewards.change_release()
        if winner:
            self.limit = CanaryLimit(self.margins)

    def change_reference(self) -> None:
        self.traffic = self.release = Tally.empty(self._columns)
        self._release_windows = Tally.empty(1, self._columns)

    def end_trial(self) -> None:
        if self.trial and self.trial.has_evidence:
            self._usual.forget_a_little()
        self.trial = None

    def note(self, settled: Settled) -> None:
        """Keep the latest decisions, for the figures that are shown."""
        plays = np.zeros(len(settled), _PLAY)
        plays["side"], plays["version"] = settled.choices["side"], settled.choices["version"]
        plays["reward"] = settled.steps["rewards"]
        joined = np.frombuffer(self.recent.tobytes() + plays.tobytes(), _PLAY)
        self.recent = joined[-_RECENT_DECISIONS:]

    def add(
        self, outcomes: Outcomes, released: int, reference: int | None, canary: float
    ) -> Doubles | None:
        """Count outcomes, given the versions of the release and the reference, and the canary's
        full share. Returns the canary's rise in each metric, if that has made it shrink."""
        self.canary_plays = bool(outcomes.shares[:, _IS_CANARY].any())
        distances = self._usual.distances(outcomes.values)

        def compare(player: Any, control: int) -> Tally:
            sides = np.broadcast_to(player, outcomes.versions.shape)
            return Tally.of(outcomes, distances, sides, outcomes.versions == control)

        widened = self._usual.widened
        if trial := self.trial:
            candidate = outcomes.versions == trial.candidate.version
            new = widened(compare(candidate, released))
            trial.against_release = trial.against_release.merged(new)
            if reference is not None:
                new = new if reference == released else widened(compare(candidate, reference))
                trial.against_reference = trial.against_reference.merged(new)
        if reference is None:
            return None
        if reference != released:
            new = compare(outcomes.versions == released, reference)
            self.release = self.release.merged(widened(new))
            self._release_windows = extend_windows(self._release_windows, new)
        if not self.guardrails:
            return None
        self.traffic = self.traffic.merged(widened(compare(True, reference)))
        return self.limit.add(widened(compare(_IS_CANARY, reference)), self.release_rises, canary)

    @property
    def release_rises(self) -> Doubles:
        return self.release.difference[GUARDRAILS]

    def case_against_release(self) -> str | None:
        """A finding, if on recent traffic the reference is clearly better than the release, or the
        release is clearly past a margin."""
        windows = self._release_windows
        if not windows.count.any():
            return None
        evidence = windows.evidence_below(0)
        if self.guardrails:
            breaches = windows.evidence_above(np.r_[0, self.margins])
            evidence[:, GUARDRAILS] = breaches[:, GUARDRAILS]
        window, column = np.unravel_index(evidence.argmax(), evidence.shape)
        if evidence[window, column] < needed(_TAKEOVER_LEVEL):
            return None
        own, other = windows.mean[window, column], windows.control_mean[window, column]
        what = "reward" if column == REWARD else self.guardrails[column - 1]
        return f"its mean {what} has lately been {own:.4g}, against {other:.4g}"

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: part.state() for name, part in self._parts().items()}
        if (trial := self.trial) and trial.has_evidence:
            tallies = np.array([trial.against_release, trial.against_reference])
            state["trial"] = [trial.candidate.describe(), trial.number, tallies]
        return state | {
            "guardrails": self.guardrails,
            "recent": self.recent.view(np.uint8),
            "canary_plays": self.canary_plays,
            "undecided": self.undecided,
            "totals": np.array([self.traffic, self.release]),
            "windows": np.array(self._release_windows),
        }

    def restore(self, state: dict[str, Any], *, same_release: bool) -> None:
        """Take up a stored `state`, but not what is about other guardrails or another release."""
        self.recent, self.canary_plays = state["recent"].view(_PLAY), state["canary_plays"]
        same_columns = state["guardrails"] == self.guardrails
        for name, part in self._parts().items():
            if same_columns or name in ("features", "rewards"):
                part.restore(state[name])
        if same_columns:
            self.traffic = Tally._make(state["totals"][0])
        if same_columns and same_release:
            self.release, self.undecided = Tally._make(state["totals"][1]), state["undecided"]
            self._release_windows = Tally._make(state["windows"])
            if "trial" in state:
                candidate, number, tallies = state["trial"]
                snapshot = Snapshot.rebuild(candidate)
                self.trial = Trial(snapshot, number, self.margins, *map(Tally._make, tallies))

    def _parts(self) -> dict[str, FeatureWatch | RewardWatch | Usual | CanaryLimit]:
        watches = {"features": self.features, "rewards": self.rewards}
        return {**watches, "usual": self._usual, "limit": self.limit}
