"""The kernels that step all copies of a compiled environment."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.spaces.actions import map_actions
from paceline.data.steps import Flags, Offsets, fields_of
from paceline.envs.compiled.program import OBSERVE, RESET, STEP, call
from paceline.runtime.jit import inner, kernel

Integers = NDArray[np.int64]

_FIRST: Any = np.intp(0)  # a literal 0 would make Numba compile `map_actions` a second time
ROW, STEPS = range(2)  # in `Copies.progress`: the current row, and a count of all steps begun


class Copies(NamedTuple):
    """The arrays that the stepping kernels use. Python passes a plain tuple, which is faster."""

    # One entry for each copy: the addresses of its code and frame, its time limit and its counters.
    programs: Integers
    frames: Integers
    limits: Integers
    steps: Integers  # the length of its episode so far
    episodes_left: Integers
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
    elements: Integers
    codes: Integers
    is_image: bool
    # Working memory.
    actions: NDArray[np.float64]  # the decoded actions of all rows, end to end
    observation: NDArray[np.float64]
    progress: Integers


class OutOfSpaceError(Exception):
    """A discrete observation holds a value that its space does not have."""


@kernel(nogil=True)
def step_copies(fields: tuple[Any, ...]) -> int:
    """Step each acting copy, and reset it if its episode ends. Returns the number of steps."""
    copies, count = Copies(*fields), 0
    chosen = fields_of(copies.table, copies.offsets)[3]
    map_actions(chosen, _FIRST, copies.mapping, copies.whole_numbers, copies.actions)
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
        if truncated:
            _show(copies, row, copies.finals)
        if terminated or truncated:
            copies.steps[row] = 0
            call(program, RESET, frame, 0, 0)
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
    """Observe one copy, and write its flat observation and its mask into its row of `table`."""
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
