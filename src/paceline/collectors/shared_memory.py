"""Rollouts and weights in memory that the trainer shares with its actor processes."""

from multiprocessing.heap import Arena
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.rollout import Schema, carve


class SharedSlots:
    """A ring of slots, each with the same arrays for every policy.

    The memory has no name (on POSIX it is unlinked at once), so none is left behind however
    the processes end. It reaches a child only as an argument of its start.
    """

    def __init__(self, layouts: dict[str, Schema], count: int) -> None:
        self._layouts, self._count = layouts, count
        size = sum(carve(layout, None)[1] for layout in layouts.values())
        self._arena = Arena(count * size)

    def views(self) -> list[dict[str, dict[str, NDArray[Any]]]]:
        """By slot, then by policy, then by name."""
        slots: list[dict[str, dict[str, NDArray[Any]]]] = [{} for _ in range(self._count)]
        offset = 0
        for slot in slots:
            for policy, layout in self._layouts.items():
                slot[policy], offset = carve(layout, self._arena.buffer, offset)
        return slots


def layout_of(arrays: dict[str, Any]) -> Schema:
    return {name: (np.shape(array), np.asarray(array).dtype) for name, array in arrays.items()}
