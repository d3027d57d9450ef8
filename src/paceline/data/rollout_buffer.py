"""The preallocated buffer in which an actor records the steps of one rollout."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.steps import NONE, Flags, Offsets, Records, StepTable, find_unusable
from paceline.runtime.jit import inner, kernel
from paceline.runtime.lean_calls import merged_into_callers, viewed

Outcomes = tuple[NDArray[np.float64], Flags, Flags]  # each row's reward, terminated and truncated
Words = NDArray[np.int64]  # step records viewed as 8-byte words, which kernels copy quickly
Tables = tuple[Words, Words, Any, Any]  # a RolloutBuffer's arrays, as kernels take them

_OPEN, _TERMINATED, _TRUNCATED = map(int, Ending)
_ARRAYS = ("_steps", "_finals", "_valid", "_endings", "_returns", "_lengths")


class RolloutBuffer:
    """One policy's steps as [time, row], where a row is one agent in one environment.

    Only valid slots hold a step. With many agents, a row's last action may still await its
    outcome when a rollout ends. That step is held back, and opens the next rollout in slot 0.
    """

    def __init__(self, spec: ModelSpec, length: int, rows: int) -> None:
        shape = (1 + length, rows)
        self._steps, self._finals = np.zeros(shape, spec.step_type), np.zeros(shape, spec.step_type)
        self._valid, self._endings = np.zeros(shape, bool), np.zeros(shape, np.uint8)
        # The return and length of each step's episode, up to and including that step.
        self._returns, self._lengths = np.zeros(shape), np.zeros(shape, np.int64)
        # For each row's unfinished episode: the slot of its latest action, its return and length.
        self._latest = np.full(rows, NONE)
        self.returns, self.lengths = np.zeros(rows), np.zeros(rows, np.int64)
        self._truncated_at = np.full(rows, NONE)
        self._gather_views()

    def begin(self) -> None:
        self._slot = 0
        self._valid[1:], self._endings[:] = False, Ending.OPEN
        self._latest[:] = np.where(self._valid[0], 0, NONE)

    def add(self, steps: StepTable, acting: Flags) -> None:
        """Copy every row's step into the next slot, and mark it valid where `acting` is true."""
        self._slot += 1
        if self._slot == len(self._valid):  # a rollout of whole episodes has no fixed length
            for name in _ARRAYS:
                array = getattr(self, name)
                setattr(self, name, np.concatenate([array, np.zeros_like(array)]))
            self._gather_views()
        self._bytes[self._slot], self._valid[self._slot] = steps.bytes, acting

    def add_outcomes(self, outcomes: Outcomes) -> tuple[int, int]:
        """Give each row's reward and ending to its latest action, however long ago that was.

        Clears `outcomes`. Returns how many episodes were truncated, which then need `add_finals`,
        and the first row whose reward is not finite, or NONE.
        """
        return credit(self._slot, outcomes, *self.tables[2:])

    def add_finals(self, finals: StepTable) -> None:
        """Check and record the final observations of the episodes that were just truncated."""
        at = self._truncated_at
        if not record_finals(finals.bytes, finals.offsets, finals.largest, at, self.tables[1]):
            finals.check(at != NONE, final=True)  # this raises an error that gives the reason

    def skip_to(self, slot: int) -> None:
        """Make `slot` the current slot, after a kernel has filled `tables` up to it."""
        self._slot = slot

    def last_length(self, row: int) -> int:
        """The length of the row's open episode, or of the one that was just truncated."""
        at = self._truncated_at[row]
        return int(self.lengths[row] if at == NONE else self._lengths[at, row])

    def actions(self) -> NDArray[np.float32]:
        """The actions of this rollout so far, as [time, row, action width]."""
        return self._steps["actions"][1 : self._slot + 1]

    def finish(self, next_steps: StepTable, acting: Flags) -> SampleBatch:
        """Return the rollout. An unfinished episode bootstraps from `next_steps` where `acting`.

        Trajectories are ordered by row, so the order does not depend on the number of actors.
        """
        is_open = self._latest != NONE
        cut, waiting = np.flatnonzero(is_open & acting), np.flatnonzero(is_open & ~acting)
        self.tables[1][self._latest[cut], cut] = next_steps.bytes.view(np.int64)[cut]
        if not len(waiting):  # the usual case, which skips NumPy's slow indexing of records
            batch, self._valid[0] = self._flatten(), False
            return batch
        # A row awaiting its turn saves its last step for the next rollout, and bootstraps from it.
        held = self._steps[self._latest[waiting], waiting]
        self._valid[self._latest[waiting], waiting] = False
        for row, step in zip(waiting, held, strict=True):
            earlier = np.flatnonzero(self._valid[:, row])
            if len(earlier) and self._endings[earlier[-1], row] == Ending.OPEN:
                self._finals[earlier[-1], row] = step
        batch = self._flatten()
        self._steps[0, waiting], self._valid[0] = held, is_open & ~acting
        return batch

    def _flatten(self) -> SampleBatch:
        steps, heads, finals = _flatten(self.tables[0], self.tables[1], self.tables[3])
        kind = self._steps.dtype
        return SampleBatch(steps.ravel().view(kind), heads.view(HEAD), finals.ravel().view(kind))

    def held(self) -> dict[str, NDArray[Any]]:
        """Views of each field of the steps that are held back for the next rollout."""
        fields = {name: self._steps[name][0] for name in self._steps.dtype.names or ()}
        return fields | {"valid": self._valid[0]}

    def _gather_views(self) -> None:
        shape = (*self._steps.shape, -1)
        self._bytes = self._steps.view(np.uint8).reshape(shape)
        self.tables: Tables = (
            self._steps.view(np.int64).reshape(shape),
            self._finals.view(np.int64).reshape(shape),
            (self._latest, self.returns, self.lengths, self._truncated_at),
            (self._valid, self._steps["rewards"], self._endings, self._returns, self._lengths),
        )


@merged_into_callers
@inner
def record(table: NDArray[np.uint8], acting: Flags, steps: Words, valid: Flags) -> None:
    """Copy every row's step from `table` into one slot of a rollout, for compiled rollouts."""
    words = viewed(table, np.int64)
    for row in range(len(acting)):
        valid[row] = acting[row]
        for i in range(words.shape[1]):
            steps[row, i] = words[row, i]


@kernel()
def record_finals(
    table: NDArray[np.uint8], offsets: Offsets, largest: float, truncated_at: Any, finals: Words
) -> bool:
    """Copy the final observations of truncated rows into `finals`. Say whether all are in range."""
    words, truncated = viewed(table, np.int64), np.empty(len(table), np.bool_)
    for row in range(len(table)):
        truncated[row] = truncated_at[row] != NONE
        for i in range(words.shape[1] if truncated[row] else 0):
            finals[truncated_at[row], row, i] = words[row, i]
    return find_unusable(table, offsets, truncated_at[:0], truncated, largest) == NONE


@kernel()
def credit(slot: int, outcomes: Outcomes, episodes: Any, rollout: Any) -> tuple[int, int]:
    """The kernel of `RolloutBuffer.add_outcomes`: credit rewards and endings to latest actions."""
    new_rewards, terminated, truncated = outcomes
    latest, returns, lengths, truncated_at = episodes
    valid, rewards, endings, returns_so_far, lengths_so_far = rollout
    truncations = 0
    for row in range(len(latest)):
        truncated_at[row] = NONE
        if valid[slot, row]:
            latest[row] = slot
            lengths[row] += 1
        if not math.isfinite(np.float32(new_rewards[row])):
            return truncations, row
        at = latest[row]
        returns[row] += new_rewards[row]
        if at != NONE:
            rewards[at, row] += new_rewards[row]
            returns_so_far[at, row], lengths_so_far[at, row] = returns[row], lengths[row]
            if terminated[row]:
                endings[at, row] = _TERMINATED
            elif truncated[row]:
                endings[at, row], truncated_at[row] = _TRUNCATED, at
                truncations += 1
        if terminated[row] or truncated[row]:
            latest[row], returns[row], lengths[row] = NONE, 0, 0
        new_rewards[row], terminated[row], truncated[row] = 0, False, False
    return truncations, NONE


@kernel(nogil=True)
def _flatten(slots: Words, slot_finals: Words, rollout: Any) -> tuple[Words, Records, Words]:
    """Gather the valid slots, row by row, into the three arrays of a SampleBatch."""
    valid, _, endings, returns, lengths = rollout
    times, rows, width = slots.shape
    count, most = 0, rows
    for time in range(times):
        for row in range(rows):
            count += valid[time, row]
            most += endings[time, row] != _OPEN
    steps, finals = np.empty((count, width), np.int64), np.empty((most, width), np.int64)
    heads = np.empty(most, HEAD)
    step = first = done = 0  # `first`: the current trajectory's start; `done`: trajectory count
    for row in range(rows):
        last = times - 1
        while last >= 0 and not valid[last, row]:
            last -= 1
        for time in range(last + 1):
            if not valid[time, row]:
                continue
            for i in range(width):
                steps[step, i] = slots[time, row, i]
            step += 1
            if time == last or endings[time, row] != _OPEN:
                head, length = heads[done], step - first
                head.lengths, head.endings, head.episodes = length, endings[time, row], row
                head.first_steps, head.returns = lengths[time, row] - length, returns[time, row]
                for i in range(width):
                    finals[done, i] = slot_finals[time, row, i]
                first, done = step, done + 1
    return steps, heads[:done], finals[:done]
