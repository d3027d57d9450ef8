"""Compiling the user's functions with every check on, so that an error gives its source line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numba
from numba.core import config, ir, ir_utils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import TypingError
from numba.core.typed_passes import NativeLowering, NopythonRewrites
from numba.core.untyped_passes import LiteralUnroll
from numba.extending import is_jitted, register_jitable
from numba.np import arrayobj

from paceline.envs.compiled.checks.lowering import CheckedLower
from paceline.envs.compiled.checks.passes import FuseArrays, check_variables, keep_read_only
from paceline.envs.compiled.checks.places import Place
from paceline.errors import EnvError

_MOST_REASON_LINES = 6
_SUBSET = "It can use numbers, arrays, tuples, math, most of NumPy, and functions that do the same."

# Where and why each function failed in the current compilation, with the innermost call first.
_refusals: dict[str, tuple[Place, str]] = {}


def checked(function: FunctionType) -> Any:
    """Wrap a function for Numba to compile on first use, with checks that raise as Python does."""
    return numba.njit(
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
        # Numba's error message for `a[:] = b` with unequal shapes takes four seconds to compile,
        # so a constant message replaces it. Numba 0.61 lacks this hook, and ignores it.
        usual_hook = getattr(arrayobj, "raise_with_shape_context", _refuse_shapes)
        arrayobj.raise_with_shape_context = _refuse_shapes
        # The option `boundscheck` does not reach into Numba's versions of NumPy's functions.
        usual_bounds, config.BOUNDSCHECK = config.BOUNDSCHECK, True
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
            arrayobj.raise_with_shape_context = usual_hook
            config.BOUNDSCHECK = usual_bounds


@register_jitable
def _refuse_shapes(source_shape: Any, target_shape: Any) -> None:
    raise ValueError("cannot assign an array to a slice of another shape")


@register_pass(mutates_CFG=False, analysis_only=False)
class _AddChecks(FunctionPass):
    """Adds the checks that change a function's IR before Numba infers its types."""

    _name = "paceline_add_checks"

    def __init__(self) -> None:  # Numba declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        # Numba compiles a nested function separately if it is passed as a value. Check it too.
        for block in code.blocks.values():
            for statement in block.find_insts(ir.Assign):
                read = statement.value
                is_function = isinstance(read, ir.Global) and is_jitted(read.value)
                if is_function and read.value._compiler.pipeline_class is not _Compiler:
                    read.value = checked(read.value.py_func)
        keep_read_only(code)
        check_variables(code.blocks)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "paceline_lowering"
    lowering_class = CheckedLower


class _Compiler(CompilerBase):
    """Numba's usual pipeline with the checks. It records why it refuses a function."""

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        replaced = {NativeLowering: _Lowering, NopythonRewrites: FuseArrays}
        passes.passes = [(replaced.get(usual, usual), title) for usual, title in passes.passes]
        passes.add_pass_after(_AddChecks, LiteralUnroll)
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
    """The first line of the function that Numba's error mentions, or else its `def`."""
    code = function.__code__
    loc: Any = getattr(error, "loc", None)
    name = re.escape(code.co_filename.replace("\\", "/").rpartition("/")[2])
    lines = [loc.line] if getattr(loc, "filename", None) == code.co_filename else []
    lines += map(int, re.findall(rf'(?:{name}(?:", line | \()|Raised from .*[Ll]ine )(\d+)', text))
    in_function = {line for _, _, line in code.co_lines()}
    line = next((line for line in lines if line in in_function), code.co_firstlineno)
    return Place(code.co_filename, line, code.co_name)


def _reason_in(text: str) -> str:
    """The start of Numba's error message, without its trace of files and compiler stages."""
    head = re.split(r"^\s*(?:File \"|During: |There are \d+ candidate)", text, flags=re.M)[0]
    lines = [
        line for line in head.splitlines() if line.strip() and not line.startswith("Failed in")
    ]
    return "\n".join(lines[:_MOST_REASON_LINES])
