"""Summing gradients, clipping them and stepping Adam, in segments that threads can share.

The segments depend only on the networks' sizes, so a sum has the same order on any thread.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, Floats, Indices
from paceline.engines.kernels.layers import ZERO, aligned
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.vectors import at
from paceline.runtime.jit import inner, kernel

_SEGMENT_SIZE = 4096  # parameters
_BETA1, _BETA2 = ADAM_BETAS
# The moments of unused weights decay towards denormal numbers, which are very slow on some
# processors. So a moment below this size is set to 0.
_NEGLIGIBLE = np.float32(1e-30)


class Adam(NamedTuple):
    """Flat parameters with their targets, their gradient and the state of Adam (Kingma and Ba,
    2015). Each network is clipped and stepped separately."""

    parameters: Floats
    targets: Floats
    gradient: Floats
    first_moments: Floats
    second_moments: Floats
    steps: Indices  # how many Adam steps each network has taken
    segments: Indices  # a row for each segment: its start, its stop and its network's number
    squares: NDArray[np.float64]  # the sum of the squared gradient in each segment

    @classmethod
    def over(cls, initial: Floats, network_spans: Sequence[slice]) -> "Adam":
        parameters, targets, gradient, first, second = (aligned(len(initial)) for _ in range(5))
        parameters[:] = initial
        segments = [
            (start, min(start + _SEGMENT_SIZE, span.stop), network)
            for network, span in enumerate(network_spans)
            for start in range(span.start, span.stop, _SEGMENT_SIZE)
        ]
        steps, table = np.zeros(len(network_spans), np.int64), np.array(segments, np.int64)
        return cls(parameters, targets, gradient, first, second, steps, table, np.zeros(len(table)))


@kernel(nogil=True, variant=TARGET.name, reorder_sums=True)
def sum_segment(adam: Adam, segment: int, partials: Floats, count: int) -> None:
    """Add the first `count` rows of `partials` to one segment of the gradient, in order. Then
    store the segment's sum of squares, which clipping needs."""
    start, size = adam.segments[segment, 0], adam.segments[segment, 1] - adam.segments[segment, 0]
    gradient = at(adam.gradient, start)
    for row in range(count):
        partial = at(partials, row * partials.shape[1] + start)
        for n in range(size):
            gradient[n] += partial[n]
    squares = 0.0
    for n in range(size):
        squares += np.float64(gradient[n]) * np.float64(gradient[n])
    adam.squares[segment] = squares


@inner
def step_segment(adam: Adam, segment: int, rate: float, max_norm: float, step: int) -> float:
    """Clip one segment's gradient, and take the Adam step of number `step`, counted from 1.

    `sum_segment` must have run on all segments of the same network. Returns that network's
    gradient norm before clipping. The caller advances `adam.steps`.
    """
    start, size = adam.segments[segment, 0], adam.segments[segment, 1] - adam.segments[segment, 0]
    squares = 0.0
    for sibling in range(len(adam.segments)):
        if adam.segments[sibling, 2] == adam.segments[segment, 2]:
            squares += adam.squares[sibling]
    norm = math.sqrt(squares)
    shrink = np.float32(min(1.0, max_norm / (norm + 1e-6)))

    step_size = np.float32(rate / (1 - _BETA1 ** float(step)))
    correction = np.float32(1 / math.sqrt(1 - _BETA2 ** float(step)))
    parameters, gradient = at(adam.parameters, start), at(adam.gradient, start)
    first, second = at(adam.first_moments, start), at(adam.second_moments, start)
    for n in range(size):
        g = gradient[n] * shrink
        m = first[n] + np.float32(1 - _BETA1) * (g - first[n])
        v = second[n] + np.float32(1 - _BETA2) * (g * g - second[n])
        parameters[n] -= step_size * m / (np.sqrt(v) * correction + np.float32(ADAM_EPSILON))
        first[n] = m if abs(m) > _NEGLIGIBLE else ZERO
        second[n] = v if v > _NEGLIGIBLE else ZERO
    return norm


@inner
def move_targets(adam: Adam, segment: int, tau: float) -> None:
    """Move one segment of the target networks `tau` of the way to the parameters."""
    start, stop = adam.segments[segment, 0], adam.segments[segment, 1]
    targets, parameters = at(adam.targets, start), at(adam.parameters, start)
    for n in range(stop - start):
        targets[n] += np.float32(tau) * (parameters[n] - targets[n])


@kernel(nogil=True, variant=TARGET.name)
def step_network(adam: Adam, network: int, rate: float, max_norm: float) -> float:
    """Take one network's whole Adam step on this thread. Returns the norm before clipping."""
    adam.steps[network] += 1
    norm, no_partials = 0.0, np.zeros((0, 0), np.float32)
    for segment in range(len(adam.segments)):
        sum_segment(adam, segment, no_partials, len(no_partials))
    for segment in range(len(adam.segments)):
        if adam.segments[segment, 2] == network:
            norm = step_segment(adam, segment, rate, max_norm, adam.steps[network])
    return norm
