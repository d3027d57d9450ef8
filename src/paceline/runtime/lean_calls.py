"""Cheaper calls and views inside kernels.

Numba passes an array as seven words, and counts its references atomically. Over many rows that
costs nothing, but it would be most of a step of a single environment, as in an evaluation.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

Function = TypeVar("Function", bound=Callable[..., Any])


def merged_into_callers(function: Function) -> Function:
    """Make LLVM inline an `inner` function, so that its arguments are not copied at each call."""
    dispatcher: Any = function
    dispatcher.targetoptions["forceinline"] = True
    return function


@intrinsic
def _viewed(_: Any, table: Any, kind: Any) -> Any:
    if (table.dtype, table.ndim, table.layout) != (types.uint8, 2, "C"):
        return None
    result = table.copy(dtype=kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(table)(context, builder, values[0])
        view = context.make_array(result)(context, builder)
        rows, width = (builder.extract_value(source.shape, axis) for axis in range(2))
        size = width.type(context.get_abi_sizeof(view.data.type.pointee))
        data = builder.bitcast(source.data, view.data.type)
        shape, strides = [rows, builder.udiv(width, size)], [width, size]
        populate_array(view, data, shape, strides, size, source.meminfo)
        return impl_ret_borrowed(context, builder, result, view._getvalue())

    return result(table, kind), generate


@intrinsic
def _borrowed(_: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def without_counts(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                array.meminfo = array.meminfo.type(None)
                return array._getvalue()
            for index, member in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
                bare = without_counts(member, builder.extract_value(value, index))
                value = builder.insert_value(value, bare, index)
            return value

        return without_counts(arguments, values[0])

    return arguments(arguments), generate


# viewed(rows of bytes, type): `table.view(type)`, without its checks. The type's size must divide
# the length of a row.
viewed: Callable[[Any, type], Any] = _viewed
# borrowed(tuples of arrays and numbers): the same arrays, whose views Numba no longer counts. It is
# only for the arguments of a kernel, which Python keeps alive, and they must not be returned.
borrowed: Callable[[Any], Any] = _borrowed
