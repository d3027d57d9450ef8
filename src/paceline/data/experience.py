"""What a collector hands to the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch


class EpisodeInfo(NamedTuple):
    """The environment's own metrics of one agent's episode."""

    row: int
    last: dict[str, float]  # the numbers in its last info
    sums: dict[str, float]  # of the `info_sums` keys, over all its steps


@dataclass(frozen=True)
class ActorState:
    """Where some environments stand between rollouts: enough to carry on exactly."""

    arrays: dict[str, NDArray[Any]]  # each is [environment, ...]
    episodes: list[dict[str, Any] | None]  # how to replay each open one, if there is a way

    def select(self, share: slice) -> "ActorState":
        return ActorState(
            {k: array[share] for k, array in self.arrays.items()}, self.episodes[share]
        )

    @classmethod
    def join(cls, shares: Sequence["ActorState"]) -> "ActorState":
        return cls(
            {name: np.concatenate([s.arrays[name] for s in shares]) for name in shares[0].arrays},
            [episode for share in shares for episode in share.episodes],
        )


@dataclass(frozen=True)
class Experience:
    """The batches of one update, and an account of collecting them."""

    batches: dict[str, SampleBatch]  # by policy
    steps: int  # of environments, however many agents acted in them
    masked: frozenset[str] = frozenset()  # the policies that have been given action masks
    state: ActorState | None = None
    env_seconds: float = 0.0  # of one actor, on average
    acting_seconds: float = 0.0
    dropped: int = 0  # steps that were lost since the last update
    notices: list[str] = field(default_factory=list)  # for the user
    infos: dict[str, list[EpisodeInfo]] = field(default_factory=dict)  # by policy
    # Of games against a snapshot: its version, and 1 if the policy won, a half for a draw, or 0.
    games: list[tuple[int, float]] = field(default_factory=list)
    # Of a server: columns of its own, and the batches without what newer steps have overtaken.
    metrics: dict[str, float] = field(default_factory=dict)
    current: dict[str, SampleBatch] | None = None

    @classmethod
    def join(cls, shares: Sequence["Experience"]) -> "Experience":
        states = [share.state for share in shares if share.state]
        return cls(
            {n: SampleBatch.join([s.batches[n] for s in shares]) for n in shares[0].batches},
            sum(share.steps for share in shares),
            frozenset().union(*(share.masked for share in shares)),
            ActorState.join(states) if states else None,
            sum(share.env_seconds for share in shares) / len(shares),
            sum(share.acting_seconds for share in shares) / len(shares),
            sum(share.dropped for share in shares),
            list(dict.fromkeys(notice for share in shares for notice in share.notices)),
            {n: [info for share in shares for info in share.infos[n]] for n in shares[0].infos},
            [game for share in shares for game in share.games],
        )
