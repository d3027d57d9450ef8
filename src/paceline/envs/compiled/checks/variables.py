"""Variables that are read before they have a value, which Numba would read as zero."""

from typing import Any

from numba import types
from numba.core import analysis, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

from paceline.envs.compiled.checks.site import Site


@intrinsic(prefer_literal=True)
def _require_value(_: Any, has_value: Any, name: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        message = f"the variable {name.literal_value!r} has no value yet"
        Site(context, builder).require(arguments[0], UnboundLocalError, message)
        return context.get_dummy_value()

    return types.none(types.boolean, name), generate


@register_pass(mutates_CFG=False, analysis_only=False)
class CheckVariables(FunctionPass):
    """Gives a flag to each variable that some path reads first, and tests it at every read."""

    _name = "paceline_check_variables"

    def __init__(self) -> None:
        super().__init__()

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
    needed = {label: set(names) for label, names in uses.usemap.items()}  # on entering the block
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
    function, text, result = (scope.make_temp(loc) for _ in range(3))
    return [
        ir.Assign(ir.Global("_require_value", _require_value, loc), function, loc),
        _set(text, name, loc),
        ir.Assign(ir.Expr.call(function, [flag, text], (), loc), result, loc),
    ]
