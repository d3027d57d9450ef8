"""Refusing a simulator that is already in use: two episodes in it would corrupt each other."""

import gc
import inspect
import weakref
from typing import Any

from paceline.envs.api import unwrapped
from paceline.errors import EnvError

_SIMULATORS: set[int] = set()  # the ids of the simulators that this process has in use
# The finalizer that releases each environment's simulators, by the id of its outermost wrapper.
_RELEASES: dict[int, "weakref.finalize[Any, Any]"] = {}


class InUseError(EnvError):
    """An environment was made around a simulator that is already open."""


def claim(env: Any, owner: object, name: str) -> None:
    """Mark the simulators inside `env` as in use, until `release` or until `owner` is freed."""
    base = unwrapped(env)
    copies = getattr(base, "envs", ()) if hasattr(base, "num_envs") else ()
    simulators = [part for outer in (env, *copies) for part in _parts(outer)]
    if not _SIMULATORS.isdisjoint(map(id, simulators)):
        gc.collect()  # the owner may belong to a Trainer that was dropped without being closed
    seen: set[int] = set()
    for simulator in reversed(simulators):  # innermost first, so the error names the simulator
        if id(simulator) in seen or id(simulator) in _SIMULATORS:
            raise InUseError(
                f"{name} gave the same object twice, wrapped or not, or one that is in use, so "
                f"two episodes would step one {type(simulator).__name__}. Make a new one at each "
                "call. If there can be only one, set num_envs=1, and evaluate or train again "
                "only once the run that has it is closed."
            )
        seen.add(id(simulator))
    _SIMULATORS.update(seen)
    _RELEASES[id(env)] = weakref.finalize(owner, _forget, env, simulators)


def release(env: Any) -> None:
    if forget := _RELEASES.get(id(env)):
        forget()


def _forget(env: Any, simulators: list[Any]) -> None:
    _SIMULATORS.difference_update(map(id, simulators))
    del _RELEASES[id(env)]


def _parts(env: Any) -> list[Any]:
    """The environment and all simulators inside it, under whatever attribute they are held."""
    parts = [env]
    for part in parts:
        for held in getattr(part, "__dict__", {}).values():
            if _plays_one_episode(type(held)) and all(held is not known for known in parts):
                parts.append(held)
    return parts


def _plays_one_episode(kind: Any) -> bool:
    """Whether a class has `step(action)` and a `reset()` without arguments. A `reset` that needs
    an argument suggests a client that runs many episodes at once, which copies may safely share."""
    if not (hasattr(kind, "step") and hasattr(kind, "reset")):
        return False
    try:
        inspect.signature(kind.step).bind_partial("self", "action")
        inspect.signature(kind.reset).bind("self")
    except (TypeError, ValueError):
        return False
    return True
