"""One policy's bounded queue of experience."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from paceline.wire.fragments import Fragments


class Batching(NamedTuple):
    """When there is enough for an update, and how much may wait."""

    size: int
    counts_fragments: bool  # whether `size` is of fragments, not steps
    capacity: int  # steps
    max_lag: int


class Backlog:
    """The learner gets the newest version's steps first. Taken in order of arrival, everything
    would be `max_lag` old whenever agents outrun the learner. The caller holds a lock."""

    def __init__(self, batching: Batching) -> None:
        self.version = self.steps = self.received = self.learned = 0
        self.dropped: Counter[str] = Counter(too_old=0, no_room=0)
        self.lag = 0.0  # of the latest batch
        self._batching, self._fragments = batching, 0
        self._by_version: dict[int, deque[Fragments]] = {}  # of each entry's newest step

    @property
    def full(self) -> bool:
        return self.steps >= self._batching.capacity

    @property
    def ready(self) -> bool:
        size, counts_fragments, *_ = self._batching
        return self.full or (self._fragments if counts_fragments else self.steps) >= size

    def make_room(self) -> bool:
        """If full, drop steps of older versions than the current one. Says whether any went."""
        before = self.steps
        while self.full and (oldest := min(self._by_version)) < self.version:
            self.dropped["no_room"] += len(self._pop(oldest))
        return self.steps < before

    def add(self, fragments: Fragments) -> int:
        """Returns how many of the steps were too old."""
        self.received += len(fragments)
        fresh = self._fresh(fragments)
        self._push(fresh)
        return len(fragments) - len(fresh)

    def advance(self, version: int) -> None:
        self.version = version
        oldest = version - self._batching.max_lag
        while self._by_version and (stalest := min(self._by_version)) < oldest:
            self.dropped["too_old"] += len(self._pop(stalest))

    def take(self, most_steps: int) -> Fragments | None:
        """A batch of whole fragments, cut short once it has `most_steps`. If dropping old steps
        leaves too few for one, nothing."""
        size, counts_fragments, *_ = self._batching
        parts, was_full = [], self.full
        while self._by_version and size > 0 and most_steps > 0:
            part = self._fresh(self._pop(max(self._by_version)))
            count = int(np.searchsorted(part.stops, most_steps)) + 1
            enough = size if counts_fragments else int(np.searchsorted(part.stops, size)) + 1
            part, rest = part.split(min(count, enough))
            self._push(rest, first=True)
            size -= len(part.heads) if counts_fragments else len(part)
            most_steps -= len(part)
            parts.append(part)
        if not any(parts) or (size > 0 and most_steps > 0 and not was_full):
            for part in reversed(parts):
                self._push(part, first=True)
            return None
        batch = Fragments.join(parts)
        self.learned += len(batch)
        self.lag = float(self.version - batch.steps["versions"].mean())
        return batch

    def _fresh(self, fragments: Fragments) -> Fragments:
        fresh = fragments.since(self.version - self._batching.max_lag)
        self.dropped["too_old"] += len(fragments) - len(fresh)
        return fresh

    def _push(self, fragments: Fragments, *, first: bool = False) -> None:
        if len(fragments):
            entries = self._by_version.setdefault(int(fragments.steps["versions"].max()), deque())
            entries.insert(0 if first else len(entries), fragments)
            self.steps += len(fragments)
            self._fragments += len(fragments.heads)

    def _pop(self, version: int) -> Fragments:
        fragments = self._by_version[version].popleft()
        if not self._by_version[version]:
            del self._by_version[version]
        self.steps -= len(fragments)
        self._fragments -= len(fragments.heads)
        return fragments
