"""Compiling an environment's functions into one program, which kernels call by its address.

Calling by address lets Paceline's kernels stay cached whatever the environment is. The user's code
is never cached on disk, where it could go stale.
"""

import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from paceline.envs.compiled import draws
from paceline.envs.compiled.checks.places import Place
from paceline.envs.compiled.compiler import checked, compiling
from paceline.envs.compiled.draws import RNG, rng_at
from paceline.envs.compiled.fields import Field, Fields, as_bytes, copy_as_floats, fields_at, flat
from paceline.envs.compiled.frozen import freeze
from paceline.errors import EnvError
from paceline.runtime.jit import kernel

RESET, STEP, OBSERVE, INFO, RESET_FROM = range(5)
FUNCTIONS = {
    "reset_state": "s, p, rng",
    "step_state": "s, p, action, rng",
    "observe": "s, p, obs",
    "mask": "s, p, legal",
}
_OUTCOME = types.Tuple((types.float64, types.boolean))
_ARGUMENTS = (types.int64,) * 4

_programs: dict[Hashable, Any] = {}  # kept for good, since Numba never frees machine code anyway


class Layout(NamedTuple):
    """The fields of each block of memory that a program works on."""

    state: tuple[Field, ...]
    params: tuple[Field, ...]
    frame: tuple[Field, ...]  # the addresses of `state`, `params` and `rng`; `action`; `obs`
    choices: int  # the length of a mask
    info: tuple[Field, ...]  # the fields of `state` that INFO writes


def program_for(name: str, functions: list[Any], layout: Layout) -> int:
    """Compile the user's functions into a program, once per process, and return its address."""
    key = (layout, freeze(functions, lambda function: function)[1])
    draws.load_kernels()  # before `compiling`, whose Numba settings must not apply to kernels
    with compiling(name):
        if key not in _programs:
            _programs[key] = _compile(name, functions, layout)
        compiled = _programs[key].overloads[_ARGUMENTS]
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def call(_: Any, program: Any, operation: Any, frame: Any, numbers: Any, legal: Any) -> Any:
    """From a kernel, run an operation on one copy. The user's errors pass through.

    All arguments but `operation` are addresses. STEP reads the action from `numbers` (float64) and
    returns (reward, terminated). OBSERVE writes the observation there, and the mask to `legal`.
    INFO writes the info's numbers there. RESET_FROM draws from the generator at that address.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(_OUTCOME, _ARGUMENTS).as_pointer()
        entry = builder.inttoptr(arguments[0], kind)
        status, outcome = convention.call_function(
            builder, entry, _OUTCOME, _ARGUMENTS, arguments[1:]
        )
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return outcome

    return _OUTCOME(types.int64, *_ARGUMENTS), generate


@kernel()
def run(program: int, operation: int, frame: int, numbers: int, legal: int) -> tuple[float, bool]:
    """Run one operation of a program from Python, and then OBSERVE."""
    outcome: tuple[float, bool] = call(program, operation, frame, numbers, legal)
    call(program, OBSERVE, frame, numbers, legal)
    return outcome


def _compile(name: str, functions: list[Any], layout: Layout) -> Any:
    *_, action, obs = layout.frame
    inputs, obs_bytes = flat("inputs", action), as_bytes("obs_bytes", obs)
    frame_type = Fields("frame", (*layout.frame, inputs, obs_bytes))
    obs_type, info_type = Fields("frame", (obs,)), Fields("state", layout.info)
    state_type, params_type = Fields("state", layout.state), Fields("params", layout.params, False)
    width = int(np.prod(inputs.shape or ()))
    numbers_type = _array_type(np.float64, width)
    legal_type = _array_type(np.bool_, layout.choices)
    arguments = {
        "reset_state": (RNG,),
        "step_state": (frame_type.type_of("action"), RNG),
        "observe": (frame_type.type_of("obs"),),
        "mask": (legal_type.type_of("values"),),
    }
    reset_state, step_state, observe, mask = compiled = freeze(functions, checked)[0]
    for role, function in zip(FUNCTIONS, compiled, strict=True):
        _check(name, role, function, (state_type, params_type, *arguments[role]))

    def entry(operation: int, frame_at: int, numbers_at: int, legal_at: int) -> Any:
        frame, numbers = fields_at(frame_type, frame_at), fields_at(numbers_type, numbers_at).values
        s, p = fields_at(state_type, frame.state), fields_at(params_type, frame.params)
        if operation == STEP:
            for i in range(width):
                frame.inputs[i] = numbers[i]
            reward, terminated = step_state(s, p, frame.action, rng_at(frame.rng))
            return np.float64(reward), np.bool_(terminated)
        if operation in (RESET, RESET_FROM):
            reset_state(s, p, rng_at(frame.rng if operation == RESET else numbers_at))
        elif operation == INFO:
            copy_as_floats(fields_at(info_type, frame.state), numbers_at)
        else:
            legal = fields_at(legal_type, legal_at).values
            frame.obs_bytes[:] = 0
            legal[:] = True
            observe(s, p, frame.obs)
            mask(s, p, legal)
            copy_as_floats(fields_at(obs_type, frame_at), numbers_at)
        return 0.0, False

    return numba.njit(_OUTCOME(*_ARGUMENTS), no_cpython_wrapper=True, no_cfunc_wrapper=True)(entry)


def _array_type(dtype: type, length: int) -> Fields:
    return Fields("array", (Field("values", 0, np.dtype(dtype), 1, (length,)),))


def _check(name: str, role: str, function: Any, arguments: tuple[Any, ...]) -> None:
    """Compile one of the user's four functions, and refuse wrong parameters or a wrong result."""
    code = function.py_func.__code__
    place = Place(code.co_filename, code.co_firstlineno, code.co_name)
    try:
        last = list(inspect.signature(function.py_func).bind(*arguments).arguments)[-1]
    except TypeError:
        raise EnvError(
            f"{name}.{role} must be a @staticmethod that takes ({FUNCTIONS[role]}).\n{place}"
        ) from None
    fills_in = role in ("observe", "mask")
    if fills_in:
        function.py_func.fills = last
    result = function.get_call_template(arguments, {})[0].cases[-1].return_type
    if role == "step_state" and not _is_outcome(result):
        raise EnvError(
            f"{name}.step_state must return (reward, terminated) on every path, as a number and "
            f"a bool in that order. It returns {result}.\n{place}"
        )
    if fills_in and result != types.none:
        array = f'{last}["key"]' if isinstance(arguments[-1], Fields) else last
        raise EnvError(
            f"{name}.{role} must fill in the array that it is given, as {array}[0] = ... or "
            f"{array}[:] = ... does, and return nothing.\n{place}"
        )


def _is_outcome(result: Any) -> bool:
    """Whether a type is (reward, terminated). A bool and then a number are taken to be swapped."""
    if not isinstance(result, types.BaseTuple) or len(result) != 2:
        return False
    reward, terminated = result
    if isinstance(reward, types.Boolean):
        return isinstance(terminated, types.Boolean)
    is_number = isinstance(reward, types.Integer | types.Float)
    return is_number and isinstance(terminated, types.Integer | types.Boolean)
