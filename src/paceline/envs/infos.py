"""The environment's own metrics: the numbers in the `info` of its steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from paceline.data.experience import EpisodeInfo
from paceline.errors import did_you_mean

# Of one info. What lies beyond is not looked at.
MOST_KEYS, MOST_DEPTH = 256, 8
# Dicts that refer to each other, as a graph's nodes may, lead to billions of entries in 8 levels.
MOST_ENTRIES = 10_000


class InfoRecorder:
    """Turns the infos of one policy's rows into an EpisodeInfo for each episode that ends."""

    def __init__(self, sum_keys: Sequence[str], rows: int) -> None:
        self.sum_keys, self.finished = sum_keys, list[EpisodeInfo]()
        self._sums = np.zeros((rows, len(sum_keys)))
        self._unseen, self._others = set(sum_keys), set[str]()

    def add(self, row: int, info: Any) -> None:
        """Count one step's. Needed only where there are `sum_keys`."""
        found = numbers_in(info)
        self._sums[row] += [found.get(key, 0.0) for key in self.sum_keys]
        if self._unseen:
            self._unseen -= found.keys()
            self._others = set(found) or self._others

    def finish(self, row: int, info: Any) -> None:
        """Count an episode's last."""
        if self.sum_keys:
            self.add(row, info)
        elif not info:
            return
        sums = dict(zip(self.sum_keys, self._sums[row].tolist(), strict=True))
        self.finished.append(EpisodeInfo(row, numbers_in(info), sums))
        self.forget(row)

    def forget(self, rows: Any) -> None:
        self._sums[rows] = 0

    def take(self, notices: list[str]) -> list[EpisodeInfo]:
        finished, self.finished = self.finished, []
        while finished and self._unseen:
            key = self._unseen.pop()
            notices.append(
                f"info_sums names {key!r}, and no info has had such a number yet."
                + did_you_mean(key, self._others)
            )
        return finished


def numbers_in(info: Any) -> dict[str, float]:
    """Finite numbers and booleans, under their keys joined with dots."""
    if not isinstance(info, Mapping):
        return {}
    numbers = {}
    for prefix, key, value in islice(_walk(info, "", MOST_DEPTH), MOST_ENTRIES):
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < 1e300:  # which leaves out NaN too
            numbers[f"{prefix}{key}"] = float(value)
            if len(numbers) == MOST_KEYS:
                break
    return numbers


def _walk(info: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    """Every entry, with the keys that lead to its dict."""
    for key, value in info.items():
        yield prefix, key, value
        if depth > 1 and isinstance(value, Mapping):
            yield from _walk(value, f"{prefix}{key}.", depth - 1)
