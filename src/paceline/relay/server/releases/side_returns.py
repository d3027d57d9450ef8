"""How each of a policy's sides has fared of late, for the operator."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from paceline.data.sample_batch import Ending, SampleBatch
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RECORDED

_EPISODES, _STEPS = 100, 10_000


@dataclass
class _RecentMean:
    """The plain mean up to `horizon` values, and an exponential one from then on."""

    horizon: int
    count: int = 0
    value: float | None = None

    def add(self, values: NDArray[Any]) -> None:
        if len(values):
            self.count = min(self.count + len(values), max(self.horizon, len(values)))
            earlier, mean = self.value or 0.0, float(values.sum(dtype=float)) / len(values)
            self.value = earlier + (mean - earlier) * len(values) / self.count


@dataclass
class _Side:
    version: int
    returns: _RecentMean = field(default_factory=lambda: _RecentMean(_EPISODES))
    rewards: _RecentMean = field(default_factory=lambda: _RecentMean(_STEPS))


class SideReturns:
    """The recent returns of each side.

    An episode counts for the version that took its last step. The caller holds a lock.
    """

    def __init__(self) -> None:
        self._sides: dict[str, _Side] = {}

    def add(self, batch: SampleBatch, served: ServedVersions) -> None:
        versions, heads = batch.steps["versions"], batch.heads
        ended, lasts = heads["endings"] != Ending.OPEN, batch.stops - 1
        for side, oldest, newest in self._follow(served):
            if (own := (versions >= oldest) & (versions <= newest)).any():
                side.rewards.add(batch.steps["rewards"][own])
                side.returns.add(heads["returns"][ended & own[lasts]])

    def describe(self, served: ServedVersions) -> list[pb.SideStatus]:
        self._follow(served)
        return [
            pb.SideStatus(
                side=name,
                version=side.version,
                mean_return=side.returns.value,
                reward_per_step=side.rewards.value,
            )
            for name, side in self._sides.items()
            if side.version != RECORDED or side.rewards.count
        ]

    def _follow(self, served: ServedVersions) -> list[tuple[_Side, int, int]]:
        """Each side, and its range of versions. One of a single version starts afresh with it."""
        released, candidate, latest = (weights.version for weights in served)
        spans = {"released": (released if served.canary.block_steps else 0, released)}
        if served.canary.trial:
            spans["candidate"] = (candidate, candidate)
        if latest != released:
            newer = max(served.learner_version, candidate * bool(served.canary.trial)) + 1
            spans["latest"] = (min(newer, latest), latest)
        spans["recorded"] = (RECORDED, RECORDED)
        earlier, self._sides = self._sides, {}
        for name, (oldest, newest) in spans.items():
            side = earlier.get(name)
            if not (side and oldest <= side.version <= newest):
                side = _Side(newest)
            self._sides[name], side.version = side, newest
        return [(self._sides[name], *span) for name, span in spans.items()]
