"""Compiler passes for the checks that must change Numba's IR before code is generated."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import analysis, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.typed_passes import NopythonRewrites
from numba.extending import intrinsic

from paceline.envs.compiled.site import Site

# These functions may return their input array, yet Numba types their result as writable.
_FORGETFUL = {("ascontiguousarray", "numpy"), ("asfortranarray", "numpy")}


class Pass(FunctionPass):
    """A base class for passes. Numba's FunctionPass declares `__init__` abstract."""

    def __init__(self) -> None:
        super().__init__()


@intrinsic(prefer_literal=True)
def _require_value(_: Any, has_value: Any, name: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        message = f"the variable {name.literal_value!r} has no value yet"
        Site(context, builder).require(arguments[0], UnboundLocalError, message)
        return context.get_dummy_value()

    return types.none(types.boolean, name), generate


@register_pass(mutates_CFG=False, analysis_only=False)
class CheckVariables(Pass):
    """Raises UnboundLocalError where Numba would read an unassigned variable as zero. Each variable
    that might be read too early gets a flag, which assignments set and reads test."""

    _name = "paceline_check_variables"

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        first = blocks[min(blocks)]
        scope, top = first.scope, first.loc
        flags = {name: scope.make_temp(top) for name in _perhaps_read_first(blocks)}
        for block in blocks.values():
            body = []
            for statement in block.body:
                read = {variable.name for variable in _read_by(statement)}
                for name in sorted(read & flags.keys()):
                    body += _test(scope, flags[name], name, statement.loc)
                body.append(statement)
                if isinstance(statement, ir.Assign) and statement.target.name in flags:
                    body.append(_set(flags[statement.target.name], True, statement.loc))
            block.body = body
        first.body[:0] = [_set(flag, False, top) for flag in flags.values()]
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return bool(flags)


def _perhaps_read_first(blocks: Any) -> list[str]:
    """The user's variables that some path from the top reads before it assigns them."""
    uses = analysis.compute_use_defs(blocks)
    needed = {label: set(names) for label, names in uses.usemap.items()}  # at each block's entry
    has_grown = True
    while has_grown:
        has_grown = False
        for label, block in blocks.items():
            for target in block.terminator.get_targets():
                if more := needed[target] - uses.defmap[label] - needed[label]:
                    needed[label] |= more
                    has_grown = True
    return sorted(name for name in needed[min(blocks)] if name.isidentifier())


def _read_by(statement: Any) -> Any:
    if isinstance(statement, ir.Assign):
        value = statement.value
        if isinstance(value, ir.Var):
            return [value]
        return value.list_vars() if isinstance(value, ir.Inst) else []
    return [] if isinstance(statement, ir.Del) else statement.list_vars()


def _set(variable: Any, constant: Any, loc: Any) -> Any:
    return ir.Assign(ir.Const(constant, loc), variable, loc)


def _test(scope: Any, flag: Any, name: str, loc: Any) -> list[Any]:
    text = scope.make_temp(loc)
    return [_set(text, name, loc), *_call(_require_value, [flag, text], scope.make_temp(loc), loc)]


def _call(function: Any, arguments: list[Any], result: Any, loc: Any) -> list[Any]:
    called = result.scope.make_temp(loc)
    return [
        ir.Assign(ir.Global(function.__name__, function, loc), called, loc),
        ir.Assign(ir.Expr.call(called, arguments, (), loc), result, loc),
    ]


@intrinsic
def _as_writable_as(_: Any, source: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[1])

    is_read_only = isinstance(source, types.Array) and not source.mutable
    # If the memory layout differs, the result is a new array, which may be written to.
    result = array.copy(readonly=is_read_only and source.layout == array.layout)
    return result(source, array), generate


@register_pass(mutates_CFG=False, analysis_only=False)
class KeepReadOnly(Pass):
    """Keeps views of read-only arrays read-only, since environments share their array params."""

    _name = "paceline_keep_read_only"

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        for block in code.blocks.values():
            for statement in list(block.find_insts(ir.Assign)):
                value, loc = statement.value, statement.loc
                if ir_utils.guard(ir_utils.find_callname, code, value) in _FORGETFUL and value.args:
                    result, statement.target = statement.target, block.scope.make_temp(loc)
                    retype = _call(_as_writable_as, [value.args[0], statement.target], result, loc)
                    after = block.body.index(statement) + 1
                    block.body[after:after] = retype
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class FuseArrays(NopythonRewrites):
    """Numba's pass that fuses array expressions. It is skipped for a function with an integer
    array power, since fusing would hide the exponent from the check for negative values."""

    _name = "paceline_fuse_arrays"

    def run_pass(self, state: Any) -> bool:
        for step, signature in state.calltypes.items():
            result = getattr(signature, "return_type", None)
            is_whole = isinstance(result, types.Array) and isinstance(result.dtype, types.Integer)
            if is_whole and _is_power(step, state.typemap):
                return False
        return bool(super().run_pass(state))


def _is_power(expression: Any, typemap: Any) -> bool:
    if expression.op == "call":
        return getattr(typemap[expression.func.name], "typing_key", None) is np.power
    return expression.op == "binop" and expression.fn is operator.pow
