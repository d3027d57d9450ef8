"""Cancelling the autoresets that Gymnasium's AsyncVectorEnv keeps across `reset()`.

Without shared memory, a worker whose episode has just ended does not notice a reset. It would
spend the new episode's first step on another, which would count as a step without a reward.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from paceline.data.steps import Flags
from paceline.errors import EnvError


def keeps_autoresets(env: Any) -> bool:
    base = getattr(env, "unwrapped", env)
    return (
        isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
        and base.autoreset_mode is AutoresetMode.NEXT_STEP
    )


def cancel_autoresets(env: Any, finished: Flags) -> None:
    """Before a reset: let the copies that `finished` in the last step make their autoresets now."""
    if not (finished.any() and keeps_autoresets(env)):
        return
    base = env.unwrapped
    generators = base.get_attr("np_random")  # so that the next episodes are the usual ones
    for copy in np.flatnonzero(finished):
        # Only a worker's own pipe steps one copy alone. An autoreset ignores the action.
        base.parent_pipes[copy].send(("step", None))
        if not base.parent_pipes[copy].recv()[1]:
            raise EnvError(f"Copy {copy} failed in reset():\n{base.error_queue.get()[-1]}")
    base.set_attr("np_random", generators)
