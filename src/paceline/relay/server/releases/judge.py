"""All that the outcomes so far say about one policy's release and its canary."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline.data.decisions import Settled, Side
from paceline.data.model_spec import ModelSpec
from paceline.data.steps import Flags
from paceline.relay.server.releases.drift import FeatureWatch, RewardWatch
from paceline.relay.server.releases.evidence import Tally, extend_windows, needed
from paceline.relay.server.releases.guardrails import CanaryLimit
from paceline.relay.server.releases.history import History, Snapshot, name_of
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, SIDES, Doubles, Outcomes
from paceline.relay.server.releases.trial import Trial
from paceline.relay.server.releases.usual import MOST_FEATURES, Usual

# For each window of recent traffic, the chance that a release loses to a reference no better.
_TAKEOVER_LEVEL = 0.001
_RECENT_DECISIONS = 10_000
_PLAY = np.dtype([("side", np.uint8), ("version", np.int64), ("reward", np.float32)])
_IS_CANARY = np.isin(SIDES, [Side.CANDIDATE, Side.LATEST])


class Judge:
    """Keeps the evidence, and warns of drift and breaches. `Releases` acts on it, under its lock.

    The reference is what the release and the guardrails are measured against: the user's rule or,
    in a run that has guardrails and no rule, the first release.
    """

    def __init__(
        self, spec: ModelSpec, guardrails: Mapping[str, float], warn: Callable[[str], None]
    ) -> None:
        self.guardrails, self.margins = guardrails, np.array([*guardrails.values()], float)
        rows = spec.observations.candidates  # a row's features say little of the other rows' values
        self._context = min(MOST_FEATURES, rows.context if rows else spec.observations.features)
        self._columns, self._warn = 1 + len(guardrails), warn
        self.features, self.rewards = FeatureWatch(spec), RewardWatch()
        self.recent = np.zeros(0, _PLAY)  # the latest decisions by id
        self.trial: Trial | None = None
        self.undecided = 0  # trials of this release that have ended without a finding
        self._usual, self.limit = Usual(self._columns), CanaryLimit(self.margins)
        self.change_reference()

    def change_reference(self) -> None:
        # All sides together, and the release alone, against the reference.
        self.traffic = self.release = Tally.empty(self._columns)
        self._release_windows = Tally.empty(1, self._columns)

    def change_release(self, version: int) -> None:
        """Start the evidence about a new release, with that of its trial if it has had one."""
        self.release, self.undecided = Tally.empty(self._columns), 0
        self._release_windows = Tally.empty(1, self._columns)
        self.rewards.change_release()
        if self.trial and self.trial.candidate.version == version:
            self.release = self.trial.against_reference
            if self.trial.passed[GUARDRAILS].all():
                self.limit = CanaryLimit(self.margins)

    def end_trial(self) -> None:
        if self.trial and self.trial.has_evidence:
            self._usual.forget_a_little()
        self.trial = None

    def watch(self, settled: Settled, frozen: Snapshot | None) -> Outcomes:
        """Keep decisions for the figures that are shown, and check their features against those of
        the release, if that is `frozen` and trained. Returns them as outcomes, for `add`."""
        plays = np.zeros(len(settled), _PLAY)
        plays["side"], plays["version"] = settled.choices["side"], settled.choices["version"]
        plays["reward"] = settled.steps["rewards"]
        joined = np.frombuffer(self.recent.tobytes() + plays.tobytes(), _PLAY)
        self.recent = joined[-_RECENT_DECISIONS:]
        if drifts := self.features.add(settled.steps, frozen):
            features = "; ".join(map(str, drifts))
            self._warn(f"Drift: traffic has left the range that the release knows. {features}.")
        return Outcomes.of_decisions(settled, self.guardrails, self._context)

    def add(self, outcomes: Outcomes, history: History, canary: float) -> bool:
        """Count outcomes. `canary` is its full share. Returns whether the reward just fell."""
        released, reference = history.released_version, history.reference_version
        distances, widened = self._usual.distances(outcomes), self._usual.widened

        def compare(player: Flags, control: int) -> Tally:
            sides = np.broadcast_to(player, outcomes.versions.shape)
            return Tally.of(outcomes, distances, sides, outcomes.versions == control)

        def against_both(player: Flags) -> tuple[Tally, Tally]:
            new = widened(compare(player, released))
            if reference is None:
                return new, Tally.empty(self._columns)
            return new, new if reference == released else widened(compare(player, reference))

        if trial := self.trial:
            versions, version = outcomes.versions, trial.candidate.version
            in_trial = _IS_CANARY & (versions >= trial.first_version) & (versions <= version)
            frozen = in_trial & (versions == version) & trial.frozen
            whole = against_both(in_trial)
            trial.add(whole, whole if (frozen == in_trial).all() else against_both(frozen))
        if reference is not None and reference != released:
            new = compare(outcomes.versions == released, reference)
            self.release = self.release.merged(widened(new))
            self._release_windows = extend_windows(self._release_windows, new)
        if reference is not None and self.guardrails:
            self.traffic = self.traffic.merged(widened(compare(SIDES >= 0, reference)))
            new = widened(compare(_IS_CANARY, reference))
            if (rises := self.limit.add(new, self._release_rises, canary)) is not None:
                self._warn(f"The canary {self._breach(rises)}")

        by_release = outcomes.played[Side.RELEASED if history.released else Side.RULE]
        if fall := self.rewards.add(outcomes.values[REWARD, by_release]):
            self.undecided = 0
            self._warn(
                f"Drift: the mean reward of the release, {name_of(released)}, has fallen from "
                f"{fall.before:.4g} to {fall.now:.4g}."
            )
        return bool(fall)

    @property
    def only_recorded(self) -> bool:
        """Whether there are recent decisions by id, and the user's program made them all."""
        return bool(len(self.recent) and (self.recent["side"] == Side.RECORDED.value).all())

    @property
    def patience(self) -> float:
        """A factor on how long a candidate gets. It grows, so that even a small gain shows in the
        end. After a fall it is small, since the learner is then changing fast."""
        return 0.25 if self.rewards.fall else 1 + self.undecided

    def shrink_for(self, trial: Trial, canary: float) -> str:
        """Shrink the canary after a candidate's breach. Returns a sentence about it."""
        rises = trial.metrics.difference[GUARDRAILS] * trial.breached
        self.limit.shrink(rises, self._release_rises, canary)
        return f"Withdrew version {trial.candidate.version}, as it {self._breach(rises)}"

    def case_against_release(self) -> str | None:
        """A finding, if on recent traffic the reference is clearly better than the release, or the
        release is clearly past a margin."""
        windows = self._release_windows
        if not windows.outcomes.any():
            return None
        evidence = windows.evidence_below(0)
        if self.guardrails:
            breaches = windows.evidence_above(np.append(0, self.margins))
            evidence[:, GUARDRAILS] = breaches[:, GUARDRAILS]
        window, column = np.unravel_index(evidence.argmax(), evidence.shape)
        if evidence[window, column] < needed(_TAKEOVER_LEVEL):
            return None
        own, other = windows.mean[window, column], windows.control_mean[window, column]
        what = ["reward", *self.guardrails][column]
        return f"its mean {what} has lately been {own:.4g}, against {other:.4g}"

    def state(self, history: History) -> dict[str, Any]:
        state: dict[str, Any] = {name: part.state() for name, part in self._parts().items()}
        if (trial := self.trial) and trial.has_evidence:
            state["trial"] = trial.describe()
        return state | {
            "guardrails": [*self.guardrails],
            "release": _identity(history),
            "recent": self.recent.view(np.uint8),
            "undecided": self.undecided,
            "totals": np.array([self.traffic, self.release]),
            "windows": np.array(self._release_windows),
        }

    def restore(self, state: dict[str, Any], history: History) -> None:
        """Take up a stored `state`, but not what is about other guardrails or another release."""
        self.recent = state["recent"].view(_PLAY)
        same_columns = state["guardrails"] == [*self.guardrails]
        for name, part in self._parts().items():
            if same_columns or name in ("features", "rewards"):
                part.restore(state[name])
        if same_columns:
            self.traffic = Tally._make(state["totals"][0])
        if same_columns and state["release"] == _identity(history):
            self.release, self.undecided = Tally._make(state["totals"][1]), state["undecided"]
            self._release_windows = Tally._make(state["windows"])
            if "trial" in state:
                self.trial = Trial.rebuild(state["trial"], self.margins)

    @property
    def _release_rises(self) -> Doubles:
        return self.release.difference[GUARDRAILS]

    def _breach(self, rises: Doubles) -> str:
        metrics = ", and ".join(
            f"{name} rose by {rise:.3g} where the margin is {margin:g}"
            for (name, margin), rise in zip(self.guardrails.items(), rises, strict=True)
            if rise > margin
        )
        share = 100 * self.limit.share
        return f"breaks a guardrail: {metrics}. The canary now gets {share:.2g}% of the traffic."

    def _parts(self) -> dict[str, FeatureWatch | RewardWatch | Usual | CanaryLimit]:
        return {
            "features": self.features,
            "rewards": self.rewards,
            "usual": self._usual,
            "limit": self.limit,
        }


def _identity(history: History) -> list[int | None]:
    """What stored evidence must agree with, since a crash can leave it behind the history."""
    return [history.released_version, history.reference_version, history.withdrawn.stop]
