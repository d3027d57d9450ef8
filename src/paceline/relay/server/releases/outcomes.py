"""The one form in which episodes and decisions by id are evidence about the sides."""

import heapq
import math
import random
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.decisions import Settled, Side
from paceline.data.steps import Flags
from paceline.wire import relay_pb2 as pb

Doubles = NDArray[np.float64]
REWARD, GUARDRAILS = 0, slice(1, None)  # the columns of `Outcomes.values`
SIDES = np.arange(Side.RECORDED)  # those that share the traffic

_SILENCE_SECONDS = 10.0  # a client that is silent for this long no longer holds back others' scores
_SECONDS_BETWEEN_MERGES = 0.02  # a merge looks at every client, so it is not done for each report
_MOST_WAITING = 1_000_000


class Score(NamedTuple):
    """The outcome of one episode, or of one block of a long episode."""

    side: Side
    total: float
    plays_rule: bool  # whether its client gives the rule a share


class Outcomes(NamedTuple):
    """A row for each episode or decision whose side was drawn at random."""

    values: Doubles  # [rows, 1 + guardrails]: the reward, then each metric; NaN if unknown
    played: Flags  # [rows, sides]: which side played
    shares: Doubles  # [rows, sides]: each side's chance of being drawn
    versions: NDArray[np.int64]  # [rows, sides]
    # [rows, sides]: given the action, the chance that each side chose it. An action that two sides
    # would both take is thus evidence about both, and says nothing about their difference.
    credit: Doubles

    @classmethod
    def of_decisions(cls, settled: Settled, guardrails: Iterable[str]) -> "Outcomes":
        values = np.column_stack([settled.steps["rewards"], *map(settled.metric, guardrails)])
        drawn = settled.choices["side"] != Side.RECORDED
        choices = settled.choices[drawn]
        played, shares = choices["side"][:, None] == SIDES, choices["shares"].astype(float)
        joint = np.where(shares > 0, shares * choices["chances"], 0.0)
        total = joint.sum(axis=1, keepdims=True)
        # Where a chance is unknown, as for continuous actions, only the side that played counts.
        credit = np.divide(joint, total, out=played.astype(float), where=total > 0)
        return cls(values[drawn].astype(float), played, shares, choices["versions"], credit)

    @classmethod
    def of_episodes(
        cls, scores: list[Score], shares: Doubles, versions: list[int], guardrails: int
    ) -> "Outcomes":
        """`shares` and `versions` are those of each side, at a client that has the rule."""
        sides, totals, plays_rule = map(np.array, zip(*scores, strict=True))
        values = np.full((len(scores), 1 + guardrails), np.nan)
        values[:, REWARD] = totals
        without_rule = shares.copy()
        without_rule[[Side.RELEASED, Side.RULE]] = shares[Side.RELEASED] + shares[Side.RULE], 0
        # The latest version's episodes are not scored, so the other sides' chances add up to 1.
        scored = np.where(plays_rule[:, None], shares, without_rule) * (SIDES != Side.LATEST)
        scored /= np.maximum(scored.sum(axis=1, keepdims=True), 1e-300)
        played = sides[:, None] == SIDES
        return cls(values, played, scored, np.tile(versions, (len(scores), 1)), played * 1.0)

    def part(self, rows: slice) -> "Outcomes":
        return Outcomes._make(column[rows] for column in self)


class ScoreOrder:
    """Merges all clients' scores into the order in which their episodes began.

    In order of arrival, short episodes would come first and bias the test.
    """

    def __init__(self) -> None:
        # A heap of (start time, random tie-breaker, score). A coarse clock gives many episodes one
        # start time, and breaking ties by side or score would bias the test.
        self._scores: list[tuple[float, float, Score]] = []
        self._random = random.Random()
        # For each client: the start time up to which its scores are complete, and when it reported.
        self._clients: dict[str, tuple[float, float]] = {}
        self._merged_at = -math.inf

    def add(self, report: pb.ScoreRequest) -> Iterator[Score]:
        """Yield the score of each episode that began before all still open ones."""
        now, client = time.monotonic(), report.caller.client
        for block in report.scores:
            side = Side.CANDIDATE if block.candidate else Side.RULE if block.rule else Side.RELEASED
            score = Score(side, block.total, report.plays_rule)
            heapq.heappush(self._scores, (now - block.age, self._random.random(), score))
        # Stop just short of the oldest open episode, so that scores with its start time wait too.
        until = math.nextafter(now - report.open_age, -math.inf) if report.open_age else now
        self._clients[client] = (until, now)
        if not report.HasField("open_age"):  # the client is closing
            del self._clients[client]
        elif now - self._merged_at < _SECONDS_BETWEEN_MERGES:
            return
        self._merged_at = now
        self._clients = {c: at for c, at in self._clients.items() if now - at[1] < _SILENCE_SECONDS}
        complete = min((until for until, _ in self._clients.values()), default=math.inf)
        scores = self._scores
        while scores and (scores[0][0] <= complete or len(scores) > _MOST_WAITING):
            yield heapq.heappop(scores)[2]

    def clear(self) -> None:
        """Drop the waiting scores for a new trial, but go on waiting for the same clients."""
        self._scores.clear()
