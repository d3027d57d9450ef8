"""Action distributions: how a network's outputs become actions, on every engine and in ONNX."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import (
    DEFAULT_DISTRIBUTION,
    EPSILON_GREEDY,
    INVERSE_GAP,
    JOINT_EPSILON_GREEDY,
    JOINT_INVERSE_GAP,
    SQUASHED_GAUSSIAN,
    ModelSpec,
)
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.categorical_gaussian import (
    LOG_ROOT_TWO_PI,
    CategoricalGaussian,
    backpropagate_outputs,
    clear_scores,
)
from paceline.engines.epsilon_greedy import EpsilonGreedy, JointEpsilonGreedy
from paceline.engines.inverse_gap import InverseGap, JointInverseGap
from paceline.engines.kernels.layers import ZERO, Net, pitch_for
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.noise import gaussian
from paceline.runtime.jit import compiled_method, inner

if TYPE_CHECKING:
    from torch import Tensor

RandomStates = NDArray[np.uint64]

LOWEST_LOG_STD, HIGHEST_LOG_STD = -8.0, 2.0  # SquashedGaussian clamps log_std to this range
_NEARLY_ONE = 1 - 2.0**-20  # atanh is infinite at 1, so actions are clamped to this first


class Distribution(Protocol):
    """A NamedTuple of two fields: the number of choices in each of the action's `branches`, and
    the current values of the distribution's `parameters`, laid end to end.

    A flat action holds the index of each branch's choice, then the continuous numbers.
    """

    def __init__(self, branches: Any, parameters: Any, /) -> None: ...

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        """How many numbers the actor network must output for one observation."""

    @staticmethod
    def parameters(layout: ActionLayout) -> dict[str, Floats]:
        """The initial values, by name, of the weights that belong to the distribution itself and
        do not depend on the observation."""

    @compiled_method
    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        """Fill in one row's flat `action`. Returns its log-probability and the next `random` state.

        `noise` is the exponent of the Gaussian noise's spectrum, or MODE for the likeliest action.
        """

    @compiled_method
    def chance(self, outputs: Floats, mask: Flags, action: Floats, scratch: Floats) -> float:
        """The probability that `sample` picks a flat `action`, or NaN if the action has a
        continuous part. `scratch` is working memory, as long as the action."""

    @compiled_method
    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        """Return the action's log-probability and the entropy for each of `rows`, on the fused
        engine. They are stored in `net.scratch[0]` and `net.scratch[1]`.

        `bonus` is the weight of the entropy bonus. This also prepares `backpropagate`: for each
        output, it leaves the gradient of the log-probability in `net.deltas[0]`, and overwrites
        the entry in `outputs` with the gradient of `-bonus * entropy`.
        """

    @compiled_method
    def backpropagate(
        self, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
    ) -> None:
        """Finish the chain rule after `evaluate`, given the loss's `slopes` with respect to `count`
        log-probabilities. The gradient of the outputs goes to `net.deltas[0]`, and that of the
        distribution's parameters is added to the end of `gradient`."""

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        """Each row's log-probability of its action, and its entropy, for PyTorch's autograd."""

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        """The probability of each discrete choice in one row, laid out like the row's mask."""

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        """Add nodes for the likeliest flat action to an ONNX Graph, and return their output."""


class SquashedGaussian(NamedTuple):
    """The tanh of Gaussians whose width depends on the state (Haarnoja et al., 2018, appendix C).

    The outputs are the means, then the log standard deviations. SAC's temperature is kept here so
    that it travels with the weights, but sampling does not use it. The entropy is that of the
    Gaussians before the tanh.
    """

    branches: Any
    log_temperature: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return 2 * layout.gaussians

    @staticmethod
    def parameters(layout: ActionLayout) -> dict[str, Floats]:
        return {"log_temperature": np.zeros(1, np.float32)}

    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        log_prob, width = 0.0, len(outputs) // 2
        for g in range(width):
            random, z = gaussian(random, noise, 2 * width)
            log_std = min(max(outputs[width + g], LOWEST_LOG_STD), HIGHEST_LOG_STD)
            u = outputs[g] + z * math.exp(log_std)
            action[g] = math.tanh(u)
            log_prob -= z * z / 2 + log_std + LOG_ROOT_TWO_PI + _log_tanh_slope(u)
        return log_prob, random

    def chance(self, outputs: Floats, mask: Flags, action: Floats, scratch: Floats) -> float:
        return math.nan

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        width, pitch = actions.shape[1], pitch_for(len(rows))
        log_prob, entropy = clear_scores(net, pitch)
        for g in range(width):
            mean, unclamped = at(outputs, g * pitch), at(outputs, (width + g) * pitch)
            mean_slope, std_slope = at(net.deltas, g * pitch), at(net.deltas, (width + g) * pitch)
            for r in range(len(rows)):
                log_std = min(max(unclamped[r], LOWEST_LOG_STD), HIGHEST_LOG_STD)
                u = math.atanh(min(max(actions[rows[r], g], -_NEARLY_ONE), _NEARLY_ONE))
                precision, in_range = math.exp(-log_std), log_std == unclamped[r]
                score = (u - mean[r]) * precision
                log_prob[r] -= score * score / 2 + log_std + LOG_ROOT_TWO_PI + _log_tanh_slope(u)
                entropy[r] += 0.5 + log_std + LOG_ROOT_TWO_PI
                mean_slope[r], std_slope[r] = score * precision, (score * score - 1) * in_range
                mean[r], unclamped[r] = ZERO, -bonus * in_range
        return log_prob, entropy

    backpropagate = backpropagate_outputs  # type: ignore[misc]

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        mean, log_std = outputs.chunk(2, dim=1)
        log_std = log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD)
        actions = actions.clamp(-_NEARLY_ONE, _NEARLY_ONE)
        scores, log_slopes = (actions.atanh() - mean) / log_std.exp(), (-actions.square()).log1p()
        log_probs = -scores.square() / 2 - log_std - LOG_ROOT_TWO_PI - log_slopes
        return log_probs.sum(dim=1), (0.5 + log_std + LOG_ROOT_TWO_PI).sum(dim=1)

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        return outputs[:0]

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        return str(graph.add("Tanh", graph.columns(outputs, 0, layout.gaussians)))


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    DEFAULT_DISTRIBUTION: CategoricalGaussian,
    SQUASHED_GAUSSIAN: SquashedGaussian,
    EPSILON_GREEDY: EpsilonGreedy,
    JOINT_EPSILON_GREEDY: JointEpsilonGreedy,
    INVERSE_GAP: InverseGap,
    JOINT_INVERSE_GAP: JointInverseGap,
}


def distribution_of(spec: ModelSpec) -> type[Distribution]:
    return DISTRIBUTIONS[spec.distribution]


@inner
def _log_tanh_slope(u: float) -> float:
    """log(1 - tanh(u)^2), in a form that never overflows."""
    return 2 * (math.log(2) - abs(u) - math.log1p(math.exp(-2 * abs(u))))
