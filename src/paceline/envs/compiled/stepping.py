"""The kernels that step all copies of a compiled environment."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.spaces.actions import map_actions
from paceline.data.steps import Flags, Offsets
from paceline.envs.compiled.observation import FEATURES, MASK, PIXELS
from paceline.envs.compiled.program import INFO, OBSERVE, RESET, RESET_FROM, STEP, call
from paceline.envs.compiled.seeding import seed_pcg64
from paceline.envs.infos import LARGEST_NUMBER
from paceline.runtime.jit import inner, kernel
from paceline.runtime.lean_calls import merged_into_callers, viewed

Integers = NDArray[np.int64]

# In `Copies.progress`: the current row, a count of all steps begun, and the entries in `info_log`.
ROW, STEPS, LOGGED = range(3)
# In `Copies.seeding`: the address of the resets' generator, what `locate_state` says of
# `np_random`, and the seed of the current episode.
_RESETS, _STATE, _HIGH_WORD, _SEED = range(4)


class Copies(NamedTuple):
    """The arrays that the stepping kernels use. Python passes a plain tuple, which is faster."""

    # One entry for each copy: the addresses of its code and frame, its time limit and its counters.
    programs: Integers
    frames: Integers
    limits: Integers
    steps: Integers  # the length of its episode so far
    episodes_left: Integers
    seeding: Integers  # [copy, 4] in an evaluation, whose episodes have seeds; otherwise empty
    # The arrays of the policy's Rows, which the actor reads and writes too.
    table: NDArray[np.uint8]
    finals: NDArray[np.uint8]
    offsets: Offsets
    acting: Flags
    rewards: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    # How flat actions map into the action space, and how observations are flattened.
    mapping: NDArray[np.float64]
    whole_numbers: bool
    stretches: Integers  # from `observation.stretches`
    candidates: tuple[int, int, int]  # the CandidateRows whose illegal rows are erased, or zeros
    # Infos. An entry of the log is [row, whether the episode ended, the info, the row's sums].
    info_sums: NDArray[np.float64]  # for each copy, over the steps since its last entry
    info_log: NDArray[np.float64]
    logs_every_info: bool  # otherwise only that of an episode's last step
    # Working memory.
    actions: NDArray[np.float64]  # the decoded actions of all rows, end to end
    observation: NDArray[np.float64]
    progress: Integers


class OutOfSpaceError(Exception):
    """A discrete observation holds a value that its space does not have."""


@kernel(nogil=True)
def step_copies(fields: tuple[Any, ...]) -> int:
    """`step_rows`, for Python to call."""
    return step_rows(Copies(*fields))


@merged_into_callers
@inner
def step_rows(copies: Copies) -> int:
    """Step each acting copy, and reset it if its episode ends. Returns the number of steps."""
    floats, first, count = viewed(copies.table, np.float32), copies.offsets[2] // 4, 0
    map_actions(floats, first, copies.mapping, copies.whole_numbers, copies.actions)
    actions, width = np.int64(copies.actions.ctypes.data), copies.mapping.shape[1]
    for row in range(len(copies.acting)):
        if not copies.acting[row]:
            continue
        count += 1
        copies.progress[ROW] = row
        copies.progress[STEPS] += 1
        copies.steps[row] += 1
        program, frame = copies.programs[row], copies.frames[row]
        reward, terminated = call(program, STEP, frame, actions + 8 * row * width, 0)
        truncated = not terminated and copies.steps[row] >= copies.limits[row]
        copies.rewards[row] = reward
        copies.terminated[row], copies.truncated[row] = terminated, truncated
        if copies.info_sums.shape[1]:
            _note_info(copies, row, terminated or truncated)
        if truncated:
            _show(copies, row, copies.finals)
        if terminated or truncated:
            copies.steps[row] = 0
            copies.episodes_left[row] -= 1
            copies.acting[row] = copies.episodes_left[row] > 0
            if len(copies.seeding) and not copies.acting[row]:
                continue  # that may have been the last episode, and the last of a list of cases
            _reset(copies, row)
        _show(copies, row, copies.table)
    return count


@kernel(nogil=True)
def show_copies(fields: tuple[Any, ...], reset_first: bool) -> None:
    """Write every copy's observation and mask into its row."""
    copies = Copies(*fields)
    for row in range(len(copies.acting)):
        copies.progress[ROW] = row
        if reset_first:
            _reset(copies, row)
        _show(copies, row, copies.table)


@inner
def _reset(copies: Copies, row: int) -> None:
    """Begin a copy's next episode. In an evaluation it draws as envs/episode_seeds.py describes."""
    program, frame, seeding = copies.programs[row], copies.frames[row], copies.seeding
    if not len(seeding):
        call(program, RESET, frame, 0, 0)
        return
    seeding[row, _SEED] += len(seeding)
    seed_pcg64(seeding[row, _STATE], seeding[row, _HIGH_WORD], seeding[row, _SEED])
    call(program, RESET_FROM, frame, seeding[row, _RESETS], 0)


@merged_into_callers
@inner
def _show(copies: Copies, row: int, table: NDArray[np.uint8]) -> None:
    """Observe one copy, and write its flat observation and its mask into its row of `table`."""
    values, offsets = copies.observation, copies.offsets
    legal = np.int64(table.ctypes.data) + row * table.shape[1] + offsets[4]
    call(copies.programs[row], OBSERVE, copies.frames[row], np.int64(values.ctypes.data), legal)
    floats, features = viewed(table, np.float32), offsets[0] // 4
    for line in range(len(copies.stretches)):
        kind, source = copies.stretches[line, 0], copies.stretches[line, 1]
        column, width = copies.stretches[line, 2], copies.stretches[line, 3]
        if kind == FEATURES:
            for i in range(width):
                floats[row, features + column + i] = values[source + i]
        elif kind == PIXELS:
            for i in range(width):
                table[row, offsets[5] + column + i] = values[source + i]
        elif kind == MASK:
            for i in range(width):
                table[row, offsets[4] + i] = values[source + i] != 0
        else:
            choice = values[source] - copies.stretches[line, 4]
            if not 0 <= choice < width:
                raise OutOfSpaceError
            for i in range(width):
                floats[row, features + column + i] = i == choice
    context, count, width = copies.candidates
    for candidate in range(count):
        if not table[row, offsets[4] + candidate]:
            for i in range(width):
                floats[row, features + context + candidate * width + i] = 0


@inner
def _note_info(copies: Copies, row: int, ended: bool) -> None:
    """Log the info of the step just made, or else add it to the row's sums."""
    log, sums, entry = copies.info_log, copies.info_sums, copies.progress[LOGGED]
    count, address = sums.shape[1], np.int64(log.ctypes.data) + 8 * (entry * log.shape[1] + 2)
    call(copies.programs[row], INFO, copies.frames[row], address, 0)
    if ended or copies.logs_every_info:
        log[entry, 0], log[entry, 1] = row, ended
        for i in range(count):
            log[entry, 2 + count + i], sums[row, i] = sums[row, i], 0.0
        copies.progress[LOGGED] += 1
    else:
        for i in range(count):
            if abs(log[entry, 2 + i]) < LARGEST_NUMBER:
                sums[row, i] += log[entry, 2 + i]
