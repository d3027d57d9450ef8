"""One policy's bounded queue of experience."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.wire.fragments import Fragments


class Batching(NamedTuple):
    """When there is enough for an update, and how much may wait."""

    size: int
    counts_fragments: bool  # whether `size` is of fragments, not steps
    capacity: int  # steps
    max_lag: int


@dataclass
class _Shelf:
    """What arrived while one version was the current one, in order."""

    entries: deque[Fragments] = field(default_factory=deque)
    steps: int = 0
    fragments: int = 0


class Backlog:
    """Steps that have waited through more than two updates are leftovers, for the learner to
    take only when it has nothing else. Update after update on one policy's steps overshoots,
    however they are weighted. The caller holds a lock."""

    def __init__(self, batching: Batching) -> None:
        self.version = self.steps = self.received = self.learned = 0
        self.dropped: Counter[str] = Counter(too_old=0, no_room=0)
        self.lag = 0.0  # of the latest batch
        self._batching = batching
        self._shelves: dict[int, _Shelf] = {}

    @property
    def full(self) -> bool:
        return self.steps >= self._batching.capacity

    def available(self, leftovers: bool) -> int:
        return sum(self._shelves[version].steps for version in self._order(leftovers))

    def ready(self, leftovers: bool) -> bool:
        size, counts_fragments, capacity, _ = self._batching
        steps = self.available(leftovers)
        fragments = sum(self._shelves[version].fragments for version in self._order(leftovers))
        return steps >= capacity or (fragments if counts_fragments else steps) >= size

    def make_room(self) -> bool:
        """If full, drop steps that came before the latest update. Says whether any went."""
        before = self.steps
        while self.full and (oldest := min(self._shelves)) < self.version:
            self.dropped["no_room"] += len(self._pop(oldest))
        return self.steps < before

    def add(self, fragments: Fragments) -> int:
        """Returns how many of the steps were too old."""
        self.received += len(fragments)
        fresh = self._fresh(fragments)
        self._push(self.version, fresh)
        return len(fragments) - len(fresh)

    def advance(self, version: int) -> None:
        self.version = version
        while self._shelves and (oldest := min(self._shelves)) < version - self._batching.max_lag:
            self.dropped["too_old"] += len(self._pop(oldest))

    def take(self, most_steps: int, leftovers: bool) -> Fragments | None:
        """A batch of whole fragments, cut short once it has `most_steps`. If dropping old steps
        leaves too few for one, nothing."""
        size, counts_fragments, capacity, _ = self._batching
        most_steps = min(most_steps, capacity)
        parts: list[tuple[int, Fragments]] = []
        for version in self._order(leftovers):
            while version in self._shelves and size > 0 and most_steps > 0:
                part = self._fresh(self._pop(version, newest=True))
                count = int(np.searchsorted(part.stops, most_steps)) + 1
                enough = size if counts_fragments else int(np.searchsorted(part.stops, size)) + 1
                part, rest = part.split(min(count, enough))
                self._push(version, rest)
                size -= len(part.heads) if counts_fragments else len(part)
                most_steps -= len(part)
                parts.append((version, part))
        if not parts or (size > 0 and most_steps > 0):
            for version, part in reversed(parts):
                self._push(version, part)
            return None
        batch = Fragments.join([part for _, part in parts])
        self.learned += len(batch)
        self.lag = float(self.version - batch.steps["versions"].mean())
        return batch

    def _order(self, leftovers: bool) -> list[int]:
        """What came during the last update goes first, so a learner that keeps up leaves none."""
        now = self.version
        recent = [version for version in (now - 1, now, now - 2) if version in self._shelves]
        return recent + sorted(self._shelves.keys() - recent if leftovers else (), reverse=True)

    def _fresh(self, fragments: Fragments) -> Fragments:
        fresh = fragments.since(self.version - self._batching.max_lag)
        self.dropped["too_old"] += len(fragments) - len(fresh)
        return fresh

    def _push(self, version: int, fragments: Fragments) -> None:
        if len(fragments):
            shelf = self._shelves.setdefault(version, _Shelf())
            shelf.entries.append(fragments)
            self._count(shelf, fragments, +1)

    def _pop(self, version: int, *, newest: bool = False) -> Fragments:
        shelf = self._shelves[version]
        fragments = shelf.entries.pop() if newest else shelf.entries.popleft()
        self._count(shelf, fragments, -1)
        if not shelf.entries:
            del self._shelves[version]
        return fragments

    def _count(self, shelf: _Shelf, fragments: Fragments, sign: int) -> None:
        self.steps += sign * len(fragments)
        shelf.steps += sign * len(fragments)
        shelf.fragments += sign * len(fragments.heads)
