"""The default Distribution of actions, which PPO uses and on which the others build."""

import math
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.elementary import exp, log
from paceline.engines.kernels.layers import ONE, ZERO, Net, pitch_for
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.noise import MODE, gaussian, uniform
from paceline.runtime.jit import inner

if TYPE_CHECKING:
    from torch import Tensor

# Stands in for minus infinity: its probability is exactly 0, and 0 times it is not NaN.
MASKED_LOGIT = -1e30
INITIAL_LOG_STD = -0.5
CHOSEN = 2 * BLOCK_ROWS  # where `score_choices` reads each row's choice in a Net's scratch
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
MASKED32, _HALF, _NORMALIZER = map(np.float32, (MASKED_LOGIT, 0.5, LOG_ROOT_TWO_PI))


class CategoricalGaussian(NamedTuple):
    """Independent masked categorical branches, then Gaussians with a state-independent width.

    The outputs are the logits of every branch, then the means.
    """

    branches: Any
    log_std: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return layout.logits + layout.gaussians

    @staticmethod
    def parameters(layout: ActionLayout) -> dict[str, Floats]:
        return {"log_std": np.full(layout.gaussians, INITIAL_LOG_STD, np.float32)}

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

    def chance(self, outputs: Floats, mask: Flags, action: Floats, scratch: Floats) -> float:
        chance, first = 1.0, 0
        for branch in range(len(self.branches)):
            chosen, odds = first + int(action[branch]), 0.0
            for j in range(first, first + self.branches[branch]):
                if mask[j]:
                    odds += math.exp(float(outputs[j]) - float(outputs[chosen]))
            chance *= 1 / odds if mask[chosen] else 0.0
            first += self.branches[branch]
        return math.nan if len(self.log_std) else chance

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        """For a Gaussian, this leaves the action's z-score in `outputs`, in place of the entropy's
        gradient (which is 0). `backpropagate` needs the z-score for the gradient of `log_std`."""
        branches, pitch = self.branches, pitch_for(len(rows))
        log_prob, entropy = clear_scores(net, pitch)
        chosen = at(net.scratch, CHOSEN)
        first = 0
        for branch in range(len(branches)):
            size = branches[branch]
            z, p = at(outputs, first * pitch), at(net.deltas, first * pitch)
            for r in range(len(rows)):
                chosen[r] = actions[rows[r], branch]
                for j in range(size):
                    if not masks[rows[r], first + j]:
                        z[j * pitch + r] = MASKED32
            score_choices(net, z, p, size, len(rows), bonus)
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
            delta, saved = at(net.deltas, j * pitch), at(outputs, j * pitch)
            if j < width - len(self.log_std):
                for r in range(count):
                    delta[r] = slopes[r] * delta[r] + saved[r]
            else:
                log_std_slope = ZERO
                for r in range(count):
                    delta[r] *= slopes[r]
                    log_std_slope += slopes[r] * (saved[r] * saved[r] - ONE)
                gradient[len(gradient) - width + j] += log_std_slope - bonus * np.float32(count)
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
                logits = logits.where(_columns(masks, first, size), MASKED_LOGIT)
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
        weights = [np.exp(z - z.max()) for z in np.split(logits, self.branches.cumsum()[:-1])]
        return np.concatenate([branch / branch.sum() for branch in weights])

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        logits = graph.columns(outputs, 0, layout.logits) if layout.logits else outputs
        if mask:
            logits = graph.add("Where", mask, logits, MASKED32)
        spans = zip(layout.branches.cumsum() - layout.branches, layout.branches, strict=True)
        best = [graph.add("ArgMax", graph.columns(logits, *span), axis=1) for span in spans]
        parts = [graph.cast(choice, np.float32) for choice in best]
        if layout.gaussians:
            parts.append(graph.columns(outputs, layout.logits, layout.gaussians))
        return str(graph.join(parts))


def backpropagate_outputs(
    self: Any, net: Net, slopes: Pointer, count: int, outputs: Pointer, bonus: Any, gradient: Floats
) -> None:
    """A `backpropagate` method for Distributions whose own parameters need no gradient."""
    without_log_std = CategoricalGaussian(self.branches, gradient[:0])
    without_log_std.backpropagate(net, slopes, count, outputs, bonus, gradient)


@inner
def clear_scores(net: Net, pitch: int) -> tuple[Pointer, Pointer]:
    """Zero and return the parts of `net.scratch` for the rows' log-probabilities and entropies."""
    log_prob, entropy = at(net.scratch, 0), at(net.scratch, BLOCK_ROWS)
    for r in range(pitch):
        log_prob[r], entropy[r] = ZERO, ZERO
    return log_prob, entropy


@inner
def score_choices(net: Net, z: Pointer, p: Pointer, size: int, count: int, bonus: Any) -> None:
    """Do `evaluate` for one softmax. `z` has its logits as [size, row], and `p` gets their deltas.
    Each row's log-probability and entropy are added to the arrays that `clear_scores` returns."""
    top, total = at(net.scratch, 3 * BLOCK_ROWS), at(net.scratch, 4 * BLOCK_ROWS)
    entropy, pitch = at(net.scratch, 5 * BLOCK_ROWS), pitch_for(count)
    for r in range(pitch):
        top[r], total[r], entropy[r] = MASKED32, ZERO, ZERO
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

    # Now `z` holds log-probabilities and `p` probabilities. Gradients overwrite both below.
    scores, chosen = at(net.scratch, 0), at(net.scratch, CHOSEN)
    for r in range(count):
        scores[r] += z[int(chosen[r]) * pitch + r]
        scores[BLOCK_ROWS + r] += entropy[r]
    for j in range(0, size * pitch, pitch):
        for r in range(pitch):
            z[j + r] = bonus * (p[j + r] * (z[j + r] + entropy[r]))
            p[j + r] = -p[j + r]
    for r in range(count):
        p[int(chosen[r]) * pitch + r] += ONE


def _columns(table: "Tensor", first: int, count: int) -> "Tensor":
    """Slice out `count` columns, unless that is all: a slice adds a node to the backward pass."""
    return table if count == table.shape[1] else table[:, first : first + count]
