"""Experience as it travels, queues, is recorded and is learned from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.spaces import Inputs
from paceline.data.steps import Flags, Records

# What is known of a trajectory as a whole. relay.proto explains the fields.
HEAD = np.dtype(
    [
        ("lengths", np.int64),
        ("endings", np.uint8),
        ("episodes", np.int64),
        ("first_steps", np.int64),
        ("returns", np.float64),
    ]
)


class Ending(IntEnum):
    """Why a trajectory stops."""

    OPEN = 0  # the episode goes on
    TERMINATED = 1
    TRUNCATED = 2


@dataclass(frozen=True)
class SampleBatch:
    """Trajectories laid end to end. Each is a run of consecutive steps from one episode."""

    steps: Records
    heads: Records  # one HEAD for each trajectory
    finals: Records  # for each trajectory, a step whose inputs followed it, unless it terminated

    def __len__(self) -> int:
        return len(self.steps)

    @classmethod
    def of_episodes(cls, steps: Records, firsts: NDArray[np.intp]) -> "SampleBatch":
        """Trajectories that begin at `firsts`, with nothing to bootstrap from or to report."""
        lengths = np.diff(np.unique(np.append(firsts, len(steps))))
        heads = np.zeros(len(lengths), HEAD)
        heads["lengths"], heads["endings"], heads["returns"] = lengths, Ending.TERMINATED, np.nan
        return cls(steps, heads, np.zeros(len(heads), steps.dtype))

    @classmethod
    def join(cls, parts: Sequence["SampleBatch"]) -> "SampleBatch":
        def joined(arrays: tuple[Records, ...]) -> Records:
            # NumPy's own joining of records goes field by field.
            return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)

        if len(parts) == 1:
            return parts[0]
        return cls(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def stops(self) -> NDArray[np.int64]:
        """For each trajectory, the index after its last step."""
        return np.cumsum(self.heads["lengths"], dtype=np.int64)

    @property
    def bootstrapped(self) -> Flags:
        """For each trajectory, whether its value goes on from its final observation."""
        return np.asarray(self.heads["endings"] != Ending.TERMINATED)

    def ends(self) -> Flags:
        """For each step, whether it is the last of its trajectory."""
        ends = np.zeros(len(self), bool)
        ends[self.stops - 1] = True
        return ends

    def sequence_starts(self, longest: int) -> NDArray[np.int64]:
        """Cut trajectories into sequences. None crosses an ending, so none needs a reset inside."""
        steps, lengths = np.arange(len(self)), self.heads["lengths"]
        if longest == 1:
            return steps
        return np.flatnonzero((steps - np.repeat(self.stops - lengths, lengths)) % longest == 0)

    def column(self, name: str) -> NDArray[Any]:
        """One field of every step, as a contiguous copy."""
        return np.array(self.steps[name])

    def inputs(self) -> Inputs:
        """Those of every step, then the final ones of the `bootstrapped` trajectories."""
        steps, finals, followed = self.steps, self.finals, self.bootstrapped
        return Inputs._make(np.concatenate([steps[n], finals[n][followed]]) for n in Inputs._fields)

    def finished_episodes(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The whole return and length of each episode that ends here."""
        heads = self.heads[
            (self.heads["endings"] != Ending.OPEN) & ~np.isnan(self.heads["returns"])
        ]
        return np.array(heads["returns"]), heads["first_steps"] + heads["lengths"]

    def split(self, count: int) -> tuple["SampleBatch", "SampleBatch"]:
        """The first `count` trajectories, and the rest."""
        at = self.heads["lengths"][:count].sum()
        return (
            SampleBatch(self.steps[:at], self.heads[:count], self.finals[:count]),
            SampleBatch(self.steps[at:], self.heads[count:], self.finals[count:]),
        )

    def select(self, trajectories: NDArray[np.intp]) -> "SampleBatch":
        """A copy of those, in that order."""
        heads = self.heads[trajectories]
        shifts = self.stops[trajectories] - np.cumsum(heads["lengths"])
        places = np.arange(heads["lengths"].sum()) + np.repeat(shifts, heads["lengths"])
        return SampleBatch(take(self.steps, places), heads, take(self.finals, trajectories))

    def cut(self, longest: int) -> "SampleBatch":
        """The same steps, `of_episodes` no longer than this."""
        firsts = np.append(self.stops, np.arange(0, len(self), longest))
        return SampleBatch.of_episodes(self.steps, firsts)

    def since(self, version: int) -> "SampleBatch":
        """Without the steps of older versions, and whatever comes before one in its trajectory."""
        too_old = self.steps["versions"] < version
        if not too_old.any():
            return self
        lengths, stops, places = self.heads["lengths"], self.stops, np.arange(len(self))
        starts = stops - lengths
        kept_from = np.maximum(starts, np.maximum.reduceat((places + 1) * too_old, starts))
        heads = self.heads.copy()
        heads["lengths"] = stops - kept_from
        heads["first_steps"] += kept_from - starts
        left = heads["lengths"] > 0
        steps = self.steps[places >= np.repeat(kept_from, lengths)]
        return SampleBatch(steps, heads[left], self.finals[left])

    def without(self, fields: Collection[str]) -> "SampleBatch":
        """A copy in which these fields have no width."""
        step = self.steps.dtype
        names = step.names or ()
        narrow = np.dtype(
            [(n, step[n].base, (0,) if n in fields else step[n].shape) for n in names]
        )
        steps, finals = np.zeros(len(self), narrow), np.zeros(len(self.heads), narrow)
        for name in set(names) - set(fields):
            steps[name], finals[name] = self.steps[name], self.finals[name]
        return SampleBatch(steps, self.heads, finals)


def take(records: Records, places: NDArray[np.intp]) -> Records:
    """Those at flat `places`. It goes by bytes, since NumPy copies records field by field."""
    table = records.view(np.uint8).reshape(-1, records.itemsize)
    return table.take(places, axis=0).reshape(-1).view(records.dtype)
