"""The interface that the training loop collects through, and a collector with one actor."""

from collections import deque
from typing import Any, Protocol

from paceline.acting.actor import Actor
from paceline.data.experience import Experience
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall


class Collector(Protocol):
    """Gathers the experience of each update, with the weights that the training loop gives it."""

    def request(self, weights: dict[str, Weights]) -> None:
        """Ask for one update's experience, gathered with each policy's weights. Never waits."""

    def receive(self) -> Experience:
        """Wait for the experience of the oldest request."""

    def close(self) -> None: ...


class EnvCollector(Collector, Protocol):
    """A Collector that steps environments itself."""

    def call(self, call: EnvCall) -> list[Any] | str:
        """Finish the open requests, then call every environment. Returns results or an error."""


def join_results(shares: list[list[Any] | str]) -> list[Any] | str:
    """Join several actors' answers to an EnvCall: the first error message, or all the results."""
    faults = [share for share in shares if isinstance(share, str)]
    return faults[0] if faults else [result for share in shares for result in share]


class InlineCollector:
    """Runs one actor in the calling thread, when its experience is asked for.

    Each request keeps its weights, so `max_lag` gives the same results as with actor processes.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._requests: deque[dict[str, Weights]] = deque()
        self._ready: deque[Experience] = deque()

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append(weights)

    def receive(self) -> Experience:
        if self._ready:
            return self._ready.popleft()
        return self._actor.collect(self._requests.popleft())

    def call(self, call: EnvCall) -> list[Any] | str:
        while self._requests:
            self._ready.append(self._actor.collect(self._requests.popleft()))
        return self._actor.call(call)

    def close(self) -> None:
        self._actor.close()
