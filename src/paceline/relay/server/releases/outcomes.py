"""The one form in which episodes and decisions by id are evidence about the sides."""

import heapq
import math
import random
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.decisions import RULE_VERSION, Settled, Side
from paceline.data.steps import Flags
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.wire import relay_pb2 as pb

Doubles = NDArray[np.float64]
REWARD, GUARDRAILS = 0, slice(1, None)  # places in `Outcomes.values`, and in a Tally's fields
SIDES = np.arange(Side.RECORDED)[:, None]  # those that share the traffic

_SILENCE_SECONDS = 10.0  # a client that is silent for this long no longer holds back others' scores
_SECONDS_BETWEEN_MERGES = 0.02  # a merge looks at every client, so it is not done for each report
_MOST_WAITING = 1_000_000


class Score(NamedTuple):
    """The outcome of one episode, or of one block of a long episode."""

    side: Side
    total: float
    plays_rule: bool  # whether its client gives the rule a share


class Outcomes(NamedTuple):
    """Episodes or decisions whose sides were drawn at random. Every last axis runs along them."""

    values: Doubles  # [1 + guardrails, n]: the reward, then each metric; NaN if unknown
    context: Doubles  # [features, n]: what was known before the choice; episodes have none
    played: Flags  # [sides, n]: which side played
    shares: Doubles  # [sides, n]: each side's chance of being drawn
    versions: NDArray[np.int64]  # [sides, n]
    # [sides, n]: given the action, the chance that each side chose it. An action that two sides
    # would both take is thus evidence about both, and says nothing about their difference.
    credit: Doubles

    @classmethod
    def of_decisions(cls, settled: Settled, guardrails: Iterable[str], context: int) -> "Outcomes":
        """`context` is how many of the first features may be used to forecast the values."""
        drawn = np.flatnonzero(settled.choices["side"] != Side.RECORDED)
        values = np.array([settled.steps["rewards"], *map(settled.metric, guardrails)], float)
        features = settled.steps["features"][drawn, :context].T.astype(float, order="C")
        chances, shares, versions = (
            settled.choices[name].T.take(drawn, axis=1)
            for name in ("chances", "shares", "versions")
        )
        played, shares = settled.choices["side"][drawn] == SIDES, shares.astype(float)
        joint = np.where(shares > 0, shares * chances, 0.0)
        total = joint.sum(axis=0)
        # Where a chance is unknown, as for continuous actions, only the side that played counts.
        credit = np.divide(joint, total, out=played.astype(float), where=total > 0)
        return cls(values.take(drawn, axis=1), features, played, shares, versions, credit)

    @classmethod
    def of_episodes(
        cls, scores: list[Score], served: ServedVersions, guardrails: int
    ) -> "Outcomes":
        sides, totals, plays_rule = map(np.array, zip(*scores, strict=True))
        count, played = len(scores), sides == SIDES
        values = np.full((1 + guardrails, count), np.nan)
        values[REWARD] = totals
        # The latest version's episodes are not scored, so the other sides' chances add up to 1.
        shares = np.array([served.shares(False), served.shares(True)]).T * (SIDES != Side.LATEST)
        shares = (shares / np.maximum(shares.sum(axis=0), 1e-300)).take(plays_rule * 1, axis=1)
        versions = np.array([served.released_version, served.candidate.version, 0, RULE_VERSION])
        by_side = versions[:, None].repeat(count, axis=1)
        return cls(values, np.zeros((0, count)), played, shares, by_side, played.astype(float))

    def parts(self, size: int) -> Iterator["Outcomes"]:
        for first in range(0, self.values.shape[1], size):
            yield Outcomes._make(field[:, first : first + size] for field in self)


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
        self._merged_at, self._trial = -math.inf, 0

    def add(self, report: pb.ScoreRequest, trial: int = 0) -> Iterator[Score]:
        """Yield the score of each episode of the `trial` that began before all still open ones."""
        if trial != self._trial:  # drop the waiting scores, but go on waiting for the same clients
            self._scores, self._trial = [], trial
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
