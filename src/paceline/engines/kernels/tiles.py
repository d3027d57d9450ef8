"""Register tiles, written in LLVM's vector instructions.

A tile computes a small rectangle of a matrix product while all its sums stay in vector registers.
A strip is the STRIP floats that one line of a tile covers. Activations are stored as [feature,
row], with `pitch` floats from one feature to the next. Vectors run along the rows and weights are
broadcast, so weights need no padding or transposing.
"""

import math
from collections.abc import Callable
from typing import Any

from paceline.engines.kernels.elementary import emit_tanh
from paceline.engines.kernels.target import STRIP, TARGET
from paceline.engines.kernels.vectors import Emitter, Tile, inlined, multiply_add

LINEAR, RELU, TANH = range(3)
# A tile with few sums stalls on the latency of each multiply-add. So lines that do not fill a tile
# of full height are done four at a time where possible, and only then by twos and ones.
_HEIGHTS = sorted({TARGET.product_height, 4, 2, 1}, reverse=True)


def _product(emit: Emitter, starts: list[Any], left: Any, right: Any, depth: Any) -> list[Any]:
    """For each i: starts[i] + sum over k of w[i * across + k * along] * x[k * pitch : + STRIP]"""
    (w, across, along), (x, pitch) = left, right
    sums = [emit.register(start) for start in starts]
    with emit.loop(depth) as (k, _):
        strip = emit.load(emit.step(x, k, pitch))
        for i, total in enumerate(sums):
            weight = emit.broadcast(emit.step(emit.step(w, i, across), k, along))
            emit.accumulate(total, weight, strip)
    return [emit.builder.load(total) for total in sums]


def _cover(emit: Emitter, count: Any, tile: Callable[[Any, int], None]) -> None:
    """Emit `tile(first, height)` over `count` lines, the tallest tiles first."""
    builder, done = emit.builder, count.type(0)
    for height in _HEIGHTS:
        stop = builder.sub(count, builder.urem(builder.sub(count, done), count.type(height)))
        with emit.loop(stop, height, done) as (first, _):
            tile(first, height)
        done = stop


def _is(builder: Any, activation: Any, kind: int) -> Any:
    return builder.icmp_signed("==", activation, activation.type(kind))


@inlined(STRIP, pointers=4, numbers=4)
def forward(emit: Emitter, *arguments: Any) -> None:
    """y[i, r] = max(least, bias[i] + sum over k of w[i, k] * x[k, r]), for a strip of rows.

    `least` is 0 for RELU, and otherwise minus infinity.
    """
    y, bias, w, x, outputs, depth, pitch, activation = arguments
    builder, zero, never = emit.builder, emit.vector(0.0), emit.vector(-math.inf)

    def tile(first: Any, height: int) -> None:
        biases = [emit.broadcast(emit.step(emit.step(bias, first), i)) for i in range(height)]
        sums = _product(emit, biases, (emit.step(w, first, depth), depth, 1), (x, pitch), depth)
        least = builder.select(_is(builder, activation, RELU), zero, never)
        for i, total in enumerate(sums):
            value = builder.select(builder.fcmp_ordered(">", least, total), least, total)
            emit.store(value, emit.step(emit.step(y, first, pitch), i, pitch))

    _cover(emit, outputs, tile)


@inlined(STRIP, pointers=1, numbers=1)
def tanh(emit: Emitter, y: Any, count: Any) -> None:
    """y = tanh(y), for whole strips. It needs too many registers to be part of `forward`."""
    with emit.loop(count, STRIP) as (n, _):
        emit.store(emit_tanh(emit.builder, emit.load(emit.step(y, n))), emit.step(y, n))


@inlined(STRIP, pointers=4, numbers=4)
def backward(emit: Emitter, *arguments: Any) -> None:
    """earlier[j, r] = activation'(at x[j, r]) * sum over k of w[k, j] * delta[k, r]
    for a strip of rows r."""
    earlier, x, w, delta, width, depth, pitch, activation = arguments
    builder, zero, one = emit.builder, emit.vector(0.0), emit.vector(1.0)
    slopes: dict[int, Callable[[Any, Any], Any]] = {
        LINEAR: lambda d, y: d,
        RELU: lambda d, y: builder.select(builder.fcmp_ordered(">", y, zero), d, zero),
        TANH: lambda d, y: builder.fmul(d, multiply_add(builder, builder.fneg(y), y, one)),
    }

    def tile(first: Any, height: int) -> None:
        weights = (emit.step(w, first), 1, width)
        sums = _product(emit, [zero] * height, weights, (delta, pitch), depth)
        source, target = emit.step(x, first, pitch), emit.step(earlier, first, pitch)
        for kind, through in slopes.items():
            with builder.if_then(_is(builder, activation, kind)):
                for j, total in enumerate(sums):
                    activated = emit.load(emit.step(source, j, pitch))
                    emit.store(through(total, activated), emit.step(target, j, pitch))

    _cover(emit, width, tile)


def _add_product(emit: Emitter, *arguments: Any) -> None:
    """out[i * stride + j] += sum over k of a[i * across + k * along] * b[k * pitch + j]

    for a strip of j. The sum is made first, so it does not depend on what `out` held.
    """
    out, a, b, count, stride, across, along, pitch, depth = arguments

    def tile(first: Any, height: int) -> None:
        zeros, lines = [emit.vector(0.0)] * height, emit.step(a, first, across)
        for i, total in enumerate(_product(emit, zeros, (lines, across, along), (b, pitch), depth)):
            place = emit.step(emit.step(out, first, stride), i, stride)
            emit.store(emit.builder.fadd(emit.load(place), total), place)

    _cover(emit, count, tile)


def product_adder(width: int) -> Tile:
    """`_add_product` as a tile, for strips of this width."""
    return inlined(width, pointers=3, numbers=6)(_add_product)


add_product = product_adder(STRIP)


@inlined(TARGET.lanes, pointers=2, numbers=1)
def transpose(emit: Emitter, transposed: Any, x: Any, pitch: Any) -> None:
    """transposed[r, j] = x[j, r], for a strip of inputs and all rows."""
    for first in range(0, STRIP, emit.width):
        with emit.loop(pitch, 4) as (row, _):
            inputs = range(first, first + emit.width)
            fours = [emit.load(emit.step(emit.step(x, j, pitch), row), 4) for j in inputs]
            rows = emit.transposed(*(emit.joined(fours[k::4]) for k in range(4)))
            for r, vector in enumerate(rows):
                emit.store(vector, emit.step(emit.step(transposed, row, STRIP), r * STRIP + first))


def outer_tile(height: int, width: int) -> Tile:
    """out[i * stride + j] += sum over rows r of delta[i, r] * x[j, r]

    for `height` values of i and `width` values of j, where `width` is 4 or 1. It ends by adding
    across lanes, which is slow, so it serves only what is too thin for `add_product`.
    """

    @inlined(TARGET.lanes, pointers=3, numbers=2)
    def tile(emit: Emitter, out: Any, delta: Any, x: Any, stride: Any, pitch: Any) -> None:
        sums = [[emit.register(emit.vector(0.0)) for _ in range(4)] for _ in range(height)]
        with emit.loop(pitch, emit.width) as (row, _):
            deltas = [emit.load(emit.step(emit.step(delta, i, pitch), row)) for i in range(height)]
            for j in range(width):
                feature = emit.load(emit.step(emit.step(x, j, pitch), row))
                for i in range(height):
                    emit.accumulate(sums[i][j], deltas[i], feature)
        for i in range(height):
            totals = emit.totals(*map(emit.builder.load, sums[i]))
            totals = emit.shuffle(totals, totals, list(range(width)))
            place = emit.step(out, i, stride)
            emit.store(emit.builder.fadd(emit.load(place, width), totals), place)

    return tile
