"""The fused engine, and how it learns from replayed steps."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import Draws, ReplayBuffer
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import Indices, Metrics, Rates
from paceline.engines.fused.batch import FusedBatch
from paceline.engines.fused.candidates import CandidatesBatch, replayed_candidates
from paceline.engines.fused.lstm import LstmBatch
from paceline.engines.fused.mlp import MlpBatch
from paceline.engines.fused.scheduler import FusedNetworks, Job, Scheduler, Work
from paceline.engines.interface import Engine, ReplayLoss
from paceline.engines.kernels.adam import Adam
from paceline.engines.kernels.replay import Nets, Replayed, ReplayedActors
from paceline.engines.kernels.scheduler import STEP, Block
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.options import EngineOptions

# A replayed minibatch is cut into only a few blocks, as each needs a gradient cleared and summed. A
# block has a multiple of _STRIP rows, which fills whole vectors on every processor.
_STRIP, _USUAL_BLOCK_ROWS, _MOST_BLOCKS = 32, 96, 8
# Each thread must get this many rows times parameters per gradient step to repay synchronising.
_WORTH_A_THREAD = 200_000


class FusedEngine(Engine):
    """An Engine whose results do not depend on its number of threads."""

    networks: FusedNetworks

    def __init__(self, spec: ModelSpec, options: EngineOptions, seed: int) -> None:
        self.networks = networks = FusedNetworks(spec, options, seed)
        self._scheduler = Scheduler(networks, options.threads)
        batch_type: type[FusedBatch] = LstmBatch if spec.rnn_size else MlpBatch
        if spec.scores_rows:
            batch_type = CandidatesBatch
        self._batch = batch_type(spec, self._scheduler, options.sequence_len)
        self._nets_of = cache(lambda thread: _replayed_nets(spec, networks.adam))

    def load(self, batch: SampleBatch) -> FusedBatch:
        self._batch.refill(batch)
        return self._batch

    def replay(
        self, loss: ReplayLoss, buffer: ReplayBuffer, draws: Draws, steps: int, rates: Rates
    ) -> Metrics:
        count, spans = len(draws.slots), self.networks.spans
        size = count // steps
        starts = _block_starts(size)
        bounds = np.append(np.arange(0, count, size)[:, None] + starts, count)
        # The critics' blocks take longer, so they begin first.
        moving = [name for name in (CRITIC, ACTOR) if name in rates]
        effort = size * sum(spans[name].stop - spans[name].start for name in moving)
        threads = self._scheduler.count_threads(effort // _WORTH_A_THREAD)
        threads = min(threads, len(starts) * len(moving))

        scaling = self.networks.normalizer.moments["features"].scaling()
        replayed = Replayed.of(buffer, scaling, draws)
        models = [ReplayModel(loss, self._nets_of(thread), replayed) for thread in range(threads)]
        job = Job(models, moving, bounds, partials=len(starts) - 1)
        work = Work(STEP, np.arange(count), np.ones(count, np.int64), steps, rates)
        return self._scheduler.run([job], work, loss.metrics, threads)[0]

    def close(self) -> None:
        self._scheduler.team.close()


class ReplayModel(NamedTuple):
    """A Model that passes its blocks on to a `loss` in pieces of at most BLOCK_ROWS draws."""

    loss: ReplayLoss
    nets: ReplayedActors
    replayed: Replayed

    def differentiate_block(self, block: Block) -> None:
        network, draws, share, needs_gradient, gradient, totals = block
        for first in range(0, len(draws), BLOCK_ROWS):
            rows = draws[first : first + BLOCK_ROWS]
            piece = Block(network, rows, share, needs_gradient, gradient, totals)
            self.loss.differentiate_draws(self.nets, self.replayed, piece)


def _replayed_nets(spec: ModelSpec, adam: Adam) -> ReplayedActors:
    return replayed_candidates(spec, adam) if spec.scores_rows else Nets.over(adam, spec.layers)


def _block_starts(rows: int) -> Indices:
    """Return the first rows of near-equal blocks. More than _STRIP rows make at least two."""
    strips = math.ceil(rows / _STRIP)
    count = min(strips, _MOST_BLOCKS, max(2, math.ceil(rows / _USUAL_BLOCK_ROWS)))
    return (np.arange(count) * strips + count - 1) // count * _STRIP
