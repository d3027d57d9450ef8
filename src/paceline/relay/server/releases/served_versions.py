"""The versions of one policy that agents play now, and how well each has done lately.

A side is a group of episodes that play the same thing: the released policy, the candidate on
trial, the latest version, or actions that the user's program chose itself ("recorded").
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from paceline.data.decisions import RULE_VERSION
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.relay.canary import Lineup, Shares
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_weights

_RECENT_EPISODES, _RECENT_STEPS = 100, 10_000


@dataclass(frozen=True)
class ServedVersions:
    """The weights that agents get now. A change makes a new object, so readers need no lock."""

    released: Weights  # while the rule is the release, a stand-in that never plays
    candidate: Weights
    latest: Weights
    reference: Weights | None  # the first release, where it plays the rule's share
    canary: pb.Canary  # without weights; empty if there is no rule and every update is released
    learner_version: int  # the learner's version when its weights last equalled the released ones
    frozen: tuple[int, ...]  # versions of recent releases and candidates; empty without a canary

    def __iter__(self) -> Iterator[Weights]:
        return filter(None, (self.released, self.candidate, self.latest, self.reference))

    @property
    def released_version(self) -> int:
        return RULE_VERSION if self.canary.rule_is_release else self.released.version

    def shares(self, plays_rule: bool = True) -> Shares:
        """Each side's share of the traffic at a client, by whether that can play the rule."""
        canary = self.canary
        on_trial = canary.candidate_share or (canary.share / 2 if canary.trial else 0.0)
        return Lineup(
            *((), canary.share, on_trial),
            rule_is_release=canary.rule_is_release,
            rule_share=canary.rule_share,
        ).shares(plays_rule)

    def reply_fields(self, released: int | None, held: Collection[int] | None) -> dict[str, Any]:
        """A reply's `weights` and `canary`, without the weights that the client already has.

        `released` is the released version that the client has. `held` lists every version that
        it has, or is None if the client plays only the released version.
        """
        fields: dict[str, Any] = {}
        if released != self.released.version:
            fields["weights"] = self._messages[self.released.version]
        if held is not None and self.canary.block_steps:
            wanted = self._messages.keys() - {*held, self.released.version}
            fields["canary"] = pb.Canary(weights=[self._messages[version] for version in wanted])
            fields["canary"].MergeFrom(self.canary)
        return fields

    @cached_property
    def _messages(self) -> dict[int, pb.Weights]:
        distinct = {weights.version: weights for weights in self}
        return {version: encode_weights(weights) for version, weights in distinct.items()}


class _Side:
    """The version that a side plays, and its recent returns and rewards."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.rewards: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(self, batch: SampleBatch, played: Flags) -> None:
        """Add the rewards of the `played` steps, and the returns of episodes that end on them."""
        if played.any():
            ended = batch.heads["endings"] != Ending.OPEN
            self.rewards.extend(batch.steps["rewards"][played].tolist())
            self.returns.extend(batch.heads["returns"][ended & played[batch.stops - 1]].tolist())


class SideReturns:
    """The recent returns of each side, for `paceline status` and the metrics. Not thread-safe."""

    def __init__(self) -> None:
        self._sides: dict[str, _Side] = {}
        self._recorded = _Side(Source.RECORDED.code)

    def add(self, batch: SampleBatch, served: ServedVersions) -> None:
        versions, sampled = batch.steps["versions"], batch.sampled
        self._recorded.add(batch, ~sampled)
        for name, (oldest, newest) in self._update_sides(served).items():
            self._sides[name].add(batch, sampled & (versions >= oldest) & (versions <= newest))

    def describe(self, served: ServedVersions) -> list[pb.SideStatus]:
        self._update_sides(served)
        recorded = {"recorded": self._recorded} if self._recorded.rewards else {}
        return [
            pb.SideStatus(
                side=name,
                version=side.version,
                mean_return=fmean(side.returns) if side.returns else None,
                reward_per_step=fmean(side.rewards) if side.rewards else None,
            )
            for name, side in (self._sides | recorded).items()
        ]

    def _update_sides(self, served: ServedVersions) -> dict[str, tuple[int, int]]:
        """Return the oldest and newest version that counts for each side. A side's means start
        again when its previous version falls outside that range, as after a promotion."""
        released, spans = served.released_version, {}
        candidate, latest = served.candidate.version, served.latest.version
        if released != RULE_VERSION:
            spans["released"] = (released if served.frozen else 0, released)
        newest_frozen = served.learner_version
        if served.canary.trial:
            spans["candidate"] = (candidate, candidate)
            newest_frozen = max(newest_frozen, candidate)
        if latest != released and not served.canary.HasField("candidate_share"):
            spans["latest"] = (min(newest_frozen + 1, latest), latest)
        earlier, self._sides = self._sides, {}
        for name, (oldest, newest) in spans.items():
            side = earlier.get(name)
            if not (side and oldest <= side.version <= newest):
                side = _Side(newest)
            self._sides[name], side.version = side, newest
        return spans
