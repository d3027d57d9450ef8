"""The kernels that Python calls. Each works on one network; those that learn allocate nothing."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, Floats, Indices
from paceline.engines.fused.layers import ZERO, Net, backward, forward, pitch_for
from paceline.engines.fused.losses import Objective, log_probs_of, policy_loss, value_loss
from paceline.engines.fused.target import BLOCK_ROWS, TARGET
from paceline.jit import kernel

_BETA1, _BETA2 = ADAM_BETAS
# Moments of unused weights decay towards denormal numbers, which some processors crawl on.
_NEGLIGIBLE = np.float32(1e-30)


class Adam(NamedTuple):
    first_moments: Floats
    second_moments: Floats
    steps: NDArray[np.int64]  # one element
    max_norm: float


# Holds the GIL: for the few rows of an acting step, threads lose more by passing it around.
@kernel(variant=TARGET.name)
def infer(net: Net, inputs: Floats, rows: Indices, outputs: Floats) -> None:
    """outputs[i] = network(inputs[rows[i]]). A row's result does not depend on the others."""
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        pitch = pitch_for(len(block))
        results = forward(net, inputs, block, pitch)
        for r in range(len(block)):
            for j in range(outputs.shape[1]):
                outputs[start + r, j] = results[j * pitch + r]


@kernel(variant=TARGET.name)
def infer_all(net: tuple[Any, ...], inputs: Floats) -> Floats:
    """`infer` on every row. Numba takes a plain tuple from Python much faster than a `Net`."""
    outputs = np.empty((len(inputs), net[0][-1]), np.float32)
    infer(Net(*net), inputs, np.arange(len(inputs)), outputs)
    return outputs


@kernel(nogil=True, variant=TARGET.name)
def sweep(
    net: Net,
    objective: Objective,
    rows: Indices,
    differentiate: bool,
    gradient: Floats,
    log_probs: Floats,
    totals: Floats,
) -> None:
    """Add the figures of `rows` to `totals`. Then either set `gradient` to that of their mean
    loss, or store their actions' log-probabilities."""
    for n in range(len(gradient)):
        gradient[n] = ZERO
    share = 1 / len(rows)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        pitch = pitch_for(len(block))
        outputs = forward(net, objective.inputs, block, pitch)
        if objective.is_critic:
            value_loss(net, objective, block, outputs, share, totals)
        else:
            policy_loss(net, objective, block, outputs, pitch, share, gradient, totals)
        if differentiate:
            backward(net, gradient, outputs, pitch)
        elif not objective.is_critic:
            for r in range(len(block)):
                log_probs[block[r]] = log_probs_of(net)[r]


@kernel(nogil=True, variant=TARGET.name, reorder_sums=True)
def adam_step(parameters: Floats, gradient: Floats, adam: Adam, rate: float) -> float:
    """Clip the gradient's norm and take one step. Returns the norm before clipping."""
    squares = 0.0
    for n in range(len(gradient)):
        squares += np.float64(gradient[n]) * np.float64(gradient[n])
    norm = math.sqrt(squares)
    shrink = np.float32(min(1.0, adam.max_norm / (norm + 1e-6)))

    adam.steps[0] += 1
    step_size = np.float32(rate / (1 - _BETA1 ** float(adam.steps[0])))
    correction = np.float32(1 / math.sqrt(1 - _BETA2 ** float(adam.steps[0])))
    first, second = adam.first_moments, adam.second_moments
    for n in range(len(gradient)):
        g = gradient[n] * shrink
        m = first[n] + np.float32(1 - _BETA1) * (g - first[n])
        v = second[n] + np.float32(1 - _BETA2) * (g * g - second[n])
        parameters[n] -= step_size * m / (np.sqrt(v) * correction + np.float32(ADAM_EPSILON))
        first[n] = m if abs(m) > _NEGLIGIBLE else ZERO
        second[n] = v if v > _NEGLIGIBLE else ZERO
    return norm


@kernel(nogil=True, variant=TARGET.name)
def epoch(
    net: Net,
    objective: Objective,
    rows: Indices,
    minibatches: int,
    gradient: Floats,
    adam: Adam,
    rate: float,
    totals: Floats,
) -> float:
    """One step on each of `minibatches` near-equal parts of `rows`. Returns the mean norm."""
    norms = 0.0
    for i in range(minibatches):
        minibatch = rows[i * len(rows) // minibatches : (i + 1) * len(rows) // minibatches]
        sweep(net, objective, minibatch, bool(minibatches), gradient, gradient, totals)
        norms += adam_step(net.parameters, gradient, adam, rate)
    return norms / minibatches
