"""Actors on threads of this process, for rollouts that do not hold the GIL."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.collectors.base import EnvCollector, InlineCollector, join_results
from paceline.collectors.worker import GRACE_SECONDS
from paceline.data.experience import Experience
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall
from paceline.envs.compiled.checks.endless import abandon
from paceline.runtime.threads import SerialExecutor


def open_threads(config: ActorConfig, start: ActorStart, threads: int) -> EnvCollector:
    """Share the environments among threads, or use one inline actor if any would hold the GIL."""
    with ExitStack() as cleanup:
        actors = []
        for share in start.split(threads):
            actors.append(Actor(config, share))
            cleanup.callback(actors[-1].close)
        if all(actor.frees_the_gil for actor in actors):
            cleanup.pop_all()
            return ThreadCollector(actors)
    return InlineCollector(Actor(config, start))


class ThreadCollector:
    """Runs each actor on a thread, so that with `max_lag` acting overlaps with learning.

    The calling thread only waits, so Ctrl-C reaches it whatever an environment is doing.
    """

    def __init__(self, actors: Sequence[Actor]) -> None:
        self._threads = {actor: SerialExecutor("paceline-actor") for actor in actors}
        self._requests: deque[list[Future[Experience]]] = deque()

    def request(self, weights: dict[str, Weights]) -> None:
        threads = self._threads.items()
        self._requests.append([thread.submit(actor.collect, weights) for actor, thread in threads])

    def receive(self) -> Experience:
        experience = Experience.join([share.result() for share in self._requests[0]])
        self._requests.popleft()
        return experience

    def call(self, call: EnvCall) -> list[Any] | str:
        for shares in self._requests:
            for share in shares:
                share.result()
        results: list[list[Any] | str] = []
        for actor in self._threads:
            results.append(actor.call(call))
            if isinstance(results[-1], str):
                break
        return join_results(results)

    def close(self) -> None:
        """Stop the actors. A thread that is still busy after the grace period is left running."""
        with ExitStack() as cleanup:
            idle = [thread.submit(lambda: None) for thread in self._threads.values()]
            for actor, executor in self._threads.items():
                cleanup.callback(actor.close)
                actor.halt()
                abandon(executor.thread)
            wait(idle, GRACE_SECONDS)
            for thread, is_idle in zip(self._threads.values(), idle, strict=True):
                if is_idle.done():
                    thread.shutdown()
