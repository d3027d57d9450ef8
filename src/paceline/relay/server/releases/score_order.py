"""Merging many clients' scores into the order in which their episodes began."""

import heapq
import math
import random
import time
from collections.abc import Iterator

from paceline.wire import relay_pb2 as pb

_SILENCE_SECONDS = 10.0  # after which a client's open episodes are not waited for
_SECONDS_BETWEEN_MERGES = 0.02  # as each looks at every client
_MOST_WAITING = 1_000_000


class ScoreOrder:
    """A queue of scores, by when their episodes began. By arrival, short ones would come first."""

    def __init__(self) -> None:
        # A heap, by when each began and then by lot. A coarse clock gives many the same time, and
        # any order of those that depends on their sides or scores would mislead the test.
        self._scores: list[tuple[float, float, bool, float]] = []
        self._lots = random.Random()
        # For each client: when it has reported all scores up to, and when it did.
        self._clients: dict[str, tuple[float, float]] = {}
        self._merged_at = -math.inf

    def add(self, report: pb.ScoreRequest) -> Iterator[tuple[bool, float]]:
        """Yields the side and score of each block that no open one precedes any longer."""
        now, client = time.monotonic(), report.caller.client
        for score in report.scores:
            entry = (now - score.age, self._lots.random(), score.candidate, score.total)
            heapq.heappush(self._scores, entry)
        # Scores of the same age as an open block wait for it too.
        until = math.nextafter(now - report.open_age, -math.inf) if report.open_age else now
        self._clients[client] = (until, now)
        if not report.HasField("open_age"):
            del self._clients[client]
        elif now - self._merged_at < _SECONDS_BETWEEN_MERGES:
            return
        self._merged_at = now
        self._clients = {c: at for c, at in self._clients.items() if now - at[1] < _SILENCE_SECONDS}
        complete = min((until for until, _ in self._clients.values()), default=math.inf)
        scores = self._scores
        while scores and (scores[0][0] <= complete or len(scores) > _MOST_WAITING):
            yield heapq.heappop(scores)[2:]

    def clear(self) -> None:
        """For a new trial. The same clients are waited for."""
        self._scores.clear()
