"""What an engine offers a learner, and the two kinds of loss that a learner gives it.

An Engine trains its Networks in two ways: by epochs over a LoadedBatch under a Loss, or by steps
drawn from a ReplayBuffer under a ReplayLoss. Either way one call takes many gradient steps, because
a call from Python costs as much as a small step.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.replay_buffer import Draws, ReplayBuffer
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import GRAD_NORM, Floats, Indices, Metrics, Rates
from paceline.engines.distributions import Distribution
from paceline.engines.kernels.network import FusedLosses
from paceline.engines.kernels.replay import Replayed
from paceline.engines.kernels.scheduler import Block
from paceline.engines.networks import Networks
from paceline.runtime.jit import compiled_method

if TYPE_CHECKING:
    from torch import Tensor

Columns = Mapping[str, NDArray[Any]]  # `masks`, `actions` and the targets, with a row for each step


class Loss(Protocol):
    """What to minimise on the minibatches of a LoadedBatch, in a form for each engine."""

    @property
    def networks(self) -> Collection[str]:
        """The networks that the loss trains."""

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the metrics whose means the engine reports."""

    def constants(self) -> tuple[float, ...] | None:
        """Return every Python value that `torch` reads, since a CUDA graph records them as
        constants. Return None if the loss is a user's code, which may read anything."""

    def fused(self, columns: Columns, distribution: Distribution) -> FusedLosses:
        """Return the actor's and critic's fused losses. Only those named in `networks` are run."""

    def torch(self, forward: Mapping[str, "Tensor"]) -> "Tensor":
        """Return the loss of a minibatch. `forward` holds the minibatch's `log_probs`, `entropy`,
        `outputs`, `values`, `features`, `actions` and targets."""

    def torch_metric(self, name: str, forward: Mapping[str, "Tensor"]) -> "Tensor":
        """Return one of `metrics`, either for each step or as a mean."""


class Transitions(NamedTuple):
    """One replayed minibatch, as PyTorch tensors of shape [step, ...]."""

    draws: slice  # the place of the minibatch among all the Draws of the call
    inputs: tuple["Tensor", "Tensor", "Tensor"]  # standardised features, pixels and masks
    masks: "Tensor"
    actions: "Tensor"
    returns: "Tensor"
    discounts: "Tensor"
    next_inputs: tuple["Tensor", "Tensor", "Tensor"]
    next_masks: "Tensor"


class ReplayLoss(Protocol):
    """What to minimise on replayed steps: a NamedTuple with a method for each engine."""

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the metrics whose means the engine reports."""

    @compiled_method
    def differentiate_draws(self, nets: Any, replayed: Replayed, block: Block) -> None:
        """For the fused engine: add the block's metrics to its `totals`, and the loss's gradient to
        its `gradient`. Its units are the indices of at most BLOCK_ROWS consecutive draws.
        `nets` are ReplayedActors, and for an MLP they are Nets, which have the critics too."""

    def torch(
        self, model: Any, target: Any, batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        """Return the loss of a minibatch, and each of `metrics` for each step or as a mean.
        `model` and `target` are the torch engine's Models."""


class Limit(NamedTuple):
    """Stops the actor's training after an epoch in which the mean of a metric is above `most`."""

    metric: str
    most: float


class Epochs(NamedTuple):
    """What came of several epochs."""

    grad_norm: float  # the mean of GRAD_NORM
    # For the networks that a Limit has stopped, how many epochs each took. These are the actor,
    # and the critic too if the engine does not train the two apart.
    stopped: Mapping[str, int]


class LoadedBatch(Protocol):
    """A standardised batch inside an engine. It is valid until the engine loads the next one.

    The batch is shuffled in units, which are single steps, or sequences for a recurrent model.
    Arguments named `units` are indices of such units.
    """

    lengths: Indices  # the number of steps in each unit

    def set_targets(self, **targets: Floats) -> None:
        """Add columns for the loss to read, each with a row for every step."""

    def predict(self, loss: Loss) -> dict[str, Floats]:
        """Run the loss's networks. Return the ACTOR's log-probability of each action, and the
        CRITIC's value of each step followed by its value of each final observation.

        The loss is not computed. It lets the fused engine use the kernel that trains with it.
        """

    def measure(self, loss: Loss, units: Indices) -> Metrics:
        """Return the means of the loss's metrics, without training."""

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        """Take an Adam step on each part of `split(units, minibatches)`. Returns the means of the
        loss's metrics, and GRAD_NORM: the actor's if it is in `rates`, or else the critic's."""

    def epochs(
        self, loss: Loss, orders: Indices, minibatches: int, rates: Rates, limit: Limit | None
    ) -> Epochs:
        """Take an epoch for each row of `orders`, which lists the units, until the `limit`."""
        if limit is None:
            metrics = self.epoch(loss, orders.ravel(), len(orders) * minibatches, rates)
            return Epochs(metrics[GRAD_NORM], {})
        norms = []
        for order in orders:
            metrics = self.epoch(loss, order, minibatches, rates)
            norms.append(metrics[GRAD_NORM])
            if metrics[limit.metric] > limit.most:
                return Epochs(sum(norms) / len(norms), dict.fromkeys(rates, len(norms)))
        return Epochs(sum(norms) / len(norms), {})

    def gradient(self, loss: Loss, units: Indices) -> "tuple[Floats | Tensor, Floats | Tensor]":
        """Return the flat gradient of the mean loss and the means of the loss's metrics, as
        arrays on the engine's device. A group of learners averages these."""


class Engine(ABC):
    """Computes the gradients of a loss, and applies them to its `networks`."""

    networks: Networks

    @abstractmethod
    def load(self, batch: SampleBatch) -> LoadedBatch:
        """Standardise a batch, and make it ready for epochs."""

    @abstractmethod
    def replay(
        self, loss: ReplayLoss, buffer: ReplayBuffer, draws: Draws, steps: int, rates: Rates
    ) -> Metrics:
        """Split `draws` into `steps` equal minibatches, and take an Adam step on each.

        After each step, the target networks move `networks.tau` of the way to the networks that
        were stepped. Returns the same metrics as `LoadedBatch.epoch`.
        """

    @abstractmethod
    def close(self) -> None: ...

    def update_normalizer(self, batch: SampleBatch) -> None:
        normalizer = self.networks.normalizer
        normalizer.merge(normalizer.measure(batch))


def split(units: Indices, count: int) -> Sequence[Indices]:
    """Near-equal minibatches: a tiny last one would take a full-sized step on noise."""
    return [units[i * len(units) // count : (i + 1) * len(units) // count] for i in range(count)]


def unit_bounds(batch: SampleBatch, sequence_len: int) -> tuple[Indices, int]:
    """Return the bounds of the units in `batch.inputs()`, and how many of the units are trained on.

    The remaining units come last. Each is a final observation, used only for bootstrapping.
    """
    starts = batch.sequence_starts(sequence_len)
    finals = len(batch) + np.arange(np.count_nonzero(batch.bootstrapped) + 1)
    return np.concatenate([starts, finals]), len(starts)
