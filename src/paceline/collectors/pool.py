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
    Worker,
    WorkerBackend,
    check_restart,
    gather,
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


class ActorPool:
    """A Collector that waits for every actor, so a slow actor causes delay but no policy lag."""

    def __init__(
        self,
        backend: WorkerBackend,
        config: ActorConfig,
        starts: dict[int, ActorStart],  # by the actor's number
        options: WorkerOptions,
        warn: Callable[[str], None],
    ) -> None:
        self._backend, self._config, self._options, self._warn = backend, config, options, warn
        self._unanswered: deque[tuple[str, Any]] = deque()  # each call's method and argument
        self._dropped = 0  # steps that failed workers took since the last rollout arrived
        self._ready: deque[Experience] = deque()
        self._shares: dict[int, _Share] = {}
        try:
            for number, start in starts.items():
                self._shares[number] = _Share(start, self._launch(number, start))
        except BaseException:
            self.close()
            raise

    def request(self, weights: dict[str, Weights]) -> None:
        self._submit("collect", self._backend.share(weights))

    def receive(self) -> Experience:
        return self._ready.popleft() if self._ready else self._collect()

    def call(self, call: EnvCall) -> list[Any] | str:
        while self._unanswered:
            self._ready.append(self._collect())
        self._submit("call", call)
        results = join_results(self._replies())
        if not isinstance(results, str):  # the call succeeded, so a restarted actor must repeat it
            for share in self._shares.values():
                share.start = replace(share.start, calls=(*share.start.calls, call))
        return results

    def close(self) -> None:
        stop_all([share.worker for share in self._shares.values()])
        self._unanswered.clear()  # Ray frees shared weights only once nothing refers to them

    def _submit(self, method: str, argument: Any) -> None:
        self._unanswered.append((method, argument))
        for share in self._shares.values():
            share.worker.submit(method, argument)

    def _replies(self) -> list[Any]:
        """Wait for every actor's reply to the oldest call."""
        workers = {number: share.worker for number, share in self._shares.items()}
        replies = gather(workers, self._options.actor_timeout, "step or reset", self._restart)
        self._unanswered.popleft()
        return replies

    def _collect(self) -> Experience:
        rollouts: list[Experience] = self._replies()
        for share, rollout in zip(self._shares.values(), rollouts, strict=True):
            share.start = replace(share.start, state=rollout.state)
            share.delivered += rollout.steps
            share.failures = 0
        dropped, self._dropped = self._dropped, 0
        return replace(Experience.join(rollouts), dropped=dropped)

    def _launch(self, number: int, start: ActorStart) -> Worker:
        worker = self._backend.launch(make_opener(partial(Actor, self._config, start)), number)
        for method, argument in self._unanswered:
            worker.submit(method, argument)
        return worker

    def _restart(self, number: int, cause: str) -> Worker:
        share = self._shares[number]
        self._dropped += max(0, share.worker.progress().steps - share.delivered)
        share.failures += 1
        stop_all([share.worker])
        restarts, allowed = share.start.restarts, self._options.max_restarts
        check_restart(f"Actor {number}", cause, share.failures, restarts, allowed)
        self._warn(f"Restarting actor {number} ({restarts + 1} of {allowed}). It {cause}")
        share.start = replace(share.start, restarts=restarts + 1)
        share.worker, share.delivered = self._launch(number, share.start), 0
        return share.worker
