"""Acting on a single row, as an evaluation or an agent does.

The usual tiles run their vectors along the rows, so a single row wastes all lanes but one. Here
they run along a layer's outputs, over a transposed copy of the weights. Every sum has the same
order as in those tiles, so the results have the same bits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import DENSE, LayerTable
from paceline.engines.base import Floats
from paceline.engines.kernels import tiles
from paceline.engines.kernels.layers import ACTIVATION_CODES, aligned
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.vectors import Emitter, Tile, at, inlined
from paceline.engines.normalizer import standardized
from paceline.runtime.jit import inner
from paceline.runtime.lean_calls import merged_into_callers

# How many outputs a tile covers. A wide one has enough sums to hide the latency of a multiply-add.
# A narrow one saves a small head from filling the cache with padding.
_WIDE, _NARROW = 64, TARGET.lanes
# The columns of `LoneRow.layers`.
_INPUTS, _OUTPUTS, _ACTIVATION, _TILE = range(4)


class LoneRow(NamedTuple):
    """A network of dense layers, laid out for one row. Any other network gets no `layers`."""

    layers: NDArray[np.int64]  # [layer, 4]
    weights: Floats  # tile after tile, each as [the biases and then each input, output]
    activations: Floats  # [2, widest]: a layer's inputs and its outputs
    outputs: Floats  # [1, outputs]

    @classmethod
    def shaped_like(cls, network: LayerTable) -> "LoneRow":
        layers, size, widest = [], 0, 0
        if all(layer.kind == DENSE for layer in network.rows):
            widths = network.widths
            for layer, inputs, outputs in zip(network.rows, widths, widths[1:], strict=False):
                tile = _WIDE if outputs > _NARROW else _NARROW
                layers.append((inputs, outputs, ACTIVATION_CODES[layer.activation], tile))
                size += (1 + inputs) * math.ceil(outputs / tile) * tile
            widest = math.ceil(max(widths) / _WIDE) * _WIDE
        table = np.array(layers, np.int64).reshape(-1, 4)
        return cls(table, aligned(size), aligned(2, widest), aligned(1, network.widths[-1]))

    def load(self, flat: Floats, network: LayerTable) -> None:
        """Copy the network's weights from the model's `flat` vector."""
        rest = self.weights
        for layer, (inputs, outputs, _, tile) in zip(
            network.rows, self.layers.tolist(), strict=False
        ):
            tensors = flat[layer.offset : layer.offset + outputs * (inputs + 1)]
            matrix, biases = tensors[:-outputs].reshape(outputs, inputs), tensors[-outputs:]
            for first in range(0, outputs, tile):
                block = rest[: (1 + inputs) * tile].reshape(-1, tile)
                block[0, : outputs - first] = biases[first : first + tile]
                block[1:, : outputs - first] = matrix[first : first + tile].T
                rest = rest[block.size :]


def _tile(width: int) -> Tile:
    """y[j] = max(least, w[0, j] + sum over k of x[k] * w[1 + k, j]), as in `tiles.forward`."""

    @inlined(width, pointers=3, numbers=2)
    def tile(emit: Emitter, y: Any, w: Any, x: Any, depth: Any, activation: Any) -> None:
        builder, total = emit.builder, emit.register(emit.load(w))
        with emit.loop(depth) as (k, _):
            weights = emit.load(emit.step(emit.step(w, width), k, width))
            emit.accumulate(total, weights, emit.broadcast(emit.step(x, k)))
        is_relu = builder.icmp_signed("==", activation, activation.type(tiles.RELU))
        least = builder.select(is_relu, emit.vector(0.0), emit.vector(-math.inf))
        sums = builder.load(total)
        emit.store(builder.select(builder.fcmp_ordered(">", least, sums), least, sums), y)

    return tile


_wide_tile, _narrow_tile = _tile(_WIDE), _tile(_NARROW)


@merged_into_callers
@inner
def forward_lone_row(net: LoneRow, features: Floats, scaling: Floats) -> None:
    """Standardise the first row of `features`, and fill in `net.outputs`."""
    x, y = at(net.activations, 0), at(net.activations, net.activations.shape[1])
    for column in range(features.shape[1]):
        x[column] = standardized(features[0, column], scaling, column)
    weights = at(net.weights, 0)
    for layer in range(len(net.layers)):
        inputs, outputs = net.layers[layer, _INPUTS], net.layers[layer, _OUTPUTS]
        activation, tile = net.layers[layer, _ACTIVATION], net.layers[layer, _TILE]
        first = 0
        while first < outputs:
            if tile == _WIDE:
                _wide_tile((at(y, first), weights, x), (inputs, activation))
            else:
                _narrow_tile((at(y, first), weights, x), (inputs, activation))
            first, weights = first + tile, at(weights, (1 + inputs) * tile)
        if activation == tiles.TANH:
            tiles.tanh((y,), (outputs,))
        x, y = y, x
    for column in range(net.outputs.shape[1]):
        net.outputs[0, column] = x[column]
