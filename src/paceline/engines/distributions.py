"""Action distributions: how a network's outputs become actions, on every engine and in ONNX."""

import math
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import (
    DEFAULT_DISTRIBUTION,
    EPSILON_GREEDY,
    SQUASHED_GAUSSIAN,
    ModelSpec,
)
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.elementary import exp, log
from paceline.engines.kernels.layers import ONE, ZERO, Net, pitch_for
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.noise import MODE, gaussian, uniform
from paceline.runtime.jit import compiled_method, inner

if TYPE_CHECKING:
    from torch import Tensor

RandomStates = NDArray[np.uint64]

# Stands in for minus infinity: its probability is exactly 0, and 0 times it is not NaN.
_MASKED_LOGIT = -1e30
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
LOWEST_LOG_STD, HIGHEST_LOG_STD = -8.0, 2.0  # of a SquashedGaussian
_NEARLY_ONE = 1 - 2.0**-20  # a squashed action at its bound has no finite sample
_MASKED, _HALF, _NORMALIZER = map(np.float32, (_MASKED_LOGIT, 0.5, LOG_ROOT_TWO_PI))


class Distribution(Protocol):
    """A NamedTuple of the sizes of the action's `branches`, and the policy's `log_std`."""

    def __init__(self, branches: Any, log_std: Any) -> None: ...

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        """How many numbers the actor must give."""

    @staticmethod
    def own_parameters(layout: ActionLayout) -> int:
        """The size of `log_std`: numbers in the weights that no observation changes."""

    @compiled_method
    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        """Fill in one row's flat `action`: a sample with `noise` of that exponent, or the MODE.
        Returns its log-probability and the next `random` state."""

    @compiled_method
    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        """For a block of a fused loss: each action's log-probability, and each row's entropy,
        whose coefficient is `bonus`. They take the first two lines of `net.scratch`."""

    @compiled_method
    def backpropagate(
        self, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
    ) -> None:
        """After `evaluate`: from the loss's `slopes` at the log-probabilities to `net.deltas[0]`,
        and to the `gradient` of `log_std`."""

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        """What `evaluate` gives, with autograd."""

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        """Of each choice in one row, laid out like its mask."""

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        """Add the likeliest flat action to an ONNX Graph."""


class CategoricalGaussian(NamedTuple):
    """Independent masked categorical branches, then Gaussians of a width that no state changes.

    The outputs are the logits of every branch, then the means.
    """

    branches: Any
    log_std: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return layout.logits + layout.gaussians

    @staticmethod
    def own_parameters(layout: ActionLayout) -> int:
        return layout.gaussians

    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        branches, log_std = self
        log_prob, first = 0.0, 0
        for branch in range(len(branches)):
            end = first + branches[branch]
            choice, top = first, -math.inf
            for j in range(first, end):
                if mask[j] and outputs[j] > top:
                    choice, top = j, float(outputs[j])
            total = 0.0
            for j in range(first, end):
                if mask[j]:
                    total += math.exp(outputs[j] - top)
            if noise != MODE:
                random, draw = uniform(random)
                left = draw * total
                for j in range(first, end):
                    if mask[j]:
                        left -= math.exp(outputs[j] - top)
                        if left <= 0:
                            choice = j
                            break
            action[branch] = choice - first
            log_prob += outputs[choice] - top - math.log(total)
            first = end
        for g in range(len(log_std)):
            random, z = gaussian(random, noise, len(branches) + 2 * len(log_std))
            action[len(branches) + g] = outputs[first + g] + z * math.exp(log_std[g])
            log_prob -= z * z / 2 + log_std[g] + LOG_ROOT_TWO_PI
        return log_prob, random

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        """Leaves `deltas[0]` as d log-probability / d output, and `outputs` as the gradient of
        `-bonus * entropy` (for logits) or the action's z-score (for means)."""
        branches, pitch = self.branches, pitch_for(len(rows))
        log_prob, entropy = at(net.scratch, 0), at(net.scratch, BLOCK_ROWS)
        for r in range(pitch):
            log_prob[r], entropy[r] = ZERO, ZERO

        first = 0
        for branch in range(len(branches)):
            size = branches[branch]
            z, p = at(outputs, first * pitch), at(net.deltas, first * pitch)
            for r in range(len(rows)):
                for j in range(size):
                    if not masks[rows[r], first + j]:
                        z[j * pitch + r] = _MASKED
            own_entropy = _softmax(net, z, p, size, pitch)
            for r in range(len(rows)):
                log_prob[r] += z[int(actions[rows[r], branch]) * pitch + r]
                entropy[r] += own_entropy[r]
            for j in range(0, size * pitch, pitch):
                for r in range(pitch):
                    z[j + r] = bonus * (p[j + r] * (z[j + r] + own_entropy[r]))
                    p[j + r] = -p[j + r]
            for r in range(len(rows)):
                p[int(actions[rows[r], branch]) * pitch + r] += ONE
            first += size

        for g in range(len(self.log_std)):
            log_std = self.log_std[g]
            precision = exp(-log_std)
            mean, slope = at(outputs, (first + g) * pitch), at(net.deltas, (first + g) * pitch)
            for r in range(len(rows)):
                score = (actions[rows[r], len(branches) + g] - mean[r]) * precision
                log_prob[r] -= _HALF * score * score + log_std + _NORMALIZER
                entropy[r] += _HALF + log_std + _NORMALIZER
                mean[r], slope[r] = score, score * precision
        return log_prob, entropy

    def backpropagate(
        self, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
    ) -> None:
        width, pitch = net.widths[-1], pitch_for(count)
        for j in range(width):
            delta, kept = at(net.deltas, j * pitch), at(outputs, j * pitch)
            if j < width - len(self.log_std):
                for r in range(count):
                    delta[r] = slopes[r] * delta[r] + kept[r]
            else:
                widening = ZERO
                for r in range(count):
                    delta[r] *= slopes[r]
                    widening += slopes[r] * (kept[r] * kept[r] - ONE)
                gradient[len(gradient) - width + j] += widening - bonus * np.float32(count)
            for r in range(count, pitch):
                delta[r] = ZERO

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        branches, log_std = self
        log_probs, entropies, first = [], [], 0
        for branch, size in enumerate(branches):
            logits = _columns(outputs, first, size)
            if masks is not None:
                logits = logits.where(_columns(masks, first, size), _MASKED_LOGIT)
            log_p = logits.log_softmax(dim=1)
            log_probs.append(log_p.gather(1, _columns(actions, branch, 1).long()).squeeze(1))
            entropies.append(-(log_p.exp() * log_p).sum(dim=1))
            first += size
        if gaussians := len(log_std):
            gaps = _columns(actions, len(branches), gaussians) - _columns(outputs, first, gaussians)
            constant = log_std.sum() + gaussians * LOG_ROOT_TWO_PI
            log_probs.append(-0.5 * (gaps / log_std.exp()).square().sum(dim=1) - constant)
            entropies.append((constant + gaussians / 2).expand(len(outputs)))
        return reduce(add, log_probs), reduce(add, entropies)

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        logits = np.where(mask, outputs[: len(mask)], -np.inf)
        weights = [np.exp(own - own.max()) for own in np.split(logits, self.branches.cumsum()[:-1])]
        return np.concatenate([own / own.sum() for own in weights])

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        logits = graph.columns(outputs, 0, layout.logits) if layout.logits else outputs
        if mask:
            logits = graph.add("Where", mask, logits, _MASKED)
        spans = zip(layout.branches.cumsum() - layout.branches, layout.branches, strict=True)
        best = (graph.add("ArgMax", graph.columns(logits, *span), axis=1) for span in spans)
        means = (
            [graph.columns(outputs, layout.logits, layout.gaussians)] if layout.gaussians else []
        )
        return str(graph.join([*(graph.cast(choice, np.float32) for choice in best), *means]))


class SquashedGaussian(NamedTuple):
    """The tanh of Gaussians whose width depends on the state (Haarnoja et al., 2018, appendix C).

    The outputs are the means, then the log standard deviations. Its own parameter is the log of
    the temperature that it was trained at. The entropy that it gives is that before the tanh.
    """

    branches: Any
    log_std: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return 2 * layout.gaussians

    @staticmethod
    def own_parameters(layout: ActionLayout) -> int:
        return 1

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

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        """Leaves `deltas[0]` as d log-probability / d output, and `outputs` as the gradient of
        `-bonus * entropy`."""
        width, pitch = actions.shape[1], pitch_for(len(rows))
        log_prob, entropy = at(net.scratch, 0), at(net.scratch, BLOCK_ROWS)
        for r in range(pitch):
            log_prob[r], entropy[r] = ZERO, ZERO
        for g in range(width):
            mean, given = at(outputs, g * pitch), at(outputs, (width + g) * pitch)
            at_mean, at_log_std = at(net.deltas, g * pitch), at(net.deltas, (width + g) * pitch)
            for r in range(len(rows)):
                log_std = min(max(given[r], LOWEST_LOG_STD), HIGHEST_LOG_STD)
                u = math.atanh(min(max(actions[rows[r], g], -_NEARLY_ONE), _NEARLY_ONE))
                precision, free = math.exp(-log_std), log_std == given[r]
                score = (u - mean[r]) * precision
                log_prob[r] -= score * score / 2 + log_std + LOG_ROOT_TWO_PI + _log_tanh_slope(u)
                entropy[r] += 0.5 + log_std + LOG_ROOT_TWO_PI
                at_mean[r], at_log_std[r] = score * precision, (score * score - 1) * free
                mean[r], given[r] = ZERO, -bonus * free
        return log_prob, entropy

    def backpropagate(
        self, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
    ) -> None:
        # `evaluate` has left every output as a logit's is left.
        logits = CategoricalGaussian(self.branches, self.log_std[:0])
        logits.backpropagate(net, slopes, count, outputs, bonus, gradient)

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


class EpsilonGreedy(NamedTuple):
    """In each branch the legal choice of the highest value or, with a chance, any legal one.

    The outputs are the values, and its own parameter is that chance. A greedy choice has no
    gradient, so `evaluate` reads the values as logits, which keeps their order.
    """

    branches: Any
    log_std: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return layout.logits

    @staticmethod
    def own_parameters(layout: ActionLayout) -> int:
        return 1

    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        branches, epsilon = self.branches, min(max(self.log_std[0], 0.0), 1.0)
        log_prob, first = 0.0, 0
        for branch in range(len(branches)):
            end = first + branches[branch]
            best, legal = first, 0
            for j in range(first, end):
                if mask[j]:
                    best, legal = j if not legal or outputs[j] > outputs[best] else best, legal + 1
            choice = best
            if noise != MODE:
                random, draw = uniform(random)
                left = draw / epsilon * legal if draw < epsilon else math.inf
                for j in range(first, end):
                    left -= mask[j]
                    if left < 0:
                        choice = j
                        break
            action[branch] = choice - first
            log_prob += math.log(epsilon / max(legal, 1) + (1 - epsilon) * (choice == best))
            first = end
        return log_prob, random

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        logits = CategoricalGaussian(self.branches, self.log_std[:0])
        return logits.evaluate(net, masks, actions, rows, outputs, bonus)

    def backpropagate(
        self, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
    ) -> None:
        logits = CategoricalGaussian(self.branches, self.log_std[:0])
        logits.backpropagate(net, slopes, count, outputs, bonus, gradient)

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        logits = CategoricalGaussian(self.branches, self.log_std[:0])
        return logits.evaluate_torch(outputs, masks, actions)

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        epsilon, parts = np.clip(self.log_std[0], 0, 1), []
        for values in np.split(np.where(mask, outputs, -np.inf), self.branches.cumsum()[:-1]):
            legal = (values > -np.inf).astype(np.float32)
            parts.append(epsilon * legal / legal.sum())
            parts[-1][values.argmax()] += 1 - epsilon
        return np.concatenate(parts)

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        return CategoricalGaussian.export_mode(graph, layout, outputs, mask)


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    DEFAULT_DISTRIBUTION: CategoricalGaussian,
    SQUASHED_GAUSSIAN: SquashedGaussian,
    EPSILON_GREEDY: EpsilonGreedy,
}


def distribution_of(spec: ModelSpec) -> type[Distribution]:
    return DISTRIBUTIONS[spec.distribution]


@inner
def _log_tanh_slope(u: float) -> float:
    """log(1 - tanh(u)^2), in a form that never overflows."""
    return 2 * (math.log(2) - abs(u) - math.log1p(math.exp(-2 * abs(u))))


@inner
def _softmax(net: Net, z: Pointer, p: Pointer, size: int, pitch: int) -> Pointer:
    """Turn one branch's logits `z` into log-probabilities, fill `p`, and return the entropy."""
    top, total = at(net.scratch, 3 * BLOCK_ROWS), at(net.scratch, 4 * BLOCK_ROWS)
    entropy = at(net.scratch, 5 * BLOCK_ROWS)
    for r in range(pitch):
        top[r], total[r], entropy[r] = _MASKED, ZERO, ZERO
    for j in range(0, size * pitch, pitch):
        for r in range(pitch):
            top[r] = z[j + r] if z[j + r] > top[r] else top[r]
    for j in range(0, size * pitch, pitch):
        for r in range(pitch):
            z[j + r] -= top[r]
            p[j + r] = exp(z[j + r])
            total[r] += p[j + r]
    for r in range(pitch):
        top[r] = log(total[r])
    for j in range(0, size * pitch, pitch):
        for r in range(pitch):
            z[j + r] -= top[r]
            p[j + r] /= total[r]
            entropy[r] -= p[j + r] * z[j + r]
    return entropy


def _columns(table: "Tensor", first: int, count: int) -> "Tensor":
    """Even a slice of everything would add a node to the backward pass."""
    return table if count == table.shape[1] else table[:, first : first + count]
