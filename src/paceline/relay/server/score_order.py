"""Merging many clients' scores into the order in which their episodes began."""

import heapq
import math
import time
from collections.abc import Iterator

from paceline.wire import relay_pb2 as pb

_SILENCE_SECONDS = 10.0  # after which a client's open episodes are not waited for
_SECONDS_BETWEEN_MERGES = 0.02  # as each looks at every client
_MOST_WAITING = 1_000_000


class ScoreOrder:
    """A queue of scores, by when their episodes began. By arrival, short ones would come first."""

    def __init__(self) -> None:
        self._scores: list[tuple[float, bool, float]] = []  # a heap, by when each began
        # For each client: when it has reported all scores up to, and when it did.
        self._clients: dict[str, tuple[float, float]] = {}
        self._merged_at = -math.inf

    def add(self, report: pb.ScoreRequest) -> Iterator[tuple[bool, float]]:
        """Yields the side and score of each block that no open one precedes any longer."""
        now, client = time.monotonic(), report.caller.client
        for score in report.scores:
            heapq.heappush(self._scores, (now - score.age, score.candidate, score.total))
        self._clients[client] = (now - report.open_age, now)
        if not report.HasField("open_age"):
            del self._clients[client]
        elif now - self._merged_at < _SECONDS_BETWEEN_MERGES:
            return
        self._merged_at = now
        self._clients = {c: at for c, at in self._clients.items() if now - at[1] < _SILENCE_SECONDS}
        complete = min((until for until, _ in self._clients.values()), default=math.inf)
        scores = self._scores
        while scores and (scores[0][0] <= complete or len(scores) > _MOST_WAITING):
            yield heapq.heappop(scores)[1:]

    def clear(self) -> None:
        """For a new trial. The same clients are waited for."""
        self._scores.clear()
