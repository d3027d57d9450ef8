"""One copy of a compiled environment: its machine code, and the memory that the code uses."""

import inspect
import math
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium import spaces
from numba.extending import is_jitted
from numpy.typing import NDArray

from paceline.data.spaces import ActionLayout
from paceline.envs.compiled.checks.places import describe_fault
from paceline.envs.compiled.fields import fields_in
from paceline.envs.compiled.params import compilable, pack
from paceline.envs.compiled.program import FUNCTIONS, Layout, program_for, run
from paceline.errors import EnvError

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Machine:
    """A copy's compiled code and its frame: a record of the action, the observation, and the
    addresses of the state, params and generator. The Machine keeps all of that memory alive."""

    def __init__(self, env: Any, state: NDArray[Any]) -> None:
        """`env.params` must already have been checked by `merged`."""
        name = type(env).__name__
        observations, actions = _space(env, "observation_space"), _space(env, "action_space")
        functions = [_function(env, role) for role in FUNCTIONS]
        self.params = list(env.params.items())
        self.state_fields = str(state.dtype.descr)  # a checkpoint's state fits only if these match
        self.state_bytes = np.ndarray(state.itemsize, np.uint8, state)
        param_fields, self._packed = pack(env.params)
        is_discrete = isinstance(actions, spaces.Discrete)
        action = (np.int64, ()) if is_discrete else (compilable(actions.dtype), _shape(actions))
        record: list[Any] = [(address, np.int64) for address in ("state", "params", "rng")]
        record += [
            ("action", *action),
            ("obs", compilable(observations.dtype), _shape(observations)),
        ]
        self._frame = frame = np.zeros((), np.dtype(record, align=True))
        frame["state"], frame["params"] = state.ctypes.data, self._packed.ctypes.data
        self.legal = np.ones(ActionLayout(actions).logits, np.int8)
        self.has_mask = _all_legal not in functions
        if self.has_mask and not len(self.legal):
            raise EnvError(f"{name} has a mask, and {actions} has no choices to forbid. Remove it.")
        layout = Layout(
            fields_in(state.dtype), param_fields, fields_in(frame.dtype), len(self.legal)
        )
        self.program, self.frame = program_for(name, functions, layout), frame.ctypes.data

        self._space, self._actions, self._obs = observations, actions, frame["obs"]
        self._width, self._whole_numbers = frame["action"].size, _whole_numbers_of(actions)
        self._numbers = np.zeros(max(self._width, self._obs.size))
        self._addresses = (self.frame, self._numbers.ctypes.data, self.legal.ctypes.data)
        self.draw_from(env.np_random)

    def draw_from(self, rng: np.random.Generator) -> None:
        self.rng, self._frame["rng"] = rng, rng.bit_generator.ctypes.bit_generator.value

    def choose(self, action: Any) -> None:
        """Check an action, and store it for the next STEP."""
        try:
            numbers = np.asarray(action, float).reshape(self._width)
            fits = self._whole_numbers is None or all(
                number.is_integer() and int(number) in self._whole_numbers
                for number in numbers.tolist()
            )
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise EnvError(f"The action {action!r} does not fit {self._actions}.")
        self._numbers[: self._width] = numbers

    def run(self, operation: int) -> tuple[float, bool]:
        """RESET or STEP, and then observe. Returns the reward and the terminated flag."""
        try:
            reward, terminated = run(self.program, operation, *self._addresses)
        except (Exception, KeyboardInterrupt) as error:
            raise EnvError(describe_fault(error)) from None
        if not math.isfinite(reward):
            raise EnvError(f"The reward is {reward}. Every reward must be finite.")
        if not (terminated or np.isfinite(self._obs).all()):
            index = np.isfinite(self._obs).argmin()
            raise EnvError(
                f"The observation holds {self._obs.flat[index]} at flat index {index}. Every "
                "number must be finite."
            )
        return reward, terminated

    def observation(self) -> Any:
        """The latest observation, as a value of the observation space."""
        values = self._obs.astype(self._space.dtype).reshape(self._space.shape)
        return values[()] if isinstance(self._space, spaces.Discrete) else values


def new_state(env: Any) -> NDArray[Any]:
    """A record of zeros, with the fields of `env.state`."""
    try:
        declared = np.dtype(env.state)
        fields = [(name, declared[name]) for name in declared.names]
        usable = all(field.base.kind in "biufc" for _, field in fields)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise EnvError(
            f"{type(env).__name__}.state is {env.state!r}. It must be a dtype whose fields are "
            'numbers or arrays of numbers, such as np.dtype([("x", "f8"), ("grid", "?", (3, 3))]).'
        )
    return np.zeros((), np.dtype([(n, compilable(f.base), f.shape) for n, f in fields], align=True))


def _whole_numbers_of(actions: Any) -> range | None:
    """The numbers that an action may hold, or None if it holds floats or booleans."""
    if isinstance(actions, spaces.Discrete):
        return range(actions.start, actions.start + actions.n)
    if np.issubdtype(actions.dtype, np.integer):
        return range(np.iinfo(actions.dtype).min, np.iinfo(actions.dtype).max + 1)
    return None


def _space(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    if not isinstance(space, _SPACES):
        raise EnvError(
            f"The {name} of {type(env).__name__} is {space}. A CompiledEnv takes a Box, "
            "Discrete, MultiDiscrete or MultiBinary, so lay the parts out in one of those."
        )
    return space


def _shape(space: Any) -> tuple[int, ...]:
    """A space of one number gets the shape (1,), so that `observe` can write to `obs[0]`."""
    return tuple(space.shape) or (1,)


def _function(env: Any, role: str) -> Any:
    member = inspect.getattr_static(env, role, None)
    function = member.__func__ if isinstance(member, staticmethod) else member
    if function is None and role == "mask":
        return _all_legal
    if not (isinstance(function, FunctionType) or is_jitted(function)):
        raise EnvError(f"{type(env).__name__} needs a @staticmethod {role}({FUNCTIONS[role]}).")
    return function


def _all_legal(s: Any, p: Any, legal: Any) -> None:
    pass
