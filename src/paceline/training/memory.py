"""Refusing a run that cannot fit in memory, before any of it is allocated."""

from collections.abc import Collection
from decimal import Decimal

from paceline.algorithms.base import BaseAlgorithm
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import slot_type
from paceline.errors import OptionError
from paceline.runtime.machine import can_allocate, usable_memory
from paceline.training.options import Options

_PROCESS_BYTES = 50 << 20  # the least that Python, NumPy and Numba take
_DRAW_BYTES = 24


def check_memory(specs: Collection[ModelSpec], options: Options, algorithm: BaseAlgorithm) -> None:
    """The estimate is a low one, so that no run that would fit is refused."""
    steps = options.num_envs * options.rollout_len
    steps = max(steps, options.episodes_per_update * algorithm.whole_episodes)
    step_bytes = sum(spec.step_type.itemsize * len(spec.agents) for spec in specs)
    weight_bytes = 4 * sum(spec.layers.size for spec in specs)  # 0 for the user's own model
    local = options.ray_address is None
    needs = {
        # The actor's buffer, the batch, and the learner's inputs.
        "num_envs or rollout_len": 3 * steps * step_bytes // (1 if local else options.learners),
        # The weights, their gradient, Adam's two moments, and the copy that acts.
        "hidden": 5 * weight_bytes,
        "max_lag": 0 if options.remote else options.max_lag * weight_bytes,
    }
    if algorithm.replays:
        slots = [slot_type(spec.observations, spec.actions).itemsize for spec in specs]
        needs["buffer_size"] = options.buffer_size * sum(slots)
        needs["minibatch_size"] = (options.minibatch_size or 0) * _DRAW_BYTES
    # A limit such as `ulimit -v` applies to each process, and others may hold the rollouts.
    own = sum(needs.values())
    if options.actors or options.learners > 1:
        own -= needs["num_envs or rollout_len"]
    if local:
        needs["actors or learners"] = (options.actors + options.learners) * _PROCESS_BYTES

    total, usable = sum(needs.values()), usable_memory()
    if total > usable:
        limit = f"there are {_in_gib(usable)}"
    elif not can_allocate(own):
        limit = "this process may not take so much (see ulimit -v)"
    else:
        return
    raise OptionError(
        f"This run needs at least {_in_gib(total)} of memory, and {limit}. "
        f"Lower {max(needs, key=lambda name: needs[name])}."
    )


def _in_gib(size: int) -> str:
    return f"{Decimal(size) / 2**30:,.1f} GiB"  # a float could not hold every size
