"""Refusing a run that cannot fit in memory, before any of it is allocated."""

from collections.abc import Collection
from decimal import Decimal

from paceline.algorithms.base import BaseAlgorithm
from paceline.data.layers import ACTOR, POLICY_ROWS
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import slot_type
from paceline.engines.fused.candidates import CandidatesBatch
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.errors import OptionError
from paceline.runtime.machine import can_allocate, usable_memory
from paceline.training.options import Options

_PROCESS_BYTES = 50 << 20  # the least that a process with Python, NumPy and Numba takes
_DRAW_BYTES = 24  # for each step that is drawn from a replay buffer


def memory_needs(
    specs: Collection[ModelSpec], options: Options, algorithm: BaseAlgorithm
) -> dict[str, int]:
    """A low estimate of a run's arrays in bytes, by the options that the user could lower."""
    steps = options.num_envs * options.rollout_len
    if algorithm.whole_episodes:
        steps = max(steps, options.episodes_per_update)
    step_bytes = sum(spec.step_type.itemsize * len(spec.agents) for spec in specs)
    weight_bytes = 4 * sum(spec.layers.size for spec in specs)  # 0 for the user's own model
    local = options.ray_address is None
    needs = {
        # The actor's buffer, the batch, and the learner's inputs.
        "num_envs or rollout_len": 3 * steps * step_bytes // (1 if local else options.learners),
        # The weights, their gradient, Adam's two moments, and the actor's copy.
        "hidden": 5 * weight_bytes,
        "max_lag": 0 if options.remote else options.max_lag * weight_bytes,
        "filters": sum(map(_grid_bytes, specs)),
        "hidden, or the action space's number of candidates": sum(map(_row_bytes, specs)),
    }
    if algorithm.replays:
        slots = [slot_type(spec.observations, spec.actions).itemsize for spec in specs]
        needs["buffer_size"] = options.buffer_size * sum(slots)
        needs["minibatch_size"] = (options.minibatch_size or 0) * _DRAW_BYTES
    return needs


def check_memory(specs: Collection[ModelSpec], options: Options, algorithm: BaseAlgorithm) -> None:
    """Refuse a run that cannot fit in memory. The estimate is low, so a run that fits passes."""
    needs = memory_needs(specs, options, algorithm)
    # A limit such as `ulimit -v` is for each process, and actor processes hold their own rollouts.
    in_this_process = sum(needs.values())
    if options.actors or options.learners > 1:
        in_this_process -= needs["num_envs or rollout_len"]
    if options.ray_address is None:
        needs["actors or learners"] = (options.actors + options.learners) * _PROCESS_BYTES

    total, usable = sum(needs.values()), usable_memory()
    if total > usable:
        limit = f"there are {_in_gib(usable)}"
    elif not can_allocate(in_this_process):
        limit = "this process may not take so much (see ulimit -v)"
    else:
        return
    raise OptionError(
        f"This run needs at least {_in_gib(total)} of memory, and {limit}. "
        f"Lower {max(needs, key=lambda name: needs[name])}."
    )


def _row_bytes(spec: ModelSpec) -> int:
    """What a candidates model's actor keeps for the backward pass, for one block of full steps."""
    if not spec.scores_rows:
        return 0
    widths = sum(sum(spec.layers.network(name).widths) for name in (POLICY_ROWS, ACTOR))
    return 4 * widths * spec.candidate_rows.count * CandidatesBatch.block_steps


def _grid_bytes(spec: ModelSpec) -> int:
    """What the grid model keeps for one block: in the learner's two networks, and for acting."""
    return 3 * 4 * sum(spec.layers.network(ACTOR).widths) * BLOCK_ROWS if spec.grids else 0


def _in_gib(size: int) -> str:
    return f"{Decimal(size) / 2**30:,.1f} GiB"  # an absurd size would overflow a float
