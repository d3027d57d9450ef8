"""An engine whose batch is spread over several learners."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.engines.base import (
    Batch,
    Engine,
    EpochFigures,
    Figures,
    Floats,
    Indices,
    Parts,
    Rates,
    Targets,
    split,
)
from paceline.engines.torch.data import sequence_starts
from paceline.learning.parallel.peers import Peers


class AveragingEngine:
    """Each learner loads its own shard. From then on, every argument and result is that of one
    engine with all the shards joined in order of rank.

    So the learners draw the same minibatches, and each works on the units that it holds.
    """

    def __init__(self, engine: Engine, peers: Peers, sequence_len: int | None) -> None:
        self._engine, self._peers, self._sequence_len = engine, peers, sequence_len
        trained = len(engine.state()["first_moments"])
        # A gradient, a KL and their number of steps: one exchange carries all three.
        self._sums = torch.zeros(trained + 2, device=peers.device)

    def load(self, batch: Batch) -> int:
        steps = len(batch.actions)
        units = self._engine.load(batch) if steps else 0
        firsts = sequence_starts(batch.ends, self._sequence_len or 1) if steps else np.arange(0)
        self._unit_steps = np.diff(firsts, append=steps)
        sizes = np.array(self._peers.gather((steps, units)))
        first_step, self._first_unit = sizes[: self._peers.rank].sum(axis=0)
        self._steps = range(first_step, first_step + steps)
        return int(sizes[:, 1].sum())

    def predict(self, parts: Parts) -> tuple[Floats | None, Floats | None]:
        steps = len(self._steps)
        log_probs, values = self._engine.predict(parts) if steps else (None, None)
        # Values to bootstrap from come after those of all the steps.
        own = [log_probs, *((None, None) if values is None else np.split(values, [steps]))]
        all_log_probs, all_values, finals = zip(*self._peers.gather(own), strict=True)
        return _joined(all_log_probs), _joined(all_values + finals)

    def aim(self, targets: Targets) -> None:
        if own := self._steps:
            self._engine.aim(Targets._make(array[own.start : own.stop] for array in targets))

    def measure(self, units: Indices, parts: Parts) -> Figures:
        own, steps = self._own(units)
        shards = self._peers.gather((steps, self._engine.measure(own, parts) if steps else None))
        counts, figures = zip(*(shard for shard in shards if shard[0]), strict=True)
        return Figures._make(np.average(figures, axis=0, weights=counts).tolist())

    def gradient(self, units: Indices, parts: Parts) -> tuple[Any, Any]:
        means = self._average(units, parts)
        return means[:-2] if means.is_cuda else means[:-2].numpy(), means[-2]

    def apply(self, gradient: Any, parts: Parts, rates: Rates) -> float:
        return self._engine.apply(gradient, parts, rates)

    def epoch(self, units: Indices, minibatches: int, parts: Parts, rates: Rates) -> EpochFigures:
        kls, steps, norms = [], [], []
        for minibatch in split(units, minibatches):
            gradient, kl = self.gradient(minibatch, parts)
            norms.append(self.apply(gradient, parts, rates))
            kls.append(float(kl))
            steps.append(float(self._sums[-1]))
        return EpochFigures(float(np.average(kls, weights=steps)), math.fsum(norms) / minibatches)

    def parameters(self) -> Floats:
        return self._engine.parameters()

    def state(self) -> dict[str, NDArray[Any]]:
        return self._engine.state()

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._engine.restore(state)

    def close(self) -> None:
        self._engine.close()

    def _own(self, units: Indices) -> tuple[Indices, int]:
        """Those of `units` that are in this shard, by their numbers here, and their steps."""
        own = units - self._first_unit
        own = own[(own >= 0) & (own < len(self._unit_steps))]
        return own, int(self._unit_steps[own].sum())

    def _average(self, units: Indices, parts: Parts) -> torch.Tensor:
        """The means of `_sums`, with each learner weighted by its number of steps."""
        own, steps = self._own(units)
        sums = self._sums
        if steps:
            gradient, kl = self._engine.gradient(own, parts)
            sums[:-2], sums[-2], sums[-1] = torch.as_tensor(gradient), kl, 1
            sums *= steps
        else:
            sums.zero_()
        self._peers.add_up(sums)
        return sums / sums[-1]


def _joined(shards: tuple[Floats | None, ...]) -> Floats | None:
    present = [shard for shard in shards if shard is not None]
    return np.concatenate(present) if present else None
