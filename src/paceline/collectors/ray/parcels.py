"""Rollouts as they cross the network."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.rollout import Rollout

# These are read only where a trajectory ends. Sent whole, they would double the traffic.
_AT_ENDS = ("final_", "episode_")


class Parcel(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    ends: NDArray[np.bool_]  # [time, row]
    at_ends: dict[str, NDArray[Any]]  # [end, ...]

    @classmethod
    def of(cls, rollout: Rollout) -> "Parcel":
        is_rows_last = np.cumsum(rollout.valid[::-1], axis=0)[::-1] == 1
        ends = rollout.valid & (rollout.terminated | rollout.truncated | is_rows_last)
        arrays = rollout.arrays()
        sparse = [name for name in arrays if name.startswith(_AT_ENDS)]
        at_ends = {name: arrays.pop(name)[ends] for name in sparse}
        return cls(arrays, ends, at_ends)

    def open(self) -> Rollout:
        """Most of its arrays are read-only views of Ray's object store."""
        spread = {}
        for name, values in self.at_ends.items():
            spread[name] = np.zeros(self.ends.shape + values.shape[1:], values.dtype)
            spread[name][self.ends] = values
        return Rollout.from_arrays(self.arrays | spread)
