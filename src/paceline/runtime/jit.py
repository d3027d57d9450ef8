"""Numba decorators for Paceline's kernels, which are compiled once for all shapes and cached."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.types.containers import BaseNamedTuple
from numba.extending import overload_method

from paceline.runtime.kernel_cache import open_cache
from paceline.runtime.linking import LinkOnlyCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

_INNER = {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "_nrt": False,
    "pipeline_class": LinkOnlyCompiler,
}


class _Kernel(CPUDispatcher):
    """A cached function for Python to call. Kernels that call it get a copy that is cheaper to
    compile, since it needs no machine code of its own."""

    def __init__(self, function: Any, nogil: bool, fastmath: object) -> None:
        options = {"fastmath": fastmath, "_nrt": True}
        self._for_kernels = numba.njit(**_INNER | options)(function)
        options |= {"nopython": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
        super().__init__(function, targetoptions=options | {"nogil": nogil})
        self._cache = open_cache(function)

    def compile(self, sig: Any) -> Any:
        with global_compiler_lock, self._cache.turn:
            return super().compile(sig)

    @property
    def _numba_type_(self) -> Any:
        return self._for_kernels._numba_type_


def kernel(
    *, nogil: bool = False, variant: str = "", reorder_sums: bool = False
) -> Callable[[Function], Function]:
    """Compile a function that Python calls. Each `variant` name gets a separate cache entry."""

    def decorate(function: Function) -> Function:
        function.__qualname__ += variant
        return cast(Function, _Kernel(function, nogil, {"reassoc"} if reorder_sums else False))

    return decorate


def inner(function: Function) -> Function:
    """Compile a function that only kernels call, without the wrappers that Python would need.

    Reference counting is off, since threads would contend for the counts. So the function must not
    make or return an array, nor call a function that does.
    """
    return cast(Function, numba.njit(**_INNER)(function))


def inner_with_arrays(function: Function) -> Function:
    """Compile a function that only kernels call, and that may make and return arrays."""
    return cast(Function, numba.njit(**_INNER | {"_nrt": True})(function))


def compiled_method(declaration: Function) -> Function:
    """Mark a protocol's method as one that kernels may call on any NamedTuple that has it.

    Numba then compiles such a kernel once for each class, with that class's method inside.
    """
    return _declare_method(declaration, jit_options=_INNER)


def inlined_method(declaration: Function) -> Function:
    """Like `compiled_method`, for a short method that becomes a part of its caller.

    It may make arrays if the caller may. LLVM optimises a function together with all that it calls,
    so a function of its own would add to the time of compiling.
    """
    return _declare_method(declaration, inline="always")


def _declare_method(declaration: Function, **settings: Any) -> Function:
    @wraps(declaration)
    def find(self: Any, *_: Any) -> Any:
        return getattr(self.instance_class, declaration.__name__, None)

    overload_method(BaseNamedTuple, declaration.__name__, strict=False, **settings)(find)
    return declaration
