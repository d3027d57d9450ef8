"""A convolution over a small grid, on one block of rows, as [feature, row].

At each cell the layer is a dense product of the filters with a window of the grid. One line of a
window lies together in the inputs, and so do its weights. So the register tile of the dense layers
does all three products, line by line, without copying windows. Lines are cut off at the grid's
edge, so padding costs nothing.

A network without such layers passes None for `shapes`. Numba then drops the bodies of `outputs` and
`backward` before it looks at them, and so compiles none of this file for an MLP.
"""

from typing import cast

import numpy as np

from paceline.engines.base import Indices
from paceline.engines.kernels import tiles
from paceline.engines.kernels.target import STRIP
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner

_ZERO, _ONE = np.float32(0), np.float32(1)
# These are NumPy scalars, as Numba compiles a function anew for each Python constant passed to it.
_STILL, _UNIT, _STRIP = (cast(int, np.intp(stride)) for stride in (0, 1, STRIP))
_HALF = STRIP // 2
_add_half_product = tiles.product_adder(_HALF)  # for a layer of few filters

Shape = tuple[int, ...]  # the fields of a GridShape


@inner
def outputs(
    shapes: Indices | None, layer: int, y: Pointer, weights: Pointer, x: Pointer, pitch: int
) -> None:
    """Compute the outputs `y` of the layer whose GridShape is `shapes[layer]`."""
    if shapes is not None:
        _outputs(_shape(shapes, layer), y, weights, x, pitch)


@inner
def backward(
    shapes: Indices | None,
    layer: int,
    places: tuple[Pointer, ...],
    pitch: int,
    to_weights: bool,
    to_inputs: bool,
) -> None:
    """Backpropagate `delta`, the gradient at the layer's outputs, which is overwritten.

    `places` is (earlier, gradient, weights, delta, x, scratch). With `to_weights` this adds to
    `gradient`, and with `to_inputs` it writes the gradient at the inputs `x` to `earlier`.
    """
    if shapes is not None:
        _backward(_shape(shapes, layer), places, pitch, to_weights, to_inputs)


@inner
def _shape(shapes: Indices, layer: int) -> Shape:
    s = shapes[layer]
    return s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8]


@inner
def _outputs(shape: Shape, y: Pointer, weights: Pointer, x: Pointer, pitch: int) -> None:
    _, _, first, planes, height, width, depth, filters, side = shape
    _copy_other_features(y, x, shape[0], shape[1], first, height * width * filters, pitch)
    biases = at(weights, planes * side * side * depth * filters)
    for cell in range(height * width):
        sums = at(y, (first + cell * filters) * pitch)
        for f in range(filters):
            line_of_sums, bias = at(sums, f * pitch), biases[f]
            for r in range(pitch):
                line_of_sums[r] = bias
        for line in range(planes * side):
            feature, weight, count = _window_line(shape, cell, line)
            w, sizes = at(weights, weight * filters), (filters, pitch, _UNIT, filters, pitch, count)
            for strip in range(0, pitch if count else 0, STRIP):
                _add_product((at(sums, strip), w, at(x, feature * pitch + strip)), sizes)
        for n in range(filters * pitch):
            sums[n] = _ZERO if sums[n] < _ZERO else sums[n]


@inner
def _backward(
    shape: Shape, places: tuple[Pointer, ...], pitch: int, to_weights: bool, to_inputs: bool
) -> None:
    earlier, gradient, weights, delta, x, scratch = places
    _, inputs, first, planes, height, width, depth, filters, side = shape
    if to_inputs:
        for n in range(inputs * pitch):
            earlier[n] = _ZERO
        grid_size = planes * height * width * depth
        _copy_other_features(earlier, delta, inputs, shape[0], first, grid_size, pitch)
    for cell in range(height * width):
        start = (first + cell * filters) * pitch
        slopes, activated = at(delta, start), at(x, inputs * pitch + start)
        for n in range(filters * pitch):
            slopes[n] = slopes[n] if activated[n] > _ZERO else _ZERO
        if to_weights:
            _add_gradient(shape, cell, (gradient, slopes, x, scratch), pitch)
        for line in range(planes * side if to_inputs else 0):
            feature, weight, count = _window_line(shape, cell, line)
            w, sizes = at(weights, weight * filters), (count, pitch, filters, _UNIT, pitch, filters)
            for strip in range(0, pitch, STRIP):
                _add_product((at(earlier, feature * pitch + strip), w, at(slopes, strip)), sizes)


@inner
def _add_gradient(shape: Shape, cell: int, places: tuple[Pointer, ...], pitch: int) -> None:
    """Add one cell's part to the gradient of the weights and biases. Vectors run along the filters.

    If the filters do not fill the last strip, its spare lanes add zeros to the weights that follow.
    A dense layer of the same network always comes later, so no other thread writes those.
    """
    gradient, slopes, x, transposed = places
    _, _, _, planes, _, _, depth, filters, side = shape
    biases = at(gradient, planes * side * side * depth * filters)
    one = at(transposed, STRIP * pitch)  # a bias is the weight of an input that is always 1
    one[0] = _ONE
    for strip in range(0, filters, STRIP):
        tiles.transpose((transposed, at(slopes, strip * pitch)), (pitch,))
        narrow = filters - strip <= _HALF
        for f in range(filters - strip, _HALF if narrow else STRIP):
            for r in range(pitch):
                transposed[r * STRIP + f] = _ZERO
        operands = (at(biases, strip), one, transposed)
        _add_to_gradient(operands, (_UNIT, filters, _STILL, _STILL, _STRIP, pitch), narrow)
        for line in range(planes * side):
            feature, weight, count = _window_line(shape, cell, line)
            operands = (at(gradient, weight * filters + strip), at(x, feature * pitch), transposed)
            _add_to_gradient(operands, (count, filters, pitch, _UNIT, _STRIP, pitch), narrow)


@inner
def _add_to_gradient(places: tuple[Pointer, ...], sizes: tuple[int, ...], narrow: bool) -> None:
    if narrow:
        _add_half_product(places, sizes)
    else:
        _add_product(places, sizes)


@inner
def _window_line(shape: Shape, cell: int, line: int) -> tuple[int, int, int]:
    """One line of the window around a cell, as far as it lies on the grid. Each plane has `side`
    lines. Returns the line's first input, that input's number in a filter, and its length."""
    _, _, first, _, height, width, depth, _, side = shape
    plane, row = line // side, cell // width + line % side - side // 2
    left = cell % width - side // 2
    start, stop = max(left, 0), min(left + side, width)
    count = (stop - start) * depth if 0 <= row < height else 0
    feature = first + ((plane * height + row) * width + start) * depth
    return feature, (line * side + start - left) * depth, count


@inner
def _add_product(places: tuple[Pointer, ...], sizes: tuple[int, ...]) -> None:
    """The register tile as a function, so that all three products share one copy of its code."""
    tiles.add_product(places, sizes)


@inner
def _copy_other_features(
    out: Pointer, source: Pointer, outs: int, sources: int, first: int, skipped: int, pitch: int
) -> None:
    """Copy the features on both sides of the grid, which is `skipped` features long in `out`."""
    for n in range(first * pitch):
        out[n] = source[n]
    later = at(source, (sources - outs) * pitch)
    for n in range((first + skipped) * pitch, outs * pitch):
        out[n] = later[n]
