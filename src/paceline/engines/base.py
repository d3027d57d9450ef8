"""The interface that both engines offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.config import Options
from paceline.spaces import Inputs

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5
# Stands in for minus infinity: its probability is exactly 0, and 0 times it is not NaN.
MASKED_LOGIT = -1e30
# A ratio is capped at e to this power, as an infinite one times an advantage of 0 would be NaN.
MAX_LOG_RATIO = 20.0


class Network(Protocol):
    """The policy alone, for acting."""

    def load(self, parameters: Floats) -> None: ...

    def forward(self, features: Floats, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        """From standardised `features` and the pixels and memory of `inputs`: the outputs
        [rows, outputs], the log standard deviations [gaussians] and the next memory."""


@dataclass(frozen=True)
class Batch:
    """One update's steps. `inputs` are standardised, and go on with those to bootstrap from."""

    inputs: Inputs
    masks: NDArray[np.bool_]
    actions: Floats
    ends: NDArray[np.bool_]


class Targets(NamedTuple):
    """What an update aims at, for each step."""

    old_log_probs: Floats  # under the weights that the update starts from
    advantages: Floats
    returns: Floats


class Parts(NamedTuple):
    """Which networks a gradient step moves."""

    actor: bool
    critic: bool


class Rates(NamedTuple):
    actor: float
    critic: float


class Figures(NamedTuple):
    """Means over some steps."""

    policy_loss: float
    value_loss: float
    kl: float
    entropy: float
    clip_fraction: float


class EpochFigures(NamedTuple):
    """Means over an epoch's minibatches."""

    kl: float
    grad_norm: float  # of the policy, before clipping


class Minibatch(NamedTuple):
    """What a loss is computed from: PyTorch tensors of [step, ...]."""

    # From the model, with gradients.
    log_probs: "Tensor"  # of the actions taken
    entropy: "Tensor"
    values: "Tensor"  # in the units of `returns`; zeros where the critic is not run
    outputs: "Tensor"  # the unmasked logits, then the Gaussian means
    # From the data.
    old_log_probs: "Tensor"
    advantages: "Tensor"
    returns: "Tensor"
    features: "Tensor"
    actions: "Tensor"

    def log_ratios(self) -> "Tensor":
        """log(new probability / old probability)"""
        return (self.log_probs - self.old_log_probs).clamp(max=MAX_LOG_RATIO)


class Loss(Protocol):
    def policy_loss(self, batch: Minibatch, options: Options) -> "Tensor": ...

    def value_loss(self, batch: Minibatch, options: Options) -> "Tensor": ...

    def fused_objective(self) -> Literal["clipped", "plain"] | None:
        """The fused engine's equivalent of the two losses, if it has one."""


class Engine(Protocol):
    """The arithmetic of learning.

    A batch is shuffled in units: single steps, or sequences for a model with memory. The
    arguments named `units` index those.
    """

    def load(self, batch: Batch) -> int:
        """Take the next update's data, and say how many units it has."""

    def predict(self, parts: Parts) -> tuple[Floats | None, Floats | None]:
        """The log-probability of every step's action, and the value of every input."""

    def aim(self, targets: Targets) -> None: ...

    def measure(self, units: Indices, parts: Parts) -> Figures: ...

    def gradient(self, units: Indices, parts: Parts) -> tuple[Any, Any]:
        """The gradient of the mean loss, laid out like the parameters, and the steps' mean KL.

        Both stay on the engine's device.
        """

    def apply(self, gradient: Any, parts: Parts, rates: Rates) -> float:
        """Clip each network's gradient and take an Adam step. Returns the policy's norm."""

    def epoch(self, units: Indices, minibatches: int, parts: Parts, rates: Rates) -> EpochFigures:
        """`gradient` and `apply` on each of `split(units, minibatches)` in turn."""

    def parameters(self) -> Floats:
        """A flat copy."""

    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of `parameters`, `first_moments`, `second_moments` and `adam_steps`."""

    def restore(self, state: dict[str, NDArray[Any]]) -> None: ...

    def close(self) -> None: ...


def split(units: Indices, count: int) -> Sequence[Indices]:
    """Near-equal minibatches: a tiny last one would take a full-sized step on noise."""
    return [units[i * len(units) // count : (i + 1) * len(units) // count] for i in range(count)]
