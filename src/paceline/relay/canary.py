"""Assigning episodes to versions of a policy, and scoring them for a trial.

Agents use this, and so does a server that acts for its clients. A long episode is assigned and
scored in blocks of a fixed number of steps. A short episode is one block.
"""

import math
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from paceline.acting.sampler import Sampler
from paceline.engines.base import Floats
from paceline.wire.protocol import BLOCK_STEPS

if TYPE_CHECKING:  # this import needs the relay extra, and `import paceline` must work without it
    from paceline.wire import relay_pb2 as pb

IDLE_SECONDS = 600.0  # an episode with no action for this long counts as abandoned
_MOST_BLOCKS = 100_000


class Side(IntEnum):
    RELEASED = 0
    CANDIDATE = 1  # a frozen snapshot, on trial
    LATEST = 2


class Lineup(NamedTuple):
    """The versions that play now. A change makes a new Lineup, so readers need no lock."""

    samplers: tuple[Sampler, ...]  # indexed by Side
    share: float  # the share of episodes that do not play the released version
    trial: int  # the id of the trial under way, or 0
    block_steps: int

    @classmethod
    def of(cls, released: int, canary: "pb.Canary", samplers: Iterable[Sampler]) -> "Lineup":
        known = {sampler.version: sampler for sampler in samplers}
        others = (canary.candidate, canary.latest) if canary.share else (released, released)
        by_side = tuple(known[version] for version in (released, *others))
        return cls(by_side, canary.share, canary.trial, canary.block_steps or BLOCK_STEPS)

    @property
    def released(self) -> Sampler:
        return self.samplers[Side.RELEASED]


@dataclass(slots=True)
class _Block:
    """Consecutive steps of one episode, played by one side of a trial and given one score."""

    owner: "weakref.ref[Assignment]"
    trial: int
    candidate: bool
    steps: range
    began: float
    total: float = 0.0  # the sum of its rewards so far
    done: bool = False


class Scoreboard:
    """One client's scored blocks, which are reported in the order in which they began."""

    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self.rng = random.Random()  # unseeded, or agents with equal seeds would draw equal sides
        self._idle_seconds, self._lock = idle_seconds, threading.Lock()
        self._blocks: deque[_Block] = deque(maxlen=_MOST_BLOCKS)

    def add(self, block: _Block) -> None:
        with self._lock:
            self._blocks.append(block)

    def fill(self, report: "pb.ScoreRequest", most: int = _MOST_BLOCKS) -> None:
        """Move up to `most` scores of the report's trial into the report. Stop at the first block
        that is still being played, and report its age."""
        report.open_age = 0
        with self._lock:
            now = time.monotonic()
            while self._blocks:
                block = self._blocks[0]
                owner = block.owner()
                in_play = owner is not None and now - owner.used_at < self._idle_seconds
                if block.trial == report.trial and (block.done or in_play):
                    age = now - block.began
                    if not block.done or len(report.scores) == most:
                        report.open_age = age
                        break
                    report.scores.add(candidate=block.candidate, total=block.total, age=age)
                self._blocks.popleft()


class Assignment:
    """The side that one episode plays, and the scores of its blocks."""

    def __init__(self, lineup: Lineup, scoreboard: Scoreboard, frozen: bool) -> None:
        """A `frozen` episode always plays the released version, and is never scored."""
        self._scoreboard, self._frozen = scoreboard, frozen
        self.used_at, self._stop = -math.inf, 0
        self._blocks: list[_Block] = []  # the scored blocks that still wait for rewards
        self._draw(lineup)

    def sampler(self, lineup: Lineup, step: int) -> Sampler:
        """The sampler for the episode's action number `step`. A new block draws a new side."""
        if step >= self._stop:
            self._begin_block(lineup, step)
        if self._blocks:
            self.used_at = time.monotonic()
        return lineup.samplers[self.side]

    def score(self, rewards: Floats, first: int, ended: bool) -> None:
        """Add `rewards`, which are final and begin at step number `first`, to the block totals."""
        while self._blocks:
            block = self._blocks[0]
            inside = slice(max(0, block.steps.start - first), block.steps.stop - first)
            block.total += float(rewards[inside].sum(dtype=float))
            if not ended and inside.stop > len(rewards):
                break
            self._blocks.pop(0).done = True

    def _draw(self, lineup: Lineup) -> None:
        self._trial = 0 if self._frozen else lineup.trial
        lot = self._scoreboard.rng.random()
        if self._frozen or lot >= lineup.share:
            self.side = Side.RELEASED
        else:
            self.side = Side.CANDIDATE if self._trial and lot < lineup.share / 2 else Side.LATEST

    def _begin_block(self, lineup: Lineup, step: int) -> None:
        if self._stop:
            self._draw(lineup)
        self._stop = step + lineup.block_steps
        if self._trial and self.side is not Side.LATEST:
            candidate, steps = self.side is Side.CANDIDATE, range(step, self._stop)
            self.used_at = time.monotonic()
            block = _Block(weakref.ref(self), self._trial, candidate, steps, self.used_at)
            self._blocks.append(block)
            self._scoreboard.add(block)
