"""Action distributions: how a network's outputs become actions, on every engine and in ONNX."""

import math
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.elementary import exp, log
from paceline.engines.kernels.layers import ONE, ZERO, Net, pitch_for
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import compiled_method, inner

if TYPE_CHECKING:
    from torch import Tensor

RandomStates = NDArray[np.uint64]

# Stands in for minus infinity: its probability is exactly 0, and 0 times it is not NaN.
_MASKED_LOGIT = -1e30
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MASKED, _HALF, _NORMALIZER = map(np.float32, (_MASKED_LOGIT, 0.5, _LOG_ROOT_TWO_PI))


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
    def sample(self, outputs: Floats, mask: Flags, random: Any, mode: bool, action: Floats) -> Any:
        """Fill in one row's flat `action`: a sample, or the `mode`. Returns its log-probability
        and the next `random` state."""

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

    def sample(self, outputs: Floats, mask: Flags, random: Any, mode: bool, action: Floats) -> Any:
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
            if not mode:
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
            random, noise = (random, 0.0) if mode else normal(random)
            action[len(branches) + g] = outputs[first + g] + noise * math.exp(log_std[g])
            log_prob -= noise * noise / 2 + log_std[g] + _LOG_ROOT_TWO_PI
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
            constant = log_std.sum() + gaussians * _LOG_ROOT_TWO_PI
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


DISTRIBUTIONS: dict[str, type[Distribution]] = {"CategoricalGaussian": CategoricalGaussian}


def distribution_of(spec: ModelSpec) -> type[Distribution]:
    return DISTRIBUTIONS[spec.distribution]


class LogProbs(NamedTuple):
    """A FusedLoss that only fills in the `log_probs` of the `actions`."""

    distribution: Distribution
    masks: Flags
    actions: Floats
    log_probs: Floats

    @staticmethod
    def metrics() -> tuple[str, ...]:
        return ()

    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        log_prob, _ = self.distribution.evaluate(net, self.masks, self.actions, rows, outputs, ZERO)
        for r in range(len(rows)):
            self.log_probs[rows[r]] = log_prob[r]


@inner
def uniform(state: np.uint64) -> tuple[np.uint64, float]:
    """SplitMix64 (Steele, Lea and Flood, 2014): the next state, and a number strictly in 0..1."""
    state += np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return state, (float(bits >> np.uint64(12)) + 0.5) / 2.0**52


@inner
def normal(state: np.uint64) -> tuple[np.uint64, float]:
    """The next state, and a standard normal number, by the Box-Muller transform."""
    state, radius = uniform(state)
    state, angle = uniform(state)
    return state, math.sqrt(-2 * math.log(radius)) * math.cos(2 * math.pi * angle)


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
