"""One block of rows through a network, forward and backward."""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import DENSE, GRID_CONVOLUTION, LAYER_NORM, GridShape, LayerTable
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels import convolution, layer_norm
from paceline.engines.kernels.products import add_weight_gradient, input_deltas, layer_outputs
from paceline.engines.kernels.target import BLOCK_ROWS, STRIP
from paceline.engines.kernels.tiles import LINEAR, RELU, TANH
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner

ZERO, ONE = np.float32(0), np.float32(1)
# These are NumPy scalars, as Numba compiles a function anew for each Python constant passed to it.
_UNIT = cast(int, np.intp(1))
NOT_TO_INPUTS, TO_INPUTS = cast(bool, np.False_), cast(bool, np.True_)

# The kinds of layer that a Net can run, and the activations, as the numbers that kernels compare.
_KIND_CODES = {DENSE: 0, LAYER_NORM: 1, GRID_CONVOLUTION: 2}
_DENSE, _LAYER_NORM = _KIND_CODES[DENSE], _KIND_CODES[LAYER_NORM]
ACTIVATION_CODES = {"linear": LINEAR, "relu": RELU, "tanh": TANH}
# The columns of `Net.layers`.
_KIND, _ACTIVATION, _OFFSET = range(3)


class Net(NamedTuple):
    """One network and its working memory. Its layers are data, so all shapes share compiled code.

    Activations and their gradients ("deltas") are stored as [feature, row]. The `pitch` that many
    functions take is the distance between two features: the number of rows, with padding.
    """

    widths: NDArray[np.int64]  # of the input, then of each layer's output
    layers: NDArray[np.int64]  # [layer, 3]: its kind, its activation, its offset in `parameters`
    parameters: Floats  # the network's part of the flat vector
    activations: Floats  # the inputs, then each layer's outputs
    deltas: Floats  # [2, widest * BLOCK_ROWS]: for the layer at hand, and for the one before it
    # Working memory, as [line, BLOCK_ROWS]. The first STRIP lines (at least 8) are used by the
    # loss, and then by `backward`. The rest are for layer norm.
    scratch: Floats
    # For each layer, its GridShape if it is a convolution. None, if no layer is, gives the Net
    # another type, for which no code of convolutions is compiled.
    grids: NDArray[np.int64] | None

    @classmethod
    def over(cls, flat: Floats, network: LayerTable) -> "Net":
        """Run `network` on the model's `flat` vector of weights, which is shared and not copied."""
        widths, start = network.widths, network.span.start
        layers = [
            (_KIND_CODES[layer.kind], ACTIVATION_CODES[layer.activation], layer.offset - start)
            for layer in network.rows
        ]
        grids = None
        if GRID_CONVOLUTION in network.kinds:
            grids = np.zeros((len(layers), len(GridShape._fields)), np.int64)
            for shape, layer in zip(grids, network.rows, strict=True):
                shape[: len(layer.shape)] = layer.shape
        # A convolution reads its deltas in whole strips of filters, and so beyond the last.
        widest = max(widths) + (0 if grids is None else STRIP)
        return cls(
            np.array(widths, np.int64),
            np.array(layers, np.int64),
            flat[network.span],
            aligned(sum(widths) * BLOCK_ROWS),
            aligned(2, widest * BLOCK_ROWS),
            aligned(STRIP + layer_norm.SCRATCH_LINES, BLOCK_ROWS),
            grids,
        )

    @classmethod
    def for_outputs(cls, width: int) -> "Net":
        """A Net without layers, which gives a loss its working memory for `width` outputs."""
        widths, layers, nothing = (
            np.array([width], np.int64),
            np.zeros((0, 3), np.int64),
            aligned(0),
        )
        deltas, scratch = aligned(2, width * BLOCK_ROWS), aligned(STRIP, BLOCK_ROWS)
        return cls(widths, layers, nothing, nothing, deltas, scratch, None)


def aligned(*shape: int) -> Floats:
    """Zeros that start on a cache line, so that no vector load straddles two lines.

    Spare room follows them, because a kernel's last vector may reach past their end.
    """
    size = math.prod(shape)
    spare = np.zeros(size + 16 + STRIP, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


@inner
def pitch_for(count: int) -> int:
    """Round a number of rows up to a multiple of STRIP, the width that the vector code works on."""
    return (count + STRIP - 1) // STRIP * STRIP


@inner
def forward(net: Net, inputs: Floats, rows: Indices, pitch: int) -> Pointer:
    """Run the first columns of `inputs[rows]` through the network. Returns [output, row]."""
    for feature in range(net.widths[0]):
        x, source = at(net.activations, feature * pitch), at(inputs, feature)
        for r in range(len(rows)):
            x[r] = source[rows[r] * inputs.shape[1]]
        for r in range(len(rows), pitch):
            x[r] = ZERO
    return propagate(net, pitch)


@inner
def propagate(net: Net, pitch: int) -> Pointer:
    """Like `forward`, for inputs that are already at the start of `net.activations`."""
    x, spare = at(net.activations, 0), at(net.scratch, STRIP * BLOCK_ROWS)
    for layer in range(len(net.layers)):
        sizes = (net.widths[layer + 1], net.widths[layer], pitch)
        y, weights = (
            at(x, net.widths[layer] * pitch),
            at(net.parameters, net.layers[layer, _OFFSET]),
        )
        activation = net.layers[layer, _ACTIVATION]
        if net.layers[layer, _KIND] == _DENSE:
            layer_outputs(y, weights, x, sizes, activation)
        elif net.layers[layer, _KIND] == _LAYER_NORM:
            layer_norm.outputs(y, weights, x, spare, sizes, activation)
        else:
            convolution.outputs(net.grids, layer, y, weights, x, pitch)
        x = y
    return x


@inner
def backward(net: Net, gradient: Floats, outputs: Pointer, pitch: int, to_inputs: bool) -> Pointer:
    """Backpropagate from `net.deltas[0]`, the gradient at the outputs, and add to `gradient`.

    `gradient` is laid out like `net.parameters`, or is empty if the weights need none. With
    `to_inputs`, this returns the gradient at the network's inputs, as [input, row]. The delta that
    passes from layer to layer is the gradient before the activation function.
    """
    delta, earlier = at(net.deltas, 0), at(net.deltas, net.deltas.shape[1])
    scratch, spare = at(net.scratch, 0), at(net.scratch, STRIP * BLOCK_ROWS)
    x = outputs
    for layer in range(len(net.layers) - 1, -1, -1):
        width, height = net.widths[layer], net.widths[layer + 1]
        x, offset = at(x, -width * pitch), net.layers[layer, _OFFSET]
        weights, into = at(net.parameters, offset), at(gradient, offset)
        if net.layers[layer, _KIND] == _DENSE:
            into_biases = at(into, height * width)
            if len(gradient):
                add_weight_gradient(into, delta, x, scratch, (height, width, pitch))
            if layer > 0 or to_inputs:
                activation = net.layers[layer - 1, _ACTIVATION] if layer > 0 else LINEAR
                input_deltas(earlier, weights, delta, x, (height, width, pitch), activation)
        elif net.layers[layer, _KIND] == _LAYER_NORM:
            into_biases = at(into, width)
            layer_norm.standardize(earlier, x, spare, width, pitch)
            if len(gradient):
                layer_norm.add_gain_gradient(into, delta, earlier, width, pitch)
            layer_norm.input_deltas(earlier, weights, delta, spare, width, pitch)
        else:
            places = (earlier, into, weights, delta, x, scratch)
            onward = layer > 0 or to_inputs
            convolution.backward(net.grids, layer, places, pitch, len(gradient) > 0, onward)
            delta, earlier = earlier, delta
            continue
        if len(gradient):
            for r in range(pitch):
                scratch[r] = ONE  # a bias is the weight of an input that is always 1
            add_weight_gradient(into_biases, scratch, delta, scratch, (_UNIT, height, pitch))
        delta, earlier = earlier, delta
    return delta


@inner
def through_last_activation(net: Net, outputs: Pointer, pitch: int) -> None:
    """Turn `net.deltas[0]` from the gradient after the last layer's activation to that before."""
    deltas, count = at(net.deltas, 0), net.widths[-1] * pitch
    if net.layers[-1, _ACTIVATION] == RELU:
        for n in range(count):
            deltas[n] = deltas[n] if outputs[n] > ZERO else ZERO
    elif net.layers[-1, _ACTIVATION] == TANH:
        for n in range(count):
            deltas[n] *= ONE - outputs[n] * outputs[n]


@inner
def input_slopes(net: Net, outputs: Pointer, pitch: int) -> Pointer:
    """Backpropagate to the inputs only. Skipping the weights' gradient halves the cost."""
    return backward(net, net.parameters[:0], outputs, pitch, TO_INPUTS)
