"""The losses on one block of rows, with their gradients at the network's outputs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import MASKED_LOGIT, MAX_LOG_RATIO, Floats, Indices
from paceline.engines.fused.elementary import exp, log
from paceline.engines.fused.layers import ONE, ZERO, Net
from paceline.engines.fused.target import BLOCK_ROWS
from paceline.engines.fused.vectors import Pointer, at
from paceline.jit import inner

_MASKED, _HALF = np.float32(MASKED_LOGIT), np.float32(0.5)
_MAX_LOG_RATIO = np.float32(MAX_LOG_RATIO)
_LOG_ROOT_TWO_PI = np.float32(math.log(2 * math.pi) / 2)

# Places in the array of running totals.
LOSS, KL, ENTROPY, CLIPPED = range(4)


class Objective(NamedTuple):
    """A loss, and the data of every step that it is taken over."""

    is_critic: bool
    clipped: bool  # PPO's objective; otherwise the plain policy gradient
    clip: float
    coefficient: float  # of the entropy bonus, or of the value loss
    branches: NDArray[np.int64]
    inputs: Floats
    masks: NDArray[np.bool_]
    actions: Floats
    old_log_probs: Floats
    goals: Floats  # advantages, or the critic's targets


@inner
def value_loss(
    net: Net, objective: Objective, rows: Indices, values: Pointer, share: float, totals: Floats
) -> None:
    """(value - target)^2, where each row counts for `share` of the mean."""
    delta = at(net.deltas, 0)
    slope = np.float32(2 * objective.coefficient * share)
    loss = ZERO
    for r in range(len(rows)):
        error = values[r] - objective.goals[rows[r]]
        loss += error * error
        delta[r] = slope * error
    for r in range(len(rows), BLOCK_ROWS):
        delta[r] = ZERO
    totals[LOSS] += loss


@inner
def log_probs_of(net: Net) -> Pointer:
    """Where `policy_loss` leaves the log-probability of each row's action."""
    return at(net.scratch, 0)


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


@inner
def _distribution(
    net: Net, objective: Objective, rows: Indices, outputs: Pointer, pitch: int, bonus: np.float32
) -> None:
    """Find each row's log-probability and entropy, and prepare their gradients.

    Leaves `deltas[0]` as d log-probability / d output, and `outputs` as the gradient of
    `-bonus * entropy` (for logits) or the action's z-score (for means).
    """
    log_prob, entropy = log_probs_of(net), at(net.scratch, BLOCK_ROWS)
    for r in range(pitch):
        log_prob[r], entropy[r] = ZERO, ZERO

    first = 0
    for branch in range(len(objective.branches)):
        size = objective.branches[branch]
        z, p = at(outputs, first * pitch), at(net.deltas, first * pitch)
        for r in range(len(rows)):
            for j in range(size):
                if not objective.masks[rows[r], first + j]:
                    z[j * pitch + r] = _MASKED
        own_entropy = _softmax(net, z, p, size, pitch)
        for r in range(len(rows)):
            log_prob[r] += z[int(objective.actions[rows[r], branch]) * pitch + r]
            entropy[r] += own_entropy[r]
        for j in range(0, size * pitch, pitch):
            for r in range(pitch):
                z[j + r] = bonus * (p[j + r] * (z[j + r] + own_entropy[r]))
                p[j + r] = -p[j + r]
        for r in range(len(rows)):
            p[int(objective.actions[rows[r], branch]) * pitch + r] += ONE
        first += size

    gaussians = net.widths[-1] - first
    for g in range(gaussians):
        log_std = net.parameters[len(net.parameters) - gaussians + g]
        precision = exp(-log_std)
        mean, slope = at(outputs, (first + g) * pitch), at(net.deltas, (first + g) * pitch)
        for r in range(len(rows)):
            score = (objective.actions[rows[r], len(objective.branches) + g] - mean[r]) * precision
            log_prob[r] -= _HALF * score * score + log_std + _LOG_ROOT_TWO_PI
            entropy[r] += _HALF + log_std + _LOG_ROOT_TWO_PI
            mean[r], slope[r] = score, score * precision


@inner
def policy_loss(
    net: Net,
    objective: Objective,
    rows: Indices,
    outputs: Pointer,
    pitch: int,
    share: float,
    gradient: Floats,
    totals: Floats,
) -> None:
    """-min(ratio * A, clip(ratio) * A), or -log_prob * A, less the entropy bonus.

    Adds the gradient of the log standard deviations straight to `gradient`.
    """
    bonus = np.float32(objective.coefficient * share)
    _distribution(net, objective, rows, outputs, pitch, bonus)
    log_prob, entropy = log_probs_of(net), at(net.scratch, BLOCK_ROWS)
    weight, ratio = at(net.scratch, 2 * BLOCK_ROWS), at(net.scratch, 3 * BLOCK_ROWS)

    count = len(rows)
    for r in range(count):
        weight[r] = min(log_prob[r] - objective.old_log_probs[rows[r]], _MAX_LOG_RATIO)
    for r in range(pitch):
        ratio[r] = exp(weight[r])
    low, high = np.float32(1 - objective.clip), np.float32(1 + objective.clip)
    gain, kl, entropies, outside = ZERO, ZERO, ZERO, 0
    for r in range(count):
        advantage = objective.goals[rows[r]]
        kl += (ratio[r] - ONE) - weight[r]
        entropies += entropy[r]
        outside += (ratio[r] < low) | (ratio[r] > high)
        if objective.clipped:
            free, held = ratio[r] * advantage, min(max(ratio[r], low), high) * advantage
            gain += min(free, held)
            slope = free * np.float32((free <= held) & (weight[r] < _MAX_LOG_RATIO))
        else:
            gain += log_prob[r] * advantage
            slope = advantage
        weight[r] = -slope * np.float32(share)  # d loss / d log-probability
    totals[LOSS] -= gain + objective.coefficient * entropies
    totals[KL] += kl
    totals[ENTROPY] += entropies
    totals[CLIPPED] += outside

    logits, width = objective.masks.shape[1], net.widths[-1]
    for j in range(width):
        delta, kept = at(net.deltas, j * pitch), at(outputs, j * pitch)
        if j < logits:
            for r in range(count):
                delta[r] = weight[r] * delta[r] + kept[r]
        else:
            widening = ZERO
            for r in range(count):
                delta[r] *= weight[r]
                widening += weight[r] * (kept[r] * kept[r] - ONE)
            gradient[len(gradient) - width + j] += widening - bonus * count
        for r in range(count, pitch):
            delta[r] = ZERO
