"""A dense layer's three matrix products, on one block of rows, each covered with register tiles.

The weights `w` are [height, width]: outputs by inputs. Activations and deltas are [feature, row],
with `pitch` floats from one feature to the next.
"""

from paceline.engines.kernels import tiles
from paceline.engines.kernels.target import STRIP, TARGET
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner

_OUTER_TALL = TARGET.outer_height
_outer_tall, _outer_flat = tiles.outer_tile(_OUTER_TALL, 4), tiles.outer_tile(1, 4)
_outer_tall_single, _outer_single = tiles.outer_tile(_OUTER_TALL, 1), tiles.outer_tile(1, 1)
# In a layer with fewer outputs than this, transposing the inputs costs more than it saves.
_WORTH_TRANSPOSING = 16

Sizes = tuple[int, int, int]  # a layer's height and width, and the pitch


@inner
def layer_outputs(y: Pointer, w: Pointer, x: Pointer, sizes: Sizes, activation: int) -> None:
    """y = activation(w x + bias), where the bias follows the weights [height, width]."""
    height, width, pitch = sizes
    for strip in range(0, pitch, STRIP):
        places = (at(y, strip), at(w, height * width), w, at(x, strip))
        tiles.forward(places, (height, width, pitch, activation))
    if activation == tiles.TANH:
        tiles.tanh((y,), (height * pitch,))


@inner
def input_deltas(
    earlier: Pointer, w: Pointer, delta: Pointer, x: Pointer, sizes: Sizes, activation: int
) -> None:
    """Backpropagate `delta` through the weights and the previous layer's `activation`.

    `x` is that layer's output, and `earlier` receives the gradient before its activation.
    """
    height, width, pitch = sizes
    for strip in range(0, pitch, STRIP):
        places = (at(earlier, strip), at(x, strip), w, at(delta, strip))
        tiles.backward(places, (width, height, pitch, activation))


@inner
def add_weight_gradient(
    out: Pointer, delta: Pointer, x: Pointer, transposed: Pointer, sizes: Sizes
) -> None:
    """Add delta times x transposed to out[height, width].

    `transposed` is working memory of STRIP * pitch floats.
    """
    height, width, pitch = sizes
    in_strips = width - width % STRIP if height >= _WORTH_TRANSPOSING else 0
    for strip in range(0, in_strips, STRIP):
        tiles.transpose((transposed, at(x, strip * pitch)), (pitch,))
        places = (at(out, strip), delta, transposed)
        tiles.add_product(places, (height, width, pitch, 1, STRIP, pitch))

    i = 0
    while i < height:
        tall, j = height - i >= _OUTER_TALL, in_strips
        while j < width:
            wide = width - j >= 4
            places = (at(out, i * width + j), at(delta, i * pitch), at(x, j * pitch))
            if tall and wide:
                _outer_tall(places, (width, pitch))
            elif wide:
                _outer_flat(places, (width, pitch))
            elif tall:
                _outer_tall_single(places, (width, pitch))
            else:
                _outer_single(places, (width, pitch))
            j += 4 if wide else 1
        i += _OUTER_TALL if tall else 1
