"""Actors on threads of this process, for rollouts that do not hold the GIL."""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.collectors.base import EnvCollector, InlineCollector
from paceline.collectors.worker import GRACE_SECONDS
from paceline.data.experience import Experience
from paceline.data.weights import Weights
from paceline.envs.compiled.checks.endless import abandon
from paceline.runtime.threads import SerialExecutor


def open_threads(config: ActorConfig, start: ActorStart, threads: int) -> EnvCollector:
    """Share the environments among threads, or use one inline actor if any would hold the GIL."""
    with ExitStack() as cleanup:
        shares = start.split(threads)
        actors = [cleanup.enter_context(closing(Actor(config, share))) for share in shares]
        if all(actor.frees_the_gil for actor in actors):
            cleanup.pop_all()
            return ThreadCollector(*actors)
    return InlineCollector(Actor(config, start))


class ThreadCollector(InlineCollector):
    """Runs each actor on a thread, so that with `max_lag` acting overlaps with learning.

    The calling thread only waits, so Ctrl-C reaches it whatever an environment is doing.
    """

    def __init__(self, *actors: Actor) -> None:
        super().__init__(*actors)
        self._executors = {actor: SerialExecutor("paceline-actor") for actor in actors}

    def close(self) -> None:
        """Stop the actors. A thread that is still busy after the grace period is left running."""
        idle = {}
        for actor, executor in self._executors.items():
            actor.halt()
            abandon(executor.thread)
            idle[executor.submit(lambda: None)] = executor
        for future in wait(idle, GRACE_SECONDS).done:
            idle[future].shutdown()
        super().close()

    def _begin(self, actor: Actor, weights: dict[str, Weights]) -> Callable[[], Experience]:
        return self._executors[actor].submit(actor.collect, weights).result
