"""The base class of compiled environments."""

import copy
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from paceline.data.spaces import MASK_KEY
from paceline.envs.compiled.machine import Machine, new_state
from paceline.envs.compiled.params import merged
from paceline.envs.compiled.program import RESET, STEP
from paceline.errors import EnvError


class CompiledEnv(gymnasium.Env[Any, Any]):
    """An environment whose code Numba compiles, so that a whole rollout runs without Python.

    A subclass has the two spaces, `state`, perhaps `params` and `max_episode_steps`, and these
    static methods:

    - `reset_state(s, p, rng)` begins an episode;
    - `step_state(s, p, action, rng)` returns `(reward, terminated)`;
    - `observe(s, p, obs)` fills in the array `obs`, which starts as zeros;
    - `mask(s, p, legal)`, if there is one, fills in `legal`, which starts as all True.

    `s` has the fields of `state`, `p` has the `params`, and `rng` is `np_random`. It is also an
    ordinary Gymnasium environment. docs/compiled.md has the details.
    """

    state: Any = np.dtype([])  # the dtype of all that changes: numbers, and arrays of them
    params: dict[str, Any] = {}  # noqa: RUF012 - defaults, which add to those of base classes
    max_episode_steps: int | None = None

    _defaults: dict[str, Any] | None = None
    _record: NDArray[Any] | None = None
    _machine: Machine | None = None
    _steps: int | None = None  # of this episode

    def __init__(self, /, **params: Any) -> None:
        """Keywords override the `params` of the class. `render_mode` is Gymnasium's."""
        if "render_mode" not in self._default_params():
            self.render_mode = params.pop("render_mode", self.render_mode)
        self.params = {}
        self.set_params(**params)
        for name in ("observation_space", "action_space"):  # each has a generator of its own
            if isinstance(space := getattr(type(self), name, None), gymnasium.Space):
                vars(self).setdefault(name, copy.deepcopy(space))

    @property
    def current_state(self) -> NDArray[Any]:
        """The record that compiled code knows as `s`, to read or change as `current_state["x"]`."""
        if self._record is None:
            self._record = new_state(self)
        return self._record

    def set_params(self, /, **changes: Any) -> None:
        """Change some `params`, from the next step or reset on."""
        self.params = merged(type(self).__name__, self._default_params(), self.params | changes)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """A `seed` also puts the state back to zeros, and reads the code and constants anew."""
        super().reset(seed=seed)
        if seed is not None:
            self._record = self._machine = None
        machine, self._steps = self._ready_machine(), 0
        self._run(machine, RESET)
        return machine.observation(), _info(machine)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """One step, as in Gymnasium. `info` holds the mask, if there is one."""
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        machine = self._ready_machine()
        machine.choose(action)
        self._steps += 1
        reward, terminated = self._run(machine, STEP)
        truncated = bool(self.max_episode_steps and self._steps >= self.max_episode_steps)
        return machine.observation(), reward, terminated, truncated, _info(machine)

    def render(self) -> Any:
        """Draws nothing. Replace it with a method that reads `current_state`."""
        if self.render_mode is not None:
            raise EnvError(
                f"{type(self).__name__} cannot be drawn. Give it a render() method that reads "
                "self.current_state."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_machine": None}  # which is all addresses

    def _ready_machine(self) -> Machine:
        """In step with whatever Python has done to `params` and `np_random`."""
        machine, params = self._machine, self.params
        if not (
            machine
            and len(params) == len(machine.params)
            and all(params.get(name) is value for name, value in machine.params)
        ):
            checked = merged(type(self).__name__, self._default_params(), params)
            vars(self).setdefault("params", {}).update(checked)
            machine = self._machine = Machine(self, self.current_state)
        if machine.rng is not self.np_random:
            machine.draw_from(self.np_random)
        return machine

    def _default_params(self) -> dict[str, Any]:
        if self._defaults is None:
            tables = [vars(own).get("params") or {} for own in (*type(self).__mro__[::-1], self)]
            self._defaults = {name: value for table in tables for name, value in table.items()}
        return self._defaults

    def _run(self, machine: Machine, operation: int) -> tuple[float, bool]:
        try:
            return machine.run(operation)
        except EnvError as error:
            raise CompiledFaultError(type(self).__name__, self._steps or 0, str(error)) from None


class CompiledFaultError(EnvError):
    """A fault in a step or a reset. Its arguments are the place, the step and the reason."""

    def __str__(self) -> str:
        return "{}, step {} of its episode: {}".format(*self.args)

    def at(self, place: str) -> "CompiledFaultError":
        return CompiledFaultError(place, *self.args[1:])


def _info(machine: Machine) -> dict[str, Any]:
    return {MASK_KEY: machine.legal.copy()} if machine.has_mask else {}
