"""Data-parallel learners, as the trainer sees them."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle

from paceline.acting.config import ActorStart
from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, UpdateLostError
from paceline.collectors.base import join_results
from paceline.collectors.worker import (
    POLL_SECONDS,
    Watch,
    Worker,
    WorkerFailedError,
    check_restart,
    make_opener,
    stop_all,
)
from paceline.data.experience import Experience
from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.distributed import PeerLostError
from paceline.distributed.learner_worker import LearnerStart, LearnerWorker, UpdateResult
from paceline.distributed.placement import Placement
from paceline.engines.base import Metrics
from paceline.envs.calls import EnvCall
from paceline.options import CommonOptions
from paceline.runs.console import Console
from paceline.runs.progress import Row
from paceline.runtime.imports import Reference

# A learner's heartbeat comes from a thread, which an import can block for some seconds.
_LEAST_TIMEOUT_SECONDS = 5.0
# When a learner reports a lost peer, the pool waits this long for the failed peer to show itself.
_FAULT_SECONDS = 3.0


class _LearnerFailedError(Exception):
    def __init__(self, rank: int, cause: Exception) -> None:
        self.who, self.cause = f"Learner {rank}", str(cause)


class LearnerGroup:
    """One policy's Learner, whose updates the processes of a LearnerPool make together.

    A local copy of the learner takes their state after each update, for checkpoints and
    for restarting them.
    """

    def __init__(self, pool: "LearnerPool", name: str, copy: Learner) -> None:
        self._pool, self._name, self._copy = pool, name, copy

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        result = self._pool.update(self._name, batch, progress, changes)
        self._copy.restore(result.state or {})
        return result.metrics

    def weights(self) -> Weights:
        return self._copy.weights()

    def state(self) -> dict[str, Any]:
        return self._copy.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._copy.restore(state)


class LearnerPool:
    """The learner processes of a run, which are restarted together when one fails.

    The pool is also the run's Collector: each learner has its own actors, so that observations
    never leave that learner. The trainer takes no part in the learners' exchanges, so a learner
    that hangs cannot hang the trainer.
    """

    def __init__(
        self,
        placement: Placement,
        algorithm: BaseAlgorithm,
        algorithm_source: Reference | None,
        options: CommonOptions,
        copies: Mapping[str, Learner],
        console: Console,
    ) -> None:
        self.learners = {name: LearnerGroup(self, name, copy) for name, copy in copies.items()}
        self._placement, self._options, self._console = placement, options, console
        self._algorithm, self._algorithm_source = algorithm, algorithm_source
        self._workers: list[Worker] = []
        self._requests: deque[dict[str, Weights]] = (
            deque()
        )  # weights whose rollouts await an update
        self._last_row: Row | None = None  # still to be passed to the learners' `after_update`
        self._failure: _LearnerFailedError | None = None
        self._failures = self._dropped = 0  # since the last update
        self._restarts = self._updates = self._checksum = 0
        self._disagreements: set[int] = set()  # the updates after which their weights differed

    def open(self, start: ActorStart, step: int) -> "LearnerPool":
        """Set where the environments begin: at `start`, which is at this `step` of the run."""
        self._start, self._step = start, step
        return self

    def after_update(self, row: Row) -> None:
        self._last_row = dict(row)

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append(weights)
        if self._workers:
            try:
                self._ask("request", self._placement.backend.share(weights))
            except _LearnerFailedError as failure:
                self._stop(failure)

    def receive(self) -> Experience:
        self._shards = shards = Experience.join(self._ask_with_restarts("receive"))
        self._states = {name: learner.state() for name, learner in self.learners.items()}
        return replace(shards, dropped=shards.dropped + self._dropped)

    def call(self, call: EnvCall) -> list[Any] | str:
        results = join_results(self._ask_with_restarts("call", call))
        if not isinstance(results, str):
            self._start = replace(self._start, calls=(*self._start.calls, call))
        return results

    def update(
        self, name: str, batch: SampleBatch, progress: float, changes: Changes
    ) -> UpdateResult:
        shared, row, self._last_row = self._placement.backend.share(batch), self._last_row, None
        try:
            results: list[UpdateResult] = self._ask("update", name, shared, progress, changes, row)
        except _LearnerFailedError as failure:
            self._stop(failure)
            self._dropped += self._shards.steps
            for policy, state in self._states.items():  # undo the other policies' updates too
                self.learners[policy].restore(state)
            raise UpdateLostError from None
        self._compare([result.checksum for result in results])
        if name == next(reversed(self.learners)):  # the last policy's update completes the rollout
            self._requests.popleft()
            self._start = replace(
                self._start, state=self._shards.state, update=self._start.update + 1, reseeds=0
            )
            self._updates, self._step = self._updates + 1, self._step + self._shards.steps
            self._failures = self._dropped = 0
        return results[0]

    def close(self) -> None:
        self._stop(None)
        self._requests.clear()
        if self._updates:
            self._console.say(
                f"The {self._placement.options.learners} learners had identical weights after "
                f"{self._updates - len(self._disagreements):,} of {self._updates:,} updates "
                f"(last checksum {self._checksum:08x})"
            )

    def _ask_with_restarts(self, method: str, *arguments: Any) -> list[Any]:
        """Call every learner, and restart all of them after a failure, up to `max_restarts`."""
        while True:
            try:
                if not self._workers:
                    self._launch()
                return self._ask(method, *arguments)
            except _LearnerFailedError as failure:
                self._stop(failure)

    def _launch(self) -> None:
        placement, allowed = self._placement, self._placement.options.max_restarts
        if failure := self._failure:
            check_restart(failure.who, failure.cause, self._failures, self._restarts, allowed)
            self._restarts += 1
            self._console.warn(
                f"Restarting the learners from step {self._step:,} "
                f"({self._restarts} of {allowed}). {failure.who} {failure.cause}"
            )
        algorithm, self._last_row = cloudpickle.dumps(self._algorithm), None
        # The first restart replays the open episodes. Later ones do not, in case the replay fails.
        actors = replace(self._start, restarts=max(0, self._failures - 1))
        for rank in range(placement.options.learners):
            device = self._device_of(rank)
            start = LearnerStart(
                rank,
                replace(placement, config=replace(placement.config, device=device)),
                self._options.model_copy(update={"device": device}),
                algorithm,
                self._algorithm_source,
                {name: learner.state() for name, learner in self.learners.items()},
                actors,
            )
            opener = make_opener(partial(LearnerWorker, start))
            self._workers.append(placement.backend.launch(opener, placement.options.actors + rank))
        self._ask("join", self._ask("invite")[0])
        for weights in self._requests:
            self._ask("request", weights)

    def _device_of(self, rank: int) -> str:
        kind, _, first = self._options.device.partition(":")
        if kind != "cuda":
            return kind
        on_ray = self._placement.options.ray_address is not None  # Ray shows a worker only its GPU
        return f"cuda:{0 if on_ray else int(first or 0) + rank}"

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call every learner, and wait for all the replies or the first failure."""
        for worker in self._workers:
            worker.submit(method, *arguments)
        timeout = max(self._placement.options.actor_timeout, _LEAST_TIMEOUT_SECONDS)
        waiting = {n: Watch(w, timeout, "sign of life") for n, w in enumerate(self._workers)}
        replies, lost_touch, deadline = {}, None, float("inf")
        while waiting and time.monotonic() < deadline:
            patience = POLL_SECONDS
            for rank, watch in list(waiting.items()):
                try:
                    if (reply := watch.poll(patience)) is None:
                        patience = 0
                        continue
                    replies[rank] = reply
                except WorkerFailedError as error:
                    raise _LearnerFailedError(rank, error) from None
                except PeerLostError as error:
                    lost_touch = _LearnerFailedError(rank, error)
                    deadline = min(deadline, time.monotonic() + _FAULT_SECONDS)
                del waiting[rank]
        if lost_touch:
            raise lost_touch
        return [replies[rank] for rank in sorted(replies)]

    def _compare(self, checksums: list[int]) -> None:
        self._checksum = checksums[0]
        if len(set(checksums)) == 1:
            return
        if not self._disagreements:
            listed = ", ".join(f"{checksum:08x}" for checksum in checksums)
            self._console.warn(
                f"The learners' weights differ (checksums {listed}), so all take those of "
                "learner 0, now and whenever it happens again. Unlike processors cause this, and "
                "so does a model that keeps statistics of its own."
            )
        self._disagreements.add(self._updates)

    def _stop(self, failure: _LearnerFailedError | None) -> None:
        self._failure, self._failures = failure, self._failures + 1
        workers, self._workers = self._workers, []
        stop_all(workers)
