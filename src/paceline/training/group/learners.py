"""Data-parallel learners, as the trainer sees them: a collector whose data comes back learned."""

import time
from dataclasses import replace
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import cloudpickle

from paceline.collectors.pool import POLL_SECONDS, ActorFailedError, Watch, check_restart
from paceline.experience import Experience
from paceline.imports import Reference
from paceline.learning.parallel import PeerLostError
from paceline.runs.console import Console
from paceline.training.group.assignment import Assignment
from paceline.training.group.state import GroupState, Learned
from paceline.training.placement import Placement
from paceline.weights import Weights

if TYPE_CHECKING:
    from paceline.collectors.child import ChildWorker
    from paceline.collectors.ray.worker import RayWorker

# A learner's signs of life come from a thread, which loading a library can hold up for a while.
_LEAST_TIMEOUT_SECONDS = 5.0
# After one learner has lost touch, the one at fault has this long to come to light.
_INQUEST_SECONDS = 3.0


class _LearnerFailedError(Exception):
    def __init__(self, rank: int, cause: Exception) -> None:
        self.rank, self.cause = rank, str(cause)


class LearnerGroup:
    """The trainer takes no part in the learners' exchanges, so none of them can hang it."""

    def __init__(self, placement: Placement, state: GroupState, console: Console) -> None:
        self._placement, self._state, self._console = placement, state, console
        algo = state.options.algo
        is_named = isinstance(algo, str) and ":" in algo
        self._algorithm_source = Reference.parse(algo) if is_named else None
        self._workers: list[ChildWorker | RayWorker] = []
        self._restarts = self._updates = self._disagreements = self._checksum = 0

    def request(self, weights: dict[str, Weights]) -> None:
        """The learners have these weights already, and have passed them to their actors."""

    def receive(self) -> Experience:
        failures = dropped = 0
        while True:
            collected = Experience({}, 0)
            try:
                if not self._workers:
                    # The first time, open episodes are replayed. That may be what fails.
                    self._start(actor_restarts=max(0, failures - 1))
                collected = Experience.join(self._ask("collect"))
                began = time.perf_counter()
                reports = self._ask("learn", self._state.last_row, collected.steps)
                break
            except _LearnerFailedError as failure:
                failures, dropped = failures + 1, dropped + collected.steps
                self._give_up_or_reset(failure, failures)
        return replace(
            Learned(**vars(collected), reports=reports),
            learning_seconds=time.perf_counter() - began,
            dropped=collected.dropped + dropped,
            notices=collected.notices + self._compare([report.checksum for report in reports]),
        )

    def close(self) -> None:
        self._stop()
        if self._updates:
            self._console.say(
                f"The {self._state.options.learners} learners had identical weights after "
                f"{self._updates - self._disagreements:,} of {self._updates:,} updates "
                f"(last checksum {self._checksum:08x})"
            )

    def _start(self, actor_restarts: int) -> None:
        state = self._state
        algorithm, state.last_row = cloudpickle.dumps(state.algorithm), None
        common = (algorithm, self._algorithm_source, state.describe(), actor_restarts)
        if self._placement.seats:
            self._placement.seats.locate()
        openers = [
            cloudpickle.dumps(Assignment(rank, self._placement_of(rank), *common).open)
            for rank in range(state.options.learners)
        ]
        self._workers.extend(self._placement.launch_learners(openers))
        self._ask("join", self._ask("invite")[0])

    def _placement_of(self, rank: int) -> Placement:
        placement = self._placement
        device, _, first = placement.options.device.partition(":")
        if device == "cuda":  # Ray shows each learner its own GPU only
            device = f"cuda:{0 if placement.seats else int(first or 0) + rank}"
        options = placement.options.model_copy(update={"device": device})
        return replace(placement, plan=replace(placement.plan, device=device), options=options)

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every Member, and wait for all the replies or the first failure."""
        timeout = max(self._state.options.actor_timeout, _LEAST_TIMEOUT_SECONDS)
        for worker in self._workers:
            worker.submit(methodcaller(method, *arguments))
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
                except ActorFailedError as error:
                    raise _LearnerFailedError(rank, error) from None
                except PeerLostError as error:
                    lost_touch = _LearnerFailedError(rank, error)
                    deadline = min(deadline, time.monotonic() + _INQUEST_SECONDS)
                del waiting[rank]
        if lost_touch:
            raise lost_touch
        return [replies[rank] for rank in sorted(replies)]

    def _give_up_or_reset(self, failure: _LearnerFailedError, failures: int) -> None:
        self._stop()
        who, allowed = f"Learner {failure.rank}", self._state.options.max_restarts
        check_restart(who, failure.cause, failures, self._restarts, allowed)
        self._restarts += 1
        self._console.warn(
            f"Restarting the learners from step {self._state.counters.steps:,} "
            f"({self._restarts} of {allowed}). {who} {failure.cause}"
        )

    def _compare(self, checksums: list[int]) -> list[str]:
        """Keep count of the updates after which the learners differed, and tell of the first."""
        self._updates, self._checksum = self._updates + 1, checksums[0]
        differ = len(set(checksums)) > 1
        self._disagreements += differ
        if not differ or self._disagreements > 1:
            return []
        return [
            f"The learners' weights differ (checksums {', '.join(f'{c:08x}' for c in checksums)}), "
            "so all take those of learner 0, now and whenever it happens again. Unlike "
            "processors cause this, and so does a model that keeps statistics of its own."
        ]

    def _stop(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        while self._workers:
            self._workers.pop().stop()
