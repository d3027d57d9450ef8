"""Generating LLVM code for one of the user's functions, with the run-time checks inserted."""

import operator
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.errors import TypingError
from numba.core.lowering import Lower

from paceline.envs.compiled.checks import arrays, endless, numbers
from paceline.envs.compiled.checks.places import Place, note_place
from paceline.envs.compiled.checks.rng import check_draw
from paceline.envs.compiled.fields import Fields
from paceline.envs.compiled.site import Site, Value


class CheckedLower(Lower):
    """Numba's translator from typed IR to LLVM, extended to add checks and record errors' lines."""

    @property
    def site(self) -> Site:
        return Site(self.context, self.builder)

    def pre_lower(self) -> None:
        super().pre_lower()
        headers = compute_cfg_from_blocks(self.blocks).loops()
        self._loop_tops = [self.blocks[label].body[0] for label in headers]
        kinds = self.fndesc.typemap.values()
        self._uses_nditer = any(isinstance(kind, types.NumpyNdIterType) for kind in kinds)

    def lower_inst(self, inst: Any) -> None:
        site = self.site
        value: Any = getattr(inst, "value", None)
        if any(inst is top for top in self._loop_tops):
            with self._noting_errors():
                endless.count_turn(site)
        called = self.typeof(value.func.name) if getattr(value, "op", None) == "call" else None
        with ExitStack() as around:
            if isinstance(called, types.RecursiveCall):
                with self._noting_errors():
                    around.enter_context(endless.one_level_deeper(site))
            # A called user function records its error's line, which the caller must not overwrite.
            is_helper = isinstance(called, types.Dispatcher | types.RecursiveCall)
            if not (is_helper or isinstance(inst, ir.Return) or isinstance(value, ir.Yield)):
                around.enter_context(self._noting_errors())
            is_store = isinstance(inst, ir.SetAttr | ir.SetItem | ir.StaticSetItem)
            if is_store:
                around.enter_context(numbers.checking_casts(site))
            if is_store and isinstance(self.typeof(inst.target.name), Fields):
                fields, address = self._value(inst.target)
                name = inst.attr if isinstance(inst, ir.SetAttr) else inst.index
                fields.store(site, address, name, self._value(value))
            else:
                super().lower_inst(inst)
        if isinstance(inst, ir.Assign):
            with self._noting_errors():
                self._check_rebinding(inst.target)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        indexed, position = self._indexing(value, index, signature)
        result = self.site.call(operator.getitem, indexed, position)
        return self.site.cast(Value(signature.return_type, result), resty)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        indexed, position = self._indexing(target, index, signature)
        arrays.check_store(indexed.type, self.typeof(value.name))
        if self._uses_nditer and getattr(indexed.type, "ndim", None) == 0:
            raise TypingError("What np.nditer gives is read-only. Write to the array by an index.")
        stored = self._value_as(value, signature.args[2])
        return self.site.call(operator.setitem, indexed, position, stored)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        variables, kinds = (expr.lhs, expr.rhs), self.fndesc.calltypes[expr].args
        operands = list(map(self._value_as, variables, kinds))
        numbers.check_arguments(self.site, op, operands, resty)
        if expr.op == "inplace_binop" and isinstance(kinds[0], types.Array):
            arrays.check_output(self.site, operands[1:], operands[0])
            with numbers.checking_casts(self.site):
                return super().lower_binop(resty, expr, op)
        result = Value(resty, super().lower_binop(resty, expr, op))
        wraps = any(self.typeof(variable.name) == types.uint64 for variable in variables)
        return numbers.checked_result(self.site, op, operands, result, wraps)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        result = super().lower_expr(resty, expr)
        if expr.op != "unary":
            return result
        operand = self._value(expr.value)
        return numbers.checked_result(self.site, expr.fn, [operand], Value(resty, result))

    def lower_call(self, resty: Any, expr: Any) -> Any:
        site, called = self.site, self.typeof(expr.func.name)
        if not isinstance(called, types.Function | types.BoundFunction | types.NumberClass):
            return super().lower_call(resty, expr)
        signature = self.fndesc.calltypes[expr]
        function = getattr(called, "typing_key", called)
        if isinstance(getattr(function, "__self__", None), np.random.RandomState | random.Random):
            raise TypingError("No seed or checkpoint reaches that generator. Draw from rng.")
        codes = self.fold_call_args(called, signature, expr.args, expr.vararg, expr.kws)
        arguments = list(map(self._argument, signature.args, codes))
        if isinstance(signature.recvr, types.NumPyRandomGeneratorType):
            names = signature.pysig.parameters
            check_draw(site, function[1], dict(zip(names, arguments, strict=True)))
        else:
            if signature.recvr:  # a method, whose object comes first
                arguments.insert(0, Value(signature.recvr, self.loadvar(expr.func.name)))
            arrays.check_arguments(site, function, arguments)
            numbers.check_arguments(site, function, arguments, signature.return_type)
        result = Value(resty, super().lower_call(resty, expr))
        return numbers.checked_result(site, function, arguments, result)

    def _indexing(self, indexed: Any, index: Any, signature: Any) -> tuple[Value, Value]:
        container, position = map(self._value_as, (indexed, index), signature.args)
        return container, arrays.checked_index(self.site, container, position)

    def _check_rebinding(self, variable: Any) -> None:
        """Check an assignment to the output parameter, whose name is in the function's `fills`."""
        name = getattr(self.func_ir.func_id.func, "fills", None)
        if variable.unversioned_name == name:
            index = self.fndesc.args.index(name)
            original = Value(self.fndesc.argtypes[index], self.fnargs[index])
            arrays.require_view(self.site, name, self._value(variable), original)

    def _noting_errors(self) -> Any:
        place = Place(self.loc.filename, self.loc.line, self.fndesc.qualname.rpartition(".")[2])
        return self.site.on_errors(lambda: note_place(self.site, place))

    def _value(self, variable: Any) -> Value:
        return Value(self.typeof(variable.name), self.loadvar(variable.name))

    def _value_as(self, variable: Any, kind: Any) -> Value:
        return Value(kind, self.site.cast(self._value(variable), kind))

    def _argument(self, kind: Any, code: Any) -> Value:
        """An argument of a call. An omitted one is replaced by its default, if that is a number."""
        if isinstance(kind, types.Omitted) and isinstance(kind.value, int | float):
            number = types.unliteral(self.context.typing_context.resolve_value_type(kind.value))
            return Value(number, self.context.get_constant(number, kind.value))
        return Value(kind, code)
