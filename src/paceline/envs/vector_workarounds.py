"""Workarounds for particular vector environments, which Gymnasium's API does not cover."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from paceline.data.steps import Flags
from paceline.envs.api import unwrapped
from paceline.errors import EnvError


def keeps_autoresets(env: Any) -> bool:
    """Whether a copy whose episode has just ended still autoresets after a `reset()`.

    That happens in an AsyncVectorEnv without shared memory. The new episode's first step would
    then be another reset, and would be counted as a step without a reward.
    """
    base = unwrapped(env)
    return (
        isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
        and base.autoreset_mode is AutoresetMode.NEXT_STEP
    )


def cancel_autoresets(env: Any, finished: Flags) -> None:
    """Trigger the pending autoresets of the `finished` copies now, so that none follows a reset."""
    if not (finished.any() and keeps_autoresets(env)):
        return
    base = env.unwrapped
    generators = base.get_attr("np_random")  # put back below, to undo the extra resets' draws
    for copy in np.flatnonzero(finished):
        # Only a worker's pipe can step one copy alone. An autoreset ignores the action.
        base.parent_pipes[copy].send(("step", None))
        if not base.parent_pipes[copy].recv()[1]:
            raise EnvError(f"Copy {copy} failed in reset():\n{base.error_queue.get()[-1]}")
    base.set_attr("np_random", generators)


def is_envpool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)


def reseed_envpool(env: Any, seed: int) -> Any:
    """EnvPool takes a seed only when a pool is made. So replace the pool inside `env` with an
    equal one, whose seed is the old pool's plus `seed`."""
    if not is_envpool(env):
        env.env = reseed_envpool(env.env, seed)
        return env
    config = env.spec.config
    pool = type(env)(type(env.spec)(config._replace(seed=(config.seed + seed) % (2**31 - 2**20))))
    vars(pool).update({name: v for name, v in vars(env).items() if name.startswith("_render")})
    env.close()
    return pool
