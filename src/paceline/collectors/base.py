"""The interface that the training loop collects through, and its simplest implementation."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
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


def join_results(shares: Iterable[list[Any] | str]) -> list[Any] | str:
    """Join several actors' answers to an EnvCall, or stop at the first error message."""
    results = []
    for share in shares:
        if isinstance(share, str):
            return share
        results += share
    return results


class InlineCollector:
    """Runs its actors in the calling thread, when their experience is asked for.

    Each request keeps its weights, so `max_lag` gives the same results as with actor processes.
    """

    def __init__(self, *actors: Actor) -> None:
        self._actors = actors
        self._requests: deque[list[Callable[[], Experience]]] = deque()

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append([self._begin(actor, weights) for actor in self._actors])

    def receive(self) -> Experience:
        experience = Experience.join([finish() for finish in self._requests[0]])
        self._requests.popleft()
        return experience

    def call(self, call: EnvCall) -> list[Any] | str:
        for request in self._requests:
            for finish in request:
                finish()
        return join_results(actor.call(call) for actor in self._actors)

    def close(self) -> None:
        with ExitStack() as cleanup:
            for actor in self._actors:
                cleanup.callback(actor.close)

    def _begin(self, actor: Actor, weights: dict[str, Weights]) -> Callable[[], Experience]:
        """Return a function that collects the rollout once, and returns it on every call."""
        return cache(partial(actor.collect, weights))
