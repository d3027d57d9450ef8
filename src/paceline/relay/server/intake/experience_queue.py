"""One policy's bounded queue of experience."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.data.sample_batch import SampleBatch
from paceline.relay.server.intake.selection import select

# A learner that replays takes up to the first number of steps at a time. Once more than the second
# wait, it cannot keep up, and takes the excess too: better fewer gradient steps than lost data.
_REPLAY_BATCH, _REPLAY_BACKLOG = 500, 10_000


class Batching(NamedTuple):
    """When there is enough for an update, and how much may wait."""

    size: int
    counts_fragments: bool  # whether `size` is of fragments, not steps
    capacity: int  # steps
    max_lag: int
    replays: bool = False  # whether the learner wants every step, however old


@dataclass
class _Bucket:
    """What arrived while one version was the current one, in order."""

    entries: deque[SampleBatch] = field(default_factory=deque)
    steps: int = 0
    fragments: int = 0


class ExperienceQueue:
    """The steps that wait for one policy's learner. The caller holds a lock.

    Steps that have waited through more than two updates are leftovers, for the learner to take
    only when it has nothing else. Update after update on one version's steps overshoots, however
    they are weighted.
    """

    def __init__(self, batching: Batching) -> None:
        self.version = self.steps = self.learned = 0
        self.dropped: Counter[str] = Counter(too_old=0, no_room=0, expired=0, rollback=0)
        self.lag = 0.0  # of the latest batch
        # Its part that tells of the present policy: not a rule's, nor overtaken by newer steps.
        self.current: SampleBatch
        self._batching, self._newest_taken = batching, 0
        self._buckets: dict[int, _Bucket] = {}

    @property
    def full(self) -> bool:
        return self.steps >= self._batching.capacity

    def available(self, leftovers: bool) -> int:
        return sum(self._buckets[version].steps for version in self._order(leftovers))

    def ready(self, leftovers: bool) -> bool:
        size, counts_fragments, capacity, *_ = self._batching
        steps = self.available(leftovers)
        fragments = sum(self._buckets[version].fragments for version in self._order(leftovers))
        return steps >= capacity or (fragments if counts_fragments else steps) >= size

    def make_room(self) -> bool:
        """If full, drop steps that came before the latest update. Says whether any went."""
        if self._batching.replays:  # its learner takes any excess at the next update
            return False
        before = self.steps
        while self.full and (oldest := min(self._buckets)) < self.version:
            self.dropped["no_room"] += len(self._pop(oldest))
        return self.steps < before

    def add(self, batch: SampleBatch) -> int:
        """Returns how many of the steps were too old."""
        fresh = self._fresh(batch)
        self._push(self.version, fresh)
        return len(batch) - len(fresh)

    def waiting(self) -> list[SampleBatch]:
        """All the steps, oldest first."""
        return [batch for key in sorted(self._buckets) for batch in self._buckets[key].entries]

    def roll_back(self) -> None:
        """Drop all the steps, as they came after the release that learning goes back to."""
        self.dropped["rollback"] += self.steps
        self._buckets, self.steps = {}, 0

    def advance(self, version: int) -> None:
        self.version = version
        while self._buckets and (oldest := min(self._buckets)) < version - self._batching.max_lag:
            self.dropped["too_old"] += len(self._pop(oldest))

    def take(self, most_steps: int, leftovers: bool) -> SampleBatch | None:
        """A batch of whole fragments, cut short once it has `most_steps`. If dropping old steps
        leaves too few for one, nothing."""
        size, counts_fragments, capacity, _, replays = self._batching
        most_steps = min(most_steps, capacity)
        if replays:
            excess = self.steps - min(_REPLAY_BACKLOG, capacity // 4)
            size = max(size, min(self.steps, _REPLAY_BATCH), excess)
        parts: list[tuple[int, SampleBatch]] = []
        for version in self._order(leftovers):
            while version in self._buckets and size > 0 and most_steps > 0:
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
        batch = SampleBatch.join([part for _, part in parts])
        self._newest_taken = max(self._newest_taken, *(version for version, _ in parts))
        current = [part for version, part in parts if version >= self._newest_taken - 2]
        whole = len(current) == len(parts)
        self.current = batch if whole else SampleBatch.join([batch.split(0)[0], *current])
        self.current = select(self.current, self.current.steps["versions"] >= 0)
        self.learned += len(batch)
        if len(sampled := batch.steps["versions"][batch.steps["versions"] >= 0]):
            self.lag = float(self.version - sampled.mean())
        return batch

    def _order(self, leftovers: bool) -> list[int]:
        """What came during the last update goes first, so a learner that keeps up leaves none."""
        now, leftovers = self.version, leftovers or self._batching.replays
        recent = [version for version in (now - 1, now, now - 2) if version in self._buckets]
        return recent + sorted(self._buckets.keys() - recent if leftovers else (), reverse=True)

    def _fresh(self, batch: SampleBatch) -> SampleBatch:
        fresh = batch.since(self.version - self._batching.max_lag)
        self.dropped["too_old"] += len(batch) - len(fresh)
        return fresh

    def _push(self, version: int, batch: SampleBatch) -> None:
        if len(batch):
            bucket = self._buckets.setdefault(version, _Bucket())
            bucket.entries.append(batch)
            self._count(bucket, batch, +1)

    def _pop(self, version: int, *, newest: bool = False) -> SampleBatch:
        bucket = self._buckets[version]
        batch = bucket.entries.pop() if newest else bucket.entries.popleft()
        self._count(bucket, batch, -1)
        if not bucket.entries:
            del self._buckets[version]
        return batch

    def _count(self, bucket: _Bucket, batch: SampleBatch, sign: int) -> None:
        self.steps += sign * len(batch)
        bucket.steps += sign * len(batch)
        bucket.fragments += sign * len(batch.heads)
