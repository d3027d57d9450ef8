"""Helpers for generating LLVM code while Numba compiles a function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils


class Value(NamedTuple):
    """A value in generated code: its Numba `type`, and the LLVM value (`code`) that holds it."""

    type: Any
    code: Any


class Site(NamedTuple):
    """The point at which LLVM code is being generated. Its methods emit code to run later."""

    context: Any
    builder: Any

    def require(self, condition: Any, error: type[Exception], message: str) -> None:
        """Emit code that raises `error` unless `condition` holds."""
        with cgutils.if_unlikely(self.builder, self.builder.not_(condition)):
            self.context.call_conv.return_user_exc(self.builder, error, (message,))

    @contextmanager
    def on_errors(self, add_code: Callable[[], None]) -> Iterator[None]:
        """Call `add_code` to emit code at each error exit that is generated within the `with`."""
        blocks = self.builder.function.blocks
        first, count = self.builder.block, len(blocks)
        yield
        for block in (first, *blocks[count:]):
            if isinstance(block.terminator, llvm.Ret):
                with self.builder.goto_block(block):
                    add_code()

    def cast(self, value: Value, wanted: Any) -> Any:
        return self.context.cast(self.builder, value.code, value.type, wanted)

    def struct(self, value: Value) -> Any:
        """Access by name to the members of an array's struct, such as `data` and `nitems`."""
        return self.context.make_helper(self.builder, value.type, value.code)

    def shape(self, array: Value) -> list[Any]:
        return list(cgutils.unpack_tuple(self.builder, self.struct(array).shape))

    def items(self, value: Value) -> list[Value]:
        """The items of a tuple, or `[value]` if it is not a tuple."""
        if not isinstance(value.type, types.BaseTuple):
            return [value]
        return list(map(Value, value.type, cgutils.unpack_tuple(self.builder, value.code)))

    def call(self, function: Any, *arguments: Value) -> Any:
        """Emit a call of Numba's implementation of a builtin or an operator."""
        typing, kinds = self.context.typing_context, [argument.type for argument in arguments]
        kind = typing.resolve_value_type(function)
        signature = kind.get_call_type(typing, tuple(kinds), {})
        if signature is None:
            raise TypeError(f"There is no {function.__name__} for {kinds}.")
        codes = list(map(self.cast, arguments, signature.args))
        return self.context.get_function(kind, signature)(self.builder, codes)

    def call_c(self, name: str, result: Any, *arguments: Any) -> Any:
        """Emit a call of a function of Python's C API, or of an LLVM intrinsic."""
        kind = llvm.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)
