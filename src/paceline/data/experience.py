"""What a collector hands to the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch


class EpisodeInfo(NamedTuple):
    """The metrics that an environment reported in `info` during one agent's episode."""

    row: int
    last: dict[str, float]  # the numbers in the episode's last info
    sums: dict[str, float]  # the episode's total of each key that the option info_sums names


@dataclass(frozen=True)
class ActorState:
    """The state of some environments between rollouts, from which an actor can resume exactly."""

    arrays: dict[str, NDArray[Any]]  # each has the shape [environment, ...]
    episodes: list[dict[str, Any] | None]  # how to replay each open episode, if that is possible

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
    """The batches of one update, with statistics and messages from collecting them."""

    batches: dict[str, SampleBatch]  # by policy
    steps: int  # environment steps, however many agents acted in each
    masked: frozenset[str] = frozenset()  # the policies that have been given action masks
    state: ActorState | None = None
    env_seconds: float = 0.0  # time spent in environments, averaged over the actors
    acting_seconds: float = 0.0
    dropped: int = 0  # steps that were lost since the last update
    notices: list[str] = field(default_factory=list)  # warnings to show to the user
    infos: dict[str, list[EpisodeInfo]] = field(default_factory=dict)  # by policy
    # Each game against a past snapshot: the snapshot's version, and the policy's score (1, 0.5, 0).
    games: list[tuple[int, float]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # a server's extra history columns
    # A server's recent on-policy steps. If set, the history takes returns from here, not `batches`.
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
