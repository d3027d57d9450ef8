"""Data-parallel learners, as the trainer sees them."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import cloudpickle

from paceline.acting.config import ActorStart
from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, UpdateLostError
from paceline.collectors.base import join_results
from paceline.collectors.worker import Worker, check_restart, gather, make_opener, stop_all
from paceline.data.experience import Experience
from paceline.data.weights import Weights
from paceline.distributed.learner_worker import (
    LearnerStart,
    LearnerWorker,
    UpdateResult,
    restore_all,
    states_of,
)
from paceline.distributed.placement import Placement
from paceline.engines.base import Metrics
from paceline.envs.calls import EnvCall
from paceline.options import CommonOptions
from paceline.runs.console import Console
from paceline.runs.progress import Row
from paceline.runtime.imports import Reference

# A learner's heartbeat comes from a thread, which an import can block for some seconds.
_LEAST_TIMEOUT_SECONDS = 5.0


class LearnerPool:
    """The learner processes of a run, which are restarted together when one fails.

    The pool is also the run's Collector: each learner has its own actors, so that observations
    never leave that learner. The trainer takes no part in the learners' all-reduces, so a learner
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
        self._copies = copies  # the trainer's copies of learner 0, for checkpoints and restarts
        self._placement, self._options, self._console = placement, options, console
        self._algorithm, self._algorithm_source = algorithm, algorithm_source
        self._workers: dict[int, Worker] = {}  # by rank; empty until launched, and after a failure
        self._requests = deque[dict[str, Weights]]()  # weights whose rollouts await an update
        self._last_row: Row | None = None  # still to be passed to the learners' `after_update`
        self._failure: tuple[str, str] | None = None  # who failed last, and the cause
        self._failures = self._dropped = 0  # since the last update
        self._restarts = self._updates = self._checksum = 0
        self._disagreements: set[int] = set()  # updates that left the learners with unequal weights

    def open(self, start: ActorStart, step: int) -> "LearnerPool":
        """Set the state that the environments start from, and the run's step count so far."""
        self._start, self._step = start, step
        return self

    def after_update(self, row: Row) -> None:
        self._last_row = dict(row)

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append(weights)
        with suppress(UpdateLostError):  # restarted learners are sent every open request
            self._ask("request", self._placement.backend.share(weights))

    def receive(self) -> Experience:
        shards = Experience.join(self._ask_with_restarts("receive"))
        return replace(shards, dropped=shards.dropped + self._dropped)

    def call(self, call: EnvCall) -> list[Any] | str:
        results = join_results(self._ask_with_restarts("call", call))
        if not isinstance(results, str):
            self._start = replace(self._start, calls=(*self._start.calls, call))
        return results

    def update(
        self, experience: Experience, progress: float, changes: Changes
    ) -> dict[str, Metrics]:
        """Update every policy on what `receive` returned, or raise UpdateLostError."""
        batches = self._placement.backend.share(experience.batches)
        row, self._last_row = self._last_row, None
        try:
            results: list[UpdateResult] = self._ask("update", batches, progress, changes, row)
        except UpdateLostError:
            self._dropped += experience.steps
            raise
        restore_all(self._copies, results[0].states)
        self._compare([result.checksum for result in results])
        self._requests.popleft()
        self._start = replace(
            self._start, state=experience.state, update=self._start.update + 1, reseeds=0
        )
        self._updates, self._step = self._updates + 1, self._step + experience.steps
        self._failures = self._dropped = 0
        return results[0].metrics

    def close(self) -> None:
        self._stop()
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
            with suppress(UpdateLostError):
                if not self._workers:
                    self._launch()
                return self._ask(method, *arguments)

    def _launch(self) -> None:
        placement, allowed = self._placement, self._placement.options.max_restarts
        if self._failure:
            who, cause = self._failure
            check_restart(who, cause, self._failures, self._restarts, allowed)
            self._restarts += 1
            self._console.warn(
                f"Restarting the learners from step {self._step:,} "
                f"({self._restarts} of {allowed}). {who} {cause}"
            )
        algorithm, self._last_row = cloudpickle.dumps(self._algorithm), None
        # The first restart replays the open episodes. Repeated ones do not, as the replay may fail.
        actors = replace(self._start, restarts=max(0, self._failures - 1))
        for rank in range(placement.options.learners):
            device = self._device_of(rank)
            start = LearnerStart(
                rank,
                replace(placement, config=replace(placement.config, device=device)),
                self._options.model_copy(update={"device": device}),
                algorithm,
                self._algorithm_source,
                states_of(self._copies),
                actors,
            )
            opener = make_opener(partial(LearnerWorker, start))
            self._workers[rank] = placement.backend.launch(opener, placement.options.actors + rank)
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
        """Call every learner. If one fails, this stops them all and raises UpdateLostError."""
        for worker in self._workers.values():
            worker.submit(method, *arguments)
        timeout = max(self._placement.options.actor_timeout, _LEAST_TIMEOUT_SECONDS)
        return gather(self._workers, timeout, "sign of life", self._fail)

    def _fail(self, rank: int, cause: str) -> NoReturn:
        self._failure = (f"Learner {rank}", cause)
        self._failures += 1
        self._stop()
        raise UpdateLostError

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

    def _stop(self) -> None:
        stop_all(self._workers.values())
        self._workers = {}
