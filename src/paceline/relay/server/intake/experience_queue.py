"""One policy's bounded queue of experience."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.steps import Flags

_REPLAY_BATCH = 500  # a learner with a replay buffer takes up to this many steps at a time
# When more steps than this wait, a learner with a replay buffer cannot keep up. It then takes the
# excess too, since fewer gradient steps are better than lost data.
_REPLAY_BACKLOG = 10_000


@dataclass
class _Bucket:
    """The uploads that arrived while the learner had one version, oldest first."""

    entries: deque[SampleBatch] = field(default_factory=deque)
    steps: int = 0
    fragments: int = 0


@dataclass(eq=False)
class ExperienceQueue:
    """The steps that wait for one policy's learner. Not thread-safe.

    Steps that have waited through more than two updates are leftovers, which the learner takes
    only when it has nothing else. The reason is that many updates in a row on steps from one
    version make the policy overshoot, even with importance weights.
    """

    size: int  # how much experience an update needs
    counts_fragments: bool  # whether `size` counts fragments of episodes, and not steps
    capacity: int  # how many steps may wait
    max_lag: int
    replays: bool = False  # whether the learner has a replay buffer, and so wants every step
    in_order: bool = False  # whether it takes all that waits, oldest first, to see the world change

    def __post_init__(self) -> None:
        self.version = self.steps = self.learned = 0
        self.dropped: Counter[str] = Counter(too_old=0, no_room=0, expired=0, rollback=0)
        self.lag = 0.0  # the mean age of the latest batch's steps, in versions
        # The part of the latest batch that shows how well the policy plays now. It leaves out
        # actions that a program recorded, and leftovers that are learned after newer steps.
        self.current: SampleBatch
        self._newest_taken = 0
        self._buckets: dict[int, _Bucket] = {}

    @property
    def full(self) -> bool:
        return self.steps >= self.capacity

    def available(self, leftovers: bool) -> int:
        return sum(self._buckets[version].steps for version in self._order(leftovers))

    def ready(self, leftovers: bool) -> bool:
        steps = self.available(leftovers)
        fragments = sum(self._buckets[version].fragments for version in self._order(leftovers))
        amount = fragments if self.counts_fragments else steps
        return amount >= self.size or steps >= self.capacity

    def make_room(self) -> bool:
        """While full, drop steps from before the latest update. Returns whether it dropped any."""
        if self.replays:  # a learner with a replay buffer takes any excess soon
            return False
        before = self.steps
        while self.full and (oldest := min(self._buckets)) < self.version:
            self.dropped["no_room"] += len(self._pop(oldest))
        return self.steps < before

    def add(self, batch: SampleBatch) -> int:
        """Queue a batch. Returns how many of its steps were dropped for being too old."""
        fresh = self._fresh(batch)
        self._push(self.version, fresh)
        return len(batch) - len(fresh)

    def waiting(self) -> list[SampleBatch]:
        """Everything in the queue, oldest first."""
        return [batch for key in sorted(self._buckets) for batch in self._buckets[key].entries]

    def roll_back(self) -> None:
        """Empty the queue: its steps came after the release that a rollback has restored."""
        self.dropped["rollback"] += self.steps
        self._buckets, self.steps = {}, 0

    def advance(self, version: int) -> None:
        self.version = version
        while self._buckets and (oldest := min(self._buckets)) < version - self.max_lag:
            self.dropped["too_old"] += len(self._pop(oldest))

    def take(self, most_steps: int, leftovers: bool) -> SampleBatch | None:
        """Remove a batch of whole fragments, which ends early once it has `most_steps`. Returns
        None if, after steps older than `max_lag` are dropped, too few remain for a batch."""
        size, most_steps = self.size, min(most_steps, self.capacity)
        if self.in_order:
            size = self.steps
        elif self.replays:
            excess = self.steps - min(_REPLAY_BACKLOG, self.capacity // 4)
            size = max(size, min(self.steps, _REPLAY_BATCH), excess)
        parts: list[tuple[int, SampleBatch]] = []
        for version in self._order(leftovers):
            while version in self._buckets and size > 0 and most_steps > 0:
                part = self._fresh(self._pop(version, newest=not self.in_order))
                wanted = most_steps if self.counts_fragments else min(most_steps, size)
                count = int(np.searchsorted(part.stops, wanted)) + 1
                part, rest = part.split(min(count, size))
                self._push(version, rest, newest=not self.in_order)
                size -= len(part.heads) if self.counts_fragments else len(part)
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
        self.current = select(self.current, self.current.sampled)
        self.learned += len(batch)
        if len(versions := batch.steps["versions"][batch.sampled]):
            self.lag = float(self.version - versions.mean())
        return batch

    def _order(self, leftovers: bool) -> list[int]:
        """The buckets in the order in which they are learned. The uploads that came during the
        last update go first, so that a learner that keeps up has no leftovers."""
        if self.in_order:
            return sorted(self._buckets)
        now, leftovers = self.version, leftovers or self.replays
        recent = [version for version in (now - 1, now, now - 2) if version in self._buckets]
        return recent + sorted(self._buckets.keys() - recent if leftovers else (), reverse=True)

    def _fresh(self, batch: SampleBatch) -> SampleBatch:
        recent = batch.steps["versions"] >= self.version - self.max_lag
        fresh = select(batch, recent, may_cut=False)
        self.dropped["too_old"] += len(batch) - len(fresh)
        return fresh

    def _push(self, version: int, batch: SampleBatch, *, newest: bool = True) -> None:
        if len(batch):
            bucket = self._buckets.setdefault(version, _Bucket())
            bucket.entries.insert(len(bucket.entries) if newest else 0, batch)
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


def select(batch: SampleBatch, kept: Flags, *, may_cut: bool = True) -> SampleBatch:
    """A batch of only the `kept` steps.

    Where a step is left out, its trajectory is cut. The piece before the cut becomes OPEN, with
    the left-out step's observation as its final one. Without `may_cut`, such pieces are dropped.
    """
    if kept.all():
        return batch
    ends, stops = batch.ends(), batch.stops
    starts = np.flatnonzero(kept & (np.roll(ends, 1) | ~np.roll(kept, 1)))
    lasts = np.flatnonzero(kept & (ends | ~np.roll(kept, -1)))
    if not may_cut:
        starts, lasts = starts[ends[lasts]], lasts[ends[lasts]]
    trajectories, cut = np.searchsorted(stops, starts, side="right"), ~ends[lasts]
    heads, finals = batch.heads[trajectories], batch.finals[trajectories]
    heads["first_steps"] += starts - (stops[trajectories] - heads["lengths"])
    heads["lengths"] = lengths = lasts + 1 - starts
    heads["endings"][cut], finals[cut] = Ending.OPEN, batch.steps[lasts[cut] + 1]
    places = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return SampleBatch(batch.steps[places], heads, finals)
