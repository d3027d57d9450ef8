"""Experience on its way from agents to the learner: runs of steps, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.blueprint import Blueprint
from paceline.rollout import Rollout, schema
from paceline.spaces import Inputs

Records = NDArray[Any]

# Widest type first, so that every field of a record is aligned.
STEP_FIELDS = (
    *("versions", "features", "actions", "log_probs", "rewards", "states", "memory"),
    *("masks", "pixels"),
)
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
    OPEN = 0
    TERMINATED = 1
    TRUNCATED = 2


def step_type(blueprint: Blueprint) -> np.dtype[Any]:
    """One step as one record, so that moving steps about is a single copy."""
    entries = schema(blueprint)
    return np.dtype([(name, *entries[name][::-1]) for name in STEP_FIELDS], align=True)


def inputs_of(records: Records) -> Inputs:
    return Inputs(records["features"], records["pixels"], records["states"], records["memory"])


class Piece(NamedTuple):
    """One fragment, as cheap to make and to hold as can be: episodes may be one step long."""

    records: bytes  # of its steps, then one more whose inputs are what followed them
    head: tuple[int, int, int, int, float]  # the fields of HEAD

    @property
    def length(self) -> int:
        return self.head[0]


@dataclass(frozen=True)
class Fragments:
    steps: Records
    heads: Records  # one HEAD for each fragment
    finals: Records  # for each fragment, a step whose inputs followed it, unless it terminated

    def __len__(self) -> int:
        return len(self.steps)

    @classmethod
    def of(cls, pieces: Sequence[Piece], step: np.dtype[Any]) -> "Fragments":
        heads = np.array([piece.head for piece in pieces], HEAD)
        size = step.itemsize
        steps = bytearray().join([piece.records[:-size] for piece in pieces])
        finals = b"".join([piece.records[-size:] for piece in pieces])
        return cls(np.frombuffer(steps, step), heads, np.frombuffer(finals, step))

    @classmethod
    def join(cls, parts: Sequence["Fragments"]) -> "Fragments":
        def joined(arrays: list[Records]) -> Records:
            # NumPy's own joining of records goes field by field.
            return np.frombuffer(b"".join([array.tobytes() for array in arrays]), arrays[0].dtype)

        return cls(*(joined([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    @property
    def stops(self) -> NDArray[np.int64]:
        """For each fragment, the index after its last step."""
        return np.cumsum(self.heads["lengths"], dtype=np.int64)

    def split(self, count: int) -> tuple["Fragments", "Fragments"]:
        """The first `count` fragments, and the rest."""
        at = self.heads["lengths"][:count].sum()
        return (
            Fragments(self.steps[:at], self.heads[:count], self.finals[:count]),
            Fragments(self.steps[at:], self.heads[count:], self.finals[count:]),
        )

    def since(self, version: int) -> "Fragments":
        """Without the steps of older versions, and whatever comes before one in its fragment."""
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
        return Fragments(steps, heads[left], self.finals[left])

    def rollouts(self, blueprint: Blueprint) -> list[Rollout]:
        """Rollouts of one row. An open fragment has to be the last of its row."""
        whole = Rollout.allocate(blueprint, len(self), 1)
        arrays, heads, stops = whole.arrays(), self.heads, self.stops
        for name in STEP_FIELDS:
            arrays[name][:, 0] = self.steps[name]
        last = (stops - 1, 0)
        whole.valid.fill(True)
        whole.final.put(last, inputs_of(self.finals))
        whole.terminated[last] = heads["endings"] == Ending.TERMINATED
        whole.truncated[last] = heads["endings"] == Ending.TRUNCATED
        whole.episode_returns[last] = heads["returns"]
        whole.episode_lengths[last] = heads["first_steps"] + heads["lengths"]
        cuts = stops[:-1][heads["endings"][:-1] == Ending.OPEN].tolist()
        return [
            Rollout.from_arrays({name: array[start:stop] for name, array in arrays.items()})
            for start, stop in zip([0, *cuts], [*cuts, len(self)], strict=True)
        ]
