"""Summing gradients, clipping them and stepping Adam, in segments that threads can share.

The segments depend on the sizes alone, so every sum has one order, whoever works it out.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, Floats, Indices
from paceline.engines.kernels.layers import ZERO, aligned
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.vectors import at
from paceline.runtime.jit import inner, kernel

_SEGMENT = 4096  # parameters
_BETA1, _BETA2 = ADAM_BETAS
# Moments of unused weights decay towards denormal numbers, which some processors crawl on.
_NEGLIGIBLE = np.float32(1e-30)


class Adam(NamedTuple):
    """Parameters, their gradient, and the state of Adam (Kingma and Ba, 2015).

    The parameters come in groups, each of which is clipped and stepped apart.
    """

    parameters: Floats
    gradient: Floats
    first_moments: Floats
    second_moments: Floats
    steps: Indices  # of each group
    max_norm: float
    segments: Indices  # [segment]: its start, its stop and its group
    squares: NDArray[np.float64]  # the sum of the gradient's, in each segment

    @classmethod
    def over(cls, initial: Floats, group_stops: tuple[int, ...], max_norm: float | None) -> "Adam":
        parameters, gradient, first, second = (aligned(len(initial)) for _ in range(4))
        parameters[:] = initial
        segments = [
            (begin, min(begin + _SEGMENT, stop), group)
            for group, (start, stop) in enumerate(pairwise((0, *group_stops)))
            for begin in range(start, stop, _SEGMENT)
        ]
        steps, limit = np.zeros(len(group_stops), np.int64), max_norm or math.inf
        table = np.array(segments, np.int64)
        return cls(parameters, gradient, first, second, steps, limit, table, np.zeros(len(table)))


@kernel(nogil=True, variant=TARGET.name, reorder_sums=True)
def sum_segment(adam: Adam, segment: int, partials: Floats, count: int) -> None:
    """Add the first `count` rows of `partials` to the gradient, in order, and note its squares."""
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
def step_segment(adam: Adam, segment: int, rate: float, step: int) -> float:
    """After `sum_segment` on its whole group: clip, and take the group's step of that number,
    counted from 1. Returns the group's norm before clipping. The caller moves `adam.steps`."""
    start, size = adam.segments[segment, 0], adam.segments[segment, 1] - adam.segments[segment, 0]
    squares = 0.0
    for other in range(len(adam.segments)):
        if adam.segments[other, 2] == adam.segments[segment, 2]:
            squares += adam.squares[other]
    norm = math.sqrt(squares)
    shrink = np.float32(min(1.0, adam.max_norm / (norm + 1e-6)))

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


@kernel(nogil=True, variant=TARGET.name)
def step_group(adam: Adam, group: int, rate: float, no_partials: Floats) -> float:
    """One whole step on one thread. Returns the norm before clipping."""
    adam.steps[group] += 1
    norm = 0.0
    for segment in range(len(adam.segments)):
        sum_segment(adam, segment, no_partials, len(no_partials))
    for segment in range(len(adam.segments)):
        if adam.segments[segment, 2] == group:
            norm = step_segment(adam, segment, rate, adam.steps[group])
    return norm
