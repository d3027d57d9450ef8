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
from typing import TYPE_CHECKING, NamedTuple

from paceline.acting.sampler import Sampler
from paceline.data.decisions import Side
from paceline.engines.base import Floats
from paceline.wire.protocol import BLOCK_STEPS

if TYPE_CHECKING:  # this import needs the relay extra, and `import paceline` must work without it
    from paceline.wire import relay_pb2 as pb

IDLE_SECONDS = 600.0  # an episode with no action for this long counts as abandoned
NEEDS_RULE = (
    "The rule is this server's release, since no policy has beaten it yet, and this client has no "
    "rule to play. Make the Agent with rule=, or over HTTP send rule_action. An Agent that only "
    "gives rewards can be made with rewards_only=True."
)
_MOST_BLOCKS = 100_000
_SIDES, _RULE = tuple(Side), Side.RULE  # looking a member up in an enum is slow

Shares = tuple[float, float, float, float]  # of the traffic, indexed by Side


class Lineup(NamedTuple):
    """The versions that play now. A change makes a new Lineup, so readers need no lock."""

    # Indexed by Side. There is one for Side.RULE only in a run that has guardrails and no rule:
    # its first release stands in for the rule, as the reference that they are measured against.
    samplers: tuple[Sampler, ...]
    share: float = 0.0  # the canary's share of the traffic
    candidate_share: float = 0.0  # the part of that share which the candidate on trial plays
    trial: int = 0  # the id of the trial under way, or 0
    block_steps: int = BLOCK_STEPS
    rule_is_release: bool = False  # then the sampler of Side.RELEASED never plays
    rule_share: float = 0.0  # what stays with the rule once a policy is the release

    @classmethod
    def of(cls, released: int, canary: "pb.Canary", samplers: Iterable[Sampler]) -> "Lineup":
        known = {sampler.version: sampler for sampler in samplers}
        others = (canary.candidate, canary.latest) if canary.share else (released, released)
        reference = [canary.reference] if canary.HasField("reference") else []
        on_trial = canary.share / 2 if canary.trial else 0.0
        if canary.HasField("candidate_share"):
            on_trial = canary.candidate_share
        return cls(
            tuple(known[version] for version in (released, *others, *reference)),
            canary.share,
            min(on_trial, canary.share),
            canary.trial,
            canary.block_steps or BLOCK_STEPS,
            canary.rule_is_release,
            canary.rule_share,
        )

    @property
    def released(self) -> Sampler:
        return self.samplers[Side.RELEASED]

    @property
    def has_reference(self) -> bool:
        return len(self.samplers) > Side.RULE

    def shares(self, plays_rule: bool) -> Shares:
        """The release gets the rule's share from a client that cannot play Side.RULE."""
        rest, rule = 1 - self.share, 0.0
        if plays_rule:
            rule = rest if self.rule_is_release else min(self.rule_share, rest)
        return rest - rule, self.candidate_share, self.share - self.candidate_share, rule

    def without_canary(self) -> "Lineup":
        return self._replace(share=0.0, candidate_share=0.0, trial=0)


def draw_side(shares: Shares, lot: float) -> Side:
    """The side that a `lot`, drawn uniformly from 0 to below 1, falls on."""
    for side, share in zip(_SIDES, shares, strict=False):
        if (lot := lot - share) < 0:
            return side
    return _SIDES[shares.index(max(shares))]  # the shares were a rounding error short of 1


@dataclass(slots=True)
class _Block:
    """Consecutive steps of one episode, played by one side of a trial and given one score."""

    owner: "weakref.ref[Assignment]"
    trial: int
    candidate: bool
    rule: bool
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
                    sides = {"candidate": block.candidate, "rule": block.rule}
                    report.scores.add(total=block.total, age=age, **sides)
                self._blocks.popleft()


class Assignment:
    """The side that one episode plays, and the scores of its blocks."""

    def __init__(
        self, lineup: Lineup, scoreboard: Scoreboard, frozen: bool, has_rule: bool = False
    ) -> None:
        """A `frozen` episode always plays the release, and is never scored."""
        self._scoreboard, self._frozen, self._has_rule = scoreboard, frozen, has_rule
        self.used_at, self._stop = -math.inf, 0
        self._blocks: list[_Block] = []  # the scored blocks that still wait for rewards
        self._draw(lineup)

    def sampler(self, lineup: Lineup, step: int) -> Sampler | None:
        """The sampler for the episode's action number `step`, or None if the rule plays it. A new
        block draws a new side."""
        if step >= self._stop:
            self._begin_block(lineup, step)
        if self._blocks:
            self.used_at = time.monotonic()
        return None if self._plays_rule(lineup) else lineup.samplers[self.side]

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
        # A rule that is the release plays as Side.RELEASED, so that an open episode follows a
        # promotion or a rollback at once.
        shares = lineup.shares(self._has_rule and not lineup.rule_is_release)
        lot = self._scoreboard.rng.random()
        self.side = Side.RELEASED if self._frozen else draw_side(shares, lot)

    def _plays_rule(self, lineup: Lineup) -> bool:
        return self.side is _RULE or (lineup.rule_is_release and self.side is Side.RELEASED)

    def _begin_block(self, lineup: Lineup, step: int) -> None:
        if self._stop:
            self._draw(lineup)
        self._stop = step + lineup.block_steps
        if self._trial and self.side is not Side.LATEST:
            candidate, steps = self.side is Side.CANDIDATE, range(step, self._stop)
            rule, self.used_at = self._plays_rule(lineup), time.monotonic()
            block = _Block(weakref.ref(self), self._trial, candidate, rule, steps, self.used_at)
            self._blocks.append(block)
            self._scoreboard.add(block)
