"""The base class of compiled environments."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from paceline.envs.compiled.machine import Machine, new_state
from paceline.envs.compiled.params import merged
from paceline.envs.compiled.program import RESET, STEP
from paceline.errors import EnvError


class CompiledEnv(gymnasium.Env[Any, Any]):
    """An environment whose code Numba compiles, so that a whole rollout runs without Python.

    A subclass sets `observation_space`, `action_space` and `state`, and optionally `params`,
    `info_fields` and `max_episode_steps`. It defines these static methods:

    - `reset_state(s, p, rng)` begins an episode;
    - `step_state(s, p, action, rng)` returns `(reward, terminated)`;
    - `observe(s, p, obs)` fills in the array `obs`, which starts as zeros. For a Dict space,
      `obs["key"]` is the array of each key;
    - `mask(s, p, legal)` is optional, and fills in the flat `legal`, which starts as all True.

    `s` has the fields of `state`, `p` has the `params`, and `rng` is `np_random`. An instance is
    also an ordinary Gymnasium environment. docs/compiled.md has the details.
    """

    state: Any = np.dtype([])  # a dtype with a field for each number or array that changes
    params: dict[str, Any] = {}  # noqa: RUF012 - defaults, which add to those of base classes
    info_fields: Sequence[str] = ()  # the fields of `state` that are each step's `info`
    max_episode_steps: int | None = None

    _defaults: dict[str, Any] | None = None
    _record: NDArray[Any] | None = None
    _machine: Machine | None = None
    _steps: int | None = None  # the length of the episode so far, or None before the first reset

    def __init__(self, /, **params: Any) -> None:
        """Make one copy. Its code is compiled at the first `reset`.

        Args:
            **params: Values that replace the defaults in the class's `params`. Each is a number,
                or an array with as many axes as its default. `render_mode` is taken as in
                Gymnasium, unless it is the name of a param.
        """
        if "render_mode" not in self._default_params():
            self.render_mode = params.pop("render_mode", self.render_mode)
        self.params = {}
        self.set_params(**params)
        for name in ("observation_space", "action_space"):  # copied, as a space holds a generator
            if isinstance(space := getattr(type(self), name, None), gymnasium.Space):
                vars(self).setdefault(name, copy.deepcopy(space))

    @property
    def current_state(self) -> NDArray[Any]:
        """The NumPy record that compiled code gets as `s`. Read or write `current_state["x"]`."""
        if self._record is None:
            self._record = new_state(self)
        return self._record

    def set_params(self, /, **changes: Any) -> None:
        """Change some `params`, from the next step or reset on.

        Args:
            **changes: The new values by name. An array may change its length, but not its number
                of axes.
        """
        self.params = merged(type(self).__name__, self._default_params(), self.params | changes)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode by running `reset_state`.

        Args:
            seed: Seeds `rng`. A seed also puts the state back to zeros, and compiles the code
                again if it or a constant that it reads has changed.
            options: Ignored. Use `set_params` to vary the task.

        Returns:
            The first observation, and an info with the `info_fields` and any `action_mask`.
        """
        super().reset(seed=seed)
        if seed is not None and self._machine and self._steps is None:
            self._machine.state_bytes[:] = 0  # an actor has only just made it, and that is slow
        elif seed is not None:
            self._record = self._machine = None
        machine, self._steps = self._ready_machine(), 0
        self._run(machine, RESET)
        return machine.observation(), machine.info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step by running `step_state`.

        Args:
            action: A value of `action_space`.

        Returns:
            The observation, reward, terminated, truncated and info, as in Gymnasium.
        """
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        machine = self._ready_machine()
        machine.choose(action)
        self._steps += 1
        reward, terminated = self._run(machine, STEP)
        truncated = bool(self.max_episode_steps and self._steps >= self.max_episode_steps)
        return machine.observation(), reward, terminated, truncated, machine.info()

    def render(self) -> Any:
        """Draws nothing. Replace it with a method that reads `current_state`."""
        if self.render_mode is not None:
            raise EnvError(
                f"{type(self).__name__} cannot be drawn. Give it a render() method that reads "
                "self.current_state."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_machine": None}  # a Machine's addresses would be wrong in a copy

    def _ready_machine(self) -> Machine:
        """The Machine, brought up to date if Python has changed `params` or `np_random`."""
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
            tables = [
                vars(owner).get("params") or {} for owner in (*type(self).__mro__[::-1], self)
            ]
            self._defaults = {name: value for table in tables for name, value in table.items()}
        return self._defaults

    def _run(self, machine: Machine, operation: int) -> tuple[float, bool]:
        try:
            return machine.run(operation)
        except EnvError as error:
            raise CompiledFaultError(type(self).__name__, self._steps or 0, str(error)) from None


class CompiledFaultError(EnvError):
    """An error in a compiled step or reset. Its `args` are the copy's name, step and reason."""

    def __str__(self) -> str:
        return "{}, step {} of its episode: {}".format(*self.args)

    def at(self, place: str) -> "CompiledFaultError":
        return CompiledFaultError(place, *self.args[1:])
