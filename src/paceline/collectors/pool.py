"""Actors in other processes, restarted when they fail."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.collectors.base import join_results
from paceline.collectors.worker import (
    POLL_SECONDS,
    Watch,
    Worker,
    WorkerBackend,
    WorkerFailedError,
    check_restart,
    make_opener,
    stop_all,
)
from paceline.data.experience import Experience
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall
from paceline.options import WorkerOptions


@dataclass
class _Share:
    """One share of the environments, and the worker that is stepping it now."""

    start: ActorStart
    worker: Worker
    delivered: int = 0  # steps that the present worker has delivered
    failures: int = 0  # workers that have failed since the last rollout arrived
    dropped: int = 0  # steps that those workers took and never delivered


class ActorPool:
    """A Collector that waits for every actor, so a slow one delays data but never ages it."""

    def __init__(
        self,
        backend: WorkerBackend,
        config: ActorConfig,
        starts: dict[int, ActorStart],  # by the actor's number
        options: WorkerOptions,
        warn: Callable[[str], None],
    ) -> None:
        self._backend, self._config, self._options, self._warn = backend, config, options, warn
        self._requests: deque[Any] = deque()
        self._ready: deque[Experience] = deque()
        self._shares: dict[int, _Share] = {}
        try:
            for number, start in starts.items():
                self._shares[number] = _Share(start, self._launch(number, start))
        except BaseException:
            self.close()
            raise

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append(self._backend.share(weights))
        for share in self._shares.values():
            share.worker.submit("collect", self._requests[-1])

    def receive(self) -> Experience:
        return self._ready.popleft() if self._ready else self._collect()

    def call(self, call: EnvCall) -> list[Any] | str:
        while self._requests:
            self._ready.append(self._collect())
        for share in self._shares.values():
            share.worker.submit("call", call)
        results = join_results(self._replies([("call", call)], lambda share, reply: reply))
        if not isinstance(results, str):  # the call succeeded, so a restarted actor must repeat it
            for share in self._shares.values():
                share.start = replace(share.start, calls=(*share.start.calls, call))
        return results

    def close(self) -> None:
        stop_all([share.worker for share in self._shares.values()])
        self._requests.clear()  # Ray frees shared weights only once nothing refers to them

    def _collect(self) -> Experience:
        shares = self._replies([("collect", weights) for weights in self._requests], _accept)
        self._requests.popleft()
        return Experience.join(shares)

    def _replies(
        self, due: list[tuple[str, Any]], accept: Callable[[_Share, Any], Any]
    ) -> list[Any]:
        """Wait for each actor's next reply. A failed actor restarts, and is sent `due` again."""
        waiting = {number: self._watch(number) for number in self._shares}
        arrived = {}
        while waiting:
            # Poll all actors in turn, so that the actors of a lost node restart side by side.
            patience = POLL_SECONDS
            for number, watch in list(waiting.items()):
                try:
                    reply = watch.poll(patience)
                except WorkerFailedError as failure:
                    self._restart(number, str(failure), due)
                    waiting[number], reply = self._watch(number), None
                if reply is None:
                    patience = 0
                else:
                    arrived[number] = accept(self._shares[number], reply)
                    del waiting[number]
        return [arrived[number] for number in self._shares]

    def _launch(self, number: int, start: ActorStart) -> Worker:
        return self._backend.launch(make_opener(partial(Actor, self._config, start)), number)

    def _watch(self, number: int) -> Watch:
        return Watch(self._shares[number].worker, self._options.actor_timeout, "step or reset")

    def _restart(self, number: int, cause: str, due: list[tuple[str, Any]]) -> None:
        share = self._shares[number]
        share.dropped += max(0, share.worker.progress().steps - share.delivered)
        share.failures += 1
        stop_all([share.worker])
        restarts, allowed = share.start.restarts, self._options.max_restarts
        check_restart(f"Actor {number}", cause, share.failures, restarts, allowed)
        self._warn(f"Restarting actor {number} ({restarts + 1} of {allowed}). It {cause}")
        share.start = replace(share.start, restarts=restarts + 1)
        share.worker, share.delivered = self._launch(number, share.start), 0
        for order in due:
            share.worker.submit(*order)


def _accept(share: _Share, experience: Experience) -> Experience:
    experience = replace(experience, dropped=share.dropped)
    share.start = replace(share.start, state=experience.state)
    share.delivered += experience.steps
    share.failures = share.dropped = 0
    return experience
