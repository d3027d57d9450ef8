"""One copy of a compiled environment: its program, and the memory that this works on."""

import inspect
import math
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium import spaces
from numba.extending import is_jitted
from numpy.typing import NDArray

from paceline.envs.compiled.checks.places import add_place, describe_fault
from paceline.envs.compiled.fields import fields_in
from paceline.envs.compiled.params import compilable, pack
from paceline.envs.compiled.program import FUNCTIONS, Layout, program_for, run
from paceline.errors import EnvError

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Machine:
    """An environment's compiled code and its frame. It keeps alive what that points at."""

    def __init__(self, env: Any, state: NDArray[Any]) -> None:
        """`env.params` must be `merged`."""
        name, observations, actions = type(env).__name__, *_spaces_of(env)
        functions = {role: _function(env, role) for role in FUNCTIONS}
        self.state, self.params = state, list(env.params.items())
        self.state_bytes = np.ndarray(state.itemsize, np.uint8, state)
        param_fields, self._packed = pack(env.params)
        is_discrete = isinstance(actions, spaces.Discrete)
        self._choices = range(actions.start, actions.start + actions.n) if is_discrete else None
        action = (np.int64, ()) if is_discrete else (compilable(actions.dtype), _shape(actions))
        self._whole = np.iinfo(action[0]) if np.issubdtype(action[0], np.integer) else None
        record: list[Any] = [(address, np.int64) for address in ("state", "params", "rng")]
        record += [
            ("action", *action),
            ("obs", compilable(observations.dtype), _shape(observations)),
        ]
        self._frame = frame = np.zeros((), np.dtype(record, align=True))
        frame["state"], frame["params"] = state.ctypes.data, self._packed.ctypes.data
        self.legal = np.ones(_count_choices(actions), np.int8)
        self.has_mask = functions["mask"] is not _all_legal
        if self.has_mask and not len(self.legal):
            raise EnvError(f"{name} has a mask, and {actions} has no choices to forbid. Remove it.")
        layout = Layout(
            fields_in(state.dtype), param_fields, fields_in(frame.dtype), len(self.legal)
        )
        self.program, self.frame = program_for(name, functions, layout).address, frame.ctypes.data

        self._space, self._actions, self._obs = observations, actions, frame["obs"]
        self._width = frame["action"].size
        self._numbers = np.zeros(max(self._width, self._obs.size))
        self._addresses = (self.frame, self._numbers.ctypes.data, self.legal.ctypes.data)
        self.draw_from(env.np_random)

    def draw_from(self, rng: np.random.Generator) -> None:
        self.rng, self._frame["rng"] = rng, rng.bit_generator.ctypes.bit_generator.value

    def choose(self, action: Any) -> None:
        """Set the action of the next STEP."""
        try:
            numbers = np.asarray(action, float).reshape(self._width)
            if self._choices is not None:
                fits = numbers.item() in self._choices
            else:
                fits = self._whole is None or all(_fits(n, self._whole) for n in numbers.tolist())
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise EnvError(f"The action {action!r} does not fit {self._actions}.")
        self._numbers[: self._width] = numbers

    def run(self, operation: int) -> tuple[float, bool]:
        """RESET or STEP, and then observe. Returns the reward and whether it terminated."""
        try:
            reward, terminated = run(self.program, operation, *self._addresses)
        except KeyboardInterrupt as interrupt:
            add_place(interrupt)
            raise
        except Exception as error:
            raise EnvError(describe_fault(error)) from None
        if not math.isfinite(reward):
            raise EnvError(f"The reward is {reward}. Every reward must be finite.")
        if not (terminated or (finite := np.isfinite(self._obs)).all()):
            index = finite.argmin()
            raise EnvError(
                f"The observation holds {self._obs.flat[index]} at flat index {index}. Every "
                "number must be finite."
            )
        return reward, terminated

    def observation(self) -> Any:
        """The latest, as a value of its space."""
        values = self._obs.astype(self._space.dtype).reshape(self._space.shape)
        return values[()] if isinstance(self._space, spaces.Discrete) else values


def new_state(env: Any) -> NDArray[Any]:
    """A record of zeros, with the fields of `env.state`."""
    try:
        declared = np.dtype(env.state)
        own = [(name, declared[name]) for name in declared.names]
        usable = all(field.base.kind in "biufc" for _, field in own)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise EnvError(
            f"{type(env).__name__}.state is {env.state!r}. It must be a dtype whose fields are "
            'numbers or arrays of numbers, such as np.dtype([("x", "f8"), ("grid", "?", (3, 3))]).'
        )
    return np.zeros((), np.dtype([(n, compilable(f.base), f.shape) for n, f in own], align=True))


def _fits(number: float, whole: Any) -> bool:
    return number.is_integer() and whole.min <= number <= whole.max


def _spaces_of(env: Any) -> list[Any]:
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), _SPACES):
            raise EnvError(
                f"The {name} of {type(env).__name__} is {space}. A CompiledEnv takes a Box, "
                "Discrete, MultiDiscrete or MultiBinary, so lay the parts out in one of those."
            )
    return [env.observation_space, env.action_space]


def _shape(space: Any) -> tuple[int, ...]:
    """A single number is an array too, so that it can be filled in."""
    return tuple(space.shape) or (1,)


def _count_choices(space: Any) -> int:
    if isinstance(space, spaces.MultiBinary):
        return 2 * math.prod(space.shape)
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))


def _function(env: Any, role: str) -> Any:
    found = inspect.getattr_static(env, role, None)
    found = found.__func__ if isinstance(found, staticmethod) else found
    if found is None and role == "mask":
        return _all_legal
    if not (isinstance(found, FunctionType) or is_jitted(found)):
        raise EnvError(f"{type(env).__name__} needs a @staticmethod {role}({FUNCTIONS[role]}).")
    return found


def _all_legal(s: Any, p: Any, legal: Any) -> None:
    pass
