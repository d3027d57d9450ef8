"""Refusing a run that cannot fit in memory, before any of it is allocated."""

import itertools
from collections.abc import Collection

from paceline.algorithms.base import BaseAlgorithm
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import slot_type
from paceline.errors import OptionError
from paceline.runtime.machine import usable_memory
from paceline.training.options import Options

_PROCESS_BYTES = 50 << 20  # the least that Python, NumPy and Numba take
_DRAW_BYTES = 24


def check_memory(specs: Collection[ModelSpec], options: Options, algorithm: BaseAlgorithm) -> None:
    """The estimate is a low one, so that no run that would fit is refused."""
    steps = options.num_envs * options.rollout_len
    steps = max(steps, options.episodes_per_update * algorithm.whole_episodes)
    step_bytes = sum(spec.step_type.itemsize * len(spec.agents) for spec in specs)
    weight_bytes = 4 * sum(map(_parameters, specs))
    local = options.ray_address is None
    needs = {
        # The actor's buffer, the batch, and the learner's inputs.
        "num_envs or rollout_len": 3 * steps * step_bytes // (1 if local else options.learners),
        # The weights, their gradient, Adam's two moments, and the copy that acts.
        "hidden": 5 * weight_bytes,
        "max_lag": 0 if options.remote else options.max_lag * weight_bytes,
        "actors or learners": (options.actors + options.learners) * _PROCESS_BYTES * local,
    }
    if algorithm.replays:
        slots = [slot_type(spec.observations, spec.actions).itemsize for spec in specs]
        needs["buffer_size"] = options.buffer_size * sum(slots)
        needs["minibatch_size"] = (options.minibatch_size or 0) * _DRAW_BYTES
    if (total := sum(needs.values())) > (usable := usable_memory()):
        raise OptionError(
            f"This run needs at least {total / 2**30:,.1f} GiB of memory, and there are "
            f"{usable / 2**30:,.1f} GiB. Lower {max(needs, key=lambda name: needs[name])}."
        )


def _parameters(spec: ModelSpec) -> int:
    if spec.factory:
        return 0
    widths = (spec.observations.features if spec.model == "mlp" else 1, *spec.hidden)
    dense = sum(before * after for before, after in itertools.pairwise(widths))
    return 2 * dense + 8 * (spec.model == "lstm") * sum(spec.hidden[:1]) ** 2
