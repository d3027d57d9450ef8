"""What a collector hands to the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.rollout import Rollout


@dataclass(frozen=True)
class ActorState:
    """Where some environments stand between rollouts: enough to carry on exactly."""

    arrays: dict[str, NDArray[Any]]  # each is [environment, ...]
    episodes: list[dict[str, Any] | None]  # how to replay each open one, if there is a way

    def select(self, envs: range) -> "ActorState":
        share = slice(envs.start, envs.stop)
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
    """The data of one update."""

    rollouts: dict[str, list[Rollout]]  # by policy
    steps: int  # of environments, however many agents acted in them
    masked: frozenset[str] = frozenset()  # the policies that have been given action masks
    state: ActorState | None = None
    env_seconds: float = 0.0  # of one actor, on average
    acting_seconds: float = 0.0
    dropped: int = 0  # steps that were lost since the last update
    notices: list[str] = field(default_factory=list)  # for the user
    learning_seconds: float = 0.0  # where learner processes have already learned from it

    @classmethod
    def join(cls, shares: Sequence["Experience"]) -> "Experience":
        states = [share.state for share in shares if share.state]
        return cls(
            {name: [r for s in shares for r in s.rollouts[name]] for name in shares[0].rollouts},
            sum(share.steps for share in shares),
            frozenset().union(*(share.masked for share in shares)),
            ActorState.join(states) if states else None,
            sum(share.env_seconds for share in shares) / len(shares),
            sum(share.acting_seconds for share in shares) / len(shares),
            sum(share.dropped for share in shares),
            [notice for share in shares for notice in share.notices],
        )
