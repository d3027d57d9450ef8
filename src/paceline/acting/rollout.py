"""A whole rollout of a compiled environment in one kernel, which does not hold the GIL."""

from typing import Any

from paceline.acting.sampler import sample_rows
from paceline.data.rollout_buffer import Tables, credit, record, record_finals
from paceline.data.steps import NONE
from paceline.engines.base import Floats
from paceline.engines.distributions import Distribution, RandomStates
from paceline.engines.kernels.network import FusedActor
from paceline.engines.kernels.target import TARGET
from paceline.envs.compiled.stepping import Copies, step_rows
from paceline.runtime.jit import kernel
from paceline.runtime.lean_calls import borrowed


@kernel(nogil=True, variant=TARGET.name)
def roll_out(
    fields: tuple[Any, ...],
    rounds: int,
    tables: Tables,
    random: RandomStates,
    noise: float,
    version: int,
    largest: float,
    distribution: Distribution,
    actor: FusedActor,
    scaling: Floats,
) -> tuple[int, int, int]:
    """Act, step and record for `rounds` rounds. `fields` is a `Copies` as a plain tuple.

    The loop stops early once no copy has episodes left, and at an unusable observation, mask or
    reward. It returns the last slot that it filled, that slot's number of truncations, and the row
    of a faulty reward or else NONE.
    """
    fields, tables, random = borrowed((fields, tables, random))
    distribution, actor, scaling = borrowed((distribution, actor, scaling))
    copies, (steps, finals, episodes, rollout) = Copies(*fields), tables
    table, offsets, acting = copies.table, copies.offsets, copies.acting
    outcomes = (copies.rewards, copies.terminated, copies.truncated)
    for slot in range(1, rounds + 1):
        if not sample_rows(
            table, offsets, acting, random, noise, version, largest, distribution, actor, scaling
        ):
            return slot - 1, 0, NONE
        record(table, acting, steps[slot], rollout[0][slot])
        if not step_rows(copies):
            return slot - 1, 0, NONE
        truncations, faulty = credit(slot, outcomes, episodes, rollout)
        if faulty != NONE or (
            truncations and not record_finals(copies.finals, offsets, largest, episodes[3], finals)
        ):
            return slot, truncations, faulty
    return rounds, 0, NONE
