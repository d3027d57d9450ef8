"""One policy's update, shared among several learners."""

from dataclasses import fields, replace

import numpy as np

from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines.base import Batch, Engine
from paceline.learning.algorithms import BUILT_IN, Algorithm
from paceline.learning.learner import Learner
from paceline.learning.moments import moments_of
from paceline.learning.parallel.engine import AveragingEngine
from paceline.learning.parallel.peers import Peers
from paceline.rollout import Steps
from paceline.spaces import Inputs


class ShardLearner(Learner):
    """Observations stay with the learner that received them. Rewards, endings and values are a
    few bytes a step, so all learners see all of those.

    Each then makes the update that a single learner would, which is how they agree on the
    advantages' statistics, the scale of returns and the KL stop, under any algorithm.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        algorithm: Algorithm,
        options: Options,
        engine: Engine,
        seed: int,
        peers: Peers,
    ) -> None:
        sequence_len = options.sequence_len if blueprint.memory_size else None
        averaging = AveragingEngine(engine, peers, sequence_len)
        super().__init__(blueprint, algorithm, options, averaging, seed)
        self._peers = peers

    def update(self, steps: Steps, progress: float) -> dict[str, float]:
        """`steps` is this learner's shard, which may be empty. The figures are of all shards."""
        self._shard = steps
        return super().update(_join(self._peers.gather(self._outline(steps))), progress)

    def _outline(self, shard: Steps) -> Steps:
        """The shard without what only the networks read."""
        inputs = Inputs._make(part[: len(shard), :0] for part in shard.inputs)
        outline = replace(shard, inputs=inputs, masks=shard.masks[:, :0])
        if type(self._algorithm) in BUILT_IN.values():
            return replace(outline, actions=shard.actions[:, :0])
        # A user's own `advantages` or `metrics` may read features and actions.
        features = shard.inputs.features[: len(shard)]
        return replace(outline, inputs=inputs._replace(features=features))

    def _batch(self, steps: Steps) -> Batch:
        return super()._batch(self._shard)

    def _update_scaling(self, steps: Steps) -> None:
        count, inputs = len(self._shard), self._shard.inputs
        rows = {"features": inputs.features, "states": inputs.states} if count else {}
        own = {name: moments_of(array[:count]) for name, array in rows.items()}
        for shard in self._peers.gather(own):
            for name, moments in shard.items():
                self._moments[name].merge(*moments)


def _join(shards: list[Steps]) -> Steps:
    inputs = zip(*(shard.inputs for shard in shards), strict=True)
    arrays = ([getattr(shard, field.name) for shard in shards] for field in fields(Steps)[1:])
    return Steps(Inputs._make(map(np.concatenate, inputs)), *map(np.concatenate, arrays))
