"""The kernels that step all copies of a compiled environment."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.spaces.actions import map_actions
from paceline.data.steps import Flags, Offsets, fields_of
from paceline.envs.compiled.program import OBSERVE, RESET, STEP, call
from paceline.runtime.jit import inner, kernel

Integers = NDArray[np.int64]

ENDLESS = -1
_FIRST: Any = np.intp(0)  # a plain constant would have `map_actions` compiled anew
ROW, CALLS = range(2)  # in `Copies.progress`: the row being worked on, and how many have been


class Copies(NamedTuple):
    """What the kernels know of some copies. Python passes it as a plain tuple, which is faster."""

    # For each copy.
    programs: Integers
    frames: Integers
    limits: Integers
    steps: Integers  # of its episode
    episodes_left: Integers
    # The arrays of its Rows.
    table: NDArray[np.uint8]
    finals: NDArray[np.uint8]
    offsets: Offsets
    acting: Flags
    rewards: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    # From the Part of the actions, and that of the observations.
    mapping: NDArray[np.float64]
    whole_numbers: bool
    elements: Integers
    codes: Integers
    is_image: bool
    # Working memory.
    actions: NDArray[np.float64]  # of all rows
    observation: NDArray[np.float64]
    progress: Integers


class OutOfSpaceError(Exception):
    """A countable observation is none of its space's values."""


@kernel(nogil=True)
def step_copies(fields: tuple[Any, ...]) -> int:
    """`Envs.step`. A copy whose episode ends begins the next."""
    copies, count = Copies(*fields), 0
    chosen = fields_of(copies.table, copies.offsets)[3]
    map_actions(chosen, _FIRST, copies.mapping, copies.whole_numbers, copies.actions)
    actions, width = np.int64(copies.actions.ctypes.data), copies.mapping.shape[1]
    for row in range(len(copies.acting)):
        if not copies.acting[row]:
            continue
        count += 1
        copies.progress[ROW] = row
        copies.progress[CALLS] += 1
        copies.steps[row] += 1
        program, frame = copies.programs[row], copies.frames[row]
        reward, terminated = call(program, STEP, frame, actions + 8 * row * width, 0)
        truncated = not terminated and copies.steps[row] >= copies.limits[row]
        copies.rewards[row] = reward
        copies.terminated[row], copies.truncated[row] = terminated, truncated
        if truncated:
            _show(copies, row, copies.finals)
        if terminated or truncated:
            copies.steps[row] = 0
            call(program, RESET, frame, 0, 0)
            if copies.episodes_left[row] != ENDLESS:
                copies.episodes_left[row] -= 1
                copies.acting[row] = copies.episodes_left[row] > 0
        _show(copies, row, copies.table)
    return count


@kernel(nogil=True)
def show_copies(fields: tuple[Any, ...]) -> None:
    """Write every copy's observation and mask into its row."""
    copies = Copies(*fields)
    for row in range(len(copies.acting)):
        copies.progress[ROW] = row
        _show(copies, row, copies.table)


@inner
def _show(copies: Copies, row: int, table: NDArray[np.uint8]) -> None:
    """What `StepTable.write` does."""
    values, offsets = copies.observation, copies.offsets
    legal = np.int64(table.ctypes.data) + row * table.shape[1] + offsets[4]
    call(copies.programs[row], OBSERVE, copies.frames[row], np.int64(values.ctypes.data), legal)
    floats, first = table.view(np.float32), offsets[0] // 4
    if copies.is_image:
        for i in range(len(values)):
            table[row, offsets[5] + i] = values[i]
    elif len(copies.codes):
        hot = 0
        for i in range(len(copies.codes)):
            is_set = values[copies.elements[i]] == copies.codes[i]
            floats[row, first + i] = is_set
            hot += is_set
        if hot != len(values):
            raise OutOfSpaceError
    else:
        for i in range(len(values)):
            floats[row, first + i] = values[i]
