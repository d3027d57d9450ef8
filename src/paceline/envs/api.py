"""Reading what Gymnasium's and PettingZoo's calls return, and naming what does not fit them."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.errors import EnvError

_SEQUENCES = (tuple, list)  # a union would be built anew at every step
_OLD_GYM = (
    "That is the API of OpenAI Gym before 0.26. Move to Gymnasium's, or wrap the environment in "
    "shimmy.GymV21CompatibilityV0."
)
_MANY_REWARDS = (
    "If there is one for each agent, make it a PettingZoo ParallelEnv, as "
    "examples/list_rewards.py does. If there is one for each objective, weigh them with "
    "mo_gymnasium.wrappers.LinearReward."
)
# An attribute that gives another library's environments away, and what to do about it.
_OTHER_APIS = {
    "step_async": "a Stable-Baselines3 VecEnv. Return one of the Gymnasium environments in it, "
    "or a gymnasium.vector.SyncVectorEnv of them",
    "observation_spec": "a dm_env. Wrap it in shimmy.DmControlCompatibilityV0, or a gymnasium.Env",
    "reward_range": "from OpenAI Gym. Wrap it in shimmy.GymV21CompatibilityV0, or from Gym 0.26 "
    "on in shimmy.GymV26CompatibilityV0",
    "step_env": "from gymnax. Wrap it in gymnax.wrappers.GymnaxToGymWrapper",
}


def summary(value: Any) -> str:
    """What arrived, in a few words."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, tuple):
        return f"{len(value)} values"
    return reprlib.repr(value)


def unknown_api(env: Any, name: str) -> EnvError:
    known = [fix for attribute, fix in _OTHER_APIS.items() if hasattr(env, attribute)]
    return EnvError(
        f"{name} gave a {type(env).__name__}. It should return a gymnasium.Env, a Gymnasium vector "
        "environment, or a PettingZoo ParallelEnv or AECEnv."
        + (
            f" This one looks to be {known[0]}."
            if known
            else " Derive your class from one of them."
        )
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
    """The observation and the info. A `batched` info may be a list."""
    if isinstance(outcome, _SEQUENCES) and len(outcome) == 2:
        observation, info = outcome
        if info is None or isinstance(info, Mapping) or (batched and isinstance(info, list)):
            return observation, info
    raise EnvError(
        f"reset() returned {summary(outcome)}, and should return (observation, info), where info "
        f"is a dict. If that is the observation alone: {_OLD_GYM}"
    )


def read_step(outcome: Any) -> Any:
    if not (isinstance(outcome, _SEQUENCES) and len(outcome) == 5):
        old = isinstance(outcome, tuple) and len(outcome) == 4
        raise EnvError(
            f"step() returned {summary(outcome)}, and should return (observation, reward, "
            f"terminated, truncated, info).{f' {_OLD_GYM}' * old}"
        )
    return outcome


def read_numbers(value: Any, name: str, count: int = 1) -> Any:
    """`count` rewards or flags as a flat array. Axes of length 1 do not matter."""
    try:
        array = np.asarray(value)
        if array.dtype == object and all(map(np.isscalar, array.flat)):
            array = array.astype(float)
    except (TypeError, ValueError):  # ragged
        array = np.zeros(0)
    if array.dtype.kind in "biuf" and array.size == count == max(array.shape, default=1):
        return array.reshape(count)
    wanted = "one number" if count == 1 else f"one number for each of the {count} copies"
    several = isinstance(value, Mapping) or array.size > count
    shown = reprlib.repr(value) if array.size < 10 else summary(array)
    raise EnvError(
        f"step() returned {shown} as {name}, which should be {wanted}."
        + f" {_MANY_REWARDS}" * several
    )
