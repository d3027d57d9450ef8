"""One block of rows through a network, forward and backward."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.fused.elementary import tanh
from paceline.engines.fused.target import BLOCK_ROWS, PANEL, STRIP, TARGET
from paceline.engines.fused.tiles import Pointer, at, outer_tile, product_tile
from paceline.jit import inner

ZERO, ONE = np.float32(0), np.float32(1)
# Numba would compile a function anew for each plain constant that it is called with.
_UNIT, _NO_STRIDE = cast(int, np.intp(1)), cast(int, np.intp(0))
LOSS_VECTORS = 6  # per-row values that a loss may keep

_TALL, _OUTER_TALL = TARGET.product_height, TARGET.outer_height
_product_tall, _product_two, _product_one = map(product_tile, (_TALL, 2, 1))
_outer_tall, _outer_flat = outer_tile(_OUTER_TALL, 4), outer_tile(1, 4)
_outer_tall_single, _outer_single = outer_tile(_OUTER_TALL, 1), outer_tile(1, 1)


class Net(NamedTuple):
    """One network and its working memory. Its shape is data, so one compilation serves all."""

    widths: NDArray[np.int64]
    relu: bool
    parameters: Floats
    activations: Floats  # of every layer, inputs first
    deltas: Floats  # two layers' worth: [2, widest * BLOCK_ROWS]
    vectors: Floats  # [2 + LOSS_VECTORS, BLOCK_ROWS]: zeros, ones, then the loss's own

    @classmethod
    def over(cls, parameters: Floats, widths: tuple[int, ...], activation: str) -> "Net":
        vectors = aligned(2 + LOSS_VECTORS, BLOCK_ROWS)
        vectors[1] = 1
        return cls(
            np.array(widths, np.int64),
            activation == "relu",
            parameters,
            aligned(sum(widths) * BLOCK_ROWS),
            aligned(2, max(widths[1:]) * BLOCK_ROWS),
            vectors,
        )


def aligned(*shape: int) -> Floats:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape))
    spare = np.zeros(size + 32, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


@inner
def pitch_for(count: int) -> int:
    return (count + STRIP - 1) // STRIP * STRIP


@inner
def _product(
    out: Pointer,
    bias: Pointer,
    w: Pointer,
    x: Pointer,
    bias_stride: int,
    across: int,
    along: int,
    height: int,
    depth: int,
    pitch: int,
) -> None:
    for strip in range(0, pitch, STRIP):
        rows = at(x, strip)
        i = 0
        while i < height:
            o, b, weights = at(out, i * pitch + strip), at(bias, i * bias_stride), at(w, i * across)
            if height - i >= _TALL:
                _product_tall(o, b, weights, rows, bias_stride, across, along, depth, pitch)
                i += _TALL
            elif height - i >= 2:
                _product_two(o, b, weights, rows, bias_stride, across, along, depth, pitch)
                i += 2
            else:
                _product_one(o, b, weights, rows, bias_stride, across, along, depth, pitch)
                i += 1


@inner
def _outer(out: Pointer, delta: Pointer, x: Pointer, height: int, width: int, pitch: int) -> None:
    for panel in range(0, width, PANEL):
        end = min(panel + PANEL, width)
        i = 0
        while i < height:
            tall = height - i >= _OUTER_TALL
            deltas = at(delta, i * pitch)
            j = panel
            while j < end:
                wide = end - j >= 4
                o, features = at(out, i * width + j), at(x, j * pitch)
                if tall and wide:
                    _outer_tall(o, deltas, features, width, pitch)
                elif wide:
                    _outer_flat(o, deltas, features, width, pitch)
                elif tall:
                    _outer_tall_single(o, deltas, features, width, pitch)
                else:
                    _outer_single(o, deltas, features, width, pitch)
                j += 4 if wide else 1
            i += _OUTER_TALL if tall else 1


@inner
def forward(net: Net, inputs: Floats, rows: Indices, pitch: int) -> Pointer:
    """Run `inputs[rows]` through the network; returns its outputs as [output, row]."""
    x = at(net.activations, 0)
    features = net.widths[0]
    for r in range(len(rows)):
        source = at(inputs, rows[r] * features)
        for feature in range(features):
            x[feature * pitch + r] = source[feature]
    for r in range(len(rows), pitch):
        for feature in range(features):
            x[feature * pitch + r] = ZERO

    w = at(net.parameters, 0)
    layers = len(net.widths) - 1
    for layer in range(layers):
        depth, height = net.widths[layer], net.widths[layer + 1]
        y, bias = at(x, depth * pitch), at(w, depth * height)
        _product(y, bias, w, x, _UNIT, depth, _UNIT, height, depth, pitch)
        if layer < layers - 1:
            if net.relu:
                for n in range(height * pitch):
                    y[n] = y[n] if y[n] > ZERO else ZERO
            else:
                for n in range(height * pitch):
                    y[n] = tanh(y[n])
        x, w = y, at(bias, height)
    return x


@inner
def backward(net: Net, gradient: Floats, outputs: Pointer, pitch: int) -> None:
    """Add to `gradient` what follows from the outputs' own, which is in `net.deltas[0]`."""
    delta, earlier = at(net.deltas, 0), at(net.deltas, net.deltas.shape[1])
    zeros, ones = at(net.vectors, 0), at(net.vectors, BLOCK_ROWS)
    layers = len(net.widths) - 1
    end = 0
    for layer in range(layers):
        end += (net.widths[layer] + 1) * net.widths[layer + 1]

    x = outputs
    for layer in range(layers - 1, -1, -1):
        width, height = net.widths[layer], net.widths[layer + 1]
        x = at(x, -width * pitch)
        start = end - (width + 1) * height
        _outer(at(gradient, start), delta, x, height, width, pitch)
        _outer(at(gradient, end - height), ones, delta, _UNIT, height, pitch)
        if layer > 0:
            w = at(net.parameters, start)
            _product(earlier, zeros, w, delta, _NO_STRIDE, _UNIT, width, width, height, pitch)
            if net.relu:
                for n in range(width * pitch):
                    earlier[n] = earlier[n] if x[n] > ZERO else ZERO
            else:
                for n in range(width * pitch):
                    earlier[n] *= ONE - x[n] * x[n]
        delta, earlier, end = earlier, delta, start
