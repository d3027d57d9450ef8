"""The fused engine's LoadedBatch: what is common to the epochs of all its models."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from paceline.data.layers import ACTOR
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import Inputs
from paceline.data.steps import Flags
from paceline.engines.base import GRAD_NORM, NETWORKS, Floats, Indices, Metrics, Rates
from paceline.engines.distributions import Distribution, distribution_of
from paceline.engines.fused.scheduler import Job, Scheduler, Work
from paceline.engines.interface import Epochs, Limit, LoadedBatch, Loss, unit_bounds
from paceline.engines.kernels.layers import ZERO, Net
from paceline.engines.kernels.network import EitherLoss, FusedLosses
from paceline.engines.kernels.scheduler import GRADIENT, MEASURE, STEP, Block, Model, cut_blocks
from paceline.engines.kernels.vectors import Pointer

# Work is measured in steps times parameters. Each thread must get _WORTH_WAKING of it in a call to
# repay waking it, and _WORTH_SHARING in each minibatch to repay synchronising with it.
_WORTH_WAKING, _WORTH_SHARING = 3_000_000, 500_000
_PARTIALS_PER_THREAD = 4
_NO_ROWS = np.zeros(0, np.float32)


class FusedBatch(LoadedBatch, ABC):
    """A LoadedBatch that an engine refills for every update. A subclass supplies the Models."""

    block_steps: int  # the most steps in a block, unless a single unit has more
    one_job: bool  # whether the actor and the critic take their steps together, as one Job
    joint: bool  # whether they also share layers, so that each block runs both
    rows_per_step = 1.0  # how often a step goes through the networks, on average

    def __init__(self, spec: ModelSpec, scheduler: Scheduler, sequence_len: int) -> None:
        self._spec, self._scheduler, self._networks = spec, scheduler, scheduler.networks
        self._parameters = scheduler.networks.adam.parameters
        self._sequence_len = sequence_len if spec.rnn_size else 1
        self._distribution = self._distribution_over(spec.actions.branches)

    def _distribution_over(self, branches: Indices) -> Distribution:
        parameters = self._parameters[self._spec.layers.distribution]
        return distribution_of(self._spec)(branches, parameters)

    @abstractmethod
    def _take_inputs(self, inputs: Inputs, bounds: Indices) -> None:
        """Keep the standardised inputs for the Models. Unit `u` begins at row `bounds[u]`."""

    @abstractmethod
    def _model(self, networks: Sequence[str], losses: FusedLosses, thread: int) -> Model:
        """Return one thread's Model for a Job that runs these networks."""

    def refill(self, batch: SampleBatch) -> None:
        bounds, units = unit_bounds(batch, self._sequence_len)
        self._all_lengths = np.diff(bounds)  # includes the final observations
        self.lengths: Indices = self._all_lengths[:units]
        self._take_inputs(self._networks.normalizer.standardize(batch.inputs()), bounds)
        self._columns = {name: batch.column(name) for name in ("masks", "actions")}

    def set_targets(self, **targets: Floats) -> None:
        self._columns |= targets

    def predict(self, loss: Loss) -> dict[str, Floats]:
        networks, masks, actions = loss.networks, self._columns["masks"], self._columns["actions"]
        steps, rows = len(actions), int(self._all_lengths.sum())
        if ACTOR in networks:  # the actor also runs on final observations: pad with dummy rows
            masks, actions = (
                np.resize(array, (rows, array.shape[1])) for array in (masks, actions)
            )
        log_probs, values = np.empty(rows, np.float32), np.empty(rows, np.float32)
        if networks:
            predictions = LogProbs(self._distribution, masks, actions, log_probs), Values(values)
            work = Work(MEASURE, np.arange(len(self._all_lengths)), self._all_lengths)
            self._run(loss, networks, work, predictions)
        return {name: log_probs[:steps] if name == ACTOR else values for name in networks}

    def measure(self, loss: Loss, units: Indices) -> Metrics:
        return self._run_loss(loss, loss.networks, Work(MEASURE, units, self.lengths[units]))

    def gradient(self, loss: Loss, units: Indices) -> tuple[Floats, Floats]:
        metrics = self._run_loss(loss, loss.networks, Work(GRADIENT, units, self.lengths[units]))
        gradient = np.zeros_like(self._parameters)
        for span in (self._networks.spans[name] for name in loss.networks):
            gradient[span] = self._networks.adam.gradient[span]
        return gradient, np.array(list(metrics.values()), np.float32)

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        work = Work(STEP, units, self.lengths[units], minibatches, rates)
        return self._run_loss(loss, rates, work)

    def epochs(
        self, loss: Loss, orders: Indices, minibatches: int, rates: Rates, limit: Limit | None
    ) -> Epochs:
        """Take all the epochs in one call of the kernel, which checks the limit itself."""
        units, count = orders.ravel(), len(orders)
        work = Work(STEP, units, self.lengths[units], count * minibatches, rates, count, limit)
        metrics, stopped = self._run(loss, rates, work)
        return Epochs(metrics[GRAD_NORM], stopped)

    def _run_loss(self, loss: Loss, networks: Collection[str], work: Work) -> Metrics:
        metrics, _ = self._run(loss, networks, work)
        return {name: metrics[name] for name in (*loss.metrics, GRAD_NORM) if name in metrics}

    def _run(
        self,
        loss: Loss,
        networks: Collection[str],
        work: Work,
        predictions: "tuple[LogProbs, Values] | None" = None,
    ) -> tuple[Metrics, dict[str, int]]:
        """Do the work under the `loss`. With `predictions`, fill those in and compute no loss."""
        columns, predicts = self._columns, predictions is not None
        log_probs, values = predictions or (
            LogProbs(self._distribution, columns["masks"], columns["actions"], _NO_ROWS),
            Values(_NO_ROWS),
        )
        # There are no targets yet when the first predictions are made.
        losses = loss.fused(defaultdict(lambda: _NO_ROWS, columns), self._distribution)
        losses = losses._replace(
            actor=EitherLoss(log_probs, losses.actor, predicts),
            critic=EitherLoss(values, losses.critic, predicts),
        )
        running = [name for name in NETWORKS if name in networks]
        groups = [running] if self.one_job else [[name] for name in running]
        threads = self._scheduler.count_threads(self._worthwhile_threads(groups, work), len(groups))
        bounds, jobs = cut_blocks(work.lengths, work.minibatches, self.block_steps), []
        for index, group in enumerate(groups):
            job_threads = max(1, len(range(index, threads, len(groups))))
            models = [self._model(group, losses, thread) for thread in range(job_threads)]
            # Only the plain MLP adds to each element of the gradient once in a block. Adding
            # several times in place would round differently than adding the block's sum.
            in_place = job_threads == 1 and not (self.one_job or self._spec.grids)
            partials = 0 if in_place else _PARTIALS_PER_THREAD * job_threads
            jobs.append(Job(models, group, bounds, partials, self.joint))
        return self._scheduler.run(jobs, work, losses.metrics, threads)

    def _worthwhile_threads(self, groups: list[list[str]], work: Work) -> int:
        if work.goal == GRADIENT:  # data-parallel learners ask for this, each on one core
            return 1
        running = NETWORKS if self.joint else [name for group in groups for name in group]
        size = sum(len(self._parameters[self._networks.spans[name]]) for name in running)
        size = int(size * self.rows_per_step)
        steps = int(work.lengths.sum())
        minibatch = steps // work.minibatches
        blocks = (1 if self.joint else len(running)) * math.ceil(minibatch / self.block_steps)
        sharing = max(len(groups), min(blocks, minibatch * size // _WORTH_SHARING))
        passes = 3 if work.goal == STEP else 1  # a backward pass costs two forward passes
        return min(sharing, passes * steps * size // _WORTH_WAKING)


class LogProbs(NamedTuple):
    """A FusedLoss with no gradient, which stores the log-probabilities of the `actions`."""

    distribution: Distribution
    masks: Flags
    actions: Floats
    log_probs: Floats

    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        rows = block.units
        log_prob, _ = self.distribution.evaluate(net, self.masks, self.actions, rows, outputs, ZERO)
        for r in range(len(rows)):
            self.log_probs[rows[r]] = log_prob[r]


class Values(NamedTuple):
    """A FusedLoss with no gradient, which stores the critic's outputs in `values`."""

    values: Floats

    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        for r in range(len(block.units)):
            self.values[block.units[r]] = outputs[r]
