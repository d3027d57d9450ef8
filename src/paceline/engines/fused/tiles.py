"""Register tiles, written in LLVM's vector instructions, and the pointers they work on.

Activations are stored as [feature, row], with `pitch` floats from one feature to the next.
Vectors run along the rows and weights are broadcast, so weights need no padding or transposing.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.engines.fused.target import TARGET

# A float32 pointer inside a kernel. Unlike a slice of an array, it costs no reference counting.
Pointer = Any

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, TARGET.lanes)
_POINTER = types.CPointer(types.float32)


@intrinsic
def _at(_: Any, base: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, index = arguments
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [index])

    return _POINTER(base, types.intp), generate


# at(array or pointer, offset): the address of that float.
at: Callable[[Any, int], Pointer] = _at


class _Emitter:
    """Vector instructions, over an LLVM builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        name = f"llvm.fmuladd.v{TARGET.lanes}f32"
        self._fmuladd = cgutils.get_or_insert_function(builder.module, kind, name)

    def step(self, pointer: Any, index: Any, stride: Any = 1) -> Any:
        index, stride = (cgutils.intp_t(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def load(self, pointer: Any, kind: Any = _VECTOR) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        order = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
        return self.builder.shuffle_vector(first, second, order)

    def broadcast(self, pointer: Any) -> Any:
        single = self.builder.insert_element(_VECTOR(None), self.builder.load(pointer), _INT32(0))
        return self.shuffle(single, single, [0] * TARGET.lanes)

    def register(self, value: Any) -> Any:
        """A variable that LLVM will keep in a register."""
        return cgutils.alloca_once_value(self.builder, value)

    def accumulate(self, register: Any, left: Any, right: Any) -> None:
        total = self.builder.call(self._fmuladd, [left, right, self.builder.load(register)])
        self.builder.store(total, register)

    def totals(self, a: Any, b: Any, c: Any, d: Any) -> Any:
        """The sums of four vectors, as one vector of four."""

        def fold(first: Any, second: Any, kept: list[int], moved: list[int]) -> Any:
            # Shuffles that stay within groups of four lanes are the cheap ones.
            def spread(pattern: list[int]) -> list[int]:
                return [group + lane for group in range(0, n, 4) for lane in pattern]

            halves = (self.shuffle(first, second, spread(half)) for half in (kept, moved))
            return self.builder.fadd(*halves)

        n = TARGET.lanes
        pairs = [fold(*pair, [0, n, 1, n + 1], [2, n + 2, 3, n + 3]) for pair in ((a, b), (c, d))]
        sums = fold(pairs[0], pairs[1], [0, 1, n, n + 1], [2, 3, n + 2, n + 3])
        while n > 4:
            n //= 2
            low, high = (self.shuffle(sums, sums, list(range(i, i + n))) for i in (0, n))
            sums = self.builder.fadd(low, high)
        return sums


def product_tile(height: int) -> Callable[..., None]:
    """out[i, r] = bias[i * bias_stride] + sum over k of w[i * across + k * along] * x[k, r]

    for `height` values of i and one strip of rows. The two strides let the same tile run a
    layer forward, and backward with its weights transposed.
    """
    vectors = range(TARGET.product_vectors)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, bias, w, x, bias_stride, across, along, depth, pitch = arguments
        emit = _Emitter(builder)
        sums = [
            [emit.register(emit.broadcast(emit.step(bias, i, bias_stride))) for _ in vectors]
            for i in range(height)
        ]
        with cgutils.for_range(builder, depth) as loop:
            feature = emit.step(x, loop.index, pitch)
            rows = [emit.load(emit.step(feature, v, TARGET.lanes)) for v in vectors]
            for i in range(height):
                weight = emit.broadcast(emit.step(emit.step(w, i, across), loop.index, along))
                for v in vectors:
                    emit.accumulate(sums[i][v], weight, rows[v])
        for i in range(height):
            for v in vectors:
                place = emit.step(emit.step(out, i, pitch), v, TARGET.lanes)
                emit.store(builder.load(sums[i][v]), place)

    def tile(_, out, bias, w, x, bias_stride, across, along, depth, pitch):  # type: ignore[no-untyped-def]
        return types.void(*[_POINTER] * 4, *[types.intp] * 5), generate

    return intrinsic(tile)  # type: ignore[no-any-return]


def outer_tile(height: int, width: int) -> Callable[..., None]:
    """out[i * stride + j] += sum over rows r of delta[i, r] * x[j, r]

    for `height` values of i and `width` values of j, where `width` is 4 or 1.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, delta, x, stride, pitch = arguments
        emit = _Emitter(builder)
        zero = _VECTOR([0.0] * TARGET.lanes)
        sums = [[emit.register(zero) for _ in range(4)] for _ in range(height)]
        span = (cgutils.intp_t(0), pitch, cgutils.intp_t(TARGET.lanes))
        with cgutils.for_range_slice(builder, *span) as (row, _):
            deltas = [emit.load(emit.step(emit.step(delta, i, pitch), row)) for i in range(height)]
            for j in range(width):
                feature = emit.load(emit.step(emit.step(x, j, pitch), row))
                for i in range(height):
                    emit.accumulate(sums[i][j], deltas[i], feature)
        for i in range(height):
            totals = emit.totals(*map(builder.load, sums[i]))
            totals = emit.shuffle(totals, totals, list(range(width)))
            place = emit.step(out, i, stride)
            emit.store(builder.fadd(emit.load(place, totals.type), totals), place)

    def tile(_, out, delta, x, stride, pitch):  # type: ignore[no-untyped-def]
        return types.void(*[_POINTER] * 3, *[types.intp] * 2), generate

    return intrinsic(tile)  # type: ignore[no-any-return]
