"""Compiling the user's functions with every check on, so that a fault names its own line."""

import ctypes
import linecache
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import register_pass
from numba.core.errors import TypingError
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.extending import register_jitable
from numba.np import arrayobj

from paceline.envs.compiled.fields import Fields
from paceline.errors import EnvError

_MOST_REASON_LINES = 6
_SUBSET = "It can use numbers, arrays, tuples, math, most of NumPy, and functions that do the same."


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        linecache.checkcache(self.file)
        source = linecache.getline(self.file, self.line).strip()
        where = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{where}\n    {source}" if source else where


_places: list[Place] = []  # all from which compiled code can raise
_fault = threading.local()  # its `place` is where this thread's compiled code last raised
_refusals: dict[str, tuple[Place, str]] = {}  # by function, while compiling: the innermost first


def checked(function: FunctionType) -> Any:
    """Compile it when it is first needed. It raises where Python would, and nothing is cached."""
    return numba.jit(
        nopython=True,
        boundscheck=True,
        error_model="python",
        pipeline_class=_Compiler,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )(function)


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Turn Numba's refusal of a `checked` function into an error that has the user's line."""
    with global_compiler_lock:
        _refusals.clear()
        # Numba's own words for `a[:] = b` of unequal shapes take it four seconds to compile.
        # Its version 0.61 has no such hook, and so takes them.
        usual = getattr(arrayobj, "raise_with_shape_context", _refuse_shapes)
        arrayobj.raise_with_shape_context = _refuse_shapes
        try:
            yield
        except TypingError as error:
            if not _refusals:
                raise
            places, reasons = zip(*_refusals.values(), strict=True)
            lines = "\n".join(map(str, reversed(places)))
            raise EnvError(
                f"Numba cannot compile {name}.\n{lines}\n{reasons[0]}\n{_SUBSET}"
            ) from error.with_traceback(None)
        finally:
            arrayobj.raise_with_shape_context = usual


def describe_fault(error: Exception) -> str:
    """Of an error that compiled code has just raised in this thread."""
    place, text = vars(_fault).pop("place", None), f"{type(error).__name__}: {error}".rstrip(": ")
    return f"It raised {text}" + (f"\n{place}" if place else "")


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _note_fault(place: int) -> None:
    _fault.place = _places[place]


@register_jitable
def _refuse_shapes(given: Any, wanted: Any) -> None:
    raise ValueError("cannot assign an array to a slice of another shape")


class _Lower(Lower):
    """Has each way out by an error note its line, which costs the other ways nothing."""

    def lower_inst(self, inst: Any) -> None:
        builder = self.builder
        value: Any = getattr(inst, "value", None)
        first, count = builder.block, len(builder.function.blocks)
        if isinstance(inst, ir.SetAttr) and isinstance(self.typeof(inst.target.name), Fields):
            fields, address = self.typeof(inst.target.name), self.loadvar(inst.target.name)
            given = self.typeof(value.name), self.loadvar(value.name)
            fields.store(self.context, builder, address, inst.attr, *given)
        else:
            super().lower_inst(inst)
        called = self.typeof(value.func.name) if getattr(value, "op", None) == "call" else None
        owner = getattr(getattr(called, "typing_key", None), "__self__", None)
        if isinstance(owner, np.random.RandomState | random.Random):
            raise TypingError("No seed or checkpoint reaches that generator. Draw from rng.")
        is_helper = isinstance(called, types.Dispatcher | types.RecursiveCall)  # notes its own
        if is_helper or isinstance(inst, ir.Return) or isinstance(value, ir.Yield):
            return
        for block in (first, *builder.function.blocks[count:]):
            if isinstance(block.terminator, llvm.Ret):
                with builder.goto_block(block):
                    self._note(Place(inst.loc.filename, inst.loc.line, self.fndesc.qualname))

    def _note(self, place: Place) -> None:
        address = cgutils.intp_t(ctypes.cast(_note_fault, ctypes.c_void_p).value)
        kind = llvm.FunctionType(llvm.VoidType(), [cgutils.intp_t]).as_pointer()
        self.builder.call(self.builder.inttoptr(address, kind), [cgutils.intp_t(len(_places))])
        _places.append(place._replace(function=place.function.rpartition(".")[2]))


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "paceline_lowering"
    lowering_class = _Lower


class _Compiler(CompilerBase):
    """Numba's usual pipeline with `_Lower`. It records why it refuses a function."""

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.passes = [(_Lowering if p is NativeLowering else p, t) for p, t in passes.passes]
        passes.finalize()
        return [passes]

    def compile_extra(self, func: FunctionType) -> Any:
        try:
            return super().compile_extra(func)
        except Exception as error:  # what Numba does not support can raise anything
            text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            _refusals[func.__qualname__] = _place_in(func, error, text), _reason_in(text)
            raise TypingError(text) from None


def _place_in(function: FunctionType, error: Exception, text: str) -> Place:
    """The first of the function's lines that Numba mentions."""
    code = function.__code__
    loc: Any = getattr(error, "loc", None)
    name = re.escape(code.co_filename.replace("\\", "/").rpartition("/")[2])
    lines = [loc.line] if getattr(loc, "filename", None) == code.co_filename else []
    lines += map(int, re.findall(rf'(?:{name}(?:", line | \()|Raised from .*[Ll]ine )(\d+)', text))
    own = {line for _, _, line in code.co_lines()}
    line = next((line for line in lines if line in own), code.co_firstlineno)
    return Place(code.co_filename, line, code.co_name)


def _reason_in(text: str) -> str:
    """Numba's first words, without its account of where it was."""
    words = re.split(r"^\s*(?:File \"|During: |There are \d+ candidate)", text, flags=re.M)[0]
    lines = [own for own in words.splitlines() if own.strip() and not own.startswith("Failed in")]
    return "\n".join(lines[:_MOST_REASON_LINES])
