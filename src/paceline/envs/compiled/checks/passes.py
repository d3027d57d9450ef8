"""The checks that must change Numba's IR before code is generated."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import analysis, ir, ir_utils
from numba.core.compiler_machinery import register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.typed_passes import NopythonRewrites
from numba.extending import intrinsic

from paceline.envs.compiled.site import Site

# These functions may return their input array, yet Numba types their result as writable.
_FORGETFUL = {("ascontiguousarray", "numpy"), ("asfortranarray", "numpy")}


def check_variables(blocks: Any) -> None:
    """Raise UnboundLocalError where Numba would read an unassigned variable as zero. Each variable
    that might be read too early gets a flag, which assignments set and reads test."""
    first = blocks[min(blocks)]
    scope, top = first.scope, first.loc
    flags = {name: scope.make_temp(top) for name in _perhaps_unassigned(blocks)}
    for block in blocks.values():
        body = []
        for statement in block.body:
            read, loc = [variable.name for variable in statement.list_vars()], statement.loc
            assigned = statement.target.name if isinstance(statement, ir.Assign) else None
            if assigned:
                read.remove(assigned)  # removes one mention only, so `x = x + 1` still reads x
            for name in sorted(flags.keys() & read):
                text = scope.make_temp(loc)
                body.append(ir.Assign(ir.Const(name, loc), text, loc))
                body += _call(_require_value, [flags[name], text], scope.make_temp(loc), loc)
            body.append(statement)
            if assigned in flags:
                body.append(ir.Assign(ir.Const(True, loc), flags[assigned], loc))
        block.body = body
    first.body[:0] = [ir.Assign(ir.Const(False, top), flag, top) for flag in flags.values()]


def _perhaps_unassigned(blocks: Any) -> list[str]:
    """The user's variables that a block reads although none of its dominators assigns them. That
    includes one assigned in both branches of an `if`, but LLVM optimises its flag away."""
    uses, names = analysis.compute_use_defs(blocks), set[str]()
    for label, dominators in analysis.compute_cfg_from_blocks(blocks).dominators().items():
        assigned = [uses.defmap[earlier] for earlier in dominators - {label}]
        names |= uses.usemap[label].difference(*assigned)
    return sorted(filter(str.isidentifier, names))


@intrinsic(prefer_literal=True)
def _require_value(_: Any, has_value: Any, name: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        message = f"the variable {name.literal_value!r} has no value yet"
        Site(context, builder).require(arguments[0], UnboundLocalError, message)
        return context.get_dummy_value()

    return types.none(types.boolean, name), generate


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


def keep_read_only(code: Any) -> None:
    """Keep views of read-only arrays read-only, since environments share their array params."""
    for block in code.blocks.values():
        for statement in list(block.find_insts(ir.Assign)):
            value, loc = statement.value, statement.loc
            if ir_utils.guard(ir_utils.find_callname, code, value) in _FORGETFUL and value.args:
                result, statement.target = statement.target, block.scope.make_temp(loc)
                retype = _call(_as_writable_as, [value.args[0], statement.target], result, loc)
                after = block.body.index(statement) + 1
                block.body[after:after] = retype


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
