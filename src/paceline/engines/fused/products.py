"""A layer's three matrix products, on one block of rows, each covered with tiles."""

from paceline.engines.fused import tiles
from paceline.engines.fused.target import STRIP, TARGET
from paceline.engines.fused.vectors import Pointer, at
from paceline.jit import inner

# A tile with few sums waits on each multiply-add, so what the tall ones leave goes by fours.
_TALL, _OUTER_TALL = TARGET.product_height, TARGET.outer_height
_HEIGHTS = (_TALL, 4, 2, 1)
_forward_tall, _forward_4, _forward_2, _forward_1 = map(tiles.forward_tile, _HEIGHTS)
_backward_tall, _backward_4, _backward_1 = map(tiles.backward_tile, (_TALL, 4, 1))
_gradient_tall, _gradient_4, _gradient_1 = map(tiles.gradient_tile, (_TALL, 4, 1))
_outer_tall, _outer_flat = tiles.outer_tile(_OUTER_TALL, 4), tiles.outer_tile(1, 4)
_outer_tall_single, _outer_single = tiles.outer_tile(_OUTER_TALL, 1), tiles.outer_tile(1, 1)
_tanh, _turn = tiles.tanh_tile(), tiles.turning_tile()
# With fewer outputs, turning a layer's inputs costs more than it saves.
_WORTH_TURNING = 16


@inner
def layer_outputs(
    y: Pointer, w: Pointer, x: Pointer, height: int, width: int, pitch: int, activation: int
) -> None:
    """y = activation(w x + bias), where the bias follows the weights [height, width]."""
    sizes = (width, pitch, activation)
    for strip in range(0, pitch, STRIP):
        i = 0
        while i < height:
            bias = at(w, height * width + i)
            places = (at(y, i * pitch + strip), bias, at(w, i * width), at(x, strip))
            if height - i >= _TALL:
                _forward_tall(places, sizes)
                i += _TALL
            elif height - i >= 4:
                _forward_4(places, sizes)
                i += 4
            elif height - i >= 2:
                _forward_2(places, sizes)
                i += 2
            else:
                _forward_1(places, sizes)
                i += 1
    if activation == tiles.TANH:
        _tanh((y,), (height * pitch,))


@inner
def input_deltas(
    earlier: Pointer,
    w: Pointer,
    delta: Pointer,
    x: Pointer,
    height: int,
    width: int,
    pitch: int,
    activation: int,
) -> None:
    """From the gradient at a layer's sums to that at the sums which its inputs `x` came from."""
    sizes = (width, height, pitch, activation)
    for strip in range(0, pitch, STRIP):
        j = 0
        while j < width:
            first = j * pitch + strip
            places = (at(earlier, first), at(x, first), at(w, j), at(delta, strip))
            if width - j >= _TALL:
                _backward_tall(places, sizes)
                j += _TALL
            elif width - j >= 4:
                _backward_4(places, sizes)
                j += 4
            else:
                _backward_1(places, sizes)
                j += 1


@inner
def add_weight_gradient(
    out: Pointer, delta: Pointer, x: Pointer, turned: Pointer, height: int, width: int, pitch: int
) -> None:
    """out[height, width] += delta x'. `turned` is room for STRIP * pitch floats."""
    sizes = (width, pitch)
    in_strips = width - width % STRIP if height >= _WORTH_TURNING else 0
    for strip in range(0, in_strips, STRIP):
        _turn((turned, at(x, strip * pitch)), (pitch,))
        i = 0
        while i < height:
            places = (at(out, i * width + strip), at(delta, i * pitch), turned)
            if height - i >= _TALL:
                _gradient_tall(places, sizes)
                i += _TALL
            elif height - i >= 4:
                _gradient_4(places, sizes)
                i += 4
            else:
                _gradient_1(places, sizes)
                i += 1

    i = 0
    while i < height:
        tall, j = height - i >= _OUTER_TALL, in_strips
        while j < width:
            wide = width - j >= 4
            places = (at(out, i * width + j), at(delta, i * pitch), at(x, j * pitch))
            if tall and wide:
                _outer_tall(places, sizes)
            elif wide:
                _outer_flat(places, sizes)
            elif tall:
                _outer_tall_single(places, sizes)
            else:
                _outer_single(places, sizes)
            j += 4 if wide else 1
        i += _OUTER_TALL if tall else 1
