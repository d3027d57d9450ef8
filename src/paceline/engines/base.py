"""The interface that both engines offer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import Inputs
from paceline.data.weights import Weights
from paceline.engines.normalizer import Normalizer

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Metrics = dict[str, float]
Columns = Mapping[str, NDArray[Any]]  # for every step: `masks`, `actions` and the targets
Rates = Mapping[str, float]  # the networks that a step moves, and their learning rates

ACTOR, CRITIC = "actor", "critic"
GRAD_NORM = "GradNorm"  # the metric of the actor's gradient norm, before clipping
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5


class Network(Protocol):
    """The policy alone, for acting."""

    def load(self, parameters: Floats) -> None: ...

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        """From standardised inputs: the outputs, the log standard deviations, and the next
        recurrent state."""


class Loss(Protocol):
    """What an algorithm asks an engine to minimise, in a form for each engine."""

    @property
    def networks(self) -> Collection[str]:
        """Those that it trains."""

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the means to report."""

    def constants(self) -> tuple[float, ...] | None:
        """All the Python values that `torch` reads, or None where that is a user's code."""

    def fused(self, network: str, columns: Columns, distribution: Any) -> Any:
        """One network's part, as a FusedLoss. A recurrent model asks for both, and runs those that
        are among `networks`."""

    def torch(self, forward: Mapping[str, "Tensor"]) -> "Tensor":
        """The loss of a minibatch. `forward` has its `log_probs`, `entropy`, `outputs`, `values`,
        `features`, `actions` and targets."""

    def torch_metric(self, name: str, forward: Mapping[str, "Tensor"]) -> "Tensor":
        """One of `metrics`, for each step or as their mean."""


class Engine(ABC):
    """An actor and a critic, their gradients under any Loss, and their optimiser.

    A batch is shuffled in units: single steps, or sequences for a recurrent model. The arguments
    named `units` index those.
    """

    normalizer: Normalizer

    @abstractmethod
    def load(self, batch: SampleBatch) -> int:
        """Take and standardise the next steps to learn from, and say how many units they make."""

    @abstractmethod
    def set_targets(self, **targets: Floats) -> None:
        """Give the loss more columns, each with a row for every step."""

    @abstractmethod
    def predict(self, networks: Collection[str]) -> dict[str, Floats]:
        """The ACTOR's log-probability of each action, and the CRITIC's value of each input."""

    @abstractmethod
    def measure(self, loss: Loss, units: Indices) -> Metrics: ...

    @abstractmethod
    def gradient(self, loss: Loss, units: Indices) -> tuple[Any, Any]:
        """That of the mean loss, laid out like the parameters, and the metrics as an array.

        Both stay on the engine's device.
        """

    @abstractmethod
    def step(self, gradient: Any, rates: Rates) -> float:
        """Clip each network's gradient and take an Adam step. Returns GRAD_NORM."""

    @abstractmethod
    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        """`gradient` and `step` on each of `split(units, minibatches)`. Adds GRAD_NORM."""

    @abstractmethod
    def parameters(self) -> Floats:
        """A flat copy."""

    @abstractmethod
    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of `parameters`, `first_moments`, `second_moments` and `adam_steps`."""

    @abstractmethod
    def restore(self, state: dict[str, NDArray[Any]]) -> None: ...

    @abstractmethod
    def clip_log_std(self, low: float, high: float) -> None: ...

    @abstractmethod
    def set_max_grad_norm(self, limit: float | None) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def start_from(self, weights: Weights) -> None:
        """Take another run's normaliser and parameters, which may stop short of the critic's."""
        state = self.state()
        state["parameters"][: len(weights.parameters)] = weights.parameters
        self.restore(state)
        self.normalizer.moments["features"].adopt(*weights.scaling[:2])

    def restart_optimizer(self) -> None:
        """Have Adam forget the gradients so far."""
        state = self.state()
        for name in ("first_moments", "second_moments", "adam_steps"):
            state[name][:] = 0
        self.restore(state)

    def update_normalizer(self, batch: SampleBatch) -> None:
        self.normalizer.merge(self.normalizer.measure(batch))


def split(units: Indices, count: int) -> Sequence[Indices]:
    """Near-equal minibatches: a tiny last one would take a full-sized step on noise."""
    return [units[i * len(units) // count : (i + 1) * len(units) // count] for i in range(count)]
