"""The simulators that this process has open. Two episodes in one would corrupt each other."""

import gc
import inspect
import weakref
from typing import Any

from paceline.errors import EnvError

_SIMULATORS: set[int] = set()  # their ids
_RELEASES: dict[int, "weakref.finalize[Any, Any]"] = {}  # by the id of the outermost wrapper


class InUseError(EnvError):
    """An environment was made around a simulator that is already open."""


def claim(env: Any, owner: object, name: str) -> None:
    """Keep the environment's simulators for it, until `release` or until the `owner` is gone."""
    base = getattr(env, "unwrapped", env)
    copies = getattr(base, "envs", ()) if hasattr(base, "num_envs") else ()
    simulators = [part for own in (env, *copies) for part in _parts(own)]
    if not _SIMULATORS.isdisjoint(map(id, simulators)):
        gc.collect()  # the owner may belong to a Trainer that was dropped without being closed
    seen: set[int] = set()
    for simulator in reversed(simulators):  # the innermost has the most telling name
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
    """The environment, and all that it wraps. An adapter may keep its simulator under any name."""
    parts = [env]
    for part in parts:
        for held in getattr(part, "__dict__", {}).values():
            if _plays_one_episode(type(held)) and all(held is not known for known in parts):
                parts.append(held)
    return parts


def _plays_one_episode(kind: Any) -> bool:
    """Whether it has `step(action)` and `reset()`. A client that serves many episodes at once,
    and so may be shared, has to be told which of them to reset."""
    if not (hasattr(kind, "step") and hasattr(kind, "reset")):
        return False
    try:
        inspect.signature(kind.step).bind_partial("self", "action")
        inspect.signature(kind.reset).bind("self")
    except (TypeError, ValueError):
        return False
    return True
