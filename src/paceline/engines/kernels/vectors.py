"""Pointers for kernels, and vector instructions over an LLVM builder."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A float32 pointer inside a kernel. Unlike a slice of an array, it costs no reference counting.
Pointer = Any
Tile = Callable[..., None]

_FLOAT, _INT32, _ZERO = ir.FloatType(), ir.IntType(32), cgutils.intp_t(0)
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


def inlined(width: int, pointers: int, numbers: int) -> Callable[[Tile], Tile]:
    """Turn a code generator, `generate(emitter, *arguments)`, into a function that kernels inline.
    The function takes two tuples: `pointers` float pointers, and `numbers` integers."""

    def decorate(generate: Tile) -> Tile:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            values = [value for both in arguments for value in cgutils.unpack_tuple(builder, both)]
            generate(Emitter(builder, width), *values)

        def typed(_: Any, addresses: Any, sizes: Any) -> Any:
            groups = types.UniTuple(_POINTER, pointers), types.UniTuple(types.intp, numbers)
            return types.void(*groups), lower

        return intrinsic(typed)  # type: ignore[no-any-return]

    return decorate


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, of floats or of vectors: one instruction where the processor has it."""
    name = f"v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "f32"
    kind = ir.FunctionType(a.type, [a.type] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.{name}")
    return builder.call(function, [a, b, c])


class Emitter:
    """Emits LLVM instructions on vectors of `width` floats, which may span several registers."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        self.vector = ir.VectorType(_FLOAT, width)

    def loop(self, stop: Any, step: int = 1, start: Any = _ZERO) -> Any:
        """Emit a loop. The context yields its counter, and how many iterations came before."""
        return cgutils.for_range_slice(self.builder, start, stop, cgutils.intp_t(step))

    def step(self, pointer: Any, index: Any, stride: Any = 1) -> Any:
        index, stride = (cgutils.intp_t(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def load(self, pointer: Any, width: int | None = None) -> Any:
        kind = ir.VectorType(_FLOAT, width or self.width)
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        order = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
        return self.builder.shuffle_vector(first, second, order)

    def broadcast(self, pointer: Any) -> Any:
        value = self.builder.load(pointer)
        single = self.builder.insert_element(self.vector(None), value, _INT32(0))
        return self.shuffle(single, single, [0] * self.width)

    def register(self, value: Any) -> Any:
        """A variable that LLVM will keep in registers."""
        return cgutils.alloca_once_value(self.builder, value)

    def accumulate(self, register: Any, left: Any, right: Any) -> None:
        total = multiply_add(self.builder, left, right, self.builder.load(register))
        self.builder.store(total, register)

    def joined(self, parts: list[Any]) -> Any:
        """Concatenate vectors. Their number must be a power of two."""
        while len(parts) > 1:
            lanes = list(range(2 * parts[0].type.count))
            parts = [self.shuffle(parts[i], parts[i + 1], lanes) for i in range(0, len(parts), 2)]
        return parts[0]

    def transposed(self, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
        """Treat four vectors as the rows of a matrix, and transpose each 4 x 4 block of it."""
        (ab_low, ab_high), (cd_low, cd_high) = self._zip(a, b, 1), self._zip(c, d, 1)
        return [*self._zip(ab_low, cd_low, 2), *self._zip(ab_high, cd_high, 2)]

    def totals(self, a: Any, b: Any, c: Any, d: Any) -> Any:
        """The sums of four vectors, as one vector of four."""
        add = self.builder.fadd
        sums = add(*self._zip(add(*self._zip(a, b, 1)), add(*self._zip(c, d, 1)), 2))
        while (half := sums.type.count // 2) >= 4:
            sums = add(*(self.shuffle(sums, sums, list(range(i, i + half))) for i in (0, half)))
        return sums

    def _zip(self, first: Any, second: Any, run: int) -> list[Any]:
        """Interleave two vectors, `run` lanes at a time, within each group of four lanes.

        The first result takes the low half of each group, and the second the high half. Shuffles
        that stay within such groups are the cheap ones.
        """
        n = self.width
        pattern = [0, n, 1, n + 1] if run == 1 else [0, 1, n, n + 1]
        low = [group + lane for group in range(0, n, 4) for lane in pattern]
        return [self.shuffle(first, second, [lane + half for lane in low]) for half in (0, 2)]
