"""An engine whose batch is spread over several learners."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.distributed.peers import Peers
from paceline.engines.base import (
    GRAD_NORM,
    Engine,
    Floats,
    Indices,
    Loss,
    Metrics,
    Rates,
    split,
)


class ShardedEngine(Engine):
    """An Engine that holds one `shard`, and answers as if it held all, joined in order of rank.

    Every learner runs the same update on the whole batch, less its inputs. So they draw the
    same minibatches, of which each works on the units that it holds, and under any algorithm they
    agree on the advantages' statistics, the scale of returns and when to stop.
    """

    shard: SampleBatch  # with its observations, which never leave this learner; may be empty

    def __init__(self, engine: Engine, peers: Peers, sequence_len: int) -> None:
        self._engine, self._peers, self._sequence_len = engine, peers, sequence_len
        self.normalizer = engine.normalizer
        self._trained = len(engine.state()["first_moments"])

    def load(self, batch: SampleBatch) -> int:
        steps = len(self.shard)
        units = self._engine.load(self.shard) if steps else 0
        firsts = self.shard.sequence_starts(self._sequence_len)
        self._unit_steps = np.diff(firsts, append=steps)
        sizes = np.array(self._peers.gather((steps, units)))
        first_step, self._first_unit = sizes[: self._peers.rank].sum(axis=0)
        self._steps = range(first_step, first_step + steps)
        return int(sizes[:, 1].sum())

    def set_targets(self, **targets: Floats) -> None:
        if own := self._steps:
            self._engine.set_targets(**{n: a[own.start : own.stop] for n, a in targets.items()})

    def predict(self, networks: Collection[str]) -> dict[str, Floats]:
        own = self._engine.predict(networks) if self._steps else {}
        # What is predicted for final observations comes after that of all the steps.
        halves = {name: np.split(array, [len(self._steps)]) for name, array in own.items()}
        shards = [shard for shard in self._peers.gather(halves) if shard]
        return {
            n: np.concatenate([s[n][half] for half in (0, 1) for s in shards]) for n in networks
        }

    def measure(self, loss: Loss, units: Indices) -> Metrics:
        own, steps = self._own(units)
        shards = self._peers.gather((steps, self._engine.measure(loss, own) if steps else {}))
        counts, metrics = zip(*((n, list(m.values())) for n, m in shards if n), strict=True)
        return dict(zip(loss.metrics, np.average(metrics, 0, counts).tolist(), strict=True))

    def gradient(self, loss: Loss, units: Indices) -> tuple[Any, Any]:
        """One exchange carries the gradient, the metrics and their number of steps."""
        (own, steps), trained = self._own(units), self._trained
        sums = torch.zeros(trained + len(loss.metrics) + 1, device=self._peers.device)
        if steps:
            sums[:trained], sums[trained:-1] = map(
                torch.as_tensor, self._engine.gradient(loss, own)
            )
            sums[-1] = 1
            sums *= steps
        self._peers.add_up(sums)
        self._latest_steps = float(sums[-1])
        means = sums / sums[-1]
        return means[:trained] if means.is_cuda else means[:trained].numpy(), means[trained:-1]

    def step(self, gradient: Any, rates: Rates) -> float:
        return self._engine.step(gradient, rates)

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        metrics, steps, norms = [], [], []
        for minibatch in split(units, minibatches):
            gradient, own = self.gradient(loss, minibatch)
            norms.append(self.step(gradient, rates))
            metrics.append(own.tolist())
            steps.append(self._latest_steps)
        means = (np.dot(steps, metrics) / sum(steps)).tolist()
        return {
            **dict(zip(loss.metrics, means, strict=True)),
            GRAD_NORM: math.fsum(norms) / len(norms),
        }

    def update_normalizer(self, batch: SampleBatch) -> None:
        for moments in self._peers.gather(self.normalizer.measure(self.shard)):
            self.normalizer.merge(moments)

    def parameters(self) -> Floats:
        return self._engine.parameters()

    def state(self) -> dict[str, NDArray[Any]]:
        return self._engine.state()

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._engine.restore(state)

    def clip_log_std(self, low: float, high: float) -> None:
        self._engine.clip_log_std(low, high)

    def set_max_grad_norm(self, limit: float | None) -> None:
        self._engine.set_max_grad_norm(limit)

    def close(self) -> None:
        self._engine.close()

    def _own(self, units: Indices) -> tuple[Indices, int]:
        """Those of `units` that are in this shard, by their numbers here, and their steps."""
        own = units - self._first_unit
        own = own[(own >= 0) & (own < len(self._unit_steps))]
        return own, int(self._unit_steps[own].sum())
