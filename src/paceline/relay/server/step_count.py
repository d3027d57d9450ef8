"""Counting the steps that a restart loses."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from paceline.data.storage import write_atomically, writing


class StepCount:
    """How many steps each policy has taken in, and how many of them a checkpoint accounts for.

    The first count is a file mapped into memory, which is current however the process ends. So at
    a start, the difference is what was queued, or learned after the checkpoint.
    """

    def __init__(self, path: Path, policies: Iterable[str]) -> None:
        self._path, self._settled = path, dict.fromkeys(sorted(policies), 0)
        self._places = {policy: place for place, policy in enumerate(self._settled)}

    def open(self) -> dict[str, int]:
        """After any `restore`. Returns each policy's lost steps."""
        taken = settled = np.array(list(self._settled.values()), "<i8")
        with suppress(OSError, ValueError):  # without a usable file, no loss is known
            taken = np.maximum(settled, np.fromfile(self._path, "<i8").reshape(settled.shape))
        write_atomically(self._path, settled.tobytes())  # so that a loss is counted once
        with writing(self._path):
            self._taken = np.memmap(self._path, "<i8", "r+")
        return dict(zip(self._settled, (taken - settled).tolist(), strict=True))

    def take(self, policy: str, steps: int) -> None:
        self._taken[self._places[policy]] += steps

    def settle(self, policy: str, queued: int) -> None:
        """All but the `queued` steps have gone to the learner, or been dropped."""
        self._settled[policy] = int(self._taken[self._places[policy]]) - queued

    def describe(self) -> dict[str, int]:
        return dict(self._settled)

    def restore(self, settled: Mapping[str, int]) -> None:
        self._settled = {policy: int(settled[policy]) for policy in self._settled}
