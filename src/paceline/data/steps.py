"""The table of step records that every actor, agent and policy writes its steps into."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import MASK_KEY, Inputs
from paceline.data.spaces.candidates import has_sequence, read_row_mask
from paceline.errors import EnvError
from paceline.runtime.jit import inner_with_arrays, kernel
from paceline.runtime.lean_calls import merged_into_callers, viewed

Records = NDArray[Any]
Flags = NDArray[np.bool_]
# The byte offsets of a record's features, states, actions, log-probability, masks and pixels.
Offsets = tuple[int, int, int, int, int, int]

NONE = -1  # means "no row" or "no slot" in kernels, which cannot use None for that
ONE_ROW = np.ones(1, bool)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class UnusableStepError(EnvError):
    """No action can be chosen for the step in `row`."""

    row: int


class StepTable:
    """Records of `ModelSpec.step_type`, with views of their fields.

    Kernels take the records as `bytes` and `offsets`, so that one compilation serves all spaces.
    """

    def __init__(self, spec: ModelSpec, count: int, largest: float = _LARGEST_FLOAT) -> None:
        self.spec, self.largest, self.offsets = spec, largest, spec.step_offsets
        self.bytes = np.zeros((count, spec.step_type.itemsize), np.uint8)
        self.records = records = np.frombuffer(self.bytes, spec.step_type)
        self.inputs = Inputs(
            records["features"],
            records["pixels"],
            records["states"],
            records["rnn_state"],
            records["masks"],
        )
        self.masks, self.actions = self.inputs.masks, records["actions"]
        self.masks.fill(True)
        self.masked = False  # whether a mask has ever been written

    @property
    def has_illegal(self) -> bool:
        """Whether some choices may be illegal, because of a mask or because rows are absent."""
        return self.masked or bool(self.spec.observations.candidates)

    @property
    def masks_padding(self) -> bool:
        """Whether only a mask tells candidates from padding. A final observation without one cannot
        be valued, so the observation before it, the nearest that can, takes its place."""
        spec = self.spec
        is_padded = spec.scores_rows and not has_sequence(spec.observations.space)
        return self.masked and is_padded

    def write(self, row: int, observation: Any, mask: Any = None) -> None:
        """Flatten an observation into `row`. `mask` overrides an action mask inside it."""
        observations = self.spec.observations
        observations.write(observation, self.inputs, row)
        if mask is None and observations.has_mask:
            mask = observation.get(MASK_KEY)
        if observations.candidates:
            self.write_candidates(row, observation, mask)
        elif mask is not None and self.masks.size:
            self.spec.actions.write_mask(mask, self.masks[row])
            self.masked = True
        elif self.masked:
            self.masks[row] = True

    def write_candidates(self, row: int, observation: Any, mask: Any) -> None:
        """Copy an observation's candidates into `row`. Those that `mask` allows become legal."""
        count = self.spec.observations.write_candidates(observation, self.inputs.features[row])
        legal = self.masks[row]
        legal[:count], legal[count:] = True, False
        if mask is not None:
            legal[:count], self.masked = read_row_mask(mask, count), True
            self.erase_illegal_rows(row)

    def erase_illegal_rows(self, steps: int | slice) -> None:
        """The candidates model never reads these rows, so users may pad with anything, even NaN."""
        if self.spec.scores_rows and (rows := self.spec.observations.candidates):
            rows.of(self.inputs.features[steps])[~self.masks[steps]] = 0

    def write_final(self, row: int, observation: Any, mask: Any = None) -> None:
        """Flatten the last observation of an episode. A malformed mask is ignored, unless the
        algorithm needs it to value the observation, as DQN does."""
        self.masks[row] = True
        try:
            self.write(row, observation, mask)
        except EnvError:
            if self.spec.reads_final_masks or self.spec.observations.candidates:
                raise
            self.spec.observations.write(observation, self.inputs, row)

    def check(self, rows: Flags, first: int = 0, *, final: bool = False) -> None:
        """Raise UnusableStepError if a step has a number out of range, or no legal action.

        `rows` flags the steps to check, from row `first` on. A `final` step needs no legal action.
        """
        table = self.bytes[first : first + len(rows)]
        branches = self.spec.actions.branches[: 0 if final else None]
        if (row := find_unusable(table, self.offsets, branches, rows, self.largest)) != NONE:
            error = UnusableStepError(self._fault_of(first + row))
            error.row = first + row
            raise error

    def _fault_of(self, row: int) -> str:
        for name, field in (("observation", "features"), ("global state", "states")):
            values = self.records[field][row]
            if len(bad := np.flatnonzero(~(np.abs(values) <= self.largest))):
                return (
                    f"The {name} holds {values[bad[0]]} at flat index {bad[0]}. Every number "
                    f"must be finite, and at most {self.largest:g} either way."
                )
        if self.spec.observations.candidates:
            return (
                "An action is due, but the observation has no candidates, or the action mask "
                "forbids them all. Offer at least one, such as a row that means 'wait', or end "
                "the episode."
            )
        return "The action mask forbids every action. Leave at least one legal, or end the episode."


@merged_into_callers
@inner_with_arrays
def fields_of(table: NDArray[np.uint8], offsets: Offsets) -> tuple[Any, Any, Any, Any, Any]:
    """Views of the versions, features, masks, actions and log-probabilities."""
    features, states, actions, log_prob, masks, end = offsets
    floats = viewed(table, np.float32)
    return (
        viewed(table, np.int64)[:, 0],
        floats[:, features // 4 : states // 4],
        viewed(table, np.bool_)[:, masks:end],
        floats[:, actions // 4 : log_prob // 4],
        floats[:, log_prob // 4],
    )


@kernel()
def find_unusable(
    table: NDArray[np.uint8], offsets: Offsets, branches: Any, rows: Flags, largest: float
) -> int:
    """The first flagged row with a number beyond `largest` or without a legal action, or NONE."""
    floats = viewed(table, np.float32)
    for row in range(len(rows)):
        usable = True
        for column in range(offsets[0] // 4, offsets[2] // 4):
            usable &= abs(floats[row, column]) <= np.float32(largest)
        first = offsets[4]
        for size in branches:
            possible = False
            for j in range(first, first + size):
                possible |= table[row, j] != 0
            usable &= possible
            first += size
        if rows[row] and not usable:
            return row
    return NONE
