"""An engine whose batch is spread over several learners."""

import math
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from paceline.data.sample_batch import SampleBatch
from paceline.distributed.peers import Peers
from paceline.engines.base import GRAD_NORM, Floats, Indices, Metrics, Rates
from paceline.engines.interface import Engine, LoadedBatch, Loss, split
from paceline.engines.networks import Networks


class ShardedEngine(Engine):
    """An Engine that holds one learner's `shard` of a batch, but answers as if it held all shards,
    joined in order of rank.

    Every learner runs the same update on the whole batch without its observations. So all learners
    draw the same minibatches, and each computes the part in its shard. Under any algorithm they
    agree on the advantages' statistics, on the scale of returns, and on when to stop.
    """

    shard: SampleBatch  # has the observations, which never leave this learner; may be empty

    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine, self._peers, self.networks = engine, peers, engine.networks

    def load(self, batch: SampleBatch) -> "ShardedBatch":
        local = self._engine.load(self.shard) if len(self.shard) else None
        return ShardedBatch(local, self.networks, self._peers)

    def replay(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("Several learners do not share a replay buffer.")

    def update_normalizer(self, batch: SampleBatch) -> None:
        for moments in self._peers.gather(self.networks.normalizer.measure(self.shard)):
            self.networks.normalizer.merge(moments)

    def close(self) -> None:
        self._engine.close()


class ShardedBatch(LoadedBatch):
    """The LoadedBatch of all shards. `local` is this learner's shard, or None if that is empty."""

    def __init__(self, local: LoadedBatch | None, networks: Networks, peers: Peers) -> None:
        self._local, self._networks, self._peers = local, networks, peers
        self._gradient_size = len(networks.read("first_moments"))
        lengths = peers.gather(local.lengths if local else np.zeros(0, np.int64))
        self.lengths: Indices = np.concatenate(lengths)
        # This shard's range in the whole batch, in steps and in units (sequences, if recurrent).
        first_unit = sum(map(len, lengths[: peers.rank]))
        self._units = slice(first_unit, first_unit + len(lengths[peers.rank]))
        self._steps = slice(self.lengths[:first_unit].sum(), self.lengths[: self._units.stop].sum())

    def set_targets(self, **targets: Floats) -> None:
        if self._local:
            self._local.set_targets(**{name: array[self._steps] for name, array in targets.items()})

    def predict(self, loss: Loss) -> dict[str, Floats]:
        predicted = self._local.predict(loss) if self._local else {}
        # The predictions for all shards' steps must come before those for final observations.
        steps = self._steps.stop - self._steps.start
        halves = {name: np.split(array, [steps]) for name, array in predicted.items()}
        shards = [shard for shard in self._peers.gather(halves) if shard]
        return {
            name: np.concatenate([shard[name][half] for half in (0, 1) for shard in shards])
            for name in loss.networks
        }

    def measure(self, loss: Loss, units: Indices) -> Metrics:
        local_units, steps = self._held(units)
        local_means = self._local.measure(loss, local_units) if self._local and steps else {}
        shards = self._peers.gather((steps, list(local_means.values())))
        counts, means = zip(*(shard for shard in shards if shard[0]), strict=True)
        return dict(zip(loss.metrics, np.average(means, 0, counts).tolist(), strict=True))

    def gradient(self, loss: Loss, units: Indices) -> tuple[Floats | Tensor, Tensor]:
        """Average all learners' gradients and metrics, weighted by their steps, in one exchange."""
        (local_units, steps), size = self._held(units), self._gradient_size
        sums = torch.zeros(size + len(loss.metrics) + 1, device=self._peers.device)
        if self._local and steps:
            gradient, metrics = map(torch.as_tensor, self._local.gradient(loss, local_units))
            sums[:size], sums[size:-1], sums[-1] = gradient, metrics, 1
            sums *= steps
        self._peers.add_up(sums)
        means = sums / sums[-1]
        return means[:size] if means.is_cuda else means[:size].numpy(), means[size:-1]

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        metrics, steps, norms = [], [], []
        for minibatch in split(units, minibatches):
            gradient, minibatch_metrics = self.gradient(loss, minibatch)
            norms.append(self._networks.step(gradient, rates))
            metrics.append(minibatch_metrics.tolist())
            steps.append(float(self.lengths[minibatch].sum()))
        means = dict(zip(loss.metrics, (np.dot(steps, metrics) / sum(steps)).tolist(), strict=True))
        return means | {GRAD_NORM: math.fsum(norms) / len(norms)}

    def _held(self, units: Indices) -> tuple[Indices, int]:
        """Return the local indices of the `units` in this shard, and their number of steps."""
        held = units[(units >= self._units.start) & (units < self._units.stop)]
        return held - self._units.start, int(self.lengths[held].sum())
