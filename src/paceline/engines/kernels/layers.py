"""One block of rows through a network, forward and backward."""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.products import add_weight_gradient, input_deltas, layer_outputs
from paceline.engines.kernels.target import BLOCK_ROWS, STRIP
from paceline.engines.kernels.tiles import LINEAR, RELU, TANH
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner

ZERO, ONE = np.float32(0), np.float32(1)
# Numba would compile a function anew for each plain constant that it is called with.
_UNIT, NOT_TO_INPUTS = cast(int, np.intp(1)), cast(bool, np.False_)


class Net(NamedTuple):
    """One network and its working memory. Its shape is data, so one compilation serves all."""

    widths: NDArray[np.int64]
    activation: int
    parameters: Floats
    activations: Floats  # of every layer, inputs first
    deltas: Floats  # two layers' worth: [2, widest * BLOCK_ROWS]
    scratch: Floats  # [STRIP, BLOCK_ROWS], so at least 8 lines: for the loss, then for `backward`

    @classmethod
    def over(cls, parameters: Floats, widths: tuple[int, ...], activation: str) -> "Net":
        return cls(
            np.array(widths, np.int64),
            RELU if activation == "relu" else TANH,
            parameters,
            aligned(sum(widths) * BLOCK_ROWS),
            aligned(2, max(widths) * BLOCK_ROWS),
            aligned(STRIP, BLOCK_ROWS),
        )


def aligned(*shape: int) -> Floats:
    """Zeros that start on a cache line, so that no vector load straddles two. A tile may reach a
    strip past their end."""
    size = math.prod(shape)
    spare = np.zeros(size + 16 + STRIP, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


@inner
def pitch_for(count: int) -> int:
    return (count + STRIP - 1) // STRIP * STRIP


@inner
def forward(net: Net, inputs: Floats, rows: Indices, pitch: int) -> Pointer:
    """Run the first columns of `inputs[rows]` through the network. Returns [output, row]."""
    x = at(net.activations, 0)
    features = net.widths[0]
    for r in range(len(rows)):
        source = at(inputs, rows[r] * inputs.shape[1])
        for feature in range(features):
            x[feature * pitch + r] = source[feature]
    for r in range(len(rows), pitch):
        for feature in range(features):
            x[feature * pitch + r] = ZERO
    return propagate(net, pitch)


@inner
def propagate(net: Net, pitch: int) -> Pointer:
    """`forward`, from inputs that are already in `net.activations`."""
    x, w = at(net.activations, 0), at(net.parameters, 0)
    layers = len(net.widths) - 1
    for layer in range(layers):
        width, height = net.widths[layer], net.widths[layer + 1]
        y, activation = at(x, width * pitch), net.activation if layer < layers - 1 else LINEAR
        layer_outputs(y, w, x, height, width, pitch, activation)
        x, w = y, at(w, (width + 1) * height)
    return x


@inner
def backward(net: Net, gradient: Floats, outputs: Pointer, pitch: int, to_inputs: bool) -> Pointer:
    """Add to `gradient` what follows from the outputs' own, which is in `net.deltas[0]`.

    With `to_inputs`, returns the inputs' gradient as [input, row].
    """
    delta, earlier = at(net.deltas, 0), at(net.deltas, net.deltas.shape[1])
    scratch = at(net.scratch, 0)
    layers = len(net.widths) - 1
    end = 0
    for layer in range(layers):
        end += (net.widths[layer] + 1) * net.widths[layer + 1]

    x = outputs
    for layer in range(layers - 1, -1, -1):
        width, height = net.widths[layer], net.widths[layer + 1]
        x = at(x, -width * pitch)
        start = end - (width + 1) * height
        add_weight_gradient(at(gradient, start), delta, x, scratch, height, width, pitch)
        for r in range(pitch):
            scratch[r] = ONE  # the input that a bias multiplies; one line is too few to transpose
        add_weight_gradient(
            at(gradient, end - height), scratch, delta, scratch, _UNIT, height, pitch
        )
        if layer > 0 or to_inputs:
            w, activation = at(net.parameters, start), net.activation if layer > 0 else LINEAR
            input_deltas(earlier, w, delta, x, height, width, pitch, activation)
        delta, earlier, end = earlier, delta, start
    return delta


@inner
def input_slopes(net: Net, outputs: Pointer, pitch: int) -> Pointer:
    """What `backward` returns with `to_inputs`, at half the cost: no weight gets a gradient."""
    delta, earlier = at(net.deltas, 0), at(net.deltas, net.deltas.shape[1])
    x, w = outputs, at(net.parameters, len(net.parameters))
    for layer in range(len(net.widths) - 2, -1, -1):
        width, height = net.widths[layer], net.widths[layer + 1]
        x, w = at(x, -width * pitch), at(w, -(width + 1) * height)
        activation = net.activation if layer > 0 else LINEAR
        input_deltas(earlier, w, delta, x, height, width, pitch, activation)
        delta, earlier = earlier, delta
    return delta
