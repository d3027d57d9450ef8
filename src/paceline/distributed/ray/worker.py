"""A worker in a Ray actor."""

import copy
import time
from collections import deque
from contextlib import suppress
from typing import Any

import ray

from paceline.collectors.worker import GRACE_SECONDS, Host, Progress, WorkerFailedError


class _DismissedError(Exception):
    """Raised from the heartbeat, to abort a rollout once the trainer has dismissed the worker."""


class PacelineWorker(Host):
    """The Ray actor. It runs calls in order, while a second thread reports its progress."""

    def __init__(self, opener: bytes) -> None:
        super().__init__(opener, self._count_beat)
        self._beats = self._steps = 0
        self._dismissed = False

    def call(self, method: str, *arguments: Any) -> tuple[Any, Progress]:
        # Copy the arguments: Ray's arrays are read-only, and Numba would compile anew for those.
        return super().call(method, *copy.deepcopy(arguments)), self.progress()

    @ray.method(concurrency_group="supervision")
    def progress(self) -> Progress:
        return Progress(self._beats, self._steps)

    @ray.method(concurrency_group="supervision")
    def dismiss(self) -> None:
        self._dismissed = True

    def _count_beat(self, steps: int) -> None:
        if self._dismissed and steps:
            raise _DismissedError
        self._beats += 1
        self._steps += steps


_REMOTE = ray.remote(concurrency_groups={"supervision": 1})(PacelineWorker)


class RayWorker:
    """The trainer's handle on a Ray actor. Ray ends the actor when the trainer's process ends."""

    def __init__(self, opener: bytes, options: dict[str, Any]) -> None:
        self._actor = _REMOTE.options(**options).remote(opener)
        self._replies: deque[Any] = deque()
        self._progress, self._asked = Progress(0, 0), None
        self._closing, self._deadline = None, 0.0

    def submit(self, method: str, *arguments: Any) -> None:
        self._replies.append(self._actor.call.remote(method, *arguments))

    def reply(self, timeout: float) -> Any:
        if not ray.wait([self._replies[0]], timeout=timeout)[0]:
            return None
        try:
            reply, progress = ray.get(self._replies.popleft())
        except ray.exceptions.RayError as error:
            return WorkerFailedError(f"was lost. Ray says: {_gist(error)}")
        self._progress = max(self._progress, progress)
        return reply

    def progress(self) -> Progress:
        """The progress last reported. This never waits, since a hung worker may not answer."""
        if self._asked and ray.wait([self._asked], timeout=0)[0]:
            with suppress(ray.exceptions.RayError):  # `reply` will tell of a worker that has died
                self._progress = max(self._progress, ray.get(self._asked))
            self._asked = None
        self._asked = self._asked or self._actor.progress.remote()
        return self._progress

    def dismiss(self) -> None:
        if self._closing is None:
            self._actor.dismiss.remote()
            self._closing = self._actor.close.remote()
            self._deadline = time.monotonic() + GRACE_SECONDS

    def stop(self) -> None:
        ray.wait([self._closing], timeout=max(0, self._deadline - time.monotonic()))
        ray.kill(self._actor)
        self._replies.clear()


def _gist(error: Exception) -> str:
    """The message of a Ray error, without its indented lines, which only list ids."""
    lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
    return "\n".join(lines).strip()
