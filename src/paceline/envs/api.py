"""Gymnasium's and PettingZoo's APIs: their wrappers, and checks of what their methods return."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import EnvError

_SEQUENCES = (tuple, list)  # `tuple | list` in isinstance would be built again at every step
_OLD_GYM = (
    "That is the API of OpenAI Gym before 0.26. Move to Gymnasium's, or wrap the environment in "
    "shimmy.GymV21CompatibilityV0."
)
_MANY_REWARDS = (
    "If there is one for each agent, make it a PettingZoo ParallelEnv, as "
    "examples/list_rewards.py does. If there is one for each objective, weigh them with "
    "mo_gymnasium.wrappers.LinearReward."
)
# An attribute by which another library's environments are recognised, and advice for their user.
_OTHER_APIS = {
    "step_async": "a Stable-Baselines3 VecEnv. Return one of the Gymnasium environments in it, "
    "or a gymnasium.vector.SyncVectorEnv of them",
    "observation_spec": "a dm_env. Wrap it in shimmy.DmControlCompatibilityV0, or a gymnasium.Env",
    "reward_range": "from OpenAI Gym. Wrap it in shimmy.GymV21CompatibilityV0, or from Gym 0.26 "
    "on in shimmy.GymV26CompatibilityV0",
    "step_env": "from gymnax. Wrap it in gymnax.wrappers.GymnaxToGymWrapper",
}


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def layers_of(env: Any) -> list[Any]:
    """The environment's wrappers, outermost first, and then the environment inside them."""
    layers, base = [env], unwrapped(env)
    while layers[-1] is not base:
        layers.append(getattr(layers[-1], "env", base))
    return layers


def summary(value: object) -> str:
    """A short description of a value, for an error message."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, tuple):
        return f"{len(value)} values"
    return reprlib.repr(value)


def unknown_api(env: object, name: str) -> EnvError:
    fixes = [fix for attribute, fix in _OTHER_APIS.items() if hasattr(env, attribute)]
    advice = f"This one looks to be {fixes[0]}" if fixes else "Derive your class from one of them"
    return EnvError(
        f"{name} gave a {type(env).__name__}. It should return a gymnasium.Env, a Gymnasium vector "
        f"environment, or a PettingZoo ParallelEnv or AECEnv. {advice}."
    )


def call_reset(env: Any, **arguments: Any) -> Any:
    try:
        return env.reset(**arguments)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" not in str(error):
            raise
        raise EnvError(
            f"{error}. It should be reset(self, *, seed=None, options=None). {_OLD_GYM}"
        ) from None


def read_reset(outcome: Any, batched: bool = False) -> tuple[Any, Any]:
    """Check what `reset` returned. The info of a vector (`batched`) environment may be a list."""
    if isinstance(outcome, _SEQUENCES) and len(outcome) == 2:
        observation, info = outcome
        if info is None or isinstance(info, Mapping) or (batched and isinstance(info, list)):
            return observation, info
    raise EnvError(
        f"reset() returned {summary(outcome)}, and should return (observation, info), where info "
        f"is a dict. If that is the observation alone: {_OLD_GYM}"
    )


def read_step(outcome: Any) -> Any:
    if isinstance(outcome, _SEQUENCES) and len(outcome) == 5:
        return outcome
    advice = f" {_OLD_GYM}" if isinstance(outcome, tuple) and len(outcome) == 4 else ""
    raise EnvError(
        f"step() returned {summary(outcome)}, and should return (observation, reward, "
        f"terminated, truncated, info).{advice}"
    )


def read_flag(value: Any, name: str) -> bool:
    """`terminated` or `truncated` as a bool. The usual values skip the slow `read_numbers`."""
    if value is False or value is None or value is np.False_:
        return False
    return value is True or bool(read_numbers(value, name)[0])


def read_numbers(value: Any, name: str, count: int = 1) -> NDArray[Any]:
    """`count` rewards or flags as a flat array. Axes of length 1 are ignored."""
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype.kind in "biuf":
        return value  # the usual case in a vector environment, kept quick
    try:
        array = np.asarray(value)
        if array.dtype == object and all(map(np.isscalar, array.flat)):
            array = array.astype(float)
    except (TypeError, ValueError):  # nested lists of unequal lengths
        array = np.zeros(0)
    if array.dtype.kind in "biuf" and array.size == count == max(array.shape, default=1):
        return array.reshape(count)
    wanted = "one number" if count == 1 else f"one number for each of the {count} copies"
    advice = f" {_MANY_REWARDS}" if isinstance(value, Mapping) or array.size > count else ""
    shown = reprlib.repr(value) if array.size < 10 else summary(array)
    raise EnvError(f"step() returned {shown} as {name}, which should be {wanted}.{advice}")
