"""`SampleBatch`, the one form in which experience is sent, queued, stored and learned from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.sources import Source, decode_versions, encode_versions
from paceline.data.spaces import Inputs
from paceline.data.steps import Flags, Records

# The record that describes one trajectory as a whole.
HEAD = np.dtype(
    [
        ("lengths", np.int64),  # how many steps the trajectory has
        ("endings", np.uint8),  # an Ending
        ("episodes", np.int64),  # the episode's number at its sender, or the row in a rollout
        ("first_steps", np.int64),  # the index of the trajectory's first step in its episode
        ("returns", np.float64),  # the whole episode's return, unless the trajectory is OPEN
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
    # One step record for each trajectory, which holds the observation that followed its last
    # action. A terminated trajectory's record is not used.
    finals: Records

    def __len__(self) -> int:
        return len(self.steps)

    @classmethod
    def of_episodes(cls, steps: Records, firsts: NDArray[np.intp]) -> "SampleBatch":
        """Cut `steps` into terminated trajectories that begin at the indices `firsts`.

        Their returns are NaN, so no statistic counts them as finished episodes.
        """
        lengths = np.diff(np.unique(np.append(firsts, len(steps))))
        heads = np.zeros(len(lengths), HEAD)
        heads["lengths"], heads["endings"], heads["returns"] = lengths, Ending.TERMINATED, np.nan
        return cls(steps, heads, np.zeros(len(heads), steps.dtype))

    @classmethod
    def join(cls, parts: Sequence["SampleBatch"]) -> "SampleBatch":
        def joined(arrays: tuple[Records, ...]) -> Records:
            # Join the raw bytes: NumPy joins records field by field, which is far slower.
            return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)

        if len(parts) == 1:
            return parts[0]
        return cls(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))

    def to_stored(self) -> dict[str, NDArray[np.uint8]]:
        """The bytes of `steps`, `heads` and `finals`, as checkpoints and run folders hold them."""
        layout = stored_step_type(self.steps.dtype)
        steps, finals = _converted(self.steps, layout), _converted(self.finals, layout)
        steps["versions"] = encode_versions(self.steps)
        parts = {"steps": steps, "heads": self.heads, "finals": finals}
        return {name: records.view(np.uint8) for name, records in parts.items()}

    @classmethod
    def from_stored(
        cls,
        step_type: np.dtype[Any],
        steps: NDArray[Any],
        heads: NDArray[Any],
        finals: NDArray[Any],
    ) -> "SampleBatch":
        """Rebuild a batch from the three byte arrays of `to_stored`."""
        layout = stored_step_type(step_type)
        steps, finals = (_converted(part.view(layout), step_type) for part in (steps, finals))
        steps["versions"], steps["sources"] = decode_versions(steps["versions"])
        return cls(steps, np.array(heads).view(HEAD), finals)

    @property
    def stops(self) -> NDArray[np.int64]:
        """For each trajectory, the index after its last step."""
        return np.cumsum(self.heads["lengths"], dtype=np.int64)

    @property
    def bootstrapped(self) -> Flags:
        """For each trajectory, whether its return is bootstrapped from its final observation."""
        return np.asarray(self.heads["endings"] != Ending.TERMINATED.value)

    @property
    def sampled(self) -> Flags:
        """For each step, whether the policy sampled its action."""
        return np.asarray(self.steps["sources"] == Source.POLICY.value)

    def ends(self) -> Flags:
        """For each step, whether it is the last of its trajectory."""
        ends = np.zeros(len(self), bool)
        ends[self.stops - 1] = True
        return ends

    def sequence_starts(self, longest: int) -> NDArray[np.int64]:
        """The first index of each sequence, when trajectories are cut every `longest` steps.

        No sequence spans two trajectories, so a recurrent network never resets inside one.
        """
        steps, lengths = np.arange(len(self)), self.heads["lengths"]
        if longest == 1:
            return steps
        return np.flatnonzero((steps - np.repeat(self.stops - lengths, lengths)) % longest == 0)

    def column(self, name: str) -> NDArray[Any]:
        """One field of every step, as a contiguous copy."""
        return np.array(self.steps[name])

    def inputs(self) -> Inputs:
        """The network inputs of every step, then of each bootstrapped final observation."""
        steps, finals, followed = self.steps, self.finals, self.bootstrapped
        return Inputs._make(np.concatenate([steps[n], finals[n][followed]]) for n in Inputs._fields)

    def finished_episodes(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The whole return and length of each episode that ends in this batch."""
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
        """A copy of the trajectories with these indices, in this order."""
        steps = take(self.steps, self.places_of(trajectories))
        return SampleBatch(steps, self.heads[trajectories], take(self.finals, trajectories))

    def places_of(self, trajectories: NDArray[np.intp]) -> NDArray[np.intp]:
        """The indices in `steps` of these trajectories' steps, in this order."""
        lengths = self.heads["lengths"][trajectories]
        shifts = self.stops[trajectories] - np.cumsum(lengths)
        return np.asarray(np.arange(lengths.sum()) + np.repeat(shifts, lengths))

    def cut(self, longest: int) -> "SampleBatch":
        """The same steps, as terminated trajectories of at most `longest` steps."""
        firsts = np.append(self.stops, np.arange(0, len(self), longest))
        return SampleBatch.of_episodes(self.steps, firsts)

    def without(self, fields: Collection[str]) -> "SampleBatch":
        """A smaller copy, in whose step records these fields have a width of 0."""
        step = self.steps.dtype
        narrow = np.dtype(
            [(n, step[n].base, (0,) if n in fields else step[n].shape) for n in step.names or ()]
        )
        return SampleBatch(
            _converted(self.steps, narrow), self.heads, _converted(self.finals, narrow)
        )


def stored_step_type(step_type: np.dtype[Any]) -> np.dtype[Any]:
    """The layout of a step in stored files, where the `versions` field encodes the source too."""
    names = [name for name in step_type.names or () if name != "sources"]
    return np.dtype([(name, step_type[name]) for name in names], align=True)


def take(records: Records, places: NDArray[np.intp]) -> Records:
    """The records at the flat indices `places`, copied as bytes, which is faster than by field."""
    table = records.view(np.uint8).reshape(-1, records.itemsize)
    return table.take(places, axis=0).reshape(-1).view(records.dtype)


def _converted(records: Records, layout: np.dtype[Any]) -> Records:
    """A copy in another layout. Fields that `records` lacks are zero."""
    converted = np.zeros(len(records), layout)
    for name in layout.names or ():
        if name in (records.dtype.names or ()) and converted[name].size:
            converted[name] = records[name]
    return converted
