"""Layer normalisation (Ba, Kiros and Hinton, 2016) on one block of rows, as [feature, row].

Each row is standardised over its features, and each feature then gets a gain and a bias. The
previous layer must have no activation function, since the backward pass here assumes none.
"""

import numpy as np

from paceline.data.layers import LAYER_NORM_EPSILON
from paceline.engines.kernels import tiles
from paceline.engines.kernels.products import Sizes
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner

SCRATCH_LINES = 3  # of `pitch` floats each
_ZERO, _EPSILON = np.float32(0), np.float32(LAYER_NORM_EPSILON)
_add_dot_product = tiles.outer_tile(1, 1)


@inner
def standardize(out: Pointer, x: Pointer, scratch: Pointer, width: int, pitch: int) -> None:
    """Give each row mean 0 and variance 1. Leaves 1 / deviation in the first line of `scratch`."""
    scales, means, share = scratch, at(scratch, pitch), np.float32(1 / width)
    for r in range(2 * pitch):
        scratch[r] = _ZERO
    for j in range(width):
        for r in range(pitch):
            means[r] += x[j * pitch + r] * share
    for j in range(width):
        for r in range(pitch):
            out[j * pitch + r] = centred = x[j * pitch + r] - means[r]
            scales[r] += centred * centred
    for r in range(pitch):
        scales[r] = np.float32(1) / np.sqrt(scales[r] * share + _EPSILON)
    for j in range(width):
        for r in range(pitch):
            out[j * pitch + r] *= scales[r]


@inner
def outputs(
    y: Pointer, gains: Pointer, x: Pointer, scratch: Pointer, sizes: Sizes, activation: int
) -> None:
    """y = activation(gain * standardised x + bias), where the biases follow the gains."""
    _, width, pitch = sizes
    standardize(y, x, scratch, width, pitch)
    least = _ZERO if activation == tiles.RELU else np.float32(-np.inf)
    for j in range(width):
        gain, bias = gains[j], gains[width + j]
        for r in range(pitch):
            value = gain * y[j * pitch + r] + bias
            y[j * pitch + r] = least if value < least else value
    if activation == tiles.TANH:
        tiles.tanh((y,), (width * pitch,))


@inner
def add_gain_gradient(
    out: Pointer, delta: Pointer, standardized: Pointer, width: int, pitch: int
) -> None:
    for j in range(width):
        places = (at(out, j), at(delta, j * pitch), at(standardized, j * pitch))
        _add_dot_product(places, (width, pitch))


@inner
def input_deltas(
    standardized: Pointer, gains: Pointer, delta: Pointer, scratch: Pointer, width: int, pitch: int
) -> None:
    """After `standardize`: replace the `standardized` inputs by the gradient at the raw inputs."""
    scales, means, projections = scratch, at(scratch, pitch), at(scratch, 2 * pitch)
    for r in range(pitch):
        means[r] = projections[r] = _ZERO
    for j in range(width):
        gain = gains[j] / np.float32(width)
        for r in range(pitch):
            slope = gain * delta[j * pitch + r]
            means[r] += slope
            projections[r] += slope * standardized[j * pitch + r]
    # Shifting or scaling the input changes no output, so the gradient loses those two components.
    for j in range(width):
        gain = gains[j]
        for r in range(pitch):
            n = j * pitch + r
            slope = gain * delta[n] - means[r] - projections[r] * standardized[n]
            standardized[n] = scales[r] * slope
